// Package migrate moves states into an environment from other backends, and out again.
//
// Both directions are one pipeline: lock both ends, copy, read the copy back, and only
// then close the old place. Every step can be repeated, so a move that was cut off is
// finished by running it again. Each tool says where its states are and how to compare two.
package migrate

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/pillion-iac/pillion/broker"
	"github.com/pillion-iac/pillion/envelope"
	"github.com/pillion-iac/pillion/internal/broker/run"
	"github.com/pillion-iac/pillion/internal/broker/state"
	"github.com/pillion-iac/pillion/internal/parallel"
	"github.com/pillion-iac/pillion/providers"
)

// A Tool is the part of one tool that moves its states.
type Tool interface {
	Kind() state.Kind
	Adopter(*Adoption) (Adopter, error)
	Ejector(*Ejection) (Ejector, error)
}

// A Report is what a move came to.
type Report struct {
	// Moved holds the states that are at their destination.
	Moved []Moved
	// Changed holds the files that were edited, which need committing.
	Changed []string
	// Plaintext holds the copies that remain, for their owner to delete.
	Plaintext []string
	// Notes are what the user should know, and Problems what is not done.
	Notes    []string
	Problems []error
}

// Moved is one state that was moved.
type Moved struct {
	Name  state.Name
	Place string // the end of the move that is outside Pillion
	broker.Summary
	Copied bool // false if the destination already had the state
}

// A Move holds what adopting and ejecting share. It is safe for concurrent use.
type Move struct {
	Ctx      context.Context
	Session  *broker.Session
	Run      *broker.Run
	Engine   *state.Engine
	Programs *run.Programs
	// AsTool reaches a bucket with the credentials that the tool would get, and AsStore with the store's.
	AsTool, AsStore *Buckets
	// Operation is adopt or eject.
	Operation string

	mu       sync.Mutex
	report   Report
	cleanups []func(context.Context) error
}

// move does work, and then lets go of every lock that it took.
func move(ctx context.Context, session *broker.Session, record *broker.Run, operation string, work func(*Move) error) (Report, error) {
	engine, err := session.Engine()
	if err != nil {
		return Report{}, err
	}
	m := &Move{
		Ctx: ctx, Session: session, Run: record, Engine: engine, Programs: run.InSession(ctx, session, record),
		AsTool: NewBuckets(session.Catalog), AsStore: NewBuckets(session.StateCatalog), Operation: operation,
	}
	defer m.Programs.Close()
	err = work(m)
	last, cancel := context.WithTimeout(context.WithoutCancel(ctx), providers.CallTimeout)
	defer cancel()
	parallel.Each(m.cleanups, func(cleanup func(context.Context) error) {
		if err := cleanup(last); err != nil {
			m.Problem(fmt.Errorf("a lock is still held, which running this command again releases: %w", err))
		}
	})
	r := m.report
	slices.SortFunc(r.Moved, func(a, b Moved) int { return strings.Compare(a.Name.String(), b.Name.String()) })
	slices.SortStableFunc(r.Problems, func(a, b error) int { return strings.Compare(a.Error(), b.Error()) })
	for _, list := range []*[]string{&r.Changed, &r.Plaintext, &r.Notes} {
		slices.Sort(*list)
		*list = slices.Compact(*list)
	}
	return r, err
}

func add[T any](m *Move, list *[]T, item T) {
	m.mu.Lock()
	defer m.mu.Unlock()
	*list = append(*list, item)
}

func (m *Move) Moved(moved Moved) { add(m, &m.report.Moved, moved) }

func (m *Move) Problem(err error) { add(m, &m.report.Problems, err) }

func (m *Move) Note(format string, args ...any) {
	add(m, &m.report.Notes, fmt.Sprintf(format, args...))
}

func (m *Move) Changed(path string) { add(m, &m.report.Changed, m.Short(path)) }

func (m *Move) Plaintext(place string) { add(m, &m.report.Plaintext, place) }

// AtEnd releases something when the move ends.
func (m *Move) AtEnd(cleanup func(context.Context) error) { add(m, &m.cleanups, cleanup) }

// Short spells a path in the checkout from pillion.yaml.
func (m *Move) Short(path string) string {
	if relative, err := filepath.Rel(m.Session.File.Dir, path); err == nil && filepath.IsLocal(relative) {
		return relative
	}
	return path
}

