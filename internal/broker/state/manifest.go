package state

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/pillion-iac/pillion/envelope"
	"github.com/pillion-iac/pillion/providers"
)

const (
	// MaxStates bounds the names in one environment.
	MaxStates = 100_000
	// maxIndexSize bounds the manifest and a head, sealed and opened alike.
	maxIndexSize = 128 << 20
	metaAuditKey = "audit_key"
)

// A manifest is the content of the object `environment`.
type manifest struct {
	ID            string `json:"id"`
	Name          string `json:"name"`
	Location      string `json:"location"`
	HeadsLocation string `json:"heads_location,omitempty"`
	// DataKeys are in order of number. The last is current, and seals the manifest.
	DataKeys []dataKey `json:"data_keys"`
	// Former lists the key versions that wrapped data keys which are now revoked.
	Former      []KeyVersion `json:"former_keys,omitempty"`
	SigningSeed []byte       `json:"signing_seed"`
	// States is sorted by name.
	States []listedState `json:"states"`
}

type dataKey struct {
	envelope.DataKey
	Created time.Time `json:"created"`
}

// A storedManifest is immutable once it is current.
type storedManifest struct {
	manifest
	tag     string
	readAt  time.Time
	reading int64 // the value of Engine.readings when it was last read
}

func (m *manifest) key() envelope.DataKey          { return m.DataKeys[len(m.DataKeys)-1].DataKey }
func (m *manifest) signingKey() ed25519.PrivateKey { return ed25519.NewKeyFromSeed(m.SigningSeed) }

func (m *manifest) seal() ([]byte, error) {
	public := m.signingKey()[ed25519.SeedSize:]
	return sealJSON(m.key(), envelope.Context{Environment: m.ID, Kind: objectManifest, Name: m.Name},
		map[string]string{metaAuditKey: base64.StdEncoding.EncodeToString(public)}, m)
}

const damagedManifest = "the manifest (the object `environment`) at %s is %w; restore it from a backup"

// fetchManifest gets the manifest and parses its header, which needs no key.
func fetchManifest(ctx context.Context, opts Options) (*envelope.Object, string, error) {
	data, tag, err := getIndex(ctx, opts.Store, manifestKey, maxIndexSize)
	if errors.Is(err, providers.ErrNotFound) {
		return nil, "", Errorf(ErrNoEnvironment, opts.Name, "",
			"there is no environment at %s; unless it is a new one, check `state` in the configuration for a typing mistake", opts.Location)
	}
	if err != nil {
		return nil, "", fmt.Errorf("cannot read the environment at %s: %w", opts.Location, err)
	}
	object, err := envelope.Parse(data)
	if err == nil && object.Context.Kind != objectManifest {
		err = fmt.Errorf("%w: it is really %s", envelope.ErrDamaged, object.Context)
	}
	if err != nil {
		return nil, "", fmt.Errorf(damagedManifest, opts.Location, err)
	}
	return object, tag, nil
}

// StatedAuditKey returns the audit key that the manifest's header states. It
// needs no key, and so cannot prove that the header is authentic.
func StatedAuditKey(ctx context.Context, opts Options) (string, error) {
	object, _, err := fetchManifest(ctx, opts)
	if err != nil {
		return "", err
	}
	return object.Meta[metaAuditKey], nil
}

// reread replaces the current manifest. The caller has the manifest's turn.
func (e *Engine) reread(ctx context.Context) error {
	readAt, reading, known := time.Now(), e.readings.Add(1), e.manifest()
	object, tag, err := fetchManifest(ctx, e.opts)
	if err != nil {
		return err
	}
	var key envelope.DataKey
	switch {
	case known != nil && tag == known.tag:
		e.current.Store(&storedManifest{known.manifest, tag, readAt, reading})
		return nil
	case known != nil && (object.Context.Environment != known.ID || object.Key.Number < known.key().Number):
		return fmt.Errorf("the environment at %s was replaced, or put back to an earlier day, during this run", e.opts.Location)
	case known != nil && bytes.Equal(object.Key.Commitment, known.key().Commitment):
		key = known.key()
	default:
		key, err = object.Key.Unwrap(ctx, object.Context.Environment, e.opts.Keys)
		if err != nil {
			return fmt.Errorf("cannot open environment %q: %w\nFix what is wrong with one of those keys. If none of them is configured here, add one to `keys` or `old_keys`, or merge the branch that changed the keys", e.opts.Name, err)
		}
	}
	next := &storedManifest{tag: tag, readAt: readAt, reading: reading}
	content, err := object.Open(key)
	if err == nil {
		err = decodeJSON(content, &next.manifest)
	}
	if err != nil {
		return fmt.Errorf(damagedManifest, e.opts.Location, err)
	}
	if known != nil && next.HeadsLocation != known.HeadsLocation && next.HeadsLocation != e.opts.HeadsLocation {
		return fmt.Errorf("%w: `locks` became %q during this run; run again from the configuration that says so", ErrEnvironmentMoved, next.HeadsLocation)
	}
	e.current.Store(next)
	return nil
}

