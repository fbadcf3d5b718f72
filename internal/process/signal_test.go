package process_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/creack/pty"

	"github.com/pillion-iac/pillion/internal/test/must"
	"github.com/pillion-iac/pillion/internal/test/rig"
)

var shapes = map[string][]string{
	"shim alone": {"shim", "tool"},
	"direct":     {"session", "shim", "tool"},
	"shell":      {"session", "sh", "-c", "shim tool; exit $?"},
	"pipeline":   {"session", "sh", "-c", "shim tool | cat"},
	"make":       {"session", "make"},
}

func kill(sig syscall.Signal, group bool) func(*chain) {
	return func(c *chain) {
		pid := c.Process.Pid
		if group {
			pid = -pid
		}
		must.Do(c.t, syscall.Kill(pid, sig))
	}
}

func ctrlC(c *chain) { c.press("\x03") }

// alongside starts a subtest, and lets its parent go on. The chains mostly sleep,
// so this runs more of them at once than t.Parallel would.
func alongside(t *testing.T, running *sync.WaitGroup, name any, test func(*testing.T)) {
	running.Go(func() { t.Run(fmt.Sprint(name), test) })
}

func TestToolGetsExactlyOneSignal(t *testing.T) {
	t.Parallel()
	for _, way := range []struct {
		name     string
		terminal bool
		send     func(*chain)
	}{
		{"SIGINT to the group", false, kill(syscall.SIGINT, true)},
		{"SIGTERM to the group", false, kill(syscall.SIGTERM, true)},
		{"SIGHUP to the group", false, kill(syscall.SIGHUP, true)},
		{"SIGINT to the wrapper", false, kill(syscall.SIGINT, false)},
		{"SIGTERM to the wrapper", false, kill(syscall.SIGTERM, false)},
		{"Ctrl-C", true, ctrlC},
		{"terminal, SIGINT to the wrapper", true, kill(syscall.SIGINT, false)},
		{"terminal, SIGTERM to the wrapper", true, kill(syscall.SIGTERM, false)},
		{"terminal, SIGTERM to the group", true, kill(syscall.SIGTERM, true)},
		{"terminal, SIGHUP to the group", true, kill(syscall.SIGHUP, true)},
	} {
		var running sync.WaitGroup
		for shape, args := range shapes {
			alongside(t, &running, way.name+"/"+shape, func(t *testing.T) {
				if shape == "make" {
					rig.NeedsTools(t)
				}
				c := newChain(t, args...)
				c.start(way.terminal)
				c.await("output", "still working")
				way.send(c)
				c.wantGraceful(args[0])
			})
		}
		running.Wait()
	}
}

func TestSecondInterruptGetsThrough(t *testing.T) {
	t.Parallel()
	for _, terminal := range []bool{true, false} {
		c := newChain(t, shapes["direct"]...)
		c.Env = append(c.Env, "SHUTDOWN=20s", "REPEAT=15s")
		c.start(terminal)
		send, pause := ctrlC, time.Duration(0)
		if !terminal {
			send, pause = kill(syscall.SIGINT, false), 1100*time.Millisecond
		}
		send(c)
		c.await("journal", "signal")
		time.Sleep(pause)
		send(c)
		if code := c.exitCode(); code != 8 {
			t.Errorf("terminal %v: exit code %d, want the tool's 8", terminal, code)
		}
	}
}

func TestDelayedRepeatIsDropped(t *testing.T) {
	t.Parallel()
	var running sync.WaitGroup
	defer running.Wait()
	for _, terminal := range []bool{true, false} {
		alongside(t, &running, terminal, func(t *testing.T) {
			c := newChain(t, shapes["shell"]...)
			c.Env = append(c.Env, "SHUTDOWN=2s", "REPEAT=1500ms")
			c.start(terminal)
			kill(syscall.SIGINT, true)(c)
			c.await("journal", "signal")
			time.Sleep(1400 * time.Millisecond)
			must.Do(t, syscall.Kill(c.pid("shim"), syscall.SIGINT))
			c.wantGraceful("session")
		})
	}
}

