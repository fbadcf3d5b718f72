// Package checkout finds the root modules and Terragrunt units under
// pillion.yaml, says where each keeps its state, and changes that.
package checkout

import (
	"context"
	"encoding/json"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/pillion-iac/pillion/internal/broker/run"
	"github.com/pillion-iac/pillion/internal/broker/tool/terraform/tfmodule"
	"github.com/pillion-iac/pillion/internal/environ"
	"github.com/pillion-iac/pillion/internal/files"
)

const (
	// CacheDir is the directory in a unit where Terragrunt copies its module and runs the tool.
	CacheDir = ".terragrunt-cache"

	unitFile  = "terragrunt.hcl"
	stackFile = "terragrunt.stack.hcl"
	stackDir  = ".terragrunt-stack"
)

// A Kind says which tool a directory is for.
type Kind int

// The kinds of Site. A directory that holds both is a unit.
const (
	Module Kind = iota
	Unit
)

// A Site is a directory that may have a state. Most modules that others call are sites too, with no backend.
type Site struct {
	Kind Kind
	// Dir is absolute, and Rel is the slash path to it from pillion.yaml.
	Dir, Rel string

	tree *Tree
	// includes holds the real paths of a unit's included files, by label.
	includes map[string]string
	// shared returns the files elsewhere that may set the backend, and fails if those are not known.
	shared func() ([]string, error)
	mu     sync.Mutex
	setup  *Setup
}

// A Runner runs a program to its end, and returns its standard output.
type Runner interface {
	Output(context.Context, run.Call) ([]byte, error)
}

// A Tree is the sites under one directory.
type Tree struct {
	Sites       []*Site
	Ungenerated []string // the Terragrunt stack files whose units cannot be seen, since they have not been generated
	UnitsErr    error    // why no unit can be read, if none can

	top    string
	runner Runner
}

// Scan finds the sites under top, the directory of pillion.yaml, and any outside it that share an included file with those.
func Scan(ctx context.Context, top string, runner Runner) (*Tree, error) {
	for from := top; ; {
		t := &Tree{top: top, runner: runner}
		if err := t.walk(from); err != nil {
			return nil, err
		}
		if err := t.findIncludes(ctx, from); err != nil {
			t.UnitsErr = fmt.Errorf("cannot list the Terragrunt units: %w", err)
		}
		wider := from
		for _, site := range t.Sites {
			for _, file := range site.includes {
				for file != "" && site.Within(top) && !files.Within(wider, file) && wider != filepath.Dir(wider) {
					wider = filepath.Dir(wider)
				}
			}
		}
		if wider == from {
			return t, nil
		}
		from = wider
	}
}

// Within reports whether the site is dir or beneath it.
func (s *Site) Within(dir string) bool { return files.Within(dir, s.Dir) }

// HoldsModule reports whether a module or a unit is in dir.
func HoldsModule(dir string) bool {
	entries, _ := os.ReadDir(dir)
	return slices.ContainsFunc(entries, func(entry fs.DirEntry) bool {
		_, ok := kindOf(entry)
		return ok
	})
}

// kindOf returns the kind of site that a file makes of its directory, if it makes one.
func kindOf(entry fs.DirEntry) (Kind, bool) {
	if strings.TrimSuffix(entry.Name(), ".json") == unitFile {
		return Unit, !entry.IsDir()
	}
	return Module, !entry.IsDir() && tfmodule.IsModuleFile(entry.Name())
}

func (t *Tree) walk(from string) error {
	kinds := map[string]Kind{}
	err := filepath.WalkDir(from, func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		name, dir := entry.Name(), filepath.Dir(path)
		if entry.IsDir() && path != from && (name[0] == '.' && name != stackDir || name == "node_modules") {
			return filepath.SkipDir
		}
		if name == stackFile && !files.Exists(filepath.Join(dir, stackDir)) {
			t.Ungenerated = append(t.Ungenerated, path)
		}
		if kind, ok := kindOf(entry); ok && kinds[dir] != Unit {
			kinds[dir] = kind
		}
		return nil
	})
	for _, dir := range slices.Sorted(maps.Keys(kinds)) {
		relative, _ := filepath.Rel(t.top, dir) // both are absolute, on one volume
		site := &Site{Kind: kinds[dir], Dir: dir, Rel: filepath.ToSlash(relative), tree: t}
		site.shared = sync.OnceValues(site.findShared)
		t.Sites = append(t.Sites, site)
	}
	return err
}

