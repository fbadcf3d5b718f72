package main

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/pillion-iac/pillion/internal/broker/audit"
	"github.com/pillion-iac/pillion/internal/broker/config"
	"github.com/pillion-iac/pillion/internal/broker/state"
	"github.com/pillion-iac/pillion/internal/console"
)

func (a *app) auditCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "audit ENV",
		Short: "Show who ran what, and check each record's signature",
		Long: `Audit needs no key. It checks each record against --public-key, which "pillion keys"
prints; keep a copy of that away from the store. A TIME is a date (2027-01-31), an
RFC 3339 time, or an age (36h, 7d).`,
		Args: takes(1, 1), ValidArgsFunction: a.environments,
	}
	var filter audit.Filter
	asJSON := jsonFlag(cmd)
	publicKey := cmd.Flags().String("public-key", "", "the environment's audit `key`")
	cmd.Flags().StringVar(&filter.State, "state", "", "only runs that used the state with this `name`")
	cmd.Flags().Func("since", "only runs that started at or after this `time`", timeFlag(&filter.Since, 0))
	cmd.Flags().Func("until", "only runs that started at or before this `time`", timeFlag(&filter.Until, 24*time.Hour-time.Second))
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		session, err := a.open(cmd.Context(), args[0], config.Audit)
		if err != nil {
			return err
		}
		defer session.Close()
		storage, err := session.Storage()
		if err != nil {
			return err
		}
		stated, err := state.StatedAuditKey(cmd.Context(), storage.Options)
		if err != nil {
			return err
		}
		if *publicKey == "" {
			*publicKey = stated
			console.Say("checking against the key that the store states (%s); pass --public-key to check against your own copy", stated)
		}
		key, err := audit.ParseKey(*publicKey)
		if err != nil {
			return err
		}
		records, faults, err := audit.Read(cmd.Context(), storage.Store, key, filter)
		if err != nil {
			return err
		}
		err = printList(*asJSON, records, "STARTED WHO COMMIT COMMAND PLAN WROTE EXIT", auditRow)
		for _, fault := range faults {
			console.Say("%q: %v", fault.Key, fault.Err)
		}
		if len(faults) > 0 {
			return fmt.Errorf("%s failed the check", count(len(faults), "record"))
		}
		return err
	}
	return cmd
}

func auditRow(r audit.Record) []any {
	var plans, wrote []string
	for _, plan := range r.Plans {
		plans = append(plans, fmt.Sprintf("%.12s", plan.Digest))
	}
	for _, v := range r.Versions {
		wrote = append(wrote, fmt.Sprintf("%s@%d", v.State, v.Number))
	}
	command := r.Command
	if tools := slices.DeleteFunc(slices.Clone(r.Tools), func(tool string) bool { return tool == command }); len(tools) > 0 {
		command += " (" + strings.Join(tools, "; ") + ")"
	}
	for _, forced := range r.Forced {
		command += fmt.Sprintf(", broke the lock of %s on %s", forced.Holder, forced.State)
	}
	for _, id := range r.Missing {
		command += ", found the record " + id + " missing"
	}
	return []any{r.Started, r.Who, fmt.Sprintf("%.12s", r.Who.Commit), command, strings.Join(plans, " "), strings.Join(wrote, " "), r.ExitCode}
}

// timeFlag parses a TIME into target. A date means that much into its day, in UTC.
func timeFlag(target *time.Time, intoDay time.Duration) func(string) error {
	return func(text string) error {
		if day, err := time.Parse(time.DateOnly, text); err == nil {
			*target = day.Add(intoDay)
		} else if moment, err := time.Parse(time.RFC3339, text); err == nil {
			*target = moment
		} else if age, err := time.ParseDuration(text); err == nil {
			*target = time.Now().Add(-age)
		} else if days, err := strconv.Atoi(strings.TrimSuffix(text, "d")); err == nil && strings.HasSuffix(text, "d") {
			*target = time.Now().AddDate(0, 0, -days)
		} else {
			return fmt.Errorf("use a date (%s), an RFC 3339 time, or an age (36h, 7d)", time.Now().Format(time.DateOnly))
		}
		return nil
	}
}
