package move_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/pillion-iac/pillion/broker"
	"github.com/pillion-iac/pillion/internal/broker/migrate"
	"github.com/pillion-iac/pillion/internal/broker/state"
	"github.com/pillion-iac/pillion/internal/broker/tool/terraform"
	"github.com/pillion-iac/pillion/internal/broker/tool/terraform/tfmodule"
	"github.com/pillion-iac/pillion/internal/test/must"
	"github.com/pillion-iac/pillion/internal/test/rig/sessionrig"
)

func stateText(lineage string, serial int) string {
	return fmt.Sprintf(`{"version":4,"terraform_version":"1.9.0","serial":%d,"lineage":%q,"outputs":{"n":{"value":%[1]d,"type":"number"}},"resources":[]}`, serial, lineage)
}

var app = state.Name{Kind: tfmodule.Kind, Path: "app"}

// A checkout has the module app, whose local state is at serial 5.
type checkout struct {
	*sessionrig.Project
	t *testing.T
}

func newCheckout(t *testing.T) checkout {
	c := checkout{sessionrig.New(t, sessionrig.Dev), t}
	c.Formats = []broker.Format{terraform.Tool{}}
	c.Write("app/main.tf", "")
	c.Write("app/terraform.tfstate", stateText("a", 5))
	t.Chdir(c.Dir)
	return c
}

func (c checkout) adopt(opts migrate.AdoptOptions) (migrate.Report, error) {
	session := c.Open("dev", "")
	report, err := migrate.Adopt(c.t.Context(), session, session.Begin("adopt"), []migrate.Tool{terraform.Tool{}}, opts)
	return report, errors.Join(append(report.Problems, err)...)
}

func (c checkout) eject(opts migrate.EjectOptions) error {
	session := c.Open("dev", "")
	report, err := migrate.Eject(c.t.Context(), session, session.Begin("eject"), []migrate.Tool{terraform.Tool{}}, opts)
	return errors.Join(append(report.Problems, err)...)
}

func TestALocalStateGoesInAndOutByteForByte(t *testing.T) {
	c := newCheckout(t)
	must.Equal(t, must.Get(c.adopt(migrate.AdoptOptions{})).Plaintext, []string{"app/terraform.tfstate.adopted"})
	must.Equal(t, c.Get("dev", app), stateText("a", 5))
	must.Equal(t, c.Read("app/backend.tf"), tfmodule.BackendBlock)
	must.Do(t, c.eject(migrate.EjectOptions{To: "file://out"}))
	must.Equal(t, c.Read("out/app/terraform.tfstate"), stateText("a", 5))
	must.Say(t, c.Read("app/backend.tf"), `backend "local"`, `"../out/app/terraform.tfstate"`)

	c.Write("out/app/terraform.tfstate", stateText("a", 6))
	must.Get(c.adopt(migrate.AdoptOptions{}))
	must.Equal(t, c.Get("dev", app), stateText("a", 6))
}

func TestNeitherDirectionOverwritesADifferentState(t *testing.T) {
	c := newCheckout(t)
	c.Put("dev", app, stateText("b", 9))
	_, err := c.adopt(migrate.AdoptOptions{})
	must.Fail(t, err, "already has a different state", "lineage b, serial 9", "lineage a, serial 5")
	must.Fail(t, c.eject(migrate.EjectOptions{To: "file://."}), "holds a different state")
	must.Equal(t, c.Get("dev", app)+c.Read("app/terraform.tfstate")+c.Read("app/backend.tf"), stateText("b", 9)+stateText("a", 5))
}

func TestABackendIsNotSwitchedWhileAWorkspaceWouldStayBehind(t *testing.T) {
	c := newCheckout(t)
	c.Write("app/terraform.tfstate.d/staging/terraform.tfstate", stateText("s", 3))
	_, err := c.adopt(migrate.AdoptOptions{})
	must.Fail(t, err, "other workspaces (staging)")
	must.Equal(t, c.Read("app/backend.tf"), "")
	must.Get(c.adopt(migrate.AdoptOptions{Workspace: "staging", Instance: "staging"}))
	must.Equal(t, c.Get("dev", state.Name{Instance: "staging", Path: "app"}), stateText("s", 3))
	must.Equal(t, c.Read("app/backend.tf"), tfmodule.BackendBlock)
}

func TestAMissingStateIsNotTakenForANewModule(t *testing.T) {
	c := newCheckout(t)
	c.Write("other/main.tf", "terraform {\n  backend \"local\" { path = \"mistyped.tfstate\" }\n}\n")
	_, err := c.adopt(migrate.AdoptOptions{Dirs: []string{"other"}})
	must.Fail(t, err, "there is no state at other/mistyped.tfstate", "--new")
	must.Get(c.adopt(migrate.AdoptOptions{Dirs: []string{"other"}, New: true}))
	must.Say(t, c.Read("other/main.tf"), `backend "http"`)
}

func TestTwoModulesWithOneStateAreBothRefused(t *testing.T) {
	c := newCheckout(t)
	c.Write("twin/main.tf", "terraform {\n  backend \"local\" { path = \"../app/terraform.tfstate\" }\n}\n")
	_, err := c.adopt(migrate.AdoptOptions{})
	must.Fail(t, err, "app: twin has the same state", "twin: app has the same state")
	must.Equal(t, len(c.Engine("dev").Names()), 0)
}
