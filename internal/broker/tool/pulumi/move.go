package pulumi

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/pillion-iac/pillion/broker/client"
	"github.com/pillion-iac/pillion/envelope"
	"github.com/pillion-iac/pillion/internal/broker/migrate"
	"github.com/pillion-iac/pillion/internal/broker/run"
	"github.com/pillion-iac/pillion/internal/broker/server"
	"github.com/pillion-iac/pillion/internal/broker/shim"
	"github.com/pillion-iac/pillion/internal/broker/state"
	"github.com/pillion-iac/pillion/internal/files"
	"github.com/pillion-iac/pillion/internal/shell"
	"github.com/pillion-iac/pillion/providers"
)

// A stack moves as a whole checkpoint, in one write, and changes its secrets
// provider in another. `pulumi stack migrate` would first store an empty stack,
// which a kill would leave for the next update to fill by making everything again.

// A mover holds what adopting and ejecting stacks share.
type mover struct{ *migrate.Move }

// lastCheckpoint returns the newest version that accept takes, and whether there is one.
func (m mover) lastCheckpoint(name state.Name, accept func(state.Snapshot, checkpoint) bool) (c checkpoint, found bool, err error) {
	found, err = migrate.FindVersion(m.Ctx, m.Engine, name, func(version state.Snapshot, _ bool) bool {
		var err error
		c, err = checkpointOf(version.Content)
		return err == nil && accept(version, c)
	})
	return c, found, err
}

// read returns a stored stack.
func (m mover) read(name state.Name) (checkpoint, error) {
	snapshot, err := m.Engine.Read(m.Ctx, name)
	if err != nil || snapshot.Content == nil {
		return checkpoint{}, cmp.Or(err, state.ErrNoState)
	}
	return checkpointOf(snapshot.Content)
}

// changeProvider has Pulumi encrypt a stored stack's secrets, and then those in its file, under another provider.
// Stored is what the stack says before. A file with no path stands in for one that the checkout lacks.
func (m mover) changeProvider(name state.Name, stored checkpoint, file stackFile, provider string) error {
	s := stackOf(name)
	host, err := run.NewHost(m.Ctx, m.Session, run.Options{
		Options: server.Options{Flags: client.Flags{Instance: s.instance}, Tools: []server.Tool{Tool{}}, Scratch: true, Drain: time.Minute, Record: m.Run},
		Shims:   shim.Catalog{Tools: []shim.Tool{Tool{}}},
	})
	if err != nil {
		return err
	}
	defer host.Remove() //nolint:errcheck // the shim reports its own command's failures
	// Pulumi works on a copy of the file, so that a failure leaves the checkout as it was.
	dir := filepath.Join(host.Dir, "project")
	copied := filepath.Join(dir, "Pulumi."+s.stack+".yaml")
	project := fmt.Appendf(nil, "name: %q\nruntime: yaml\n", s.project)
	if err := errors.Join(files.Write(filepath.Join(dir, "Pulumi.yaml"), project, 0o600), files.Write(copied, file.text, 0o600)); err != nil {
		return err
	}
	call := run.Call{Program: shim.Path(host.Dir, "pulumi"), Dir: dir, Env: host.Variables()}
	call.Args = []string{"stack", "change-secrets-provider", "--non-interactive", "--stack=" + s.stack, "--", provider}
	maps.Copy(call.Env.Set, quiet().Set)
	if _, err := m.Programs.Output(m.Ctx, call); err != nil {
		return err
	}
	after, err := m.read(name)
	if err == nil && !after.equals(stored) {
		err = fmt.Errorf("its resources changed while its secrets were being moved; see `%s`", shell.Pillion("state history", m.Engine.Name(), name.String()))
	}
	if err != nil || file.path == "" {
		return err
	}
	text, err := os.ReadFile(copied)
	if err != nil {
		return err
	}
	m.Changed(file.path)
	return files.Rewrite(file.path, text)
}

type stackName struct{ instance, project, stack string }

// stackOf takes apart [INSTANCE/]pulumi/PROJECT/STACK.
func stackOf(name state.Name) stackName {
	parts := append([]string{"", "", ""}, strings.Split(name.String(), "/")...)
	n := len(parts)
	return stackName{parts[n-4], parts[n-2], parts[n-1]}
}

