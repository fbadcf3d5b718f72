package state_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pillion-iac/pillion/internal/broker/state"
	"github.com/pillion-iac/pillion/internal/test/must"
	"github.com/pillion-iac/pillion/internal/test/rig/memrig"
)

func TestARemovedStateIsEmptyAndKeepsItsHistoryForAWhile(t *testing.T) {
	bothLayouts(t, func(t *testing.T, s *memrig.Site) {
		s.Write("app", "one", "two")
		is(t, s.Open().Remove(t.Context(), named("typo"), someone), state.ErrNoState)
		same(t, s.Open().Names(), app)
		must.Do(t, s.Open().Remove(t.Context(), app, someone))
		is(t, s.Open().Remove(t.Context(), app, someone), state.ErrNoState)
		equal(t, s.Read("app"), "")
		rotate(t, s)
		same(t, s.Versions("app"), "one", "two")

		time.Sleep(31 * 24 * time.Hour)
		rotate(t, s)
		same(t, keysWith(s.Bucket, "/versions/"))
		s.Write("app", "again")
		equal(t, s.Text(s.Open().ReadVersion(t.Context(), app, 3)), "again")
	})
}

func TestRemoveIsStoredEvenAfterAWriteWhoseOutcomeIsUnknown(t *testing.T) {
	site(t, false, func(t *testing.T, s *memrig.Site) {
		s.Write("app", "one")
		answers := true
		lock, err := s.OpenWith(s.Through(func(_ context.Context, call memrig.Call) memrig.Reply {
			reply := call.Send()
			if answers || !strings.HasSuffix(call.Key, "/head") {
				return reply
			}
			return memrig.Reply{Err: memrig.ErrDown}
		})).Lock(t.Context(), app, someone)
		must.Do(t, err)
		must.Do(t, lock.Remove(t.Context()))
		answers = false
		is(t, errOf(lock.Store(t.Context(), content("landed"))), memrig.ErrDown)
		answers = true
		must.Do(t, lock.Remove(t.Context()))
		equal(t, s.Read("app"), "")
	})
}

func TestMoveTakesTheHistoryAndLeavesAnErrorBehind(t *testing.T) {
	bothLayouts(t, func(t *testing.T, s *memrig.Site) {
		s.Write("old", "one", "two")
		s.Write("taken", "theirs")
		engine := s.Open()
		err := engine.Move(t.Context(), named("old"), named("taken"), someone)
		says(t, err, `"taken" exists`)
		advises(t, err, state.ErrExists, "taken")
		is(t, engine.Move(t.Context(), named("typo"), named("new"), someone), state.ErrNoState)
		for range 2 {
			must.Do(t, engine.Move(t.Context(), named("old"), named("new"), someone))
		}
		engine.Wait()
		same(t, s.Versions("new"), "one", "two")
		same(t, keysWith(s.Bucket, "states/old/versions"))
		says(t, errOf(engine.Read(t.Context(), named("old"))), `moved to "new"`)
		says(t, errOf(engine.Lock(t.Context(), named("old"), someone)), `moved to "new"`)
		says(t, engine.Move(t.Context(), named("old"), named("other"), someone), `moved to "new"`)
		same(t, s.Open().Names(), named("new"), named("old"), named("taken"))

		must.Do(t, engine.Move(t.Context(), named("new"), named("old"), someone))
		same(t, s.Versions("old"), "one", "two")
		must.Do(t, engine.Remove(t.Context(), named("new"), someone))
		equal(t, s.Read("new"), "")
	})
}

func TestMoveCutOffAnywhereIsFinishedByAnother(t *testing.T) {
	for _, headsApart := range []bool{false, true} {
		for after, cutOff := 1, true; cutOff; after++ {
			site(t, headsApart, func(t *testing.T, s *memrig.Site) {
				s.Write("old", "one", "two")
				cut := &memrig.Cut{After: after}
				_ = s.OpenWith(s.Through(cut.Hook)).Move(t.Context(), named("old"), named("new"), someone)
				synctest.Wait()
				cutOff = cut.Reached()
				old, oldErr := s.Open().Read(t.Context(), named("old"))
				moved, movedErr := s.Open().Read(t.Context(), named("new"))
				if oldErr == nil && (old.Content == nil || moved.Content != nil) || oldErr != nil && movedErr == nil && moved.Content == nil {
					t.Fatalf("after %d calls the state is under both names, or neither", after)
				}
				must.Do(t, s.Open().Move(t.Context(), named("old"), named("new"), someone))
				same(t, s.Versions("new"), "one", "two")
				s.Write("new", "three")
			})
		}
	}
}

func TestAMoveThatLostItsLockDoesNotUndoALaterAttempt(t *testing.T) {
	site(t, false, func(t *testing.T, s *memrig.Site) {
		s.Write("old", "one")
		is(t, s.OpenWith(s.Through(failing(putTo("/versions/")))).Move(t.Context(), named("old"), named("new"), someone), memrig.ErrDown)
		must.Do(t, s.Open().Remove(t.Context(), named("old"), someone))
		// This attempt finds nothing to move. Before it frees the new name, another gets as far as closing the old one.
		slow := s.OpenWith(s.Through(memrig.Before(putTo("new/head"), func() {
			must.Do(t, errOf(s.Open().ForceUnlock(t.Context(), named("old"), "")))
			s.Write("old", "two")
			puts := 0
			is(t, s.OpenWith(s.Through(failing(func(c memrig.Call) bool {
				if !putTo("new/head")(c) {
					return false
				}
				puts++
				return puts > 2
			}))).Move(t.Context(), named("old"), named("new"), someone), memrig.ErrDown)
		})))
		is(t, slow.Move(t.Context(), named("old"), named("new"), someone), state.ErrFenced)
		must.Do(t, s.Open().Move(t.Context(), named("old"), named("new"), someone))
		equal(t, s.Read("new"), "two")
	})
}

func TestANameThatWasClosedForAMoveIsFreedOnceTheStateHasGone(t *testing.T) {
	for _, leave := range []func(context.Context, *state.Engine) error{
		func(ctx context.Context, engine *state.Engine) error {
			return engine.Remove(ctx, named("old"), someone)
		},
		func(ctx context.Context, engine *state.Engine) error {
			return engine.Move(ctx, named("old"), named("third"), someone)
		},
	} {
		bothLayouts(t, func(t *testing.T, s *memrig.Site) {
			s.Write("old", "one")
			is(t, s.OpenWith(s.Through(failing(putTo("/versions/")))).Move(t.Context(), named("old"), named("new"), someone), memrig.ErrDown)
			must.Do(t, leave(t.Context(), s.Open()))
			moved := as[*state.MovedError](t, errOf(s.Open().Read(t.Context(), named("new"))))
			equal(t, *moved, state.MovedError{Environment: "prod", From: "old", To: "new", Unfinished: true})
			if err := s.Open().Move(t.Context(), named("old"), named("new"), someone); !errors.Is(err, state.ErrNoState) {
				says(t, err, `moved to "third"`)
			}
			s.Write("new", "free")
		})
	}
}
