package main

import (
	"strings"
	"testing"

	"github.com/pillion-iac/pillion/providers"
)

// FuzzKeyURL parses URLs, which asks no service. An ID is stored in every header
// and compared at each rotation, so a key's own ID must lead to the same ID.
func FuzzKeyURL(f *testing.F) {
	for _, seed := range []string{
		"file://~/a.key", "passphrase://STATE", "awskms://alias/state?region=eu-west-1",
		"awskms://arn:aws:kms:eu-west-1:111122223333:key/1234", "azurekeyvault://acme.vault.azure.net/keys/state",
		"gcpkms://projects/p/locations/l/keyRings/r/cryptoKeys/k", "hashivault://state?mount=team/transit",
		"pkcs11:token=t;object=o?module-path=/m.so&pin-source=pin", "kmip://127.0.0.1:5696/1?cert=c&key=k", "hashivault://../x", "://",
	} {
		f.Add(seed)
	}
	keys := builtIn().providers(providers.Settings{Tokens: providers.NoTokens{}, Dir: f.TempDir(), Warn: func(string, ...any) {}})
	f.Fuzz(func(t *testing.T, url string) {
		key, err := keys.Key(url)
		if err != nil {
			return
		}
		if providers.Scheme(key.ID()) != providers.Scheme(url) {
			t.Errorf("%q has the ID %q", url, key.ID())
		}
		// An ID leaves out the settings of one machine, so it need not open.
		if again, err := keys.Key(key.ID()); err == nil && again.ID() != key.ID() {
			t.Errorf("%q has the ID %q, which has the ID %q", url, key.ID(), again.ID())
		}
	})
}

func TestDescribeKeepsNoValue(t *testing.T) {
	for line, want := range map[string]string{
		"/usr/bin/terraform -chdir=swordfish apply -auto-approve swordfish": "terraform -chdir apply -auto-approve",
		"tofu.exe plan -var pw=swordfish -var=pw=swordfish -out swordfish":  "tofu plan -var -var -out",
		"terraform import swordfish apply":                                  "terraform import",
		"terraform force-unlock -force swordfish":                           "terraform force-unlock -force",
		"terragrunt run --all -- apply":                                     "terragrunt run --all apply",
		"terragrunt exec -- mysql -pswordfish":                              "terragrunt exec",
		"pulumi -C swordfish up --yes -mswordfish":                          "pulumi up --yes",
		"pulumi config set --secret pw -- -swordfish":                       "pulumi config set --secret",
		"pulumi login swordfish":                                            "pulumi login",
		"sh -c swordfish":                                                   "sh",
	} {
		words := strings.Fields(line)
		if got := builtIn().shims().Describe(words[0], words[1:]); got != want {
			t.Errorf("%s: got %q, want %q", line, got, want)
		}
	}
	if got := builtIn().shims().Describe("pulumi", []string{"", "add all"}); got != "pulumi" {
		t.Errorf("got %q", got)
	}
}
