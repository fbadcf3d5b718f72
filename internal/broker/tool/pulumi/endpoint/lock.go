package endpoint

import (
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/pillion-iac/pillion/envelope"
	"github.com/pillion-iac/pillion/internal/broker/state"
)

const (
	maxLockFileSize = 16 << 10
	maxLockFiles    = 16
	// rivalFile is the lock file under which Pulumi is shown another run's lock.
	rivalFile = "another-run.json"
)

// A lockFile is held in memory. Pulumi lists the folder, puts its file, lists
// again, and gives way if it sees another. So the put takes the state's lock,
// and where that is held, the second listing shows the holder.
type lockFile struct {
	*stack
	base string
}

func (f lockFile) read() (*envelope.Content, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	text, ok := f.lockFiles[f.base]
	if f.base == rivalFile && f.rival != nil {
		text, _ = json.Marshal(map[string]any{"pid": 0, "username": f.rival.Who, "hostname": "pillion", "timestamp": f.rival.Since.Format(time.RFC3339)})
	} else if !ok {
		return nil, nil
	}
	return envelope.NewContent(text), nil
}

func (f lockFile) write(content *envelope.Content) error {
	if err := f.mayChange(); err != nil {
		return err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if content.Size() > maxLockFileSize || len(f.lockFiles) >= maxLockFiles || f.base == rivalFile {
		return errBadRequest("that is not a lock file as Pulumi writes them")
	}
	text, err := content.Bytes()
	if err != nil {
		return err
	}
	var locked *state.LockedError
	if err := f.lock(); errors.As(err, &locked) {
		f.rival = &locked.Holder
		f.host.Say("%v", locked)
	} else if err != nil {
		return err
	}
	f.lockFiles[f.base] = text
	return nil
}

// lock takes the state's lock, and keeps it only if the stack can be read. From
// then on Pulumi's reads are answered from memory, so none of them can fail.
func (s *stack) lock() error {
	handle, err := s.handle()
	if err != nil {
		return err
	}
	before, err := handle.Get(s.ctx)
	if err == nil && before.Content == nil {
		err = s.checkNew(before)
	}
	if err != nil && !errors.Is(err, state.ErrNeedsRepair) { // the lock's holder may be the reason for that
		return err
	}
	if err := handle.Lock(s.ctx, s.opts.Operation); err != nil {
		return err
	}
	s.rival = nil
	after, err := s.snapshot()
	if err != nil {
		handle.Unlock()
		return err
	}
	if s.served.Load() && after.Version.ID != before.Version.ID {
		s.outdated.Store(true)
	}
	go s.listRecords(s.ctx) //nolint:errcheck // it only saves prune a round trip
	return nil
}

func (f lockFile) remove() error {
	if f.base == rivalFile {
		return f.cancel()
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	_, held := f.lockFiles[f.base]
	delete(f.lockFiles, f.base)
	if !held || len(f.lockFiles) > 0 {
		return nil
	}
	if f.rival != nil {
		f.rival = nil
		return nil
	}
	handle, err := f.handle()
	if err == nil {
		handle.Unlock()
	}
	return err
}

// cancel releases the lock that the listing showed, and no later one.
func (s *stack) cancel() error {
	if err := s.mayChange(); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.opts.Cancels || s.rival == nil {
		return errBadRequest("only `pulumi cancel` releases the lock of another run")
	}
	holder, err := s.host.ForceUnlock(s.ctx, s.stateName, s.rival.ID)
	if err == nil && holder != nil {
		s.host.Say("released the lock of %s; if that run is alive, it stops at its next checkpoint", holder)
	}
	s.rival = nil
	return err
}

func (s *stack) holdsLockFile() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.lockFiles) > 0
}

// listLocks asks the store only for `pulumi cancel`.
func (s *stack) listLocks() (keys []string, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.opts.Cancels {
		env, err := s.host.Engine()
		if err != nil {
			return nil, err
		}
		status := env.Stat(s.ctx, s.stateName)
		s.rival = status.Lock
		if s.rival == nil && status.Problem != nil {
			return nil, fmt.Errorf("cannot tell who holds the lock: %w", status.Problem)
		}
	}
	folder := locksDir + s.name + "/"
	for base := range s.lockFiles {
		keys = append(keys, folder+base)
	}
	if s.rival != nil {
		keys = append(keys, folder+rivalFile)
	}
	return keys, nil
}
