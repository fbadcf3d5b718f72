package memrig

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/pillion-iac/pillion/providers"
)

// The verbs of a Call.
const (
	Get    = "get"
	List   = "list"
	Put    = "put"
	Delete = "delete"
)

// A Call is one request to a store.
type Call struct {
	Verb, Key string
	// Data is what a Put stores.
	Data []byte
	// Send makes the request reach the store. It may be called any number of times.
	Send func() Reply
}

// A Reply is the answer to a Call.
type Reply struct {
	Err     error
	data    []byte
	tag     string
	entries []providers.Entry
}

// A Hook stands between a store and its caller, and answers each call.
type Hook func(ctx context.Context, call Call) Reply

// Intercept returns store as seen through hook.
func Intercept(store providers.Store, hook Hook) providers.Store { return intercepted{store, hook} }

type intercepted struct {
	store providers.Store
	hook  Hook
}

func (s intercepted) call(ctx context.Context, verb, key string, data []byte, send func(context.Context, *Reply)) Reply {
	if err := ctx.Err(); err != nil {
		return Reply{Err: err}
	}
	return s.hook(ctx, Call{verb, key, data, func() (r Reply) {
		send(context.WithoutCancel(ctx), &r)
		return r
	}})
}

func (s intercepted) Get(ctx context.Context, key string, limit int64) ([]byte, string, error) {
	r := s.call(ctx, Get, key, nil, func(ctx context.Context, r *Reply) { r.data, r.tag, r.Err = s.store.Get(ctx, key, limit) })
	return r.data, r.tag, r.Err
}

func (s intercepted) List(ctx context.Context, prefix string) ([]providers.Entry, error) {
	r := s.call(ctx, List, prefix, nil, func(ctx context.Context, r *Reply) { r.entries, r.Err = s.store.List(ctx, prefix) })
	return r.entries, r.Err
}

func (s intercepted) Put(ctx context.Context, key string, data []byte, ifTag string) (string, error) {
	r := s.call(ctx, Put, key, data, func(ctx context.Context, r *Reply) { r.tag, r.Err = s.store.Put(ctx, key, data, ifTag) })
	return r.tag, r.Err
}

func (s intercepted) Delete(ctx context.Context, key string) error {
	return s.call(ctx, Delete, key, nil, func(ctx context.Context, r *Reply) { r.Err = s.store.Delete(ctx, key) }).Err
}

// A Cut lets After calls through, as if their process were then killed, and fails all the rest.
type Cut struct {
	After int
	calls atomic.Int64
}

// Hook is the cut's Hook.
func (c *Cut) Hook(_ context.Context, call Call) Reply {
	if c.calls.Add(1) > int64(c.After) {
		return Reply{Err: ErrDown}
	}
	return call.Send()
}

// Reached reports whether any call was failed.
func (c *Cut) Reached() bool { return c.calls.Load() > int64(c.After) }

// Before returns a Hook that runs do just before the first call that matches.
func Before(matches func(Call) bool, do func()) Hook {
	var once sync.Once
	return func(_ context.Context, call Call) Reply {
		if matches(call) {
			once.Do(do)
		}
		return call.Send()
	}
}
