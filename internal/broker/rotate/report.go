package rotate

import (
	"context"
	"crypto/ed25519"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/pillion-iac/pillion/envelope"
	"github.com/pillion-iac/pillion/internal/broker/audit"
	"github.com/pillion-iac/pillion/internal/broker/state"
	"github.com/pillion-iac/pillion/providers"
)

// A Report says which keys hold what.
type Report struct {
	Environment  string    `json:"environment"`
	DataKey      int       `json:"data_key"`
	Rotated      time.Time `json:"rotated"`
	NextRotation time.Time `json:"next_rotation"`
	Overdue      bool      `json:"overdue"`
	Unfinished   bool      `json:"unfinished"` // set while an older data key is not revoked, or an object is unreadable
	Obstacles    []error   `json:"-"`          // the older locks and the unreadable objects
	Keys         []KeyLine `json:"keys"`
	AuditKey     string    `json:"audit_key"`
}

// A KeyLine is the verdict on one version of one key.
type KeyLine struct {
	state.KeyVersion
	// Objects counts the stored objects that it opens.
	Objects int `json:"objects"`
	// Since is when the oldest data key that it wraps was made.
	Since   time.Time `json:"since,omitzero"`
	Verdict Verdict   `json:"verdict"`
	// Reason explains the verdicts NotYet and Unused.
	Reason error `json:"-"`
}

// A Verdict says whether a key is needed.
type Verdict string

// The verdicts.
const (
	InUse     Verdict = "in use"
	NotYet    Verdict = "not yet"
	Retirable Verdict = "can be retired"
	Unused    Verdict = "not in use yet"
)

// Inspect opens every stored object, and judges each key that is configured or was ever used.
func Inspect(ctx context.Context, engine *state.Engine, policy Policy, progress state.Progress) (*Report, error) {
	survey, err := engine.Inspect(ctx, false, progress)
	if err != nil {
		return nil, err
	}
	generations := engine.Generations()
	last := generations[len(generations)-1]
	report := &Report{
		Environment: engine.Name(), DataKey: last.Number, Rotated: last.Created, NextRotation: policy.Schedule.Next(last.Created),
		Obstacles: obstacles(survey, last.Number), AuditKey: audit.FormatKey(engine.SigningKey()),
	}
	report.Overdue = time.Now().After(report.NextRotation)
	report.Unfinished = len(generations) > 1 || len(report.Obstacles) > 0
	for _, generation := range slices.Backward(generations) {
		for _, wrap := range generation.Wraps {
			line := report.line(state.KeyVersion{Key: wrap.Key, Version: wrap.Version})
			line.Objects += survey.Objects[generation.Number]
			line.Since = generation.Created
			if generation.Number == last.Number {
				line.Verdict = InUse
			} else if line.Verdict == "" {
				line.Verdict, line.Reason = NotYet, report.whyUnfinished()
			}
		}
	}
	for _, key := range slices.Concat(policy.Keys, policy.Recovery) {
		if !report.has(key.ID()) {
			line := report.line(state.KeyVersion{Key: key.ID()})
			line.Verdict, line.Reason = Unused, state.Errorf(ErrKeysDiffer, engine.Name(), "", "no rotation has started to use it")
		}
	}
	for _, former := range slices.Backward(engine.FormerKeys()) {
		report.line(former)
	}
	for _, key := range policy.OldKeys {
		if !report.has(key.ID()) {
			report.line(state.KeyVersion{Key: key.ID()})
		}
	}
	for i := range report.Keys {
		if line := &report.Keys[i]; line.Verdict == "" {
			line.Verdict, line.Reason = report.judgeFormer(ctx, engine, policy, line.KeyVersion)
		}
	}
	return report, nil
}

func (r *Report) line(key state.KeyVersion) *KeyLine {
	i := slices.IndexFunc(r.Keys, func(line KeyLine) bool { return line.KeyVersion == key })
	if i < 0 {
		i, r.Keys = len(r.Keys), append(r.Keys, KeyLine{KeyVersion: key})
	}
	return &r.Keys[i]
}

func (r *Report) has(id string) bool {
	return slices.ContainsFunc(r.Keys, func(line KeyLine) bool { return line.Key == id })
}

