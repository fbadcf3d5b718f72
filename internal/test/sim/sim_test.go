package sim

import (
	"cmp"
	"flag"
	"fmt"
	"maps"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"testing"
)

var (
	schedules = flag.Int("schedules", 0, "how many schedules to run (default 4000, or 1000 with -short)")
	first     = flag.Uint64("first", 1, "the seed of the first schedule")
	only      = flag.Uint64("seed", 0, "run this schedule alone, and print its steps")
)

func scheduleCount() int {
	if testing.Short() {
		return cmp.Or(*schedules, 1000)
	}
	return cmp.Or(*schedules, 4000)
}

// spoolDir is in memory, where syncing a file costs nothing.
func spoolDir(t *testing.T) string {
	dir, err := os.MkdirTemp("/dev/shm", "pillion-sim-")
	if err != nil {
		return t.TempDir()
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

func TestSchedules(t *testing.T) {
	with := setup{spool: spoolDir(t), traced: *only != 0}
	if with.traced {
		outcome := simulate(t, *only, with)
		t.Log("\n" + strings.Join(outcome.trace, "\n"))
		if len(outcome.violations) > 0 {
			t.Fail()
		}
		return
	}
	defer debug.SetGCPercent(debug.SetGCPercent(1000)) // the live heap is tiny, and the garbage is not
	var mu sync.Mutex
	totals, workers := map[string]int{}, runtime.GOMAXPROCS(0)
	t.Run("cores", func(t *testing.T) {
		for worker := range workers {
			t.Run(fmt.Sprint(worker), func(t *testing.T) {
				t.Parallel()
				for i, failures := worker, 0; i < scheduleCount() && failures < 5; i += workers {
					seed := *first + uint64(i)
					outcome := simulate(t, seed, with)
					if len(outcome.violations) > 0 {
						t.Errorf("-seed %d: %s", seed, outcome.violations[0])
						failures++
					}
					mu.Lock()
					totals["schedules"]++
					for what, n := range outcome.counts {
						totals[what] += n
					}
					mu.Unlock()
				}
			})
		}
	})
	for _, what := range slices.Sorted(maps.Keys(totals)) {
		t.Logf("%10d %s", totals[what], what)
	}
	for _, what := range append(slices.Clone(faults), "fenced writes", "key versions destroyed", "done: force-unlock", "done: mv", "done: push", "done: relocate", "done: repair", "done: rotate") {
		if totals[what] == 0 && totals["schedules"] >= 1000 {
			t.Errorf("no schedule had any of: %s", what)
		}
	}
}

func TestWithoutTheFenceAForkIsCaught(t *testing.T) {
	with := setup{spool: spoolDir(t), unfenced: true}
	for seed := range uint64(200) {
		if slices.ContainsFunc(simulate(t, seed, with).violations, func(v string) bool { return strings.Contains(v, "lost or forked") }) {
			t.Logf("caught by the schedule with seed %d", seed)
			return
		}
	}
	t.Fatal("200 schedules found nothing wrong with a store that lets any writer swap a head")
}

func TestTheSeedDecidesTheSchedule(t *testing.T) {
	with := setup{spool: spoolDir(t), traced: true}
	requests := func(seed uint64) []string {
		return slices.DeleteFunc(simulate(t, seed, with).trace, func(line string) bool { return !strings.HasPrefix(line, " ") })
	}
	for seed := range uint64(scheduleCount() / 40) {
		if once, again := requests(seed), requests(seed); !slices.Equal(once, again) {
			step := 0
			for step < min(len(once), len(again))-1 && once[step] == again[step] {
				step++
			}
			t.Errorf("seed %d gave two schedules:\n%s\nor else\n%s", seed, strings.Join(once[max(step-8, 0):step+1], "\n"), again[step])
		}
	}
}
