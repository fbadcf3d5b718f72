package envelope_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"

	"github.com/pillion-iac/pillion/envelope"
	"github.com/pillion-iac/pillion/internal/test/must"
)

const (
	mib         = 1 << 20
	preludeSize = 12
)

var aState = envelope.Context{Environment: "0123abcd", Kind: "state", Name: "live/prod/net", Version: "00000001-a"}

// A fakeKey hides nothing: its wrap is its material, the binding and the data key.
type fakeKey struct {
	id, material string
	// unwrap, if set, answers in the key's place.
	unwrap func(context.Context) ([]byte, error)
}

func (k fakeKey) ID() string { return k.id }

func (k fakeKey) Wrap(_ context.Context, dataKey []byte, binding string) (envelope.Wrap, error) {
	return envelope.Wrap{Version: "1", Data: append([]byte(k.material+binding+":"), dataKey...)}, nil
}

func (k fakeKey) Unwrap(ctx context.Context, wrap envelope.Wrap, binding string) ([]byte, error) {
	if k.unwrap != nil {
		return k.unwrap(ctx)
	}
	if dataKey, ok := bytes.CutPrefix(wrap.Data, []byte(k.material+binding+":")); ok {
		return dataKey, nil
	}
	return nil, envelope.ErrWrongKey
}

func (k fakeKey) answering(unwrap func(context.Context) ([]byte, error)) fakeKey {
	k.unwrap = unwrap
	return k
}

var (
	keyA = fakeKey{id: "fake://a", material: "a"}
	keyB = fakeKey{id: "other://b", material: "b"}
)

func newDataKey(keys ...envelope.Key) envelope.DataKey {
	return must.Get(envelope.NewDataKey(context.Background(), aState.Environment, 1, keys, nil))
}

func seal(key envelope.DataKey, plain []byte) []byte {
	return must.Get(key.Seal(aState, map[string]string{"author": "ci"}, envelope.NewContent(plain)))
}

// open leaves sealed as it is.
func open(sealed []byte, key envelope.DataKey) (*envelope.Content, error) {
	object, err := envelope.Parse(bytes.Clone(sealed))
	if err != nil {
		return nil, err
	}
	return object.Open(key)
}

// openAlone opens sealed through its own wraps, as `pillion decrypt` does.
func openAlone(sealed []byte, keys ...envelope.Key) ([]byte, error) {
	object, err := envelope.Parse(bytes.Clone(sealed))
	if err != nil {
		return nil, err
	}
	key, err := object.Key.Unwrap(context.Background(), object.Context.Environment, keys)
	if err != nil {
		return nil, err
	}
	content, err := object.Open(key)
	if err != nil {
		return nil, err
	}
	return content.Bytes()
}

// noise does not compress.
func noise(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

// split cuts an object into its head and its frames.
func split(sealed []byte) (head []byte, frames [][]byte) {
	end := preludeSize + binary.BigEndian.Uint32(sealed[8:])
	for head, sealed = sealed[:end], sealed[end:]; len(sealed) > 0; sealed = sealed[end:] {
		end = 8 + binary.BigEndian.Uint32(sealed[4:])
		frames = append(frames, sealed[:end])
	}
	return head, frames
}

func headOf(text []byte) []byte {
	return append(binary.BigEndian.AppendUint32([]byte("PILLION\x01"), uint32(len(text))), text...)
}

func withHeader(sealed []byte, edit func(*envelope.Header)) []byte {
	header := must.Get(envelope.Parse(sealed)).Header
	edit(&header)
	_, frames := split(sealed)
	return slices.Concat(headOf(must.Get(json.Marshal(header))), slices.Concat(frames...))
}

// frameOf is a frame that states the given sizes, and holds zeros.
func frameOf(size, sealedSize uint32, holds int) []byte {
	return append(binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, size), sealedSize), make([]byte, holds)...)
}

func allocatesUnder(t *testing.T, limit uint64, do func()) {
	t.Helper()
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	do()
	runtime.ReadMemStats(&after)
	if got := after.TotalAlloc - before.TotalAlloc; got > limit {
		t.Errorf("it allocated %d bytes, and the limit is %d", got, limit)
	}
}
