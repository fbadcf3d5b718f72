//go:build unix

package process

import (
	"context"
	"errors"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/pillion-iac/pillion/internal/retry"
)

// open makes a pipe or, for a terminal, a pseudo-terminal. Standard input,
// /dev/tty and job control stay with the real terminal.
func (r *relay) open() (err error) {
	r.terminal = term.IsTerminal(int(r.File.Fd()))
	if !r.terminal {
		r.from, r.programEnd, err = os.Pipe()
		return err
	}
	if r.from, r.programEnd, err = pty.Open(); err != nil {
		return err
	}
	if r.stopKeys, err = lendKeyboard(r.File, r.from, r.programEnd); err != nil {
		r.from.Close()
		r.programEnd.Close()
		return err
	}
	r.resize()
	return nil
}

// resize follows the real terminal's size, and reports whether it had one to follow.
func (r *relay) resize() bool { return r.terminal && pty.InheritSize(r.File, r.programEnd) == nil }

func readerLeft(err error) bool {
	return errors.Is(err, syscall.EPIPE) || errors.Is(err, syscall.ECONNRESET)
}

const keyboardTick = 25 * time.Millisecond

// A keyboard lets full-screen programs work although their output is a pseudo-terminal.
// They set the terminal's modes on their output, and a pager reads its keys there too.
type keyboard struct {
	terminal, inner int      // the real terminal, and the program's end of the pseudo-terminal
	master          *os.File // where to type for the program
	saved           *unix.Termios
	keysWaited      bool
}

// lendKeyboard sets up a pseudo-terminal. Until stop is called, its modes are copied
// to the real terminal whenever the program asks for single keys instead of lines.
func lendKeyboard(terminal, master, programEnd *os.File) (stop func(), err error) {
	k := &keyboard{terminal: int(terminal.Fd()), inner: int(programEnd.Fd()), master: master}
	modes, err := unix.IoctlGetTermios(k.inner, getModes)
	if err != nil {
		return nil, err
	}
	modes.Oflag &^= unix.OPOST // the real terminal translates line endings
	if err := unix.IoctlSetTermios(k.inner, setModes, modes); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	var following sync.WaitGroup
	following.Go(func() {
		for retry.Sleep(ctx, keyboardTick) == nil {
			k.follow()
		}
		k.restore()
	})
	return func() {
		cancel()
		following.Wait()
	}, nil
}

// follow copies the modes and passes on keys. It ignores errors, which mean that the terminal has gone.
func (k *keyboard) follow() {
	wanted, err := unix.IoctlGetTermios(k.inner, getModes)
	if err != nil || wanted.Lflag&unix.ICANON != 0 {
		k.restore()
		return
	}
	current, err := unix.IoctlGetTermios(k.terminal, getModes)
	if err != nil {
		return
	}
	// Checked each time, since a shell resets the modes while its job is suspended.
	if current.Lflag&unix.ICANON != 0 {
		modes := *current
		modes.Iflag, modes.Lflag, modes.Cc = wanted.Iflag, wanted.Lflag, wanted.Cc
		modes.Oflag &^= unix.ONLCR &^ wanted.Oflag
		k.saved = current
		_ = unix.IoctlSetTermios(k.terminal, setModes, &modes)
	}
	// If keys lie unread on the real terminal for a whole tick, the program is reading the pseudo-terminal.
	waiting, _ := unix.IoctlGetInt(k.terminal, countInput)
	unread, _ := unix.IoctlGetInt(k.inner, countInput)
	if waiting > 0 && k.keysWaited && unread == 0 { // with none unread, the write cannot block
		keys := make([]byte, waiting)
		n, _ := unix.Read(k.terminal, keys)
		_, _ = k.master.Write(keys[:max(n, 0)])
	}
	k.keysWaited = waiting > 0 && !k.keysWaited
}

func (k *keyboard) restore() {
	if k.saved != nil {
		_ = unix.IoctlSetTermios(k.terminal, setModes, k.saved)
	}
	k.saved, k.keysWaited = nil, false
}
