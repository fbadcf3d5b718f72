package process

import (
	"errors"
	"os"
	"os/exec"
	"os/signal"
	"syscall"

	"golang.org/x/sys/windows"
)

// A supervisor only keeps an interrupt from ending this process, since the console sends it to the program too.
type supervisor struct {
	cmd     *exec.Cmd
	signals chan os.Signal
}

func newSupervisor(cmd *exec.Cmd, _ Spec) (*supervisor, error) {
	s := &supervisor{cmd: cmd, signals: make(chan os.Signal, 1)}
	signal.Notify(s.signals, os.Interrupt, syscall.SIGTERM)
	return s, nil
}

func (s *supervisor) start(*outputs) error { return s.cmd.Start() }
func (s *supervisor) close()               { signal.Stop(s.signals) }

func (s *supervisor) wait(*outputs) (Result, error) {
	code, err := wait(s.cmd)
	return Result{Code: code, Interrupted: len(s.signals) > 0}, err
}

func (r *relay) open() (err error) {
	r.from, r.programEnd, err = os.Pipe()
	return err
}

func readerLeft(err error) bool {
	return errors.Is(err, windows.ERROR_BROKEN_PIPE) || errors.Is(err, windows.ERROR_NO_DATA)
}
