package process_test

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/creack/pty"
	"golang.org/x/term"

	"github.com/pillion-iac/pillion/internal/mask"
	"github.com/pillion-iac/pillion/internal/process"
	"github.com/pillion-iac/pillion/internal/test/must"
	"github.com/pillion-iac/pillion/internal/test/rig"
)

// The test binary plays each part of the chain, chosen by the name it is run under.
var roles = map[string]func() int{
	"session": func() int { return wrap("session", false) },
	"shim":    func() int { return wrap("shim", true) },
	"tool":    tool,
	"prompt":  prompt,
	"pager":   pager,
	"server":  server,
}

const secret = "tangerine-4471"

func TestMain(m *testing.M) {
	if role := roles[filepath.Base(os.Args[0])]; role != nil {
		os.Exit(role())
	}
	// Under nohup every chain would inherit ignoring SIGHUP. Catching it is not inherited.
	if signal.Ignored(syscall.SIGHUP) {
		signal.Notify(make(chan os.Signal, 1), syscall.SIGHUP)
	}
	os.Exit(m.Run())
}

// note appends a line to the journal that all the parts share.
func note(format string, args ...any) {
	journal, err := os.OpenFile(os.Getenv("JOURNAL"), os.O_WRONLY|os.O_APPEND, 0)
	if err == nil {
		fmt.Fprintf(journal, format+"\n", args...)
		journal.Close()
	}
}

func masking(w io.Writer) io.WriteCloser { return mask.New([][]byte{[]byte(secret)}).Writer(w) }

func wrap(name string, isShim bool) int {
	if isShim {
		signal.Notify(make(chan os.Signal, 1), syscall.SIGINT, syscall.SIGTERM)
	} else {
		_, stop := process.NotifyContext(context.Background())
		defer stop()
	}
	path, err := process.LookPath(os.Args[1], os.Getenv("PATH"))
	if err != nil {
		return process.ExitCode(err)
	}
	spec := process.Spec{
		Path: path, Args: os.Args[2:], Stdin: os.Stdin, Shim: isShim,
		Stdout: process.Stream{File: os.Stdout}, Stderr: process.Stream{File: os.Stderr},
		Started: func(int) { note("%s pid %d", name, os.Getpid()) },
	}
	if os.Getenv("NO_MASK") == "" {
		spec.Stdout.Filter, spec.Stderr.Filter = masking, masking
	}
	if isShim {
		spec.RepeatAfter, _ = time.ParseDuration(os.Getenv("REPEAT"))
	}
	if os.Getenv("HOLD") != "" {
		syscall.CloseOnExec(3)
		spec.Hold = os.NewFile(3, "hold")
	}
	result, err := process.Run(spec)
	note("%s ended: interrupted %v, error %v", name, result.Interrupted, err)
	return result.Code
}

// tool behaves as Terraform does: it keeps printing, and takes a while to stop.
func tool() int {
	signals := make(chan os.Signal, 8)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM)
	note("tool ignores hangups: %v", signal.Ignored(syscall.SIGHUP))
	note("tool pid %d", os.Getpid())
	shutdown, _ := time.ParseDuration(os.Getenv("SHUTDOWN"))
	stop, tick := time.After(time.Minute), time.Tick(20*time.Millisecond)
	for interrupted := false; ; {
		select {
		case <-tick:
			fmt.Println("still working")
		case <-signals:
			note("signal")
			if interrupted {
				return 8
			}
			interrupted, stop = true, time.After(shutdown)
		case <-stop:
			note("saved")
			return 1
		}
	}
}

// server runs no program, and waits for its context to end.
func server() int {
	ctx, stop := process.NotifyContext(context.Background())
	defer stop()
	note("server ignores hangups: %v", signal.Ignored(syscall.SIGHUP))
	<-ctx.Done()
	note("server ended: %v", context.Cause(ctx))
	return 0
}

// prompt asks on standard input and on /dev/tty, and reports each window size.
func prompt() int {
	resized := make(chan os.Signal, 1)
	signal.Notify(resized, syscall.SIGWINCH)
	note("tool pid %d", os.Getpid())
	report := func() {
		width, height, _ := term.GetSize(1)
		fmt.Printf("size %dx%d\n", width, height)
	}
	report()
	go func() {
		for range resized {
			report()
		}
	}()
	fmt.Printf("\x1b[1mterminals %v %v %v\x1b[0m\n", term.IsTerminal(0), term.IsTerminal(1), term.IsTerminal(2))
	tty, err := os.Open("/dev/tty")
	if err != nil {
		return 3
	}
	for i, input := range []*os.File{os.Stdin, tty} {
		fmt.Printf("Enter value %d: ", i+1)
		line, _ := bufio.NewReader(input).ReadString('\n')
		fmt.Fprintf(os.Stderr, "got %s and %s\n", strings.TrimSpace(line), secret)
	}
	return 0
}

