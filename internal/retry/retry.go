// Package retry paces repeated attempts.
package retry

import (
	"context"
	"math/rand/v2"
	"time"
)

// A Backoff is a pause that doubles with each attempt, from First up to Max.
type Backoff struct{ First, Max time.Duration }

// Pause returns how long to wait after an attempt, counted from 0. It is a
// random time in the upper half of the step, so that rivals drift apart.
func (b Backoff) Pause(attempt int) time.Duration {
	step := b.First
	for ; attempt > 0 && step < b.Max; attempt-- {
		step *= 2
	}
	step = min(step, b.Max)
	// The clock seeds it, so that under a simulated clock a schedule repeats exactly.
	random := rand.New(rand.NewPCG(uint64(time.Now().UnixNano()), 0))
	return step - time.Duration(random.Int64N(int64(step/2)+1))
}

// Until calls done, with pauses, until it reports true or fails, or ctx ends.
func (b Backoff) Until(ctx context.Context, done func() (bool, error)) error {
	for attempt := 0; ; attempt++ {
		if ok, err := done(); ok || err != nil {
			return err
		}
		if err := Sleep(ctx, b.Pause(attempt)); err != nil {
			return err
		}
	}
}

// Sleep waits for d. If ctx ends first, it returns why.
func Sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
