package state

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/pillion-iac/pillion/envelope"
	"github.com/pillion-iac/pillion/internal/files"
	"github.com/pillion-iac/pillion/internal/retry"
)

const (
	// patience is how long a tool is kept waiting for a store that does not answer.
	patience = 10 * time.Second
	// slowestUpload, in bytes a second, gives a large write longer than that.
	slowestUpload = 1 << 20
)

// An unsaved is a handle's newest write, while it is not in the store. Until
// it is refused or the handle closes, one goroutine, the writer, tries to store it.
type unsaved struct {
	draft *Draft
	// cause is why the last attempt failed.
	cause error
	// refusal is set once trying again is useless.
	refusal error
	// path is the file that holds a write of this handle, and onDisk is set if that is draft.
	path   string
	onDisk bool
}

// submit hands a draft to the writer, and waits until it is stored or on disk.
func (h *Handle) submit(draft *Draft) error {
	h.mu.Lock()
	outage := h.unsaved != nil
	if !outage {
		h.unsaved = &unsaved{cause: errors.New("the store is not answering")}
	}
	h.unsaved.draft, h.unsaved.onDisk = draft, false
	h.mu.Unlock()
	if !outage {
		lock, tried := h.lock, make(chan struct{})
		h.writer.Go(func() { h.write(lock, tried) })
		select {
		case <-tried:
		case <-time.After(patience + time.Duration(len(draft.sealed)/slowestUpload)*time.Second):
		}
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.unsaved == nil {
		return nil
	}
	if err := h.spool(); err != nil {
		return err
	}
	if !outage && h.unsaved.refusal == nil {
		h.opts.Warn("state %q could not be stored: %v\nIt is sealed in %s; the lock is kept, and Pillion keeps trying", h.name, h.unsaved.cause, h.unsaved.path)
	}
	return h.unsaved.refusal
}

// write stores the newest draft, trying until that succeeds, is refused, or the handle closes.
// It closes tried after the first attempt.
func (h *Handle) write(lock *Lock, tried chan struct{}) {
	for attempt := 0; ; attempt++ {
		h.mu.Lock()
		draft := h.unsaved.draft
		h.mu.Unlock()
		err := lock.Write(h.background, draft)
		finished := h.noteAttempt(draft, err)
		if attempt == 0 {
			close(tried)
		}
		if finished {
			return
		}
		if err != nil {
			_ = retry.Sleep(h.background, outageBackoff.Pause(attempt))
		}
	}
}

// noteAttempt records how a write went, and reports whether the writer is finished.
func (h *Handle) noteAttempt(draft *Draft, err error) (finished bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if err == nil {
		if n := len(h.written); n > 0 && h.written[n-1].Number == draft.Version.Number {
			h.written = h.written[:n-1]
		}
		h.written = append(h.written, draft.Version)
	}
	switch u := h.unsaved; {
	case err == nil && u.draft == draft:
		if u.path != "" {
			h.opts.Warn("state %q is in the store now", h.name)
			_ = os.Remove(u.path)
		}
		h.unsaved = nil
		return true
	case errors.Is(err, ErrFenced):
		u.cause, u.refusal = err, err
		return true
	case err != nil && h.background.Err() == nil:
		u.cause = err
	}
	return h.background.Err() != nil
}

// keep seals to disk a write that must not go to the store, and returns why.
func (h *Handle) keep(content *envelope.Content, why error) error {
	sealer, err := h.rescue()
	if err != nil {
		return err
	}
	sealed, err := sealer.Seal(content)
	if err != nil {
		return err
	}
	h.seen = &Snapshot{Content: content}
	h.mu.Lock()
	defer h.mu.Unlock()
	earlier := cmp.Or(h.unsaved, &unsaved{})
	h.unsaved = &unsaved{draft: &Draft{sealed: sealed}, cause: why, refusal: why, path: earlier.path}
	return errors.Join(why, h.spool())
}

// spool puts the unsaved write on disk. The caller holds mu.
func (h *Handle) spool() error {
	u := h.unsaved
	if u.onDisk {
		return nil
	}
	path, err := Spool(h.opts.SpoolDir, h.engine.opts.Name, h.name.String(), h.opts.Holder.ID, u.draft.sealed)
	if err != nil {
		return fmt.Errorf("state %q is NOT in the store (%w), and could not be kept on disk: %w", h.name, u.cause, err)
	}
	if u.path != "" && u.path != path {
		_ = os.Remove(u.path)
	}
	u.path, u.onDisk = path, true
	return nil
}

func (h *Handle) hasUnsaved() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.unsaved != nil
}

