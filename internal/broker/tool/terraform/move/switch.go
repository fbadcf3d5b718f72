package move

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/pillion-iac/pillion/internal/broker/state"
	"github.com/pillion-iac/pillion/internal/broker/tool/terraform/checkout"
	"github.com/pillion-iac/pillion/internal/broker/tool/terraform/tfmodule"
	"github.com/pillion-iac/pillion/internal/parallel"
)

// maxListed bounds the reasons that are spelled out for one file.
const maxListed = 10

// switchBackends changes each file whose users are all in or guarded, and clears up after the states that have moved.
func (a *adoption) switchBackends(arrivals []*arrival) {
	arrivals = slices.DeleteFunc(arrivals, func(one *arrival) bool { return one.err != nil || one.passedOver })
	users := a.usersOfFiles(arrivals)
	parallel.Each(slices.Sorted(maps.Keys(users)), func(file string) {
		if err := a.switchFile(file, users[file]); err != nil {
			a.Problem(fmt.Errorf("%s still names the old backend, so that stays in use: %w", a.Short(file), err))
		}
	})
	done := a.each(slices.DeleteFunc(arrivals, func(one *arrival) bool { return !one.switched() }), (*arrival).checkSwitch)
	for _, one := range a.arrivals {
		if one.justSwitched {
			done = append(done, one)
		}
	}
	// Caches go last: Terragrunt touches them when it is asked, and after a kill they still say where a state came from.
	a.each(a.each(a.each(done, (*arrival).retire), (*arrival).check), (*arrival).clean)
}

// each does a step side by side, and returns the arrivals for which it went well.
func (a *adoption) each(arrivals []*arrival, step func(*arrival) error) []*arrival {
	passed := parallel.Map(arrivals, func(one *arrival) *arrival {
		if err := step(one); err != nil {
			a.Problem(fmt.Errorf("%s: %w", one.site.Rel, err))
			return nil
		}
		return one
	})
	return slices.DeleteFunc(passed, func(one *arrival) bool { return one == nil })
}

// usersOfFiles returns, for each file that has to change, all the sites that it would change the backend of.
func (a *adoption) usersOfFiles(arrivals []*arrival) map[string][]*arrival {
	users := map[string][]*arrival{}
	var companions, leftOut []*arrival
	for _, one := range arrivals {
		file := one.setup.File
		if one.switched() {
			continue
		}
		if users[file] == nil {
			for _, site := range a.tree.Users(file) {
				if a.arrivals[site] == nil {
					a.arrivals[site] = &arrival{adoption: a, site: site}
					// One that came in earlier is copied again, since its old backend may have moved on.
					if name, _ := plainName(site); a.Session.Config.Allows(site.Rel) && slices.ContainsFunc(a.Engine.Names(), func(n state.Name) bool { return n.String() == name.String() }) {
						companions = append(companions, a.arrivals[site])
					} else {
						leftOut = append(leftOut, a.arrivals[site])
					}
				}
				users[file] = append(users[file], a.arrivals[site])
			}
		}
		if !slices.Contains(users[file], one) {
			users[file] = append(users[file], one)
		}
	}
	a.bringIn(companions)
	parallel.Each(leftOut, func(one *arrival) { one.err = cmp.Or(one.locate(), errLeftOut) })
	for file := range users {
		// A unit may include the file and yet get its backend elsewhere.
		users[file] = slices.DeleteFunc(users[file], func(one *arrival) bool { return one.setup != nil && one.setup.File != file })
		for _, one := range users[file] {
			if one.passedOver {
				one.err = errLeftOut
			}
		}
	}
	return users
}

var errLeftOut = errors.New("it is not adopted")

// checkSwitch fails if the site would lose a state, were its backend switched now.
func (r *arrival) checkSwitch() error {
	var err error
	if r.err != nil {
		err = r.checkLeftOut()
	} else {
		err = cmp.Or(r.checkWorkspaces(), r.checkOtherEnvironments(), r.confirm())
	}
	// After the switch nothing says where this lock is, so a kill would leave it for good.
	if held, ok := r.from.(*object); ok && err == nil {
		err = held.unlock(r.Ctx)
	}
	return err
}

