// Package parallel does work side by side, and shares one result among callers.
package parallel

import (
	"cmp"
	"sync"
	"sync/atomic"
)

// Limit is how many items one call works on at a time.
const Limit = 64

// Range calls do for every index below n, and waits for all.
func Range(n int, do func(i int)) {
	var next atomic.Int64
	var workers sync.WaitGroup
	for range min(n, Limit) {
		workers.Go(func() {
			for i := int(next.Add(1)) - 1; i < n; i = int(next.Add(1)) - 1 {
				do(i)
			}
		})
	}
	workers.Wait()
}

// Each calls do for every item, and waits for all.
func Each[T any](items []T, do func(T)) { Range(len(items), func(i int) { do(items[i]) }) }

// Map returns what do gives for each item, in order. Where that is an error,
// errors.Join gives all of them and cmp.Or the first.
func Map[T, R any](items []T, do func(T) R) []R {
	results := make([]R, len(items))
	Range(len(items), func(i int) { results[i] = do(items[i]) })
	return results
}

// TryMap is Map for work that can fail. It tries every item, and returns the error of the first that failed.
func TryMap[T, R any](items []T, do func(T) (R, error)) ([]R, error) {
	results, errs := make([]R, len(items)), make([]error, len(items))
	Range(len(items), func(i int) { results[i], errs[i] = do(items[i]) })
	return results, cmp.Or(errs...)
}

// All runs the calls, waits for all, and returns the error of the first in the list that failed.
func All(calls ...func() error) error {
	return cmp.Or(Map(calls, func(call func() error) error { return call() })...)
}

// A Cache remembers one value for each key. It never remembers a failure, so a
// service that comes back is asked again. Its zero value is ready to use.
type Cache[K comparable, V any] struct{ attempts sync.Map }

type attempt[V any] struct{ result func() (V, error) }

// Get returns the key's value, calling fetch if there is none. Callers that wait together share one call.
func (c *Cache[K, V]) Get(key K, fetch func() (V, error)) (V, error) {
	current, _ := c.attempts.LoadOrStore(key, &attempt[V]{sync.OnceValues(fetch)})
	value, err := current.(*attempt[V]).result()
	if err != nil {
		c.attempts.CompareAndDelete(key, current)
	}
	return value, err
}

func (c *Cache[K, V]) Set(key K, value V) {
	c.attempts.Store(key, &attempt[V]{func() (V, error) { return value, nil }})
}

// Once is sync.OnceValues, except that a call after a failure tries again.
func Once[V any](fetch func() (V, error)) func() (V, error) {
	var cache Cache[struct{}, V]
	return func() (V, error) { return cache.Get(struct{}{}, fetch) }
}