func (r *Report) whyUnfinished() error {
	if len(r.Obstacles) > 0 {
		return r.Obstacles[0]
	}
	return state.Errorf(ErrUnfinished, r.Environment, "", "%v", ErrUnfinished)
}

// judgeFormer judges a key version that wraps no live data key under its own URL.
func (r *Report) judgeFormer(ctx context.Context, engine *state.Engine, policy Policy, former state.KeyVersion) (Verdict, error) {
	if len(r.Obstacles) > 0 {
		return NotYet, r.Obstacles[0]
	}
	for _, generation := range engine.Generations() {
		if alias, err := isAlias(ctx, engine, generation, policy.OldKeys, former); err != nil {
			return NotYet, errors.New("it does not answer, so it may be a key that is still in use, under another URL; if it is gone, take it out of `old_keys`")
		} else if alias {
			return NotYet, errors.New("it is a key that is still in use, under another URL")
		}
	}
	return Retirable, nil
}

// isAlias reports whether former is one of the keys that wrap a data key, by another name.
func isAlias(ctx context.Context, engine *state.Engine, generation state.Generation, oldKeys []envelope.Key, former state.KeyVersion) (bool, error) {
	// A version such as v3 says nothing across keys; an ARN or a fingerprint does.
	if strings.Trim(former.Version, "v0123456789") != "" && slices.ContainsFunc(generation.Wraps, func(wrap envelope.Wrap) bool {
		return wrap.Version == former.Version && providers.Scheme(wrap.Key) == providers.Scheme(former.Key)
	}) {
		return true, nil
	}
	i := slices.IndexFunc(oldKeys, func(key envelope.Key) bool { return key.ID() == former.Key })
	if i < 0 || slices.Contains(generation.KeyIDs(), former.Key) {
		return false, nil
	}
	_, err := generation.Unwrap(ctx, engine.ID(), oldKeys[i:i+1])
	if errors.Is(err, envelope.ErrWrongKey) {
		return false, nil
	}
	return err == nil, err
}

// A Verification is the result of checking a whole environment.
type Verification struct {
	Objects      int             `json:"objects"`
	AuditRecords int             `json:"audit_records"`
	Problems     []state.Problem `json:"problems"`
}

// Verify opens every stored object, and checks heads, history and audit records.
func Verify(ctx context.Context, engine *state.Engine, store providers.Store, progress state.Progress) (*Verification, error) {
	survey, err := engine.Inspect(ctx, true, progress)
	if err != nil {
		return nil, err
	}
	records, faults, err := audit.Read(ctx, store, ed25519.PublicKey(engine.SigningKey()[ed25519.SeedSize:]), audit.Filter{})
	if err != nil {
		return nil, err
	}
	result := &Verification{AuditRecords: len(records), Problems: append([]state.Problem{}, survey.Problems...)}
	report := func(object string, err error) {
		result.Problems = append(result.Problems, state.Problem{Object: object, Err: err})
	}
	for _, count := range survey.Objects {
		result.Objects += count
	}
	for _, key := range survey.Strays {
		report(key, errors.New("no head lists it, and its data key is revoked: it is a write that was fenced, or an old copy; delete it"))
	}
	for _, fault := range faults {
		report(fault.Key, fault.Err)
	}
	// A run is accounted for by its record, by the lock that it still holds, or by the record of that lock's breaking or of a repair.
	accounted := map[string]bool{}
	for _, lock := range survey.Locks {
		accounted[lock.Holder.Run] = true
	}
	for _, record := range records {
		accounted[record.ID] = true
		for _, forced := range record.Forced {
			accounted[forced.Run] = true
		}
		for _, id := range record.Missing {
			accounted[id] = true
		}
	}
	for _, name := range slices.Sorted(maps.Keys(survey.Versions)) {
		for _, v := range survey.Versions[name] {
			if !accounted[v.Run] {
				report("audit/"+v.Run, state.Errorf(ErrRecordMissing, engine.Name(), name,
					"the record of version %d of state %q, by %s, is missing: it was deleted, or that run was killed or is still going", v.Number, name, v.Author))
			}
		}
	}
	return result, nil
}
