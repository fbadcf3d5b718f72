package sim

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/pillion-iac/pillion/envelope"
	"github.com/pillion-iac/pillion/internal/broker/rotate"
	"github.com/pillion-iac/pillion/internal/broker/state"
	"github.com/pillion-iac/pillion/internal/test/rig/memrig"
	"github.com/pillion-iac/pillion/providers"
)

// A session is a process with the environment open.
type session struct {
	*world
	*process
	engine *state.Engine
}

// The things that a process does. Each gets the index of a name.
var actions = []func(*session, int){
	(*session).write, (*session).write, (*session).write, (*session).apply, (*session).apply,
	(*session).read, (*session).read, (*session).unlock, (*session).unlock, (*session).fix,
	(*session).remove, (*session).moveAnywhere, (*session).moveAnywhere,
	(*session).rotate, (*session).rotate, (*session).retire, (*session).changeSecret, (*session).readSecret,
	(*session).relocate,
}

var ctx = context.Background()

func (s *session) holder() state.Holder {
	return state.Holder{Who: fmt.Sprint("process ", s.id), Run: fmt.Sprint(s.id)}
}

// succeeded notes an outcome. Nobody tampers with the store, so no state may ever be found damaged.
func (s *session) succeeded(what string, err error) bool {
	s.log.note(func() string { return fmt.Sprintf("%d: %s: %v", s.id, what, err) })
	switch {
	case err == nil:
		verb, _, _ := strings.Cut(what, " ")
		s.log.count("done: " + verb)
	case errors.Is(err, state.ErrFenced):
		s.log.count("fenced writes")
	case errors.Is(err, rotate.ErrUnfinished): // it wraps what was in its way, and check demands that none of that lasts
	case errors.Is(err, envelope.ErrDamaged), errors.Is(err, state.ErrRevoked),
		errors.Is(err, providers.ErrNotFound) && !s.forced.Load(),
		errors.Is(err, state.ErrNeedsRepair) && !strings.Contains(err.Error(), "a first write was cut off"):
		s.log.violation("%s: %v", what, err)
	}
	return err == nil
}

// saw records that a state was read, at some moment since start.
func (s *session) saw(name, start int, snapshot state.Snapshot) value {
	v := s.valueOf(snapshot.Content)
	s.history.add(fmt.Sprintf("%d reads %d from %s", s.id, v, names[name]), start, s.history.now(), reads(name, v))
	return v
}

// beginWrite adds a new value to a lineage, which is what its writer has seen or written.
func (s *session) beginWrite(name int, v value, lineage *[]value) *operation {
	op := s.history.begin(fmt.Sprintf("%d writes %d to %s over %v", s.id, v, names[name], *lineage), writes(name, v, *lineage))
	*lineage = append(*lineage, v)
	return op
}

func (s *session) read(name int) { _ = s.tryRead(name) }

func (s *session) tryRead(name int) error {
	start := s.history.now()
	snapshot, err := s.engine.Read(ctx, nameOf(name))
	if s.succeeded("read "+names[name], err) {
		s.saw(name, start, snapshot)
	}
	return err
}

// write locks a state, stores some checkpoints, and unlocks it.
func (s *session) write(name int) { s.writeTimes(name, s.process.rng.IntN(4)) }

func (s *session) writeTimes(name, checkpoints int) (stored bool) {
	start := s.history.now()
	lock, err := s.engine.Lock(ctx, nameOf(name), s.holder())
	if errors.As(err, new(*state.LockedError)) && s.process.rng.IntN(3) == 0 {
		s.unlock(name)
		lock, err = s.engine.Lock(ctx, nameOf(name), s.holder())
	}
	if !s.succeeded("lock "+names[name], err) {
		return false
	}
	defer func() { s.succeeded("release", lock.Release(ctx)) }()
	base, err := lock.Base(ctx)
	if !s.succeeded("base", err) {
		return false
	}
	lineage := []value{s.saw(name, start, base)}
	for range checkpoints {
		v := s.newValue()
		op := s.beginWrite(name, v, &lineage)
		draft, _ := lock.Draft(contentOf(v))
		if err = lock.Write(ctx, draft); err != nil && !errors.Is(err, state.ErrFenced) && s.process.rng.IntN(2) == 0 {
			err = lock.Write(ctx, draft)
		}
		if stored = s.succeeded(fmt.Sprint("write ", v), err); stored {
			op.end = s.history.now()
		}
	}
	if stored {
		s.mustKeep(lineage[checkpoints])
	}
	return stored
}

