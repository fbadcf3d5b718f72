package migrate

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/pillion-iac/pillion/broker"
	"github.com/pillion-iac/pillion/envelope"
	"github.com/pillion-iac/pillion/internal/broker/config"
	"github.com/pillion-iac/pillion/internal/broker/state"
	"github.com/pillion-iac/pillion/internal/files"
	"github.com/pillion-iac/pillion/internal/parallel"
	"github.com/pillion-iac/pillion/providers"
)

// NamePlaceholder stands for a state's name in an address.
const NamePlaceholder = "{name}"

// ErrNotBucket means that a URL is not of a bucket or a directory.
var ErrNotBucket = errors.New("the URL must be s3://BUCKET/PATH, gs://BUCKET/PATH, azblob://CONTAINER/PATH or file://PATH")

// An Address is one plain object outside Pillion.
type Address struct {
	// Bucket is empty for a file, whose Key is its absolute path with slashes.
	Scheme, Bucket, Key string
	Options             map[string]string
}

// ParseAddress reads a URL, which may have {name} in its path. A relative file starts at dir.
func ParseAddress(raw, dir string) (Address, error) {
	if !slices.Contains([]string{"file", "s3", "gs", "azblob"}, providers.Scheme(raw)) {
		return Address{}, ErrNotBucket
	}
	u, err := providers.ParseURL(raw, "*")
	if err != nil {
		return Address{}, err
	}
	a := Address{Scheme: u.Scheme, Options: u.Options}
	if a.Scheme == "file" {
		if filepath.VolumeName(u.Name[1:]) != "" {
			u.Name = u.Name[1:]
		}
		path, err := files.Path(dir, u.Name)
		a.Key = filepath.ToSlash(path)
		return a, err
	}
	a.Bucket, a.Key, _ = strings.Cut(u.Name, "/")
	if a.Bucket == "" || strings.ContainsAny(a.Bucket, "{:@") {
		return a, ErrNotBucket
	}
	return a, nil
}

// Named returns the address with a state's name in place of {name}.
func (a Address) Named(name string) Address {
	a.Key = strings.ReplaceAll(a.Key, NamePlaceholder, name)
	return a
}

func (a Address) String() string {
	if a.Scheme == "file" {
		return filepath.FromSlash(a.Key)
	}
	return a.Scheme + "://" + a.Bucket + "/" + a.Key
}

func (a Address) BucketURL() string {
	return providers.URL{Scheme: a.Scheme, Name: a.Bucket, Options: a.Options}.String()
}

// PathStyle reports whether an S3 client must put the bucket in the path, and not in the host's name.
func (a Address) PathStyle() bool {
	endpoint := a.Options["endpoint"]
	if !strings.Contains(endpoint, "://") {
		endpoint = "https://" + endpoint
	}
	server, err := url.Parse(endpoint)
	return cmp.Or(a.Options["use_path_style"], a.Options["s3ForcePathStyle"]) == "true" ||
		err == nil && (server.Hostname() == "localhost" || net.ParseIP(server.Hostname()) != nil)
}

// OldAddress returns where an environment's `migrate_from` keeps the named state.
func OldAddress(file *config.File, env *config.Environment, name string) (Address, error) {
	template, err := ParseAddress(env.MigrateFrom, file.Dir)
	if err != nil {
		err = fmt.Errorf("`migrate_from` of environment %q: %w", env.Name, err)
	}
	return template.Named(name), err
}

var (
	// ErrNotNew means that a state has no resources, although its module's probably exist.
	ErrNotNew = errors.New("has no resources in the store")
	// ErrNotAdopted is the ErrNotNew for a state that waits in the old backend.
	ErrNotAdopted = errors.New("the state has not been adopted")
)

