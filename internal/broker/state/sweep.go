package state

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/pillion-iac/pillion/envelope"
	"github.com/pillion-iac/pillion/internal/debuglog"
	"github.com/pillion-iac/pillion/internal/parallel"
	"github.com/pillion-iac/pillion/providers"
)

// A Survey is what a pass over every sealed object found.
type Survey struct {
	// Objects counts the objects under each data key, by its number.
	Objects map[int]int
	// Resealed counts the objects that the pass sealed again.
	Resealed int
	// Locks are the locks that are held.
	Locks []HeldLock
	// Problems are the objects that are missing, or could not be read or written.
	Problems []Problem
	// Strays are unlisted versions under a revoked data key. No write was ever acknowledged for one.
	Strays []string
	// Versions holds each state's listed versions.
	Versions map[string][]Version
}

// A HeldLock is a lock, with the data key that its holder writes under.
type HeldLock struct {
	State   string `json:"state"`
	Holder  Holder `json:"holder"`
	DataKey int    `json:"data_key"`
}

// A Problem is one object that is not as it should be.
type Problem struct {
	Object string `json:"object"`
	Err    error  `json:"-"`
}

// Progress is told how many objects are done, of a total that may still grow.
type Progress func(done, total int)

// Inspect opens every sealed object. A thorough pass also decompresses each, and reports unfinished work.
func (e *Engine) Inspect(ctx context.Context, thorough bool, progress Progress) (*Survey, error) {
	if err := e.Refresh(ctx); err != nil {
		return nil, err
	}
	return (&sweep{engine: e, thorough: thorough, progress: progress}).run(ctx)
}

// Reseal brings every object up to the current data key, without compressing
// anything again, and prunes history. If that leaves nothing under an older data
// key, it revokes them all. A state that was locked under one is left for a later call.
func (e *Engine) Reseal(ctx context.Context, progress Progress) (*Survey, error) {
	defer debuglog.Step("reseal", "environment", e.opts.Name)()
	target := e.manifest().key()
	survey, err := (&sweep{engine: e, target: target, progress: progress}).run(ctx)
	if err != nil || len(survey.Problems) > 0 || len(survey.LocksBefore(target.Number)) > 0 {
		return survey, err
	}
	return survey, e.revokeBefore(ctx, target.Number)
}

// LocksBefore returns the locks that were taken under a data key below number.
func (s *Survey) LocksBefore(number int) []HeldLock {
	return slices.DeleteFunc(slices.Clone(s.Locks), func(l HeldLock) bool { return l.DataKey >= number })
}

// A sweep is one pass over every sealed object.
type sweep struct {
	engine *Engine
	// target seals every object that is under a data key with a lower number. None is lower than the zero key.
	target   envelope.DataKey
	thorough bool
	progress Progress

	mu          sync.Mutex
	survey      Survey
	queue       []visit
	done, total int
}

// A visit is one object, other than a head, that is still to be opened.
type visit struct {
	providers.Entry
	// state and id are set for a version, and listed if its head lists it.
	state  Name
	id     string
	listed bool
	// inUse is set where a lock's holder may lack the target key.
	inUse bool
	// limit is the most that is read of it.
	limit int64
}

// run visits heads before it lists the versions beside them: once a head is
// under the target key, no acknowledged write can be under an older one.
func (s *sweep) run(ctx context.Context) (*Survey, error) {
	e := s.engine
	s.survey = Survey{Objects: map[int]int{e.manifest().key().Number: 1}, Versions: map[string][]Version{}}
	names, err := s.discover(ctx)
	if err != nil {
		return nil, err
	}
	s.total = len(names) + len(s.queue)
	parallel.Each(names, func(name Name) { s.step(name.headKey(), s.visitState(ctx, name)) })
	memory := newBudget()
	parallel.Each(s.queue, func(v visit) {
		s.step(v.Key, memory.spend(ctx, v.Size, func() error { return s.visitObject(ctx, v) }))
	})
	slices.SortFunc(s.survey.Problems, func(a, b Problem) int { return cmp.Compare(a.Object, b.Object) })
	slices.SortFunc(s.survey.Locks, func(a, b HeldLock) int { return cmp.Compare(a.State, b.State) })
	return &s.survey, ctx.Err()
}

// discover queues the objects that are not states, and returns the names of the
// states that the manifest lists or that have anything in the store.
func (s *sweep) discover(ctx context.Context) ([]Name, error) {
	e := s.engine
	prefixes := []string{statesPrefix, prefixOf(ObjectSecret), prefixOf(ObjectToolData)}
	listings, err := parallel.TryMap(prefixes, func(prefix string) ([]providers.Entry, error) { return e.opts.Store.List(ctx, prefix) })
	if err != nil {
		return nil, fmt.Errorf("cannot list %s: %w", e.opts.Location, err)
	}
	names := map[string]Name{}
	for _, name := range e.Names() {
		names[segment(name.String())] = name
	}
	for _, entry := range slices.Concat(listings...) {
		path, isState := strings.CutPrefix(entry.Key, statesPrefix)
		spelled, rest, _ := strings.Cut(path, "/")
		name, ok := names[spelled]
		if !ok {
			name.Path, ok = nameOf(spelled)
		}
		if isState && ok && name.Check() == nil && (rest == "head" || strings.HasPrefix(rest, "versions/")) {
			names[spelled] = name
		} else {
			s.queue = append(s.queue, visit{Entry: entry, limit: objectLimit(entry.Key)})
		}
	}
	return slices.SortedFunc(maps.Values(names), func(a, b Name) int { return cmp.Compare(a.String(), b.String()) }), nil
}