// findIncludes asks Terragrunt which files each unit includes. A terragrunt.hcl that others include is no unit.
func (t *Tree) findIncludes(ctx context.Context, from string) error {
	if !slices.ContainsFunc(t.Sites, func(s *Site) bool { return s.Kind == Unit }) {
		return nil
	}
	listing, err := t.terragrunt(ctx, from, "find", "--json", "--include")
	if err != nil {
		return err
	}
	var found []struct {
		Path    string
		Include map[string]string
	}
	if err := json.Unmarshal(listing, &found); err != nil {
		return err
	}
	includes, parents := map[string]map[string]string{}, map[string]bool{}
	for _, unit := range found {
		for label, file := range unit.Include {
			if file != "" {
				unit.Include[label] = files.Real(files.Resolve(from, file))
				parents[unit.Include[label]] = true
			}
		}
		includes[files.Resolve(from, unit.Path)] = unit.Include
	}
	t.Sites = slices.DeleteFunc(t.Sites, func(s *Site) bool { return s.Kind == Unit && parents[s.ownFile()] })
	for _, site := range t.Sites {
		site.includes = includes[site.Dir]
	}
	return nil
}

// terragrunt runs a command that only reads configuration. It is given no
// Terraform to run, so that it does not initialise each unit's dependencies.
func (t *Tree) terragrunt(ctx context.Context, dir string, args ...string) ([]byte, error) {
	return t.runner.Output(ctx, run.Call{Program: "terragrunt", Dir: dir, Args: args, Env: environ.Change{
		Unset: []string{"TG_FILTER*", "TG_WORKING_DIR", "TG_CONFIG", "TG_RENDER_*", "TG_LOG_*", "TERRAGRUNT_TFPATH"},
		Set: map[string]string{
			"TG_TF_PATH": filepath.Join(os.DevNull, "none"), "TG_NO_FILTERS_FILE": "true", "TG_NON_INTERACTIVE": "true",
			"TG_NO_COLOR": "true", "TG_NO_AUTO_INIT": "true", "TG_BACKEND_BOOTSTRAP": "false", "TG_LOG_LEVEL": "error",
		},
	}})
}

// Users returns the sites whose backend is set by file. A unit whose includes are not known counts, if it could include file.
func (t *Tree) Users(file string) []*Site {
	var users []*Site
	for _, s := range t.Sites {
		shared, err := s.shared()
		includable := filepath.Ext(file) == ".hcl" && (filepath.Base(file) != unitFile || s.Within(filepath.Dir(file)))
		if s.Dir == filepath.Dir(file) || slices.Contains(shared, file) || err != nil && includable {
			users = append(users, s)
		}
	}
	return users
}

func (s *Site) findShared() (shared []string, err error) {
	entries, _ := os.ReadDir(s.Dir) // it has just been walked
	for _, entry := range entries {
		if entry.Type() == fs.ModeSymlink {
			shared = append(shared, files.Real(filepath.Join(s.Dir, entry.Name())))
		}
	}
	if s.Kind != Unit {
		return shared, nil
	}
	paths, err := s.unitFiles()
	if i := slices.Index(paths, firstWith(paths, (*editor).hasRemoteState)); i >= 0 {
		paths = paths[:i+1] // that file outranks the rest
	}
	return append(shared, paths...), err
}

// Quiet returns a call of one of the tools that leaves no log, which would hold the state,
// and that gets none of the user's extra arguments, which are meant for other commands.
func Quiet(program, dir string, args ...string) run.Call {
	return run.Call{Program: program, Dir: dir, Args: args, Env: environ.Change{
		Unset: environ.Patterns{"TF_LOG*", "TF_CLI_ARGS*"}, Set: map[string]string{"CHECKPOINT_DISABLE": "1"},
	}}
}
