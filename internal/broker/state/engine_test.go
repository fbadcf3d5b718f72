package state_test

import (
	"context"
	"errors"
	"io"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/pillion-iac/pillion/internal/broker/state"
	"github.com/pillion-iac/pillion/internal/debuglog"
	"github.com/pillion-iac/pillion/internal/test/must"
	"github.com/pillion-iac/pillion/internal/test/rig/memrig"
)

func TestAnErrorHasItsCausesTextAndIsBothKindAndCause(t *testing.T) {
	err := state.Errorf(state.ErrLockKept, "prod", "app", "it failed: %w", memrig.ErrDown)
	equal(t, err.Error(), "it failed: the service is down")
	advises(t, err, state.ErrLockKept, "app")
	is(t, err, memrig.ErrDown)
	equal(t, errors.Is(err, state.ErrNoState), false)
}

func TestTheDebugLogNamesEachStepAndNoContent(t *testing.T) {
	var log strings.Builder
	t.Cleanup(func() { must.Do(t, debuglog.Start(io.Discard)) })
	t.Setenv(debuglog.Variable, "debug")
	must.Do(t, debuglog.Start(&log))
	site(t, false, func(t *testing.T, s *memrig.Site) {
		s.Write("app", "tangerine")
		equal(t, s.Read("app"), "tangerine")
		rotate(t, s)
	})
	lines := strings.Split(log.String(), "\n")
	for step, subject := range map[string]string{
		"open": "environment=prod", "reseal": "environment=prod", "read": "state=app", "lock": "state=app", "write": "state=app", "release": "state=app",
	} {
		if !slices.ContainsFunc(lines, func(line string) bool { return strings.Contains(line, "end "+step) && strings.Contains(line, subject) }) {
			t.Errorf("no line ends the step %s with %s:\n%s", step, subject, &log)
		}
	}
	equal(t, strings.Contains(log.String(), "tangerine"), false)
}

func TestWhatWasReadAheadAnswersOneRead(t *testing.T) {
	site(t, false, func(t *testing.T, s *memrig.Site) {
		s.Write("mr-1/app", "one", "two")
		var calls atomic.Int32
		var down atomic.Bool
		ahead := &state.ReadAhead{Store: memrig.Intercept(s.Bucket, func(ctx context.Context, call memrig.Call) memrig.Reply {
			calls.Add(1)
			return failing(func(memrig.Call) bool { return down.Load() })(ctx, call)
		})}
		s.Store, s.Heads = ahead, ahead
		engine, name := s.Open(), state.Name{Instance: "mr-1", Path: "app"}
		callsToRead := func() int32 {
			synctest.Wait()
			down.Store(false)
			calls.Store(0)
			equal(t, s.Text(engine.Read(t.Context(), name)), "two")
			return calls.Load()
		}
		defer ahead.Start(t.Context(), name)()
		equal(t, callsToRead(), 0)
		equal(t, callsToRead(), 3)

		discard := ahead.Start(t.Context(), name)
		synctest.Wait()
		discard()
		equal(t, callsToRead(), 3)

		down.Store(true)
		defer ahead.Start(t.Context(), name)()
		equal(t, callsToRead(), 3)
	})
}

func TestTakeOverOfTheOwnIDFencesAnEarlierAttemptOnly(t *testing.T) {
	site(t, false, func(t *testing.T, s *memrig.Site) {
		attempt := state.Holder{ID: "adoption", Who: "alice"}
		first := must.Get(s.Open().TakeOver(t.Context(), app, attempt, attempt.ID))
		says(t, errOf(s.Open().TakeOver(t.Context(), app, someone, someone.ID)), "locked by alice")
		second := must.Get(s.Open().TakeOver(t.Context(), app, attempt, attempt.ID))
		must.Do(t, errOf(second.Store(t.Context(), content("second"))))
		is(t, errOf(first.Store(t.Context(), content("first"))), state.ErrFenced)
		status := s.Open().Stat(t.Context(), app)
		equal(t, status.Problem, nil)
		equal(t, status.Lock.ID, "adoption")
		equal(t, status.Current.Number, 1)
	})
}