// visitState reseals and counts a state's head, and queues its versions.
func (s *sweep) visitState(ctx context.Context, name Name) error {
	e := s.engine
	stored, headErr := e.readHead(ctx, name)
	sealedUnder := stored.keyNumber
	if headErr == nil && stored.keyNumber != 0 {
		stored, headErr = e.apply(ctx, stored, swap{name: name, key: &s.target, reload: e.readHead, edit: s.resealHead})
	}
	if headErr != nil && !errors.Is(headErr, ErrNeedsRepair) {
		return headErr
	}
	beside, err := e.listVersions(ctx, name)
	if err != nil {
		return err
	}
	if headErr == nil && e.faultOf(name, &stored.head, beside) != nil {
		// A write may have come since. An unfinished move or first write need not hold up a rotation.
		var fresh storedHead
		fresh, headErr = e.load(ctx, name)
		if errors.Is(fresh.fault, ErrNeedsRepair) && !isUnfinished(fresh.fault) ||
			s.thorough && fresh.fault != nil && !isFinishedMove(fresh.fault) {
			headErr = fresh.fault
		}
	}
	if stored.keyNumber != 0 {
		s.count(stored.keyNumber, stored.keyNumber > sealedUnder)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if stored.Lock != nil {
		s.survey.Locks = append(s.survey.Locks, HeldLock{name.String(), *stored.Lock, stored.keyNumber})
	}
	s.survey.Versions[name.String()] = stored.Versions
	inUse := stored.Lock != nil && stored.keyNumber < s.target.Number
	limits, present := map[string]int64{}, idsOf(beside)
	for _, v := range stored.Versions {
		limits[v.ID] = sealedLimit(v.Size)
		if !present[v.ID] {
			beside = append(beside, providers.Entry{Key: v.ID})
		}
	}
	for _, v := range beside {
		limit, listed := limits[v.Key]
		entry := providers.Entry{Key: name.versionKey(v.Key), Size: v.Size}
		s.queue = append(s.queue, visit{entry, name, v.Key, listed, inUse, cmp.Or(limit, envelope.MaxSealedSize)})
	}
	s.total += len(beside)
	return headErr
}

// resealHead is the edit that brings a head up to the target key. It leaves a locked one alone.
func (s *sweep) resealHead(h *storedHead) error {
	if h.keyNumber >= s.target.Number || h.Lock != nil {
		return errUnchanged
	}
	s.engine.opts.History.prune(&h.head)
	return nil
}

func (s *sweep) visitObject(ctx context.Context, v visit) error {
	var target envelope.DataKey
	if !v.inUse {
		target = s.target
	}
	object, resealed, err := s.engine.reseal(ctx, v.Key, v.limit, target)
	if err == nil && s.thorough {
		_, err = object.content.WriteTo(io.Discard)
	}
	if err != nil {
		return s.judge(ctx, v, err)
	}
	s.count(object.Key.Number, resealed)
	return nil
}

// reseal opens the object at key and, if target has a higher number, seals it with that.
func (e *Engine) reseal(ctx context.Context, key string, limit int64, target envelope.DataKey) (object opened, resealed bool, err error) {
	for tries := new(retrier); ; {
		object, err = e.fetch(ctx, e.opts.Store.Get, key, limit)
		if err != nil || object.Key.Number >= target.Number {
			return object, false, err
		}
		if err := tries.exhausted(); err != nil {
			// The cause is not wrapped: it says nothing of whether the object is there.
			return object, false, errors.New("cannot write it: " + err.Error())
		}
		sealed, err := target.Seal(object.Context, object.Meta, object.content)
		if err != nil {
			return object, false, err
		}
		if _, err = e.opts.Store.Put(ctx, key, sealed, object.tag); err == nil {
			object.Key = target.WrappedKey
			return object, true, nil
		}
		tries.pause(ctx, err)
	}
}

// judge decides whether an object that did not open is a problem.
func (s *sweep) judge(ctx context.Context, v visit, err error) error {
	switch {
	case errors.Is(err, ErrRevoked) && v.id != "" && !v.listed:
		s.mu.Lock()
		defer s.mu.Unlock()
		s.survey.Strays = append(s.survey.Strays, v.Key)
		return nil
	case isGap(err) && v.listed:
		if stored, headErr := s.engine.readHead(ctx, v.state); headErr != nil || stored.lists(v.id) {
			return cmp.Or(headErr, s.engine.errorf(ErrNeedsRepair, v.state, "its head lists it, but it is missing or empty; put it back from a backup"))
		}
		return nil
	case errors.Is(err, providers.ErrNotFound) || isGap(err) && v.id != "":
		return nil // deleted since it was listed
	case isUnreadable(err):
		return fmt.Errorf("%w; put it back from a backup, or delete it from the store", err)
	}
	return err
}

func (s *sweep) count(keyNumber int, resealed bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.survey.Objects[keyNumber]++
	if resealed {
		s.survey.Resealed++
	}
}

// step notes that one object is done.
func (s *sweep) step(key string, problem error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if problem != nil {
		s.survey.Problems = append(s.survey.Problems, Problem{key, problem})
	}
	s.done++
	if s.progress != nil {
		s.progress(s.done, s.total)
	}
}