// LockID is the same for every attempt to move one state, so that each knows the locks that the last one left.
func (m *Move) LockID(name state.Name) string {
	return fmt.Sprintf("%s-%.8x", m.Operation, sha256.Sum256([]byte(m.Engine.ID()+"\x00"+name.String())))
}

// ScratchOperation marks the locks that a tool takes for a move, which takes them over after a kill.
const ScratchOperation = "moving its secrets in or out"

// Held is what the environment has under a name.
type Held struct {
	state.Snapshot
	// EjectedTo is set if that is a tombstone. The snapshot is then of the version before it, if that is still kept.
	EjectedTo string
}

// lock locks a state in the environment until the move ends, if it is not released sooner, and reads it.
func (m *Move) lock(name state.Name) (*state.Lock, Held, error) {
	holder := m.Run.Holder(m.Operation)
	holder.ID = m.LockID(name)
	lock, err := m.Engine.TakeOver(m.Ctx, name, holder, holder.ID)
	if locked, ok := errors.AsType[*state.LockedError](err); ok && locked.Holder.Operation == ScratchOperation {
		lock, err = m.Engine.TakeOver(m.Ctx, name, holder, locked.Holder.ID)
	}
	if err != nil {
		return nil, Held{}, err
	}
	m.AtEnd(lock.Release)
	m.Run.Broke(name, lock.TakenFrom)
	base, err := lock.Base(m.Ctx)
	tombstone, ejected := errors.AsType[*state.EjectedError](err)
	if !ejected {
		return lock, Held{Snapshot: base}, err
	}
	base, err = m.Engine.ReadVersion(m.Ctx, name, tombstone.Version.Number-1)
	if errors.Is(err, state.ErrNoVersion) {
		err = nil
	}
	return lock, Held{base, tombstone.To}, err
}

// CopyIn locks a state in the environment and, if it has none or replaces says so, stores content and reads it back.
// It reports whether it did. Replaces fails if the two are different states.
func (m *Move) CopyIn(name state.Name, content *envelope.Content, replaces func(Held) (bool, error)) (copied bool, err error) {
	lock, held, err := m.lock(name)
	if err != nil {
		return false, err
	}
	copied = true
	if held.Content != nil {
		copied, err = replaces(held)
	}
	if err == nil && copied {
		err = m.store(lock, name, content)
	}
	return copied, cmp.Or(err, lock.Release(context.WithoutCancel(m.Ctx)))
}

// store writes a version, and reads it back from the store.
func (m *Move) store(lock *state.Lock, name state.Name, content *envelope.Content) error {
	version, err := lock.Store(m.Ctx, content)
	if err != nil {
		return err
	}
	m.Run.Touched(name, version)
	back, err := m.Engine.Read(m.Ctx, name)
	if tombstone, ok := errors.AsType[*state.EjectedError](err); ok && tombstone.Version.ID == version.ID {
		return nil
	}
	if err == nil && !Identical(back.Content, content) {
		err = errors.New("the store gave back something else than was written; check it with `pillion doctor`")
	}
	return err
}

// Identical reports whether two contents, which may be nil, exist and have the same bytes.
func Identical(a, b *envelope.Content) bool {
	if a == nil || b == nil || a.Size() != b.Size() {
		return false
	}
	first, second := sha256.New(), sha256.New()
	_, err := a.WriteTo(first)
	_, otherErr := b.WriteTo(second)
	return cmp.Or(err, otherErr) == nil && bytes.Equal(first.Sum(nil), second.Sum(nil))
}

// FindVersion reports whether match accepts any version of a state. It tries the
// newest first, and passes over tombstones. Oldest is set for the earliest that is kept.
func FindVersion(ctx context.Context, engine *state.Engine, name state.Name, match func(version state.Snapshot, oldest bool) bool) (bool, error) {
	entries, err := engine.History(ctx, name)
	entries = slices.DeleteFunc(entries, func(entry state.Entry) bool { return entry.Unlisted })
	for i, entry := range slices.Backward(entries) {
		version, err := engine.ReadVersion(ctx, name, entry.Number)
		if errors.As(err, new(*state.EjectedError)) {
			continue
		}
		if err != nil || match(version, i == 0) {
			return err == nil, err
		}
	}
	return false, err
}
