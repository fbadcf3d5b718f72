package audit_test

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"errors"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pillion-iac/pillion/internal/broker/audit"
	"github.com/pillion-iac/pillion/internal/broker/identity"
	"github.com/pillion-iac/pillion/internal/test/rig/memrig"
	"github.com/pillion-iac/pillion/providers"
)

func keyPair(fill byte) (ed25519.PublicKey, ed25519.PrivateKey) {
	private := ed25519.NewKeyFromSeed(bytes.Repeat([]byte{fill}, ed25519.SeedSize))
	return ed25519.PublicKey(private[ed25519.SeedSize:]), private
}

func signed(t *testing.T, key ed25519.PrivateKey, states ...string) (id string, line []byte) {
	entry := audit.Begin("prod", identity.Who{}, "write", "terraform apply <&>")
	entry.Note(func(r *audit.Record) { r.States = states })
	line, err := entry.Sign(key, 3)
	if err != nil {
		t.Fatal(err)
	}
	return entry.ID(), line
}

func TestARecordChecksOnlyAsItWasSigned(t *testing.T) {
	_, private := keyPair(1)
	public, err := audit.ParseKey(audit.FormatKey(private) + "\r\n")
	if err != nil {
		t.Fatal(err)
	}
	id, line := signed(t, private, "b", "a", "b")
	record, err := audit.Check(line, public)
	if err != nil || record.ID != id || record.ExitCode != 3 || !slices.Equal(record.States, []string{"a", "b"}) {
		t.Fatalf("got %+v, %v", record, err)
	}
	_, other := keyPair(2)
	_, foreign := signed(t, other)
	forgeries := [][]byte{nil, foreign, slices.Concat([]byte(`{"record":{"exit_code":0},`), line[1:]), slices.Concat(line, line)}
	for i := range len(line) - 1 {
		forged := bytes.Clone(line)
		forged[i] ^= 1 << (i % 8)
		forgeries = append(forgeries, forged)
	}
	for _, forged := range forgeries {
		if _, err := audit.Check(forged, public); err == nil {
			t.Errorf("this passes: %s", forged)
		}
	}
	if _, err := audit.ParseKey("c2hvcnQ="); err == nil {
		t.Error("a short key is accepted")
	}
}

func TestAFilterPicksRecordsAndHidesNoFault(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		public, private := keyPair(1)
		store, start := new(memrig.Store), time.Now()
		var ids []string
		for _, name := range []string{"app", "db", "app"} {
			id, line := signed(t, private, name)
			if err := errors.Join(audit.Write(t.Context(), store, id, line), audit.Write(t.Context(), store, id, line)); err != nil {
				t.Fatal(err)
			}
			ids = append(ids, id)
			time.Sleep(time.Hour)
		}
		store.Set("audit/copy", store.Snapshot()["audit/"+ids[1]])
		for filter, want := range map[audit.Filter][]string{
			{}:                            ids,
			{State: "app"}:                {ids[0], ids[2]},
			{Since: start.Add(time.Hour)}: ids[1:],
			{Until: start.Add(time.Hour)}: ids[:2],
		} {
			records, faults, err := audit.Read(t.Context(), store, public, filter)
			if err != nil || !slices.EqualFunc(records, want, func(r audit.Record, id string) bool { return r.ID == id }) {
				t.Errorf("%+v: got %+v, %v", filter, records, err)
			}
			if len(faults) != 1 || !strings.Contains(faults[0].Err.Error(), "a copy of record "+ids[1]) {
				t.Errorf("%+v: the faults are %v", filter, faults)
			}
		}
	})
}

func TestWriteDoesNotTakeAConflictForSuccess(t *testing.T) {
	busy := memrig.Intercept(new(memrig.Store), func(_ context.Context, call memrig.Call) memrig.Reply {
		if call.Verb == memrig.Put {
			return memrig.Reply{Err: providers.ErrConflict}
		}
		return call.Send()
	})
	if err := audit.Write(t.Context(), busy, "id", []byte("{}")); err == nil {
		t.Error("a record that was never stored is reported as stored")
	}
}
