package providers

import (
	"context"
	"errors"
	"reflect"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pillion-iac/pillion/envelope"
	"github.com/pillion-iac/pillion/internal/test/must"
)

func TestAddFillsTheZeroCatalog(t *testing.T) {
	key := func(string) (envelope.Key, error) { return leaky{}, nil }
	var catalog Catalog
	catalog.Add(Catalog{Recovery: key, Keys: map[string]func(string) (envelope.Key, error){"toy": key}})
	catalog.Add(Catalog{Stores: map[string]func(string) (Store, error){"toy": func(string) (Store, error) { return leaky{}, nil }}})
	must.Get(catalog.Key("TOY://k"))
	must.Get(catalog.Store("toy://s"))
	must.Get(catalog.Recovery("r"))
	if _, err := catalog.Key(planted); err == nil || err.Error() != "a key URL must start with one of these schemes: toy" {
		t.Errorf("got %v", err)
	}
}

type toySettings struct {
	LoginSettings
	Role, Region string
	Chain        []string
}

func TestLoginsMergeFieldByField(t *testing.T) {
	newBase := func() Logins {
		return Logins{"a": &toySettings{Role: "base", Region: "eu", Chain: []string{"x"}}, "b": &toySettings{Role: "kept"}}
	}
	base := newBase()
	got := base.With(Logins{"a": &toySettings{Role: "over", Chain: []string{}}, "c": &toySettings{Role: "new"}})
	want := Logins{"a": &toySettings{Role: "over", Region: "eu", Chain: []string{}}, "b": &toySettings{Role: "kept"}, "c": &toySettings{Role: "new"}}
	if !reflect.DeepEqual(got, want) || !reflect.DeepEqual(base, newBase()) {
		t.Errorf("got %+v from %+v", got["a"], base["a"])
	}
}

func TestRenewingOutlastsAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var fetches int
		var outage error
		credential := Renewing[int]{Fetch: func(context.Context) (int, time.Time, error) {
			fetches++
			return fetches, time.Now().Add(time.Hour), outage
		}}
		getAfter := func(pause time.Duration, want int, wantErr error) {
			t.Helper()
			time.Sleep(pause)
			if got, _, err := credential.Get(t.Context()); got != want || !errors.Is(err, wantErr) {
				t.Errorf("got %d and %v, want %d and %v", got, err, want, wantErr)
			}
		}
		getAfter(0, 1, nil)
		getAfter(20*time.Minute, 1, nil)
		outage = errPlanted
		getAfter(20*time.Minute, 1, nil)
		getAfter(30*time.Minute, 0, errPlanted)
		outage = nil
		getAfter(failurePause, 4, nil)
	})
}
