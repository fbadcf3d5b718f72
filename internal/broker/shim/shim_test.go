package shim_test

import (
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/pillion-iac/pillion/broker"
	"github.com/pillion-iac/pillion/broker/client"
	"github.com/pillion-iac/pillion/envelope"
	"github.com/pillion-iac/pillion/internal/broker/config"
	"github.com/pillion-iac/pillion/internal/broker/server"
	"github.com/pillion-iac/pillion/internal/broker/shim"
	"github.com/pillion-iac/pillion/internal/broker/state"
	"github.com/pillion-iac/pillion/internal/files"
	"github.com/pillion-iac/pillion/internal/mask"
	"github.com/pillion-iac/pillion/internal/process"
	"github.com/pillion-iac/pillion/internal/test/must"
	"github.com/pillion-iac/pillion/internal/test/rig/sessionrig"
	"github.com/pillion-iac/pillion/internal/test/toy"
)

func TestMain(m *testing.M) { sessionrig.Main(m) }

// enter puts this process in a job's session, in the directory app.
func enter(t *testing.T, settings string) (*sessionrig.Project, *server.Server) {
	sessionrig.InstallToy(t)
	p := sessionrig.New(t, sessionrig.Dev+settings)
	s, dir := p.Serve("", server.Options{Mode: server.Job, Drain: time.Minute}), t.TempDir()
	must.Do(t, sessionrig.Shims.Install(dir, s.Client))
	t.Setenv(client.SessionVariable, dir)
	t.Setenv("PATH", shim.Dir(dir)+":"+os.Getenv("PATH"))
	t.Chdir(filepath.Dir(p.Write("app/Toyfile", "")))
	return p, s
}

// call runs the toy's shim, and returns its output.
func call(t *testing.T, wantCode int, args ...string) string {
	t.Helper()
	cmd := exec.Command("toy", args...)
	output, _ := cmd.CombinedOutput()
	if code := cmd.ProcessState.ExitCode(); code != wantCode {
		t.Errorf("toy %v exited with %d, and not %d:\n%s", args, code, wantCode, output)
	}
	return string(output)
}

func TestTheProgramGetsItsSecretsAndItsOutputLosesThem(t *testing.T) {
	enter(t, "    toycloud: {account: acme}\n    secrets: {API: toycloud://api, FILE: {from: toycloud://file, as: file}}\n")
	must.Say(t, call(t, 0, "env", "API"), mask.Replacement+"\n", "--no-mask")
	must.Equal(t, call(t, 0, "env", "TOYCLOUD_ACCOUNT"), "acme\n")
	must.Equal(t, filepath.IsAbs(call(t, 0, "env", "FILE")), true)
}

func TestHelpNeedsNoSessionToAnswer(t *testing.T) {
	_, s := enter(t, "")
	must.Do(t, s.Close())
	must.Equal(t, call(t, 0, "version"), "toy v1.2.0\n")
	must.Say(t, call(t, process.CodeFailed, "get"), "has ended")
}

func TestAPlanIsSealedAndMustPassEveryCheck(t *testing.T) {
	p, _ := enter(t, "    checks: ['grep -q good', 'test -f pillion.yaml', 'test -z \"$TOY_TOKEN\"']\n")
	call(t, 0, "plan", "bad.plan", "bad")
	must.Equal(t, envelope.IsSealed([]byte(p.Read("app/bad.plan"))), true)
	must.Say(t, call(t, process.CodeFailed, "apply", "bad.plan"), "bad.plan is refused", "fails the check `grep -q good` (exit status 1)\n")
	p.Write("app/plain.plan", "toy good")
	must.Say(t, call(t, process.CodeFailed, "apply", "plain.plan"), "not a sealed plan")
	must.Equal(t, p.Get("dev", toy.Name("app")), "")
	call(t, 0, "plan", "good.plan", "good")
	call(t, 0, "apply", "good.plan")
	must.Equal(t, p.Get("dev", toy.Name("app")), "toy good")
}

