package azure

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/runtime"
	"github.com/Azure/azure-sdk-for-go/sdk/azidentity"

	"github.com/pillion-iac/pillion/providers"
)

// trade exchanges the CI token for an Entra token. It takes one request, where
// azidentity would first make two more to discover the endpoint.
func (a *Account) trade(ctx context.Context, to target) (grant, time.Time, error) {
	if !providers.IsName(a.login.TenantID, "-.") || a.login.ClientID == "" {
		return grant{}, time.Time{}, errors.New("the azure login needs a tenant_id (an id or a domain) and a client_id to trade this job's token")
	}
	authority, err := providers.BaseURL("AZURE_AUTHORITY_HOST", cmp.Or(os.Getenv("AZURE_AUTHORITY_HOST"), "https://login.microsoftonline.com"))
	if err != nil {
		return grant{}, time.Time{}, err
	}
	token, err := a.settings.Tokens.Token(ctx, cmp.Or(a.login.Audience, "api://AzureADTokenExchange"), a.login.TokenEnv)
	if err != nil {
		return grant{}, time.Time{}, err
	}
	var reply struct {
		AccessToken string `json:"access_token"`
		ExpiresIn   int64  `json:"expires_in"`
		Code        string `json:"error"`
		Description string `json:"error_description"`
	}
	asked := time.Now()
	status, err := postForm(ctx, authority+"/"+a.login.TenantID+"/oauth2/v2.0/token", url.Values{
		"grant_type":            {"client_credentials"},
		"client_id":             {a.login.ClientID},
		"scope":                 {to.resource + defaultScope},
		"client_assertion_type": {"urn:ietf:params:oauth:client-assertion-type:jwt-bearer"},
		"client_assertion":      {token.JWT},
	}, &reply)
	if err != nil {
		return grant{}, time.Time{}, fmt.Errorf("asking Entra for a token: %w", err)
	}
	if status == http.StatusOK && reply.AccessToken != "" {
		return grant{reply.AccessToken, token}, asked.Add(time.Duration(reply.ExpiresIn) * time.Second), nil
	}
	cause := strings.ReplaceAll(firstLine(cmp.Or(reply.Description, reply.Code, http.StatusText(status))), token.JWT, "[token]")
	if reply.Code != "invalid_scope" && reply.Code != "invalid_resource" && (status == http.StatusBadRequest || status == http.StatusUnauthorized) {
		if strings.HasPrefix(cause, "AADSTS70021") {
			cause += " (a new federated credential can take some minutes to work)"
		}
		return grant{}, time.Time{}, token.Refused("Entra client "+a.login.ClientID, errors.New(cause))
	}
	return grant{}, time.Time{}, fmt.Errorf("Entra gave no token for %s: HTTP %d: %s", to.resource, status, cause)
}

// postForm sends form, with retries, and decodes the reply whatever its status.
func postForm(ctx context.Context, address string, form url.Values, reply any) (status int, err error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, address, strings.NewReader(form.Encode()))
	if err != nil {
		return 0, err
	}
	req.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	resp, err := providers.RetryingClient(providers.HTTPClient().Transport).Do(req)
	if err != nil {
		return 0, err
	}
	defer resp.Body.Close()
	if err := runtime.UnmarshalAsJSON(resp, reply); err != nil {
		return 0, fmt.Errorf("HTTP %d, with a reply that is not Entra's", resp.StatusCode)
	}
	return resp.StatusCode, nil
}

// borrow gets a token from the credentials of the person or the machine.
func (a *Account) borrow(ctx context.Context, to target) (grant, time.Time, error) {
	var token azcore.AccessToken
	own, err := a.own()
	if err == nil {
		token, err = own.GetToken(ctx, policy.TokenRequestOptions{Scopes: []string{to.resource + defaultScope}, TenantID: to.tenant})
	}
	if err != nil {
		return grant{}, time.Time{}, fmt.Errorf("no Azure credentials; run `az login`, or in CI give the environment an azure login: %w", err)
	}
	return grant{accessToken: token.Token}, token.ExpiresOn, nil
}

// ownCredential is the SDK's default chain, except that `az login` comes before
// the metadata address, on which a laptop would wait at every run.
func (a *Account) ownCredential() (azcore.TokenCredential, error) {
	tenant := a.login.TenantID
	// Key Vault's challenge names the vault's tenant, which may be spelled otherwise or have the person as a guest.
	anyTenant := []string{"*"}
	usual, err := azidentity.NewDefaultAzureCredential(&azidentity.DefaultAzureCredentialOptions{TenantID: tenant, AdditionallyAllowedTenants: anyTenant})
	chosen := slices.ContainsFunc([]string{
		"AZURE_TOKEN_CREDENTIALS", "AZURE_CLIENT_SECRET", "AZURE_CLIENT_CERTIFICATE_PATH", "AZURE_USERNAME",
		"AZURE_FEDERATED_TOKEN_FILE", "IDENTITY_ENDPOINT", "MSI_ENDPOINT",
	}, func(name string) bool { return os.Getenv(name) != "" })
	if _, noCLI := exec.LookPath("az"); err != nil || chosen || noCLI != nil {
		return usual, err
	}
	cli, err := azidentity.NewAzureCLICredential(&azidentity.AzureCLICredentialOptions{TenantID: tenant, AdditionallyAllowedTenants: anyTenant})
	return either{cli, usual}, err
}

// either asks its second credential when the first fails for any reason, such as an az that nobody has logged in to.
type either struct{ first, second azcore.TokenCredential }

func (e either) GetToken(ctx context.Context, options policy.TokenRequestOptions) (azcore.AccessToken, error) {
	token, firstErr := e.first.GetToken(ctx, options)
	if firstErr == nil {
		return token, nil
	}
	token, err := e.second.GetToken(ctx, options)
	if err != nil {
		return token, firstErr
	}
	return token, nil
}
