package memrig

import (
	"testing"

	"github.com/pillion-iac/pillion/providers"
	"github.com/pillion-iac/pillion/providers/providertest"
)

func TestStoreKeepsTheContract(t *testing.T) {
	providertest.Store(t, func(*testing.T) providers.Store { return new(Store) })
}
