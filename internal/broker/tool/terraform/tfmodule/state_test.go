package tfmodule_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/pillion-iac/pillion/broker"
	"github.com/pillion-iac/pillion/internal/broker/tool/terraform/tfmodule"
)

const (
	outputs = `{"url": {"value": "a\"}\\", "type": "string", "sensitive": true}}`
	head    = `{"version": 4, "serial": 18446744073709551615, "lineage": "l-1", "outputs": ` + outputs
	state   = head + `, "resources": [
		{"mode": "data", "instances": [{}]},
		{"instances": [{"attributes": {"serial": -1.5e3, "mode": [true, false, null]}}, {}], "mode": "managed"},
		{"mode": "managed", "instances": []}], "check_results": null}`
)

func TestReadSummary(t *testing.T) {
	want := broker.Summary{Serial: 1<<64 - 1, Lineage: "l-1", Resources: 2}
	for _, r := range []io.Reader{strings.NewReader(state + "\r\n"), iotest.OneByteReader(strings.NewReader(state))} {
		if got, err := tfmodule.ReadSummary(r); err != nil || got != want {
			t.Errorf("got %+v, %v", got, err)
		}
	}
	for cut := 1; cut < len(state); cut++ {
		if _, err := tfmodule.ReadSummary(strings.NewReader(state[:cut])); !errors.Is(err, tfmodule.ErrNotState) || !strings.Contains(err.Error(), "cut short") {
			t.Errorf("cut at %d: %v", cut, err)
		}
	}
}

func TestWhatIsNotAState(t *testing.T) {
	for text, want := range map[string]string{
		" \n":                  "empty",
		"{}":                   `no "version"`,
		"PK\x03\x04PLANTED":    "saved plan",
		"\xef\xbb\xbf" + state: "byte order mark",
		state + state:          "follows",
		`{"version":3}`:        "version 3",
		`["PLANTED"]`:          "not a JSON object",

		`{"version":4,"PLANTED":{"PLANTED":1 2}}`:                   "damaged near byte 36",
		`{"version":4,"resources":"PLANTED"}`:                       "damaged",
		`{"version":4,"lineage":["PLANTED"]}`:                       `"lineage"`,
		`{"version":4} PLANTED`:                                     "follows",
		`{"version":4,"serial":"PLANTED"}`:                          `"serial"`,
		`{"version":4,"x":PLANTED}`:                                 "damaged near byte 17",
		`{"serial":1,"meta":{},"encrypted_data":"PLANTED"}`:         "OpenTofu",
		`{"format_version":"1.0","values":"PLANTED"}`:               "show -json",
		`{"version":4,"x":` + strings.Repeat("[", 1e6):              "nests",
		`{"version":4,"lineage":"` + strings.Repeat("x", 1e6) + `"`: `"lineage"`,
	} {
		_, err := tfmodule.ReadSummary(strings.NewReader(text))
		if !errors.Is(err, tfmodule.ErrNotState) || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "PLANTED") {
			t.Errorf("%.40q: got %v, want %q", text, err, want)
		}
	}
}

func TestOutputs(t *testing.T) {
	errRead := errors.New("read too far")
	headOnly := func() io.Reader { return io.MultiReader(strings.NewReader(head), iotest.ErrReader(errRead)) }
	for r, want := range map[io.Reader]string{
		headOnly(): outputs,
		iotest.OneByteReader(strings.NewReader(`{"outputs":` + outputs + `,"version":4}`)): outputs,
		strings.NewReader(`{"version":4,"outputs":null}`):                                  "{}",
	} {
		if got, err := tfmodule.Outputs(r); err != nil || string(got) != `{"version":4,"outputs":`+want+"}" {
			t.Errorf("got %s, %v", got, err)
		}
	}
	if got, err := tfmodule.Outputs(strings.NewReader(head[:len(head)-1])); !errors.Is(err, tfmodule.ErrNotState) {
		t.Errorf("cut short: got %s, %v", got, err)
	}
	if _, err := tfmodule.ReadSummary(headOnly()); !errors.Is(err, errRead) {
		t.Errorf("a failing reader: got %v", err)
	}
}

