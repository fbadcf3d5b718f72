package aws_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/pillion-iac/pillion/internal/test/must"
	"github.com/pillion-iac/pillion/internal/test/rig"
	"github.com/pillion-iac/pillion/providers"
	"github.com/pillion-iac/pillion/providers/aws"
	"github.com/pillion-iac/pillion/providers/providertest"
)

func TestMain(m *testing.M) {
	if os.Getenv(childVariable) != "" {
		if err := child(context.Background()); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		return
	}
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "AWS_") {
			os.Unsetenv(name)
		}
	}
	os.Exit(m.Run())
}

// person is an account on the credentials in env.
func person(t *testing.T, env map[string]string) *aws.Account {
	rig.Setenv(t, env)
	return aws.New(providers.Settings{Tokens: providers.NoTokens{}, Warn: t.Errorf})
}

// stubbed is an account whose every request goes to handler, and is counted.
func stubbed(t *testing.T, handler http.HandlerFunc) (*aws.Account, *atomic.Int64) {
	var calls atomic.Int64
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		calls.Add(1)
		handler(w, r)
	}))
	t.Cleanup(server.Close)
	return person(t, rig.AWSEnv(server.URL)), &calls
}

func failing(status int, code string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		rig.AWSError(w, r, status, code, "stub")
	}
}

func actionOf(r *http.Request) string {
	_, action, _ := strings.Cut(r.Header.Get("X-Amz-Target"), ".")
	return action
}

func TestBadURLs(t *testing.T) {
	account := aws.New(providers.Settings{Tokens: providers.NoTokens{}})
	catalog := aws.Vendor{}.Connect(providers.Settings{Tokens: providers.NoTokens{}})
	for url, want := range map[string]string{
		"s3://":                                 "a name",
		"s3:bucket":                             "a name",
		"s3:///prefix":                          "plain name",
		"s3://key:hunter2@bucket":               "plain name",
		"s3://b?regoin=hunter2":                 "unknown option; it takes only region",
		"s3://b?region=a&region=b":              "exactly one value",
		"s3://b?region=":                        "exactly one value",
		"s3://b/100%":                           "%25",
		"s3://b/p#hunter2":                      "%23",
		"s3://b?use_path_style=maybe":           "true or false",
		"s3://b?endpoint=http://s3.example":     "loopback only",
		"s3://b?endpoint=https://u:hunter2@h/x": "no user or password",
		"dynamodb://table/prefix":               "no prefix",
	} {
		_, err := catalog.Store(url)
		providertest.Failure(t, err, want)
		if strings.Contains(err.Error(), "hunter2") {
			t.Errorf("the error repeats the URL: %v", err)
		}
	}
	_, err := account.KMS("awskms://arn:aws:kms:eu-west-1:111122223333:key/k?region=us-east-2")
	providertest.Failure(t, err, "eu-west-1", "us-east-2")
}

func TestMissingRegionOrCredentials(t *testing.T) {
	_, calls := stubbed(t, failing(http.StatusBadRequest, "Unexpected"))
	_, err := must.Get(person(t, map[string]string{"AWS_REGION": ""}).KMS("awskms://alias/a")).Wrap(t.Context(), make([]byte, 32), "b")
	providertest.Failure(t, err, "no AWS region", "AWS_REGION")
	_, _, err = must.Get(person(t, map[string]string{"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}).S3("s3://b")).Get(t.Context(), "k", 1)
	providertest.Failure(t, err, "found no AWS credentials", "aws sso login")
	if calls.Load() != 0 {
		t.Errorf("%d requests were sent", calls.Load())
	}
}