// apply uses a state as a tool does, through a Handle, and pushes what that could not store.
func (s *session) apply(name int) {
	handle, _ := s.engine.Handle(nameOf(name), state.HandleOptions{Holder: s.holder(), SpoolDir: s.spool, Warn: func(string, ...any) {}})
	var lineage []value
	var last *operation
	start := s.history.now()
	snapshot, err := handle.Get(ctx)
	if err == nil && s.process.rng.IntN(5) > 0 { // or else it runs with -lock=false
		s.saw(name, start, snapshot)
		start = s.history.now()
		err = handle.Lock(ctx, "apply")
		if err == nil {
			snapshot, err = handle.Get(ctx)
		}
	}
	if s.succeeded("get "+names[name], err) {
		lineage = append(lineage, s.saw(name, start, snapshot))
		for range 1 + s.process.rng.IntN(2) {
			v := s.newValue()
			last = s.beginWrite(name, v, &lineage)
			s.succeeded(fmt.Sprint("put ", v), handle.Put(ctx, contentOf(v)))
		}
	}
	handle.Unlock()
	drain, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	_, err = handle.Close(drain)
	s.succeeded("close", err)
	if unsaved, ok := errors.AsType[*state.UnsavedError](err); ok {
		s.push(name, unsaved.Path, lineage)
	} else if last != nil {
		last.end = s.history.now()
		s.mustKeep(lineage[len(lineage)-1])
	}
}

// push stores a write that was kept on disk, if its header shows that nobody has written since.
func (s *session) push(name int, path string, lineage []value) {
	s.log.count("writes kept on disk")
	sealed, _ := os.ReadFile(path)
	_ = os.Remove(path)
	object, err := envelope.Parse(sealed)
	if err != nil || strings.Contains(string(sealed), marker) {
		s.log.violation("the kept file is not sealed: %v", err)
		return
	}
	v := lineage[len(lineage)-1]
	if content, err := s.engine.Unseal(ctx, object); err == nil && s.valueOf(content) != v || err != nil && !errors.Is(err, state.ErrRevoked) {
		s.log.violation("the kept file does not hold the newest write, %d: %v", v, err)
	}
	start := s.history.now()
	lock, err := s.engine.TakeOver(ctx, nameOf(name), s.holder(), object.Meta[state.MetaLock])
	if !s.succeeded("takeover "+names[name], err) {
		return
	}
	defer func() { s.succeeded("release", lock.Release(ctx)) }()
	base, err := lock.Base(ctx)
	if !s.succeeded("base", err) {
		return
	}
	seen := s.saw(name, start, base)
	if lock.TakenFrom == nil && base.LockID != object.Meta[state.MetaLock] && base.Version.ID != object.Meta[state.MetaParent] {
		return
	}
	if !slices.Contains(lineage, seen) {
		s.log.violation("a kept write of %v passes for the successor of %d", lineage, seen)
	}
	op := s.beginWrite(name, v, &lineage)
	if _, err := lock.Store(ctx, contentOf(v)); s.succeeded(fmt.Sprint("push ", v), err) {
		op.end = s.history.now()
	}
}

func (s *session) unlock(name int) {
	s.forced.Store(true)
	if holder, err := s.engine.ForceUnlock(ctx, nameOf(name), ""); holder != nil || err != nil {
		s.succeeded("force-unlock "+names[name], err)
	}
}

func (s *session) remove(name int) {
	op := s.history.begin(fmt.Sprintf("%d removes %s", s.id, names[name]), removes(name))
	if s.succeeded("rm "+names[name], s.engine.Remove(ctx, nameOf(name), s.holder())) {
		op.end = s.history.now()
	}
}

func (s *session) moveAnywhere(from int) {
	s.move(from, (from+1+s.process.rng.IntN(len(names)-1))%len(names))
}

func (s *session) move(from, to int) {
	s.forced.Store(true) // it takes over from another attempt at the same move
	what := fmt.Sprintf("mv %s %s", names[from], names[to])
	op := s.history.begin(what, moves(from, to))
	s.history.begin(what+" is given up", frees(to))
	if s.succeeded(what, s.engine.Move(ctx, nameOf(from), nameOf(to), s.holder())) {
		op.end = s.history.now()
	}
}

