package envelope_test

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/pillion-iac/pillion/envelope"
	"github.com/pillion-iac/pillion/internal/test/genstate"
	"github.com/pillion-iac/pillion/internal/test/must"
	"github.com/pillion-iac/pillion/providers/local"
)

func vectorKey() envelope.Key {
	return must.Get(local.KeyFile(must.Get(filepath.Abs("testdata")), "file://"+readIndex().KeyFile))
}

func outcomeOf(err error) string {
	switch {
	case err == nil:
		return "opens"
	case errors.Is(err, envelope.ErrNotSealed):
		return "not-sealed"
	case errors.Is(err, envelope.ErrDamaged):
		return "damaged"
	case errors.Is(err, envelope.ErrWrongKey):
		return "wrong-key"
	}
	return err.Error()
}

func TestVectors(t *testing.T) {
	checkVectors(t, func(sealed []byte) ([]byte, string) {
		plain, err := openAlone(sealed, vectorKey())
		return plain, outcomeOf(err)
	})
}

func TestEveryVectorIsInTheIndex(t *testing.T) {
	if files, listed := must.Get(filepath.Glob("testdata/*.sealed")), readIndex().Vectors; len(files) != len(listed) || len(files) == 0 {
		t.Fatalf("%d files, and %d in the index", len(files), len(listed))
	}
}

func TestVectorOpensWithEachKindOfKey(t *testing.T) {
	index := readIndex()
	t.Setenv("VECTOR_PASSPHRASE", index.Passphrase)
	want := must.Get(openAlone(readVector("ok-three-keys.sealed"), vectorKey()))
	for _, key := range append(must.Get(local.Identities(filepath.Join("testdata", index.Identity))), must.Get(local.Passphrase("passphrase://VECTOR_PASSPHRASE"))) {
		if got, err := openAlone(readVector("ok-three-keys.sealed"), key); err != nil || !bytes.Equal(got, want) {
			t.Errorf("%s: got %q, error %v", key.ID(), got, err)
		}
	}
}

func TestTodaysObjectsFollowTheDocument(t *testing.T) {
	key, keyFile := newDataKey(vectorKey()), must.Get(os.ReadFile(filepath.Join("testdata", readIndex().KeyFile)))
	for _, plain := range [][]byte{nil, noise(mib), genstate.Bytes(2*mib, 1)} {
		if got, outcome := decrypt(seal(key, plain), keyFile); outcome != "opens" || !bytes.Equal(got, plain) {
			t.Errorf("content of %d bytes: %s, with %d bytes", len(plain), outcome, len(got))
		}
	}
}

// FuzzOpen holds that the only inputs which open are the vectors that should, byte for byte.
func FuzzOpen(f *testing.F) {
	opens := map[string]string{}
	for _, vector := range readIndex().Vectors {
		f.Add(readVector(vector.File))
		opens[string(readVector(vector.File))] = vector.SHA256
	}
	key := vectorKey()
	f.Fuzz(func(t *testing.T, sealed []byte) {
		plain, err := openAlone(sealed, key)
		if err == nil && opens[string(sealed)] != fmt.Sprintf("%x", sha256.Sum256(plain)) {
			t.Fatalf("it opened, as %.100q", plain)
		}
		if err != nil && outcomeOf(err) == err.Error() {
			t.Fatalf("an error of no known kind: %v", err)
		}
	})
}
