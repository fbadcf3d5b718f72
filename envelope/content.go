package envelope

import (
	"bytes"
	"io"
	"runtime"
	"sync"

	"github.com/klauspost/compress/zstd"
)

// frameSize is how much content this version puts in each frame.
const frameSize = 1 << 20

// Content is an object's content, held in memory as compressed frames. It can
// be sealed any number of times without being compressed again, and is immutable.
type Content struct {
	frames []frame
	size   int64
}

type frame struct {
	size int
	data []byte
}

type frameBuffer = [frameSize]byte

var (
	buffers = sync.Pool{New: func() any { return new(frameBuffer) }}

	encoder = sync.OnceValue(func() *zstd.Encoder {
		return must(zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderCRC(false),
			zstd.WithEncoderConcurrency(workers()), zstd.WithWindowSize(frameSize), zstd.WithZeroFrames(true)))
	})
	decoder = sync.OnceValue(func() *zstd.Decoder {
		return must(zstd.NewReader(nil, zstd.WithDecoderConcurrency(workers()),
			zstd.WithDecoderMaxMemory(2*maxFrameSize), zstd.WithDecodeAllCapLimit(true)))
	})
)

// workers is how many frames are worked on at once. Past the cap, loopback is the limit and memory the cost.
func workers() int { return min(runtime.GOMAXPROCS(0), 8) }

// NewContent compresses data, on all cores.
func NewContent(data []byte) *Content {
	frames := make([]frame, max(1, (len(data)+frameSize-1)/frameSize))
	_ = onAllCores(len(frames), func(i int) error {
		frames[i] = compress(data[i*frameSize : min(len(data), (i+1)*frameSize)])
		return nil
	})
	return &Content{frames, int64(len(data))}
}

// compress returns a frame that holds no more memory than it needs.
func compress(plain []byte) frame {
	scratch := buffers.Get().(*frameBuffer)
	defer buffers.Put(scratch)
	return frame{len(plain), bytes.Clone(encoder().EncodeAll(plain, scratch[:0]))}
}

// ReadContent compresses r, on all cores, as it arrives. It never holds more
// than a few frames of plaintext. It stops with ErrTooLarge past MaxContentSize.
func ReadContent(r io.Reader) (*Content, error) {
	var frames []*frame
	var compressing sync.WaitGroup
	defer compressing.Wait()
	content, slots := &Content{}, make(chan struct{}, workers()+1)
	for more := true; more; {
		slots <- struct{}{}
		plain := buffers.Get().(*frameBuffer)
		size, err := fill(r, plain[:])
		more = err == nil
		// An error that wraps io.EOF is a connection that broke, and not the end.
		if !more && err != io.EOF { //nolint:errorlint // see above
			return nil, err
		}
		content.size += int64(size)
		if content.size > MaxContentSize {
			return nil, ErrTooLarge
		}
		if size == 0 && len(frames) > 0 {
			break
		}
		f := new(frame)
		frames = append(frames, f)
		compressing.Go(func() {
			*f = compress(plain[:size])
			buffers.Put(plain)
			<-slots
		})
	}
	compressing.Wait()
	for _, f := range frames {
		content.frames = append(content.frames, *f)
	}
	return content, nil
}

// fill differs from io.ReadFull in keeping the reader's own error, so that an
// upload that was cut off (io.ErrUnexpectedEOF) is not taken for one that ended.
func fill(r io.Reader, buffer []byte) (size int, err error) {
	for size < len(buffer) && err == nil {
		var n int
		n, err = r.Read(buffer[size:])
		size += n
	}
	return size, err
}

// Size is the length of the plaintext.
func (c *Content) Size() int64 { return c.size }

func (c *Content) Bytes() ([]byte, error) {
	plain := make([]byte, 0, c.size+decodeSlack)
	for _, f := range c.frames {
		part, err := f.decode(plain[len(plain):])
		if err != nil {
			return nil, err
		}
		plain = append(plain, part...) // copies nothing, unless the decoder moved it
	}
	return plain, nil
}

// WriteTo writes the plaintext, decompressing on all cores just ahead of w.
func (c *Content) WriteTo(w io.Writer) (written int64, err error) {
	type decoded struct {
		plain []byte
		err   error
	}
	lanes := make([]chan decoded, min(workers()+1, len(c.frames)))
	start := func(i int, buffer []byte) {
		go func() {
			plain, err := c.frames[i].decode(buffer)
			lanes[i%len(lanes)] <- decoded{plain, err}
		}()
	}
	for i := range lanes {
		lanes[i] = make(chan decoded, 1)
		start(i, nil)
	}
	for i := range c.frames {
		next := <-lanes[i%len(lanes)]
		if next.err != nil {
			return written, next.err
		}
		n, err := w.Write(next.plain)
		written += int64(n)
		if err != nil {
			return written, err
		}
		if i+len(lanes) < len(c.frames) {
			start(i+len(lanes), next.plain)
		}
	}
	return written, nil
}

// Reader returns the plaintext, decompressing each frame only when it is reached.
func (c *Content) Reader() io.Reader { return &contentReader{frames: c.frames} }

type contentReader struct {
	frames         []frame
	buffer, unread []byte
}

func (r *contentReader) Read(p []byte) (n int, err error) {
	for len(r.unread) == 0 {
		if len(r.frames) == 0 {
			return 0, io.EOF
		}
		if r.buffer, err = r.frames[0].decode(r.buffer); err != nil {
			return 0, err
		}
		r.unread, r.frames = r.buffer, r.frames[1:]
	}
	n = copy(p, r.unread)
	r.unread = r.unread[n:]
	return n, nil
}

// decodeSlack is spare room that lets the decoder use its fastest copy loop.
const decodeSlack = 64

// decode returns the frame's plaintext, in buffer if that has room.
func (f frame) decode(buffer []byte) ([]byte, error) {
	if cap(buffer) < f.size+decodeSlack {
		buffer = make([]byte, 0, f.size+decodeSlack)
	}
	plain, err := decoder().DecodeAll(f.data, buffer[:0:f.size+decodeSlack])
	if err != nil || len(plain) != f.size {
		return nil, damaged("a frame does not decompress to the size that it states")
	}
	return plain, nil
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
