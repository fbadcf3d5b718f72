package state_test

import (
	"strings"
	"testing"

	"github.com/pillion-iac/pillion/envelope"
	"github.com/pillion-iac/pillion/internal/broker/state"
	"github.com/pillion-iac/pillion/internal/test/must"
	"github.com/pillion-iac/pillion/internal/test/rig/memrig"
	"github.com/pillion-iac/pillion/providers"
)

var password = state.Object{Kind: state.ObjectSecret, Name: "password"}

func value(t *testing.T, s *memrig.Site, o state.Object) string {
	t.Helper()
	data, err := s.Open().Get(t.Context(), o)
	must.Do(t, err)
	return string(data)
}

func TestObjectsAreStoredListedAndDeleted(t *testing.T) {
	site(t, false, func(t *testing.T, s *memrig.Site) {
		engine, long := s.Open(), strings.Repeat("Long", 100)
		objects := []state.Object{{state.ObjectToolData, "../A b", "x/y"}, {state.ObjectToolData, "../A b", "z"}, {state.ObjectToolData, long, long}}
		for _, o := range append(objects, password) {
			must.Do(t, engine.Put(t.Context(), o, []byte("replaced")))
			must.Do(t, engine.Put(t.Context(), o, []byte(o.Part)))
			equal(t, value(t, s, o), o.Part)
		}
		all, err := engine.Objects(t.Context(), state.ObjectToolData, "")
		must.Do(t, err)
		same(t, all, objects...)
		parts, err := engine.Objects(t.Context(), state.ObjectToolData, "../A b")
		must.Do(t, err)
		same(t, parts, objects[:2]...)

		s.Bucket.Set("secrets/other", s.Bucket.Snapshot()["secrets/password"])
		is(t, errOf(engine.Get(t.Context(), state.Object{Kind: state.ObjectSecret, Name: "other"})), envelope.ErrDamaged)
		must.Do(t, engine.Delete(t.Context(), password))
		is(t, errOf(engine.Get(t.Context(), password)), providers.ErrNotFound)
		is(t, engine.Put(t.Context(), password, make([]byte, 32<<20+1)), providers.ErrTooLarge)
	})
}

func TestAnObjectThatARotationPassedByIsSealedAgain(t *testing.T) {
	site(t, false, func(t *testing.T, s *memrig.Site) {
		for _, text := range []string{"created", "replaced"} {
			engine := s.OpenWith(s.Through(memrig.Before(putTo("secrets/"), func() { rotate(t, s) })))
			must.Do(t, engine.Put(t.Context(), password, []byte(text)))
			equal(t, value(t, s, password), text)
		}
	})
}

func TestAnyNameIsAStateOfItsOwn(t *testing.T) {
	site(t, false, func(t *testing.T, s *memrig.Site) {
		names := []string{"a", "A", "a/head", "a/versions", "..", "~61", "nul", "caf\u00e9", strings.Repeat("é", 500), strings.Repeat("é", 501)}
		for _, name := range names {
			s.Write(name, name)
		}
		same(t, rotate(t, s).Problems)
		for _, name := range names {
			same(t, s.Versions(name), name)
		}
		equal(t, s.Read("cafe\u0301"), "caf\u00e9")
		for _, name := range []string{"", "a\nb", "\xff", strings.Repeat("a", state.MaxNameSize+1)} {
			says(t, errOf(s.Open().Read(t.Context(), named(name))), "the name")
		}
	})
}
