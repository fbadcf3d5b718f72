package rig

import (
	"context"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"maps"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"github.com/pillion-iac/pillion/providers"
)

// An Issuer is an OIDC issuer with GitHub Actions' token service.
// Set its fields before the first request.
type Issuer struct {
	URL string
	// Claims go into every token.
	Claims map[string]any
	// Lifetime is how long each token lasts.
	Lifetime time.Duration
	// Minted counts the tokens that have been signed.
	Minted atomic.Int64

	key *rsa.PrivateKey
}

const requestToken = "github-request-token-4f1c"

// NewIssuer starts an issuer whose tokens say that they are for prod in acme/infra.
func NewIssuer(t testing.TB) *Issuer {
	t.Helper()
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	if err != nil {
		t.Fatal(err)
	}
	issuer := &Issuer{key: key, Lifetime: 5 * time.Minute, Claims: map[string]any{
		"sub": "repo:acme/infra:environment:prod", "repository": "acme/infra", "environment": "prod",
		"event_name": "push", "ref": "refs/heads/main", "sha": "0123abcd", "run_id": "42", "actor": "ci-bot",
	}}
	mux := http.NewServeMux()
	mux.HandleFunc("/.well-known/openid-configuration", func(w http.ResponseWriter, _ *http.Request) {
		WriteJSON(w, map[string]any{
			"issuer": issuer.URL, "jwks_uri": issuer.URL + "/jwks",
			"id_token_signing_alg_values_supported": []string{"RS256"},
		})
	})
	mux.HandleFunc("/jwks", func(w http.ResponseWriter, _ *http.Request) {
		WriteJSON(w, jose.JSONWebKeySet{Keys: []jose.JSONWebKey{{Key: &key.PublicKey, Algorithm: "RS256", Use: "sig"}}})
	})
	mux.HandleFunc("/token", func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer "+requestToken {
			http.Error(w, "bad request token", http.StatusUnauthorized)
			return
		}
		WriteJSON(w, map[string]string{"value": issuer.Sign(map[string]any{"aud": r.URL.Query().Get("audience")})})
	})
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	issuer.URL = server.URL
	return issuer
}

// GitHubEnv returns the variables through which a GitHub Actions job gets tokens.
func (i *Issuer) GitHubEnv() map[string]string {
	return map[string]string{
		"ACTIONS_ID_TOKEN_REQUEST_URL":   i.URL + "/token?api-version=2.0",
		"ACTIONS_ID_TOKEN_REQUEST_TOKEN": requestToken,
	}
}

// Sign returns a token with the issuer's claims, replaced by any in overrides.
func (i *Issuer) Sign(overrides map[string]any) string {
	claims := map[string]any{"iss": i.URL, "iat": time.Now().Unix(), "exp": time.Now().Add(i.Lifetime).Unix(), "jti": rand.Text()}
	maps.Copy(claims, i.Claims)
	maps.Copy(claims, overrides)
	signer, err := jose.NewSigner(jose.SigningKey{Algorithm: jose.RS256, Key: i.key}, nil)
	if err != nil {
		panic(err)
	}
	token, err := jwt.Signed(signer).Claims(claims).Serialize()
	if err != nil {
		panic(err)
	}
	i.Minted.Add(1)
	return token
}

// Available reports true: an issuer always has a token.
func (*Issuer) Available() bool { return true }

// Token makes the issuer a providers.TokenSource.
func (i *Issuer) Token(_ context.Context, audience, _ string) (providers.Token, error) {
	subject, _ := i.Claims["sub"].(string)
	return providers.Token{
		JWT: i.Sign(map[string]any{"aud": audience}), Issuer: i.URL, Subject: subject,
		Audience: []string{audience}, Expires: time.Now().Add(i.Lifetime), Renewable: true,
	}, nil
}

// Verify checks a token's signature, issuer, audience and expiry, as a cloud does.
func (i *Issuer) Verify(token, audience string) (jwt.Claims, error) {
	var claims jwt.Claims
	parsed, err := jwt.ParseSigned(token, []jose.SignatureAlgorithm{jose.RS256})
	if err != nil {
		return claims, err
	}
	if err := parsed.Claims(&i.key.PublicKey, &claims); err != nil {
		return claims, err
	}
	return claims, claims.ValidateWithLeeway(jwt.Expected{Issuer: i.URL, AnyAudience: []string{audience}}, 0)
}

// PublicKeyPEM returns the key that verifies the issuer's tokens.
func (i *Issuer) PublicKeyPEM() string {
	der, err := x509.MarshalPKIXPublicKey(&i.key.PublicKey)
	if err != nil {
		panic(err)
	}
	return string(pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: der}))
}

// WriteJSON answers a request with value.
func WriteJSON(w http.ResponseWriter, value any) {
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(value)
}
