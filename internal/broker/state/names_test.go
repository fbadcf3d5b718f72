package state

import (
	"flag"
	"strings"
	"testing"

	"golang.org/x/text/unicode/norm"
	"pgregory.net/rapid"
)

func TestSegmentsAreSafeAndNeverShared(t *testing.T) {
	if flag.Lookup("rapid.seed").Value.String() == "0" {
		_ = flag.Set("rapid.seed", "1")
	}
	alike := rapid.StringOfN(rapid.RuneFrom([]rune("aA~41/.%e\u0301\u00e9\u212aKk")), 1, 4, -1)
	ends := rapid.OneOf(alike, rapid.StringN(1, 40, -1), rapid.SampledFrom([]string{"con", "CON", "com1", "~63on"}))
	rapid.Check(t, func(t *rapid.T) {
		start, owners := strings.Repeat("x", rapid.SampledFrom([]int{0, 0, 113, 177, 800}).Draw(t, "start")), map[string]string{}
		for _, end := range rapid.SliceOfN(ends, 50, 100).Draw(t, "ends") {
			given := Name{Path: start + end}
			if given.Check() != nil {
				continue
			}
			name := given.String()
			if again := (Name{Path: norm.NFD.String(name)}).String(); again != name {
				t.Fatalf("%q has the second form %q", name, again)
			}
			spelled := segment(name)
			if len(spelled) > maxSegment || windowsDevice.MatchString(spelled) || strings.Trim(spelled, "abcdefghijklmnopqrstuvwxyz0123456789_-~") != "" {
				t.Fatalf("%q is spelled %q", name, spelled)
			}
			if owner, taken := owners[spelled]; taken && owner != name {
				t.Fatalf("%q and %q share %q", owner, name, spelled)
			}
			owners[spelled] = name
			if back, ok := nameOf(spelled); ok && back != name || !ok && !strings.Contains(spelled, "~~") {
				t.Fatalf("%q comes back as %q, %t", name, back, ok)
			}
		}
	})
}
