package envelope

import (
	"bytes"
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/binary"
	"errors"
	"fmt"
	"runtime"

	"golang.org/x/sync/errgroup"
)

const (
	frameHeadSize = 4 + 4   // content size, sealed size
	frameOverhead = 12 + 16 // nonce, tag
	minFrameSize  = 64 << 10
	maxFrameSize  = 4 << 20
)

// A Sealer seals one object. It holds that object's key and not the data key,
// so a process that is handed one, as JSON, can open nothing else.
type Sealer struct {
	Head []byte `json:"head"`
	Key  []byte `json:"key"`
}

// Format implements fmt.Formatter, and keeps the key from being printed.
func (s Sealer) Format(f fmt.State, _ rune) { fmt.Fprint(f, "sealer") }

// Sealer prepares an object under k, with a fresh salt.
func (k DataKey) Sealer(context Context, meta map[string]string) (Sealer, error) {
	header := Header{Context: context, Salt: random(saltSize), Key: k.WrappedKey, Meta: meta}
	head, err := header.encode()
	if err != nil {
		return Sealer{}, err
	}
	if subtle.ConstantTimeCompare(commit(k.Secret, bindingOf(context.Environment, k.Number)), k.Commitment) != 1 {
		return Sealer{}, fmt.Errorf("cannot seal %s: %v is not its environment's", context, k)
	}
	return Sealer{Head: head, Key: header.objectKey(k)}, nil
}

// Seal returns content as a whole object under k.
func (k DataKey) Seal(context Context, meta map[string]string, content *Content) ([]byte, error) {
	sealer, err := k.Sealer(context, meta)
	if err != nil {
		return nil, err
	}
	return sealer.Seal(content)
}

func (s Sealer) Seal(content *Content) ([]byte, error) {
	switch {
	case len(s.Key) != keySize || !IsSealed(s.Head):
		return nil, errors.New("the sealer has no header or no key")
	case content.size > MaxContentSize:
		return nil, ErrTooLarge
	case len(content.frames) == 0:
		content = NewContent(nil)
	}
	crypt := newFrameCipher(s.Key, s.Head, len(content.frames))
	offsets := []int{len(s.Head)}
	for i, f := range content.frames {
		offsets = append(offsets, offsets[i]+frameHeadSize+frameOverhead+len(f.data))
	}
	object := make([]byte, offsets[len(content.frames)])
	copy(object, s.Head)
	return object, onAllCores(len(content.frames), func(i int) error {
		f, out := content.frames[i], object[offsets[i]:offsets[i]:offsets[i+1]]
		out = binary.BigEndian.AppendUint32(out, uint32(f.size))
		out = binary.BigEndian.AppendUint32(out, uint32(frameOverhead+len(f.data)))
		crypt.Seal(out, nil, f.data, crypt.binding(i, f.size))
		return nil
	})
}

// Open authenticates the whole object and returns its content. It decrypts in
// place: the bytes given to Parse are used up, whether or not it succeeds.
func (o *Object) Open(key DataKey) (*Content, error) {
	if !bytes.Equal(o.Key.Commitment, key.Commitment) {
		return nil, damaged(fmt.Sprintf("it is not sealed with this environment's data key %d", key.Number))
	}
	content, err := splitFrames(o.body)
	if err != nil {
		return nil, err
	}
	crypt := newFrameCipher(o.objectKey(key), o.head, len(content.frames))
	err = onAllCores(len(content.frames), func(i int) (err error) {
		f := &content.frames[i]
		if f.data, err = crypt.Open(f.data[:0], nil, f.data, crypt.binding(i, f.size)); err != nil {
			return damaged("it fails authentication")
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return content, nil
}

// splitFrames finds the sealed frames in body, and checks every size that they claim.
func splitFrames(body []byte) (*Content, error) {
	content := &Content{}
	for len(body) > 0 || len(content.frames) == 0 {
		if len(body) < frameHeadSize {
			return nil, damaged("it is cut short")
		}
		size, sealedSize := int64(binary.BigEndian.Uint32(body)), int64(binary.BigEndian.Uint32(body[4:]))
		body = body[frameHeadSize:]
		if sealedSize > int64(len(body)) {
			return nil, damaged("it is cut short")
		}
		last := sealedSize == int64(len(body))
		if size > maxFrameSize || size < minFrameSize && !last || sealedSize < frameOverhead {
			return nil, damaged("a frame has an impossible size")
		}
		content.size += size
		if content.size > MaxContentSize {
			return nil, errClaimsTooMuch
		}
		content.frames = append(content.frames, frame{int(size), body[:sealedSize:sealedSize]})
		body = body[sealedSize:]
	}
	return content, nil
}

func (h Header) objectKey(key DataKey) []byte {
	info := []byte("object ")
	for _, field := range []string{h.Context.Environment, h.Context.Kind, h.Context.Name, h.Context.Version} {
		info = append(binary.BigEndian.AppendUint32(info, uint32(len(field))), field...)
	}
	return derive(key.Secret, h.Salt, string(info))
}

type frameCipher struct {
	cipher.AEAD
	headHash [sha256.Size]byte
	frames   int
}

// newFrameCipher takes a key of keySize bytes, which AES never refuses.
func newFrameCipher(key, head []byte, frames int) frameCipher {
	// Random nonces are the only GCM that Go's FIPS module approves.
	aead := must(cipher.NewGCMWithRandomNonce(must(aes.NewCipher(key))))
	return frameCipher{aead, sha256.Sum256(head), frames}
}

// binding ties a frame to the header, its position, its size and whether it is the last.
func (c frameCipher) binding(index, size int) []byte {
	binding := binary.BigEndian.AppendUint32(c.headHash[:], uint32(index))
	binding = binary.BigEndian.AppendUint32(binding, uint32(size))
	if index == c.frames-1 {
		return append(binding, 1)
	}
	return append(binding, 0)
}

// onAllCores calls do for each i below n, and stops at the first error.
func onAllCores(n int, do func(i int) error) error {
	if n == 1 {
		return do(0)
	}
	group, failed := errgroup.WithContext(context.Background())
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i := 0; i < n && failed.Err() == nil; i++ {
		group.Go(func() error { return do(i) })
	}
	return group.Wait()
}
