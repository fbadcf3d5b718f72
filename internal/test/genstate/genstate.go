// Package genstate makes realistic Terraform states of any size, for tests and
// benchmarks. The same arguments give the same bytes. Every secret in them is fake.
package genstate

import (
	"bytes"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
)

type identity struct {
	serial  int64
	lineage string
}

// An Option changes one field of a state, and nothing else in it.
type Option func(*identity)

// Serial sets the serial, which is otherwise 1.
func Serial(serial int64) Option { return func(id *identity) { id.serial = serial } }

// Lineage sets the lineage, which otherwise follows from the seed.
func Lineage(lineage string) Option { return func(id *identity) { id.lineage = lineage } }

// Bytes returns what Write writes.
func Bytes(size int64, seed uint64, opts ...Option) []byte {
	out := bytes.NewBuffer(make([]byte, 0, size+2*flushSize))
	if err := Write(out, size, seed, opts...); err != nil {
		panic(err)
	}
	return out.Bytes()
}

const (
	flushSize = 64 << 10
	// preambleSize stands for the text around the resources, so that no Option can change how many there are.
	preambleSize = 500

	preamble = `{
  "version": 4,
  "terraform_version": "1.5.7",
  "serial": %d,
  "lineage": %s,
  "outputs": {
    "db_password": {
      "value": %q,
      "type": "string",
      "sensitive": true
    },
    "subnet_ids": {
      "value": [
        %q,
        %q,
        %q
      ],
      "type": [
        "list",
        "string"
      ]
    },
    "vpc_id": {
      "value": %q,
      "type": "string"
    }
  },
  "resources": [`
)

// Write writes a version 4 state of AWS resources, indented as Terraform does.
// It passes size, in bytes, by about one resource at most. With the same seed,
// a larger state starts with the resources of a smaller one.
func Write(w io.Writer, size int64, seed uint64, opts ...Option) error {
	g := source{rand.New(rand.NewPCG(seed, 0))}
	id := identity{1, g.uuid()}
	for _, opt := range opts {
		opt(&id)
	}
	lineage, err := json.Marshal(id.lineage)
	if err != nil {
		return err
	}
	var out bytes.Buffer
	fmt.Fprintf(&out, preamble, id.serial, lineage, g.base64(24), g.id("subnet"), g.id("subnet"), g.id("subnet"), g.id("vpc"))
	left, separator := size-preambleSize, "\n    "
	for resource := range g.resources {
		start := out.Len()
		out.WriteString(separator)
		if err := json.Indent(&out, resource, "    ", "  "); err != nil {
			return err
		}
		left -= int64(out.Len() - start)
		if left <= 0 {
			break
		}
		separator = ",\n    "
		if out.Len() >= flushSize {
			if _, err := out.WriteTo(w); err != nil {
				return err
			}
		}
	}
	out.WriteString("\n  ],\n  \"check_results\": null\n}\n")
	_, err = out.WriteTo(w)
	return err
}

// A source makes random values of the shapes that states hold.
type source struct{ *rand.Rand }

func (g source) bytes(size int) []byte {
	data := make([]byte, 0, size+8)
	for len(data) < size {
		data = binary.LittleEndian.AppendUint64(data, g.Uint64())
	}
	return data[:size]
}

func (g source) base64(size int) string { return base64.StdEncoding.EncodeToString(g.bytes(size)) }

func (g source) id(prefix string) string { return fmt.Sprintf("%s-0%016x", prefix, g.Uint64()) }

func (g source) uuid() string {
	b := g.bytes(16)
	return fmt.Sprintf("%x-%x-%x-%x-%x", b[:4], b[4:6], b[6:8], b[8:10], b[10:])
}

func pick[T any](g source, from ...T) T { return from[g.IntN(len(from))] }
