// Package redis keeps heads, and the locks in them, in Redis.
package redis

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"sync"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"github.com/redis/go-redis/v9/maintnotifications"

	"github.com/pillion-iac/pillion/internal/parallel"
	"github.com/pillion-iac/pillion/providers"
)

// An object is one string under keyPrefix: a random tag, then the data.
const (
	keyPrefix = "pillion:"
	tagSize   = 32
	// maxSize is the most that Redis holds in a string.
	maxSize     = 512 << 20
	defaultPort = "6379"

	form providers.Form = "rediss://HOST:PORT/DATABASE"
)

// putScript takes the expected tag and the new value. Meeting its own tag means
// that a reply was lost and the request repeated.
const putScript = `
local tag = redis.call('GETRANGE', KEYS[1], 0, 31)
if tag ~= ARGV[1] and tag ~= string.sub(ARGV[2], 1, 32) then return 0 end
redis.call('SET', KEYS[1], ARGV[2])
return 1`

var silence sync.Once

type store struct {
	client  *redis.Client
	address string
}

// Store returns the store at redis://HOST:PORT/DB, or at rediss:// with the
// options ca, cert and key. It is an io.Closer. REDIS_USERNAME and
// REDIS_PASSWORD hold its credentials.
func Store(url string) (providers.Store, error) {
	options, err := parseURL(url)
	if err != nil {
		return nil, err
	}
	silence.Do(logging.Disable)
	return store{redis.NewClient(options), options.Addr}, nil
}

func parseURL(raw string) (*redis.Options, error) {
	if strings.Contains(raw, "@") {
		return nil, errors.New("a Redis URL takes no user or password; set REDIS_USERNAME and REDIS_PASSWORD instead")
	}
	u, err := form.Parse(raw, "ca", "cert", "key")
	if err != nil {
		return nil, err
	}
	address, ok := u.Server(defaultPort)
	_, path := u.Split()
	database, err := strconv.ParseUint(cmp.Or(path, "0"), 10, 31)
	if !ok || err != nil {
		return nil, form.Refuse("a Redis URL needs a host, and may have a port and a database's number")
	}
	files, err := u.TLSFiles("")
	if err != nil {
		return nil, err
	}
	dial := files.Dial
	if u.Scheme != "rediss" {
		if host, _, _ := net.SplitHostPort(address); !providers.IsLoopback(host) || len(u.Options) > 0 {
			return nil, errors.New("plain redis:// is for loopback only, and takes no options; use rediss://")
		}
		dial = new(net.Dialer).DialContext
	}
	return &redis.Options{
		Addr: address, DB: int(database), Dialer: dial,
		Username: os.Getenv("REDIS_USERNAME"), Password: os.Getenv("REDIS_PASSWORD"),
		PoolSize: parallel.Limit, DialerRetries: 1, ReadTimeout: providers.StallTimeout, ContextTimeoutEnabled: true,
		// These save round trips on each connection, and keep the server from naming another host.
		Protocol: 2, DisableIdentity: true, MaintNotificationsConfig: &maintnotifications.Config{Mode: maintnotifications.ModeDisabled},
	}, nil
}

// ask makes one request about key, in its turn.
func (s store) ask(ctx context.Context, key string, request func() error) error {
	release, err := providers.TakeTurn(ctx, s.address)
	if err != nil {
		return s.explain(key, err)
	}
	defer release()
	if err := request(); err != nil {
		return s.explain(key, err)
	}
	return nil
}

func (s store) Get(ctx context.Context, key string, limit int64) (data []byte, tag string, err error) {
	err = s.ask(ctx, key, func() error {
		// The range ends one byte past the limit. A missing key gives an empty string.
		value, err := s.client.GetRange(ctx, keyPrefix+key, 0, tagSize+min(limit, maxSize)).Bytes()
		switch {
		case err != nil:
			return err
		case len(value) == 0:
			return providers.ErrNotFound
		case len(value) < tagSize:
			return errors.New("something other than Pillion wrote this value")
		case int64(len(value)-tagSize) > limit:
			return fmt.Errorf("%w: the limit is %d bytes", providers.ErrTooLarge, limit)
		}
		data, tag = value[tagSize:], string(value[:tagSize])
		return nil
	})
	return data, tag, err
}

func (s store) List(ctx context.Context, prefix string) ([]providers.Entry, error) {
	// No character of a key is special in a pattern. A scan may give a key twice.
	sizes := map[string]*redis.IntCmd{}
	err := s.ask(ctx, prefix, func() error {
		batch := s.client.Pipeline()
		scan := s.client.Scan(ctx, 0, keyPrefix+prefix+"*", 1000).Iterator()
		for key := range scan.Vals(ctx) {
			sizes[key] = batch.StrLen(ctx, key)
		}
		if err := scan.Err(); err != nil {
			return err
		}
		_, err := batch.Exec(ctx)
		return err
	})
	if err != nil {
		return nil, err
	}
	var entries []providers.Entry
	for key, size := range sizes {
		if size.Val() > 0 { // else deleted meanwhile
			entries = append(entries, providers.Entry{Key: strings.TrimPrefix(key, keyPrefix), Size: max(size.Val()-tagSize, 0)})
		}
	}
	return entries, nil
}

func (s store) Put(ctx context.Context, key string, data []byte, ifTag string) (string, error) {
	random := make([]byte, tagSize/2)
	rand.Read(random)
	tag := hex.EncodeToString(random)
	err := s.ask(ctx, key, func() error {
		stored, err := s.client.Eval(ctx, putScript, []string{keyPrefix + key}, ifTag, append([]byte(tag), data...)).Bool()
		if err == nil && !stored {
			return providers.ErrConflict
		}
		return err
	})
	if err != nil {
		return "", err
	}
	return tag, nil
}

func (s store) Delete(ctx context.Context, key string) error {
	return s.ask(ctx, key, func() error { return s.client.Del(ctx, keyPrefix+key).Err() })
}

func (s store) Close() error      { return s.client.Close() }
func (store) Variables() []string { return []string{"REDIS_PASSWORD"} }

func (s store) explain(key string, err error) error {
	var next string
	_, moved := redis.IsMovedError(err)
	switch {
	case redis.IsAuthError(err):
		next = "; check REDIS_USERNAME and REDIS_PASSWORD"
	case redis.IsPermissionError(err):
		next = "; docs/local.md lists what this user's ACL needs"
	case redis.IsReadOnlyError(err):
		next = "; this is a replica, and `locks` must name the primary"
	case moved:
		next = "; `locks` needs a Redis with cluster mode off"
	}
	return fmt.Errorf("Redis at %s, key %s%s: %w%s", s.address, keyPrefix, key, err, next)
}
