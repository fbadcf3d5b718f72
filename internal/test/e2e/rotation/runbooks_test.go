package rotation

import (
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/pillion-iac/pillion/internal/test/e2e"
	"github.com/pillion-iac/pillion/internal/test/rig"
)

const (
	firstKey  = "file://~/first.key"
	secondKey = "file://~/second.key"
)

func prod(settings ...string) string {
	return "environments:\n  prod:\n    state: file://store\n    " + strings.Join(settings, "\n    ") + "\n"
}

func applied(t *testing.T, config string) *e2e.Project {
	p := e2e.New(t)
	p.Write("pillion.yaml", config)
	p.Run("init").OK()
	p.In("live/app").Apply("prod", "terraform", e2e.Resource("value", "good"))
	return p
}

// runbook returns the function that runs the next block of commands in one of
// the runbooks in the docs. The test fails unless it runs them all.
func runbook(p *e2e.Project, title string) func() e2e.Result {
	t := p.T
	_, section, found := strings.Cut(p.Read(filepath.Join(rig.Root(), "docs", "runbooks.md")), "\n## "+title+"\n")
	section, _, _ = strings.Cut(section, "\n## ")
	blocks := regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(section, -1)
	if !found || len(blocks) == 0 {
		t.Fatalf("no runbook is called %q", title)
	}
	t.Cleanup(func() {
		if len(blocks) > 0 {
			t.Errorf("%d steps of the runbook were not run", len(blocks))
		}
	})
	return func() e2e.Result {
		t.Helper()
		step := blocks[0][1]
		blocks = blocks[1:]
		return p.Exec("sh", "-ec", step)
	}
}

// startApply starts an apply that holds its lock until the file `go` appears in the module.
func startApply(p *e2e.Project) *e2e.Process {
	app := p.In("live/app")
	app.Write("slow.tf", `resource "terraform_data" "slow" {
  provisioner "local-exec" { command = "echo $PPID >pid; mv pid started; until [ -e go ]; do sleep 0.05; done" }
}`)
	apply := app.Start(app.Command("pillion", "run", "prod", "--", "terraform", "apply", "-auto-approve", "-no-color"))
	rig.Eventually(p.T, "the apply has started", func() bool { return len(app.Glob("started")) > 0 })
	p.T.Cleanup(func() { app.Write("go", "") })
	return apply
}

func TestRunbookScheduledRotation(t *testing.T) {
	t.Parallel()
	p := applied(t, prod("keys: ["+firstKey+"]", "rotate: 1s"))
	next := runbook(p, "Scheduled rotation")
	time.Sleep(time.Second)
	p.Run("keys", "prod", "--check").Exits(1).Says("overdue")
	p.In("live/app").Under("prod", "terraform", "plan").OK().Says("rotation has been due")
	next().OK().Says("data key 2")
	p.Write("pillion.yaml", prod("keys: ["+firstKey+"]", "rotate: 30d"))
	next().OK()
	p.Run("rotate", "prod", "--if-due", "--as", "rotate").OK().Says("not due")
}

func TestRunbookLeakedKey(t *testing.T) {
	t.Parallel()
	p := applied(t, prod("keys: ["+firstKey+"]"))
	next := runbook(p, "A leaked key")
	version := p.Newest("store", "live~2fapp")
	underLeakedKey := p.Read(version)
	p.Write("pillion.yaml", prod("keys: ["+secondKey+"]", "old_keys: ["+firstKey+"]"))
	next().OK()
	if verdicts := next().OK().Stdout; !regexp.MustCompile(`first\.key .* can be retired`).MatchString(verdicts) {
		t.Errorf("the verdicts are:\n%s", verdicts)
	}
	p.Run("decrypt", version, "--key", firstKey).Exits(1)

	resealed := p.Read(version)
	p.Write(version, underLeakedKey)
	p.Run("state", "pull", "prod", "live/app").Exits(1).Says("revoked")
	p.Write(version, resealed)
	p.Write("pillion.yaml", prod("keys: ["+secondKey+"]"))
	p.Remove(p.Home + "/first.key")
	p.In("live/app").Unchanged("prod", "terraform")
}

func recoveryKey(p *e2e.Project) string {
	p.Exec("age-keygen", "-o", "recovery.txt").OK()
	return "recovery: [" + strings.TrimSpace(p.Exec("age-keygen", "-y", "recovery.txt").OK().Stdout) + "]"
}

func TestRunbookLostKey(t *testing.T) {
	t.Parallel()
	p := applied(t, prod("keys: ["+firstKey+"]"))
	next, recovery := runbook(p, "A lost key"), recoveryKey(p)
	p.Write("pillion.yaml", prod("keys: ["+firstKey+"]", recovery))
	p.Run("rotate", "prod").OK()
	var recorded struct {
		AuditKey string `json:"audit_key"`
	}
	p.Run("keys", "prod", "--json").OK().JSON(&recorded)

	p.Remove(p.Home + "/first.key")
	p.Write("pillion.yaml", prod("keys: ["+secondKey+"]", recovery))
	p.Run("rotate", "prod").Exits(1).Says("no key opens")
	next().OK().Says(recorded.AuditKey)
	next().OK()
	p.In("live/app").Unchanged("prod", "terraform")
}

func TestRunbookBadApply(t *testing.T) {
	t.Parallel()
	p := applied(t, prod("keys: ["+firstKey+"]"))
	next := runbook(p, "A bad apply rolled back")
	p.In("live/app").Under("prod", "terraform", "state", "rm", "terraform_data.value").OK()
	next().OK().Says("terraform state rm", "live/app@2")
	next().OK().Says("version 3")
	next().OK().Says("No changes")
	p.Run("state", "pull", "prod", "live/app").OK().Prints(p.Run("state", "pull", "prod", "live/app", "--version", "1").OK().Stdout)
}

func TestRunbookStuckLock(t *testing.T) {
	t.Parallel()
	p := applied(t, prod("keys: ["+firstKey+"]"))
	next := runbook(p, "A stuck lock")
	apply := startApply(p)
	if err := apply.Process.Signal(syscall.SIGKILL); err != nil {
		t.Fatal(err)
	}
	p.Write("live/app/go", "")
	apply.Wait()
	p.In("live/app").Under("prod", "terraform", "plan", "-no-color").Exits(1).Says("is locked by", "pillion state unlock prod live/app")
	next().OK().Says("locked by")
	next().OK().Says("released the lock")
	next().OK()
	p.Run("audit", "prod").OK().Says("broke the lock")
	p.Run("verify", "prod").OK()
}

func TestRunbookMovedBucket(t *testing.T) {
	t.Parallel()
	config := prod("keys: [" + firstKey + "]")
	p := applied(t, config)
	next := runbook(p, "A moved bucket")
	p.Exec("cp", "-R", "store", "elsewhere").OK()
	p.Remove("store")
	p.Write("pillion.yaml", strings.Replace(config, "file://store", "file://elsewhere", 1))
	p.In("live/app").Under("prod", "terraform", "plan").Exits(125).Says("a copy", "init --moved")
	p.Run("init").Exits(1).Says("init --moved")
	next().OK()
	p.In("live/app").Unchanged("prod", "terraform")
}
