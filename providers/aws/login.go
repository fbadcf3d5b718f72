package aws

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/aws/aws-sdk-go-v2/service/sts"
	"github.com/aws/aws-sdk-go-v2/service/sts/types"

	"github.com/pillion-iac/pillion/internal/environ"
	"github.com/pillion-iac/pillion/providers"
	"github.com/pillion-iac/pillion/providers/internal/cloud"
)

// assumesRole is false for someone on their own credentials. A SAML assertion
// needs no OIDC token beside it.
func (a *Account) assumesRole() bool {
	hasAssertion := a.login.SAMLProvider != "" && os.Getenv(a.login.TokenEnv) != ""
	return a.login.Role != "" && (a.settings.Tokens.Available() || hasAssertion)
}

func (a *Account) Open(ctx context.Context) error {
	if !a.assumesRole() {
		return nil
	}
	_, _, err := a.role.Get(ctx)
	return err
}

// Close does nothing: AWS cannot revoke one session's credentials.
func (a *Account) Close(context.Context) error { return nil }

// Child uses the protocol of ECS container credentials.
func (a *Account) Child(at providers.Endpoint) (providers.Child, error) {
	child := providers.Child{Set: map[string]string{}, Restorable: environ.Patterns{
		"AWS_REGION", "AWS_DEFAULT_REGION", "AWS_PROFILE", "AWS_DEFAULT_PROFILE", "AWS_ROLE_ARN", "AWS_EC2_METADATA_DISABLED",
		"AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_CREDENTIAL_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
	}}
	cloud.SetAll(child.Set, a.login.Region, "AWS_REGION", "AWS_DEFAULT_REGION")
	if !a.assumesRole() {
		return child, nil
	}
	// Any profile with credentials would outrank the endpoint, so the child sees only an empty one.
	configFile, credentialsFile := filepath.Join(at.Dir, "aws-config"), filepath.Join(at.Dir, "aws-credentials")
	if err := errors.Join(os.WriteFile(configFile, []byte("[default]\n"), 0o600), os.WriteFile(credentialsFile, nil, 0o600)); err != nil {
		return providers.Child{}, fmt.Errorf("cannot hide the runner's AWS profiles from the child: %w", err)
	}
	// The AWS CLI takes an empty name for a profile that is missing.
	child.Blank = map[string]string{"AWS_PROFILE": "default", "AWS_DEFAULT_PROFILE": "default"}
	child.Set["AWS_CONFIG_FILE"] = configFile
	child.Set["AWS_SHARED_CREDENTIALS_FILE"] = credentialsFile
	child.Set["AWS_CONTAINER_CREDENTIALS_FULL_URI"] = at.URL + "/credentials"
	child.Set["AWS_CONTAINER_AUTHORIZATION_TOKEN"] = at.Token
	child.Set["AWS_EC2_METADATA_DISABLED"] = "true"
	child.Unset = environ.Patterns{
		"AWS_ACCESS_KEY_ID", "AWS_ACCESS_KEY", "AWS_SECRET_ACCESS_KEY", "AWS_SECRET_KEY", "AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN",
		"AWS_CREDENTIAL_EXPIRATION", "AWS_CREDENTIAL_FILE", "AWS_PROFILE", "AWS_DEFAULT_PROFILE",
		"AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN", "AWS_ROLE_SESSION_NAME",
		"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
	}
	if a.login.TokenEnv != "" {
		child.Unset = append(child.Unset, a.login.TokenEnv)
	}
	child.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { a.serveCredentials(w, r, at) })
	return child, nil
}

func (a *Account) serveCredentials(w http.ResponseWriter, r *http.Request, at providers.Endpoint) {
	if !at.Admits(r.Header.Get("Authorization")) {
		cloud.Reply(w, http.StatusUnauthorized, map[string]any{"code": "Unauthorized", "message": "send AWS_CONTAINER_AUTHORIZATION_TOKEN as the Authorization header"})
		return
	}
	credentials, expires, err := a.role.Get(r.Context())
	if err != nil {
		// SDKs retry a 5xx, which helps only when STS did not answer.
		status := http.StatusServiceUnavailable
		if _, final := errors.AsType[refusal](err); final {
			status = http.StatusForbidden
		}
		cloud.Reply(w, status, map[string]any{"code": "RenewalFailed", "message": "Pillion could not renew the AWS credentials: " + err.Error()})
		return
	}
	cloud.Reply(w, http.StatusOK, map[string]any{
		"AccessKeyId": credentials.AccessKeyID, "SecretAccessKey": credentials.SecretAccessKey,
		"Token": credentials.SessionToken, "Expiration": expires.UTC().Format(time.RFC3339),
	})
}

// A refusal is STS's final answer to a token or assertion.
type refusal struct{ error }

