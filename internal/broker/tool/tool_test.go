package tool_test

import (
	"testing"

	"github.com/pillion-iac/pillion/broker"
	"github.com/pillion-iac/pillion/internal/broker/tool"
	"github.com/pillion-iac/pillion/internal/broker/tool/terraform"
	"github.com/pillion-iac/pillion/internal/test/must"
	"github.com/pillion-iac/pillion/internal/test/toy"
)

func TestAsKeepsTheCatalogsOrder(t *testing.T) {
	formats := tool.As[broker.Format]([]tool.Tool{toy.Tool{}, terraform.Tool{}})
	must.Equal(t, formats, []broker.Format{toy.Tool{}, terraform.Tool{}})
}
