package pulumi

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/pillion-iac/pillion/broker"
	"github.com/pillion-iac/pillion/envelope"
	"github.com/pillion-iac/pillion/internal/broker/migrate"
	"github.com/pillion-iac/pillion/internal/broker/run"
	"github.com/pillion-iac/pillion/internal/broker/state"
	"github.com/pillion-iac/pillion/internal/broker/tool/pulumi/endpoint"
	"github.com/pillion-iac/pillion/internal/shell"
)

type adoption struct {
	mover
	migrate.AdoptOptions
	dirs []string
}

func (Tool) Adopter(a *migrate.Adoption) (migrate.Adopter, error) {
	dirs, err := projectDirs(a.Session.File.Dir)
	return &adoption{mover{a.Move}, a.AdoptOptions, dirs}, err
}

func (a *adoption) Dirs() []string { return a.dirs }

type oldProject struct {
	*adoption
	*project
	site migrate.Site
	// backend is the URL, and place is what may be printed of it.
	backend, place string
}

type listedStack struct {
	Name             string
	UpdateInProgress bool
}

func (a *adoption) Adopt(sites []migrate.Site) {
	for _, site := range sites {
		p := &oldProject{adoption: a, site: site}
		stacks, err := p.chooseStacks()
		if err != nil {
			a.Problem(fmt.Errorf("%s: %w", site.Rel, err))
		}
		for _, stack := range stacks {
			if err := p.adoptStack(stack); err != nil {
				a.Problem(fmt.Errorf("%s: stack %s: %w", site.Rel, stack.Name, err))
			}
		}
	}
}

// ask runs Pulumi against the old backend.
func (p *oldProject) ask(args ...string) ([]byte, error) {
	env := quiet()
	if p.backend != "" {
		env.Set["PULUMI_BACKEND_URL"] = p.backend
	}
	return p.Programs.Output(p.Ctx, run.Call{Program: "pulumi", Dir: p.site.Dir, Args: append(args, "--non-interactive"), Env: env})
}

func (p *oldProject) askJSON(value any, args ...string) error {
	text, err := p.ask(append(args, "--json")...)
	if err != nil {
		return err
	}
	return json.Unmarshal(text, value)
}

// chooseStacks returns those that were named, or else the one that is named as the environment is.
// A stack of another name may be another environment's, even if it is the only one.
func (p *oldProject) chooseStacks() (chosen []listedStack, err error) {
	if p.State != "" {
		return nil, errors.New("--state names the state of a module or unit, and a stack keeps its own name; leave it out")
	}
	if p.project, err = findProject(p.site.Dir); err != nil {
		return nil, err
	}
	p.backend = p.From
	if p.backend == "" && strings.Contains(p.Session.Config.MigrateFrom, "/.pulumi/") {
		template, err := migrate.OldAddress(p.Session.File, p.Session.Config, migrate.NamePlaceholder)
		if err != nil {
			return nil, err
		}
		template.Key, _, _ = strings.Cut("/"+template.Key, "/.pulumi/")
		template.Key = strings.TrimPrefix(template.Key, "/")
		p.backend = backend{template}.url()
	}
	if p.backend == "" {
		var current struct{ URL string }
		if err := p.askJSON(&current, "whoami"); err != nil {
			return nil, fmt.Errorf("cannot tell which backend it is in; name that with --from: %w", err)
		}
		p.backend = current.URL
	}
	p.place, _, _ = strings.Cut(p.backend, "?")
	if scheme, rest, _ := strings.Cut(p.place, "://"); scheme != "file" {
		p.place = scheme + "://" + rest[strings.LastIndex(rest, "@")+1:]
	}
	var all []listedStack
	if err := p.askJSON(&all, "stack", "ls"); err != nil {
		return nil, err
	}
	var names []string
	for _, stack := range all {
		names = append(names, path.Base(stack.Name))
	}
	if len(all) == 0 {
		return nil, fmt.Errorf("%s has no stack of the project %s; name its backend with --from", p.place, p.Name)
	}
	wanted := p.Stacks
	if len(wanted) == 0 {
		wanted = []string{p.Engine.Name()}
	}
	for _, name := range wanted {
		if !slices.Contains(names, name) {
			return nil, fmt.Errorf("%s has no stack %q; if one of %q belongs to environment %q, name it with --stack", p.place, name, names, p.Engine.Name())
		}
	}
	for i, stack := range all {
		if slices.Contains(wanted, names[i]) {
			chosen = append(chosen, stack)
		} else if file, _ := p.stackFile(names[i]); file.provider() != endpoint.Provider {
			p.Note("the stack %s of %s stays in %s; move it with `pillion adopt ENV %s --stack %s`", names[i], p.site.Rel, p.place, shell.Quote(p.site.Rel), shell.Quote(names[i]))
		}
	}
	return chosen, nil
}

