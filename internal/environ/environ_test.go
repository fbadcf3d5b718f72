package environ_test

import (
	"slices"
	"testing"

	"github.com/pillion-iac/pillion/internal/environ"
)

func TestOnlyAFinalStarIsAPattern(t *testing.T) {
	patterns := environ.Patterns{"EXACT", "OPEN_*", "A*B"}
	for name, want := range map[string]bool{"EXACT": true, "EXACTLY": false, "exact": false, "OPEN_": true, "OPEN_X": true, "OPEN": false, "AXB": false, "": false} {
		if patterns.Match(name) != want {
			t.Errorf("%q: want %v", name, want)
		}
	}
}

func TestApply(t *testing.T) {
	before := []string{"A_1=x", "KEPT=A_1=y", "B=1", "B=2"}
	for _, c := range []struct {
		change environ.Change
		want   []string
	}{
		{environ.Change{}, before},
		{environ.Unset("A_*", "B"), []string{"KEPT=A_1=y"}},
		{environ.Set("B", ""), []string{"A_1=x", "KEPT=A_1=y", "B="}},
		{environ.Change{Unset: environ.Patterns{"*"}, Set: map[string]string{"Z": "1", "A_1": "a=b"}}, []string{"A_1=a=b", "Z=1"}},
	} {
		given := slices.Clone(before)
		if got := c.change.Apply(given); !slices.Equal(got, c.want) {
			t.Errorf("%v: got %q, want %q", c.change, got, c.want)
		}
		if !slices.Equal(given, before) {
			t.Errorf("%v changed its argument to %q", c.change, given)
		}
	}
}

// To os/exec, a nil list means this process's whole environment.
func TestRemovingEveryVariableDoesNotGiveNil(t *testing.T) {
	if got := environ.Unset("*").Apply([]string{"A=1"}); got == nil || len(got) > 0 {
		t.Errorf("got %#v", got)
	}
}
