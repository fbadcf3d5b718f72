package identity

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/pillion-iac/pillion/internal/broker/ci"
	"github.com/pillion-iac/pillion/internal/broker/config"
	"github.com/pillion-iac/pillion/internal/debuglog"
	"github.com/pillion-iac/pillion/internal/test/must"
	"github.com/pillion-iac/pillion/internal/test/rig"
	"github.com/pillion-iac/pillion/providers"
	"github.com/pillion-iac/pillion/providers/aws"
	"github.com/pillion-iac/pillion/providers/azure"
	"github.com/pillion-iac/pillion/providers/gcp"
	"github.com/pillion-iac/pillion/providers/vault"
)

type object = map[string]any

var systems = ci.Systems{ci.GitHub{}, ci.GitLab{}, ci.AzurePipelines{}, ci.Buildkite{}, ci.CircleCI{}, ci.Bitbucket{}, ci.Jenkins{}}

// realPath is the PATH that TestMain removes.
var realPath = os.Getenv("PATH")

// TestMain keeps the tests from seeing the CI system that runs them.
func TestMain(m *testing.M) {
	temp := os.TempDir()
	os.Clearenv()
	os.Setenv("TMPDIR", temp)
	os.Exit(m.Run())
}

func setenv(t *testing.T, variables map[string]string) {
	for name, value := range variables {
		t.Setenv(name, value)
	}
}

func write(t *testing.T, path, text string) string {
	t.Helper()
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(text), 0o700)); err != nil {
		t.Fatal(err)
	}
	return path
}

// authorize asks for access to an environment with these settings.
func authorize(t *testing.T, settings string, as, need config.Access) (*Grant, error) {
	t.Helper()
	return authorizeIn(t, t.TempDir(), settings, as, need)
}

func authorizeIn(t *testing.T, dir, settings string, as, need config.Access) (*Grant, error) {
	t.Helper()
	text := "environments:\n  other: {gcp: {provider: p, token_env: OTHER_TOKEN}}\n  prod: {" + settings + "}"
	file, err := config.Load(write(t, filepath.Join(dir, config.FileName), text), config.Catalog{Vendors: []providers.Vendor{aws.Vendor{}, azure.Vendor{}, gcp.Vendor{}, vault.Vendor{}}})
	if err != nil {
		t.Fatal(err)
	}
	return Authorize(t.Context(), Request{File: file, Environment: file.Environments["prod"], As: as, Need: need, CI: systems})
}

func granted(t *testing.T, settings string) *Grant {
	t.Helper()
	grant, err := authorize(t, settings, "", config.Audit)
	if err != nil {
		t.Fatal(err)
	}
	return grant
}

func refused(t *testing.T, settings string, want ...string) {
	t.Helper()
	_, err := authorize(t, settings, "", config.Audit)
	wantError(t, err, want...)
}

func wantError(t *testing.T, err error, want ...string) {
	t.Helper()
	for _, text := range want {
		if err == nil || !strings.Contains(err.Error(), text) || strings.Contains(err.Error(), jwtStart) {
			t.Errorf("got %v\nwant an error with %q and no token", err, text)
		}
	}
}

func rule(access, issuer, claims string, more ...string) string {
	return fmt.Sprintf("{access: %s, issuer: '%s', claims: {%s}, %s}", access, issuer, claims, strings.Join(more, ", "))
}

func allow(rules ...string) string { return "allow: [" + strings.Join(rules, ", ") + "]" }

const localWrite = "{access: write, local: true}"

func sign(issuer *rig.Issuer, claims object) string {
	all := object{"aud": ci.DefaultAudience}
	maps.Copy(all, claims)
	return issuer.Sign(all)
}

func TestFirstMatchWins(t *testing.T) {
	issuer := rig.NewIssuer(t)
	setenv(t, issuer.GitHubEnv())
	t.Setenv("OTHER_TOKEN", "another-environment's")
	rules := allow(localWrite, rule("write", "https://unreached.invalid", "a: b"), rule("write", issuer.URL, "environment: dev"),
		rule("read", issuer.URL, "repository: [x/y, 'acme/*']"), rule("write", issuer.URL, "environment: prod"))
	grant := granted(t, rules)
	who := Who{true, issuer.URL, "repo:acme/infra:environment:prod", "ci-bot", "https://github.com/acme/infra/actions/runs/42", "0123abcd"}
	if grant.Access != config.Read || grant.RuleNumber != 4 || grant.Who != who || issuer.Minted.Load() != 1 {
		t.Errorf("got %s for %#v with %d tokens", grant.Access, grant.Who, issuer.Minted.Load())
	}
	token, _ := grant.Tokens.Token(t.Context(), ci.DefaultAudience, "")
	for _, value := range []string{token.JWT, os.Getenv("ACTIONS_ID_TOKEN_REQUEST_TOKEN"), os.Getenv("OTHER_TOKEN")} {
		if !slices.Contains(grant.Masks, value) {
			t.Errorf("%.10s is not masked", value)
		}
	}
	for _, name := range []string{"OTHER_TOKEN", "ACTIONS_ID_TOKEN_REQUEST_URL", "ARM_ADO_PIPELINE_SERVICE_CONNECTION_ID", ci.TokenFileVariable} {
		if !grant.Hidden.Match(name) {
			t.Errorf("%s is not hidden", name)
		}
	}
	if grant, err := authorize(t, rules, config.Audit, config.Audit); err != nil || grant.Access != config.Audit {
		t.Errorf("--as audit: %v", err)
	}
	_, err := authorize(t, rules, config.Write, config.Read)
	wantError(t, err, "needs write access", "gives read")
	_, err = authorize(t, rules, "", config.Rotate)
	wantError(t, err, "needs rotate access")
	_, err = authorize(t, rules, config.Audit, config.Read)
	wantError(t, err, "--as audit")
}

