package faults

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/pillion-iac/pillion/internal/test/e2e"
)

const jobs = 50

// startJobs starts an apply of one new resource in each of many directories, and waits for them all.
func startJobs(s *site, flags ...string) []e2e.Result {
	var running []*e2e.Process
	for i := range jobs {
		name := fmt.Sprint("job", i)
		prepare(s.In(name), step(name, "", "true"))
	}
	for i := range jobs {
		name := fmt.Sprint("job", i)
		running = append(running, start(s.In(name), nil, append(apply(e2e.Tools[i%2], flags...), "-target=terraform_data."+name)...))
	}
	var results []e2e.Result
	for _, job := range running {
		results = append(results, job.Wait())
	}
	return results
}

func TestJobsCreateDifferentStates(t *testing.T) {
	s := newSite(t)
	for _, result := range startJobs(s) {
		result.OK().Says("1 added")
	}
	var states []struct{ Current struct{ Number int } }
	s.Run("state", "list", "prod", "--json").OK().JSON(&states)
	if len(states) != jobs {
		t.Errorf("%d states are listed", len(states))
	}
	s.settled("job49", "job49")
}

func TestToolsRaceForOneState(t *testing.T) {
	s := newSite(t)
	var winners []string
	for i, result := range startJobs(s, "--state", "shared") {
		if result.Code == 0 {
			winners = append(winners, fmt.Sprint("job", i))
		} else {
			result.Exits(1).Says("Error acquiring the state lock").Lacks("Creating")
		}
	}
	s.settled("shared", winners...)
	if stored := pull(s.observer, "shared"); len(winners) == 0 || len(stored.resources()) != len(winners) {
		t.Errorf("%v succeeded, and the state holds %v", winners, stored.resources())
	}
	t.Logf("%d of %d got the lock", len(winners), jobs)
}

// The tools wait up to 16 s between tries for a lock, so here stand-ins try until each has had it.
func TestEveryJobAddsOneToOneState(t *testing.T) {
	s := newSite(t)
	var tools []*standIn
	for range jobs {
		tools = append(tools, startStandIn(s.Project, apply("terraform")...))
	}
	var racing sync.WaitGroup
	for _, tool := range tools {
		racing.Go(func() {
			for status, reply := tool.ask("LOCK", lockBody); status != http.StatusOK; status, reply = tool.ask("LOCK", lockBody) {
				if status != http.StatusLocked {
					t.Errorf("LOCK gave %d: %s", status, reply)
					return
				}
				time.Sleep(rand.N(500 * time.Millisecond))
			}
			var seen reading
			if status, state := tool.ask(http.MethodGet, ""); status != http.StatusNoContent && json.Unmarshal([]byte(state), &seen) != nil {
				t.Errorf("GET gave %d: %s", status, state)
			}
			tool.expect(http.StatusOK, http.MethodPost, e2e.State("counter", seen.Serial+1, "x"))
			tool.expect(http.StatusOK, "UNLOCK", lockBody)
		})
	}
	racing.Wait()
	for _, tool := range tools {
		tool.exit().OK()
	}
	s.settled("root")
	history := s.Run("state", "history", "prod", "root", "--json").OK().Lacks("unlisted").Says(`"number": ` + strconv.Itoa(jobs))
	if serial := pull(s.observer, "root").Serial; serial != jobs || strings.Count(history.Stdout, `"number"`) != jobs {
		t.Errorf("the count is %d, and the history is\n%s", serial, history.Stdout)
	}
}
