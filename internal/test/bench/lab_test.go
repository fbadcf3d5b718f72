package bench

import (
	"bytes"
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/pillion-iac/pillion/internal/test/e2e"
	"github.com/pillion-iac/pillion/internal/test/genstate"
	"github.com/pillion-iac/pillion/internal/test/must"
	"github.com/pillion-iac/pillion/internal/test/rig"
)

const (
	environment = "prod"
	inS3        = "s3://" + bucketName
	underKMS    = "awskms://" + kmsAlias
)

// A lab is a scratch project whose services lie across a link.
type lab struct {
	*e2e.Project
	b      *testing.B
	link   *link
	amazon *amazon
	helper string
}

func newLab(b *testing.B) lab {
	b.ReportMetric(0, "ns/op")
	helper, err := build()
	must.Do(b, err)
	l := lab{e2e.New(b), b, &link{fronts: map[string]string{}}, newAmazon(b), helper}
	return l.reaching(rig.AWSEnv(l.amazon.url))
}

func (l lab) in(dir string) lab {
	l.Project = l.In(dir)
	must.Do(l.b, os.MkdirAll(l.Dir, 0o700))
	return l
}

func (l lab) with(variables ...map[string]string) lab {
	l.Project = l.With(variables...)
	return l
}

// reaching adds variables, with the addresses in them moved across the link.
func (l lab) reaching(variables ...map[string]string) lab {
	l = l.with(variables...)
	for _, more := range variables {
		for name, value := range more {
			l.Env[name] = l.link.across(l.b, value)
		}
	}
	return l
}

// withStandIn puts the helper in the place of terraform, to leave only Pillion's share of the work.
func (l lab) withStandIn() lab {
	dir := l.b.TempDir()
	must.Do(l.b, os.Symlink(l.helper, filepath.Join(dir, "terraform")))
	return l.with(map[string]string{"PATH": dir + ":" + l.Env["PATH"]})
}

// configure writes pillion.yaml, with the given settings for its one environment.
func (l lab) configure(settings ...string) {
	l.Write(filepath.Join(l.Root, "pillion.yaml"), "environments:\n  "+environment+":\n    "+strings.Join(settings, "\n    ")+"\n")
}

// create configures and creates the environment, and makes the working directory a module of it.
func (l lab) create(store, key string, settings ...string) lab {
	l.configure(append([]string{fmt.Sprintf("state: %q", store), fmt.Sprintf("keys: [%q]", key)}, settings...)...)
	l.Write("backend.tf", e2e.Backend)
	l.do("pillion", "init", environment)
	return l
}

// under is the command line that runs command in a session.
func under(command ...string) []string {
	return append([]string{"pillion", "run", environment, "--"}, command...)
}

// stateFile writes a generated state. Its serial grows with its seed, so each can be pushed over the last.
func (l lab) stateFile(size, seed int) string {
	path := filepath.Join(l.Root, fmt.Sprintf("generated-%d-%d.json", size, seed))
	if _, err := os.Stat(path); err == nil {
		return path
	}
	file, err := os.Create(path)
	must.Do(l.b, err)
	must.Do(l.b, cmp.Or(genstate.Write(file, int64(size), uint64(seed), genstate.Serial(int64(seed)+1), genstate.Lineage("bench")), file.Close()))
	return path
}

// A sample is what one command took.
type sample struct {
	time time.Duration
	// memory is the peak resident size of the largest of its processes.
	memory int64
	// stdout is the start of what it printed, and printed is how much that was.
	stdout  string
	printed int
}

// Write keeps the start of a command's output, and counts the rest.
func (s *sample) Write(p []byte) (int, error) {
	s.stdout += string(p[:min(len(p), 64<<10-len(s.stdout))])
	s.printed += len(p)
	return len(p), nil
}

// do runs a command, which must succeed.
func (l lab) do(command ...string) (s sample) {
	l.b.Helper()
	report, reporting, err := os.Pipe()
	must.Do(l.b, err)
	defer report.Close()
	var stderr bytes.Buffer
	cmd := exec.Command(l.helper, command...)
	cmd.Dir, cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = l.Dir, &s, &stderr, []*os.File{reporting}
	for name, value := range l.Env {
		cmd.Env = append(cmd.Env, name+"="+value)
	}
	err = cmd.Run()
	reporting.Close()
	if err == nil {
		_, err = fmt.Fscan(report, &s.time, &s.memory)
	}
	if err != nil {
		l.b.Fatalf("%q: %v\n%.4000s\n%.4000s", command, err, s.stdout, &stderr)
	}
	return s
}

// time is do for a command whose time counts, which -requests shows.
func (l lab) time(command ...string) sample {
	l.b.Helper()
	if !*requests {
		return l.do(command...)
	}
	fmt.Printf("\n%s: %.200s\n", l.b.Name(), strings.Join(command, " "))
	start, connections, up, down := time.Now(), l.link.connections.Load(), l.link.up.bytes.Load(), l.link.down.bytes.Load()
	l.link.onRequest.Store(new(func(line string) { fmt.Printf("%9s  %.150s\n", duration(time.Since(start)), line) }))
	defer l.link.onRequest.Store(nil)
	s := l.do(command...)
	fmt.Printf("%9s  done: %d connections, %d bytes up, %d down, %s resident\n", duration(s.time),
		l.link.connections.Load()-connections, l.link.up.bytes.Load()-up, l.link.down.bytes.Load()-down, mebibytes(s.memory))
	return s
}

// expect fails the row unless the command printed text, since a command that did nothing would be fast.
func (l lab) expect(s sample, text string) sample {
	l.b.Helper()
	if !strings.Contains(s.stdout, text) {
		l.b.Fatalf("%q is not in the output:\n%.4000s", text, s.stdout)
	}
	return s
}

// A contender does the work of one round, which counts from 1 and serves as its seed.
type contender func(round int) sample

// inTurn runs the contenders one after another, starting each round with the
// next, and returns the median time and the highest memory of each.
func inTurn(rounds int, contenders ...contender) []sample {
	rounds = sized(rounds, 1)
	times, results := make([][]time.Duration, len(contenders)), make([]sample, len(contenders))
	for round := range rounds {
		for turn := range contenders {
			i := (round + turn) % len(contenders)
			s := contenders[i](round + 1)
			times[i], results[i].memory = append(times[i], s.time), max(results[i].memory, s.memory)
		}
	}
	for i := range results {
		slices.Sort(times[i])
		results[i].time = times[i][rounds/2]
	}
	return results
}

func timeOf(do func()) sample {
	start := time.Now()
	do()
	return sample{time: time.Since(start)}
}
