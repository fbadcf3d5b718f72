package bench

import (
	"crypto/rand"
	"testing"

	"github.com/pillion-iac/pillion/internal/test/rig"
	"github.com/pillion-iac/pillion/providers"
	"github.com/pillion-iac/pillion/providers/aws"
	"github.com/pillion-iac/pillion/providers/providertest"
)

// account reaches a from this process, with no link between.
func account(t testing.TB, a *amazon) *aws.Account {
	rig.Setenv(t, rig.AWSEnv(a.url))
	return aws.New(providers.Settings{Tokens: providers.NoTokens{}, Warn: t.Logf})
}

func TestTheStubIsAStore(t *testing.T) {
	stub := account(t, newAmazon(t))
	providertest.Store(t, func(t *testing.T) providers.Store {
		store, err := stub.S3(inS3 + "/" + rand.Text())
		if err != nil {
			t.Fatal(err)
		}
		return store
	})
}
