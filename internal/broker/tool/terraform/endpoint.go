package terraform

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/pillion-iac/pillion/broker"
	"github.com/pillion-iac/pillion/internal/broker/migrate"
	"github.com/pillion-iac/pillion/internal/broker/server"
	"github.com/pillion-iac/pillion/internal/broker/state"
	"github.com/pillion-iac/pillion/internal/broker/tool/terraform/checkout"
	"github.com/pillion-iac/pillion/internal/broker/tool/terraform/tfmodule"
	"github.com/pillion-iac/pillion/internal/parallel"
	"github.com/pillion-iac/pillion/internal/shell"
	"github.com/pillion-iac/pillion/providers"
)

const (
	// Route is the address of the http backend, which takes the command's token as its password.
	Route = "/terraform"
	// OwnState is the user name under which a command reaches its own state. Any other is ENV/NAME, and gets outputs.
	OwnState = "pillion"
)

func (Tool) Routes() []server.Route {
	return []server.Route{{Path: Route, Token: func(r *http.Request) string {
		_, password, _ := r.BasicAuth()
		return password
	}}}
}

type endpoint struct {
	*server.Command
	detail   detail
	name     state.Name
	checkNew func() error // makes sure that a state which was never written is really new
	asking   sync.Mutex   // guards stalled, the error of a store that does not answer
	stalled  error
	lockIDs  sync.Map // the IDs that the program gave its own locks
}

func (Tool) Serve(command *server.Command) (_ server.Endpoint, err error) {
	e := &endpoint{Command: command}
	if err := json.Unmarshal(command.Request.Detail, &e.detail); err != nil {
		return nil, err
	}
	e.name, err = command.NameAfter(e.detail.Path)
	e.checkNew = sync.OnceValue(func() error { return checkNew(e.Context(), e.Session, e.name, e.lost) })
	return e, err
}

// lost reports whether a state's directory is gone from the checkout.
func (e *endpoint) lost(dir string) bool {
	switch opts := e.Options(); {
	case opts.New:
		return false
	case opts.Mode == server.SharedJob:
		return slices.Contains(e.detail.Lost, dir)
	}
	return !holdsModule(e.Session.File.Dir, dir)
}

func (e *endpoint) Prefetch() {
	defer e.Session.ReadAhead(e.name)()
	_, _ = e.get() // a failure is met again by the request
}

func (e *endpoint) Planned() (state.Name, state.Snapshot, error) {
	snapshot, err := e.get()
	return e.name, snapshot, err
}

func (e *endpoint) Close(_ context.Context, closing error) error { return closing }

// ask makes a call to the store. One that was slow to fail is not made again,
// since each of the program's own retries would wait as long.
func (e *endpoint) ask(call func(*state.Handle) error) error {
	handle, err := e.Handle(e.name)
	if err != nil {
		return err
	}
	e.asking.Lock()
	defer e.asking.Unlock()
	if e.stalled != nil {
		return e.stalled
	}
	began := time.Now()
	err = call(handle)
	if time.Since(began) >= providers.StallTimeout && !errors.As(err, new(*state.LockedError)) {
		e.stalled = err
	}
	return err
}

// get returns the state. One that reads as new must not be an old one in disguise.
func (e *endpoint) get() (snapshot state.Snapshot, err error) {
	err = e.ask(func(handle *state.Handle) (err error) {
		snapshot, err = handle.Get(e.Context())
		return err
	})
	if err == nil && snapshot.IsNew() {
		err = e.checkNew()
	}
	return snapshot, err
}

// checkNew checks that a state which was never written is really new: that it does not wait in the
// old backend, and was not left under another name. Lost reports whether a state's directory is gone.
func checkNew(ctx context.Context, session *broker.Session, fresh state.Name, lost func(dir string) bool) error {
	if err := migrate.CheckAdopted(ctx, session, fresh.String()); err != nil || !fresh.Directory {
		return err
	}
	engine, err := session.Engine()
	if err != nil {
		return err
	}
	homeless := slices.DeleteFunc(engine.Names(), func(other state.Name) bool {
		return !other.Directory || other.Instance != fresh.Instance || other.String() == fresh.String() || !lost(other.Path)
	})
	return errors.Join(parallel.Map(homeless, func(old state.Name) error {
		resources, err := countResources(ctx, engine, old)
		found := fmt.Sprintf("still holds resources (%d)", resources)
		if err != nil {
			found = fmt.Sprintf("cannot be read (%v)", err)
		} else if resources == 0 {
			return nil
		}
		return fmt.Errorf("state %q %w, while state %q %s and has lost its directory.\nIf the directory was moved, run `%s`. If this module is new, pass --new",
			fresh, migrate.ErrNotNew, old, found, shell.Pillion("state mv", engine.Name(), old.String(), fresh.String()))
	})...)
}

// countResources counts none for a state that has been moved or ejected.
func countResources(ctx context.Context, engine *state.Engine, name state.Name) (int, error) {
	snapshot, err := engine.Read(ctx, name)
	if moved, ok := errors.AsType[*state.MovedError](err); ok && !moved.Unfinished || errors.As(err, new(*state.EjectedError)) {
		return 0, nil
	}
	if err != nil || snapshot.Content == nil {
		return 0, err
	}
	summary, err := tfmodule.ReadSummary(snapshot.Content.Reader())
	return summary.Resources, err
}

// holdsModule reports whether a state's directory, under root, still has a module or unit in it.
// A move in git leaves the directory behind when ignored files are in it.
func holdsModule(root, name string) bool {
	if name == tfmodule.RootName {
		name = "."
	}
	return checkout.HoldsModule(filepath.Join(root, filepath.FromSlash(name)))
}
