package providers_test

import (
	"testing"

	"github.com/pillion-iac/pillion/envelope"
	"github.com/pillion-iac/pillion/providers"
	"github.com/pillion-iac/pillion/providers/aws"
	"github.com/pillion-iac/pillion/providers/azure"
	"github.com/pillion-iac/pillion/providers/gcp"
	"github.com/pillion-iac/pillion/providers/kmip"
	"github.com/pillion-iac/pillion/providers/local"
	"github.com/pillion-iac/pillion/providers/vault"
)

// keyIDs are stored in the headers of sealed objects, so none may ever change.
var keyIDs = map[string]string{
	"FILE://~/a%20b/C#/c++ d.key":                                    "file://~/a%20b/C#/c++ d.key",
	"Passphrase://STATE_1":                                           "passphrase://STATE_1",
	"awskms:///alias/a%2Db?endpoint=kms.example&region=eu-west-1":    "awskms://alias/a-b?region=eu-west-1",
	"awskms:///arn:aws:kms:eu-west-1:1:key/k?region=eu-west-1":       "awskms://arn:aws:kms:eu-west-1:1:key/k",
	"azurekeyvault://Acme.vault.azure.net/keys/State/?api_version=7": "azurekeyvault://acme.vault.azure.net/keys/State",
	"azurekeyvault://[::1]:8443//keys/k":                             "azurekeyvault://[::1]:8443/keys/k",
	"gcpkms://projects/a.co:p/locations/l/keyRings/R/cryptoKeys/k/":  "gcpkms://projects/a.co:p/locations/l/keyRings/R/cryptoKeys/k",
	"hashivault://a%20b/?mount=/team/transit/":                       "hashivault://a b?mount=team/transit",
	"hashivault://k?mount=transit":                                   "hashivault://k",
	"KMIP://Keys.example/a%20b/%3F/?cert=c&key=k":                    "kmip://keys.example:5696/a%20b/%3F/",
	"kmip://[::1]:1/7f3a?cert=c&key=k":                               "kmip://[::1]:1/7f3a",
}

func TestKeyIDsNeverChange(t *testing.T) {
	catalog := providers.Catalog{Keys: map[string]func(string) (envelope.Key, error){
		"file":       func(url string) (envelope.Key, error) { return local.KeyFile("/repo", url) },
		"kmip":       func(url string) (envelope.Key, error) { return kmip.Key("/repo", url) },
		"passphrase": local.Passphrase,
	}}
	for _, vendor := range []providers.Vendor{aws.Vendor{}, azure.Vendor{}, gcp.Vendor{}, vault.Vendor{}} {
		catalog.Add(vendor.Connect(providers.Settings{Tokens: providers.NoTokens{}}))
	}
	for url, want := range keyIDs {
		key, err := catalog.Key(url)
		if err != nil {
			t.Errorf("%s: %v", url, err)
		} else if key.ID() != want {
			t.Errorf("%s has the ID %s, want %s", url, key.ID(), want)
		}
	}
}
