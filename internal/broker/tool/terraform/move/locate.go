package move

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/pillion-iac/pillion/internal/broker/migrate"
	"github.com/pillion-iac/pillion/internal/broker/run"
	"github.com/pillion-iac/pillion/internal/broker/state"
	"github.com/pillion-iac/pillion/internal/broker/tool/terraform/checkout"
	"github.com/pillion-iac/pillion/internal/broker/tool/terraform/tfmodule"
)

// An arrival is one module's or unit's state on its way in.
type arrival struct {
	*adoption
	site *checkout.Site
	// chosen is false for one that only shares a file with those, and named is set if its own directory was typed.
	chosen, named bool

	setup *checkout.Setup
	name  state.Name
	// old is the backend that the state is in, or nil if only `migrate_from` knows of one.
	old *tfmodule.Backend
	// partial says that the configuration alone does not say which state that is.
	partial bool
	// from is nil if there is nowhere to look. Place names it, if it is sure that no other source has that name.
	from  source
	place string
	// passedOver is set for a directory that was only found, and has no state of its own.
	passedOver bool

	// digest is of the source as it was read, and empty says that it held no state.
	digest [32]byte
	empty  bool
	// siblings are the other workspaces that are known to be in.
	siblings     []source
	justSwitched bool
	err          error
}

// switched reports whether the configuration already leaves the backend to Pillion.
func (r *arrival) switched() bool {
	return r.setup.Backend.IsPillion() || r.setup.Backend == nil && r.site.Kind == checkout.Unit
}

// locate names the state, and finds where it is now.
func (r *arrival) locate() (err error) {
	if r.setup, err = r.site.Setup(r.Ctx); err != nil {
		return err
	}
	base, err := r.locateBase()
	if err != nil || base == nil {
		return err
	}
	workspace := r.workspace()
	if r.chosen && r.Workspace == "" && r.setup.Workspace != defaultWorkspace && !r.switched() {
		return fmt.Errorf("the workspace %q is selected; say which one to adopt, with --workspace", r.setup.Workspace)
	}
	r.from = base
	if workspace != defaultWorkspace {
		all, err := base.workspaces(r.Ctx)
		if err != nil {
			return err
		}
		r.from = all[workspace]
		if r.from == nil && !r.switched() {
			return fmt.Errorf("%s has no workspace %q; it has %q", base, workspace, slices.Sorted(maps.Keys(all)))
		}
	}
	if _, indirect := r.from.(viaTool); r.from != nil && (!indirect || r.place != "") {
		r.place = r.from.String()
	}
	return nil
}

func (r *arrival) workspace() string {
	if r.chosen && r.Workspace != "" {
		return r.Workspace
	}
	return defaultWorkspace
}

func (r *arrival) nameState() (err error) {
	r.name, err = plainName(r.site)
	if r.chosen && r.State != "" {
		r.name, err = state.Name{Kind: tfmodule.Kind, Path: r.State}, nil
	}
	if r.chosen {
		r.name.Instance = r.Instance
	}
	return cmp.Or(err, r.Session.CheckName(r.name))
}

// locateBase returns the default workspace of the old backend, or nil if there is none.
func (r *arrival) locateBase() (source, error) {
	setup := r.setup
	declared, local := setup.Backend, len(setup.LocalStates) > 0
	// A module that others call has no backend, or for Terragrunt an empty one.
	stub := declared == nil || len(declared.Settings) == 0 && declared.Block == ""
	if r.site.Kind == checkout.Module && r.chosen && !r.named && stub && !local && setup.Recorded == nil && !declared.IsPillion() {
		r.passedOver = true
		if declared != nil && !slices.ContainsFunc(r.tree.Sites, func(s *checkout.Site) bool { return s.Kind == checkout.Unit }) {
			r.Note("%s is passed over, since its %s backend has no settings; if it has a state, name its directory and pass --backend-config", r.site.Rel, declared.Type)
		}
		return nil, nil
	}
	if err := r.nameState(); err != nil {
		return nil, err
	}
	switch {
	case declared != nil && !declared.IsPillion():
		if local && declared.Type != "local" {
			return nil, fmt.Errorf("it has both the %s backend and the local state %s; delete or move that file if it is outdated", declared.Type, r.Short(setup.LocalStates[0]))
		}
		return r.openDeclared()
	case local:
		return r.openLocal(&tfmodule.Backend{Type: "local"})
	case setup.Recorded != nil:
		return r.open(setup.Recorded.With(r.Settings))
	case r.Session.Config.MigrateFrom != "":
		at, err := migrate.OldAddress(r.Session.File, r.Session.Config, r.name.String())
		if err != nil {
			return nil, err
		}
		return r.placeAt(r.AsStore, at, r.Settings, filepath.Dir(at.String()))
	}
	return nil, nil
}

