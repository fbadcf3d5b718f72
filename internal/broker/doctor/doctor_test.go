package doctor_test

import (
	"errors"
	"fmt"
	"maps"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/pillion-iac/pillion/broker"
	"github.com/pillion-iac/pillion/envelope"
	"github.com/pillion-iac/pillion/internal/broker/config"
	"github.com/pillion-iac/pillion/internal/broker/doctor"
	"github.com/pillion-iac/pillion/internal/broker/state"
	"github.com/pillion-iac/pillion/internal/test/must"
	"github.com/pillion-iac/pillion/internal/test/rig"
	"github.com/pillion-iac/pillion/internal/test/rig/sessionrig"
	"github.com/pillion-iac/pillion/internal/test/toy"
)

// examine returns a line for each check: its status, topic, subject, detail and fix.
func examine(t *testing.T, p *sessionrig.Project, as config.Access) string {
	checks := must.Get(doctor.Examine(t.Context(), doctor.Options{
		Session: p.Options("dev", as), Command: "doctor", Examiners: []doctor.Examiner{toy.Tool{}}, Recognizers: []doctor.Recognizer{toy.Tool{}},
	}))
	var lines strings.Builder
	for _, check := range checks {
		if check.Status == doctor.Failed && check.Fix == "" {
			t.Errorf("there is no fix for %+v", check)
		}
		fmt.Fprintf(&lines, "%s %s %s: %s; %s\n", check.Status, check.Topic, check.Subject, check.Detail, check.Fix)
	}
	return lines.String()
}

func project(t *testing.T, settings string) *sessionrig.Project {
	t.Setenv("TMPDIR", t.TempDir())
	return sessionrig.New(t, sessionrig.Dev+settings)
}

func TestASoundEnvironmentPassesAndIsLeftAsItWas(t *testing.T) {
	p := project(t, "    toycloud: {account: acme}\n    secrets: {API: toycloud://api}\n")
	before := p.Store("dev").Snapshot()
	report := examine(t, p, "")
	must.Say(t, report, "ok rule", "ok store mem://dev", "ok conditions", "ok key memkey://dev", "warning recovery", "ok rotation", "ok secret API", "ok unsaved")
	must.Equal(t, strings.Contains(report, "failed ") || strings.Contains(report, "api-of-acme"), false)
	after := p.Store("dev").Snapshot()
	maps.DeleteFunc(after, func(key string, _ []byte) bool { return strings.HasPrefix(key, "audit/") })
	must.Equal(t, after, before)
}

func TestItGoesOnPastEachFailure(t *testing.T) {
	p := project(t, "    toycloud: {account: closed}\n    secrets: {GOOD: toycloud://good, LOST: pillion://lost}\n")
	p.Write("app/Toyfile", "")
	rig.Script(t, "toy", "echo toy v0.9.0")
	p.Key("dev").Fail(errors.New("the key is disabled"))
	must.Say(t, examine(t, p, ""), "failed login toycloud", "failed store", "key memkey://dev: cannot wrap", "the key is disabled",
		"ok secret GOOD", "failed secret LOST", "failed tool toy: v0.9.0 is older than v1.0.0")
}

func TestAuditAccessUsesNoKeyAndGetsNoSecret(t *testing.T) {
	p := project(t, "    secrets: {API: toycloud://api}\n")
	calls := p.Key("dev").Calls()
	must.Say(t, examine(t, p, config.Audit), "skipped key", "skipped secret")
	must.Equal(t, p.Key("dev").Calls(), calls)
}

func TestAnUnsavedStateIsFoundWhereverItWasKept(t *testing.T) {
	p := project(t, "")
	var paths []string
	for name, dir := range map[string]string{"toys/near": broker.SpoolDir(p.Dir), "toys/far": filepath.Join(p.Write("a-file", ""), "unsaved")} {
		sealer := must.Get(p.Engine("dev").Sealer(state.ObjectState, name, "unsaved", nil))
		paths = append(paths, must.Get(state.Spool(dir, "dev", name, "lock", must.Get(sealer.Seal(envelope.NewContent([]byte("toy x")))))))
	}
	must.Say(t, examine(t, p, ""), append(paths, "failed unsaved toys/near", "failed unsaved toys/far")...)
}

func TestTrackedPlaintextIsNamedAndNotShown(t *testing.T) {
	p := project(t, "    toycloud: {account: acme}\n    secrets: {API: toycloud://api}\n")
	p.Write("state", "toy x")
	p.Write("notes", "the key is api-of-acme\n")
	p.Write("identity", "# made today\r\nAGE-SECRET-KEY-1ABC\r\n")
	git := exec.Command("sh", "-ec", "git init -q; git add .; echo toy y >untracked")
	git.Dir = p.Dir
	must.Do(t, git.Run())
	report := examine(t, p, "")
	must.Say(t, report, "repository state: git tracks it, and it is a toy's state", "notes: git tracks it, and it holds the value of secret API", "identity: git tracks it, and it holds a private key")
	must.Equal(t, strings.Count(report, "failed repository"), 3)
	must.Equal(t, strings.Contains(report, "api-of-acme"), false)
}