// pager sets modes on its output, and waits for one key on the descriptor that its argument names.
func pager() int {
	note("tool pid %d", os.Getpid())
	if _, err := term.MakeRaw(1); err != nil {
		return 3
	}
	key := make([]byte, 1)
	_, _ = map[string]*os.File{"0": os.Stdin, "2": os.Stderr}[os.Args[1]].Read(key)
	note("key %s", key)
	return 0
}

// A chain is a running tree of real processes, in a session of its own.
type chain struct {
	*exec.Cmd
	t        *testing.T
	terminal *os.File
}

func newChain(t *testing.T, args ...string) *chain {
	t.Helper()
	dir := t.TempDir()
	self, err := os.Executable()
	must.Do(t, err)
	for role := range roles {
		must.Do(t, os.Symlink(self, filepath.Join(dir, role)))
	}
	journal := filepath.Join(dir, "journal")
	must.Do(t, os.WriteFile(journal, nil, 0o600))
	must.Do(t, os.WriteFile(filepath.Join(dir, "Makefile"), []byte("all:\n\tshim tool\n"), 0o600))
	if roles[args[0]] != nil {
		args = append([]string{filepath.Join(dir, args[0])}, args[1:]...)
	}
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Dir = dir
	cmd.Env = []string{"PATH=" + dir + ":" + os.Getenv("PATH"), "HOME=" + dir, "JOURNAL=" + journal, "SHUTDOWN=400ms", "GORACE=atexit_sleep_ms=0"}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	return &chain{Cmd: cmd, t: t}
}

// ignoringHangups returns a command line that runs args as nohup does, but leaves its streams alone.
func ignoringHangups(args ...string) []string {
	return append([]string{"sh", "-c", `trap '' HUP; exec "$@"`, "sh"}, args...)
}

// start runs the chain until its tool is ready. Its output goes to the file "output".
func (c *chain) start(onTerminal bool) {
	c.t.Helper()
	output, err := os.Create(filepath.Join(c.Dir, "output"))
	must.Do(c.t, err)
	if onTerminal {
		c.terminal, err = pty.StartWithSize(c.Cmd, &pty.Winsize{Cols: 100, Rows: 30})
		must.Do(c.t, err)
		go func() { _, _ = io.Copy(output, c.terminal) }()
	} else {
		if c.Stdout == nil {
			c.Stdout, c.Stderr = output, output
		}
		must.Do(c.t, c.Start())
	}
	c.t.Cleanup(func() {
		if c.t.Failed() {
			c.t.Logf("journal:\n%s\noutput:\n%s", c.read("journal"), strings.ReplaceAll(c.read("output"), "still working", ""))
		}
		_ = c.Process.Kill()
		c.terminal.Close()
		output.Close()
	})
	c.await("journal", "tool pid")
	c.await("journal", "shim pid")
}

func (c *chain) read(file string) string {
	text, _ := os.ReadFile(filepath.Join(c.Dir, file))
	return string(bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n")))
}

func (c *chain) await(file, text string) {
	c.t.Helper()
	rig.Eventually(c.t, text+" in the "+file, func() bool { return strings.Contains(c.read(file), text) })
}

func (c *chain) pid(role string) int {
	c.t.Helper()
	c.await("journal", role+" pid ")
	_, rest, _ := strings.Cut(c.read("journal"), role+" pid ")
	pid, err := strconv.Atoi(strings.Fields(rest)[0])
	must.Do(c.t, err)
	return pid
}

func (c *chain) press(keys string) {
	c.t.Helper()
	_, err := c.terminal.WriteString(keys)
	must.Do(c.t, err)
}

func (c *chain) exitCode() int {
	_ = c.Wait()
	return c.ProcessState.ExitCode()
}

// wantGraceful checks that the tool had one signal, and saved before the named wrapper ended.
func (c *chain) wantGraceful(wrapper string) {
	c.t.Helper()
	c.await("journal", wrapper+" ended")
	_ = c.Wait()
	before, after, _ := strings.Cut(c.read("journal"), wrapper+" ended")
	if strings.Count(before+after, "signal\n") != 1 || !strings.Contains(before, "saved\n") {
		c.t.Errorf("want one signal, then a save, then the end of the %s", wrapper)
	}
	if !strings.HasPrefix(after, ": interrupted true, error <nil>") {
		c.t.Errorf("the %s did not report a clean interrupt", wrapper)
	}
}
