package providers

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pillion-iac/pillion/envelope"
	"github.com/pillion-iac/pillion/internal/debuglog"
	"github.com/pillion-iac/pillion/internal/parallel"
	"github.com/pillion-iac/pillion/internal/retry"
	"github.com/pillion-iac/pillion/internal/test/must"
)

const planted = "tangerine"

var errPlanted = errors.New(planted)

// A leaky is a store and a key with a secret in every result.
type leaky struct{}

func (leaky) Get(context.Context, string, int64) ([]byte, string, error) {
	return []byte(planted), planted, nil
}
func (leaky) Put(context.Context, string, []byte, string) (string, error) { return "", errPlanted }
func (leaky) List(context.Context, string) ([]Entry, error)               { return nil, errPlanted }
func (leaky) Delete(context.Context, string) error                        { return nil }
func (leaky) ID() string                                                  { return "toy://key" }
func (leaky) Wrap(context.Context, []byte, string) (envelope.Wrap, error) {
	return envelope.Wrap{}, errPlanted
}
func (leaky) Unwrap(context.Context, envelope.Wrap, string) ([]byte, error) {
	return []byte(planted), nil
}

func TestEveryCallIsLoggedWithoutSecrets(t *testing.T) {
	var log strings.Builder
	t.Cleanup(func() { must.Do(t, debuglog.Start(io.Discard)) })
	t.Setenv(debuglog.Variable, "debug")
	must.Do(t, debuglog.Start(&log))

	ctx, store, key := t.Context(), BoundedStore(leaky{}), BoundedKey(leaky{})
	_, _, _ = store.Get(ctx, "a/head", 1)
	_, _ = store.Put(ctx, "a/head", []byte(planted), planted)
	_, _ = store.List(ctx, "a/")
	_ = store.Delete(ctx, "a/head")
	_, _ = key.Wrap(ctx, []byte(planted), planted)
	_, _ = key.Unwrap(ctx, envelope.Wrap{Data: []byte(planted)}, planted)
	source := ReadEach(func(context.Context, string) Secret { return Secret{Value: []byte(planted), Err: errPlanted} })
	must.Get(Catalog{Secrets: map[string]SecretSource{"toy": source}}.SecretSource("toy://"+planted)).Read(ctx, []string{"toy://" + planted})

	server, client := serveTLS(t, false, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Query().Has("break") {
			panic(http.ErrAbortHandler)
		}
		w.Header().Set("X-Secret", planted)
		http.Error(w, planted, http.StatusTeapot)
	})
	host := server.Listener.Addr().String()
	for _, query := range []string{"?sig=", "?break="} {
		_ = fetch(ctx, client, "https://user:"+planted+"@"+host+"/"+planted+query+planted)
	}

	for _, line := range []string{
		`"store get" name=a/head result=ok`, `"store put" name=a/head result=failed`, `"store list" name=a/ result=failed`, `"store delete" name=a/head result=ok`,
		`"key wrap" name=toy://key result=failed`, `"key unwrap" name=toy://key result=ok`, `"secrets read" scheme=toy count=1 result=failed`,
		"http method=GET host=" + host + " status=418", "http method=GET host=" + host + " status=failed",
	} {
		if !strings.Contains(strings.ReplaceAll(log.String(), fmt.Sprint(" pid=", os.Getpid()), ""), line+" took=") {
			t.Errorf("the log lacks %s:\n%s", line, &log)
		}
	}
	if strings.Contains(log.String(), planted) {
		t.Errorf("the log holds a secret:\n%s", &log)
	}
}

// A slow store serves parallel.Limit deletions at a time, as a service does.
type slow struct {
	Store
	service turns
	each    time.Duration
}

func (s slow) Delete(ctx context.Context, _ string) error {
	release, err := s.service.take(ctx)
	if err != nil {
		return err
	}
	defer release()
	return retry.Sleep(ctx, s.each)
}

func TestOnlyACallsOwnTimeCounts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := BoundedStore(slow{service: newTurns(), each: CallTimeout / 2})
		parallel.Range(10, func(int) {
			parallel.Range(parallel.Limit, func(int) {
				if err := store.Delete(t.Context(), "key"); err != nil {
					t.Errorf("a call that had to queue: %v", err)
				}
			})
		})
		stuck := BoundedStore(slow{service: newTurns(), each: 2 * CallTimeout})
		if err := stuck.Delete(t.Context(), "key"); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("a call that never finishes: %v", err)
		}
	})
}
