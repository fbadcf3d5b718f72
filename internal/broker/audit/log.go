package audit

import (
	"bytes"
	"cmp"
	"context"
	"crypto/ed25519"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/pillion-iac/pillion/internal/parallel"
	"github.com/pillion-iac/pillion/providers"
)

const (
	prefix = "audit/"
	// maxRecordSize leaves room for a run over tens of thousands of states.
	maxRecordSize = 16 << 20
)

// Write stores a signed record.
func Write(ctx context.Context, store providers.Store, id string, line []byte) (err error) {
	// S3 also answers with a conflict when it wants a write to be sent again.
	for range 3 {
		if _, err = store.Put(ctx, prefix+id, line, providers.Absent); !errors.Is(err, providers.ErrConflict) {
			return err
		}
		if stored, _, _ := store.Get(ctx, prefix+id, maxRecordSize); bytes.Equal(stored, line) {
			return nil // an earlier attempt landed
		}
	}
	return err
}

// Missing returns those of ids, without repeats, that the store has no record for.
func Missing(ctx context.Context, store providers.Store, ids []string) ([]string, error) {
	ids = slices.Compact(slices.Sorted(slices.Values(ids)))
	answers := parallel.Map(ids, func(id string) error {
		_, _, err := store.Get(ctx, prefix+id, 0)
		return err
	})
	var missing []string
	for i, err := range answers {
		if errors.Is(err, providers.ErrNotFound) {
			missing = append(missing, ids[i])
		} else if err != nil && !errors.Is(err, providers.ErrTooLarge) {
			return nil, fmt.Errorf("cannot look for the audit record %s: %w", ids[i], err)
		}
	}
	return missing, nil
}

// A Filter picks records. Its zero value picks all.
type Filter struct {
	State string
	// Since and Until bound the time at which a run started.
	Since, Until time.Time
}

// A Fault is a stored record that cannot be believed.
type Fault struct {
	Key string
	Err error
}

// Read returns the records that the filter picks, oldest first, and every
// record in its span of time that key did not sign, whatever it claims to be about.
func Read(ctx context.Context, store providers.Store, key ed25519.PublicKey, filter Filter) ([]Record, []Fault, error) {
	entries, err := store.List(ctx, prefix)
	if err != nil {
		return nil, nil, fmt.Errorf("cannot list the audit records: %w", err)
	}
	entries = slices.DeleteFunc(entries, func(e providers.Entry) bool { return !filter.spans(e.Key) })
	var mu sync.Mutex
	var records []Record
	var faults []Fault
	memory := semaphore.NewWeighted(2 * maxRecordSize)
	parallel.Each(entries, func(entry providers.Entry) {
		size := min(entry.Size, maxRecordSize)
		if memory.Acquire(ctx, size) != nil {
			return
		}
		defer memory.Release(size)
		record, err := readOne(ctx, store, key, entry.Key)
		mu.Lock()
		defer mu.Unlock()
		if err != nil {
			faults = append(faults, Fault{entry.Key, err})
		} else if filter.State == "" || slices.Contains(record.States, filter.State) {
			records = append(records, record)
		}
	})
	slices.SortFunc(records, func(a, b Record) int { return cmp.Or(a.Started.Compare(b.Started), cmp.Compare(a.ID, b.ID)) })
	slices.SortFunc(faults, func(a, b Fault) int { return cmp.Compare(a.Key, b.Key) })
	return records, faults, ctx.Err()
}

func readOne(ctx context.Context, store providers.Store, key ed25519.PublicKey, at string) (Record, error) {
	data, _, err := store.Get(ctx, at, maxRecordSize)
	if err != nil {
		return Record{}, err
	}
	record, err := Check(data, key)
	if err == nil && prefix+record.ID != at {
		err = fmt.Errorf("it is a copy of record %s", record.ID)
	}
	return record, err
}

// spans tells from a key alone whether its record is in the filter's span of time.
func (f Filter) spans(key string) bool {
	stamp, _, _ := strings.Cut(strings.TrimPrefix(key, prefix), "-")
	started, err := time.Parse(idTimeLayout, stamp)
	return err != nil || !started.Before(f.Since.Truncate(time.Second)) && (f.Until.IsZero() || !started.After(f.Until))
}
