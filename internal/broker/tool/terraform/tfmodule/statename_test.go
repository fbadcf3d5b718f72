package tfmodule_test

import (
	"errors"
	"testing"

	"github.com/pillion-iac/pillion/internal/broker/tool/terraform/tfmodule"
)

func TestStateName(t *testing.T) {
	for dir, want := range map[string]string{".": "root", "live/app": "live/app", "live/root": "live/root", "root": "", "../other": "", "": ""} {
		name, err := tfmodule.StateName(dir)
		if name != want || errors.Is(err, tfmodule.ErrNoName) != (want == "") {
			t.Errorf("%q: got %q, %v", dir, name, err)
		}
	}
}