// export reads a stack as the checkpoint that a self-managed backend would keep. Its secrets stay encrypted.
func (p *oldProject) export(stack string) (checkpoint, error) {
	text, err := p.ask("stack", "export", "--stack="+stack)
	if err != nil {
		return checkpoint{}, err
	}
	var whole map[string]any
	var exported struct{ Deployment json.RawMessage }
	if json.Unmarshal(text, &whole) != nil || json.Unmarshal(text, &exported) != nil || exported.Deployment == nil {
		return checkpoint{}, errors.New("`pulumi stack export` printed something other than a stack")
	}
	delete(whole, "deployment")
	whole["checkpoint"] = struct {
		Stack  string          `json:"stack"`
		Latest json.RawMessage `json:"latest"`
	}{path.Join("organization", p.Name, path.Base(stack)), exported.Deployment}
	if text, err = json.Marshal(whole); err != nil {
		return checkpoint{}, err
	}
	return checkpointOf(envelope.NewContent(text))
}

func (p *oldProject) adoptStack(listed listedStack) error {
	stack := path.Base(listed.Name)
	name := endpoint.StateName(p.Instance, p.Name+"/"+stack)
	if listed.UpdateInProgress {
		return errors.New("it is being updated; try again when that has ended")
	}
	place := p.place
	old, err := parseBackend(p.backend, p.site.Dir)
	if err == nil {
		place, err = old.at("stacks", p.Name, stack+".json").String(), p.lockStack(old, name)
	}
	if err != nil && !errors.Is(err, migrate.ErrNotBucket) { // a service has no lock that another program can take
		return err
	}
	found, err := p.export(listed.Name)
	switch {
	case err != nil:
		return err
	case len(found.latest.Resources) == 0 && !p.New:
		return fmt.Errorf("it is empty in %s; check the backend or, if it was never deployed, pass --new", p.place)
	case found.provider() == "service":
		return errors.New("its secrets are under Pulumi Cloud's own key, which opens them only there; first run `pulumi stack change-secrets-provider passphrase` there")
	}
	copied, err := p.CopyIn(name, found.content, func(held migrate.Held) (bool, error) { return p.replaces(name, place, held, found) })
	if err != nil {
		return err
	}
	if again, err := p.export(listed.Name); err != nil || !again.equals(found) {
		return cmp.Or(err, errors.New("it was updated while it was being copied; run this command again"))
	}
	if err := p.takeSecrets(name, stack); err != nil {
		return fmt.Errorf("it is copied, but its secrets are still under the old provider; run this command again with that provider's passphrase or credentials: %w", err)
	}
	p.Moved(migrate.Moved{Name: name, Place: p.Short(place), Summary: broker.Summary{Resources: len(found.latest.Resources)}, Copied: copied})
	p.Plaintext(p.Short(place) + ", with the stack's .bak, history and backups")
	return nil
}

// replaces reports whether found, from place, is to follow what the environment holds. It fails if both have moved on.
func (p *oldProject) replaces(name state.Name, place string, held migrate.Held, found checkpoint) (bool, error) {
	if held.EjectedTo == place {
		return true, nil
	}
	if held.EjectedTo != "" {
		return false, fmt.Errorf("it was ejected to %s; name that backend with --from", held.EjectedTo)
	}
	stored, err := checkpointOf(held.Content)
	if err != nil || stored.equals(found) {
		return false, err
	}
	// A checkpoint has no serial, so only the last adoption can tell which of the two has moved on.
	last, adopted, err := p.lastCheckpoint(name, func(s state.Snapshot, _ checkpoint) bool { return s.LockID == p.LockID(name) })
	switch {
	case err != nil || adopted && last.equals(found):
		return false, err
	case adopted && last.equals(stored):
		return true, nil
	}
	return false, fmt.Errorf("the environment already has a different state %q, and neither was changed. To keep both, pass --instance; to take the old backend's, first run `%s`",
		name, shell.Pillion("state rm", p.Engine.Name(), name.String()))
}

// takeSecrets puts the secrets of a stored stack, and last those of its file, under the environment's keys.
func (p *oldProject) takeSecrets(name state.Name, stack string) error {
	stored, err := p.read(name)
	if err != nil {
		return err
	}
	file, err := p.stackFile(stack)
	switch {
	case err != nil || file.provider() == endpoint.Provider && stored.provider() == endpoint.Provider:
		return err
	case isRealVault(stored.provider()):
		p.Note("the secrets of %s stay under %s, since Pulumi cannot reach two Vaults at once", name, stored.provider())
		return nil
	}
	return p.changeProvider(name, stored, file, endpoint.Provider)
}
