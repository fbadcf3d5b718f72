package toy

import (
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"

	"github.com/pillion-iac/pillion/envelope"
	"github.com/pillion-iac/pillion/internal/broker/migrate"
	"github.com/pillion-iac/pillion/internal/broker/state"
)

// Adopter implements migrate.Tool. Outside Pillion, a project's state is its file toy.state.
func (Tool) Adopter(a *migrate.Adoption) (migrate.Adopter, error) { return adopter{a}, nil }

type adopter struct{ *migrate.Adoption }

func (a adopter) Dirs() []string { return projects(a.Session.File.Dir) }

func (a adopter) Adopt(sites []migrate.Site) {
	for _, site := range sites {
		if err := a.adopt(site); err != nil {
			a.Problem(fmt.Errorf("%s: %w", site.Rel, err))
		}
	}
}

func (a adopter) adopt(site migrate.Site) error {
	name, old := Name(site.Rel), filepath.Join(site.Dir, "toy.state")
	text, err := os.ReadFile(old)
	if err != nil {
		return err
	}
	content := envelope.NewContent(text)
	copied, err := a.CopyIn(name, content, func(held migrate.Held) (bool, error) {
		if held.EjectedTo == "" && !migrate.Identical(held.Content, content) {
			return false, errors.New("the environment has a different state")
		}
		return held.EjectedTo != "", nil
	})
	if err != nil {
		return err
	}
	a.Moved(migrate.Moved{Name: name, Place: a.Short(old), Copied: copied})
	return os.Remove(old)
}

func (Tool) Ejector(e *migrate.Ejection) (migrate.Ejector, error) { return ejector{e}, nil }

type ejector struct{ *migrate.Ejection }

func (e ejector) Destination(name state.Name) migrate.Address {
	at := e.Template
	at.Key = path.Join(at.Key, path.Base(name.Path), "toy.state")
	return at
}

func (e ejector) Stage(d *migrate.Departure, content *envelope.Content) error {
	to, err := e.AsTool.Open(d.At)
	if err != nil {
		return err
	}
	there, err := to.Read(e.Ctx)
	if err != nil || migrate.Identical(envelope.NewContent(there), content) {
		return err
	}
	if there != nil {
		return fmt.Errorf("%s holds a different state", to)
	}
	text, err := content.Bytes()
	d.Copied = true
	return errors.Join(err, to.Write(e.Ctx, text))
}

func (ejector) Finish(*migrate.Departure) error { return nil }

func (ejector) Switch([]*migrate.Departure) {}