// openDeclared completes the configuration's backend with --backend-config, or else with what init was given.
func (r *arrival) openDeclared() (source, error) {
	declared, recorded := r.setup.Backend, r.setup.Recorded
	backend := declared
	if r.chosen && len(r.Settings) > 0 {
		backend = declared.With(r.Settings)
	} else if recorded != nil && recorded.Type == declared.Type && r.site.Kind == checkout.Module {
		for name := range declared.Settings {
			if _, nested := declared.Settings[name].(map[string]any); !nested && recorded.Settings[name] != nil && recorded.Settings.Text(name) != declared.Settings.Text(name) {
				return nil, fmt.Errorf("the backend block and the last `init` disagree on %s; run the tool's `init -reconfigure`, or say which holds with --backend-config", name)
			}
		}
		backend = recorded.With(declared.Settings)
		backend.Block = declared.Block
	}
	own, hasAddress := addressOf(declared, r.site.Dir)
	whole, _ := addressOf(backend, r.site.Dir)
	r.partial = r.setup.Varies || hasAddress && own.String() != whole.String() || !hasAddress && len(backend.Settings) > len(declared.Settings)
	if backend.Type == "local" {
		return r.openLocal(backend)
	}
	return r.open(backend)
}

// openLocal finds a local state, which for a unit may be in its cache.
func (r *arrival) openLocal(backend *tfmodule.Backend) (source, error) {
	r.old = backend
	dir := r.site.Dir
	var homes []string
	for _, path := range r.setup.LocalStates {
		home, _, _ := strings.Cut(path, string(filepath.Separator)+stateFile)
		dir, homes = home, append(homes, home)
	}
	if homes = slices.Compact(homes); len(homes) > 1 {
		return nil, fmt.Errorf("it has local states in both %s and %s; move away the one that is outdated", r.Short(homes[0]), r.Short(homes[1]))
	}
	at, ok := addressOf(backend, dir)
	if !ok {
		return nil, errors.New("its local backend's path is not a constant; write it out in the backend block")
	}
	return r.placeAt(r.AsTool, at, backend.Settings, dir)
}

func (r *arrival) open(backend *tfmodule.Backend) (source, error) {
	r.old = backend
	at, hasAddress := addressOf(backend, r.site.Dir)
	if hasAddress && reachable(backend) && (r.Program == "" || at.Scheme == "file") {
		return r.placeAt(r.AsTool, at, backend.Settings, r.site.Dir)
	}
	place := fmt.Sprintf("the %s backend of %s", backend.Type, r.site.Rel)
	if hasAddress {
		place, r.place = at.String(), at.String()
	}
	s, err := r.scratch(backend)
	if err != nil {
		return nil, fmt.Errorf("cannot reach %s: %w\nIf the backend's settings are given at `init`, pass them with --backend-config", place, err)
	}
	return viaTool{s, place, defaultWorkspace}, nil
}

func (r *arrival) scratch(backend *tfmodule.Backend) (*scratch, error) {
	preferred := run.Installed("terraform", "tofu")
	if r.setup.Encryption+os.Getenv("TF_ENCRYPTION") != "" || r.site.Kind == checkout.Unit {
		preferred = run.Installed("tofu", "terraform")
	}
	if r.site.Kind == checkout.Unit {
		preferred = cmp.Or(os.Getenv("TG_TF_PATH"), preferred)
	}
	s, err := newScratch(r.Ctx, r.Programs, cmp.Or(r.Program, r.setup.Tool, preferred), backend, r.site, r.setup)
	r.AtEnd(func(context.Context) error {
		s.close()
		return nil
	})
	return s, err
}
