package main

import (
	"os"
	"path/filepath"

	"github.com/pillion-iac/pillion/internal/test/toy"
)

// withToys is Pillion with one more tool and one more login: a line in the catalog for each.
func withToys() {
	c := builtIn()
	c.tools = append(c.tools, toy.Tool{})
	c.vendors = append(c.vendors, toy.Vendor{})
	os.Exit(execute(c, os.Args))
}

// toyOrShim runs under the name toy. A shim has that name too, and is a link to Pillion.
func toyOrShim() {
	if self, _ := os.Executable(); filepath.Base(self) == "toy" {
		toy.Main()
	} else {
		withToys()
	}
}
