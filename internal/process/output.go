package process

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"sync"
	"time"
)

const (
	chunkSize = 64 << 10
	// A background process may keep a pipe open after the program has ended. A relay
	// gives up on it after lingerTicks ticks with nothing to pass on, or after more bytes
	// than any pipe holds. Counting ticks means that a slow reader or a paused machine loses nothing.
	lingerTick  = 10 * time.Millisecond
	lingerTicks = 25
	lingerBytes = 4 << 20
)

// outputs are the relays between a program and its Streams.
type outputs struct {
	relays  []*relay
	broken  chan struct{} // gets a value when a destination stops taking output
	ended   chan struct{} // closed when the program has ended
	running sync.WaitGroup
}

// A relay copies from a pipe or pseudo-terminal to a Stream.
type relay struct {
	Stream
	from, programEnd *os.File
	terminal         bool
	stopKeys         func() // set for a terminal
	broken           chan<- struct{}
	err              error // the first failed write
}

// connect gives cmd its standard output and error.
func connect(cmd *exec.Cmd, stdout, stderr Stream) (*outputs, error) {
	o := &outputs{broken: make(chan struct{}, 2), ended: make(chan struct{})}
	var err error
	cmd.Stdout, err = o.open(stdout)
	cmd.Stderr = cmd.Stdout
	sharesRelay := len(o.relays) == 1 && sameDestination(stdout, stderr)
	if err == nil && !sharesRelay {
		cmd.Stderr, err = o.open(stderr)
	}
	if err != nil {
		_ = o.finish() // nothing was written
		return nil, fmt.Errorf("cannot connect the output of %s: %w", cmd.Path, err)
	}
	return o, nil
}

func sameDestination(a, b Stream) bool {
	infoA, errA := a.File.Stat()
	infoB, errB := b.File.Stat()
	return errA == nil && errB == nil && os.SameFile(infoA, infoB) && (a.Filter == nil) == (b.Filter == nil)
}

// open returns the file that the program writes to. A pipe is relayed even with
// no filter, since the program would die if it saw that pipe close.
func (o *outputs) open(stream Stream) (io.Writer, error) {
	if stream.File == nil {
		return nil, nil
	}
	info, err := stream.File.Stat()
	if err != nil {
		return nil, err
	}
	if stream.Filter == nil && info.Mode()&(fs.ModeNamedPipe|fs.ModeSocket) == 0 {
		return stream.File, nil
	}
	r := &relay{Stream: stream, broken: o.broken}
	if err := r.open(); err != nil {
		return nil, err
	}
	o.relays = append(o.relays, r)
	o.running.Go(func() { r.run(o.ended) })
	return r.programEnd, nil
}

// finish passes on the last of the output.
func (o *outputs) finish() error {
	for _, r := range o.relays {
		if r.terminal {
			r.stopKeys()
		}
		r.programEnd.Close()
	}
	close(o.ended)
	o.running.Wait()
	var lost error
	for _, r := range o.relays {
		r.from.Close()
		if r.err != nil && !r.terminal && !readerLeft(r.err) {
			lost = fmt.Errorf("some output was lost: %w", r.err)
		}
	}
	return lost
}

// Write never fails: once the destination has, the rest is discarded.
func (r *relay) Write(p []byte) (int, error) {
	if r.err == nil {
		_, r.err = r.File.Write(p)
		// A terminal that goes away sends SIGHUP, which is already an interrupt.
		if r.err != nil && !r.terminal {
			r.broken <- struct{}{}
		}
	}
	return len(p), nil
}

// run copies until the output ends, or has lingered too long after the program ended.
func (r *relay) run(ended <-chan struct{}) {
	var to io.Writer = r
	var filterErr error
	if r.Filter != nil {
		filter := r.Filter(r)
		defer func() { r.err = errors.Join(r.err, filterErr, filter.Close()) }()
		to = filter
	}
	chunks, done := make(chan []byte, 1), make(chan struct{})
	defer close(done)
	go r.read(chunks, done)

	var ticks <-chan time.Time
	for waited, late := 0, 0; waited < lingerTicks && late < lingerBytes; {
		select {
		case chunk, more := <-chunks:
			if !more {
				return
			}
			if filterErr == nil {
				_, filterErr = to.Write(chunk)
			}
			if ended == nil {
				late += len(chunk)
			}
		case <-ended:
			ended, ticks = nil, time.Tick(lingerTick)
		case <-ticks:
			if len(chunks) == 0 {
				waited++
			}
		}
	}
}

// read takes turns with three buffers: it fills one while another waits in chunks and run passes on the third.
func (r *relay) read(chunks chan<- []byte, done <-chan struct{}) {
	defer close(chunks)
	var buffers [3][chunkSize]byte
	for i := 0; ; i = (i + 1) % len(buffers) {
		n, err := r.from.Read(buffers[i][:])
		if err != nil {
			return // a pseudo-terminal ends with EIO
		}
		select {
		case chunks <- buffers[i][:n]:
		case <-done:
			return
		}
	}
}
