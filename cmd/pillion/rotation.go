package main

import (
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/pillion-iac/pillion/broker"
	"github.com/pillion-iac/pillion/internal/broker/config"
	"github.com/pillion-iac/pillion/internal/broker/rotate"
	"github.com/pillion-iac/pillion/internal/broker/state"
	"github.com/pillion-iac/pillion/internal/console"
)

func (a *app) rotateCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "rotate ENV...",
		Short: "Make a new data key, and seal everything again",
		Long: `Rotate makes a new data key, wraps it with the configured keys, and seals every state,
version and secret again. It can run beside live applies, and be stopped and run
again. To change keys, edit the configuration and run it without --if-due.`,
		Args: takes(1, math.MaxInt), ValidArgsFunction: a.environments,
	}
	var opts rotate.Options
	cmd.Flags().BoolVar(&opts.IfDue, "if-due", false, "only if the schedule says so, or to finish an earlier rotation; never changes the set of keys")
	cmd.Flags().BoolVar(&opts.Master, "master", false, "first ask each key's service for a new key version")
	a.identityFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, names []string) error {
		return eachEnvironment(names, func(name string) error {
			return a.audited(cmd, name, config.Rotate, func(t task) error {
				var clearBar func()
				opts.Progress, clearBar = progress("rotating " + name)
				defer clearBar()
				return t.run.Rotate(t.ctx, opts)
			})
		})
	}
	return cmd
}

func (a *app) keysCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "keys ENV", Short: "Show which keys hold what, and which can be retired",
		Args: takes(1, 1), ValidArgsFunction: a.environments,
	}
	asJSON := jsonFlag(cmd)
	check := cmd.Flags().Bool("check", false, "fail while a rotation is overdue or unfinished")
	a.identityFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return a.audited(cmd, args[0], config.Rotate, func(t task) error {
			engine, policy, err := t.session.Policy()
			if err != nil {
				return err
			}
			bar, clearBar := progress("reading")
			report, err := rotate.Inspect(t.ctx, engine, policy, bar)
			clearBar()
			if err != nil {
				return err
			}
			if err := printKeys(report, *asJSON); err != nil || !*check {
				return err
			}
			return checkKeys(report)
		})
	}
	return cmd
}

func printKeys(report *rotate.Report, asJSON bool) error {
	type keyLine struct {
		rotate.KeyLine
		Reason string `json:"reason,omitempty"`
	}
	spelled := struct {
		*rotate.Report
		Obstacles []string  `json:"obstacles,omitempty"`
		Keys      []keyLine `json:"keys"`
	}{Report: report}
	for _, obstacle := range report.Obstacles {
		spelled.Obstacles = append(spelled.Obstacles, problemText(obstacle))
	}
	for _, line := range report.Keys {
		spelled.Keys = append(spelled.Keys, keyLine{line, problemText(line.Reason)})
	}
	if asJSON {
		return printJSON(spelled)
	}
	retirable := false
	err := printList(false, spelled.Keys, "KEY VERSION OBJECTS AGE VERDICT", func(line keyLine) []any {
		retirable = retirable || line.Verdict == rotate.Retirable
		return []any{line.Key, line.Version, line.Objects, age(line.Since), strings.TrimSuffix(string(line.Verdict)+": "+line.Reason, ": ")}
	})
	due := cellText(report.NextRotation)
	if report.Overdue {
		due += " (overdue)"
	}
	fmt.Printf("\nData key:       %d, made %s\nNext rotation:  %s\nAudit key:      %s\n", report.DataKey, cellText(report.Rotated), due, report.AuditKey)
	for _, obstacle := range spelled.Obstacles {
		fmt.Printf("In the way:     %s\n", cellText(obstacle))
	}
	if retirable {
		console.Say("this covers the environment's store only: other environments, saved plans, files under .pillion/unsaved and backups may still need a key")
	}
	return err
}

func age(since time.Time) string {
	switch elapsed := time.Since(since); {
	case since.IsZero():
		return ""
	case elapsed >= 48*time.Hour:
		return fmt.Sprintf("%dd", int(elapsed.Hours())/24)
	default:
		return elapsed.Round(time.Second).String()
	}
}

func checkKeys(report *rotate.Report) error {
	switch {
	case len(report.Obstacles) > 0:
		return fmt.Errorf("%w: %w", rotate.ErrUnfinished, report.Obstacles[0])
	case report.Unfinished:
		return state.Errorf(rotate.ErrUnfinished, report.Environment, "", "%v", rotate.ErrUnfinished)
	case report.Overdue:
		return state.Errorf(broker.ErrRotationDue, report.Environment, "", "rotation is overdue")
	}
	return nil
}

func (a *app) verifyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "verify ENV", Short: "Open every stored object, and check heads, history and audit records",
		Args: takes(1, 1), ValidArgsFunction: a.environments,
	}
	asJSON := jsonFlag(cmd)
	a.identityFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return a.inState(cmd, args[0], config.Rotate, func(t task, engine *state.Engine) error {
			storage, err := t.session.Storage()
			if err != nil {
				return err
			}
			bar, clearBar := progress("verifying")
			result, err := rotate.Verify(t.ctx, engine, storage.Store, bar)
			clearBar()
			switch {
			case err != nil:
				return err
			case *asJSON:
				err = printVerification(result)
			case len(result.Problems) > 0:
				err = printList(false, result.Problems, "OBJECT PROBLEM", func(p state.Problem) []any { return []any{p.Object, problemText(p.Err)} })
			}
			if len(result.Problems) > 0 {
				return fmt.Errorf("environment %s has %s", engine.Name(), count(len(result.Problems), "problem"))
			}
			console.Say("environment %s is sound: %s and %s", engine.Name(), count(result.Objects, "object"), count(result.AuditRecords, "audit record"))
			return err
		})
	}
	return cmd
}

func printVerification(result *rotate.Verification) error {
	problems := []map[string]string{}
	for _, problem := range result.Problems {
		problems = append(problems, map[string]string{"object": problem.Object, "message": problemText(problem.Err)})
	}
	return printJSON(map[string]any{"objects": result.Objects, "audit_records": result.AuditRecords, "problems": problems})
}
