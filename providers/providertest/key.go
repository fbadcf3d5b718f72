package providertest

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/pillion-iac/pillion/envelope"
	"github.com/pillion-iac/pillion/internal/parallel"
	"github.com/pillion-iac/pillion/providers"
)

const binding = "pillion/1/0123456789abcdef/1"

// Key checks the contract of envelope.Key. Other is a different key of the same scheme.
func Key(t *testing.T, key, other envelope.Key) {
	dataKey := random(32)
	wrapWith := func(key envelope.Key) envelope.Wrap {
		wrap, err := key.Wrap(t.Context(), bytes.Clone(dataKey), binding)
		want(t, "Wrap", err, nil)
		wrap.Key = key.ID()
		return wrap
	}
	own, foreign := wrapWith(key), wrapWith(other)
	reveals := func(text string) bool {
		return strings.Contains(text, string(dataKey)) || strings.Contains(strings.ToLower(text), hex.EncodeToString(dataKey)) ||
			strings.Contains(text, base64.RawStdEncoding.EncodeToString(dataKey)) || strings.Contains(text, base64.RawURLEncoding.EncodeToString(dataKey))
	}
	refuses := func(t *testing.T, what string, wrap envelope.Wrap, binding string) error {
		t.Helper()
		got, err := key.Unwrap(t.Context(), wrap, binding)
		if err == nil || len(got) != 0 {
			t.Fatalf("%s: got %d bytes and error %v, want only an error", what, len(got), err)
		}
		if reveals(err.Error()) {
			t.Fatalf("%s: the error holds the data key", what)
		}
		return err
	}

	t.Run("RoundTrip", func(t *testing.T) {
		got, err := key.Unwrap(t.Context(), own, binding)
		want(t, "Unwrap", err, nil)
		if !bytes.Equal(got, dataKey) {
			t.Fatal("Unwrap gave other bytes")
		}
		if reveals(string(own.Data)) || reveals(own.Version) {
			t.Fatal("the wrap holds the data key")
		}
		if providers.Scheme(key.ID()) == "" || key.ID() == other.ID() {
			t.Fatalf("the IDs %q and %q must be different URLs", key.ID(), other.ID())
		}
	})
	t.Run("WrongKey", func(t *testing.T) {
		want(t, "another key's wrap", refuses(t, "another key's wrap", foreign, binding), envelope.ErrWrongKey)
		_ = refuses(t, "another key's wrap under this key's name", envelope.Wrap{Key: own.Key, Version: own.Version, Data: foreign.Data}, binding)
	})
	t.Run("WrongBinding", func(t *testing.T) {
		for _, wrong := range []string{binding + "1", strings.ToUpper(binding), "pillion/1/0123456789abcdef/2"} {
			_ = refuses(t, "binding "+wrong, own, wrong)
		}
	})
	t.Run("Damaged", func(t *testing.T) {
		size := len(own.Data)
		damaged := map[string][]byte{"empty": nil, "one byte": own.Data[:1], "half": own.Data[:size/2], "short": own.Data[:size-4], "noise": random(size)}
		for _, at := range []int{0, size / 2, size - 5} {
			flipped := bytes.Clone(own.Data)
			flipped[at] ^= 0x01
			damaged[fmt.Sprint("flipped at ", at)] = flipped
		}
		for what, data := range damaged {
			_ = refuses(t, what, envelope.Wrap{Key: own.Key, Version: own.Version, Data: data}, binding)
		}
	})
	t.Run("ForeignVersion", func(t *testing.T) {
		// A key may ignore the version or refuse it. It may not follow it to another key.
		name := other.ID()[strings.LastIndexAny(other.ID(), "/:")+1:]
		for _, version := range []string{"", foreign.Version, other.ID(), "../" + name + "/" + foreign.Version, "v999", "%zz?#\n"} {
			_ = refuses(t, fmt.Sprintf("another key's wrap with version %q", version), envelope.Wrap{Key: own.Key, Version: version, Data: foreign.Data}, binding)
			got, err := key.Unwrap(t.Context(), envelope.Wrap{Key: own.Key, Version: version, Data: own.Data}, binding)
			if err == nil && !bytes.Equal(got, dataKey) {
				t.Fatalf("version %q gave other bytes", version)
			}
		}
	})
	t.Run("Concurrency", func(t *testing.T) {
		errs := make([]error, 12)
		parallel.Range(len(errs), func(i int) { errs[i] = roundTrip(t.Context(), key, fmt.Sprint(binding, i)) })
		want(t, "round trips side by side", errors.Join(errs...), nil)
	})
	t.Run("Cancellation", func(t *testing.T) {
		_, err := key.Wrap(cancelled(), dataKey, binding)
		want(t, "a cancelled Wrap", err, context.Canceled)
		_, err = key.Unwrap(cancelled(), own, binding)
		want(t, "a cancelled Unwrap", err, context.Canceled)
		if errors.Is(err, envelope.ErrWrongKey) {
			t.Fatalf("a cancelled Unwrap passes for an answer: %v", err)
		}
		want(t, "a round trip afterwards", roundTrip(t.Context(), key, binding), nil)
	})
}

func roundTrip(ctx context.Context, key envelope.Key, binding string) error {
	dataKey := random(32)
	wrap, err := key.Wrap(ctx, bytes.Clone(dataKey), binding)
	if err != nil {
		return err
	}
	wrap.Key = key.ID()
	got, err := key.Unwrap(ctx, wrap, binding)
	if err == nil && !bytes.Equal(got, dataKey) {
		return errors.New("Unwrap gave other bytes")
	}
	return err
}