func TestAStateThatTheProgramDropsIsSealed(t *testing.T) {
	p, s := enter(t, "")
	must.Say(t, call(t, process.CodeFailed, "lose", "precious"), "NOT in the store")
	_, err := os.Lstat("toy.errored")
	must.Be(t, err, fs.ErrNotExist)
	kept := state.FindUnsaved(s.Client.SpoolDir, "dev")
	i := slices.IndexFunc(kept, func(file state.UnsavedFile) bool { return files.Within(p.Dir, file.Path) })
	upload := must.Get(broker.OpenUpload(t.Context(), p.Engine("dev"), toy.Name("app"), must.Get(os.ReadFile(kept[i].Path)), false))
	must.Equal(t, string(must.Get(upload.Content.Bytes())), "toy precious")
}

func TestAVersionManagerThatLooksOnPathAgainFindsTheRealProgram(t *testing.T) {
	enter(t, "")
	shims, rest, _ := strings.Cut(os.Getenv("PATH"), ":")
	manager := t.TempDir()
	must.Do(t, os.WriteFile(filepath.Join(manager, "toy"), []byte("#!/bin/sh\nexec toy \"$@\"\n"), 0o700))
	t.Setenv("PATH", shims+":"+manager+":"+rest)
	call(t, 0, "set", "through")
	must.Equal(t, call(t, 0, "get"), "toy through\n")
}

func TestASessionAnswersOnlyForItsOwnConfiguration(t *testing.T) {
	p, s := enter(t, "")
	other := p.Write("other/"+config.FileName, sessionrig.Dev)
	alias := filepath.Join(t.TempDir(), "alias")
	must.Do(t, os.Symlink(p.Dir, alias))
	for explicit, want := range map[string]bool{"": true, "../pillion.yaml": true, alias + "/pillion.yaml": true, other: false, p.Write("second.yaml", sessionrig.Dev): false} {
		if got := sessionrig.Shims.UsesConfig(&s.Client, explicit); got != want {
			t.Errorf("--config %q: got %v", explicit, got)
		}
	}
	t.Chdir(filepath.Dir(other))
	must.Equal(t, sessionrig.Shims.UsesConfig(&s.Client, ""), false)

	// Beside a sidecar, the checkout that the job entered from stands for the session's file.
	shared := &client.Session{Shared: true, ConfigDir: "/in/the/sidecar", ConfigPath: "/in/the/sidecar/pillion.yaml"}
	for entered, want := range map[string][2]bool{other: {true, true}, s.Client.ConfigPath: {false, false}, "": {true, false}} {
		t.Setenv(shim.JobConfigVariable, entered)
		must.Equal(t, [2]bool{sessionrig.Shims.UsesConfig(shared, ""), sessionrig.Shims.UsesConfig(shared, other)}, want)
	}
}

func TestASharedSessionTakesItsRootFromTheJob(t *testing.T) {
	p, _ := enter(t, "")
	shared := client.Session{Shared: true, Environment: "dev", ConfigDir: "/in/the/sidecar"}
	must.Do(t, sessionrig.Shims.Localize(&shared))
	must.Equal(t, shared.ConfigDir, p.Dir)
	t.Chdir(t.TempDir())
	must.Be(t, sessionrig.Shims.Localize(&shared), shim.ErrNoRoot)
	t.Setenv("PILLION_ROOT", p.Dir)
	must.Do(t, sessionrig.Shims.Localize(&shared))
}

func TestUnversioned(t *testing.T) {
	for want, names := range map[string][]string{
		"terraform":      {"terraform", "terraform1.15.5", "terraform-1.5", "terraform_v1.9.0-beta1", "terraform13"},
		"terraform-docs": {"terraform-docs", "terraform-docs0.19"},
		"terraform2json": {"terraform2json"},
	} {
		for _, name := range names {
			must.Equal(t, shim.Unversioned(name), want)
		}
	}
}
