// Package move brings the states of modules and units in from their backends, and takes them out again.
package move

import (
	"fmt"
	"slices"
	"time"

	"github.com/pillion-iac/pillion/internal/broker/migrate"
	"github.com/pillion-iac/pillion/internal/broker/state"
	"github.com/pillion-iac/pillion/internal/broker/tool/terraform/checkout"
	"github.com/pillion-iac/pillion/internal/broker/tool/terraform/tfmodule"
	"github.com/pillion-iac/pillion/internal/parallel"
	"github.com/pillion-iac/pillion/providers"
)

// A mover holds what adopting and ejecting share.
type mover struct {
	*migrate.Move
	tree     *checkout.Tree
	listings parallel.Cache[string, []providers.Entry] // the folders that have been listed for workspaces
}

func newMover(m *migrate.Move) (*mover, error) {
	tree, err := checkout.Scan(m.Ctx, m.Session.File.Dir, m.Programs)
	return &mover{Move: m, tree: tree}, err
}

// lockOutside locks a state's place in the other backend until the move ends.
func (m *mover) lockOutside(place source, name state.Name) error {
	m.AtEnd(place.unlock)
	return place.lock(m.Ctx, lockInfo{ID: m.LockID(name), Operation: "pillion " + m.Operation, Who: m.Session.Grant.Who.String(), Created: time.Now().UTC()})
}

type adoption struct {
	*mover
	migrate.AdoptOptions
	arrivals map[*checkout.Site]*arrival // each module and unit that has been looked at
}

// NewAdopter reads the checkout.
func NewAdopter(a *migrate.Adoption) (migrate.Adopter, error) {
	m, err := newMover(a.Move)
	return &adoption{m, a.AdoptOptions, map[*checkout.Site]*arrival{}}, err
}

func (a *adoption) Dirs() (dirs []string) {
	for _, site := range a.tree.Sites {
		dirs = append(dirs, site.Dir)
	}
	return dirs
}

// Adopt moves the states in, and then switches the backends of those that it is safe to.
func (a *adoption) Adopt(chosen []migrate.Site) {
	var arrivals []*arrival
	for _, site := range a.tree.Sites {
		if i := slices.IndexFunc(chosen, func(c migrate.Site) bool { return c.Dir == site.Dir }); i >= 0 {
			a.arrivals[site] = &arrival{adoption: a, site: site, named: chosen[i].Named, chosen: true}
			arrivals = append(arrivals, a.arrivals[site])
		}
	}
	a.bringIn(arrivals)
	a.switchBackends(arrivals)
}

// plainName returns the name that a site's state has with no --state or --instance.
func plainName(site *checkout.Site) (state.Name, error) {
	path, err := tfmodule.StateName(site.Rel)
	return state.Name{Kind: tfmodule.Kind, Path: path, Directory: true}, err
}

// bringIn copies the states in, side by side. It leaves each old backend locked.
func (a *adoption) bringIn(arrivals []*arrival) {
	parallel.Each(arrivals, func(one *arrival) { one.err = one.locate() })
	claimed := map[string]*arrival{}
	for _, one := range a.arrivals {
		if one.err != nil || one.place == "" {
			continue
		}
		if other := claimed[one.place]; other != nil {
			for _, pair := range [][2]*arrival{{one, other}, {other, one}} {
				pair[0].err = fmt.Errorf("%s has the same state, at %s, and two copies would fight over its resources; give each a state of its own, or adopt only one", pair[1].site.Rel, one.place)
			}
		}
		claimed[one.place] = one
	}
	parallel.Each(arrivals, func(one *arrival) {
		if one.err == nil && !one.passedOver {
			one.err = one.copyIn()
		}
		if one.err != nil {
			a.Problem(fmt.Errorf("%s: %w", one.site.Rel, one.err))
		}
	})
}
