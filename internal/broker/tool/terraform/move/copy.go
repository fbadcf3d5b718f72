package move

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"reflect"

	"github.com/pillion-iac/pillion/broker"
	"github.com/pillion-iac/pillion/envelope"
	"github.com/pillion-iac/pillion/internal/broker/migrate"
	"github.com/pillion-iac/pillion/internal/broker/state"
	"github.com/pillion-iac/pillion/internal/broker/tool/terraform/checkout"
	"github.com/pillion-iac/pillion/internal/broker/tool/terraform/tfmodule"
	"github.com/pillion-iac/pillion/internal/memfile"
	"github.com/pillion-iac/pillion/internal/shell"
)

// copyIn locks the old backend, and sees to it that the environment has what is there.
func (r *arrival) copyIn() error {
	if r.from == nil {
		return r.withoutState()
	}
	if err := r.lockOutside(r.from, r.name); err != nil {
		return err
	}
	data, err := r.from.Read(r.Ctx)
	if err != nil {
		return err
	}
	r.digest = sha256.Sum256(data)
	found, exists, err := r.interpret(r.from, data)
	if err != nil {
		return err
	}
	if !exists {
		return r.withoutState()
	}
	copied, err := r.CopyIn(r.name, found.content, func(held migrate.Held) (bool, error) { return r.replaces(held, found) })
	if err == nil {
		r.Moved(migrate.Moved{Name: r.name, Place: r.Short(r.from.String()), Summary: found.Summary, Copied: copied})
	}
	return err
}

// interpret makes a state of what a source holds, and reports whether there is one.
func (r *arrival) interpret(from source, data []byte) (found document, exists bool, err error) {
	if len(bytes.TrimSpace(data)) == 0 {
		return found, false, nil
	}
	found, err = documentOf(envelope.NewContent(data))
	if errors.Is(err, tfmodule.ErrEncrypted) {
		if data, err = r.decrypt(data); err == nil {
			found, err = documentOf(envelope.NewContent(data))
		}
	}
	if err != nil {
		return found, false, fmt.Errorf("cannot read %s: %w", from, err)
	}
	return found, !found.blank(), nil
}

// decrypt has OpenTofu open a state that it has encrypted.
func (r *arrival) decrypt(data []byte) ([]byte, error) {
	if r.setup.Encryption+os.Getenv("TF_ENCRYPTION") == "" {
		return nil, errors.New("OpenTofu has encrypted it, and the module no longer says how; put its `encryption` block back, or its body in TF_ENCRYPTION")
	}
	file, err := memfile.New(stateFile, data)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	s, err := r.scratch(&tfmodule.Backend{Type: "local", Settings: tfmodule.Settings{"path": file.Path()}})
	if err != nil {
		return nil, err
	}
	return viaTool{scratch: s}.Read(r.Ctx)
}

// withoutState judges a module whose old backend has no state.
func (r *arrival) withoutState() error {
	r.empty = true
	stored, err := r.Engine.Read(r.Ctx, r.name)
	if err != nil {
		return err
	}
	where := "it has no backend but Pillion's, no local state, and no `migrate_from` says where else to look"
	if r.site.Kind == checkout.Unit {
		where += " (a backend in a downloaded module is seen only after `terragrunt init`)"
	}
	if r.from != nil {
		where = fmt.Sprintf("there is no state at %s", r.Short(r.from.String()))
	}
	switch {
	case stored.Content != nil && (r.switched() || r.New):
		found, err := documentOf(stored.Content)
		r.Moved(migrate.Moved{Name: r.name, Summary: found.Summary})
		return err
	case stored.Content != nil:
		return fmt.Errorf("%s, although the environment has a state %q; if that is this module's, pass --new to switch to it", where, r.name)
	case r.New:
		r.Note("%s is taken to be new: %s", r.site.Rel, where)
		return nil
	case !r.named && r.switched() && (r.from == nil || r.site.Kind == checkout.Module):
		r.passedOver = true
		r.Note("%s is passed over: %s", r.site.Rel, where)
		return nil
	}
	return fmt.Errorf("%s; check the backend's settings, the workspace and the credentials or, if it was never applied, pass --new", where)
}

