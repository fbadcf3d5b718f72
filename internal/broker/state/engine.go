// Package state keeps an environment's sealed objects in a store.
//
// The manifest holds the environment's data keys and the names of its states.
// Each state has versions, whose content never changes, and one head, which lists
// them and holds the lock. The manifest and the heads change only by conditional
// writes. docs/architecture.md explains why each step comes where it does.
package state

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/pillion-iac/pillion/envelope"
	"github.com/pillion-iac/pillion/internal/debuglog"
	"github.com/pillion-iac/pillion/providers"
)

// Options say where an environment lives and how to open it.
type Options struct {
	Name  string
	Store providers.Store
	// Heads keeps the heads. It is Store where HeadsLocation is empty.
	Heads providers.Store
	// Location and HeadsLocation name the two, and are compared with the manifest.
	Location, HeadsLocation string
	// Keys are all that may be asked to unwrap a data key.
	Keys    []envelope.Key
	History Retention
	// ReadOnly refuses every lock.
	ReadOnly bool
}

// An Engine reads and writes the objects of one environment. It is safe for concurrent use.
type Engine struct {
	opts  Options
	heads headStore

	current atomic.Pointer[storedManifest]
	// manifestTurn admits one reader or writer of the stored manifest at a time.
	manifestTurn *semaphore.Weighted
	// readings counts the readings of the manifest that have started.
	readings atomic.Int64
	// unlisted holds the names that locks are waiting to list, with their data keys' numbers, so that one write lists them all.
	unlisted sync.Map
	deleting sync.WaitGroup
}

// manifestMaxAge is how long a long-lived session may be unaware that a data key was revoked.
const manifestMaxAge = time.Minute

// Open reads the environment's manifest, with one call to each key.
func Open(ctx context.Context, opts Options) (*Engine, error) {
	e, err := openAnywhere(ctx, opts)
	if err != nil {
		return nil, err
	}
	was := e.manifest()
	var change string
	switch {
	case was.Name != opts.Name:
		change = fmt.Sprintf("%s holds the environment %q, not %q", opts.Location, was.Name, opts.Name)
	case was.Location != opts.Location:
		change = fmt.Sprintf("%s holds a copy of the environment that was created at %s", opts.Location, was.Location)
	case was.HeadsLocation != opts.HeadsLocation:
		change = fmt.Sprintf("`locks` was %q and is now %q", was.HeadsLocation, opts.HeadsLocation)
	default:
		return e, nil
	}
	return nil, Errorf(ErrEnvironmentMoved, opts.Name, "", "the environment has moved: %s; unless that is meant, correct the configuration", change)
}

// openAnywhere is Open without the check of the environment's name and places.
func openAnywhere(ctx context.Context, opts Options) (*Engine, error) {
	defer debuglog.Step("open", "environment", opts.Name)()
	e := &Engine{opts: opts, manifestTurn: semaphore.NewWeighted(1)}
	if err := e.reread(ctx); err != nil {
		return nil, err
	}
	e.heads = headsIn(opts.Heads, opts.HeadsLocation, e.ID())
	return e, nil
}

func (e *Engine) Name() string              { return e.opts.Name }
func (e *Engine) Retention() Retention      { return e.opts.History }
func (e *Engine) manifest() *storedManifest { return e.current.Load() }

// ID is the random identifier that every object of the environment bears.
func (e *Engine) ID() string { return e.manifest().ID }

func (e *Engine) SigningKey() ed25519.PrivateKey { return e.manifest().signingKey() }

// Wait returns once the versions that were replaced or pruned have been deleted.
func (e *Engine) Wait() { e.deleting.Wait() }

// Refresh reads the manifest again. It asks a key only after a rotation.
// Callers that wait together share one reading, which starts after they all have.
func (e *Engine) Refresh(ctx context.Context) error {
	started := e.readings.Load()
	return e.refreshIf(ctx, func(m *storedManifest) bool { return m.reading <= started })
}

func (e *Engine) refreshIfOld(ctx context.Context) error {
	return e.refreshIf(ctx, func(m *storedManifest) bool { return time.Since(m.readAt) > manifestMaxAge })
}

func (e *Engine) refreshIf(ctx context.Context, stale func(*storedManifest) bool) error {
	if !stale(e.manifest()) {
		return nil
	}
	if err := e.manifestTurn.Acquire(ctx, 1); err != nil {
		return err
	}
	defer e.manifestTurn.Release(1)
	if !stale(e.manifest()) {
		return nil
	}
	return e.reread(ctx)
}

