package state_test

import (
	"crypto/rand"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/pillion-iac/pillion/internal/broker/state"
	"github.com/pillion-iac/pillion/internal/test/must"
	"github.com/pillion-iac/pillion/internal/test/rig/memrig"
)

// A spooler keeps files for an environment whose name no other test has, since shared memory is shared.
type spooler struct {
	t                *testing.T
	engine           *state.Engine
	dir, temp, label string
	clock            time.Time
}

func newSpooler(t *testing.T) *spooler {
	s := &spooler{t, memrig.NewSite(t, false).Open(), t.TempDir(), t.TempDir(), strings.ToLower(rand.Text()), time.Unix(1e9, 0)}
	t.Setenv("TMPDIR", s.temp)
	t.Setenv("TMP", s.temp)
	return s
}

// keep spools a state into dir. Each file is a minute newer than the one before.
func (s *spooler) keep(dir, environment, name string) state.UnsavedFile {
	sealer := must.Get(s.engine.Sealer(state.ObjectState, name, "unsaved", nil))
	path := must.Get(state.Spool(dir, environment, name, "lock", must.Get(sealer.Seal(content("kept")))))
	s.t.Cleanup(func() { _ = os.Remove(path) })
	s.clock = s.clock.Add(time.Minute)
	must.Do(s.t, os.Chtimes(path, s.clock, s.clock))
	return state.UnsavedFile{Path: path, State: name, EnvironmentID: s.engine.ID(), Written: s.clock}
}

func TestUnsavedFilesAreFoundWhereverSpoolPutsThem(t *testing.T) {
	s := newSpooler(t)
	blocked := filepath.Join(s.dir, "a-file")
	must.Do(t, os.WriteFile(blocked, nil, 0o600))
	fallback := s.keep(blocked, s.label, "live/app")
	equal(t, filepath.Dir(fallback.Path), s.temp)
	want := []state.UnsavedFile{fallback, s.keep(s.dir, s.label, strings.Repeat("Long", 100))}
	if runtime.GOOS == "linux" {
		want = append(want, s.keep("/dev/shm", s.label, "db"))
	}
	same(t, state.FindUnsaved(s.dir, s.label), want...)
}

func TestAnUnsavedFileIsFoundOnceAndOnlyForItsEnvironment(t *testing.T) {
	s := newSpooler(t)
	own, other := s.keep(s.temp, s.label, "app"), s.keep(s.temp, s.label+"-eu", "app")
	same(t, state.FindUnsaved(s.temp, s.label), own)
	same(t, state.FindUnsaved(filepath.Join(s.dir, "absent"), s.label+"-eu"), other)
}

func TestAnUnreadableFileCountsOnlyInTheSpoolDirectory(t *testing.T) {
	s := newSpooler(t)
	own, stranger := s.keep(s.dir, s.label, "app"), s.keep(s.temp, s.label, "app")
	for _, file := range []state.UnsavedFile{own, stranger} {
		must.Do(t, os.Truncate(file.Path, 20))
		must.Do(t, os.Chtimes(file.Path, file.Written, file.Written))
	}
	must.Do(t, os.Mkdir(filepath.Join(s.temp, s.label+"-directory-lock.sealed"), 0o700))
	linked := s.keep(t.TempDir(), s.label, "linked")
	must.Do(t, os.Symlink(linked.Path, filepath.Join(s.temp, filepath.Base(linked.Path))))
	same(t, state.FindUnsaved(s.dir, s.label), state.UnsavedFile{Path: own.Path, Written: own.Written})
}

func TestAnUnsavedFileIsKnownByItsHeaderAlone(t *testing.T) {
	s := newSpooler(t)
	file := s.keep(s.dir, s.label, "app")
	must.Do(t, os.Truncate(file.Path, 3<<30)) // sparse, and too large to parse if it were read whole
	must.Do(t, os.Chtimes(file.Path, file.Written, file.Written))
	same(t, state.FindUnsaved(s.dir, s.label), file)
}
