package checkout_test

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/pillion-iac/pillion/internal/broker/run"
	"github.com/pillion-iac/pillion/internal/broker/tool/terraform/checkout"
	"github.com/pillion-iac/pillion/internal/broker/tool/terraform/tfmodule"
	"github.com/pillion-iac/pillion/internal/files"
	"github.com/pillion-iac/pillion/internal/test/must"
)

type (
	texts    = map[string]string
	settings = tfmodule.Settings
)

const (
	s3Block  = "terraform {\n  backend \"s3\" {\n    bucket = \"b\"\n  }\n}\n"
	s3Record = `{"backend":{"type":"s3","config":{"bucket":"recorded","acl":null}}}`
	s3Remote = "remote_state {\n  backend = \"s3\"\n  config  = { bucket = \"b\" }\n}\n"
	// s3Rendered is what Terragrunt renders for s3Remote.
	s3Rendered  = `{"remote_state":{"backend":"s3","config":{"bucket":"b"}}}`
	includeRoot = "include \"root\" {\n  path = find_in_parent_folders(\"root.hcl\")\n}\n"
)

// A repo is a directory of files, and a Runner that answers for Terragrunt in it.
type repo struct {
	t   *testing.T
	dir string
	// includes maps a unit's directory to the file that it includes as "root".
	includes texts
	rendered string
	failure  error
	calls    []run.Call
}

func newRepo(t *testing.T, content texts) *repo {
	for _, name := range []string{"TF_WORKSPACE", "TF_DATA_DIR", "TF_ENCRYPTION"} {
		t.Setenv(name, "")
	}
	r := &repo{t: t, dir: files.Real(t.TempDir()), rendered: "{}"}
	for name, text := range content {
		must.Do(t, os.MkdirAll(filepath.Dir(r.path(name)), 0o700))
		must.Do(t, os.WriteFile(r.path(name), []byte(text), 0o600))
	}
	return r
}

func (r *repo) Output(_ context.Context, call run.Call) ([]byte, error) {
	r.calls = append(r.calls, call)
	switch command := fmt.Sprint(call.Program, call.Args); {
	case r.failure != nil:
		return nil, r.failure
	case command == "terragrunt[render --json]":
		return []byte(r.rendered), nil
	case command != "terragrunt[find --json --include]":
		r.t.Fatalf("unexpected call: %s", command)
	}
	var units []any
	for unit, file := range r.includes {
		relative := must.Get(filepath.Rel(call.Dir, r.path(unit)))
		units = append(units, map[string]any{"path": relative, "include": texts{"root": r.path(file)}})
	}
	return json.Marshal(units)
}

func (r *repo) path(name string) string { return filepath.Join(r.dir, name) }

func (r *repo) scan() *checkout.Tree { return must.Get(checkout.Scan(r.t.Context(), r.dir, r)) }

// site returns the first site.
func (r *repo) site() *checkout.Site { return r.scan().Sites[0] }

func (r *repo) setup() *checkout.Setup { return must.Get(r.site().Setup(r.t.Context())) }

func (r *repo) wantFile(name, want string) {
	r.t.Helper()
	if got := string(must.Get(os.ReadFile(r.path(name)))); got != want {
		r.t.Errorf("%s holds\n%q, want\n%q", name, got, want)
	}
}

// list names the sites, and marks the units.
func list(sites []*checkout.Site) string {
	var names []string
	for _, site := range sites {
		names = append(names, site.Rel+map[checkout.Kind]string{checkout.Unit: "(unit)"}[site.Kind])
	}
	return fmt.Sprint(names)
}
