package gcp

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"strings"

	"github.com/pillion-iac/pillion/providers"
	"github.com/pillion-iac/pillion/providers/internal/cloud"
)

const secretForm providers.Form = "gcpsm://PROJECT/NAME"

// SecretManager reads gcpsm://PROJECT/NAME, with an optional /VERSION and ?location=REGION.
func (a *Account) SecretManager() providers.SecretSource {
	return providers.ReadEach(func(ctx context.Context, rawURL string) (secret providers.Secret) {
		address, err := secretAddress(rawURL)
		if err != nil {
			return providers.Secret{Err: err}
		}
		err = get(address, a).send(ctx, func(resp *http.Response) (err error) {
			secret.Value, err = readPayload(resp)
			return err
		})
		if hasCode(err, "NOT_FOUND") {
			err = fmt.Errorf("%w: %w", providers.ErrNotFound, err)
		}
		if err != nil {
			secret.Err = fmt.Errorf("reading %s: %w", rawURL, hint(err, "the identity needs roles/secretmanager.secretAccessor"))
		}
		return secret
	})
}

func secretAddress(rawURL string) (string, error) {
	at, err := secretForm.Parse(rawURL, "location")
	if err != nil {
		return "", err
	}
	project, path := at.Split()
	name, version, _ := strings.Cut(path, "/")
	location := at.Options["location"]
	if !providers.IsName(project, "-_.") || name == "" || !providers.IsName(name+version+location, "-_") {
		return "", secretForm.Refuse("the URL needs a project and a secret's name, and may end in /VERSION")
	}
	host, parent := "secretmanager.googleapis.com", "/v1/projects/"+project
	if location != "" {
		host, parent = "secretmanager."+location+".rep.googleapis.com", parent+"/locations/"+location
	}
	service, err := endpoint("secretmanager", host)
	return service + parent + "/secrets/" + name + "/versions/" + cmp.Or(version, "latest") + ":access", err
}

func readPayload(resp *http.Response) ([]byte, error) {
	var reply struct {
		Payload *struct {
			Data       []byte
			DataCRC32C string
		}
	}
	switch err := readJSON(resp, &reply); {
	case err != nil:
		return nil, err
	case reply.Payload == nil:
		return nil, cloud.ErrIncomplete
	case reply.Payload.DataCRC32C != "" && reply.Payload.DataCRC32C != checksum(reply.Payload.Data):
		return nil, errChecksum
	}
	return reply.Payload.Data, nil
}
