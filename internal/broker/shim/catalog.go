// Package shim is Pillion under a tool's name. A session puts such programs first on PATH.
// Each announces its command to the session, and then runs the real program with its
// variables, its masks and its plans. What a command line means is the tool's to say.
package shim

import (
	"encoding/json"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/pillion-iac/pillion/broker/client"
	"github.com/pillion-iac/pillion/internal/broker/audit"
	"github.com/pillion-iac/pillion/internal/broker/ci"
	"github.com/pillion-iac/pillion/internal/broker/config"
	"github.com/pillion-iac/pillion/internal/broker/state"
	"github.com/pillion-iac/pillion/internal/files"
	"github.com/pillion-iac/pillion/internal/process"
)

// A Tool is the shim's side of one tool.
type Tool interface {
	Kind() state.Kind
	// Programs are the names that get a shim.
	Programs() []string
	// Vocabulary holds the subcommands and the names of flags that an audit record may repeat.
	Vocabulary() []string
	// BypassGuard returns variables that make the program fail if it is called past its shim, as by its full path.
	BypassGuard() map[string]string
	// Run handles one command, with PassThrough or with Begin and then Start.
	// It returns the program's exit code, or why Pillion fails the command.
	Run(*Shim) (int, error)
}

// A Wrapper is a program that runs a tool in working copies of the user's directories. It needs no shim.
type Wrapper interface {
	Program() string
	Vocabulary() []string
	// ProgramVariables tell the wrapper which program to run.
	ProgramVariables() []string
	// PrintsData reports whether a command's standard output is meant for another program.
	PrintsData(args []string) bool
	// Original returns the directory that dir is a working copy of, or else dir.
	// Both arguments are real paths, and only copies beneath top count.
	Original(top, dir string) (string, error)
	// RepeatAfter is how long after an interrupt the wrapper sends it to the tool again.
	RepeatAfter() time.Duration
}

// A Catalog is all that the shims know.
type Catalog struct {
	Tools    []Tool
	Wrappers []Wrapper
	CI       ci.Systems
	Config   config.Catalog
	Explain  func(error) string // spells an error for the user, with its next step
}

// ProgramName returns the name of the program at path.
func ProgramName(path string) string { return strings.TrimSuffix(filepath.Base(path), ".exe") }

func (c Catalog) Tool(path string) (Tool, bool) {
	for _, tool := range c.Tools {
		if slices.Contains(tool.Programs(), ProgramName(path)) {
			return tool, true
		}
	}
	return nil, false
}

func (c Catalog) Wrapper(path string) (Wrapper, bool) {
	for _, wrapper := range c.Wrappers {
		if wrapper.Program() == ProgramName(path) {
			return wrapper, true
		}
	}
	return nil, false
}

func (c Catalog) Programs() (names []string) {
	for _, tool := range c.Tools {
		names = append(names, tool.Programs()...)
	}
	return names
}

// Describe spells a command line for an audit record.
func (c Catalog) Describe(program string, args []string) string {
	var vocabulary []string
	if tool, ok := c.Tool(program); ok {
		vocabulary = tool.Vocabulary()
	} else if wrapper, ok := c.Wrapper(program); ok {
		vocabulary = wrapper.Vocabulary()
	}
	return audit.Describe(ProgramName(program), args, vocabulary)
}

func (c Catalog) BypassGuard() map[string]string {
	guard := map[string]string{}
	for _, tool := range c.Tools {
		maps.Copy(guard, tool.BypassGuard())
	}
	return guard
}

// fullPaths returns the variables that would send a wrapper past the shims, to a tool's full path. The one that wins comes last.
func (c Catalog) fullPaths() (variables []string) {
	for _, wrapper := range c.Wrappers {
		for _, variable := range slices.Backward(wrapper.ProgramVariables()) {
			if _, ok := c.Tool(os.Getenv(variable)); ok && filepath.IsAbs(os.Getenv(variable)) {
				variables = append(variables, variable)
			}
		}
	}
	return variables
}

// NamedPrograms returns the paths, by name, of the programs that the wrappers' variables name outright.
func (c Catalog) NamedPrograms() map[string]string {
	programs := map[string]string{}
	for _, variable := range c.fullPaths() {
		programs[ProgramName(os.Getenv(variable))] = os.Getenv(variable)
	}
	return programs
}

// Redirects returns the variables that send the wrappers to the shims of those programs.
func (c Catalog) Redirects(session *client.Session) map[string]string {
	redirects := map[string]string{}
	for _, variable := range c.fullPaths() {
		if name := ProgramName(os.Getenv(variable)); session.Programs[name] == os.Getenv(variable) {
			redirects[variable] = name
		}
	}
	return redirects
}

// Dir returns the directory of the shims of the session whose directory is sessionDir.
func Dir(sessionDir string) string { return filepath.Join(sessionDir, client.ShimsDir) }

// Path returns the path of one of a session's shims. The one called pillion is Pillion itself.
func Path(sessionDir, name string) string {
	if runtime.GOOS == "windows" {
		name += ".exe"
	}
	return filepath.Join(Dir(sessionDir), name)
}

// Install writes a shim for each program that is installed, and the file through which the shims find the session.
// A shared session cannot see what the job has, so each program gets one, which leads to a copy of Pillion that is there already.
func (c Catalog) Install(sessionDir string, session client.Session) error {
	self, names := Path(sessionDir, "pillion"), c.Programs()
	if !session.Shared {
		var err error
		if self, err = os.Executable(); err != nil {
			return err
		}
		names = append(slices.DeleteFunc(names, func(name string) bool {
			_, err := lookPath(name)
			return err != nil && session.Programs[name] == ""
		}), "pillion")
	}
	if err := os.MkdirAll(Dir(sessionDir), 0o700); err != nil {
		return err
	}
	for _, name := range names {
		_ = os.Remove(Path(sessionDir, name)) // left by an earlier session in this directory
		if err := link(self, Path(sessionDir, name)); err != nil {
			return err
		}
	}
	text, err := json.Marshal(session)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(sessionDir, client.SessionFile), text, 0o600)
}

func link(target, path string) error {
	if runtime.GOOS != "windows" {
		return os.Symlink(target, path)
	}
	// A symbolic link needs a privilege there, and a hard link the same volume.
	program, err := os.ReadFile(target)
	if err != nil {
		return err
	}
	return os.WriteFile(path, program, 0o700)
}

// lookPath finds a program on PATH. It passes over the shims of every session, and the directories in skip.
func lookPath(name string, skip ...string) (string, error) {
	dirs := slices.DeleteFunc(filepath.SplitList(os.Getenv("PATH")), func(dir string) bool {
		return slices.Contains(skip, dir) || filepath.Base(dir) == client.ShimsDir && files.Exists(filepath.Join(dir, "..", client.SessionFile))
	})
	return process.LookPath(name, strings.Join(dirs, string(os.PathListSeparator)))
}

// FindProgram returns the real program of this name, past every session's shims and a CI action's script.
func FindProgram(name string) (string, error) {
	path, err := lookPath(name)
	if program, wrapped := unwrap(name, path); wrapped {
		return program, nil
	}
	return path, err
}
