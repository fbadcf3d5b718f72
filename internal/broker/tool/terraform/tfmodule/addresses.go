package tfmodule

import (
	"bytes"
	"io"
	"slices"
	"strings"

	"github.com/hashicorp/hcl/v2"
)

// An address here is the start of a resource's: TYPE.NAME for one of the root module's own, and module.NAME for all of a child's.

// Addresses returns the sorted addresses that the module answers for: those that it declares, and those that it has renamed.
func (m *Module) Addresses() (addresses []string, err error) {
	for _, blockType := range []string{"resource", "module", "moved"} {
		blocks, err := m.Blocks(blockType)
		if err != nil {
			return nil, err
		}
		for _, block := range blocks {
			addresses = append(addresses, block.address())
		}
	}
	slices.Sort(addresses)
	return slices.DeleteFunc(slices.Compact(addresses), func(address string) bool { return address == "" }), nil
}

func (b *Block) address() string {
	switch from := b.Attribute("from"); {
	case b.Type == "resource":
		return strings.Join(b.Labels, ".")
	case b.Type == "module":
		return "module." + b.Labels[0]
	case from != nil:
		if steps, _ := hcl.AbsTraversalForExpr(from.Expr); len(steps) > 1 {
			name, _ := steps[1].(hcl.TraverseAttr)
			return steps.RootName() + "." + name.Name
		}
	}
	return ""
}

// HasResources reports whether the module declares a resource or calls a module. It seldom has to parse a file.
func (m *Module) HasResources() bool {
	for _, s := range m.sources {
		for line := range bytes.Lines(s.text) {
			if bytes.HasPrefix(line, []byte(`resource "`)) || bytes.HasPrefix(line, []byte(`module "`)) {
				return true
			}
		}
	}
	addresses, err := m.Addresses()
	return len(addresses) > 0 || err != nil
}

// StateAddresses returns the sorted addresses of the managed resources in the state that r holds.
func StateAddresses(r io.Reader) ([]string, error) {
	var addresses []string
	d := newDecoder(r)
	err := d.state(func(name string) error {
		if name != "resources" {
			return d.SkipValue()
		}
		return d.array(func() error {
			resource, err := d.resource()
			if resource.managed() > 0 {
				addresses = append(addresses, resource.address())
			}
			return err
		})
	})
	slices.Sort(addresses)
	return slices.Compact(addresses), err
}

func (r resource) address() string {
	call, inChild := strings.CutPrefix(r.module, "module.")
	if !inChild {
		return r.kind + "." + r.name
	}
	return "module." + call[:strings.IndexAny(call+".", ".[")]
}
