//go:build !cgo

package hsm

import (
	"context"
	"errors"

	"github.com/pillion-iac/pillion/envelope"
)

// The error comes at the call, so that an environment's other keys still open its state.
var errNoCgo = errors.New("this pillion was built without cgo, so it cannot load a PKCS#11 module; " +
	"with a C compiler installed, run `CGO_ENABLED=1 go install ./cmd/pillion` in Pillion's source")

func (key) Wrap(context.Context, []byte, string) (envelope.Wrap, error) {
	return envelope.Wrap{}, errNoCgo
}

func (key) Unwrap(context.Context, envelope.Wrap, string) ([]byte, error) { return nil, errNoCgo }