// replaces reports whether found is to follow what the environment holds, and fails if the two are different states.
func (r *arrival) replaces(held migrate.Held, found document) (bool, error) {
	name, ejected := r.name, held.EjectedTo != ""
	// Either way nothing has been applied to this copy since it matched the one outside.
	untouched := ejected || held.LockID == r.LockID(name)
	stored, err := documentOf(held.Content)
	switch {
	case err != nil:
		return false, fmt.Errorf("the environment's state %q: %w", name, err)
	case stored.equals(found):
		return ejected, nil
	case untouched && stored.Lineage == found.Lineage && stored.Serial < found.Serial:
		return true, nil
	case !ejected:
		if known, err := onceHeld(r.Ctx, r.Engine, name, found); known || err != nil {
			return false, err
		}
	}
	return false, fmt.Errorf("the environment already has a different state %q (%s) from the one at %s (%s), and neither was changed.\n"+
		"Compare them with `%s`. To keep both, pass --state or --instance; to take the old backend's, first run `%s`",
		name, stored.describe(), r.Short(r.from.String()), found.describe(), shell.Pillion("state pull", r.Engine.Name(), name.String()), shell.Pillion("state rm", r.Engine.Name(), name.String()))
}

// confirm checks that the old backend still holds what was copied. Its lock may only have been proved free.
func (r *arrival) confirm() error {
	if r.from == nil {
		return nil
	}
	if _, indirect := r.from.(viaTool); indirect {
		if err := r.from.lock(r.Ctx, lockInfo{}); err != nil {
			return err
		}
	}
	data, err := r.from.Read(r.Ctx)
	if err != nil || sha256.Sum256(data) == r.digest {
		return err
	}
	// The tool makes up a new blank state each time that it finds none.
	if _, exists, err := r.interpret(r.from, data); r.empty && !exists {
		return err
	}
	return fmt.Errorf("%s was written while it was being copied; run this command again", r.from)
}

type document struct {
	broker.Summary
	content *envelope.Content
}

func documentOf(content *envelope.Content) (document, error) {
	summary, err := tfmodule.ReadSummary(content.Reader())
	return document{summary, content}, err
}

// substance returns what a state says of the infrastructure, by address, whichever program spelled it.
func (d document) substance() (map[string]any, error) {
	var whole struct {
		Outputs   map[string]struct{ Value any }
		Resources []struct {
			Module, Mode, Type, Name string
			Instances                []struct {
				Key             any `json:"index_key"`
				Deposed, Status string
				Attributes      any
			}
		}
	}
	decoder := json.NewDecoder(d.content.Reader())
	decoder.UseNumber()
	err := decoder.Decode(&whole)
	facts := map[string]any{}
	for name, output := range whole.Outputs {
		facts[name] = output.Value
	}
	for _, r := range whole.Resources {
		for _, instance := range r.Instances {
			facts[fmt.Sprintf("%q", []any{r.Module, r.Mode, r.Type, r.Name, instance.Key, instance.Deposed, instance.Status})] = instance.Attributes
		}
	}
	return facts, err
}

// blank reports whether a state has never recorded anything, as when a backend has just made it.
func (d document) blank() bool {
	if d.Serial > 1 || d.Resources > 0 {
		return false
	}
	facts, err := d.substance()
	return err == nil && len(facts) == 0
}

func (d document) equals(other document) bool {
	if d.Summary != other.Summary {
		return false
	}
	if migrate.Identical(d.content, other.content) {
		return true
	}
	mine, err := d.substance()
	theirs, otherErr := other.substance()
	return cmp.Or(err, otherErr) == nil && reflect.DeepEqual(mine, theirs)
}

func (d document) describe() string {
	return fmt.Sprintf("lineage %.40s, serial %d", d.Lineage, d.Serial)
}

// onceHeld reports whether a state's history has had d in it, so that d holds nothing which the state lacks.
func onceHeld(ctx context.Context, engine *state.Engine, name state.Name, d document) (bool, error) {
	return migrate.FindVersion(ctx, engine, name, func(snapshot state.Snapshot, oldest bool) bool {
		version, err := documentOf(snapshot.Content)
		pruned := oldest && snapshot.Version.Number > 1 && version.Lineage == d.Lineage && version.Serial > d.Serial
		return err == nil && (pruned || version.equals(d))
	})
}
