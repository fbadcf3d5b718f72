package broker_test

import (
	"fmt"
	"testing"

	"github.com/pillion-iac/pillion/broker"
	"github.com/pillion-iac/pillion/envelope"
	"github.com/pillion-iac/pillion/internal/broker/state"
	"github.com/pillion-iac/pillion/internal/broker/tool/terraform"
	"github.com/pillion-iac/pillion/internal/broker/tool/terraform/tfmodule"
	"github.com/pillion-iac/pillion/internal/test/must"
	"github.com/pillion-iac/pillion/internal/test/rig/sessionrig"
	"github.com/pillion-iac/pillion/internal/test/toy"
)

func withBothFormats(t *testing.T) *broker.Session {
	p := sessionrig.New(t, sessionrig.Dev)
	p.Formats = append(p.Formats, terraform.Tool{})
	return p.Open("dev", "")
}

func terraformState(lineage string, serial int) *envelope.Content {
	return envelope.NewContent(fmt.Appendf(nil, `{"version":4,"terraform_version":"1.9.0","serial":%d,"lineage":%q,"resources":[]}`, serial, lineage))
}

func TestAStatesKindIsStoredOrElseReadFromItsContent(t *testing.T) {
	session := withBothFormats(t)
	asToy, asTerraform := envelope.NewContent([]byte("toy x")), terraformState("a", 1)
	for _, c := range []struct {
		name    state.Name
		content *envelope.Content
		want    state.Name
	}{
		{state.Name{Path: "toys/app"}, asToy, toy.Name("app")},
		{state.Name{Path: "mr-1/toys/app"}, asToy, state.Name{Kind: toy.Kind, Instance: "mr-1", Path: "toys/app"}},
		// A name that only looks like a toy's.
		{state.Name{Path: "infra/toys/app"}, asTerraform, state.Name{Kind: tfmodule.Kind, Path: "infra/toys/app"}},
	} {
		got, _, err := session.Identify(c.name, c.content)
		must.Do(t, err)
		must.Equal(t, got, c.want)
	}
	_, _, err := session.Identify(toy.Name("app"), asTerraform)
	must.Fail(t, err, "not a toy's state")
	_, _, err = session.Identify(state.Name{Kind: "later", Path: "x"}, asToy)
	must.Fail(t, err, "belongs to later", "newer one")
}

func TestAToolsPrefixIsKeptForIt(t *testing.T) {
	session := withBothFormats(t)
	must.Be(t, session.CheckName(state.Name{Kind: tfmodule.Kind, Path: "toys/app"}), broker.ErrReservedName)
	must.Do(t, session.CheckName(toy.Name("app")))
	must.Fail(t, session.CheckInstance("toys"), "cannot name an instance")
	must.Fail(t, session.CheckInstance("a/b"), "cannot name an instance")
	must.Do(t, session.CheckInstance("mr-42"))
}

func TestAPushMustFollowFromTheStoredState(t *testing.T) {
	session := withBothFormats(t)
	run, engine, name := session.Begin("test"), must.Get(session.Engine()), state.Name{Path: "app"}
	push := func(lineage string, serial int, force bool) error {
		_, err := run.Push(t.Context(), engine, name, broker.Upload{Content: terraformState(lineage, serial)}, force)
		return err
	}
	must.Do(t, push("a", 5, false))
	must.Be(t, push("a", 4, false), broker.ErrDiverged)
	must.Be(t, push("b", 6, false), broker.ErrDiverged)
	must.Do(t, push("a", 6, false))
	must.Do(t, push("b", 1, true))
	must.Equal(t, len(must.Get(engine.History(t.Context(), name))), 3)
	must.Equal(t, engine.Lookup("app").Kind, tfmodule.Kind)
}

func TestASealedFileIsPushedOnlyWhereItBelongs(t *testing.T) {
	p := sessionrig.New(t, withShared)
	seal := func(environment, kind string) []byte {
		sealer := must.Get(p.Engine(environment).Sealer(kind, "toys/app", "unsaved", nil))
		return must.Get(sealer.Seal(envelope.NewContent([]byte("toy x"))))
	}
	open := func(dir string, sealed []byte, force bool) error {
		_, err := broker.OpenUpload(t.Context(), p.Engine("dev"), toy.Name(dir), sealed, force)
		return err
	}
	must.Do(t, open("app", seal("dev", state.ObjectState), false))
	must.Be(t, open("other", seal("dev", state.ObjectState), false), broker.ErrUntrusted)
	must.Do(t, open("other", seal("dev", state.ObjectState), true))
	must.Fail(t, open("app", seal("shared", state.ObjectState), true), "another environment")
	must.Fail(t, open("app", seal("dev", state.ObjectPlan), true), "not a state")
}