func TestSignalToSessionReachesToolUnderTerragrunt(t *testing.T) {
	t.Parallel()
	c := newChain(t, "session", rig.Tool(t, "terragrunt"), "run", "--no-auto-init", "--", "apply")
	const terragruntRepeat = 15 * time.Second
	shim := filepath.Join(c.Dir, "terraform")
	script := "#!/bin/sh\ncase $1 in apply) exec shim tool;; *) echo Terraform v1.9.0;; esac\n"
	must.Do(t, os.WriteFile(shim, []byte(script), 0o700))
	c.Args = append(c.Args[:3], append([]string{"--working-dir", "unit"}, c.Args[3:]...)...)
	must.Do(t, os.Mkdir(filepath.Join(c.Dir, "unit"), 0o700))
	for _, name := range []string{"terragrunt.hcl", "main.tf"} {
		must.Do(t, os.WriteFile(filepath.Join(c.Dir, "unit", name), nil, 0o600))
	}
	// Long enough for Terragrunt's own repeat to arrive.
	c.Env = append(c.Env, "TG_TF_PATH="+shim, "SHUTDOWN=16s", "REPEAT="+terragruntRepeat.String())
	c.start(false)
	kill(syscall.SIGTERM, false)(c)
	// Had Terragrunt been the one to deliver it, the tool would outlast this by far.
	time.Sleep(terragruntRepeat - 5*time.Second)
	if !strings.Contains(c.read("journal"), "signal") {
		t.Error("the tool has had no signal yet")
	}
	c.wantGraceful("session")
}

func TestClosedPipeIsOneInterrupt(t *testing.T) {
	t.Parallel()
	for _, shape := range []string{"shim alone", "shell"} {
		for _, noMask := range []string{"", "1"} {
			c := newChain(t, shapes[shape]...)
			r, w, err := os.Pipe()
			must.Do(t, err)
			c.Stdout, c.Stderr, c.Env = w, w, append(c.Env, "NO_MASK="+noMask)
			c.start(false)
			w.Close()
			r.Close()
			c.wantGraceful(shapes[shape][0])
		}
	}
}

func TestClosedTerminalIsOneInterrupt(t *testing.T) {
	t.Parallel()
	for _, noMask := range []string{"", "1"} {
		c := newChain(t, shapes["shell"]...)
		c.Env = append(c.Env, "NO_MASK="+noMask)
		terminal, err := pty.Start(c.Cmd)
		must.Do(t, err)
		c.await("journal", "tool pid")
		c.await("journal", "shim pid")
		must.Do(t, terminal.Close())
		c.wantGraceful("session")
	}
}

func TestShimOutlivesKilledSession(t *testing.T) {
	t.Parallel()
	c := newChain(t, shapes["shell"]...)
	c.start(false)
	kill(syscall.SIGKILL, false)(c)
	c.wantGraceful("shim")
}

func TestNotifyContext(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		args    []string
		signals []syscall.Signal
		want    string
	}{
		{[]string{"server"}, []syscall.Signal{syscall.SIGINT}, "false\nserver ended: interrupt"},
		{[]string{"server"}, []syscall.Signal{syscall.SIGTERM}, "false\nserver ended: terminated"},
		{[]string{"server"}, []syscall.Signal{syscall.SIGHUP}, "false\nserver ended: hangup"},
		{ignoringHangups("server"), []syscall.Signal{syscall.SIGHUP, syscall.SIGTERM}, "true\nserver ended: terminated"},
	} {
		chain := newChain(t, c.args...)
		must.Do(t, chain.Start())
		chain.await("journal", "server ignores")
		for _, sig := range c.signals {
			kill(sig, false)(chain)
		}
		if chain.exitCode() != 0 || !strings.Contains(chain.read("journal"), c.want) {
			t.Errorf("%v: the journal is %q", c.signals, chain.read("journal"))
		}
	}
}

