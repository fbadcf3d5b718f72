package shell_test

import (
	"os/exec"
	"testing"

	"github.com/pillion-iac/pillion/internal/shell"
)

func TestCommandsAreSafeToPaste(t *testing.T) {
	for _, word := range []string{"plain", "", "two words", "it's", "$HOME", "a;b", "*", "~", `a\b"`, "a b c", "a\nb", "`id`", "é", "a$(id)b"} {
		out, err := exec.Command("sh", "-c", "printf '<%s>' "+shell.Quote(word)).Output()
		if err != nil || string(out) != "<"+word+">" {
			t.Errorf("%q reaches a program as %s (%v)", word, out, err)
		}
	}
	if got := shell.Pillion("state rm --force", "prod", "my app"); got != "pillion state rm --force prod 'my app'" {
		t.Errorf("got %q", got)
	}
	if got := shell.Pillion("state rm", "prod", "-x"); got != "pillion state rm -- prod -x" {
		t.Errorf("got %q", got)
	}
}
