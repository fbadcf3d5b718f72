package envelope

import (
	"bytes"
	"context"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
)

// A Key wraps data keys with a key that it does not reveal. It is safe for
// concurrent use. Building one does no I/O; the first call does.
type Key interface {
	// ID is the key's URL as configured, without secrets and without settings
	// that differ between machines. It is stored in every header.
	ID() string
	// Wrap encrypts a 32-byte data key and ties it to binding, a short ASCII
	// string that is not secret. The caller fills in Wrap.Key.
	Wrap(ctx context.Context, dataKey []byte, binding string) (Wrap, error)
	// Unwrap reverses Wrap, and fails if the wrap or the binding differs. The
	// wrap is untrusted input and may come from another key of the same scheme:
	// it may choose a version of this key, never a host or another key.
	Unwrap(ctx context.Context, wrap Wrap, binding string) ([]byte, error)
}

// A Wrap is a data key encrypted by one Key.
type Wrap struct {
	Key     string `json:"key"`               // the ID of the key that made it
	Version string `json:"version,omitempty"` // the exact version of that key, as its service names it
	Data    []byte `json:"data"`
}

// ErrWrongKey means that a key answered, and that the wrap is not its own.
var ErrWrongKey = errors.New("wrong key")

const keySize = 32

// A WrappedKey is the public form of a data key, which every header carries.
type WrappedKey struct {
	Number int `json:"number"`
	// Commitment identifies the key, so that no two wraps can yield different ones.
	Commitment []byte `json:"commitment"`
	Wraps      []Wrap `json:"wraps"`
}

// A DataKey seals an environment's objects. It prints without its secret.
type DataKey struct {
	WrappedKey
	Secret []byte `json:"secret"`
}

func (k DataKey) Format(f fmt.State, _ rune) { fmt.Fprintf(f, "data key %d", k.Number) }

// NewDataKey makes a data key and wraps it with every key and recovery key.
// Each key must also give it back; a recovery key cannot, as it only wraps.
func NewDataKey(ctx context.Context, environment string, number int, keys, recovery []Key) (DataKey, error) {
	all := slices.Concat(keys, recovery)
	if len(keys) == 0 || len(all) > MaxWraps {
		return DataKey{}, fmt.Errorf("a data key needs at least one key, and at most %d keys and recovery keys", MaxWraps)
	}
	secret, binding := random(keySize), bindingOf(environment, number)
	wraps, errs := make([]Wrap, len(all)), make([]error, len(all))
	var wrapping sync.WaitGroup
	for i, key := range all {
		wrapping.Go(func() {
			wraps[i], errs[i] = wrapWith(ctx, key, secret, binding, i < len(keys))
			if errs[i] != nil {
				errs[i] = fmt.Errorf("key %s: %w", key.ID(), errs[i])
			}
		})
	}
	wrapping.Wait()
	if err := errors.Join(errs...); err != nil {
		return DataKey{}, err
	}
	return DataKey{WrappedKey{number, commit(secret, binding), wraps}, secret}, nil
}

func wrapWith(ctx context.Context, key Key, secret []byte, binding string, trial bool) (Wrap, error) {
	wrap, err := key.Wrap(ctx, secret, binding)
	wrap.Key = key.ID()
	if err != nil || !trial {
		return wrap, err
	}
	back, err := key.Unwrap(ctx, wrap, binding)
	if err == nil && !bytes.Equal(back, secret) {
		err = errors.New("it gave back other bytes")
	}
	if err != nil {
		return wrap, fmt.Errorf("what it wrapped did not unwrap, so it is not used: %w", err)
	}
	return wrap, nil
}

// Unwrap asks all of keys at once, and returns the data key from the first that gives it.
func (w WrappedKey) Unwrap(ctx context.Context, environment string, keys []Key) (DataKey, error) {
	wanted := fmt.Sprintf("data key %d, which is wrapped by %.256q", w.Number, w.KeyIDs())
	if len(keys) == 0 {
		return DataKey{}, fmt.Errorf("no key was given for %s", wanted)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	type answer struct {
		secret []byte
		err    error
	}
	answers := make(chan answer, len(keys))
	for _, key := range keys {
		go func() {
			secret, err := w.unwrapWith(ctx, key, bindingOf(environment, w.Number))
			if err != nil {
				err = fmt.Errorf("  %s: %w", key.ID(), err)
			}
			answers <- answer{secret, err}
		}()
	}
	var errs []error
	for range keys {
		got := <-answers
		if got.err == nil {
			return DataKey{w, got.secret}, nil
		}
		errs = append(errs, got.err)
	}
	slices.SortFunc(errs, func(a, b error) int { return strings.Compare(a.Error(), b.Error()) })
	return DataKey{}, fmt.Errorf("no key opens %s:\n%w", wanted, errors.Join(errs...))
}

// unwrapWith tries the wraps that bear the key's ID or, since one key can have
// several URLs, those of its scheme.
func (w WrappedKey) unwrapWith(ctx context.Context, key Key, binding string) ([]byte, error) {
	wraps := slices.DeleteFunc(slices.Clone(w.Wraps), func(wrap Wrap) bool { return wrap.Key != key.ID() })
	if len(wraps) == 0 {
		wraps = slices.DeleteFunc(slices.Clone(w.Wraps), func(wrap Wrap) bool { return schemeOf(wrap.Key) != schemeOf(key.ID()) })
	}
	failure := ErrWrongKey
	for _, wrap := range wraps {
		secret, err := key.Unwrap(ctx, wrap, binding)
		if err == nil {
			if len(secret) == keySize && subtle.ConstantTimeCompare(commit(secret, binding), w.Commitment) == 1 {
				return secret, nil
			}
			err = damaged("its data key does not match the commitment")
		}
		// A key that did not answer says more than one that said no.
		if errors.Is(failure, ErrWrongKey) {
			failure = err
		}
	}
	return nil, failure
}

func (w WrappedKey) KeyIDs() []string {
	ids := make([]string, len(w.Wraps))
	for i, wrap := range w.Wraps {
		ids[i] = wrap.Key
	}
	return ids
}

func bindingOf(environment string, number int) string {
	return fmt.Sprintf("pillion/1/%s/%d", environment, number)
}

func commit(secret []byte, binding string) []byte { return derive(secret, nil, "commitment "+binding) }

func derive(secret, salt []byte, info string) []byte {
	return must(hkdf.Key(sha256.New, secret, salt, info, keySize)) // it fails only for a length that HKDF cannot give
}

func schemeOf(id string) string {
	scheme, _, _ := strings.Cut(id, ":")
	return scheme
}

func random(size int) []byte {
	data := make([]byte, size)
	rand.Read(data)
	return data
}
