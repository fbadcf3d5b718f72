package parallel_test

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pillion-iac/pillion/internal/parallel"
)

var errFirst, errSecond = errors.New("first"), errors.New("second")

func TestRangeDoesEachIndexOnceAndUpToTheLimitTogether(t *testing.T) {
	for _, n := range []int{0, 1, parallel.Limit, 3*parallel.Limit + 1} {
		synctest.Test(t, func(t *testing.T) {
			calls, proceed := make([]int, n), make(chan struct{})
			var begun atomic.Int64
			var ranging sync.WaitGroup
			ranging.Go(func() {
				parallel.Range(n, func(i int) {
					begun.Add(1)
					<-proceed
					calls[i]++
				})
			})
			synctest.Wait()
			if got := int(begun.Load()); got != min(n, parallel.Limit) {
				t.Errorf("%d of %d run together", got, n)
			}
			close(proceed)
			ranging.Wait()
			if !slices.Equal(calls, slices.Repeat([]int{1}, n)) {
				t.Errorf("the calls for each index are %v", calls)
			}
		})
	}
}

func TestResultsAndErrorsFollowTheOrderOfTheItems(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		// Each item takes as long as its value, so the last ends first.
		items, failures := []int{3, 2, 1}, map[int]error{2: errFirst, 1: errSecond}
		double := func(item int) int {
			time.Sleep(time.Duration(item))
			return 2 * item
		}
		if got := parallel.Map(items, double); !slices.Equal(got, []int{6, 4, 2}) {
			t.Errorf("Map gave %v", got)
		}
		got, err := parallel.TryMap(items, func(item int) (int, error) { return double(item), failures[item] })
		if !slices.Equal(got, []int{6, 4, 2}) || !errors.Is(err, errFirst) || errors.Is(err, errSecond) {
			t.Errorf("TryMap gave %v, %v", got, err)
		}
		var sum atomic.Int64
		add := func(item int) func() error {
			return func() error {
				sum.Add(int64(double(item)))
				return failures[item]
			}
		}
		if err := parallel.All(add(3), add(2), add(1)); !errors.Is(err, errFirst) || sum.Load() != 12 {
			t.Errorf("All gave %v, with the sum %d", err, sum.Load())
		}
		parallel.Each(items, func(item int) { sum.Add(int64(-double(item))) })
		if sum.Load() != 0 {
			t.Errorf("Each left the sum %d", sum.Load())
		}
	})
}

func TestCacheKeepsAValueAndNeverAFailure(t *testing.T) {
	var cache parallel.Cache[string, int]
	for i, step := range []struct {
		key           string
		fetched, want int
		fails, failed error
	}{
		{key: "a", fails: errFirst, failed: errFirst},
		{key: "a", fails: errSecond, failed: errSecond},
		{key: "a", fetched: 1, want: 1},
		{key: "a", fails: errFirst, want: 1},
		{key: "b", fetched: 2, want: 2},
	} {
		got, err := cache.Get(step.key, func() (int, error) { return step.fetched, step.fails })
		if got != step.want || !errors.Is(err, step.failed) {
			t.Errorf("step %d: got %d, %v", i, got, err)
		}
	}
}

func TestFailedFetchSparesAValueThatWasSetMeanwhile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var cache parallel.Cache[string, int]
		var fetches atomic.Int64
		proceed := make(chan struct{})
		fetch := func() (int, error) {
			fetches.Add(1)
			<-proceed
			return 0, errFirst
		}
		var first sync.WaitGroup
		first.Go(func() {
			if _, err := cache.Get("a", fetch); !errors.Is(err, errFirst) {
				t.Errorf("got %v", err)
			}
		})
		synctest.Wait()
		cache.Set("a", 7)
		close(proceed)
		first.Wait()
		if got, err := cache.Get("a", fetch); got != 7 || err != nil || fetches.Load() != 1 {
			t.Errorf("got %d, %v, after %d fetches", got, err, fetches.Load())
		}
	})
}

func TestOnceTriesAgainAfterAFailureAndThenSharesOneCall(t *testing.T) {
	var calls atomic.Int64
	get := parallel.Once(func() (int64, error) {
		call := calls.Add(1)
		if call == 1 {
			return 0, errFirst
		}
		return call, nil
	})
	if _, err := get(); !errors.Is(err, errFirst) {
		t.Errorf("got %v", err)
	}
	parallel.Range(100, func(int) {
		if got, err := get(); got != 2 || err != nil {
			t.Errorf("got %d, %v", got, err)
		}
	})
}
