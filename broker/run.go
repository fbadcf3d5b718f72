package broker

import (
	"bytes"
	"context"
	"errors"
	"time"

	"github.com/pillion-iac/pillion/internal/broker/audit"
	"github.com/pillion-iac/pillion/internal/broker/config"
	"github.com/pillion-iac/pillion/internal/broker/rotate"
	"github.com/pillion-iac/pillion/internal/broker/state"
)

// A Run is one audited piece of work in a session.
type Run struct {
	*audit.Entry
	session *Session
}

// recordTimeout is how long a finished run waits for the store to take its record.
const recordTimeout = 10 * time.Second

// Begin starts a run. The command goes into its record, so it holds no value.
func (s *Session) Begin(command string) *Run {
	return &Run{audit.Begin(s.Config.Name, s.Grant.Who, string(s.Grant.Access), command), s}
}

// Holder describes the run to those who meet its locks.
func (r *Run) Holder(operation string) state.Holder {
	who := r.session.Grant.Who
	return state.Holder{Who: who.String(), CIRun: who.Run, Operation: operation, Run: r.ID()}
}

// Touched notes that the run read or changed a state, and the versions that it wrote.
func (r *Run) Touched(name state.Name, written ...state.Version) {
	r.Note(func(record *audit.Record) {
		record.States = append(record.States, name.String())
		for _, v := range written {
			record.Versions = append(record.Versions, audit.Version{State: name.String(), Number: v.Number, ID: v.ID})
		}
	})
}

func (r *Run) UsedSecrets(names ...string) {
	r.Note(func(record *audit.Record) { record.Secrets = append(record.Secrets, names...) })
}

// Broke notes that the run locked a state, and took the lock from holder unless that is nil.
func (r *Run) Broke(name state.Name, holder *state.Holder) {
	r.Touched(name)
	if holder != nil {
		r.Note(func(record *audit.Record) {
			record.Forced = append(record.Forced, audit.Forced{State: name.String(), LockID: holder.ID, Holder: holder.Who, Run: holder.Run})
		})
	}
}

// NoteMissingRecords puts on record, and returns, the runs that wrote a state's
// versions and left no record of their own, as one that is killed does.
func (r *Run) NoteMissingRecords(ctx context.Context, engine *state.Engine, name state.Name) ([]string, error) {
	versions, err := engine.History(ctx, name)
	if err != nil {
		return nil, err
	}
	var runs []string
	for _, v := range versions {
		if v.Run != "" {
			runs = append(runs, v.Run)
		}
	}
	storage, _ := r.session.Storage() // it has opened, so there is no error
	missing, err := audit.Missing(ctx, storage.Store, runs)
	r.Note(func(record *audit.Record) { record.Missing = missing })
	return missing, err
}

// End signs the run's record and stores it. Where it cannot be stored it is
// printed, signature and all, so that the job's log keeps it. A run that never
// opened the environment has nothing to sign with.
func (r *Run) End(exitCode int, say func(format string, args ...any)) {
	s := r.session
	engine := s.opened.Load()
	if engine == nil {
		return
	}
	line, err := r.Sign(engine.SigningKey(), exitCode)
	if err != nil {
		say("cannot make the audit record: %v", err)
		return
	}
	if s.Grant.Access == config.Write || s.Grant.Access == config.Rotate {
		ctx, cancel := context.WithTimeout(context.Background(), recordTimeout)
		defer cancel()
		storage, _ := s.Storage() // it has opened, so there is no error
		if err = audit.Write(ctx, storage.Store, r.ID(), line); err == nil {
			return
		}
		say("cannot store the audit record, so it is printed: %v", err)
	}
	say("audit record: %s", bytes.TrimSpace(line))
}

// ErrRotationDue means that the schedule's time for a rotation has passed.
var ErrRotationDue = errors.New("rotation is due")

// Policy returns the opened environment and what the configuration says of its keys.
func (s *Session) Policy() (*state.Engine, rotate.Policy, error) {
	engine, err := s.Engine()
	if err != nil {
		return nil, rotate.Policy{}, err
	}
	storage, err := s.Storage()
	return engine, storage.Policy, err
}

// Rotate rotates the environment, and tells the user what came of it.
func (r *Run) Rotate(ctx context.Context, opts rotate.Options) error {
	s := r.session
	engine, policy, err := s.Policy()
	if err != nil {
		return err
	}
	opts.Warn = s.Warn
	result, err := rotate.Run(ctx, engine, policy, opts)
	r.Note(func(record *audit.Record) { record.DataKey = result.DataKey })
	switch {
	case result.Survey != nil:
		s.Warn("environment %s is on data key %d; objects sealed again: %d", engine.Name(), result.DataKey, result.Survey.Resealed)
	case err == nil:
		s.Warn("environment %s is not due until %s", engine.Name(), policy.Due(engine).UTC().Format(time.RFC3339))
	}
	return err
}

// AwaitState waits until the environment, if it keeps state, has opened. It tells the
// user if a rotation is overdue, or is needed to bring in the configured keys.
func (s *Session) AwaitState() error {
	if !s.HasState() {
		return nil
	}
	engine, policy, err := s.Policy()
	switch {
	case err != nil:
	case policy.Changed(engine):
		s.Warn("%v", state.Errorf(rotate.ErrKeysDiffer, engine.Name(), "", "the configured keys differ from those in use"))
	case time.Now().After(policy.Due(engine)):
		s.Warn("%v", state.Errorf(ErrRotationDue, engine.Name(), "", "rotation has been due since %s", policy.Due(engine).UTC().Format(time.RFC3339)))
	}
	return err
}