func TestIgnoredHangupStaysIgnored(t *testing.T) {
	t.Parallel()
	var running sync.WaitGroup
	defer running.Wait()
	for _, shape := range []string{"shim alone", "direct", "shell"} {
		for _, terminal := range []bool{false, true} {
			alongside(t, &running, fmt.Sprint(shape, ", terminal ", terminal), func(t *testing.T) {
				c := newChain(t, ignoringHangups(shapes[shape]...)...)
				c.start(terminal)
				kill(syscall.SIGHUP, true)(c)
				for _, role := range []string{"shim", "tool"} {
					must.Do(t, syscall.Kill(c.pid(role), syscall.SIGHUP))
				}
				printed := len(c.read("output"))
				rig.Eventually(t, "the tool goes on, or stops", func() bool {
					return len(c.read("output")) > printed+10*len("still working") || strings.Contains(c.read("journal"), "ended")
				})
				if journal := c.read("journal"); strings.Contains(journal, "signal") || !strings.Contains(journal, "tool ignores hangups: true") {
					t.Error("the hangup was not ignored")
				}
				kill(syscall.SIGTERM, false)(c)
				c.wantGraceful(shapes[shape][0])
			})
		}
	}
}

// The tool's daemon keeps the tool's output open, and so keeps the watchdog's readers of it running.
func TestHoldLastsAsLongAsTheToolOfAKilledShim(t *testing.T) {
	t.Parallel()
	for _, interruptedBefore := range []bool{false, true} {
		c := newChain(t, "shim", "sh", "-c", `sleep 600 & echo "daemon pid $!" >>"$JOURNAL"; exec tool`)
		reader, hold, err := os.Pipe()
		must.Do(t, err)
		defer reader.Close()
		c.ExtraFiles, c.Env = []*os.File{hold}, append(c.Env, "HOLD=1", "SHUTDOWN=1s")
		c.start(false)
		must.Do(t, hold.Close())
		daemon := c.pid("daemon")
		t.Cleanup(func() { _ = syscall.Kill(daemon, syscall.SIGKILL) })
		if interruptedBefore {
			kill(syscall.SIGTERM, false)(c)
			c.await("journal", "signal")
			printed := len(c.read("output"))
			rig.Eventually(t, "the shim goes on", func() bool { return len(c.read("output")) > printed+len("still working\n") })
		}
		kill(syscall.SIGKILL, false)(c)
		awaitClosed(t, reader)
		if journal := c.read("journal"); strings.Count(journal, "signal\n") != 1 || !strings.Contains(journal, "saved\n") {
			t.Error("want one signal and a save before the hold is let go")
		}
		if !rig.Alive(daemon) {
			t.Error("the daemon has ended, so this shows nothing")
		}
		_ = c.Wait()
	}
}

func TestTerminalStaysATerminal(t *testing.T) {
	t.Parallel()
	c := newChain(t, rig.Tool(t, "bash"), "--norc", "-m", "-c", "session shim prompt; echo suspended; read -r line; fg; echo exit $?")
	c.start(true)
	c.await("output", "size 100x30\n\x1b[1mterminals true true true\x1b[0m\nEnter value 1: ")

	must.Do(t, pty.Setsize(c.terminal, &pty.Winsize{Cols: 132, Rows: 43}))
	c.await("output", "size 132x43\n")

	c.press("\x1a")
	c.await("output", "suspended\n")
	rig.Eventually(t, "the tool to be suspended", func() bool {
		stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", c.pid("tool")))
		return strings.Contains(string(stat), ") T ")
	})
	c.press("\nyes\n")
	c.await("output", "got yes and ***\n")
	c.await("output", "Enter value 2: ")
	c.press("again\n")
	c.await("output", "got again and ***\n")
	c.await("output", "exit 0\n")
	c.await("journal", "session ended: interrupted false")
	if output := c.read("output"); strings.Contains(output, "\r\n") || strings.Contains(output, secret) {
		t.Errorf("line endings were doubled, or the secret shows: %q", output)
	}
}

// less reads its keys from standard error; curses programs, from standard input.
func TestFullScreenProgramsGetSingleKeys(t *testing.T) {
	t.Parallel()
	for _, keyboard := range []string{"0", "2"} {
		c := newChain(t, "sh", "-c", `before=$(stty -g); session shim pager $0; [ "$before" = "$(stty -g)" ] && echo restored`, keyboard)
		c.start(true)
		c.press("q")
		c.await("journal", "key q")
		c.await("output", "restored")
	}
}
