package main

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/pillion-iac/pillion/internal/broker/config"
	"github.com/pillion-iac/pillion/internal/broker/state"
	"github.com/pillion-iac/pillion/internal/console"
	"github.com/pillion-iac/pillion/internal/parallel"
)

func (a *app) stateRemove() *cobra.Command {
	cmd := a.onState("rm ENV NAME", "Make a state read as empty; its history stays for history.days", config.Write, func(t task, engine *state.Engine, name state.Name, _ []string) error {
		return removeState(t, engine, name)
	})
	instance := cmd.Flags().String("instance", "", "in place of one state, remove all of the instance `NAME`, if they hold no resources")
	removeOne := cmd.RunE
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		switch {
		case !cmd.Flags().Changed("instance"):
			return takes(2, 2)(cmd, args)
		case *instance == "": // as from a variable that is not set
			return usageError(cmd, "--instance is empty")
		}
		return takes(1, 1)(cmd, args)
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if *instance == "" {
			return removeOne(cmd, args)
		}
		return a.inState(cmd, args[0], config.Write, func(t task, engine *state.Engine) error {
			names, err := t.session.SpentStates(t.ctx, engine, *instance)
			if err != nil {
				return err
			}
			return errors.Join(parallel.Map(names, func(name state.Name) error { return removeState(t, engine, name) })...)
		})
	}
	return cmd
}

func removeState(t task, engine *state.Engine, name state.Name) error {
	t.run.Touched(name)
	_, err := engine.Read(t.ctx, name)
	_, closed := errors.AsType[*state.MovedError](err)
	if err := engine.Remove(t.ctx, name, t.run.Holder("state rm")); err != nil {
		return err
	}
	if closed {
		console.Say("the name %s is free, and a module that uses it starts with no resources", name)
	} else {
		console.Say("state %s is removed, and no resource was destroyed; `pillion state restore` brings it back for %s", name, count(t.session.Config.History.Days, "day"))
	}
	return nil
}
