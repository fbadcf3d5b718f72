// Package rotate decides when an environment gets a new data key and which keys
// wrap it, and judges from what is stored which keys can be retired.
package rotate

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/pillion-iac/pillion/envelope"
	"github.com/pillion-iac/pillion/internal/broker/state"
	"github.com/pillion-iac/pillion/providers"
)

// A Schedule says when the rotation after one at last is due.
type Schedule interface {
	Next(last time.Time) time.Time
}

// A Policy is what an environment's configuration says about its keys.
type Policy struct {
	Keys, OldKeys, Recovery []envelope.Key
	RecoveryKey             func(recipient string) (envelope.Key, error) // makes the key for an age public key
	Schedule                Schedule
}

// Options change what Run does.
type Options struct {
	// IfDue makes a data key only when the schedule says so, and never changes the set of keys.
	IfDue bool
	// Master first asks each key's service for a new version.
	Master   bool
	Progress state.Progress
	Warn     func(format string, args ...any)
}

// A Result says what Run did.
type Result struct {
	DataKey int
	// Made is set if the data key is new, and Survey is nil if there was nothing to do.
	Made   bool
	Survey *state.Survey
}

// The kinds of state.Error that this package adds.
var (
	// ErrUnfinished means that objects remain under an older data key. Everything is still readable.
	ErrUnfinished = errors.New("the rotation is not finished")
	// ErrKeysDiffer means that the set of keys has to change, which takes a rotation without IfDue.
	ErrKeysDiffer = errors.New("the keys in the configuration differ from those in use")
	// ErrRecordMissing means that no audit record accounts for a version.
	ErrRecordMissing = errors.New("an audit record is missing")
)

const recoveryScheme = "age:"

// Due returns when the next rotation is due.
func (p Policy) Due(engine *state.Engine) time.Time { return p.Schedule.Next(current(engine).Created) }

// Changed reports whether the configured keys differ from those that wrap the current data key.
func (p Policy) Changed(engine *state.Engine) bool {
	var configured []string
	for _, key := range slices.Concat(p.Keys, p.Recovery) {
		configured = append(configured, key.ID())
	}
	return !slices.Equal(slices.Sorted(slices.Values(configured)), slices.Sorted(slices.Values(current(engine).KeyIDs())))
}

func current(engine *state.Engine) state.Generation {
	generations := engine.Generations()
	return generations[len(generations)-1]
}

// Run makes the next data key and seals everything again, or finishes doing so.
func Run(ctx context.Context, engine *state.Engine, policy Policy, opts Options) (Result, error) {
	if err := engine.Refresh(ctx); err != nil {
		return Result{}, err
	}
	made, masterErr, err := advance(ctx, engine, policy, opts)
	result := Result{DataKey: current(engine).Number, Made: made}
	if err != nil || len(engine.Generations()) == 1 {
		return result, errors.Join(masterErr, err)
	}
	result.Survey, err = engine.Reseal(ctx, opts.Progress)
	if err != nil {
		return result, errors.Join(masterErr, err)
	}
	if left := obstacles(result.Survey, result.DataKey); len(left) > 0 {
		err = state.Errorf(ErrUnfinished, engine.Name(), "", "%v, and cannot be until this is fixed or over:\n%w", ErrUnfinished, errors.Join(left...))
	}
	return result, errors.Join(masterErr, err)
}

// advance adds a data key if one is wanted. A key whose service gives no new
// version does not hold up the others, and is reported in masterErr.
func advance(ctx context.Context, engine *state.Engine, policy Policy, opts Options) (made bool, masterErr, err error) {
	for askMaster := opts.Master; ; askMaster = false {
		// The keys are chosen from the data key that the next one follows, and from no older reading.
		last := current(engine)
		keys, recovery := policy.Keys, policy.Recovery
		if opts.IfDue {
			if time.Now().Before(policy.Schedule.Next(last.Created)) {
				return false, masterErr, nil
			}
			if keys, recovery, err = policy.keysOf(engine.Name(), last); err != nil {
				return false, masterErr, err
			}
			if policy.Changed(engine) {
				opts.Warn("%v", state.Errorf(ErrKeysDiffer, engine.Name(), "", "%v, and a scheduled rotation keeps those in use", ErrKeysDiffer))
			}
		} else if err := MakeKeys(newlyListed(engine, keys), opts.Warn); err != nil {
			return false, masterErr, err
		}
		if askMaster {
			var rotated int
			if rotated, masterErr = rotateMasters(ctx, engine.Name(), keys, opts.Warn); rotated == 0 {
				return false, nil, masterErr
			}
		}
		if err := engine.AddDataKey(ctx, last.Number+1, keys, recovery); !errors.Is(err, state.ErrSuperseded) {
			return err == nil, masterErr, err
		}
	}
}

