package retry_test

import (
	"context"
	"errors"
	"math"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pillion-iac/pillion/internal/retry"
)

var (
	backoff = retry.Backoff{First: time.Second, Max: 5 * time.Second}
	errTest = errors.New("as the test asked")
)

func TestPauseIsInTheUpperHalfOfADoublingStep(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for attempt, step := range map[int]time.Duration{0: time.Second, 1: 2 * time.Second, 2: 4 * time.Second, 3: backoff.Max, math.MaxInt: backoff.Max} {
			seen := map[time.Duration]bool{}
			for range 100 {
				pause := backoff.Pause(attempt)
				if pause < step/2 || pause > step {
					t.Fatalf("attempt %d pauses for %s", attempt, pause)
				}
				seen[pause] = true
				time.Sleep(pause)
			}
			if len(seen) < 50 {
				t.Errorf("attempt %d has only %d different pauses", attempt, len(seen))
			}
		}
	})
}

func TestUntilStopsAtSuccessOrFailure(t *testing.T) {
	for _, last := range []error{nil, errTest} {
		synctest.Test(t, func(t *testing.T) {
			calls, began := 0, time.Now()
			err := backoff.Until(t.Context(), func() (bool, error) {
				calls++
				if calls < 4 {
					return false, nil
				}
				return last == nil, last
			})
			// The clock is simulated, and the three steps add up to 7 s.
			took := time.Since(began)
			if !errors.Is(err, last) || calls != 4 || took < 3500*time.Millisecond || took > 7*time.Second {
				t.Errorf("got %v after %d calls and %s", err, calls, took)
			}
		})
	}
}

func TestUntilGivesTheCauseWhenItsContextEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeoutCause(t.Context(), time.Minute, errTest)
		defer cancel()
		began := time.Now()
		err := backoff.Until(ctx, func() (bool, error) { return false, nil })
		if !errors.Is(err, errTest) || time.Since(began) != time.Minute {
			t.Errorf("got %v after %s", err, time.Since(began))
		}
	})
}
