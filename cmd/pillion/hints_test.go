package main

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/pillion-iac/pillion/internal/broker/state"
	"github.com/pillion-iac/pillion/internal/test/must"
)

func TestEachPartOfAnErrorIsFollowedByACommandThatIsSafeToPaste(t *testing.T) {
	err := errors.Join(
		fmt.Errorf("first: %w", state.Errorf(state.ErrLockKept, "prod", "it's; rm", "the lock is kept")),
		errors.New("second"),
		state.Errorf(state.ErrNoVersion, "prod", "--force", "third"),
	)
	must.Equal(t, strings.Split(explain(err), "\n"), []string{
		"first: the lock is kept", "Release the lock with `pillion state unlock prod 'it'\\''s; rm'`.",
		"second",
		"third", "See `pillion state history -- prod --force`.",
	})
}

func TestEveryHintNamesACommandThatExists(t *testing.T) {
	for _, hint := range hints {
		for _, match := range regexp.MustCompile("`pillion ([^`]*)`").FindAllStringSubmatch(hint, -1) {
			cmd, rest, err := newRoot(builtIn()).Find(strings.Fields(match[1]))
			if err != nil || cmd.HasSubCommands() || cmd.ParseFlags(rest) != nil {
				t.Errorf("there is no %s", match[0])
			}
		}
	}
}
