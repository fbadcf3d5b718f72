package local

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/pillion-iac/pillion/internal/files"
	"github.com/pillion-iac/pillion/internal/parallel"
	"github.com/pillion-iac/pillion/internal/test/must"
	"github.com/pillion-iac/pillion/providers"
	"github.com/pillion-iac/pillion/providers/providertest"
)

func write(t testing.TB, path, text string) string {
	t.Helper()
	if err := files.Write(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestStore(t *testing.T) {
	providertest.Store(t, func(t *testing.T) providers.Store { return must.Get(Store(t.TempDir(), "file://state")) })
}

func TestReadingWritesNothing(t *testing.T) {
	dir := t.TempDir()
	store := must.Get(Store(dir, "file://state"))
	if _, _, err := store.Get(t.Context(), "environment", 1); !errors.Is(err, providers.ErrNotFound) {
		t.Error(err)
	}
	if entries := must.Get(store.List(t.Context(), "")); len(entries) > 0 || len(must.Get(os.ReadDir(dir))) > 0 {
		t.Errorf("listed %v, or made a directory", entries)
	}
}

func TestAFileInPlaceOfTheStoreIsNotEmpty(t *testing.T) {
	store := must.Get(Store("", "file://"+write(t, filepath.Join(t.TempDir(), "state"), "x")))
	_, _, getErr := store.Get(t.Context(), "environment", 1)
	_, listErr := store.List(t.Context(), "")
	if getErr == nil || errors.Is(getErr, providers.ErrNotFound) || listErr == nil {
		t.Errorf("Get: %v, List: %v", getErr, listErr)
	}
}

func TestKeysStayInside(t *testing.T) {
	store := must.Get(Store(t.TempDir(), "file://state"))
	for _, key := range []string{"", ".", "../x", "/x", "a//b", workDir + "/0.lock"} {
		if _, err := store.Put(t.Context(), key, nil, providers.Absent); err == nil {
			t.Errorf("%q was stored", key)
		}
	}
}

func TestACrashLeavesNothingListed(t *testing.T) {
	dir := t.TempDir()
	stale, live := must.Get(files.WriteTemp(filepath.Join(dir, workDir), nil, 0o600)), must.Get(files.WriteTemp(filepath.Join(dir, workDir), nil, 0o600))
	if err := os.Chtimes(stale, time.Time{}, time.Now().Add(-2*abandonedAfter)); err != nil {
		t.Fatal(err)
	}
	store := must.Get(Store(dir, "file://."))
	if entries := must.Get(store.List(t.Context(), "")); len(entries) > 0 {
		t.Errorf("listed %v", entries)
	}
	must.Get(store.Put(t.Context(), "a/b", nil, providers.Absent))
	if _, err := os.Stat(stale); err == nil {
		t.Error("the abandoned write is still there")
	}
	must.Get(os.Stat(live))
	_ = fs.WalkDir(os.DirFS(dir), ".", func(path string, entry fs.DirEntry, _ error) error {
		if mode := must.Get(entry.Info()).Mode(); path != "." && mode&0o077 != 0 {
			t.Errorf("%s has mode %v", path, mode)
		}
		return nil
	})
}

func TestTagsChangeWhenTheClockIsBehind(t *testing.T) {
	dir := t.TempDir()
	path := write(t, filepath.Join(dir, "head"), "same")
	if err := os.Chtimes(path, time.Time{}, time.Now().Add(time.Hour)); err != nil {
		t.Fatal(err)
	}
	store, seen := must.Get(Store(dir, "file://.")), map[string]bool{}
	for tag := must.Get(statObject(path)).tag; len(seen) < 20; tag = must.Get(store.Put(t.Context(), "head", []byte("same"), tag)) {
		if seen[tag] {
			t.Fatalf("tag %s came back", tag)
		}
		seen[tag] = true
	}
}

// Each process adds to one counter, so a lost update shows in the sum.
func TestConditionsHoldBetweenProcesses(t *testing.T) {
	const processes, each, variable = 4, 40, "COUNTER_STORE"
	if url := os.Getenv(variable); url != "" {
		store := must.Get(Store("", url))
		for added := 0; added < each; {
			data, tag, _ := store.Get(t.Context(), "counter", 10)
			if _, err := store.Put(t.Context(), "counter", fmt.Append(nil, must.Get(strconv.Atoi(string(data)))+1), tag); err == nil {
				added++
			} else if !errors.Is(err, providers.ErrConflict) {
				t.Fatal(err)
			}
		}
		return
	}
	counter := write(t, filepath.Join(t.TempDir(), "counter"), "0")
	parallel.Range(processes, func(int) {
		cmd := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		cmd.Env = append(os.Environ(), variable+"=file://"+filepath.Dir(counter))
		if output, err := cmd.CombinedOutput(); err != nil {
			t.Errorf("%v: %s", err, output)
		}
	})
	if got := string(must.Get(os.ReadFile(counter))); got != strconv.Itoa(processes*each) {
		t.Errorf("the counter is %s", got)
	}
}

func FuzzFileURL(f *testing.F) {
	for _, seed := range []string{"file://a", "FILE:///a%20b", "file://~/k", "file://", "file:a", "file://a?b=c", "file://%zz"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, url string) {
		key, err := KeyFile("/repo", url)
		if err != nil {
			return
		}
		path, id := key.(keyFile).path, key.ID()
		if again, _ := filePath("/repo", id); again != path || !filepath.IsAbs(path) {
			t.Errorf("%q gave %q, and its ID %q gave %q", url, path, id, again)
		}
	})
}

func BenchmarkPutSideBySide(b *testing.B) {
	store, data := must.Get(Store(b.TempDir(), "file://.")), make([]byte, 4096)
	parallel.Range(b.N, func(i int) {
		must.Get(store.Put(b.Context(), fmt.Sprintf("states/%d/head", i), data, providers.Absent))
	})
}
