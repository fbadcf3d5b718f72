package local

import (
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/pbkdf2"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"

	"github.com/pillion-iac/pillion/envelope"
	"github.com/pillion-iac/pillion/internal/files"
	"github.com/pillion-iac/pillion/providers"
)

const maxKeyFileSize = 64 << 10

type keyFile struct{ id, path string }

// KeyFile returns the key at file://PATH: a text file with 32 random bytes in
// base64. A relative path starts at dir. The key is a providers.KeyMaker.
func KeyFile(dir, url string) (envelope.Key, error) {
	path, err := filePath(dir, url)
	if err != nil {
		return nil, err
	}
	// The ID keeps the path as it was written, escapes included.
	_, written, _ := strings.Cut(url, "://")
	return keyFile{"file://" + written, path}, nil
}

func (k keyFile) ID() string { return k.id }

func (k keyFile) Wrap(ctx context.Context, dataKey []byte, binding string) (envelope.Wrap, error) {
	gcm, version, err := k.read(ctx)
	if err != nil {
		return envelope.Wrap{}, err
	}
	return envelope.Wrap{Version: version, Data: gcm.Seal(nil, nil, dataKey, []byte(binding))}, nil
}

func (k keyFile) Unwrap(ctx context.Context, wrap envelope.Wrap, binding string) ([]byte, error) {
	gcm, version, err := k.read(ctx)
	if err != nil {
		return nil, err
	}
	if version != wrap.Version {
		return nil, fmt.Errorf("%w: %s holds key %q, and this needs key %.16q; put the original file back",
			envelope.ErrWrongKey, k.path, version, wrap.Version)
	}
	return open(gcm, wrap.Data, binding, "the wrap is damaged, or belongs to another data key")
}

func (k keyFile) MakeKey() (bool, error) {
	if _, err := os.Lstat(k.path); !errors.Is(err, fs.ErrNotExist) {
		return false, err
	}
	key := make([]byte, keySize)
	rand.Read(key)
	err := files.Create(k.path, []byte(base64.StdEncoding.EncodeToString(key)+"\n"), 0o600)
	if errors.Is(err, fs.ErrExist) {
		return false, nil
	}
	if err != nil {
		return false, fmt.Errorf("cannot create the key file %s: %w", k.path, err)
	}
	return true, nil
}

// read returns the file's key, and a version that names it without revealing it.
func (k keyFile) read(ctx context.Context) (gcm cipher.AEAD, version string, err error) {
	if err := ctx.Err(); err != nil {
		return nil, "", err
	}
	lines, err := readLines(k.path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, "", fmt.Errorf("the key file is missing: %w; copy it from a machine that has it, or from its backup", err)
	}
	if err != nil {
		return nil, "", fmt.Errorf("cannot read the key file: %w", err)
	}
	key, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(strings.Join(lines, ""), "="))
	if err != nil || len(key) != keySize {
		return nil, "", fmt.Errorf("%s is not a key file: it must hold 32 bytes in base64 and nothing else, as `openssl rand -base64 32` prints", k.path)
	}
	sum := sha256.Sum256(append([]byte("pillion key file "), key...))
	gcm, err = newGCM(key)
	return gcm, hex.EncodeToString(sum[:8]), err
}

// readLines returns the lines of a key file, whichever way they end, without comments and outer spaces.
func readLines(path string) ([]string, error) {
	text, err := files.ReadText(path, maxKeyFileSize)
	lines := strings.Split(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(text)), "\n")
	for i, line := range lines {
		line, _, _ = strings.Cut(line, "#")
		lines[i] = strings.TrimSpace(line)
	}
	return lines, err
}

// keySize is the size of a data key, and of the AES keys that wrap one.
const keySize = 32

// newGCM returns a cipher whose Seal appends a nonce, the ciphertext and its tag.
func newGCM(key []byte) (cipher.AEAD, error) {
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	return cipher.NewGCMWithRandomNonce(block)
}

// open reverses gcm.Seal. If that fails, the error gives why as the reason.
func open(gcm cipher.AEAD, sealed []byte, binding, why string) ([]byte, error) {
	dataKey, err := gcm.Open(nil, nil, sealed, []byte(binding))
	if err != nil {
		return nil, fmt.Errorf("%w: %s", envelope.ErrWrongKey, why)
	}
	return dataKey, nil
}

const (
	minPassphraseLength = 14
	// New wraps use minIterations. A wrap is untrusted, so its cost has a ceiling.
	minIterations = 600_000
	maxIterations = 5_000_000
	// A wrap starts with the iteration count and the salt.
	costSize   = 4
	paramsSize = costSize + 16
)

type passphrase struct{ variable string }

// Passphrase returns the key at passphrase://VARIABLE, derived from the value
// of that environment variable.
func Passphrase(url string) (envelope.Key, error) {
	u, err := providers.ParseURL(url)
	if err != nil || !providers.IsName(u.Name, "_") {
		return nil, errors.New("a passphrase URL is passphrase://VARIABLE, with no options: it names the environment variable that holds the passphrase")
	}
	return passphrase{u.Name}, nil
}

func (p passphrase) ID() string          { return "passphrase://" + p.variable }
func (p passphrase) Variables() []string { return []string{p.variable} }

func (p passphrase) Wrap(ctx context.Context, dataKey []byte, binding string) (envelope.Wrap, error) {
	params := make([]byte, paramsSize)
	binary.BigEndian.PutUint32(params, minIterations)
	rand.Read(params[costSize:])
	gcm, err := p.derive(ctx, params)
	if err != nil {
		return envelope.Wrap{}, err
	}
	return envelope.Wrap{Data: gcm.Seal(params, nil, dataKey, []byte(binding))}, nil
}

func (p passphrase) Unwrap(ctx context.Context, wrap envelope.Wrap, binding string) ([]byte, error) {
	if len(wrap.Data) < paramsSize {
		return nil, fmt.Errorf("%w: the wrap is too short for a passphrase's", envelope.ErrWrongKey)
	}
	gcm, err := p.derive(ctx, wrap.Data[:paramsSize])
	if err != nil {
		return nil, err
	}
	return open(gcm, wrap.Data[paramsSize:], binding, "the passphrase in $"+p.variable+" is not the one that wrapped this")
}

func (p passphrase) derive(ctx context.Context, params []byte) (cipher.AEAD, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	// The same words give the same key, whatever system typed or stored them.
	words := norm.NFC.String(strings.TrimRight(os.Getenv(p.variable), "\r\n"))
	if words == "" {
		return nil, fmt.Errorf("$%s is not set, or is empty; set it to the passphrase", p.variable)
	}
	if utf8.RuneCountInString(words) < minPassphraseLength {
		return nil, fmt.Errorf("the passphrase in $%s is too short: it needs at least %d characters", p.variable, minPassphraseLength)
	}
	iterations := binary.BigEndian.Uint32(params)
	if iterations < minIterations || iterations > maxIterations {
		return nil, fmt.Errorf("%w: the wrap asks for %d PBKDF2 iterations, outside %d to %d",
			envelope.ErrWrongKey, iterations, minIterations, maxIterations)
	}
	key, err := pbkdf2.Key(sha256.New, words, params[costSize:], int(iterations), keySize)
	if err != nil {
		return nil, err
	}
	return newGCM(key)
}
