package broker

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/pillion-iac/pillion/envelope"
	"github.com/pillion-iac/pillion/internal/broker/config"
	"github.com/pillion-iac/pillion/internal/broker/rotate"
	"github.com/pillion-iac/pillion/internal/broker/state"
	"github.com/pillion-iac/pillion/internal/environ"
	"github.com/pillion-iac/pillion/providers"
)

// Storage is where an environment's state lives, and the keys that guard it.
type Storage struct {
	state.Options
	Policy rotate.Policy
	ahead  *state.ReadAhead
}

func (s *Session) storageOf(env *config.Environment) (*Storage, error) {
	if env.State == "" {
		return nil, fmt.Errorf("environment %q keeps no state; give it `state` and `keys` in %s", env.Name, s.File.Path)
	}
	var errs []error
	keys := func(urls []string, open func(string) (envelope.Key, error)) (keys []envelope.Key) {
		for _, url := range urls {
			key, err := open(url)
			errs = append(errs, err)
			s.closeLater(key)
			keys = append(keys, providers.BoundedKey(key))
		}
		return keys
	}
	store := func(url string) providers.Store {
		store, err := s.openStore(url)
		errs = append(errs, err)
		return store
	}
	catalog := s.StateCatalog
	policy := rotate.Policy{
		Keys: keys(env.Keys, catalog.Key), OldKeys: keys(env.OldKeys, catalog.Key),
		Recovery: keys(env.Recovery, catalog.Recovery), RecoveryKey: catalog.Recovery, Schedule: env.Rotate,
	}
	ahead := &state.ReadAhead{Store: store(env.State), HeadsElsewhere: env.Locks != ""}
	options := state.Options{
		Name: env.Name, Store: ahead, Heads: ahead, Location: locationOf(env.State),
		Keys:     slices.Concat(policy.Keys, policy.OldKeys, s.opts.Identities),
		History:  state.Retention{Versions: env.History.Versions, Days: env.History.Days},
		ReadOnly: s.Grant.Access != config.Write || env != s.Config,
	}
	if env.Locks != "" {
		options.Heads, options.HeadsLocation = store(env.Locks), locationOf(env.Locks)
	}
	if err := errors.Join(errs...); err != nil {
		return nil, fmt.Errorf("environment %q in %s: %w", env.Name, s.File.Path, err)
	}
	return &Storage{options, policy, ahead}, nil
}

// OwnVariables names the variables that only Pillion needs, and no tool gets: the
// job's tokens, and any environment's passphrase, PIN or password for its heads.
func (s *Session) OwnVariables() environ.Patterns {
	names := slices.Clone(s.Grant.Hidden)
	// A URL that does not open is reported when its own environment is used.
	note := func(provider any, _ error) {
		s.closeLater(provider)
		if reader, ok := provider.(providers.VariableReader); ok {
			names = append(names, reader.Variables()...)
		}
	}
	for _, env := range s.File.Environments {
		for _, url := range slices.Concat(env.Keys, env.OldKeys) {
			note(s.StateCatalog.Key(url))
		}
		if env.Locks != "" {
			note(s.StateCatalog.Store(env.Locks))
		}
	}
	return names
}

func (s *Session) openStore(url string) (providers.Store, error) {
	store, err := s.StateCatalog.Store(url)
	if err != nil {
		return nil, err
	}
	s.closeLater(store)
	return providers.BoundedStore(store), nil
}

// locationOf leaves out a URL's options, which may differ from one machine to the next.
// The manifest holds the result, so the rest stays as it was typed.
func locationOf(url string) string {
	location, _, _ := strings.Cut(url, "?")
	scheme := providers.Scheme(location)
	return scheme + strings.TrimRight(location[len(scheme):], "/")
}

func (s *Session) openEngine() (*state.Engine, error) {
	storage, err := s.Storage()
	if err != nil {
		return nil, err
	}
	engine, err := state.Open(s.ctx, storage.Options)
	s.opened.Store(engine)
	return engine, err
}

// ReadAhead starts to fetch a state if the environment is not open yet.
// Call the function that it returns once the state has been read.
func (s *Session) ReadAhead(name state.Name) (discard func()) {
	storage, err := s.Storage()
	if err != nil || s.opened.Load() != nil {
		return func() {}
	}
	return storage.ahead.Start(s.ctx, name)
}

// Init creates the environment in its store, and reports whether it had to.
func (s *Session) Init(ctx context.Context) (created bool, err error) {
	storage, err := s.Storage()
	if err != nil {
		return false, err
	}
	vacant, err := state.Vacant(ctx, storage.Options)
	if err != nil {
		return false, err
	}
	if !vacant {
		_, err := s.Engine()
		return false, err
	}
	if err := rotate.MakeKeys(storage.Policy.Keys, s.Warn); err != nil {
		return false, err
	}
	engine, err := state.Create(ctx, storage.Options, storage.Policy.Keys, storage.Policy.Recovery)
	s.opened.Store(engine)
	return err == nil, err
}

// Relocate accepts the environment where the configuration now puts it, and returns the
// states whose heads could not be brought along. Force gives up those in the former `locks`.
func (s *Session) Relocate(ctx context.Context, force bool) (headless []state.Name, err error) {
	storage, err := s.Storage()
	if err != nil {
		return nil, err
	}
	engine, headless, err := state.Relocate(ctx, storage.Options, s.openStore, force)
	s.opened.Store(engine)
	return headless, err
}

// Readable opens this environment, or one that its `reads` lists, with this session's credentials.
func (s *Session) Readable(name string) (*state.Engine, error) {
	if name == s.Config.Name {
		return s.Engine()
	}
	if !slices.Contains(s.Config.Reads, name) {
		return nil, fmt.Errorf("environment %q may not read the outputs of %q; list it under `reads` in %s", s.Config.Name, name, s.File.Path)
	}
	return s.others.Get(name, func() (*state.Engine, error) {
		storage, err := s.storageOf(s.File.Environments[name])
		if err != nil {
			return nil, err
		}
		return state.Open(s.ctx, storage.Options)
	})
}
