//go:build unix

package process

import (
	"io"
	"os"
	"os/exec"
	"strconv"
	"syscall"
	"time"
)

// watchdogScript reads events until it is dismissed, or until its input ends,
// which means that this process was killed. It then discards the program's output
// (descriptors 4 and 5), interrupts the program unless that was done, and keeps
// descriptor 3 open until the program has gone or is a zombie.
const watchdogScript = `
while read -r event; do
	[ "$event" = interrupted ] || exit
	interrupted=yes
done
exec cat <&4 3<&- &
exec cat <&5 3<&- &
[ "$interrupted" ] || kill -s INT "$1"
while kill -0 "$1" && ! grep -q '^State:.Z' "/proc/$1/status"; do
	sleep 0.1
done`

// The events that a watchdog is told of.
const (
	eventInterrupted = "interrupted\n"
	eventEnded       = "ended\n"
)

// startWatchdog starts an idle process that stops the program gracefully if this
// one is killed. Otherwise the program's next line of output would end it by
// SIGPIPE, with its work unsaved. Events go to the writer that it returns.
func startWatchdog(pid int, hold *os.File, relays []*relay) io.Writer {
	cmd := exec.Command("/bin/sh", "-c", watchdogScript, "pillion-watchdog", strconv.Itoa(pid))
	cmd.Env, cmd.Dir, cmd.SysProcAttr = []string{}, "/", &syscall.SysProcAttr{Setpgid: true}
	cmd.ExtraFiles = []*os.File{hold, nil, nil}
	for i, r := range relays {
		cmd.ExtraFiles[1+i] = r.from
	}
	events, err := cmd.StdinPipe()
	if err != nil || cmd.Start() != nil {
		return io.Discard // this system has no shell
	}
	go cmd.Wait() //nolint:errcheck // its exit code says nothing
	return events
}

// probePatience allows for a sender that signals this process first and its group next.
const probePatience = 50 * time.Millisecond

// A signalProbe is an idle process in this process group. A Go program cannot see
// whether a signal was sent to it alone, but one sent to the group ends the probe too.
type signalProbe struct {
	cmd   *exec.Cmd
	stdin io.Closer
	code  chan int
}

// startProbe returns nil on a system with no shell.
func startProbe() *signalProbe {
	cmd := exec.Command("/bin/sh", "-c", "trap '' HUP QUIT; read -r line")
	cmd.Env = []string{}
	stdin, err := cmd.StdinPipe()
	if err != nil || cmd.Start() != nil {
		return nil
	}
	probe := &signalProbe{cmd: cmd, stdin: stdin, code: make(chan int, 1)}
	go func() {
		code, _ := wait(cmd)
		probe.code <- code
	}()
	return probe
}

// stop ends the probe, and reports whether SIGINT or SIGTERM did so first.
func (p *signalProbe) stop(patience time.Duration) (signalled bool) {
	if p == nil {
		return false
	}
	dismissal := time.AfterFunc(patience, func() {
		p.stdin.Close()
		_ = p.cmd.Process.Signal(syscall.SIGCONT) // it may have been suspended
	})
	defer dismissal.Stop()
	code := <-p.code
	return code == signalBase+int(syscall.SIGINT) || code == signalBase+int(syscall.SIGTERM)
}
