package process_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/pillion-iac/pillion/internal/process"
	"github.com/pillion-iac/pillion/internal/test/must"
	"github.com/pillion-iac/pillion/internal/test/rig"
)

// shell runs a script with both outputs filtered into one file.
func shell(t *testing.T, script string, filter func(io.Writer) io.WriteCloser) (process.Result, string) {
	t.Helper()
	file, err := os.Create(filepath.Join(t.TempDir(), "output"))
	must.Do(t, err)
	defer file.Close()
	stream := process.Stream{File: file, Filter: filter}
	result, err := process.Run(process.Spec{Path: "/bin/sh", Args: []string{"-c", script}, Stdout: stream, Stderr: stream})
	must.Do(t, err)
	output, err := os.ReadFile(file.Name())
	must.Do(t, err)
	return result, string(output)
}

func TestExitCodes(t *testing.T) {
	for script, want := range map[string]int{"true": 0, "exit 2": 2, "kill -9 $$": 137, "kill -TERM $$": 143} {
		if result, _ := shell(t, script, nil); result != (process.Result{Code: want}) {
			t.Errorf("%s: got %+v, want code %d", script, result, want)
		}
	}
}

func TestProgramsThatCannotStart(t *testing.T) {
	first, second := t.TempDir(), t.TempDir()
	for path, mode := range map[string]os.FileMode{first + "/plain": 0o600, first + "/both": 0o600, second + "/both": 0o700} {
		must.Do(t, os.WriteFile(path, []byte("not a program"), mode))
	}
	must.Do(t, os.Mkdir(first+"/folder", 0o700))
	for name, want := range map[string]int{"absent": 127, "folder": 127, "./absent": 127, "": 127, "plain": 126, first + "/folder": 126} {
		if _, err := process.LookPath(name, first+":"+second); process.ExitCode(err) != want {
			t.Errorf("%q: got %v, want code %d", name, err, want)
		}
	}
	path, err := process.LookPath("both", first+":"+second)
	if err != nil || path != second+"/both" {
		t.Fatalf("got %q, %v", path, err)
	}
	for path, want := range map[string]int{path: 126, first + "/absent": 127} {
		result, err := process.Run(process.Spec{Path: path, Stdout: process.Stream{File: os.Stdout, Filter: masking}})
		if start := new(process.StartError); result.Code != want || !errors.As(err, &start) {
			t.Errorf("%s: got %+v, %v", path, result, err)
		}
	}
}

func TestOutputKeepsItsOrderAndItsEnd(t *testing.T) {
	_, got := shell(t, "for i in $(seq 300); do echo out $i; echo err $i >&2; done; printf '"+secret+" tang'", masking)
	var want strings.Builder
	for i := 1; i <= 300; i++ {
		fmt.Fprintf(&want, "out %d\nerr %d\n", i, i)
	}
	if got != want.String()+"*** tang" {
		t.Errorf("got %q", got)
	}
}

type slowWriter struct{ io.Writer }

func (w slowWriter) Write(p []byte) (int, error) {
	time.Sleep(300 * time.Millisecond)
	return w.Writer.Write(p)
}

func (slowWriter) Close() error { return nil }

func TestBackgroundProcessNeitherHoldsRunNorCostsOutput(t *testing.T) {
	_, got := shell(t, "sleep 60 & echo $!; head -c 150000 /dev/zero", func(w io.Writer) io.WriteCloser { return slowWriter{w} })
	first, rest, _ := strings.Cut(got, "\n")
	pid, err := strconv.Atoi(first)
	must.Do(t, err)
	if !rig.Alive(pid) {
		t.Fatal("Run waited for the background process")
	}
	must.Do(t, syscall.Kill(pid, syscall.SIGKILL))
	if len(rest) != 150000 {
		t.Errorf("got %d bytes", len(rest))
	}
	for _, chatter := range []string{"yes", "while echo tick; do sleep 0.005; done"} {
		if _, got := shell(t, chatter+" & echo last", masking); !strings.Contains(got, "last\n") {
			t.Errorf("%s: the program's own output was lost", chatter)
		}
	}
}

func TestFullDiskFailsTheRun(t *testing.T) {
	full, err := os.OpenFile("/dev/full", os.O_WRONLY, 0)
	must.Do(t, err)
	defer full.Close()
	result, err := process.Run(process.Spec{Path: "/bin/echo", Stdout: process.Stream{File: full, Filter: masking}})
	if result.Code == 0 || !errors.Is(err, syscall.ENOSPC) {
		t.Errorf("got %+v, %v", result, err)
	}
}

func TestProgramInheritsNeitherHoldNorAnyOtherDescriptor(t *testing.T) {
	// The test run may itself have inherited some, which a bare program would get too.
	const script = `for fd in $(seq 3 99); do [ ! -e /dev/fd/$fd ] || echo $fd; done`
	bare := must.Get(exec.Command("/bin/sh", "-c", script).Output())
	for _, isShim := range []bool{false, true} {
		file := must.Get(os.Create(filepath.Join(t.TempDir(), "output")))
		defer file.Close()
		must.Get(process.Run(process.Spec{
			Path: "/bin/sh", Args: []string{"-c", script}, Shim: isShim, Hold: file, Stdout: process.Stream{File: file, Filter: masking},
		}))
		if got := must.Get(os.ReadFile(file.Name())); !bytes.Equal(got, bare) {
			t.Errorf("as a shim %v: the program has the descriptors %q, and a bare one %q", isShim, got, bare)
		}
	}
}

func TestHoldIsLetGoWhenTheProgramEnds(t *testing.T) {
	reader, hold, err := os.Pipe()
	must.Do(t, err)
	defer reader.Close()
	must.Get(process.Run(process.Spec{Path: "/bin/sh", Args: []string{"-c", "true"}, Shim: true, Hold: hold}))
	must.Do(t, hold.Close())
	awaitClosed(t, reader)
}

// awaitClosed waits until no process has the other end of a pipe.
func awaitClosed(t *testing.T, reader *os.File) {
	t.Helper()
	must.Do(t, reader.SetReadDeadline(time.Now().Add(3*time.Minute)))
	if _, err := io.ReadAll(reader); err != nil {
		t.Fatalf("the pipe is still held: %v", err)
	}
}
