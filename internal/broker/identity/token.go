package identity

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/coreos/go-oidc/v3/oidc"

	"github.com/pillion-iac/pillion/internal/broker/ci"
	"github.com/pillion-iac/pillion/internal/broker/config"
	"github.com/pillion-iac/pillion/internal/debuglog"
	"github.com/pillion-iac/pillion/internal/files"
	"github.com/pillion-iac/pillion/providers"
)

const (
	maxTokenSize = 64 << 10
	// jwtStart is `{"` in base64.
	jwtStart = "eyJ"
	// clockSkew is how far ahead of this machine's clock the issuer's may be.
	clockSkew = 2 * time.Minute
)

// A token is a JWT that has been read, but not verified.
type token struct {
	providers.Token
	claims claims
	origin ci.Origin
}

// parse reads a JWT. Its errors continue a sentence about the token.
func parse(text string) (*token, error) {
	if len(text) > maxTokenSize {
		return nil, fmt.Errorf("is longer than %d bytes", maxTokenSize)
	}
	text = strings.TrimSpace(text)
	if text == "" {
		return nil, errors.New("is empty")
	}
	var header, body claims
	parts := strings.Split(text, ".")
	if len(parts) != 3 || strings.ContainsAny(text, " \t\r\n") || !header.decode(parts[0]) || !body.decode(parts[1]) {
		return nil, errors.New("is not a JWT, which is three base64url parts joined by dots, on one line with nothing around it")
	}
	if parts[2] == "" || strings.EqualFold(header.text("alg"), "none") {
		return nil, errors.New("is not signed (alg); use the token as its issuer gave it")
	}
	return &token{claims: body, Token: providers.Token{
		JWT: text, Issuer: body.text("iss"), Subject: body.text("sub"), Audience: body.values("aud"), Expires: body.time("exp"),
	}}, nil
}

func (t *token) checkTimes(now time.Time) error {
	for _, claim := range []string{"nbf", "iat"} {
		if early := t.claims.time(claim).Sub(now); early > clockSkew {
			return fmt.Errorf("is not valid for another %s (%s); this machine's clock is probably behind, so set it right", early.Round(time.Second), claim)
		}
	}
	if t.Expires.IsZero() {
		return errors.New("has no expiry (exp)")
	}
	if now.Before(t.Expires) {
		return nil
	}
	next := "get a new one or give it a longer life, and check this machine's clock"
	if t.origin.Mints {
		next = "it was only just issued, so this machine's clock is probably ahead; set it right"
	}
	return fmt.Errorf("expired %s ago (exp); %s", now.Sub(t.Expires).Round(time.Second), next)
}

// claims is a JSON object whose numbers keep their text.
type claims map[string]any

func (c *claims) decode(part string) bool {
	data, err := base64.RawURLEncoding.DecodeString(part)
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	return err == nil && decoder.Decode(c) == nil
}

// find looks for name as it is, and then as a path through nested objects, whose own names may have dots.
func (c claims) find(name string) any {
	if value, ok := c[name]; ok {
		return value
	}
	for i, char := range name {
		if inner, ok := c[name[:i]].(map[string]any); ok && char == '.' {
			if value := claims(inner).find(name[i+1:]); value != nil {
				return value
			}
		}
	}
	return nil
}

// values returns a claim as text: one item for a scalar, each for an array, none for anything else.
func (c claims) values(name string) []string {
	value := c.find(name)
	items, ok := value.([]any)
	if !ok {
		items = []any{value}
	}
	var texts []string
	for _, item := range items {
		switch item.(type) {
		case string, json.Number, bool:
			texts = append(texts, fmt.Sprint(item))
		}
	}
	return texts
}

// text returns the first of the named claims that is not empty.
func (c claims) text(names ...string) string {
	for _, name := range names {
		if values := c.values(name); len(values) > 0 && values[0] != "" {
			return values[0]
		}
	}
	return ""
}

func (c claims) time(name string) time.Time {
	seconds, err := strconv.ParseFloat(c.text(name), 64)
	if err != nil {
		return time.Time{}
	}
	return time.UnixMilli(int64(seconds * 1000))
}

const maxReplySize = 1 << 20

// An issuer is one that the configuration names. The token is not verified yet, so it never chooses the host that is asked.
type issuer struct{ url, caFile string }

// verifiers holds, for each issuer, a function that discovers it once.
type verifiers map[issuer]func() (*oidc.IDTokenVerifier, error)

func (s *Source) newVerifiers(ctx context.Context, dir string, rules []config.Rule) verifiers {
	all := verifiers{}
	for _, rule := range rules {
		if !rule.Local {
			from := issuer{rule.Issuer, rule.CAFile}
			all[from] = sync.OnceValues(func() (*oidc.IDTokenVerifier, error) { return s.discover(ctx, from, dir) })
		}
	}
	if len(all) == 1 {
		// With no doubt about the issuer, it is discovered while the token is on its way.
		for _, discover := range all {
			go func() { _, _ = discover() }()
		}
	}
	return all
}

// verify checks that the rule's issuer signed the token.
func (s *Source) verify(ctx context.Context, all verifiers, rule config.Rule, token *token) error {
	defer debuglog.Step("verify token", "issuer", rule.Issuer)()
	verifier, err := all[issuer{rule.Issuer, rule.CAFile}]()
	if err != nil {
		return err
	}
	if _, err := verifier.Verify(ctx, token.JWT); err != nil {
		return fmt.Errorf("the signature on the token from %s cannot be verified with the keys of %s: %s", token.origin.Name, rule.Issuer, s.redact(err.Error()))
	}
	return nil
}

func (s *Source) discover(ctx context.Context, from issuer, dir string) (*oidc.IDTokenVerifier, error) {
	transport, err := from.transport(dir)
	if err != nil {
		return nil, fmt.Errorf("ca_file: %w", err)
	}
	provider, err := oidc.NewProvider(oidc.ClientContext(ctx, patient(transport)), from.url)
	if err != nil {
		return nil, fmt.Errorf("cannot verify this job's token, because the issuer %s cannot be read: %s; check that this machine reaches it, and give the rule a `ca_file` if its certificate is private",
			from.url, s.redact(err.Error()))
	}
	// The audience is matched for each rule, and checkTimes has checked the times. Both explain a refusal better than the library.
	return provider.Verifier(&oidc.Config{SkipClientIDCheck: true, SkipExpiryCheck: true}), nil
}

func (i issuer) transport(dir string) (http.RoundTripper, error) {
	if i.caFile == "" {
		return providers.HTTPClient().Transport, nil
	}
	path, err := files.Path(dir, i.caFile)
	if err != nil {
		return nil, err
	}
	return providers.TrustingTransport(path)
}

// patient returns a client that retries passing failures, and bounds each call in time and size.
func patient(transport http.RoundTripper) *http.Client {
	return providers.RetryingClient(limited{transport})
}

type limited struct{ next http.RoundTripper }

func (l limited) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := l.next.RoundTrip(request)
	if err == nil {
		response.Body = http.MaxBytesReader(nil, response.Body, maxReplySize)
	}
	return response, err
}
