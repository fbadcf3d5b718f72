package identity

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/pillion-iac/pillion/internal/broker/ci"
	"github.com/pillion-iac/pillion/internal/debuglog"
	"github.com/pillion-iac/pillion/internal/files"
	"github.com/pillion-iac/pillion/providers"
)

// A Source gives the job's tokens, as a providers.TokenSource. It verifies none of them.
type Source struct {
	systems ci.Systems
	// origin counts only if hasOrigin is set. A job may have tokens in token_env variables alone.
	origin                 ci.Origin
	hasOrigin, hasTokenEnv bool
	// minted maps an audience to its *providers.Renewing[*token].
	minted sync.Map
}

// Detect returns the job's source of tokens. TokenEnvs names other variables that may hold one.
func Detect(systems ci.Systems, tokenEnvs ...string) *Source {
	origin, hasOrigin := systems.Origin()
	// Pillion's own variables come before any system's.
	if os.Getenv(ci.TokenFileVariable) != "" {
		origin, hasOrigin = ci.Origin{Name: "the file that " + ci.TokenFileVariable + " names", Fetch: readTokenFile}, true
	} else if os.Getenv(ci.TokenVariable) != "" {
		origin, hasOrigin = ci.FromVariable(ci.TokenVariable), true
	}
	hasTokenEnv := slices.ContainsFunc(tokenEnvs, func(name string) bool { return os.Getenv(name) != "" })
	return &Source{systems: systems, origin: origin, hasOrigin: hasOrigin, hasTokenEnv: hasTokenEnv}
}

func readTokenFile(context.Context, *http.Client, string) (string, error) {
	path := os.Getenv(ci.TokenFileVariable)
	switch {
	case os.Getenv(ci.TokenVariable) != "":
		return "", errors.New(ci.TokenVariable + " is set too; unset one of them")
	case strings.HasPrefix(path, jwtStart):
		return "", errors.New("the variable holds a token, not a path; put it in " + ci.TokenVariable)
	}
	text, err := files.ReadText(path, maxTokenSize)
	return string(text), err
}

func (s *Source) Available() bool { return s.hasOrigin || s.hasTokenEnv }

// errAbsent means that the job has no token in the place that was asked for.
var errAbsent = errors.New("this job has no token")

// Token returns an unexpired token: from the variable env if that is not
// empty, else one for audience where the CI system lets a job choose.
func (s *Source) Token(ctx context.Context, audience, env string) (providers.Token, error) {
	token, err := s.get(ctx, audience, env)
	if err != nil {
		return providers.Token{}, err
	}
	return token.Token, nil
}

func (s *Source) get(ctx context.Context, audience, env string) (*token, error) {
	switch {
	case env != "" && os.Getenv(env) == "":
		return nil, fmt.Errorf("%w in %s, which `token_env` names; set that variable in the job", errAbsent, env)
	case env != "":
		return s.fetch(ctx, ci.FromVariable(env), audience)
	case !s.hasOrigin:
		return nil, fmt.Errorf("%w for the audience %s; name its variable with `token_env`, or put it in %s", errAbsent, audience, ci.TokenVariable)
	case !s.origin.Mints:
		return s.fetch(ctx, s.origin, audience)
	}
	cache, _ := s.minted.LoadOrStore(audience, &providers.Renewing[*token]{Fetch: func(ctx context.Context) (*token, time.Time, error) {
		token, err := s.fetch(ctx, s.origin, audience)
		if err != nil {
			return nil, time.Time{}, err
		}
		return token, token.Expires, nil
	}})
	fresh, _, err := cache.(*providers.Renewing[*token]).Get(ctx)
	if err != nil && ctx.Err() != nil {
		err = fmt.Errorf("no token came from %s: %w", s.origin.Name, context.Cause(ctx))
	}
	return fresh, err
}

// fetch gets a token from origin, and checks its form and its times.
func (s *Source) fetch(ctx context.Context, origin ci.Origin, audience string) (*token, error) {
	defer debuglog.Step("get token", "from", origin.Name, "audience", audience)()
	text, err := origin.Fetch(ctx, patient(providers.HTTPClient().Transport), audience)
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		complaint := strings.Split(strings.TrimSpace(string(exit.Stderr)), "\n")
		err = fmt.Errorf("%w %s", err, s.redact(complaint[len(complaint)-1]))
	}
	if err != nil {
		return nil, fmt.Errorf("cannot get a token from %s: %w", origin.Name, err)
	}
	token, err := parse(text)
	if err == nil {
		token.origin, token.Renewable = origin, !origin.Fixed
		err = token.checkTimes(time.Now())
	}
	if err != nil {
		return nil, fmt.Errorf("the token from %s %w", origin.Name, err)
	}
	return token, nil
}

// redact makes another program's words fit on a line, without this job's tokens.
func (s *Source) redact(text string) string {
	secret, _ := s.systems.Variables()
	for _, value := range values(secret) {
		text = strings.ReplaceAll(text, value, "[token]")
	}
	text = regexp.MustCompile(`\S*`+jwtStart+`\S*`).ReplaceAllString(text, "[token]")
	return fmt.Sprintf("%.300s", strings.Join(strings.Fields(text), " "))
}

// values returns what these variables hold, where they hold anything.
func values(names []string) (held []string) {
	for _, name := range names {
		if value := strings.TrimSpace(os.Getenv(name)); value != "" {
			held = append(held, value)
		}
	}
	return held
}
