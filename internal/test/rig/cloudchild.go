package rig

import (
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/pillion-iac/pillion/internal/environ"
	"github.com/pillion-iac/pillion/providers"
)

// NewCipher returns AES-256-GCM under a new key, for a stub of a key service.
func NewCipher() cipher.AEAD {
	key := make([]byte, 32)
	rand.Read(key)
	block, err := aes.NewCipher(key)
	if err != nil {
		panic(err)
	}
	aead, err := cipher.NewGCMWithRandomNonce(block)
	if err != nil {
		panic(err)
	}
	return aead
}

// A LoginEndpoint is a login's endpoint, served as a session serves it.
type LoginEndpoint struct {
	providers.Endpoint
	providers.Child
}

// ServeLogin opens login and serves its endpoint.
func ServeLogin(t testing.TB, login providers.Login) LoginEndpoint {
	t.Helper()
	if err := login.Open(t.Context()); err != nil {
		t.Fatal(err)
	}
	mux, path := http.NewServeMux(), "/"+login.Name()
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	at := providers.Endpoint{URL: server.URL + path, Token: rand.Text(), Dir: t.TempDir()}
	child, err := login.Child(at)
	if err != nil {
		t.Fatal(err)
	}
	mux.Handle(path+"/", http.StripPrefix(path, child.Handler))
	return LoginEndpoint{at, child}
}

// Rerun runs the test binary as the login's child, with inherited as all of the
// environment that the login has to change, and returns what it printed.
func (e LoginEndpoint) Rerun(t testing.TB, inherited ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), os.Args[0])
	cmd.Env = environ.Change{Unset: e.Unset, Set: e.Set}.Apply(inherited)
	var stderr strings.Builder
	cmd.Stderr = &stderr
	output, err := cmd.Output()
	if err != nil {
		t.Fatalf("the child failed: %v\n%s", err, &stderr)
	}
	return string(output)
}

// WaitsForExpiry marks a test that waits seconds for real credentials to end. `make unit` leaves it out, by -short.
func WaitsForExpiry(t testing.TB) {
	t.Helper()
	if testing.Short() {
		t.Skip("this test waits for credentials to expire; `make test` runs it")
	}
}

// Setenv sets the variables of each map for the length of a test.
func Setenv(t testing.TB, envs ...map[string]string) {
	for _, env := range envs {
		for name, value := range env {
			t.Setenv(name, value)
		}
	}
}

// Script puts a shell script first on PATH, in place of a vendor's command.
func Script(t testing.TB, name, body string) {
	t.Helper()
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, name), []byte("#!/bin/sh\n"+body+"\n"), 0o700); err != nil {
		t.Fatal(err)
	}
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
}

// A FinalToken is an issuer whose job cannot ask for another token.
type FinalToken struct{ *Issuer }

// Token returns a token that is not renewable.
func (f FinalToken) Token(ctx context.Context, audience, env string) (providers.Token, error) {
	token, err := f.Issuer.Token(ctx, audience, env)
	token.Renewable = false
	return token, err
}
