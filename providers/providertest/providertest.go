// Package providertest holds the conformance suites that every store, key and
// secret source passes.
package providertest

import (
	"context"
	"crypto/rand"
	"errors"
	"strings"
	"testing"

	"github.com/pillion-iac/pillion/envelope"
	"github.com/pillion-iac/pillion/providers"
)

func random(size int) []byte {
	data := make([]byte, size)
	rand.Read(data)
	return data
}

func cancelled() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}

// want checks that err wraps target, or is nil if target is.
func want(t *testing.T, what string, err, target error) {
	t.Helper()
	if !errors.Is(err, target) {
		t.Fatalf("%s: got error %v, want %v", what, err, target)
	}
}

// Failure checks that err holds each of phrases, and passes for no answer: not
// a missing object, a conflict or a wrong key.
func Failure(t *testing.T, err error, phrases ...string) {
	t.Helper()
	if err == nil || errors.Is(err, providers.ErrNotFound) || errors.Is(err, providers.ErrConflict) || errors.Is(err, envelope.ErrWrongKey) {
		t.Fatalf("got error %v, want a plain failure", err)
	}
	for _, phrase := range phrases {
		if !strings.Contains(err.Error(), phrase) {
			t.Errorf("the error lacks %q: %v", phrase, err)
		}
	}
}

// BrokenStore checks that every call to store is a Failure, and returns the errors' text.
func BrokenStore(t *testing.T, store providers.Store, phrases ...string) string {
	t.Helper()
	_, _, getErr := store.Get(t.Context(), "environment", objectSize)
	_, listErr := store.List(t.Context(), "")
	_, putErr := store.Put(t.Context(), "environment", []byte("x"), providers.Absent)
	errs := []error{getErr, listErr, putErr, store.Delete(t.Context(), "environment")}
	for _, err := range errs {
		Failure(t, err, phrases...)
	}
	return errors.Join(errs...).Error()
}

// KeyVersions checks a key that is a providers.KeyRotator: a wrap names its
// version, outlives a rotation, and stops opening when that version is disabled.
func KeyVersions(t *testing.T, key envelope.Key, disable func(version string)) {
	t.Helper()
	dataKey := random(32)
	opens := func(wrap envelope.Wrap) error {
		got, err := key.Unwrap(t.Context(), wrap, binding)
		if err == nil && string(got) != string(dataKey) {
			t.Fatal("Unwrap gave other bytes")
		}
		return err
	}
	before, err := key.Wrap(t.Context(), dataKey, binding)
	want(t, "Wrap", err, nil)
	want(t, "RotateKey", key.(providers.KeyRotator).RotateKey(t.Context()), nil)
	after, err := key.Wrap(t.Context(), dataKey, binding)
	want(t, "Wrap after a rotation", err, nil)
	if before.Version == after.Version {
		t.Fatalf("version %q still wraps after a rotation", after.Version)
	}
	want(t, "the older wrap", opens(before), nil)
	disable(before.Version)
	Failure(t, opens(before), "enabled")
	want(t, "the newer wrap", opens(after), nil)
}
