package terraform

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/pillion-iac/pillion/internal/broker/server"
	"github.com/pillion-iac/pillion/internal/broker/state"
	"github.com/pillion-iac/pillion/providers"
)

const (
	// Route is the address of the http backend, which takes the command's token as its password.
	Route = "/terraform"
	// OwnState is the user name under which a command reaches its own state. Any other is ENV/NAME, and gets outputs.
	OwnState = "pillion"

	// surveyRoute is for the shim, and has a bearer token of its own.
	surveyRoute   = "/terraform-survey"
	maxSurveySize = 128 << 20
)

func (Tool) Routes() []server.Route {
	return []server.Route{
		{Path: Route, Token: func(r *http.Request) string {
			_, password, _ := r.BasicAuth()
			return password
		}},
		{Path: surveyRoute, Token: func(r *http.Request) string { return strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ") }},
	}
}

type endpoint struct {
	*server.Command
	detail  detail
	name    state.Name
	checked sync.Once // guards notNew, which is why a state with no resources may not be used
	notNew  error
	asking  sync.Mutex // guards stalled, the error of a store that does not answer
	stalled error
	lockIDs sync.Map // the IDs that the program gave its own locks
}

func (Tool) Serve(command *server.Command) (_ server.Endpoint, err error) {
	e := &endpoint{Command: command}
	if err := json.Unmarshal(command.Request.Detail, &e.detail); err != nil {
		return nil, err
	}
	e.name, err = command.NameAfter(e.detail.Path)
	return e, err
}

func (e *endpoint) Prefetch() {
	if !e.OwnsDir() {
		return
	}
	defer e.Session.ReadAhead(e.name)()
	_, _ = e.read() // a failure is met again by the request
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

func (e *endpoint) read() (snapshot state.Snapshot, err error) {
	err = e.ask(func(handle *state.Handle) (err error) {
		snapshot, err = handle.Get(e.Context())
		return err
	})
	return snapshot, err
}

// get returns the state. One that has no resources when the command starts must not be an old one in disguise.
func (e *endpoint) get() (state.Snapshot, error) {
	snapshot, err := e.read()
	if err != nil {
		return snapshot, err
	}
	e.checked.Do(func() {
		store := storeView{e.Context(), e.Session, e.name, snapshot}
		e.notNew = store.checkAdopted()
		// A sidecar cannot see the checkout, so there the shim has made this check.
		if opts := e.Options(); e.notNew == nil && !opts.New && opts.Mode != server.SharedJob {
			e.notNew = checkMoves(e.Context(), e.detail.Top, e.detail.Module, store.survey)
		}
	})
	return snapshot, e.notNew
}

// serveSurvey answers a shim that checks for a move.
func (e *endpoint) serveSurvey(w http.ResponseWriter, r *http.Request) error {
	var dirs []string
	if err := json.NewDecoder(io.LimitReader(r.Body, maxSurveySize)).Decode(&dirs); err != nil {
		return badRequest("%w", err)
	}
	var answer survey
	if !e.OwnsDir() {
		return json.NewEncoder(w).Encode(answer)
	}
	snapshot, err := e.read()
	if err == nil {
		answer, err = storeView{e.Context(), e.Session, e.name, snapshot}.survey(dirs)
	}
	if err != nil {
		// The program may not need the state, as for force-unlock. If it does, it must not get it unchecked.
		e.checked.Do(func() { e.notNew = err })
	}
	return json.NewEncoder(w).Encode(answer)
}