// assumeRole trades the job's token or SAML assertion for credentials.
func (a *Account) assumeRole(ctx context.Context) (aws.Credentials, time.Time, error) {
	granted, token, err := a.exchange(ctx)
	if err != nil {
		return aws.Credentials{}, time.Time{}, err
	}
	if granted == nil || granted.AccessKeyId == nil || granted.Expiration == nil {
		return aws.Credentials{}, time.Time{}, errors.New("STS answered without credentials; check AWS_ENDPOINT_URL_STS")
	}
	expires := *granted.Expiration
	if time.Until(expires) <= 0 {
		return aws.Credentials{}, time.Time{}, fmt.Errorf("STS gave credentials that ended at %s; check this machine's clock", expires.Format(time.RFC3339))
	}
	a.warning.Do(func() { a.settings.WarnIfFinal("AWS", token, expires) })
	return aws.Credentials{
		AccessKeyID: *granted.AccessKeyId, SecretAccessKey: aws.ToString(granted.SecretAccessKey),
		SessionToken: aws.ToString(granted.SessionToken), CanExpire: true, Expires: expires,
	}, expires, nil
}

func (a *Account) exchange(ctx context.Context) (granted *types.Credentials, token providers.Token, err error) {
	seconds, err := durationSeconds(a.login.Duration)
	if err != nil {
		return nil, token, err
	}
	client, err := lazily(a, location{lastRegion: defaultRegion}, sts.NewFromConfig, stsOptions)()
	if err != nil {
		return nil, token, err
	}
	if a.login.SAMLProvider != "" {
		granted, err = a.exchangeAssertion(ctx, client, seconds)
		return granted, token, err
	}
	token, err = a.settings.Tokens.Token(ctx, cmp.Or(a.login.Audience, "sts.amazonaws.com"), a.login.TokenEnv)
	if err != nil {
		return nil, token, fmt.Errorf("no token for the AWS role %s: %w", a.login.Role, err)
	}
	out, err := client.AssumeRoleWithWebIdentity(ctx, &sts.AssumeRoleWithWebIdentityInput{
		RoleArn: &a.login.Role, RoleSessionName: new(sessionName(a.settings.SessionName)), WebIdentityToken: &token.JWT, DurationSeconds: seconds,
	})
	if err != nil {
		return nil, token, a.stsError(err, token.JWT, func(cause error) error { return token.Refused("the AWS role "+a.login.Role, cause) })
	}
	return out.Credentials, token, nil
}

func (a *Account) exchangeAssertion(ctx context.Context, client *sts.Client, seconds *int32) (*types.Credentials, error) {
	// The base64 program breaks its output into lines.
	assertion := strings.Join(strings.Fields(os.Getenv(a.login.TokenEnv)), "")
	if assertion == "" {
		return nil, fmt.Errorf("aws.saml_provider needs a base64 SAML assertion in the variable that aws.token_env names (%q)", a.login.TokenEnv)
	}
	out, err := client.AssumeRoleWithSAML(ctx, &sts.AssumeRoleWithSAMLInput{
		RoleArn: &a.login.Role, PrincipalArn: &a.login.SAMLProvider, SAMLAssertion: &assertion, DurationSeconds: seconds,
	})
	if err != nil {
		return nil, a.stsError(err, assertion, func(cause error) error {
			return fmt.Errorf("the AWS role %s refused the SAML assertion in %s: %w; the role must trust %s, and an assertion is good for five minutes, so for a long run raise aws.duration",
				a.login.Role, a.login.TokenEnv, cause, a.login.SAMLProvider)
		})
	}
	return out.Credentials, nil
}

// stsError explains a failed exchange, without the proof that was sent.
func (a *Account) stsError(err error, proof string, refused func(cause error) error) error {
	cause := brief(err)
	if strings.Contains(cause.Error(), proof) {
		cause = errors.New(strings.ReplaceAll(cause.Error(), proof, "***"))
	}
	switch codeOf(err) {
	case "AccessDenied", "IDPRejectedClaim", "InvalidIdentityToken", "ExpiredTokenException":
		return refusal{refused(cause)}
	case "ValidationError":
		return refusal{fmt.Errorf("cannot assume the AWS role %s: %w; aws.role must be a role's ARN, and aws.duration within its maximum session duration", a.login.Role, cause)}
	}
	return fmt.Errorf("cannot assume the AWS role %s: %w", a.login.Role, cause)
}

func stsOptions(o *sts.Options) {
	// The exchange is unsigned. STS gives these two codes when it could not fetch the issuer's keys.
	o.Credentials = nil
	o.Retryer = retry.AddWithErrorCodes(o.Retryer, "IDPCommunicationError", "InvalidIdentityToken")
}

func durationSeconds(setting string) (*int32, error) {
	if setting == "" {
		return nil, nil
	}
	duration, err := time.ParseDuration(setting)
	if err != nil || duration < 15*time.Minute || duration > 12*time.Hour {
		return nil, fmt.Errorf("aws.duration is %q, and must be from 15m to 12h", setting)
	}
	return new(int32(duration.Seconds())), nil
}

// sessionName fits name to STS's rule: 2 to 64 characters of [\w+=,.@-].
func sessionName(name string) string {
	name = strings.Map(func(r rune) rune {
		if providers.IsName(string(r), "_+=,.@") {
			return r
		}
		return '-'
	}, name)
	if len(name) < 2 {
		name = "pillion" + name
	}
	return name[:min(len(name), 64)]
}
