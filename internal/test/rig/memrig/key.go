package memrig

import (
	"context"
	"crypto/rand"
	"fmt"
	"sync"

	"github.com/pillion-iac/pillion/envelope"
)

// A Key is an envelope.Key with versions. Its wraps are handles to data keys that it keeps.
type Key struct {
	id string
	*keyService
}

type keyService struct {
	mu        sync.Mutex
	version   int
	held      map[heldAs][]byte
	destroyed map[string]bool
	failure   error
	calls     int
}

type heldAs struct{ handle, version, binding string }

// NewKey makes a key whose current version is v1.
func NewKey(id string) *Key {
	return &Key{id, &keyService{version: 1, held: map[heldAs][]byte{}, destroyed: map[string]bool{}}}
}

// Alias returns the same key under another URL.
func (k *Key) Alias(id string) *Key { return &Key{id, k.keyService} }

// ID implements envelope.Key.
func (k *Key) ID() string { return k.id }

// Wrap implements envelope.Key.
func (k *Key) Wrap(_ context.Context, dataKey []byte, binding string) (envelope.Wrap, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	as := heldAs{rand.Text(), fmt.Sprintf("v%d", k.version), binding}
	if err := k.admit(as.version); err != nil {
		return envelope.Wrap{}, err
	}
	k.held[as] = dataKey
	return envelope.Wrap{Version: as.version, Data: []byte(as.handle)}, nil
}

// Unwrap implements envelope.Key.
func (k *Key) Unwrap(_ context.Context, wrap envelope.Wrap, binding string) ([]byte, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if err := k.admit(wrap.Version); err != nil {
		return nil, err
	}
	dataKey, ok := k.held[heldAs{string(wrap.Data), wrap.Version, binding}]
	if !ok {
		return nil, envelope.ErrWrongKey
	}
	return dataKey, nil
}

func (k *keyService) admit(version string) error {
	k.calls++
	if k.destroyed[version] || k.destroyed[""] {
		return fmt.Errorf("version %s is destroyed", version)
	}
	return k.failure
}

// RotateKey implements providers.KeyRotator.
func (k *Key) RotateKey(context.Context) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.failure == nil {
		k.version++
	}
	return k.failure
}

// Destroy ends one version for good, or all of them if version is empty.
func (k *Key) Destroy(version string) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.destroyed[version] = true
}

// Fail makes every call give err, or work again if that is nil.
func (k *Key) Fail(err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.failure = err
}

// Calls counts the calls to Wrap and Unwrap.
func (k *Key) Calls() int {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.calls
}
