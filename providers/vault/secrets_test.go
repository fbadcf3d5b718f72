package vault_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"
	"time"

	"github.com/pillion-iac/pillion/internal/test/must"
	"github.com/pillion-iac/pillion/providers"
	"github.com/pillion-iac/pillion/providers/providertest"
	"github.com/pillion-iac/pillion/providers/vault"
)

func (s server) kv(t *testing.T) {
	for _, mount := range []string{"kv1", "secret"} {
		t.Run(mount, func(t *testing.T) {
			providertest.SecretSource(t, open(t, s.settings(t, "prod")).Secrets(), func(t *testing.T, name string, value []byte) string {
				return s.KV(t, mount+"/suite/"+name, map[string]any{"value": string(value)})
			}, "vault://"+mount+"/suite/missing")
		})
	}
}

func (s server) kvDetails(t *testing.T) {
	s.KV(t, "secret/db", map[string]any{"v": "old"})
	s.KV(t, "secret/db", map[string]any{"v": "new"})
	s.KV(t, "secret/a%20b%3Fc", map[string]any{"v": "odd"})
	s.KV(t, "kv1/typed", map[string]any{"id": json.Number("12345678901234567891"), "list": []bool{true}})
	s.KV(t, "secret/deleted", map[string]any{"v": "gone"})
	s.Do(t, http.MethodDelete, "secret/data/deleted", nil)
	for _, team := range []string{"a", "b"} {
		s.Write(t, "sys/mounts/teams/"+team, map[string]any{"type": "kv"})
		s.KV(t, "teams/"+team+"/x", map[string]any{"v": team})
	}
	s.Role(t, "teams", s.issuer, `path "teams/*" { capabilities = ["read"] }`, nil)

	account := open(t, s.settings(t, "prod"))
	for url, want := range map[string]string{
		"vault://secret/db": `{"v":"new"}`, "vault://secret/db?version=1": `{"v":"old"}`, "vault://secret/db?kv=2": `{"v":"new"}`,
		"vault://secret/a%20b%3Fc": `{"v":"odd"}`, "vault://kv1/typed": `{"id":12345678901234567891,"list":[true]}`,
	} {
		if got := read(t, account, url); string(got.Value) != want {
			t.Errorf("%s: got %s, %v; want %s", url, got.Value, got.Err, want)
		}
	}
	for _, url := range []string{"vault://secret/deleted", "vault://secret/db?version=9", "vault://secret/data/db"} {
		if err := read(t, account, url).Err; !errors.Is(err, providers.ErrNotFound) {
			t.Errorf("%s: got %v", url, err)
		}
	}
	wantFailure(t, read(t, account, "vault://teams/a/x").Err, "403", "policy")
	wantFailure(t, read(t, account, "vault://mistyped/x").Err, "check the path")
	wantFailure(t, read(t, account, "vault://kv1/typed?version=1").Err, "only KV 2")

	nested := open(t, s.settings(t, "teams")).Secrets().Read(t.Context(), []string{"vault://teams/a/x", "vault://teams/b/x", "vault://teams/c/x"})
	if string(nested[0].Value) != `{"v":"a"}` || string(nested[1].Value) != `{"v":"b"}` || nested[2].Err == nil {
		t.Errorf("nested mounts gave %+v", nested)
	}
}

func (s server) fiftySecrets(t testing.TB) (urls []string) {
	for i := range 50 {
		urls = append(urls, s.KV(t, fmt.Sprint("secret/fifty/", i), map[string]any{"value": "x"}))
	}
	return urls
}

func (s server) roundTrips(t *testing.T) {
	url := s.TransitKey(t, "counted")
	wrap := must.Get(must.Get(open(t, s.settings(t, "prod")).Transit(url)).Wrap(t.Context(), make([]byte, 32), "b"))
	account, requests := s.watched(t)
	for _, secret := range account.Secrets().Read(t.Context(), s.fiftySecrets(t)) {
		must.Do(t, secret.Err)
	}
	must.Get(must.Get(account.Transit(url)).Unwrap(t.Context(), wrap, "b"))
	for part, want := range map[string]int{"/login": 1, "/mounts/": 1, "/secret/data/": 50, "/transit/": 1, "/v1/": 53} {
		if got := requests.count(part); got != want {
			t.Errorf("got %d requests for %s, want %d", got, part, want)
		}
	}
}

// BenchmarkFiftySecrets reads on a person's token, over new connections. Each
// connection and each request costs a round trip of 25 ms.
func BenchmarkFiftySecrets(b *testing.B) {
	s := newServer(b)
	urls, proxy := s.fiftySecrets(b), s.proxy()
	var fresh sync.Map
	far := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		delay := 25 * time.Millisecond
		if _, first := fresh.LoadAndDelete(r.RemoteAddr); first {
			delay *= 2
		}
		time.Sleep(delay)
		proxy.ServeHTTP(w, r)
	}))
	far.Config.ConnState = func(conn net.Conn, state http.ConnState) {
		if state == http.StateNew {
			fresh.Store(conn.RemoteAddr().String(), true)
		}
	}
	far.Start()
	defer far.Close()
	b.Setenv("VAULT_ADDR", far.URL)
	b.Setenv("VAULT_TOKEN", s.RootToken)
	for b.Loop() {
		for _, secret := range vault.New(providers.Settings{Tokens: providers.NoTokens{}}).Secrets().Read(b.Context(), urls) {
			must.Do(b, secret.Err)
		}
	}
}
