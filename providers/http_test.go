package providers

import (
	"context"
	"encoding/pem"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/pillion-iac/pillion/internal/parallel"
	"github.com/pillion-iac/pillion/internal/test/must"
)

// serveTLS returns a server, and a client that trusts it through TrustingTransport.
func serveTLS(t *testing.T, http2 bool, handler http.HandlerFunc) (*httptest.Server, *http.Client) {
	server := httptest.NewUnstartedServer(handler)
	server.EnableHTTP2 = http2
	server.StartTLS()
	t.Cleanup(server.Close)
	ca := filepath.Join(t.TempDir(), "ca.pem")
	must.Do(t, os.WriteFile(ca, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}), 0o600))
	return server, &http.Client{Transport: must.Get(TrustingTransport(ca))}
}

func send(ctx context.Context, client *http.Client, url string) (*http.Response, error) {
	return client.Do(must.Get(http.NewRequestWithContext(ctx, http.MethodGet, url, nil)))
}

func fetch(ctx context.Context, client *http.Client, url string) error {
	resp, err := send(ctx, client, url)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	_, err = io.Copy(io.Discard, resp.Body)
	return err
}

func TestNestedCallsShareOneLimit(t *testing.T) {
	for protocol, http2 := range map[string]bool{"HTTP/1.1": false, "HTTP/2.0": true} {
		t.Run(protocol, func(t *testing.T) {
			var inFlight, served atomic.Int64
			full := make(chan struct{})
			fill := sync.OnceFunc(func() { close(full) })
			server, client := serveTLS(t, http2, func(w http.ResponseWriter, r *http.Request) {
				now := inFlight.Add(1)
				defer inFlight.Add(-1)
				if now > parallel.Limit || r.Proto != protocol {
					t.Errorf("%d requests are in flight, over %s", now, r.Proto)
				}
				if now == parallel.Limit {
					fill()
				}
				// A reply that is still on its way counts, and none ends until the limit has been reached.
				_, _ = w.Write(make([]byte, 2*shortReply))
				w.(http.Flusher).Flush()
				<-full
				served.Add(1)
			})
			parallel.Range(20, func(int) {
				parallel.Range(20, func(int) {
					if err := fetch(t.Context(), client, server.URL); err != nil {
						t.Error(err)
					}
				})
			})
			if served.Load() != 400 {
				t.Errorf("%d of 400 requests were served", served.Load())
			}
		})
	}
}

func TestNoTurnIsKeptForEver(t *testing.T) {
	server, client := serveTLS(t, true, func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/long":
			_, _ = w.Write(make([]byte, 2*shortReply))
		case "/broken":
			panic(http.ErrAbortHandler)
		default:
			http.Error(w, "log in first", http.StatusUnauthorized)
		}
	})
	// Each round would keep a turn, so the last could not start.
	for range parallel.Limit + 1 {
		refusal, err := send(t.Context(), client, server.URL)
		must.Do(t, err)
		defer refusal.Body.Close()

		ctx, cancel := context.WithCancel(t.Context())
		forgotten, err := send(ctx, client, server.URL+"/long")
		cancel()
		must.Do(t, err)
		defer forgotten.Body.Close()

		if fetch(t.Context(), client, server.URL+"/broken") == nil {
			t.Fatal("a broken reply gave no error")
		}
	}
}

func TestWaitingForATurnEndsWithTheContext(t *testing.T) {
	for range parallel.Limit {
		t.Cleanup(must.Get(TakeTurn(t.Context(), "busy")))
	}
	must.Get(TakeTurn(t.Context(), "another service"))()
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := TakeTurn(ctx, "busy"); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

func TestGuardRefusesPlainHTTP(t *testing.T) {
	// With nothing behind the guard, the request can go nowhere.
	if err := fetch(t.Context(), &http.Client{Transport: Guard(nil)}, "http://service.example"); !errors.Is(err, ErrPlainHTTP) {
		t.Errorf("got %v", err)
	}
}

func TestTrustingTransportNeedsCertificates(t *testing.T) {
	if must.Get(TrustingTransport("")) != HTTPClient().Transport {
		t.Error("without a file, the transport is not the shared one")
	}
	if _, err := TrustingTransport(os.DevNull); err == nil || !strings.Contains(err.Error(), "no PEM certificate") {
		t.Errorf("got %v", err)
	}
}

func TestRetryingClientRidesOutAFailure(t *testing.T) {
	var calls atomic.Int64
	server, client := serveTLS(t, false, func(w http.ResponseWriter, _ *http.Request) {
		if calls.Add(1) == 1 {
			w.WriteHeader(http.StatusBadGateway)
		}
	})
	must.Do(t, fetch(t.Context(), RetryingClient(client.Transport), server.URL))
	if calls.Load() != 2 {
		t.Errorf("got %d calls", calls.Load())
	}
}