// relocate moves the heads to another store.
func (s *session) relocate(int) {
	s.relocating.Store(true)
	hook := s.network.hook(s.process)
	_, headless, err := state.Relocate(ctx, s.relocated.Through(hook), func(string) (providers.Store, error) {
		return memrig.Intercept(s.site.Heads, hook), nil
	}, false)
	s.succeeded("relocate", err)
	if len(headless) > 0 {
		s.log.violation("the heads of %q were lost on the way", headless)
	}
}

// fix runs the command that an error names, as a person would.
func (s *session) fix(name int) {
	s.followAdvice(name, s.tryRead(name))
}

// followAdvice reports whether there was an error.
func (s *session) followAdvice(name int, err error) bool {
	if m, ok := errors.AsType[*state.MovedError](err); ok && m.Unfinished {
		s.move(slices.Index(names[:], m.From), slices.Index(names[:], m.To))
	} else if ok {
		s.remove(name)
	} else if errors.Is(err, state.ErrNeedsRepair) {
		if _, err := s.engine.Repair(ctx, nameOf(name), true); !s.succeeded("repair "+names[name], err) {
			s.unlock(name)
		}
	}
	return err != nil
}

// A schedule is always due, or never.
type schedule bool

func (due schedule) Next(last time.Time) time.Time {
	if due {
		return last
	}
	return last.AddDate(100, 0, 0)
}

// rotate moves to a new key, makes a new version of the one in use, keeps the schedule, or finishes an earlier rotation.
func (s *session) rotate(int) {
	policy := rotate.Policy{OldKeys: s.ring, Schedule: schedule(true)}
	opts := rotate.Options{IfDue: true, Warn: func(string, ...any) {}}
	key := 0
	switch s.process.rng.IntN(4) {
	case 0:
		if key = int(s.lastKey.Add(1)); key < len(s.keys) {
			policy.Keys, opts.IfDue = s.ring[key:key+1], false
		}
	case 1:
		opts.Master = true
	case 2:
		policy.Schedule = schedule(false)
	}
	result, err := rotate.Run(ctx, s.engine, policy, opts)
	if !opts.IfDue && result.Made {
		s.introduced[key].Store(true)
	}
	s.succeeded("rotate", err)
}

// retire destroys every key version that `keys` frees, but none that someone is about to bring in.
func (s *session) retire(int) {
	var old []envelope.Key
	for i, key := range s.keys {
		if s.introduced[i].Load() {
			old = append(old, key)
		}
	}
	report, err := rotate.Inspect(ctx, s.engine, rotate.Policy{OldKeys: old, Schedule: schedule(false)}, nil)
	if !s.succeeded("keys", err) {
		return
	}
	for _, line := range report.Keys {
		i := slices.IndexFunc(s.ring, func(key envelope.Key) bool { return key.ID() == line.Key })
		if line.Verdict == rotate.Retirable && slices.Contains(old, s.ring[i]) {
			s.keys[i].Destroy(line.Version)
			s.log.count("key versions destroyed")
		}
	}
}

var secret = state.Object{Kind: state.ObjectSecret, Name: "password"}

func (s *session) changeSecret(int) {
	w := secretWrite{start: s.history.now(), acknowledged: unending, over: unending}
	var err error
	if s.process.rng.IntN(4) == 0 {
		err = s.engine.Delete(ctx, secret)
	} else {
		w.value = s.newValue()
		err = s.engine.Put(ctx, secret, textOf(w.value))
	}
	if s.succeeded(fmt.Sprint("secret-change ", w.value), err) {
		w.acknowledged = s.history.now()
		if s.delayed.Load() == 0 {
			w.over = w.acknowledged
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.secret = append(s.secret, w)
}

func (s *session) readSecret(int) { _ = s.tryReadSecret() }

// tryReadSecret counts a secret under a revoked key as missing, which only a write that was never acknowledged may leave.
func (s *session) tryReadSecret() error {
	start, v := s.history.now(), empty
	text, err := s.engine.Get(ctx, secret)
	if !errors.Is(err, providers.ErrNotFound) && !errors.Is(err, state.ErrRevoked) {
		if !s.succeeded("secret-get", err) {
			return err
		}
		v = s.parse(text)
	}
	end := s.history.now()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.secretReads = append(s.secretReads, secretRead{v, start, end})
	return err
}
