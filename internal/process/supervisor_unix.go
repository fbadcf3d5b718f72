//go:build unix

package process

import (
	"errors"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"time"

	"github.com/pillion-iac/pillion/internal/memfile"
)

// Signals this close together are one request that came by two ways, since make and
// timeout pass on a signal that the whole group has had. A shim's window is the
// shorter, so that it never drops a signal that its session let through.
const (
	sessionEcho = time.Second
	shimEcho    = 750 * time.Millisecond
)

// A supervisor stands between a program and the signals meant for it.
//
// With no controlling terminal the program gets a process group of its own, so
// it hears only what the supervisor passes on. With one it stays in this group,
// where job control and /dev/tty need it, and a signal probe tells which signals
// it has had already.
type supervisor struct {
	cmd         *exec.Cmd
	spec        Spec
	signals     chan os.Signal
	hangups     chan os.Signal // never stopped, so that SIGHUP cannot end this process after Run either
	shimsLock   *memfile.File  // a session's; see shimsVariable
	sharesGroup bool           // there is a controlling terminal
	probe       *signalProbe
	watchdog    io.Writer

	first, last   time.Time // when the program was interrupted
	repeatDropped bool
}

func newSupervisor(cmd *exec.Cmd, spec Spec) (*supervisor, error) {
	s := &supervisor{cmd: cmd, spec: spec, signals: make(chan os.Signal, 16), hangups: make(chan os.Signal, 1), watchdog: io.Discard}
	if spec.Shim {
		joinSession()
	} else {
		lock, err := memfile.New("shims", nil)
		if err != nil {
			return nil, err
		}
		s.shimsLock = lock
		cmd.Env = append(cmd.Environ(), shimsVariable+"="+lock.Path())
	}
	if tty, err := os.OpenFile("/dev/tty", os.O_RDONLY|syscall.O_NONBLOCK, 0); err == nil {
		tty.Close()
		s.sharesGroup = true
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: !s.sharesGroup}
	signal.Notify(s.signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGQUIT, syscall.SIGWINCH)
	// Catching SIGPIPE keeps it from ending this process. Unlike ignoring it, that is not inherited.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	return s, nil
}

// start starts the program, and the processes that watch over it.
func (s *supervisor) start(out *outputs) error {
	// Under nohup, or under a session on a terminal, SIGHUP is already ignored and stays so.
	ignored := signal.Ignored(syscall.SIGHUP)
	if s.sharesGroup {
		// A hangup reaches the whole group and would kill the program, so it inherits ignoring that.
		signal.Ignore(syscall.SIGHUP)
	} else if !ignored {
		signal.Notify(s.hangups, syscall.SIGHUP)
	}
	err := s.cmd.Start()
	if s.sharesGroup && !ignored {
		signal.Notify(s.hangups, syscall.SIGHUP)
	}
	if err != nil {
		return err
	}
	if s.spec.Shim || s.spec.Hold != nil {
		s.watchdog = startWatchdog(s.cmd.Process.Pid, s.spec.Hold, out.relays)
	}
	if s.sharesGroup {
		s.probe = startProbe()
	}
	return nil
}

func (s *supervisor) close() {
	signal.Stop(s.signals)
	if !s.spec.Shim {
		s.shimsLock.Close()
	}
}

// wait passes signals on until the program, and every shim under it, has ended.
func (s *supervisor) wait(out *outputs) (Result, error) {
	var code int
	var err error
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		code, err = wait(s.cmd)
		_, _ = io.WriteString(s.watchdog, eventEnded)
		if !s.spec.Shim {
			awaitShims(s.shimsLock.File)
		}
	}()
	for {
		select {
		case <-ended:
			signalled := s.probe.stop(0)
			return Result{Code: code, Interrupted: signalled || !s.first.IsZero()}, err
		case <-out.broken:
			s.interrupt(syscall.SIGPIPE)
		case <-s.hangups:
			s.interrupt(syscall.SIGHUP)
		case <-s.spec.Interrupt:
			s.interrupt(syscall.SIGHUP)
		case sig := <-s.signals:
			s.handle(sig.(syscall.Signal), out)
		}
	}
}