func TestBadTokensAreRefusedWithTheClaimThatFailed(t *testing.T) {
	issuer, stranger := rig.NewIssuer(t), rig.NewIssuer(t)
	rules := allow(rule("read", issuer.URL, "repository: a/b, environment: c"), rule("write", issuer.URL, "repository: acme/infra, environment: prod"), localWrite)
	in := func(d time.Duration) int64 { return time.Now().Add(d).Unix() }
	good := strings.Split(sign(issuer, nil), ".")
	for token, want := range map[string][]string{
		sign(issuer, object{"exp": in(-time.Second)}):       {"expired", "(exp)"},
		sign(issuer, object{"exp": nil}):                    {"no expiry (exp)"},
		sign(issuer, object{"nbf": in(time.Hour)}):          {"(nbf)", "clock"},
		sign(issuer, object{"iat": in(time.Hour)}):          {"(iat)", "clock"},
		sign(issuer, object{"aud": "vault"}):                {`differs aud: the token has "vault", the rule wants "pillion"`},
		sign(issuer, object{"environment": "dev"}):          {"rule 2", `differs environment: the token has "dev", the rule wants "prod"`, `ok      repository`},
		sign(issuer, object{"environment": "Prod"}):         {`"Prod"`, "Letter case"},
		sign(issuer, object{"environment": nil}):            {"environment: the token has none"},
		sign(issuer, object{"environment": "x\n::y"}):       {`"x\n::y"`},
		sign(stranger, nil):                                 {"(iss)", stranger.URL, issuer.URL},
		sign(stranger, object{"iss": issuer.URL}):           {"signature"},
		"eyJhbGciOiJub25lIn0." + good[1] + ".":              {"not signed"},
		"eyJhbGciOiJIUzI1NiJ9." + good[1] + ".c2lnbg":       {"signature"},
		"Bearer " + strings.Join(good, "."):                 {"not a JWT"},
		strings.Repeat(good[0], maxTokenSize/len(jwtStart)): {"longer than"},
	} {
		t.Setenv(ci.TokenVariable, token)
		refused(t, rules, want...)
	}
	t.Setenv(ci.TokenVariable, sign(issuer, object{"nbf": in(time.Minute), "iat": in(time.Minute)}))
	granted(t, rules)
	refused(t, allow(localWrite), "`local` rules do not apply")
}

func TestARuleForABranchAdmitsOnlyThatBranch(t *testing.T) {
	issuer := rig.NewIssuer(t)
	gitLab := func(kind, source string) object {
		return object{"event_name": nil, "ref": "main", "ref_type": kind, "pipeline_source": source}
	}
	for _, c := range []struct {
		rule    string
		claims  object
		differs string
	}{
		{"ref: refs/heads/main", nil, ""},
		{"ref: refs/heads/main", object{"event_name": "pull_request_target"}, "event_name"},
		{"ref: refs/heads/main", object{"event_name": "issue_comment"}, "event_name"},
		{"ref: refs/heads/main", object{"event_name": "workflow_run"}, "event_name"},
		{"ref: refs/heads/main", object{"event_name": "pull_request"}, "event_name"},
		{"sub: '*:ref:refs/heads/main'", object{"event_name": "workflow_run", "sub": "repo:a/b:ref:refs/heads/main"}, "event_name"},
		{"ref: refs/heads/main, event_name: workflow_run", object{"event_name": "workflow_run"}, ""},
		{"ref: 'refs/pull/*'", object{"event_name": "pull_request", "ref": "refs/pull/1/merge"}, ""},
		{"ref: 'refs/tags/v*'", object{"ref": "refs/tags/v1", "ref_type": "tag"}, ""},
		{"ref: main", gitLab("branch", "push"), ""},
		{"ref: main", gitLab("tag", "push"), "ref_type"},
		{"ref: main, ref_type: tag", gitLab("tag", "push"), ""},
		{"ref: main", gitLab("branch", "merge_request_event"), "pipeline_source"},
		{"build_branch: main", object{"build_branch": "main", "build_tag": "main"}, "build_tag"},
	} {
		t.Run(c.rule, func(t *testing.T) {
			t.Setenv(ci.TokenVariable, sign(issuer, c.claims))
			rules := allow(rule("write", issuer.URL, c.rule))
			if c.differs == "" {
				granted(t, rules)
			} else {
				refused(t, rules, "differs "+c.differs)
			}
		})
	}
}

