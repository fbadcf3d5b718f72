package sessionrig

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/pillion-iac/pillion/internal/broker/run"
	"github.com/pillion-iac/pillion/internal/broker/server"
	"github.com/pillion-iac/pillion/internal/broker/shim"
	"github.com/pillion-iac/pillion/internal/shell"
	"github.com/pillion-iac/pillion/internal/test/must"
	"github.com/pillion-iac/pillion/internal/test/rig"
	"github.com/pillion-iac/pillion/internal/test/toy"
)

// Shims knows only the toy.
var Shims = shim.Catalog{Tools: []shim.Tool{toy.Tool{}}, Config: Vendors, Explain: error.Error}

// asProgram is the first argument with which the test's binary is the real toy.
const asProgram = "be-the-toy"

// Main runs a package's tests, unless their binary was started as the toy or as its shim.
func Main(m *testing.M) {
	switch {
	case shim.ProgramName(os.Args[0]) == "toy":
		os.Exit(Shims.Main(toy.Tool{}, os.Args[0], os.Args[1:]))
	case len(os.Args) > 1 && os.Args[1] == asProgram:
		os.Args = os.Args[1:]
		toy.Main()
	default:
		m.Run()
	}
}

// InstallToy puts the real toy on PATH. The package's TestMain must call Main.
func InstallToy(t testing.TB) {
	rig.Script(t, "toy", "exec "+shell.Quote(must.Get(os.Executable()))+" "+asProgram+` "$@"`)
}

// HostOptions are those of a host that serves the toy.
func HostOptions() run.Options {
	return run.Options{Options: server.Options{Tools: []server.Tool{toy.Tool{}}}, Shims: Shims}
}

// Output returns what do, and the programs that it starts, write to standard output and standard error.
func Output(t testing.TB, do func()) string {
	file := must.Get(os.Create(filepath.Join(t.TempDir(), "output")))
	defer file.Close()
	stdout, stderr := os.Stdout, os.Stderr
	defer func() { os.Stdout, os.Stderr = stdout, stderr }()
	os.Stdout, os.Stderr = file, file
	do()
	return string(must.Get(os.ReadFile(file.Name())))
}
