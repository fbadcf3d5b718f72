package terraform

import (
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/pillion-iac/pillion/internal/broker/state"
	"github.com/pillion-iac/pillion/internal/broker/tool/terraform/tfmodule"
)

// serveRemoteState answers terraform_remote_state, whose user name is ENV/NAME.
func (e *endpoint) serveRemoteState(w http.ResponseWriter, user string) error {
	environment, path, ok := strings.Cut(user, "/")
	if !ok {
		return badRequest("terraform_remote_state needs `config = { username = \"ENV/NAME\" }`, and has the user name %q", user)
	}
	snapshot, err := e.readOther(environment, path)
	if err != nil {
		return err
	}
	return writeOutputs(w, environment, path, snapshot)
}

// serveDependency answers `init` and `output`, by which Terragrunt reads a dependency. An empty
// state would make it use the mock outputs, so a directory of another environment gets that one's.
func (e *endpoint) serveDependency(w http.ResponseWriter) error {
	own, path := e.Session.Config, e.name.Path
	if e.OwnsDir() {
		if snapshot, err := e.read(); !e.detail.Output || err != nil || snapshot.Content != nil {
			return e.serveGet(w)
		}
	}
	claimants := e.claimants()
	// named reports whether another environment lists the directory, and does not merely allow any.
	named := func(environment string) bool {
		return environment != own.Name && len(e.Session.File.Environments[environment].Dirs) > 0
	}
	var holders []string
	var held state.Snapshot
	for _, environment := range claimants {
		snapshot, err := e.readOther(environment, path)
		if err != nil {
			return err
		}
		if snapshot.Content != nil {
			holders, held = append(holders, environment), snapshot
		}
		if snapshot.Content != nil && environment == own.Name {
			break
		}
	}
	switch {
	case len(holders) == 0 && e.OwnsDir() && !slices.ContainsFunc(claimants, named):
		return e.serveGet(w)
	case len(holders) == 0:
		return writeOutputs(w, strings.Join(claimants, " or "), path, held)
	case len(holders) > 1:
		return badRequest("the environments %q all have a state %q; make their `dirs` in %s say which one owns that directory", holders, path, e.Session.File.Path)
	case holders[0] != own.Name && e.OwnsDir() && !named(holders[0]):
		return badRequest("environment %q has no state %q, and %q, which it reads, has one; give the one that owns that directory `dirs` in %s",
			own.Name, path, holders[0], e.Session.File.Path)
	}
	return writeOutputs(w, holders[0], path, held)
}

// claimants returns the environments in `reads` whose outputs the command's directory may stand for. The session's own comes first.
func (e *endpoint) claimants() (names []string) {
	own := e.Session.Config
	if e.OwnsDir() && e.fallsBack() {
		names = append(names, own.Name)
	}
	if e.OwnsDir() && len(own.Dirs) > 0 {
		return names
	}
	return append(names, e.Session.File.ReadsAt(own, e.Request.Dir)...)
}

// fallsBack reports whether the command is in an instance that reads the main states where it has none.
func (e *endpoint) fallsBack() bool {
	own := e.Session.Config
	return e.name.Instance != "" && slices.Contains(own.Reads, own.Name)
}

// readOther reads a state of this environment, or of one in its `reads`.
func (e *endpoint) readOther(environment, path string) (state.Snapshot, error) {
	engine, err := e.Session.Readable(environment)
	if err != nil {
		return state.Snapshot{}, badRequest("%w", err)
	}
	name := state.Name{Kind: tfmodule.Kind, Path: path}
	if environment != e.Session.Config.Name {
		return engine.Read(e.Context(), name)
	}
	name.Instance = e.name.Instance
	snapshot, err := engine.Read(e.Context(), name)
	if err == nil && snapshot.Content == nil && e.fallsBack() {
		name.Instance = ""
		snapshot, err = engine.Read(e.Context(), name)
	}
	e.Run.Touched(name)
	return snapshot, err
}

// writeOutputs sends a state's outputs, and nothing else of it.
func writeOutputs(w io.Writer, environment, path string, snapshot state.Snapshot) error {
	if snapshot.Content == nil {
		return state.Errorf(state.ErrNoState, environment, path, "%v: %q in environment %s, whose outputs are needed; apply it first", state.ErrNoState, path, environment)
	}
	outputs, err := tfmodule.Outputs(snapshot.Content.Reader())
	if err != nil {
		return badRequest("state %q in environment %s: %w", path, environment, err)
	}
	_, err = w.Write(outputs)
	return err
}
