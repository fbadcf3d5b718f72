package move

import (
	"cmp"
	"context"
	"crypto/md5"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"strings"
	"time"

	"github.com/pillion-iac/pillion/internal/broker/migrate"
	"github.com/pillion-iac/pillion/internal/broker/tool/terraform/tfmodule"
	"github.com/pillion-iac/pillion/internal/parallel"
	"github.com/pillion-iac/pillion/providers"
)

// A source is one state in a backend that is not Pillion's.
type source interface {
	// lock takes the backend's lock or, where it cannot, proves that no one has it.
	lock(ctx context.Context, as lockInfo) error
	// unlock gives up what lock took, even if lock failed.
	unlock(ctx context.Context) error
	// Read returns nil if there is no state.
	Read(ctx context.Context) ([]byte, error)
	// workspaces returns the sources of all the backend's workspaces, by name.
	workspaces(ctx context.Context) (map[string]source, error)
	String() string
}

// A destination is a source that can be written.
type destination interface {
	source
	// Write replaces what Read last returned, and nothing else, and reads it back.
	Write(ctx context.Context, data []byte) error
}

// lockInfo is a lock that a move takes in another backend.
type lockInfo tfmodule.LockInfo

const maxLockSize = 64 << 10

func (l lockInfo) encode(path string) []byte {
	l.Path = path
	text, _ := json.Marshal(l) // strings and a time always encode
	return text
}

// refusal returns nil if held is this lock, perhaps from an attempt that was cut off.
func (l lockInfo) refusal(where fmt.Stringer, held []byte) error {
	var holder tfmodule.LockInfo
	if json.Unmarshal(held, &holder) != nil {
		return fmt.Errorf("%s is locked; try again when that run has ended", where)
	}
	if holder.ID == l.ID {
		return nil
	}
	return fmt.Errorf("%s is locked by %.200s (%.40s, since %s); try again when that run has ended or, if it is over, release the lock with the tool's `force-unlock %.80s`",
		where, holder.Who, holder.Action(), holder.Created.UTC().Format(time.RFC3339), holder.ID)
}

// placeAt returns the state at an address, which is the default workspace of the module in dir.
func (m *mover) placeAt(buckets *migrate.Buckets, at migrate.Address, settings tfmodule.Settings, dir string) (destination, error) {
	if at.Scheme == "file" {
		return &localFile{at: at, base: at, settings: settings, dir: dir}, nil
	}
	plain, err := buckets.Open(at)
	if err != nil {
		return nil, err
	}
	o := &object{Object: plain, listings: &m.listings, base: at, settings: settings}
	bucket, _ := buckets.Store(at.BucketURL()) // it has just been opened
	o.leases, _ = bucket.(providers.Leaser)
	if name := settings.Text("dynamodb_table"); name != "" && at.Scheme == "s3" {
		options := map[string]string{"region": at.Options["region"], "endpoint": cmp.Or(endpoints(settings).Text("dynamodb"), settings.Text("dynamodb_endpoint"))}
		maps.DeleteFunc(options, func(_, value string) bool { return value == "" })
		table, err := buckets.Store(providers.URL{Scheme: "dynamodb", Name: name, Options: options}.String())
		if err != nil {
			return nil, err
		}
		o.table, _ = table.(providers.LockTable)
	}
	return o, nil
}

// An object is a state in a bucket, locked as the s3, gcs and azurerm backends lock it.
type object struct {
	*migrate.Object
	listings *parallel.Cache[string, []providers.Entry]
	// base is the address of the default workspace.
	base     migrate.Address
	settings tfmodule.Settings
	table    providers.LockTable
	leases   providers.Leaser

	// own is this move's lock. Filed says that it may be in the bucket, and item is its text if it may be in the table.
	own   lockInfo
	filed bool
	item  string
}

func (o *object) path() string { return o.At.Bucket + "/" + o.At.Key }

func (o *object) lockKey() string {
	if o.At.Scheme == "gs" {
		return strings.TrimSuffix(o.At.Key, ".tfstate") + ".tflock"
	}
	return o.At.Key + ".tflock"
}

func (o *object) lock(ctx context.Context, as lockInfo) error {
	if o.leases != nil {
		leased, err := o.leases.Leased(ctx, o.At.Key)
		if leased {
			return as.refusal(o, nil)
		}
		return err
	}
	o.own = as
	if err := o.lockFile(ctx); err != nil || o.table == nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, providers.CallTimeout)
	defer cancel()
	o.item = string(as.encode(o.path()))
	held, err := o.table.Claim(ctx, o.path(), o.item)
	if err == nil {
		err = as.refusal(o, []byte(held))
	}
	if err == nil {
		o.item = held
	}
	return err
}

// lockFile takes the lock file. Where the backend is not known to use one, a role may not write it, and looking is enough.
func (o *object) lockFile(ctx context.Context) error {
	required := o.At.Scheme == "gs" || o.settings.Text("use_lockfile") == "true"
	if required || o.table == nil {
		_, err := o.Store.Put(ctx, o.lockKey(), o.own.encode(o.path()), providers.Absent)
		required = required || err == nil || errors.Is(err, providers.ErrConflict)
		o.filed = required
		if required && !errors.Is(err, providers.ErrConflict) {
			return err
		}
	}
	held, _, err := o.Store.Get(ctx, o.lockKey(), maxLockSize)
	if err != nil && !required {
		return nil
	}
	o.filed = true
	return o.own.refusal(o, held)
}

func (o *object) unlock(ctx context.Context) error {
	if o.item != "" {
		if err := o.table.Release(ctx, o.path(), o.item); err != nil {
			return err
		}
		o.item = ""
	}
	if !o.filed {
		return nil
	}
	held, _, err := o.Store.Get(ctx, o.lockKey(), maxLockSize)
	if err == nil && o.own.refusal(o, held) == nil {
		err = o.Store.Delete(ctx, o.lockKey())
	}
	o.filed = err != nil && !errors.Is(err, providers.ErrNotFound)
	if o.filed {
		return err
	}
	return nil
}

// noteDigest tells the table what the object holds. The s3 backend refuses a state that differs from it.
func (o *object) noteDigest(ctx context.Context, data []byte) error {
	if o.table == nil {
		return nil
	}
	return o.table.SetDigest(ctx, o.path(), fmt.Sprintf("%x", md5.Sum(data)))
}

func (o *object) workspaces(ctx context.Context) (map[string]source, error) {
	in := func(key string) source {
		other := object{Object: &migrate.Object{At: o.base, Store: o.Store}, listings: o.listings, base: o.base, settings: o.settings, table: o.table, leases: o.leases}
		other.At.Key = key
		return &other
	}
	found := map[string]source{defaultWorkspace: in(o.base.Key)}
	if o.base.Scheme == "gs" && !strings.HasSuffix("/"+o.base.Key, "/"+gcsStateFile) {
		return found, nil // `migrate_from` has picked one
	}
	before, after := workspaceKeys(o.base, o.settings, "")
	folder := before[:strings.LastIndex(before, "/")+1]
	entries, err := o.listings.Get(o.base.BucketURL()+" "+folder, func() ([]providers.Entry, error) { return o.Store.List(ctx, folder) })
	for _, entry := range entries {
		name, starts := strings.CutPrefix(entry.Key, before)
		if name, ends := strings.CutSuffix(name, after); starts && ends && name != "" && !strings.Contains(name, "/") {
			found[name] = in(entry.Key)
		}
	}
	return found, err
}