// CheckAdopted checks that a state which was never written does not wait where `migrate_from` says.
func CheckAdopted(ctx context.Context, session *broker.Session, name string) error {
	if session.Config.MigrateFrom == "" {
		return nil
	}
	at, err := OldAddress(session.File, session.Config, name)
	var old *Object
	if err == nil {
		old, err = NewBuckets(session.StateCatalog).Open(at)
	}
	if err == nil {
		_, _, err = old.Store.Get(ctx, at.Key, 0)
	}
	switch {
	case errors.Is(err, providers.ErrTooLarge):
		return state.Errorf(ErrNotAdopted, session.Config.Name, name, "state %q %w, but it is in the old backend, at %s", name, ErrNotNew, at)
	case err == nil || errors.Is(err, providers.ErrNotFound):
		return nil
	}
	return fmt.Errorf("state %q %w, and `migrate_from` cannot be checked for it: %w", name, ErrNotNew, err)
}

// Buckets opens the objects that one set of logins reaches, with one client for each bucket.
type Buckets struct {
	catalog providers.Catalog
	stores  parallel.Cache[string, providers.Store]
}

// NewBuckets asks no service.
func NewBuckets(catalog providers.Catalog) *Buckets { return &Buckets{catalog: catalog} }

// Store returns the bucket or table at a URL, with its optional interfaces and no time limits.
func (b *Buckets) Store(url string) (providers.Store, error) {
	return b.stores.Get(url, func() (providers.Store, error) { return b.catalog.Store(url) })
}

// Open returns the object at an address, which need not exist.
func (b *Buckets) Open(at Address) (*Object, error) {
	if at.Scheme == "file" {
		return &Object{At: at, Store: plainFiles{}}, nil
	}
	store, err := b.Store(at.BucketURL())
	return &Object{At: at, Store: providers.BoundedStore(store)}, err
}

// An Object is one plain state, in a bucket or a file.
type Object struct {
	At Address
	// Store holds it under At.Key.
	Store providers.Store
	// tag is that of the last reading.
	tag string
}

func (o *Object) String() string { return o.At.String() }

// Read returns nil if the object does not exist.
func (o *Object) Read(ctx context.Context) (data []byte, err error) {
	data, o.tag, err = o.Store.Get(ctx, o.At.Key, envelope.MaxContentSize)
	if errors.Is(err, providers.ErrNotFound) {
		return nil, nil
	}
	return data, err
}

// Write replaces what Read last returned, and nothing else, and reads it back.
func (o *Object) Write(ctx context.Context, data []byte) error {
	// A conflict may be a repeated request's, so it is left for the reading back to judge.
	if _, err := o.Store.Put(ctx, o.At.Key, data, o.tag); err != nil && !errors.Is(err, providers.ErrConflict) {
		return err
	}
	back, err := o.Read(ctx)
	if err == nil && !bytes.Equal(back, data) {
		err = fmt.Errorf("%s gave back something else than was written, so someone else is writing it", o)
	}
	return err
}

// plainFiles is the file system as a store whose keys are paths. It has no conditions, and lists one directory only.
type plainFiles struct{}

func (plainFiles) Get(_ context.Context, path string, limit int64) ([]byte, string, error) {
	info, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ENOTDIR):
		return nil, "", providers.ErrNotFound
	case err != nil:
		return nil, "", err
	case info.Size() > limit:
		return nil, "", fmt.Errorf("%s is %w", path, providers.ErrTooLarge)
	}
	data, err := os.ReadFile(path)
	return data, "", err
}

func (plainFiles) Put(_ context.Context, path string, data []byte, _ string) (string, error) {
	return "", files.Write(path, data, 0o600)
}

func (plainFiles) Delete(_ context.Context, path string) error {
	return files.IgnoreAbsent(os.Remove(path))
}

func (plainFiles) List(_ context.Context, dir string) (entries []providers.Entry, err error) {
	children, err := os.ReadDir(dir)
	for _, child := range children {
		entries = append(entries, providers.Entry{Key: dir + child.Name()})
	}
	return entries, files.IgnoreAbsent(err)
}
