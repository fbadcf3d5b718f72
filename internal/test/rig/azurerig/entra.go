// Package azurerig stands in for Azure on loopback: stubs for Entra and Key
// Vault, and azurite for Blob Storage. All serve TLS with one certificate, which
// a process trusts if SSL_CERT_FILE, from any Env, is set before its first connection.
package azurerig

import (
	"crypto/rand"
	"encoding/pem"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"github.com/pillion-iac/pillion/internal/test/must"
	"github.com/pillion-iac/pillion/internal/test/rig"
)

// The ids of the one application that Entra knows.
const (
	TenantID       = "11111111-1111-1111-1111-111111111111"
	ClientID       = "22222222-2222-2222-2222-222222222222"
	SubscriptionID = "33333333-3333-3333-3333-333333333333"
)

// Entra trades an issuer's tokens for access tokens. Set its fields before the first request.
type Entra struct {
	URL string
	// Subject is the one that the federated credential trusts; at first, the issuer's.
	Subject string
	// Lifetime is how long each access token lasts.
	Lifetime time.Duration
	// Requests counts the trades that were asked for, and Refusals those that failed.
	Requests, Refusals atomic.Int64

	issuer   *rig.Issuer
	secret   []byte
	certFile string
}

// NewEntra starts a token service that trusts issuer.
func NewEntra(t testing.TB, issuer *rig.Issuer) *Entra {
	e := &Entra{Lifetime: time.Hour, issuer: issuer, secret: []byte(rand.Text() + rand.Text())}
	e.Subject, _ = issuer.Claims["sub"].(string)
	mux := http.NewServeMux()
	mux.HandleFunc("POST /"+TenantID+"/oauth2/v2.0/token", e.trade)
	server, certFile := serveTLS(t, mux)
	e.URL, e.certFile = server.URL, certFile
	return e
}

// Env returns the variables that send a login here.
func (e *Entra) Env() map[string]string {
	return map[string]string{"AZURE_AUTHORITY_HOST": e.URL, "SSL_CERT_FILE": e.certFile}
}

// YAML is Login as the value of `azure:` in pillion.yaml.
func (*Entra) YAML() string {
	return `{tenant_id: "` + TenantID + `", client_id: "` + ClientID + `", subscription_id: "` + SubscriptionID + `"}`
}

func (e *Entra) trade(w http.ResponseWriter, r *http.Request) {
	e.Requests.Add(1)
	claims, err := e.issuer.Verify(r.PostFormValue("client_assertion"), "api://AzureADTokenExchange")
	resource, isDefault := strings.CutSuffix(r.PostFormValue("scope"), "/.default")
	var refusal string
	switch {
	case r.PostFormValue("grant_type") != "client_credentials" || !isDefault ||
		r.PostFormValue("client_assertion_type") != "urn:ietf:params:oauth:client-assertion-type:jwt-bearer":
		refusal = "AADSTS900144: The request lacks a parameter."
	case r.PostFormValue("client_id") != ClientID:
		refusal = "AADSTS700016: The application is not in this directory."
	case err != nil:
		refusal = "AADSTS700024: The assertion is not valid: " + err.Error()
	case claims.Subject != e.Subject:
		refusal = "AADSTS700213: No federated identity record matches the assertion's subject."
	default:
		rig.WriteJSON(w, map[string]any{"token_type": "Bearer", "access_token": e.Mint(resource), "expires_in": int(e.Lifetime.Seconds())})
		return
	}
	e.Refusals.Add(1)
	w.WriteHeader(http.StatusUnauthorized)
	rig.WriteJSON(w, map[string]string{"error": "invalid_client", "error_description": refusal + "\r\nTrace ID: 0"})
}

// Mint returns an access token for resource.
func (e *Entra) Mint(resource string) string {
	signer, err := jose.NewSigner(jose.SigningKey{Algorithm: jose.HS256, Key: e.secret}, nil)
	if err != nil {
		panic(err)
	}
	now := time.Now().Unix()
	token, err := jwt.Signed(signer).Claims(map[string]any{
		"iss": "https://sts.windows.net/" + TenantID + "/", "aud": resource, "tid": TenantID, "appid": ClientID, "oid": ClientID,
		"iat": now - 60, "nbf": now - 60, "exp": now + 1 + int64(e.Lifetime.Seconds()), "jti": rand.Text(),
	}).Serialize()
	if err != nil {
		panic(err)
	}
	return token
}

// Verify checks that token is Entra's, unexpired and for resource.
func (e *Entra) Verify(token, resource string) error {
	parsed, err := jwt.ParseSigned(token, []jose.SignatureAlgorithm{jose.HS256})
	if err != nil {
		return err
	}
	var claims jwt.Claims
	if err := parsed.Claims(e.secret, &claims); err != nil {
		return err
	}
	return claims.ValidateWithLeeway(jwt.Expected{AnyAudience: []string{resource}}, 0)
}

func serveTLS(t testing.TB, handler http.Handler) (server *httptest.Server, certFile string) {
	server = httptest.NewTLSServer(handler)
	t.Cleanup(server.Close)
	return server, writePEM(t, "CERTIFICATE", server.Certificate().Raw)
}

func writePEM(t testing.TB, kind string, der []byte) string {
	file := filepath.Join(t.TempDir(), "tls.pem")
	must.Do(t, os.WriteFile(file, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600))
	return file
}
