package server

import (
	"context"
	"errors"
	"net/http"

	"github.com/pillion-iac/pillion/internal/broker/state"
)

// A Tool is the session's side of one tool: the endpoints that the tool takes for its backend.
type Tool interface {
	Kind() state.Kind
	Routes() []Route
	// Serve makes the endpoint of one command that has passed the gate. It asks no service.
	Serve(*Command) (Endpoint, error)
}

// A Route is a path on loopback, with all beneath it. Each command gets a token of its own for each route.
type Route struct {
	Path string
	// Token finds the token in a request.
	Token func(*http.Request) string
}

// An Endpoint serves one command. It gets only requests that bear that command's token.
type Endpoint interface {
	http.Handler
	// Prefetch reads what the program will ask for, while it starts.
	Prefetch()
	// Planned returns the state that a plan is bound to, and the version of it that the program sees.
	Planned() (state.Name, state.Snapshot, error)
	// Close is called once the program has exited and its handles have closed, with their errors.
	// It may use the store until drain ends, and returns all that fails the command.
	Close(drain context.Context, closing error) error
}

// stateless is the endpoint of a command that uses no state.
type stateless struct{}

var errStateless = errors.New("this command was given no state")

func (stateless) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	http.Error(w, errStateless.Error(), http.StatusBadRequest)
}

func (stateless) Planned() (state.Name, state.Snapshot, error) {
	return state.Name{}, state.Snapshot{}, errStateless
}

func (stateless) Prefetch()                                    {}
func (stateless) Close(_ context.Context, closing error) error { return closing }
