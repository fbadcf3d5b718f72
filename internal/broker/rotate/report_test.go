package rotate_test

import (
	"bytes"
	"errors"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/pillion-iac/pillion/envelope"
	"github.com/pillion-iac/pillion/internal/broker/audit"
	"github.com/pillion-iac/pillion/internal/broker/identity"
	"github.com/pillion-iac/pillion/internal/broker/rotate"
	"github.com/pillion-iac/pillion/internal/broker/state"
	"github.com/pillion-iac/pillion/internal/test/must"
	"github.com/pillion-iac/pillion/internal/test/rig/memrig"
)

func TestAKeyVersionIsFreeOnlyOnceHistoryHasMoved(t *testing.T) {
	withFixture(t, false, func(t *testing.T, f *fixture) {
		must.Do(t, f.Key.RotateKey(t.Context()))
		f.readable()
		f.verdict(f.Key, "v1", rotate.InUse, "")
		must.Do(t, f.Open().AddDataKey(t.Context(), 2, f.Keys, nil))
		f.Write("app", "the current version is under v2")
		advises(t, f.verdict(f.Key, "v1", rotate.NotYet, "not finished").Reason, rotate.ErrUnfinished, "")
		f.rotate(ifDue)
		f.verdict(f.Key, "v1", rotate.Retirable, "")
		f.verdict(f.Key, "v2", rotate.InUse, "")
		f.Key.Destroy("v1")
		f.opensAlone()
		f.Write("app", f.Text(f.Open().ReadVersion(t.Context(), state.Name{Path: "app"}, 1)))
		equal(t, f.Read("app"), "one")

		f.rotate(rotate.Options{Master: true})
		f.verdict(f.Key, "v2", rotate.Retirable, "")
	})
}

func TestNoKeyIsFreedWhileAnOlderLockIsHeld(t *testing.T) {
	for _, name := range []string{"app", "never-written"} {
		withFixture(t, name == "app", func(t *testing.T, f *fixture) {
			lock := f.Lock(name, "alice")
			f.configure(memrig.NewKey("mem://second"), f.Key)
			says(t, errOf(f.run(plain)), "locked since before the rotation, by alice")
			f.verdict(f.Key, "v1", rotate.NotYet, "alice")
			must.Do(t, errOf(lock.Store(t.Context(), envelope.NewContent([]byte("under the old key")))))
			must.Do(t, lock.Release(t.Context()))
			f.verdict(f.Key, "v1", rotate.NotYet, "not finished")

			f.Lock("db", "a newer lock holds nothing up")
			equal(t, f.rotate(ifDue).Made, false)
			f.verdict(f.Key, "v1", rotate.Retirable, "")
			f.Key.Destroy("")
			f.opensAlone()
			equal(t, f.Read(name), "under the old key")
		})
	}
}

func TestNoKeyIsFreedWhileAnyObjectIsUnreadable(t *testing.T) {
	for _, part := range []string{"states/db/head", "states/db/versions/", "secrets/"} {
		withFixture(t, false, func(t *testing.T, f *fixture) {
			f.configure(memrig.NewKey("mem://second"), f.Key)
			key, old := f.find(part)
			f.Bucket.Set(key, old[:len(old)-1])
			result, err := f.run(plain)
			advises(t, err, rotate.ErrUnfinished, "")
			equal(t, errors.Is(err, envelope.ErrDamaged), true)
			equal(t, result.Survey.Resealed, 5)
			f.verdict(f.Key, "v1", rotate.NotYet, key)
			f.Bucket.Set(key, old)
			f.rotate(ifDue)
			f.verdict(f.Key, "v1", rotate.Retirable, "")

			f.Bucket.Set(key, old)
			f.verdict(f.Key, "v1", rotate.NotYet, "revoked by a rotation")
			equal(t, f.report().Unfinished, true)
			_, stateErr := f.Open().Read(t.Context(), state.Name{Path: "db"})
			equal(t, errors.Is(errors.Join(stateErr, errOf(f.Open().Get(t.Context(), password))), state.ErrRevoked), true)
		})
	}
}

// find returns the only object whose key starts with prefix.
func (f *fixture) find(prefix string) (key string, data []byte) {
	for key, data := range f.Bucket.Snapshot() {
		if strings.HasPrefix(key, prefix) {
			return key, data
		}
	}
	f.t.Fatalf("nothing is under %s", prefix)
	return "", nil
}

func TestAKeyInUseUnderAnotherURLIsNotFreed(t *testing.T) {
	withFixture(t, false, func(_ *testing.T, f *fixture) {
		f.configure(f.Key.Alias("mem://alias"), f.Key)
		f.rotate(plain)
		f.verdict(f.Key, "v1", rotate.NotYet, "it is a key that is still in use")

		silent := memrig.NewKey(f.Key.ID())
		silent.Fail(memrig.ErrDown)
		f.configure(f.policy.Keys[0], silent)
		f.verdict(f.Key, "v1", rotate.NotYet, "does not answer")
	})
}

func TestVerifyAccountsForEveryVersion(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := &fixture{Site: memrig.NewSite(t, false), t: t}
		engine := f.Open()
		problems := func(phrases ...string) []state.Problem {
			t.Helper()
			result, err := rotate.Verify(t.Context(), engine, f.Bucket, nil)
			must.Do(t, err)
			if !slices.EqualFunc(result.Problems, phrases, func(p state.Problem, phrase string) bool { return strings.Contains(p.Err.Error(), phrase) }) {
				t.Fatalf("got %+v, want %q", result.Problems, phrases)
			}
			return result.Problems
		}
		file := func(entry *audit.Entry) []byte {
			line, err := entry.Sign(engine.SigningKey(), 0)
			must.Do(t, err)
			must.Do(t, audit.Write(t.Context(), f.Bucket, entry.ID(), line))
			return line
		}
		run := audit.Begin("prod", identity.Who{}, "write", "terraform apply")
		lock := f.Lock("app", run.ID())
		for range 2 {
			must.Do(t, errOf(lock.Store(t.Context(), envelope.NewContent([]byte("one")))))
		}
		problems()
		must.Do(t, lock.Release(t.Context()))
		const missing = `the record of version 1 of state "app"`
		advises(t, problems(missing)[0].Err, rotate.ErrRecordMissing, "app")
		line := file(run)
		problems()

		f.Bucket.Set("audit/"+run.ID(), bytes.Replace(line, []byte("apply"), []byte("plan"), 1))
		problems("it was changed", missing)
		must.Do(t, f.Bucket.Delete(t.Context(), "audit/"+run.ID()))
		unlock := audit.Begin("prod", identity.Who{}, "write", "pillion state unlock")
		unlock.Note(func(r *audit.Record) { r.Forced = []audit.Forced{{State: "app", Run: run.ID()}} })
		file(unlock)
		problems()
	})
}
