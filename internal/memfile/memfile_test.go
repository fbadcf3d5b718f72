package memfile_test

import (
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/pillion-iac/pillion/internal/memfile"
)

func TestOtherProcessesUseItByPath(t *testing.T) {
	f, err := memfile.New("a/"+strings.Repeat("long", 100), nil)
	if err != nil {
		t.Fatal(err)
	}
	const binary = "\xfe\xed\x00\xff\n"
	if _, err := f.WriteString(binary); err != nil {
		t.Fatal(err)
	}
	if info, err := os.Stat(f.Path()); err != nil || info.Mode() != 0o600 {
		t.Errorf("stat: %v, %v", info, err)
	}
	if read, err := exec.Command("sh", "-c", `cat "$0"; printf new >"$0"`, f.Path()).Output(); err != nil || string(read) != binary {
		t.Errorf("the other process read %q, %v", read, err)
	}
	if written, err := io.ReadAll(io.NewSectionReader(f, 0, 100)); err != nil || string(written) != "new" {
		t.Errorf("the other process wrote %q, %v", written, err)
	}
	if err := f.Close(); err != nil {
		t.Fatal(err)
	}
	if _, err := os.Stat(f.Path()); !os.IsNotExist(err) {
		t.Errorf("after Close: %v", err)
	}
}
