package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/pillion-iac/pillion/internal/broker/doctor"
	"github.com/pillion-iac/pillion/internal/broker/tool"
	"github.com/pillion-iac/pillion/internal/console"
)

func (a *app) doctorCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor ENV",
		Short: "Try each step of a run, and say how to fix what fails",
		Long: `Doctor checks the token, the rule, each login, the store, each key and secret, the backends of the
modules that ENV covers, the tools, and what the repository holds. It changes no state and
prints no secret. It exits with 1 if a check failed; a warning does not count.`,
		Args: takes(1, 1), ValidArgsFunction: a.environments,
	}
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		var checks []doctor.Check
		opts, err := a.sessionOptions(args[0], "")
		if err == nil {
			checks, err = doctor.Examine(cmd.Context(), doctor.Options{
				Session: opts, Command: describe(cmd), Recognizers: tool.As[doctor.Recognizer](a.tools),
				Examiners: slices.Concat(tool.As[doctor.Examiner](a.tools), tool.As[doctor.Examiner](a.wrappers)),
			})
		}
		if err != nil {
			checks = []doctor.Check{{Topic: "configuration", Status: doctor.Failed, Detail: err.Error(), Fix: "correct that; docs/configuration.md lists every setting"}}
		}
		if err := printChecks(checks, *asJSON); err != nil {
			return err
		}
		if failures := doctor.Failures(checks); failures > 0 {
			return fmt.Errorf("%s failed", count(failures, "check"))
		}
		return nil
	}
	return cmd
}

func printChecks(checks []doctor.Check, asJSON bool) error {
	if asJSON {
		return printJSON(checks)
	}
	const margin = "\n         "
	var out strings.Builder
	for _, check := range checks {
		status, text := string(check.Status), strings.TrimSpace(check.Topic+" "+check.Subject)+": "+check.Detail
		if check.Status == doctor.Failed {
			status = strings.ToUpper(status)
		}
		if check.Fix != "" {
			text += "\nfix: " + check.Fix
		}
		fmt.Fprintf(&out, "%-8s %s\n", status, strings.ReplaceAll(console.Printable(text), "\n", margin+"| "))
	}
	_, err := fmt.Print(out.String())
	return err
}
