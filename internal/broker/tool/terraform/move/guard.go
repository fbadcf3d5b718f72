package move

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/pillion-iac/pillion/internal/broker/config"
	"github.com/pillion-iac/pillion/internal/broker/migrate"
	"github.com/pillion-iac/pillion/internal/broker/state"
	"github.com/pillion-iac/pillion/internal/broker/tool/terraform/checkout"
	"github.com/pillion-iac/pillion/internal/shell"
)

// Once a backend is switched, a state that stayed behind would read as empty,
// and the next apply would make its resources again. This file decides that none can.

// covering returns the environments in which a site can be run.
func (m *mover) covering(site *checkout.Site) (environments []*config.Environment) {
	for _, name := range m.Session.File.Names() {
		if env := m.Session.File.Environments[name]; env.State != "" && env.Allows(site.Rel) {
			environments = append(environments, env)
		}
	}
	return environments
}

func (r *arrival) engineOf(env *config.Environment) (*state.Engine, error) {
	if env.Name == r.Engine.Name() {
		return r.Engine, r.Engine.Refresh(r.Ctx)
	}
	return r.OpenOther(env.Name)
}

// holder returns the environment that has found, or something newer that came of
// it, under a name that this site could use. It returns "" if none that opens has.
func (r *arrival) holder(found document) string {
	plain, _ := plainName(r.site) // without one, only typed names are left
	for _, candidate := range r.covering(r.site) {
		env, err := r.engineOf(candidate)
		if err != nil {
			continue
		}
		for _, name := range env.Names() {
			if name.Directory && name.Path != plain.Path {
				continue
			}
			if held, _ := onceHeld(r.Ctx, env, name, found); held {
				return candidate.Name
			}
		}
	}
	return ""
}

// checkWorkspaces fails if another workspace of the old backend has a state that is in no environment.
func (r *arrival) checkWorkspaces() error {
	if r.from == nil {
		return nil
	}
	all, err := r.from.workspaces(r.Ctx)
	if err != nil && !r.LeaveWorkspaces {
		return fmt.Errorf("cannot tell whether it has other workspaces: %w\nIf it has none, pass --leave-workspaces", err)
	}
	var left []string
	for _, name := range slices.Sorted(maps.Keys(all)) {
		if name == r.workspace() {
			continue
		}
		data, err := all[name].Read(r.Ctx)
		var found document
		exists := true
		if err == nil {
			found, exists, err = r.interpret(all[name], data)
		}
		switch {
		case err == nil && !exists:
		case err == nil && r.holder(found) != "":
			r.siblings = append(r.siblings, all[name])
		case r.LeaveWorkspaces:
			r.Note("the workspace %s of %s stays behind, at %s", name, r.site.Rel, r.Short(all[name].String()))
		default:
			left = append(left, name)
		}
	}
	if len(left) == 0 {
		return nil
	}
	return fmt.Errorf("the states of other workspaces (%s) are not in, or have changed since. Adopt each into its own environment or instance, as with `%s --workspace %s --instance %[3]s`, or pass --leave-workspaces",
		strings.Join(left, ", "), shell.Pillion("adopt", r.Engine.Name(), r.site.Rel), shell.Quote(left[0]))
}

// checkOtherEnvironments fails if a backend that is not fixed may hold a state for an environment that has not adopted it.
func (r *arrival) checkOtherEnvironments() error {
	if !r.partial || r.New {
		return nil
	}
	for _, candidate := range r.covering(r.site) {
		if candidate.Name == r.Engine.Name() || candidate.MigrateFrom != "" {
			continue
		}
		if env, err := r.engineOf(candidate); err == nil {
			if stored, err := env.Read(r.Ctx, r.name); err == nil && !stored.IsNew() {
				continue
			}
		}
		return fmt.Errorf("its backend depends on how it is run, so environment %q may have a state of its own there. Adopt that one too or, if it has none, keep it away with `dirs`, or pass --new",
			candidate.Name)
	}
	return nil
}

// checkLeftOut fails unless a site whose state was not copied is safe once its backend is switched.
func (r *arrival) checkLeftOut() error {
	if r.setup == nil || r.name.Path == "" {
		return r.err
	}
	environments := r.covering(r.site)
	if len(environments) == 0 {
		return errors.New("no environment covers it")
	}
	var found document
	exists := false
	if r.from != nil {
		if data, err := r.from.Read(r.Ctx); err == nil { // another environment's bucket may be closed to this session
			found, exists, _ = r.interpret(r.from, data)
		}
	}
	if exists && r.holder(found) != "" {
		return r.checkWorkspaces()
	}
	for _, candidate := range environments {
		if err := r.checkGuard(candidate); err != nil {
			return err
		}
	}
	if r.Session.Config.Allows(r.site.Rel) {
		if err := r.checkWorkspaces(); err != nil {
			return err
		}
	}
	command := shell.Pillion("adopt", environments[0].Name, r.site.Rel)
	if table := r.old.Settings.Text("dynamodb_table"); table != "" {
		command += " --backend-config " + shell.Quote("dynamodb_table="+table)
	}
	r.Note("%s is left out; if it has a state, `migrate_from` makes it an error until you run `%s`", r.site.Rel, command)
	return nil
}

// checkGuard fails unless an environment's migrate_from would stop a run of the site.
func (r *arrival) checkGuard(candidate *config.Environment) error {
	if env, err := r.engineOf(candidate); err == nil {
		if stored, err := env.Read(r.Ctx, r.name); err != nil || !stored.IsNew() {
			return fmt.Errorf("environment %q has a copy of its state that may be outdated; run `%s`", candidate.Name, shell.Pillion("adopt", candidate.Name, r.site.Rel))
		}
	}
	if candidate.MigrateFrom == "" {
		return fmt.Errorf("it is not adopted, and environment %q, which covers it, has no `migrate_from`", candidate.Name)
	}
	guarded, err := migrate.OldAddress(r.Session.File, candidate, r.name.String())
	if err != nil {
		return err
	}
	if r.old == nil {
		return errors.New("it is not adopted, and it is not known where its state is")
	}
	actual, ok := addressOf(r.old, r.site.Dir)
	if !ok || actual.String() != guarded.String() {
		place := "the " + r.old.Type + " backend"
		if ok {
			place = actual.String()
		}
		return fmt.Errorf("it is not adopted, and its state is at %s, while `migrate_from` of environment %q looks at %s", place, candidate.Name, guarded)
	}
	return nil
}
