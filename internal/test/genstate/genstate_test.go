package genstate_test

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/klauspost/compress/zstd"

	"github.com/pillion-iac/pillion/internal/test/genstate"
	"github.com/pillion-iac/pillion/internal/test/rig"
)

type state struct {
	Serial    int64
	Lineage   string
	Resources []json.RawMessage
}

func parse(t *testing.T, data []byte) (s state) {
	t.Helper()
	if err := json.Unmarshal(data, &s); err != nil {
		t.Fatal(err)
	}
	return s
}

func TestSizeSeedAndOptions(t *testing.T) {
	const size = 200_000
	plain := genstate.Bytes(size, 1)
	if len(plain) < size || len(plain) > size+16<<10 {
		t.Errorf("asked for %d bytes and got %d", size, len(plain))
	}
	if !bytes.Equal(plain, genstate.Bytes(size, 1)) || bytes.Equal(plain, genstate.Bytes(size, 2)) {
		t.Error("the seed does not decide the state")
	}
	named := parse(t, genstate.Bytes(size, 1, genstate.Serial(41), genstate.Lineage(`a "lineage"`)))
	if named.Serial != 41 || named.Lineage != `a "lineage"` {
		t.Errorf("serial %d, lineage %q", named.Serial, named.Lineage)
	}
	if !slices.EqualFunc(named.Resources, parse(t, plain).Resources, func(a, b json.RawMessage) bool { return bytes.Equal(a, b) }) {
		t.Error("the options changed the resources")
	}
}

// A generator that drifted to less entropy would flatter every figure for size and speed.
func TestCompressesAboutElevenToOne(t *testing.T) {
	encoder, err := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest))
	if err != nil {
		t.Fatal(err)
	}
	var plain, compressed int
	for seed := range uint64(10) {
		for frame := range slices.Chunk(genstate.Bytes(4<<20, seed), 1<<20) {
			plain, compressed = plain+len(frame), compressed+len(encoder.EncodeAll(frame, nil))
		}
	}
	if ratio := float64(plain) / float64(compressed); ratio < 11 || ratio > 12 {
		t.Errorf("the ratio is %.2f", ratio)
	}
}

func TestToolsAcceptIt(t *testing.T) {
	plain := genstate.Bytes(100_000, 1)
	for _, tool := range []string{"terraform", "terraform-oldest", "tofu"} {
		t.Run(tool, func(t *testing.T) {
			dir := t.TempDir()
			push := exec.Command(rig.Tool(t, tool), "state", "push", "-")
			push.Dir, push.Stdin, push.Env = dir, bytes.NewReader(plain), []string{"CHECKPOINT_DISABLE=1", "HOME=" + dir}
			if output, err := push.CombinedOutput(); err != nil {
				t.Fatalf("%v\n%s", err, output)
			}
			stored, err := os.ReadFile(filepath.Join(dir, "terraform.tfstate"))
			if err != nil {
				t.Fatal(err)
			}
			if got, want := len(parse(t, stored).Resources), len(parse(t, plain).Resources); got != want {
				t.Errorf("it kept %d resources of %d", got, want)
			}
		})
	}
}
