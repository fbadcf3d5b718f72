package toy

import (
	"context"
	"errors"
	"strings"

	"github.com/pillion-iac/pillion/internal/environ"
	"github.com/pillion-iac/pillion/providers"
)

// Vendor implements providers.Vendor, under the key `toycloud`.
type Vendor struct{}

func (Vendor) Name() string { return "toycloud" }

func (Vendor) NewSettings() providers.LoginSettings { return new(Settings) }

// Settings are the login's, in pillion.yaml.
type Settings struct {
	Account string `json:"account,omitempty"`
}

func (*Settings) Token() providers.TokenUse { return providers.TokenUse{} }

func (s *Settings) Check() (key string, problem error) {
	if strings.ToLower(s.Account) != s.Account {
		return "account", errors.New("`account` is in lower case")
	}
	return "", nil
}

func (*Settings) Reserved() environ.Patterns { return environ.Patterns{"TOYCLOUD_*"} }

// Connect implements providers.Vendor. The secret toycloud://NAME is NAME-of-ACCOUNT.
func (v Vendor) Connect(settings providers.Settings) providers.Catalog {
	var l login
	if own, ok := settings.Logins[v.Name()].(*Settings); ok {
		l.account = own.Account
	}
	read := func(_ context.Context, url string) providers.Secret {
		u, err := providers.ParseURL(url)
		return providers.Secret{Value: []byte(u.Name + "-of-" + l.account), Err: err}
	}
	return providers.Catalog{Logins: []providers.Login{l}, Secrets: map[string]providers.SecretSource{"toycloud": providers.ReadEach(read)}}
}

type login struct{ account string }

func (login) Name() string { return Vendor{}.Name() }

func (l login) Open(context.Context) error {
	if l.account == "closed" {
		return errors.New("the account is closed")
	}
	return nil
}

func (l login) Child(providers.Endpoint) (providers.Child, error) {
	if l.account == "" {
		return providers.Child{}, nil
	}
	return providers.Child{
		Set: map[string]string{"TOYCLOUD_ACCOUNT": l.account}, Secret: map[string]string{"TOYCLOUD_KEY": "key-to-" + l.account},
		Unset: environ.Patterns{"TOYCLOUD_PROFILE", "TOYCLOUD_PASSWORD"}, Restorable: environ.Patterns{"TOYCLOUD_ACCOUNT", "TOYCLOUD_PROFILE"},
	}, nil
}

func (login) Close(context.Context) error { return nil }
