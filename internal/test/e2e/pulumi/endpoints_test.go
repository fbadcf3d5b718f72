package pulumi

import (
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strings"
	"testing"

	"github.com/pillion-iac/pillion/internal/test/e2e"
	"github.com/pillion-iac/pillion/internal/test/rig"
)

const (
	checkpointKey = ".pulumi/stacks/shop/dev.json"
	lockKey       = ".pulumi/locks/organization/shop/dev/0a1b.json"
	encryptPath   = "/v1/transit/encrypt/pillion"
	someKey       = `{"plaintext":"c2l4dGVlbiBieXRlcyBvaw=="}`
)

func checkpoint(note string) string {
	return `{"version":3,"checkpoint":{"stack":"organization/shop/dev","latest":{"resources":[],"note":"` + note + `"}}}`
}

// A standIn is a script that runs under the shim in Pulumi's place, and lends the test its endpoints.
type standIn struct {
	project
	process                         *e2e.Process
	s3URL, transitURL, transitToken string
}

func (p project) standIn(line string, flags ...string) standIn {
	p.T.Helper()
	p.Remove("seen")
	p.Remove("open")
	p.Write("stand-in/pulumi", `#!/bin/sh
echo "$PULUMI_BACKEND_URL $VAULT_SERVER_URL $VAULT_SERVER_TOKEN" > seeing && mv seeing seen
until [ -e open ]; do sleep 0.05; done
`)
	return p.lent(p.with("PATH", p.Path("stand-in")+":"+p.Env["PATH"]).start(line+" -s dev", flags...))
}

// lent waits for a stand-in to write down its endpoints.
func (p project) lent(process *e2e.Process) standIn {
	p.T.Helper()
	run := standIn{project: p, process: process}
	rig.Eventually(p.T, "the stand-in runs", func() bool { return len(p.Glob("seen")) > 0 })
	seen := strings.Fields(p.Read("seen"))
	backend, err := url.Parse(seen[0])
	if err != nil {
		p.T.Fatal(err)
	}
	run.s3URL, run.transitURL, run.transitToken = backend.Query().Get("endpoint"), seen[1], seen[2]
	return run
}

func (r standIn) exit() e2e.Result {
	r.T.Helper()
	r.openGate()
	return r.process.Wait()
}

// peakMemory is the most that the session's process has held, in bytes.
func (r standIn) peakMemory() (size int) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", r.process.Process.Pid))
	_, peak, _ := strings.Cut(string(status), "VmHWM:")
	if _, scanErr := fmt.Sscan(peak, &size); scanErr != nil {
		r.T.Fatal(err, scanErr)
	}
	return size << 10
}

type reply struct {
	t      testing.TB
	status int
	body   string
}

func (r reply) is(status int) {
	r.t.Helper()
	if r.status != status {
		r.t.Fatalf("got %d %.500s, want %d", r.status, r.body, status)
	}
}

func (r standIn) call(method, url, transitToken, body string) reply {
	r.T.Helper()
	request, err := http.NewRequest(method, url, strings.NewReader(body))
	if err != nil {
		r.T.Fatal(err)
	}
	request.Header.Set("X-Vault-Token", transitToken)
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		r.T.Fatal(err)
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	if err != nil {
		r.T.Fatal(err)
	}
	return reply{r.T, response.StatusCode, string(text)}
}

func (r standIn) s3(method, key, body string) reply {
	r.T.Helper()
	return r.call(method, r.s3URL+"/state/"+key, "", body)
}

func TestEndpointsNeedTheirOwnTokens(t *testing.T) {
	t.Parallel()
	p := newLocal(t, "")
	run := p.standIn("up")
	cut := strings.LastIndex(run.s3URL, "/") + 1
	base, token := run.s3URL[:cut], run.s3URL[cut:]

	run.s3("GET", checkpointKey, "").is(200)
	for _, wrong := range []string{"", "wrong/", token[:len(token)-1] + "/", token + "x/", run.transitToken + "/"} {
		for _, method := range []string{"GET", "HEAD", "PUT", "DELETE"} {
			run.call(method, base+wrong+"state/"+checkpointKey, "", checkpoint("forged")).is(403)
		}
	}
	run.call("PUT", run.transitURL+encryptPath, run.transitToken, someKey).is(200)
	for _, wrong := range []string{"", "wrong", run.transitToken[:len(run.transitToken)-1], token} {
		run.call("PUT", run.transitURL+encryptPath, wrong, someKey).is(403)
	}
	run.exit().OK()
	p.pull().Lacks("forged")
}

func TestTokensDieWithTheirCommand(t *testing.T) {
	t.Parallel()
	p := newLocal(t, "")
	p.Write("stand-in/pulumi", "#!/bin/sh\necho \"$PULUMI_BACKEND_URL $VAULT_SERVER_URL $VAULT_SERVER_TOKEN\" > seen\n")
	p = p.with("PATH", p.Path("stand-in")+":"+p.Env["PATH"])
	session := p.Start(p.Command("pillion", "run", "dev", "--", "sh", "-c", "pulumi up; touch started; until [ -e open ]; do sleep 0.05; done"))
	p.awaitGate()
	run := p.lent(session)
	run.s3("GET", checkpointKey, "").is(403)
	run.call("PUT", run.transitURL+encryptPath, run.transitToken, someKey).is(403)
	run.exit().OK()
}

func TestReadTokensCannotWrite(t *testing.T) {
	t.Parallel()
	p := newLocal(t, "")
	before := p.Glob(".pillion/dev/*/*/*/*")
	run := p.standIn("stack select", "--as", "read")
	run.s3("GET", checkpointKey, "").is(200)
	for _, key := range []string{checkpointKey, lockKey, ".pulumi/stacks/shop/dev.pulumi-tags", ".pulumi/stacks/shop/new.json", ".pulumi/history/shop/dev/dev-1.history.json"} {
		run.s3("PUT", key, checkpoint("forged")).is(403)
		run.s3("DELETE", key, "").is(403)
		run.s3("POST", key+"?uploads", "").is(403)
	}
	run.call("PUT", run.transitURL+encryptPath, run.transitToken, someKey).is(403)
	run.exit().OK()
	if after := p.Glob(".pillion/dev/*/*/*/*"); fmt.Sprint(after) != fmt.Sprint(before) || len(p.Glob(".pillion/dev/pulumi/*")) != 1 {
		t.Errorf("the store changed: %v", after)
	}
}