// changeManifest applies edit to the newest manifest until the result is stored.
// Edit gets a shallow copy, and returns errUnchanged if the change is already there.
func (e *Engine) changeManifest(ctx context.Context, edit func(*manifest) error) error {
	if err := e.manifestTurn.Acquire(ctx, 1); err != nil {
		return err
	}
	defer e.manifestTurn.Release(1)
	for tries := new(retrier); ; {
		known := e.manifest()
		next := known.manifest
		if err := edit(&next); err != nil {
			return ignoreUnchanged(err)
		}
		if err := tries.exhausted(); err != nil {
			return fmt.Errorf("cannot write the environment at %s: %w", e.opts.Location, err)
		}
		sealed, err := next.seal()
		if err != nil {
			return err
		}
		tag, err := e.opts.Store.Put(ctx, manifestKey, sealed, known.tag)
		if err == nil {
			e.current.Store(&storedManifest{next, tag, time.Now(), known.reading})
			return nil
		}
		tries.pause(ctx, err)
		if err := e.reread(ctx); err != nil {
			return err
		}
	}
}

// A KeyVersion is one version of one key or recovery key.
type KeyVersion struct {
	Key     string `json:"key"`
	Version string `json:"version,omitempty"`
}

// A Generation describes a data key, without its secret.
type Generation struct {
	envelope.WrappedKey
	Created time.Time
}

// maxFormerKeys bounds the memory of key versions that are no longer used.
const maxFormerKeys = 64

// Generations returns the data keys that are not revoked. The last is current.
func (e *Engine) Generations() []Generation {
	var generations []Generation
	for _, key := range e.manifest().DataKeys {
		generations = append(generations, Generation{key.WrappedKey, key.Created})
	}
	return generations
}

// FormerKeys returns the key versions that wrapped data keys which are revoked, oldest first.
func (e *Engine) FormerKeys() []KeyVersion { return slices.Clone(e.manifest().Former) }

// AddDataKey makes the data key with the given number current, wrapped by keys
// and recovery, provided that the one before it still is. If not, it returns ErrSuperseded.
func (e *Engine) AddDataKey(ctx context.Context, number int, keys, recovery []envelope.Key) error {
	key, err := envelope.NewDataKey(ctx, e.ID(), number, keys, recovery)
	if err != nil {
		return err
	}
	return e.changeManifest(ctx, func(m *manifest) error {
		if slices.ContainsFunc(m.DataKeys, func(k dataKey) bool { return bytes.Equal(k.Commitment, key.Commitment) }) {
			return errUnchanged
		}
		if m.key().Number != number-1 {
			return ErrSuperseded
		}
		m.DataKeys = append(slices.Clone(m.DataKeys), dataKey{key, time.Now().UTC()})
		return nil
	})
}

// revokeBefore removes the data keys with lower numbers. Objects under them are refused from then on.
func (e *Engine) revokeBefore(ctx context.Context, number int) error {
	return e.changeManifest(ctx, func(m *manifest) error {
		if m.DataKeys[0].Number >= number {
			return errUnchanged
		}
		former := slices.Clone(m.Former)
		for ; m.DataKeys[0].Number < number; m.DataKeys = m.DataKeys[1:] {
			for _, wrap := range m.DataKeys[0].Wraps {
				used := KeyVersion{wrap.Key, wrap.Version}
				former = append(slices.DeleteFunc(former, func(k KeyVersion) bool { return k == used }), used)
			}
		}
		m.Former = former[max(0, len(former)-maxFormerKeys):]
		return nil
	})
}

func sealJSON(key envelope.DataKey, c envelope.Context, meta map[string]string, value any) ([]byte, error) {
	text, err := json.Marshal(value)
	if err != nil {
		return nil, err
	}
	return key.Seal(c, meta, envelope.NewContent(text))
}

func decodeJSON(content *envelope.Content, value any) error {
	if content.Size() > maxIndexSize {
		return fmt.Errorf("%w: it claims to hold %d bytes", envelope.ErrDamaged, content.Size())
	}
	text, err := content.Bytes()
	if err == nil && json.Unmarshal(text, value) != nil {
		err = fmt.Errorf("%w: its content is not valid", envelope.ErrDamaged)
	}
	return err
}