func TestPeople(t *testing.T) {
	rules := allow(rule("write", "https://unreached.invalid", "a: b"), "{access: read, local: true}", localWrite, "{access: rotate, local: true}")
	for _, c := range []struct{ as, need, rule config.Access }{
		{"", config.Read, config.Read}, {"", config.Write, config.Write}, {config.Write, config.Read, config.Write}, {config.Rotate, config.Rotate, config.Rotate},
	} {
		grant, err := authorize(t, rules, c.as, c.need)
		if err != nil || grant.Rule.Access != c.rule || grant.Tokens.Available() || grant.Who.Verified || !strings.Contains(grant.Who.String(), "@") {
			t.Errorf("%v: got %+v, %v", c, grant, err)
		}
	}
	_, err := authorize(t, allow("{access: read, local: true}"), "", config.Write)
	wantError(t, err, "no `local` rule gives a person write")

	t.Setenv("SAML", "PHNhbWw+")
	granted(t, allow(localWrite)+", aws: {role: 'arn:r', saml_provider: 'arn:p', token_env: SAML}")
}

func TestCIJobWithoutATokenIsNoPerson(t *testing.T) {
	for variable, how := range map[string]string{
		"GITHUB_ACTIONS": "id-token: write", "GITLAB_CI": "id_tokens", "TF_BUILD": "System.AccessToken", "BUILDKITE": "buildkite-agent",
		"CIRCLECI": "CIRCLE_OIDC_TOKEN_V2", "BITBUCKET_BUILD_NUMBER": "oidc:", "JENKINS_SERVER_COOKIE": ci.TokenVariable, "CI": ci.TokenVariable,
	} {
		t.Run(variable, func(t *testing.T) {
			t.Setenv(variable, "true")
			refused(t, allow(localWrite), how)
			refused(t, "aws: {role: 'arn:r'}", how)
			if grant := granted(t, "aws: {region: eu-west-1}"); grant.Tokens.Available() {
				t.Error("there is a token source")
			}
		})
	}
}

func TestWithNoAllowListNothingIsVerified(t *testing.T) {
	issuer := rig.NewIssuer(t)
	t.Setenv(ci.TokenVariable, sign(issuer, object{"iss": "https://unreached.invalid"}))
	grant := granted(t, "")
	if grant.Access != config.Write || grant.RuleNumber != 0 || grant.Rule.Access != "" || grant.Who.Verified || grant.Who.Actor != "ci-bot" || !grant.Tokens.Available() {
		t.Errorf("got %+v", grant)
	}
}

func TestOwnVariablesComeBeforeTheSystems(t *testing.T) {
	issuer := rig.NewIssuer(t)
	setenv(t, issuer.GitHubEnv())
	own := sign(issuer, nil)
	for variable, value := range map[string]string{ci.TokenVariable: own, ci.TokenFileVariable: write(t, filepath.Join(t.TempDir(), "token"), own)} {
		t.Run(variable, func(t *testing.T) {
			t.Setenv(variable, value)
			grant := granted(t, "")
			token, err := grant.Tokens.Token(t.Context(), "any", "")
			if err != nil || token.JWT != own || !slices.Contains(grant.Masks, own) {
				t.Errorf("the job's own token was not used and masked: %v", err)
			}
		})
	}
}

func TestDebugLogNamesStepsAndNoToken(t *testing.T) {
	issuer := rig.NewIssuer(t)
	setenv(t, issuer.GitHubEnv())
	var log strings.Builder
	t.Cleanup(func() { must.Do(t, debuglog.Start(io.Discard)) })
	t.Setenv(debuglog.Variable, "debug")
	must.Do(t, debuglog.Start(&log))
	grant := granted(t, allow(rule("write", issuer.URL, "environment: prod")))
	if !strings.Contains(log.String(), "end get token") || !strings.Contains(log.String(), "end verify token") {
		t.Errorf("a step is missing from\n%s", &log)
	}
	for _, secret := range grant.Masks {
		if strings.Contains(log.String(), secret) {
			t.Errorf("the log holds %.10s", secret)
		}
	}
}
