package console_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/pillion-iac/pillion/internal/console"
	"github.com/pillion-iac/pillion/internal/test/must"
)

func TestPrintable(t *testing.T) {
	for text, want := range map[string]string{
		"é\tplain\n":              "é\tplain\n",
		"\x1b[2J\r\x00\u009b":     "\ufffd[2J\ufffd\ufffd\ufffd",
		"a ##vso[task.x] ##[add]": "a ## vso[task.x] ## [add]",
	} {
		if got := console.Printable(text); got != want {
			t.Errorf("%q: got %q, want %q", text, got, want)
		}
	}
}

func TestSayPrefixesEveryLine(t *testing.T) {
	stderr := os.Stderr
	defer func() { os.Stderr = stderr }()
	os.Stderr = must.Get(os.Create(filepath.Join(t.TempDir(), "stderr")))
	defer os.Stderr.Close()
	console.Say("the name is %s", "100%d\n::error::a\r::error::b")
	got := string(must.Get(os.ReadFile(os.Stderr.Name())))
	if got != "pillion: the name is 100%d\npillion: ::error::a\ufffd::error::b\n" {
		t.Errorf("got %q", got)
	}
}
