package bench

import (
	"cmp"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/pillion-iac/pillion/internal/test/rig"
)

var (
	quick    = flag.Bool("quick", false, "run each row once, at a small size")
	requests = flag.Bool("requests", false, "print the requests of each timed command")
	out      = flag.String("out", "", "also write the tables to this `file`")
	binary   = flag.String("binary", "", "time the pillion at this absolute `path`, and do not build one")

	goalsTable = table{columns: []string{"Work", "Pillion", "Peer", "Limit", "Result", "Goal", "Met"}}
	wideTable  = table{columns: []string{"Work", "Usual size", "Time", "Memory", "Larger size", "Time", "Memory", "Time grows", "Memory grows"}}
	// linkNote says what the link was measured to do.
	linkNote string
)

func TestMain(m *testing.M) {
	// A row repeats its own commands, so each benchmark is called once.
	_ = flag.Set("test.benchtime", "1x")
	code := m.Run()
	if tables := goalsTable.String() + wideTable.String(); tables != "" {
		report := "\n" + method() + tables
		fmt.Print(report)
		if *out != "" {
			if err := os.WriteFile(*out, []byte(report), 0o644); err != nil {
				log.Fatal(err)
			}
		}
	}
	os.Exit(code)
}

// build makes pillion as a release does, and returns the path of the helper.
var build = sync.OnceValues(func() (string, error) {
	dir := filepath.Join(rig.Root(), ".tools", "bench")
	cmd := exec.Command("go", "build", "-trimpath", "-ldflags", "-s -w", "-o", dir+"/", "./internal/test/bench/helper")
	cmd.Dir = rig.Root()
	if *binary == "" {
		cmd.Args = append(cmd.Args, "./cmd/pillion")
	}
	if output, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("%w\n%s", err, output)
	}
	return filepath.Join(dir, "helper"), os.Setenv("PILLION_TEST_BINARY", cmp.Or(*binary, filepath.Join(dir, "pillion")))
})

// sized returns full, or small under -quick.
func sized(full, small int) int {
	if *quick {
		return small
	}
	return full
}

func method() string {
	field := func(file, name string) string {
		text, _ := os.ReadFile(file)
		if match := regexp.MustCompile(name + `\s*:\s*(.*)`).FindSubmatch(text); match != nil {
			return string(match[1])
		}
		return ""
	}
	var kib float64
	_, _ = fmt.Sscan(field("/proc/meminfo", "MemTotal"), &kib)
	text := fmt.Sprintf("%d cores of %s, %.0f GiB of memory, %s/%s, %s.\n", runtime.NumCPU(),
		cmp.Or(field("/proc/cpuinfo", "model name"), "an unnamed processor"), kib/(1<<20), runtime.GOOS, runtime.GOARCH, runtime.Version())
	text += fmt.Sprintf("Times are medians of whole commands. The link is %.0f Mbit/s with a round trip of %s%s.\n", bytesPerSecond*8/1e6, duration(roundTrip), linkNote)
	if *quick {
		text += "This was a quick run, at small sizes: its figures say nothing about the goals.\n"
	}
	return text
}

type table struct {
	columns []string
	rows    [][]string
}

func (t *table) add(cells ...string) { t.rows = append(t.rows, cells) }

func (t *table) String() string {
	if len(t.rows) == 0 {
		return ""
	}
	text := "\n| " + strings.Join(t.columns, " | ") + " |\n" + strings.Repeat("|---", len(t.columns)) + "|\n"
	for _, row := range t.rows {
		text += "| " + strings.Join(row, " | ") + " |\n"
	}
	return text
}

func duration(d time.Duration) string {
	switch ms := d.Seconds() * 1000; {
	case ms < 20:
		return fmt.Sprintf("%.1f ms", ms)
	case ms < 1000:
		return fmt.Sprintf("%.0f ms", ms)
	}
	return fmt.Sprintf("%.2f s", d.Seconds())
}

func mebibytes(size int64) string { return fmt.Sprintf("%.0f MiB", float64(size)/(1<<20)) }

func ratio[T ~int64](a, b T) float64 { return float64(a) / float64(b) }

// thousands spells a count with commas.
func thousands(n int) string {
	if n < 1000 {
		return fmt.Sprint(n)
	}
	return fmt.Sprintf("%s,%03d", thousands(n/1000), n%1000)
}

// byteSize spells a size in decimal units.
func byteSize(n int) string {
	if n < mb {
		return fmt.Sprintf("%g kB", float64(n)/kb)
	}
	return thousands(n/mb) + " MB"
}

const (
	kb = 1000
	mb = 1000 * kb
)