func (h *Handle) refusal() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	return cmp.Or(h.unsaved, &unsaved{}).refusal
}

// report says where the unsaved write is. The writer has ended.
func (h *Handle) report() error {
	if err := h.spool(); err != nil {
		return err
	}
	return &UnsavedError{h.engine.opts.Name, h.name.String(), h.unsaved.path, h.unsaved.cause}
}

// spoolDirs returns where a write may be kept, in order of preference.
func spoolDirs(dir string) []string {
	if runtime.GOOS == "linux" {
		return []string{dir, os.TempDir(), "/dev/shm"}
	}
	return []string{dir, os.TempDir()}
}

// spoolPrefix starts the name of a spooled file, which is ENVIRONMENT-STATE-ID.sealed.
func spoolPrefix(environment, name string) string {
	return fmt.Sprintf("%.40s-%.120s", segment(environment), segment(Name{Path: name}.String()))
}

// Spool writes a sealed state into dir or, if that disk is full, the temporary directory
// or shared memory. A later call with the same id replaces it.
func Spool(dir, environment, name, id string, sealed []byte) (path string, err error) {
	for _, dir := range spoolDirs(dir) {
		path = filepath.Join(dir, spoolPrefix(environment, name)+"-"+id+".sealed")
		failure := files.Write(path, sealed, 0o600)
		if failure == nil {
			return path, nil
		}
		err = errors.Join(err, failure)
	}
	return "", err
}

// An UnsavedFile is a file that Spool wrote. State and EnvironmentID are what its
// header claims, and are empty if that cannot be read.
type UnsavedFile struct {
	Path, State, EnvironmentID string
	Written                    time.Time
}

// FindUnsaved returns an environment's files in every place where Spool may put one, oldest
// first. Other programs share all those places but dir, so only there does an unreadable file count.
func FindUnsaved(dir, environment string) []UnsavedFile {
	var found []UnsavedFile
	places := spoolDirs(dir)
	for i, place := range places {
		if slices.ContainsFunc(places[:i], func(earlier string) bool { return files.Real(earlier) == files.Real(place) }) {
			continue
		}
		names, _ := fs.Glob(os.DirFS(place), spoolPrefix(environment, "")+"*.sealed") // only a bad pattern fails
		for _, name := range names {
			path := filepath.Join(place, name)
			info, err := os.Lstat(path)
			if err != nil || !info.Mode().IsRegular() {
				continue
			}
			claimed := claimedContext(path)
			// The state's name tells the files of "prod" from those of "prod-eu".
			if strings.HasPrefix(name, spoolPrefix(environment, claimed.Name)) && (claimed.Name != "" || place == dir) {
				found = append(found, UnsavedFile{path, claimed.Name, claimed.Environment, info.ModTime()})
			}
		}
	}
	slices.SortStableFunc(found, func(a, b UnsavedFile) int { return a.Written.Compare(b.Written) })
	return found
}

// claimedContext returns what a sealed file says it is, or nothing. It reads no more than a header can take.
func claimedContext(path string) envelope.Context {
	file, err := os.Open(path)
	if err != nil {
		return envelope.Context{}
	}
	defer file.Close()
	const beforeHeader = 12
	start, _ := io.ReadAll(io.LimitReader(file, beforeHeader+envelope.MaxHeaderSize)) // what is cut short does not parse
	if object, err := envelope.Parse(start); err == nil {
		return object.Context
	}
	return envelope.Context{}
}
