package local

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"crypto/pbkdf2"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/pillion-iac/pillion/envelope"
	"github.com/pillion-iac/pillion/internal/parallel"
	"github.com/pillion-iac/pillion/internal/test/must"
	"github.com/pillion-iac/pillion/internal/test/rig"
	"github.com/pillion-iac/pillion/providers"
	"github.com/pillion-iac/pillion/providers/providertest"
)

const binding = "pillion/1/test/1"

var dataKey = bytes.Repeat([]byte{7}, 32)

func fails(t *testing.T, err error, cause string, secrets ...string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), cause) {
		t.Fatalf("got error %v, want %q", err, cause)
	}
	for _, secret := range secrets {
		if strings.Contains(err.Error(), secret) {
			t.Fatalf("the error holds a secret: %v", err)
		}
	}
}

// openByHand follows "Wrap format" in docs/local.md.
func openByHand(t *testing.T, key, sealed []byte) {
	t.Helper()
	if got := must.Get(must.Get(cipher.NewGCM(must.Get(aes.NewCipher(key)))).Open(nil, sealed[:12], sealed[12:], []byte(binding))); !bytes.Equal(got, dataKey) {
		t.Fatalf("got %x", got)
	}
}

func TestKeyFile(t *testing.T) {
	made := func(url string) envelope.Key {
		key := must.Get(KeyFile(t.TempDir(), url))
		must.Get(key.(providers.KeyMaker).MakeKey())
		return key
	}
	providertest.Key(t, made("file://keys/a"), made("file://keys/b"))
}

func TestKeyFileIsMadeOnceAndOnlyWhenAsked(t *testing.T) {
	dir := t.TempDir()
	key := must.Get(KeyFile(dir, "file://key"))
	_, err := key.Wrap(t.Context(), dataKey, binding)
	fails(t, err, "missing")
	var makers atomic.Int32
	wraps := make([]envelope.Wrap, 16)
	parallel.Range(len(wraps), func(i int) {
		if must.Get(key.(providers.KeyMaker).MakeKey()) {
			makers.Add(1)
		}
		wraps[i] = must.Get(key.Wrap(t.Context(), dataKey, binding))
	})
	if files := must.Get(os.ReadDir(dir)); makers.Load() != 1 || len(files) != 1 || must.Get(files[0].Info()).Mode() != 0o600 {
		t.Fatalf("%d makers left %v", makers.Load(), files)
	}
	for _, wrap := range wraps {
		openByHand(t, must.Get(base64.StdEncoding.DecodeString(string(must.Get(os.ReadFile(filepath.Join(dir, "key")))))), wrap.Data)
	}
}

func TestKeyFileAsPeopleSaveIt(t *testing.T) {
	const text = "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8="
	wrap := func(saved string) (envelope.Wrap, error) {
		return must.Get(KeyFile("", "file://"+write(t, filepath.Join(t.TempDir(), "key"), saved))).Wrap(t.Context(), dataKey, binding)
	}
	for _, saved := range []string{"\ufeff" + text + "\r\n", "\n# dev\n\n  " + text + " \n\n", text[:43], "# dev\r" + text + "\r"} {
		if must.Get(wrap(saved)).Version != must.Get(wrap(text)).Version {
			t.Errorf("%q is another key", saved)
		}
	}
	for _, saved := range []string{"", text[:40], text + "\n" + text, strings.Repeat("0a", 32)} {
		_, err := wrap(saved)
		fails(t, err, "32 bytes in base64", text[:8])
	}
}

func TestPassphrase(t *testing.T) {
	t.Setenv("ONE", "correct horse cafe\u0301\r\n")
	t.Setenv("TWO", "another long passphrase")
	key := must.Get(Passphrase("passphrase://ONE"))
	providertest.Key(t, key, must.Get(Passphrase("passphrase://TWO")))

	wrap := must.Get(key.Wrap(t.Context(), dataKey, binding))
	openByHand(t, must.Get(pbkdf2.Key(sha256.New, "correct horse café", wrap.Data[4:20], int(binary.BigEndian.Uint32(wrap.Data)), 32)), wrap.Data[20:])
	wrap.Data[0] = 0xff
	_, err := key.Unwrap(t.Context(), wrap, binding)
	fails(t, err, "iterations")
	for value, cause := range map[string]string{"": "not set", "hunter2": "too short"} {
		t.Setenv("ONE", value)
		_, err := key.Wrap(t.Context(), dataKey, binding)
		fails(t, err, cause, "hunter2")
	}
	for _, url := range []string{"passphrase://", "passphrase://my hunter2", "passphrase://ONE?hunter2=1"} {
		_, err := Passphrase(url)
		fails(t, err, "VARIABLE", "hunter2")
	}
}

// keygen returns an identity file from age-keygen, and its public key.
func keygen(t *testing.T, flags ...string) (path, public string) {
	path = write(t, filepath.Join(t.TempDir(), "identity"), string(must.Get(exec.Command(rig.Tool(t, "age-keygen"), flags...).Output())))
	return path, strings.TrimSpace(string(must.Get(exec.Command(rig.Tool(t, "age-keygen"), "-y", path).Output())))
}

func TestRecovery(t *testing.T) {
	for name, flags := range map[string][]string{"X25519": nil, "PostQuantum": {"-pq"}} {
		t.Run(name, func(t *testing.T) {
			path, public := keygen(t, flags...)
			otherPath, _ := keygen(t, flags...)
			identity, recovery := must.Get(Identities(path))[0], must.Get(Recovery(public))
			providertest.Key(t, identity, must.Get(Identities(otherPath))[0])
			if recovery.ID() != "age:"+public || identity.ID() != recovery.ID() {
				t.Fatalf("the IDs are %s and %s", recovery.ID(), identity.ID())
			}

			wrap := must.Get(recovery.Wrap(t.Context(), dataKey, binding))
			_, err := recovery.Unwrap(t.Context(), wrap, binding)
			fails(t, err, "--identity")
			age := exec.Command(rig.Tool(t, "age"), "-d", "-i", path)
			age.Stdin = bytes.NewReader(wrap.Data)
			if got := string(must.Get(age.Output())); got != string(dataKey)+binding {
				t.Errorf("age printed %q", got)
			}

			text := string(must.Get(os.ReadFile(path)))
			private := strings.TrimSpace(text[strings.Index(text, privatePrefix):])
			for _, saved := range []string{"\ufeff" + strings.ReplaceAll(text, "\n", " \r\n\r\n"), strings.ReplaceAll(text, "\n", "\r"), strings.ToLower(private)} {
				must.Get(must.Get(Identities(write(t, path, saved)))[0].Unwrap(t.Context(), wrap, binding))
			}
			_, asRecipient := Recovery(private)
			_, asPath := Identities(private)
			_, cut := Identities(write(t, path, "\n"+private[:len(private)-1]))
			_, none := Identities(write(t, path, "# "+public))
			fails(t, errors.Join(asRecipient, asPath, cut, none), "must stay offline", private[20:40])
			fails(t, asPath, "not the key itself")
			fails(t, cut, "line 2")
			fails(t, none, "holds no age private key")
		})
	}
}
