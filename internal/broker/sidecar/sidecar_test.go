package sidecar_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/pillion-iac/pillion/broker/client"
	"github.com/pillion-iac/pillion/envelope"
	"github.com/pillion-iac/pillion/internal/broker/config"
	"github.com/pillion-iac/pillion/internal/broker/shim"
	"github.com/pillion-iac/pillion/internal/broker/sidecar"
	"github.com/pillion-iac/pillion/internal/broker/state"
	"github.com/pillion-iac/pillion/internal/files"
	"github.com/pillion-iac/pillion/internal/test/must"
	"github.com/pillion-iac/pillion/internal/test/rig"
	"github.com/pillion-iac/pillion/internal/test/rig/sessionrig"
)

func TestMain(m *testing.M) { sessionrig.Main(m) }

func options(p *sessionrig.Project, as config.Access, dir string) sidecar.ServeOptions {
	return sidecar.ServeOptions{Options: sidecar.Options{Command: "test", Session: p.Options("dev", as), Host: sessionrig.HostOptions()}, Dir: dir, Listen: "127.0.0.1:0"}
}

// serve returns once the session is ready. The function that it returns waits for its end.
func serve(t *testing.T, opts sidecar.ServeOptions) (wait func() error) {
	// The job's copy of Pillion is never run.
	t.Setenv("PILLION_LINK_BINARY", opts.Session.File.Path)
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan error, 1)
	go func() { ended <- sidecar.Serve(ctx, opts) }()
	wait = sync.OnceValue(func() error { return <-ended })
	t.Cleanup(func() {
		cancel()
		_ = wait()
	})
	rig.Eventually(t, "the session to be ready", func() bool { return sidecar.Probe(t.Context(), opts.Dir) == nil })
	return wait
}

// inShell runs lines in a shell, and gives this process the variables that result.
func inShell(t *testing.T, lines string) {
	output := must.Get(exec.Command("sh", "-ec", lines+"env -0").Output())
	for _, variable := range os.Environ() {
		name, _, _ := strings.Cut(variable, "=")
		t.Setenv(name, "")
		must.Do(t, os.Unsetenv(name))
	}
	for variable := range strings.SplitSeq(strings.TrimSuffix(string(output), "\x00"), "\x00") {
		name, value, _ := strings.Cut(variable, "=")
		t.Setenv(name, value)
	}
}

func TestAJobEntersAndLeavesAndNoSecretIsKeptForThat(t *testing.T) {
	p, dir := sessionrig.New(t, sessionrig.Dev+"    toycloud: {account: acme}\n    secrets: {API: toycloud://api}\n"), t.TempDir()
	serve(t, options(p, "", dir))
	rig.Setenv(t, map[string]string{"TOYCLOUD_ACCOUNT": "it's $mine", "TOYCLOUD_PROFILE": "own", "TOYCLOUD_PASSWORD": "the-runners-own"})
	inShell(t, must.Get(sidecar.Enter(sessionrig.Shims, dir)))
	must.Equal(t, os.ExpandEnv("$TOYCLOUD_ACCOUNT,$TOYCLOUD_PROFILE,$TOY_BACKEND,$PILLION_SESSION"), "acme,,call-toy-by-name,"+dir)
	must.Equal(t, filepath.SplitList(os.Getenv("PATH"))[0], shim.Dir(dir))
	for _, secret := range []string{"the-runners-own", "api-of-acme", "key-to-acme"} {
		must.Equal(t, strings.Contains(strings.Join(os.Environ(), " "), secret), false)
	}
	inShell(t, must.Get(sidecar.Leave(nil)))
	must.Equal(t, os.ExpandEnv("$TOYCLOUD_ACCOUNT,$TOYCLOUD_PROFILE,$TOYCLOUD_PASSWORD,$TOY_BACKEND,$PILLION_SESSION"), "it's $mine,own,,,")
}

func TestStopNamesAStateThatAShimKeptInTheTemporaryDirectory(t *testing.T) {
	p, dir := sessionrig.New(t, sessionrig.Dev), t.TempDir()
	t.Chdir(p.Dir)
	t.Setenv("TMPDIR", t.TempDir())
	wait := serve(t, options(p, "", dir))
	sealer := must.Get(p.Engine("dev").Sealer(state.ObjectState, "toys/app", "unsaved", nil))
	unwritable := filepath.Join(p.Write("a-file", ""), "unsaved")
	path := must.Get(state.Spool(unwritable, "dev", "toys/app", "lock", must.Get(sealer.Seal(envelope.NewContent([]byte("toy x"))))))
	must.Equal(t, files.Within(os.TempDir(), path), true)

	unsaved, ok := errors.AsType[*state.UnsavedError](sidecar.Stop(t.Context(), sessionrig.Shims, dir))
	if !ok || unsaved.Path != path || unsaved.State != "toys/app" {
		t.Errorf("got %v", unsaved)
	}
	must.Do(t, wait())
	_, err := client.Load(dir)
	must.Fail(t, err, "`pillion stop` was run")
}

func TestADirectoryIsEmptyAndServesOneSession(t *testing.T) {
	p, dir := sessionrig.New(t, sessionrig.Dev), t.TempDir()
	must.Fail(t, sidecar.Serve(t.Context(), options(p, "", p.Dir)), "holds other files")
	serve(t, options(p, "", dir))
	must.Fail(t, sidecar.Serve(t.Context(), options(p, "", dir)), "another session is using")
}

func TestAnIdleSessionEnds(t *testing.T) {
	opts := options(sessionrig.New(t, sessionrig.Dev), "", t.TempDir())
	opts.Idle = time.Millisecond
	must.Do(t, serve(t, opts)())
	_, err := client.Load(opts.Dir)
	must.Fail(t, err, "--idle")
}

func TestRotateAccessKeepsTheScheduleAndServesNoJob(t *testing.T) {
	p, dir := sessionrig.New(t, sessionrig.Dev+"    rotate: 1s\n"), t.TempDir()
	serve(t, options(p, config.Rotate, dir))
	must.Equal(t, files.Exists(shim.Dir(dir)), false)
	rig.Eventually(t, "a rotation", func() bool {
		reply, err := http.Get(string(must.Get(os.ReadFile(filepath.Join(dir, "address")))) + "/metrics")
		must.Do(t, err)
		defer reply.Body.Close()
		return regexp.MustCompile(`pillion_rotations_total\{environment="dev"\} [1-9]`).Match(must.Get(io.ReadAll(reply.Body)))
	})
	generations := p.Engine("dev").Generations()
	must.Equal(t, generations[len(generations)-1].Number > 1, true)
}