// A backend is the root of one of Pulumi's self-managed backends.
type backend struct{ migrate.Address }

// parseBackend reads the URL of a bucket or directory, and drops the options that only Pulumi knows.
func parseBackend(raw, dir string) (backend, error) {
	a, err := migrate.ParseAddress(raw, dir)
	maps.DeleteFunc(a.Options, func(option, _ string) bool {
		return !slices.Contains([]string{"region", "endpoint", "use_path_style", "s3ForcePathStyle", "storage_account"}, option)
	})
	return backend{a}, err
}

func (b backend) at(parts ...string) migrate.Address {
	a := b.Address
	a.Key = path.Join(append([]string{a.Key, ".pulumi"}, parts...)...)
	return a
}

// url spells the backend as Pulumi takes it.
func (b backend) url() string {
	if b.Scheme == "file" {
		return "file://" + b.Key
	}
	options := maps.Clone(b.Options)
	if b.Scheme == "s3" && b.PathStyle() {
		delete(options, "use_path_style")
		options["s3ForcePathStyle"] = "true"
	}
	return providers.URL{Scheme: b.Scheme, Name: path.Join(b.Bucket, b.Key), Options: options}.String()
}

// lockStack locks a stack until the move ends, as Pulumi does: it puts a file in the stack's folder, and gives way if it sees another.
func (m mover) lockStack(b backend, name state.Name) error {
	s := stackOf(name)
	own, err := m.AsTool.Open(b.at("locks", "organization", s.project, s.stack, m.LockID(name)+".json"))
	if err != nil {
		return err
	}
	m.AtEnd(func(ctx context.Context) error { return own.Store.Delete(ctx, own.At.Key) })
	text, _ := json.Marshal(map[string]any{"pid": os.Getpid(), "username": m.Session.Grant.Who.String(), "hostname": "pillion " + m.Operation, "timestamp": time.Now()})
	if _, err := own.Store.Put(m.Ctx, own.At.Key, text, providers.Absent); err != nil && !errors.Is(err, providers.ErrConflict) {
		return err
	}
	held, err := own.Store.List(m.Ctx, path.Dir(own.At.Key)+"/")
	for _, lock := range held {
		if other := own.At; lock.Key != other.Key && path.Ext(lock.Key) == ".json" {
			other.Key = lock.Key
			return fmt.Errorf("it is locked, by %s; try again when that run has ended or, if it is over, run `pulumi cancel` there", other)
		}
	}
	return err
}

// A checkpoint is what moving a stack needs to know of it.
type checkpoint struct {
	content *envelope.Content
	latest  struct {
		Provider struct {
			Type  string
			State struct{ URL string }
		} `json:"secrets_providers"`
		Resources []struct {
			URN, ID, Modified string
			Delete            bool
			Inputs, Outputs   map[string]any
		}
	}
}

func checkpointOf(content *envelope.Content) (checkpoint, error) {
	c := checkpoint{content: content}
	var whole struct{ Checkpoint *struct{ Latest any } }
	whole.Checkpoint = &struct{ Latest any }{&c.latest}
	if json.NewDecoder(content.Reader()).Decode(&whole) != nil {
		return c, errors.New("it is not a Pulumi checkpoint")
	}
	for i := range c.latest.Resources {
		r := &c.latest.Resources[i]
		for _, values := range []*map[string]any{&r.Inputs, &r.Outputs} {
			dropCiphertext(*values)
			if len(*values) == 0 {
				*values = nil
			}
		}
	}
	return c, nil
}

// secretMark is the member that makes an object a secret.
const secretMark = "4dabf18193072939515e22adb298388d"

func dropCiphertext(value any) {
	switch value := value.(type) {
	case map[string]any:
		if value[secretMark] != nil {
			delete(value, "ciphertext")
		}
		for _, member := range value {
			dropCiphertext(member)
		}
	case []any:
		for _, element := range value {
			dropCiphertext(element)
		}
	}
}

// equals compares two checkpoints whatever their secrets are encrypted with.
func (c checkpoint) equals(other checkpoint) bool {
	return reflect.DeepEqual(c.latest.Resources, other.latest.Resources)
}

func (c checkpoint) provider() string {
	return cmp.Or(c.latest.Provider.State.URL, c.latest.Provider.Type)
}