// dataKey finds the data key that an object names.
func (e *Engine) dataKey(ctx context.Context, number int) (envelope.DataKey, error) {
	if err := e.refreshIf(ctx, func(m *storedManifest) bool { return number > m.key().Number }); err != nil {
		return envelope.DataKey{}, err
	}
	m := e.manifest()
	if i := slices.IndexFunc(m.DataKeys, func(k dataKey) bool { return k.Number == number }); i >= 0 {
		return m.DataKeys[i].DataKey, nil
	}
	if number < m.key().Number {
		return envelope.DataKey{}, fmt.Errorf("it is sealed with data key %d, which was %w: it is an old copy, or forged", number, ErrRevoked)
	}
	return envelope.DataKey{}, fmt.Errorf("%w, or `environment` was put back to an earlier day: it is sealed with data key %d, and the environment has only reached %d",
		envelope.ErrDamaged, number, m.key().Number)
}

// Vacant reports whether an environment can be created in the store. It is
// false where one exists, and an error where anything else does.
func Vacant(ctx context.Context, opts Options) (bool, error) {
	if _, _, err := fetchManifest(ctx, opts); !errors.Is(err, ErrNoEnvironment) {
		return false, err
	}
	entries, err := opts.Store.List(ctx, "")
	if err != nil {
		return false, fmt.Errorf("cannot list %s: %w", opts.Location, err)
	}
	entries = slices.DeleteFunc(entries, func(e providers.Entry) bool { return strings.HasPrefix(e.Key, probePrefix) })
	if len(entries) > 0 && !slices.ContainsFunc(entries, func(e providers.Entry) bool { return e.Key == manifestKey }) {
		return false, fmt.Errorf("%s has no environment but is not empty (it holds %q); choose an unused prefix or, if the manifest (the object `environment`) was deleted, restore it",
			opts.Location, entries[0].Key)
	}
	return len(entries) == 0, nil
}

// Create makes an environment in a store that is Vacant. If another process
// gets there first, it opens that one's.
func Create(ctx context.Context, opts Options, keys, recovery []envelope.Key) (*Engine, error) {
	if err := probeStores(ctx, opts); err != nil {
		return nil, err
	}
	id := newID() + newID()
	key, err := envelope.NewDataKey(ctx, id, 1, keys, recovery)
	if err != nil {
		return nil, err
	}
	first := manifest{
		ID: id, Name: opts.Name, Location: opts.Location, HeadsLocation: opts.HeadsLocation,
		DataKeys: []dataKey{{key, time.Now().UTC()}}, SigningSeed: randomBytes(ed25519.SeedSize),
	}
	sealed, err := first.seal()
	if err != nil {
		return nil, err
	}
	if _, err := opts.Store.Put(ctx, manifestKey, sealed, providers.Absent); err != nil && !errors.Is(err, providers.ErrConflict) {
		return nil, fmt.Errorf("cannot create the environment at %s: %w", opts.Location, err)
	}
	return Open(ctx, opts)
}

func probeStores(ctx context.Context, opts Options) error {
	location, err := opts.Location, Probe(ctx, opts.Store)
	if err == nil && opts.HeadsLocation != "" {
		location, err = opts.HeadsLocation, Probe(ctx, opts.Heads)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", location, err)
	}
	return nil
}

const probePrefix = "probe/"

// Probe proves, on a scratch object, that a store honours the conditions of Put.
func Probe(ctx context.Context, store providers.Store) error {
	key := probePrefix + newID()
	defer store.Delete(context.WithoutCancel(ctx), key) //nolint:errcheck // a scratch object left behind does no harm
	put := func(ifTag string) (string, error) { return store.Put(ctx, key, []byte(newID()), ifTag) }
	first, err := put(providers.Absent)
	if err == nil {
		_, err = put(first)
	}
	if err != nil {
		return fmt.Errorf("cannot write a scratch object: %w", err)
	}
	for _, falseCondition := range []string{providers.Absent, first} {
		if _, err := put(falseCondition); err == nil {
			return ErrNoConditions
		} else if !errors.Is(err, providers.ErrConflict) {
			return fmt.Errorf("cannot test the store's conditions: %w", err)
		}
	}
	return nil
}

// newID returns 64 random bits.
func newID() string { return hex.EncodeToString(randomBytes(8)) }

func randomBytes(size int) []byte {
	data := make([]byte, size)
	rand.Read(data)
	return data
}