// keysOf returns the keys that wrap a data key. All but the recovery keys must be configured.
func (p Policy) keysOf(environment string, generation state.Generation) (keys, recovery []envelope.Key, err error) {
	configured := slices.Concat(p.Keys, p.OldKeys)
	for _, id := range generation.KeyIDs() {
		if recipient, ok := strings.CutPrefix(id, recoveryScheme); ok {
			key, err := p.RecoveryKey(recipient)
			if err != nil {
				return nil, nil, err
			}
			recovery = append(recovery, key)
			continue
		}
		i := slices.IndexFunc(configured, func(key envelope.Key) bool { return key.ID() == id })
		if i < 0 {
			return nil, nil, state.Errorf(ErrKeysDiffer, environment, "",
				"the key %s is in use, but this configuration does not list it, and a scheduled rotation never changes the set of keys; unless you mean to drop it, run from the branch that lists it", id)
		}
		keys = append(keys, configured[i])
	}
	return keys, recovery, nil
}

// newlyListed leaves out the keys that the environment has used: one of those that is missing was lost, and is not made anew.
func newlyListed(engine *state.Engine, keys []envelope.Key) []envelope.Key {
	return slices.DeleteFunc(slices.Clone(keys), func(key envelope.Key) bool {
		return slices.ContainsFunc(engine.Generations(), func(g state.Generation) bool { return slices.Contains(g.KeyIDs(), key.ID()) })
	})
}

// MakeKeys creates those of keys that are missing and that Pillion can make.
func MakeKeys(keys []envelope.Key, warn func(format string, args ...any)) error {
	for _, key := range keys {
		maker, ok := providers.Underlying(key).(providers.KeyMaker)
		if !ok {
			continue
		}
		if made, err := maker.MakeKey(); err != nil {
			return fmt.Errorf("key %s: %w", key.ID(), err)
		} else if made {
			warn("made the key %s; back it up, because the state cannot be read without it", key.ID())
		}
	}
	return nil
}

// masterTimeout allows for services that finish a rotation some time after they accept it.
const masterTimeout = 20 * time.Minute

func rotateMasters(ctx context.Context, environment string, keys []envelope.Key, warn func(string, ...any)) (rotated int, failures error) {
	ctx, cancel := context.WithTimeout(ctx, masterTimeout)
	defer cancel()
	for _, key := range keys {
		err := state.Errorf(ErrKeysDiffer, environment, "", "it has no versions; add a new key under `keys`, and move this one to `old_keys`")
		if rotator, ok := providers.Underlying(key).(providers.KeyRotator); ok {
			err = rotator.RotateKey(ctx)
		}
		if err != nil {
			failures = errors.Join(failures, fmt.Errorf("key %s got no new version: %w", key.ID(), err))
			continue
		}
		warn("key %s has a new version", key.ID())
		rotated++
	}
	return rotated, failures
}

// obstacles lists what keeps the data keys before number from being revoked.
func obstacles(survey *state.Survey, number int) []error {
	var reasons []error
	for _, lock := range survey.LocksBefore(number) {
		reasons = append(reasons, fmt.Errorf("state %q has been locked since before the rotation, by %s", lock.State, lock.Holder))
	}
	for _, problem := range survey.Problems {
		reasons = append(reasons, fmt.Errorf("%q: %w", problem.Object, problem.Err))
	}
	return reasons
}
