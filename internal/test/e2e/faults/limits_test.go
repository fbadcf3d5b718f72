package faults

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/pillion-iac/pillion/envelope"
	"github.com/pillion-iac/pillion/internal/test/e2e"
	"github.com/pillion-iac/pillion/internal/test/genstate"
	"github.com/pillion-iac/pillion/internal/test/rig"
	"github.com/pillion-iac/pillion/providers"
)

const mib = 1 << 20

// peak returns the most memory that a running process has had resident, in MiB, or 0 once it has ended.
// The figure from wait4 will not do: it starts at the parent's.
func peak(pid int) int {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	_, rest, _ := strings.Cut(string(status), "VmHWM:")
	kib, _, _ := strings.Cut(strings.TrimSpace(rest), " ")
	size, _ := strconv.Atoi(kib)
	return size >> 10
}

// within runs pillion, and fails the test if it is seen to use more than limit MiB.
func within(p *e2e.Project, limit int, stdin io.Reader, args ...string) e2e.Result {
	p.T.Helper()
	cmd := p.Command("pillion", args...)
	cmd.Stdin = stdin
	running, most := p.Start(cmd), make(chan int)
	go func() {
		seen := 0
		for now := peak(running.Process.Pid); now > 0 || seen == 0 && rig.Alive(running.Process.Pid); now = peak(running.Process.Pid) {
			seen = max(seen, now)
			time.Sleep(2 * time.Millisecond)
		}
		most <- seen
	}()
	result := running.Wait()
	if used := <-most; used > limit {
		p.T.Errorf("pillion %v used %d MiB", args, used)
	}
	return result
}

func resize(p *e2e.Project, path string, size int64) {
	p.T.Helper()
	if err := os.Truncate(p.Path(path), size); err != nil {
		p.T.Fatal(err)
	}
}

// endless repeats one byte.
type endless byte

func (e endless) Read(p []byte) (int, error) {
	return copy(p, bytes.Repeat([]byte{byte(e)}, len(p))), nil
}

func TestInputPastItsLimit(t *testing.T) {
	t.Parallel()
	const small = 100
	p := e2e.NewLocal(t, "")
	p.Pipe(e2e.State("kept", 1, "old"), "state", "push", "dev", "root", "-").OK()
	p.Write("plain", `{"version":4,`)
	p.Write("sealed", p.Read(p.Newest(".pillion/dev", "root")))
	for _, file := range []string{"plain", "sealed"} {
		resize(p, file, 3<<30)
		within(p, small, nil, "state", "push", "dev", "root", file).Exits(1).Says("2 GiB")
	}
	within(p, small, nil, "decrypt", "sealed", "--key", "file://~/dev.key").Exits(1).Says("2 GiB")
	within(p, small, io.MultiReader(strings.NewReader("{"), endless(' ')), "state", "push", "dev", "root", "-").Exits(1).Says("2 GiB")
	within(p, small, io.MultiReader(strings.NewReader(`{"version":4,"outputs":`), io.LimitReader(endless('['), 50*mib)), "state", "push", "dev", "root", "-").Exits(1).Says("nest")

	within(p, small, endless('s'), "secret", "set", "dev", "large").Exits(1).Says("1 MiB")
	p.Pipe(strings.Repeat("s", providers.MaxSecretSize+1), "secret", "set", "dev", "large").Exits(1).Says("1 MiB")
	p.Pipe(strings.Repeat("s", providers.MaxSecretSize), "secret", "set", "dev", "large").OK()
	p.Run("secret", "get", "dev", "large").OK().Prints(strings.Repeat("s", providers.MaxSecretSize))
	within(p, small, nil, "secret", "set", "dev", "--from-env-file", "plain").Exits(1).Says("too large")
	within(p, small, nil, "decrypt", "sealed", "--identity", "plain").Exits(1).Says("too large")
	within(p, small, nil, "--config", "plain", "state", "list", "dev").Exits(1).Says("large")
	p.Write("deep.yaml", "environments: "+strings.Repeat("[", 100_000))
	within(p, small, nil, "--config", "deep.yaml", "state", "list", "dev").Exits(1).Says("deep.yaml")

	tool := startStandIn(p, "run", "dev", "--", "terraform", "apply")
	request := tool.request(http.MethodPost, endless(' '))
	request.ContentLength = envelope.MaxContentSize + 1
	request.Header.Set("Expect", "100-continue")
	if status, reply := exchange(t, request); status != http.StatusRequestEntityTooLarge {
		t.Errorf("a state of over 2 GiB gave %d: %s", status, reply)
	}
	tool.exit().OK()

	p.Write("huge.plan", p.Read(p.Newest(".pillion/dev", "root")))
	resize(p, "huge.plan", 3<<30)
	within(p, small, nil, "run", "dev", "--", "terraform", "apply", "huge.plan").Exits(125).Says("2 GiB")
	p.Run("state", "pull", "dev", "root").OK().Prints(e2e.State("kept", 1, "old"))
}