func (a *adoption) switchFile(file string, users []*arrival) error {
	var obstacles []string
	for i, err := range parallel.Map(users, (*arrival).checkSwitch) {
		if err != nil {
			obstacles = append(obstacles, fmt.Sprintf("\n  %s: %s", users[i].site.Rel, a.Session.Explain(err)))
		}
	}
	for _, stack := range a.tree.Ungenerated {
		if filepath.Ext(file) == ".hcl" && filepath.Dir(file) != users[0].site.Dir {
			obstacles = append(obstacles, fmt.Sprintf("\n  %s: its units cannot be seen; run `terragrunt stack generate`", a.Short(stack)))
		}
	}
	if len(obstacles) > 0 {
		text := strings.Join(obstacles[:min(maxListed, len(obstacles))], "")
		if len(obstacles) > maxListed {
			text += fmt.Sprintf("\n  and %d more", len(obstacles)-maxListed)
		}
		return fmt.Errorf("switching it could make a state read as empty.%s\nFix that and run this command again, which also copies whatever has changed meanwhile", text)
	}
	if err := a.Ctx.Err(); err != nil {
		return err
	}
	if err := users[0].site.Switch(a.Ctx, tfmodule.Pillion()); err != nil {
		return err
	}
	a.Changed(file)
	for _, one := range users {
		one.justSwitched = true
	}
	return nil
}

// check reads the configuration again, to see that the switch has taken.
func (r *arrival) check() error {
	if !r.justSwitched && r.setup.Encryption == "" {
		return nil
	}
	r.site.Forget()
	now, err := r.site.Setup(r.Ctx)
	switch {
	case err != nil:
		return err
	case now.Backend != nil && !now.Backend.IsPillion():
		return fmt.Errorf("it still gets the %s backend, from %s; make that `backend \"http\" {}` by hand", now.Backend.Type, r.Short(now.File))
	case r.err == nil && (now.Encryption != "" || strings.Contains(os.Getenv("TF_ENCRYPTION"), "state")):
		r.Note("%s may still have OpenTofu's state encryption, which a run refuses; remove `state` from its `encryption` block and from TF_ENCRYPTION", r.site.Rel)
	}
	return nil
}

// clean removes what would still lead to the old backend.
func (r *arrival) clean() error {
	r.listLocalPlaintext()
	if r.justSwitched || r.setup.Stale {
		return r.site.Clean()
	}
	return nil
}

// retire takes the old state's encryption out of the module, and renames its local files.
func (r *arrival) retire() error {
	if r.err != nil {
		return nil // it was left out
	}
	if r.setup.ReadsOtherStates && !r.switched() {
		r.Note("%s has a terraform_remote_state, which goes on reading an old copy until it has `backend = \"http\"` and `config = { username = \"%s/NAME\" }`", r.site.Rel, r.Engine.Name())
	}
	sources := r.siblings
	if r.from != nil && !r.empty {
		sources = append(sources, r.from)
	}
	for _, from := range sources {
		place := from.String() + ", with its earlier versions"
		if file, local := from.(*localFile); local {
			renamed, err := file.retire(r.Ctx)
			if err != nil {
				return err
			}
			place = r.Short(renamed)
			if _, err := os.Stat(file.String() + ".backup"); err == nil {
				r.Plaintext(r.Short(file.String() + ".backup"))
			}
		}
		r.Plaintext(place)
	}
	changed, err := r.site.DropEncryption(r.Ctx)
	for _, file := range changed {
		r.Changed(file)
	}
	return err
}

// listLocalPlaintext finds the state files and backups in the site's directory, its workspaces and its cache.
func (r *arrival) listLocalPlaintext() {
	_ = filepath.WalkDir(r.site.Dir, func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
		case entry.IsDir() && filepath.Dir(path) == r.site.Dir && entry.Name() != stateFile+".d" && entry.Name() != checkout.CacheDir,
			entry.Name() == ".terraform":
			return filepath.SkipDir
		case checkout.IsStateFile(entry) && !strings.HasPrefix(entry.Name(), "."):
			if info, err := entry.Info(); err == nil && info.Size() > 0 {
				r.Plaintext(r.Short(path))
			}
		}
		return nil
	})
}