func TestOutputsThatAreNotValid(t *testing.T) {
	for _, text := range []string{`{"version":4,"outputs":"PLANTED"}`, `{"version":4,"outputs":{"PLANTED":x}}`, `{"version":4,"outputs":`, `{"outputs":{},"version":3}`} {
		got, err := tfmodule.Outputs(strings.NewReader(text))
		if got != nil || !errors.Is(err, tfmodule.ErrNotState) || strings.Contains(err.Error(), "PLANTED") {
			t.Errorf("%s: got %s, %v", text, got, err)
		}
	}
}

func TestAReadersErrorIsReturnedAsItIs(t *testing.T) {
	errRead := fmt.Errorf("the store failed: %w", io.ErrUnexpectedEOF)
	for cut := range len(state) + 1 {
		_, err := tfmodule.ReadSummary(io.MultiReader(strings.NewReader(state[:cut]), iotest.ErrReader(errRead)))
		if !errors.Is(err, errRead) || err.Error() != errRead.Error() {
			t.Errorf("after %d bytes: got %v", cut, err)
		}
	}
}

func TestDuplicateNamesAndInvalidUTF8AreAllowed(t *testing.T) {
	got, err := tfmodule.ReadSummary(strings.NewReader(`{"version":4,"serial":1,"seri\u0061l":2,"x":{"a":"\ud800","a":"` + "\xff" + `"}}`))
	if err != nil || got.Serial != 2 {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestReadSummaryDoesNotHoldTheState(t *testing.T) {
	values := strings.Repeat(`"a value in a long list",`, 200_000)
	text := `{"version":4,"resources":[{"mode":"managed","instances":[{"attributes":[` + values + `null]}]}]}`
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	got, err := tfmodule.ReadSummary(strings.NewReader(text))
	runtime.ReadMemStats(&after)
	if used := after.TotalAlloc - before.TotalAlloc; err != nil || got.Resources != 1 || used > 256<<10 {
		t.Errorf("got %+v, %v, with %d bytes for a state of %d", got, err, used, len(text))
	}
}

// ReadSummary accepts what encoding/json does.
func FuzzSyntax(f *testing.F) {
	for _, seed := range []string{state, `"\u12g4"`, "\"é long enough \t\"", "01", "-", "1.e1", "[1,]", `{"a" 1}`, "tru", "[ \x00]"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, value string) {
		text := `{"version":4,"x":[` + value + `]}`
		_, err := tfmodule.ReadSummary(strings.NewReader(text))
		if err == nil && !json.Valid([]byte(text)) || err != nil && json.Valid([]byte("[["+value+"]]")) && json.Valid([]byte(value)) {
			t.Errorf("%q: %v", value, err)
		}
	})
}

func BenchmarkReadSummary(b *testing.B) {
	var resources []any
	for i := range 5000 {
		attributes := map[string]any{"policy": strings.Repeat(`{"Effect":"Allow","Action":"s3:GetObject"}`, 5), "port": i, "tags": nil}
		for j := range 20 {
			attributes[fmt.Sprint("attribute_", j)] = fmt.Sprint("arn:aws:iam::123456789012:role/", i)
		}
		resources = append(resources, map[string]any{"mode": "managed", "type": "aws_iam_role", "name": "a", "provider": "aws",
			"instances": []any{map[string]any{"attributes": attributes}}})
	}
	text, _ := json.MarshalIndent(map[string]any{"version": 4, "resources": resources}, "", "  ")
	b.SetBytes(int64(len(text)))
	for b.Loop() {
		if _, err := tfmodule.ReadSummary(bytes.NewReader(text)); err != nil {
			b.Fatal(err)
		}
	}
}

func TestStateAddresses(t *testing.T) {
	const start = `{"version":4,"resources":[{"mode":"data","type":"d","name":"n","instances":[{}]},{"mode":"managed","type":"t","name":"none","instances":[]}`
	const full = start + `,{"mode":"managed","type":"t","name":"n","instances":[{},{}]},
		{"module":"module.db[\"a.b\"].module.inner","mode":"managed","type":"t","name":"n","instances":[{}]},
		{"module":"module.db","mode":"managed","type":"t","name":"m","instances":[{}]}]}`
	addresses, err := tfmodule.StateAddresses(strings.NewReader(full))
	if err != nil || !slices.Equal(addresses, []string{"module.db", "t.n"}) {
		t.Errorf("got %q, %v", addresses, err)
	}
	for text, none := range map[string]bool{start + "]}": true, full: false, start: false} {
		if tfmodule.HasNoResources(strings.NewReader(text)) != none {
			t.Errorf("want %t for %s", none, text)
		}
	}
}