func TestStoredObjectsThatClaimToBeHuge(t *testing.T) {
	t.Parallel()
	const store, copies = ".pillion/dev/", 12
	for _, huge := range []struct {
		pattern string
		size    int64
		// memory is in MiB, and refusers are the commands that must fail.
		memory   int
		refusers string
	}{
		{"environment", 1 << 30, 100, "pull list history keys verify rotate get audit"},
		{"states/*/head", 1 << 30, 100, "pull list verify rotate"},
		{"states/*/head", 100 * mib, 450, "pull list verify rotate"},
		{"states/*/versions/0*", 1 << 30, 100, "pull list verify rotate"},
		{"secrets/*", 1 << 30, 100, "get verify rotate"},
		{"secrets/*", 60 * mib, 100, "get verify rotate"},
		{"audit/*", 1 << 30, 100, "audit verify"},
		{"audit/*", 15 * mib, 150, "audit verify"},
	} {
		t.Run(fmt.Sprint(huge.pattern, " of ", huge.size/mib, " MiB"), func(t *testing.T) {
			p := e2e.NewLocal(t, "")
			for i := range copies {
				p.Pipe(e2e.State("kept", 1, "old"), "state", "push", "dev", fmt.Sprint("s", i), "-").OK()
			}
			p.Pipe("value", "secret", "set", "dev", "name").OK()
			for _, path := range p.Glob(store + huge.pattern) {
				resize(p, path, huge.size)
			}
			for name, line := range map[string]string{
				"pull": "state pull dev s0", "list": "state list dev", "history": "state history dev s0", "keys": "keys dev",
				"verify": "verify dev", "rotate": "rotate dev", "get": "secret get dev name", "audit": "audit dev",
			} {
				result := within(p, huge.memory, nil, strings.Fields(line)...)
				if strings.Contains(huge.refusers, name) {
					result.Exits(1).Lacks("no such state")
				}
			}
		})
	}
}

func TestLargeStateSavedOften(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.store.suffer(slow(50 * time.Millisecond))
	s.keys.suffer(slow(50 * time.Millisecond))
	tool := startStandIn(s.Project, apply("terraform")...)
	tool.expect(http.StatusOK, "LOCK", lockBody)
	save := func(state []byte) {
		if status, reply := exchange(t, tool.request(http.MethodPost, bytes.NewReader(state))); status != http.StatusOK {
			t.Fatalf("POST gave %d: %s", status, reply)
		}
	}
	// isDurable checks, while the session lives, what another reader gets and what the store holds.
	isDurable := func(state []byte, memory int) {
		pulled, digest, stored := s.observer.Command("pillion", "state", "pull", "prod", "root"), sha256.New(), 0
		pulled.Stdout = digest
		s.Start(pulled).Wait().OK()
		if [sha256.Size]byte(digest.Sum(nil)) != sha256.Sum256(state) {
			t.Error("a reader does not get the last save")
		}
		for _, object := range s.bucket.Snapshot() {
			stored += len(object)
		}
		used := peak(tool.Process.Pid)
		t.Logf("a state of %d MB: the store holds %d MB, and the session has used %d MiB", len(state)/1e6, stored/1e6, used)
		if stored > len(state)/2 || used > memory {
			t.Error("that is too much")
		}
	}
	state := genstate.Bytes(16e6, 1, genstate.Serial(1000))
	serial := bytes.Index(state, []byte(`"serial": 1000`)) + len(`"serial": `)
	for i := range 100 {
		copy(state[serial:], strconv.Itoa(1001+i))
		save(state)
	}
	isDurable(state, 120)
	state = genstate.Bytes(130e6, 1, genstate.Serial(2000))
	save(state)
	isDurable(state, 200)
	tool.expect(http.StatusOK, "UNLOCK", lockBody)
	tool.exit().OK()
	if calls := s.keys.calls.Load(); calls != 1 {
		t.Errorf("the key service was asked %d times", calls)
	}
	var history []struct{}
	s.Run("state", "history", "prod", "root", "--json").OK().JSON(&history)
	if len(history) != 1 {
		t.Errorf("one lock left %d versions", len(history))
	}
}
