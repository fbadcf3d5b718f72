package main

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/pillion-iac/pillion/internal/broker/config"
	"github.com/pillion-iac/pillion/internal/console"
	"github.com/pillion-iac/pillion/internal/files"
	"github.com/pillion-iac/pillion/internal/shell"
	"github.com/pillion-iac/pillion/providers"
)

func (a *app) initCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "init [ENV...]",
		Short: "Set up the configuration, the backend block and each environment's store",
		Long: `Init writes pillion.yaml if there is none, and the backend block for a module that has no
backend and no state. It creates each environment in its store, after proving that
the store honours conditional writes and that each key gives back what it wraps.
It is safe to run again.`,
		Args: takes(0, math.MaxInt), ValidArgsFunction: a.environments,
	}
	moved := cmd.Flags().Bool("moved", false, "accept an environment that was copied to another store, renamed, or given other locks")
	force := cmd.Flags().Bool("force", false, "with --moved: the former locks are gone for good, and each state's head will be repaired")
	cmd.RunE = func(cmd *cobra.Command, names []string) error {
		if *force && !*moved {
			return usageError(cmd, "--force goes with --moved")
		}
		if *moved {
			if len(names) == 0 {
				return usageError(cmd, "name the environment that has moved")
			}
			return eachEnvironment(names, func(name string) error {
				return a.audited(cmd, name, config.Write, func(t task) error { return relocate(t, *force) })
			})
		}
		file, err := a.configOrNew(names)
		if err != nil {
			return err
		}
		if len(names) == 0 {
			names = file.Names()
		}
		if err := eachEnvironment(names, func(name string) error { return a.audited(cmd, name, config.Write, create) }); err != nil {
			return err
		}
		if !slices.ContainsFunc(names, func(name string) bool { return file.Environments[name].State != "" }) {
			return nil
		}
		errs := []error{files.HideFromGit(filepath.Join(file.Dir, files.OwnDir))} // an earlier release left that to the user
		here, _ := filepath.Abs(".")                                              // it only picks the environment that the next step names
		here, _ = filepath.Rel(file.Dir, files.Real(here))
		covering := max(0, slices.IndexFunc(names, func(name string) bool { return file.Environments[name].Allows(here) }))
		for _, one := range a.tools {
			errs = append(errs, one.Init(".", names[covering]))
		}
		return errors.Join(errs...)
	}
	return cmd
}

func (a *app) configOrNew(names []string) (*config.File, error) {
	file, err := a.config()
	path := cmp.Or(a.configPath, os.Getenv("PILLION_CONFIG"))
	if _, statErr := os.Stat(path); path != "" && errors.Is(statErr, os.ErrNotExist) {
		err = config.ErrNoConfig
	}
	if !errors.Is(err, config.ErrNoConfig) {
		return file, err
	}
	if path, err = a.writeConfig(path, names); err != nil {
		return nil, err
	}
	console.Say("wrote %s", path)
	return a.config()
}

func create(t task) error {
	name := t.session.Config.Name
	if !t.session.HasState() {
		console.Say("environment %s keeps no state, so there is nothing to create", name)
		return nil
	}
	created, err := t.session.Init(t.ctx)
	switch {
	case created:
		console.Say("created environment %s", name)
	case err == nil:
		console.Say("environment %s exists, and opens", name)
	}
	return err
}

func relocate(t task, force bool) error {
	name := t.session.Config.Name
	headless, err := t.session.Relocate(t.ctx, force)
	if err != nil {
		return err
	}
	console.Say("environment %s is accepted where the configuration puts it; check it with `%s`, and then retire any old copy", name, shell.Pillion("verify", name))
	if len(headless) == 0 {
		return nil
	}
	var commands []string
	for _, lost := range headless {
		commands = append(commands, shell.Pillion("state repair", name, lost.String()))
	}
	return fmt.Errorf("%s lost the head that lists its versions when `locks` changed, and cannot be read until that is rebuilt. Run:\n  %s", count(len(headless), "state"), strings.Join(commands, "\n  "))
}

const environmentText = `  %[2]s:
    # A directory and a key file need no service. For a team, use a bucket and a key service,
    # such as s3://BUCKET/%[2]s and awskms://alias/NAME.
    state: file://.pillion/%[2]s
    keys: [file://~/.config/pillion/%[1]s-%[2]s.key]
`

// writeConfig writes a configuration at path, or in the working directory if that is
// empty, with the named environments or else dev. It returns the path.
func (a *app) writeConfig(path string, environments []string) (string, error) {
	path = cmp.Or(path, config.FileName)
	absolute, err := filepath.Abs(path)
	if err != nil {
		return "", err
	}
	if len(environments) == 0 {
		environments = []string{"dev"}
	}
	text, project := "environments:\n", slug(filepath.Base(filepath.Dir(absolute)))
	for _, name := range environments {
		if !providers.IsName(name, "-_") {
			return "", fmt.Errorf("%q cannot name an environment; use letters, digits, - and _", name)
		}
		text += fmt.Sprintf(environmentText, project, name)
	}
	if err := files.Create(path, []byte(text), 0o644); err != nil {
		return "", err
	}
	if _, err := config.Load(path, a.forConfig()); err != nil {
		return "", errors.Join(err, os.Remove(path))
	}
	return path, nil
}

func slug(name string) string {
	words := strings.FieldsFunc(strings.ToLower(name), func(r rune) bool { return !providers.IsName(string(r), "") })
	return cmp.Or(strings.Join(words, "-"), "project")
}