func (s *supervisor) handle(sig syscall.Signal, out *outputs) {
	switch sig {
	case syscall.SIGWINCH:
		// The program may have asked for the size before it changed, so tell it again.
		for _, r := range out.relays {
			if r.resize() {
				s.send(sig)
			}
		}
	case syscall.SIGQUIT:
		if !s.sharesGroup {
			s.send(sig)
		}
	default:
		s.interrupt(sig)
	}
}

// interrupt asks the program to stop, unless that would repeat a request it has had.
func (s *supervisor) interrupt(cause syscall.Signal) {
	now := time.Now()
	asked := cause == syscall.SIGINT || cause == syscall.SIGTERM
	switch {
	case s.sharesGroup && s.reachedGroup(cause): // the program has had this signal itself
	case !s.first.IsZero() && (!asked || s.isRepeat(now)):
		return
	case cause == syscall.SIGTERM && !s.spec.Shim:
		s.send(syscall.SIGTERM)
	default:
		s.send(syscall.SIGINT)
	}
	s.last = now
	if s.first.IsZero() {
		s.first = now
		_, _ = io.WriteString(s.watchdog, eventInterrupted)
	}
}

// reachedGroup reports whether the whole process group has just been interrupted.
func (s *supervisor) reachedGroup(cause syscall.Signal) bool {
	if s.probe == nil {
		return cause == syscall.SIGINT // most likely Ctrl-C
	}
	signalled := s.probe.stop(probePatience)
	s.probe = startProbe()
	return signalled
}

// isRepeat reports whether a signal only repeats an earlier one: at once, or after Spec.RepeatAfter.
func (s *supervisor) isRepeat(now time.Time) bool {
	echo := sessionEcho
	if s.spec.Shim {
		echo = shimEcho
	}
	if now.Sub(s.last) < echo {
		return true
	}
	due, since := s.spec.RepeatAfter, now.Sub(s.first)
	isDelayedRepeat := !s.repeatDropped && since > due-due/10 && since < due+due/3
	s.repeatDropped = s.repeatDropped || isDelayedRepeat
	return isDelayedRepeat
}

// send signals the program and what it has started, as a terminal would.
// Errors mean that a process has already gone.
func (s *supervisor) send(sig syscall.Signal) {
	pid := s.cmd.Process.Pid
	if !s.sharesGroup {
		_ = syscall.Kill(-pid, sig)
		return
	}
	if s.cmd.Process.Signal(syscall.Signal(0)) != nil {
		return
	}
	below := sig
	if sig == syscall.SIGTERM {
		below = syscall.SIGINT // the tool's providers are among them
	}
	signalDescendants(childrenIn(syscall.Getpgrp()), pid, below)
	_ = s.cmd.Process.Signal(sig)
}

// signalDescendants signals children before their parents. A shim thus finds that
// its probe was signalled, and does not interrupt its tool a second time.
func signalDescendants(children map[int][]int, pid int, sig syscall.Signal) {
	own := children[pid]
	delete(children, pid) // a table that was read while processes came and went could hold a cycle
	for _, child := range own {
		signalDescendants(children, child, sig)
		_ = syscall.Kill(child, sig)
	}
}

// shimsVariable names a session's file on which each running shim holds a shared
// lock, so that the session can outlast them. A shell between the two dies at once
// on SIGTERM, while the tool still needs the session to save its state.
const shimsVariable = "PILLION_SHIMS_LOCK"

// joinSession keeps the session above, if there is one, waiting until this process ends.
func joinSession() {
	fd, err := syscall.Open(os.Getenv(shimsVariable), syscall.O_RDONLY|syscall.O_NONBLOCK|syscall.O_CLOEXEC, 0)
	if err == nil {
		_ = syscall.Flock(fd, syscall.LOCK_SH|syscall.LOCK_NB) // fails only when the session has stopped waiting
	}
}

// awaitShims returns once no shim holds the lock.
func awaitShims(lock *os.File) {
	for {
		if err := syscall.Flock(int(lock.Fd()), syscall.LOCK_EX); !errors.Is(err, syscall.EINTR) {
			return
		}
	}
}
