// Package audit writes and checks the signed record that each run leaves.
// Records are plain JSON, so that an auditor needs no key, and hold no value.
package audit

import (
	"bytes"
	"crypto/ed25519"
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/pillion-iac/pillion/internal/broker/identity"
)

// A Record says who ran what, and what came of it.
type Record struct {
	ID          string       `json:"id"` // TIME-ID, the last segment of the record's key
	Environment string       `json:"environment"`
	Started     time.Time    `json:"started"`
	Ended       time.Time    `json:"ended"`
	Who         identity.Who `json:"who"`
	Access      string       `json:"access"`
	Command     string       `json:"command"`
	Tools       []string     `json:"tools,omitempty"`  // the commands that went through the shims
	States      []string     `json:"states,omitempty"` // those that were read or written
	Plans       []Plan       `json:"plans,omitempty"`
	Versions    []Version    `json:"versions,omitempty"`
	Secrets     []string     `json:"secrets,omitempty"`         // the names of those that were read or changed
	Forced      []Forced     `json:"forced_unlocks,omitempty"`  // the locks that were taken from their holders
	Missing     []string     `json:"missing_records,omitempty"` // the IDs of records that were found to be missing
	DataKey     int          `json:"data_key,omitempty"`
	ExitCode    int          `json:"exit_code"`
}

// A Plan is a sealed plan that was made or applied.
type Plan struct {
	State   string `json:"state"`
	Digest  string `json:"sha256"` // the SHA-256 of the sealed file
	Applied bool   `json:"applied"`
}

// A Version is a version that was written.
type Version struct {
	State  string `json:"state"`
	Number int    `json:"number"`
	ID     string `json:"id"`
}

// Forced is a lock that was taken from its holder.
type Forced struct {
	State  string `json:"state"`
	LockID string `json:"lock_id"`
	Holder string `json:"holder"`
	Run    string `json:"run,omitempty"` // the record that the holder would have left, had it ended in order
}

const idTimeLayout = "20060102T150405Z"

// An Entry is a record in the making. It is safe for concurrent use.
type Entry struct {
	mu     sync.Mutex
	record Record
}

// Begin starts a record.
func Begin(environment string, who identity.Who, access, command string) *Entry {
	now := time.Now().UTC()
	return &Entry{record: Record{
		ID:          now.Format(idTimeLayout) + "-" + strings.ToLower(rand.Text()[:12]),
		Environment: environment, Started: now, Who: who, Access: access, Command: command,
	}}
}

func (e *Entry) ID() string { return e.record.ID }

func (e *Entry) Note(add func(*Record)) {
	e.mu.Lock()
	defer e.mu.Unlock()
	add(&e.record)
}

// signed is a record as it is stored. The signature covers Record byte for byte.
type signed struct {
	Record    json.RawMessage `json:"record"`
	Signature []byte          `json:"signature"`
}

const signaturePrefix = "pillion/1 audit\n"

// Sign ends the record, and returns it as one line of JSON.
func (e *Entry) Sign(key ed25519.PrivateKey, exitCode int) ([]byte, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	r := &e.record
	r.Ended, r.ExitCode = time.Now().UTC(), exitCode
	for _, names := range []*[]string{&r.Tools, &r.States, &r.Secrets} {
		slices.Sort(*names)
		*names = slices.Compact(*names)
	}
	text, err := json.Marshal(r)
	if err != nil {
		return nil, err
	}
	line, err := json.Marshal(signed{text, ed25519.Sign(key, append([]byte(signaturePrefix), text...))})
	return append(line, '\n'), err
}

// Check returns the record in data if key signed it.
func Check(data []byte, key ed25519.PublicKey) (Record, error) {
	var stored signed
	var record Record
	if json.Unmarshal(data, &stored) != nil || json.Unmarshal(stored.Record, &record) != nil {
		return Record{}, errors.New("it is not an audit record")
	}
	if !ed25519.Verify(key, append([]byte(signaturePrefix), stored.Record...), stored.Signature) {
		return Record{}, errors.New("its signature does not match: it was changed, or signed by another environment")
	}
	if line, err := json.Marshal(stored); err != nil || !bytes.Equal(line, bytes.TrimSpace(data)) {
		return Record{}, errors.New("it was changed: there is more in it than what was signed")
	}
	return record, nil
}

// FormatKey spells the public half of a signing key.
func FormatKey(key ed25519.PrivateKey) string {
	return base64.StdEncoding.EncodeToString(key[ed25519.SeedSize:])
}

// ParseKey reverses FormatKey.
func ParseKey(text string) (ed25519.PublicKey, error) {
	key, err := base64.StdEncoding.DecodeString(strings.TrimSpace(text))
	if err != nil || len(key) != ed25519.PublicKeySize {
		return nil, fmt.Errorf("an audit key is %d bytes in base64", ed25519.PublicKeySize)
	}
	return key, nil
}

// Describe spells a command line for a record. Any argument may be a secret, so it
// keeps only the program, and the subcommands and names of flags that are in its vocabulary.
func Describe(program string, args, vocabulary []string) string {
	const maxSubcommands = 2
	words, subcommands := []string{program}, 0
	for _, arg := range args {
		name, _, _ := strings.Cut(arg, "=")
		word := strings.TrimPrefix(strings.TrimPrefix(name, "-"), "-")
		known := slices.Contains(vocabulary, word)
		switch isFlag := strings.HasPrefix(arg, "-"); {
		case known && isFlag:
			words = append(words, name)
		case known && name == arg && subcommands < maxSubcommands:
			words = append(words, arg)
			subcommands++
		case !isFlag && subcommands > 0:
			subcommands = maxSubcommands
		}
	}
	return strings.Join(words, " ")
}
