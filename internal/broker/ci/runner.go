package ci

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
)

// A runner is the program that runs a job's steps. Systems has the same methods, and describes them.
type runner interface {
	Mask(parts []string) error
	Export(values map[string]string, pathDir string) error
	SetOutputs(values map[string]string) error
	TempDir() string
}

// plainRunner takes no commands. A runner that takes only some embeds it.
type plainRunner struct{}

func (plainRunner) Mask([]string) error                    { return nil }
func (plainRunner) Export(map[string]string, string) error { return nil }
func (plainRunner) SetOutputs(map[string]string) error     { return nil }
func (plainRunner) TempDir() string                        { return "" }

// runner returns the job's runner. If the variables of two systems are set, neither
// gets a command: the wrong runner would print it, with its secrets, in the log.
func (all Systems) runner() runner {
	var found []runner
	for _, system := range all {
		if runner, present := system.runner(); present {
			found = append(found, runner)
		}
	}
	if len(found) != 1 {
		return plainRunner{}
	}
	return found[0]
}

// Mask has the runner, if it can, hide each part in the rest of the job's log. A part is one line of text.
func (all Systems) Mask(parts []string) error {
	if len(parts) == 0 {
		return nil
	}
	return all.runner().Mask(slices.Compact(slices.Sorted(slices.Values(parts))))
}

// Export has the runner, if it can, set variables for the job's later steps,
// and put pathDir first on their PATH unless it is empty.
func (all Systems) Export(values map[string]string, pathDir string) error {
	if len(values) == 0 && pathDir == "" {
		return nil
	}
	if err := all.runner().Export(values, pathDir); err != nil {
		return fmt.Errorf("cannot set variables for the job's later steps: %w", err)
	}
	return nil
}

// SetOutputs sets the step's outputs wherever the job has a place for them.
func (all Systems) SetOutputs(values map[string]string) (err error) {
	for _, system := range all {
		runner, _ := system.runner()
		err = errors.Join(err, runner.SetOutputs(values))
	}
	return err
}

// TempDir returns a directory that the runner empties after the job, or "".
func (all Systems) TempDir() (dir string) {
	for _, system := range all {
		runner, _ := system.runner()
		dir = cmp.Or(dir, runner.TempDir())
	}
	return dir
}

// sendCommands writes one command for each argument to standard error, which the runner
// reads and `eval` does not. They hold secrets, so they go only to a pipe of its own.
// Percent is how the runner spells a percent sign.
func sendCommands(command, percent string, arguments []string) error {
	stderr, err := os.Stderr.Stat()
	stdout, _ := os.Stdout.Stat()
	if err != nil || stderr.Mode()&(fs.ModeNamedPipe|fs.ModeSocket) == 0 || os.SameFile(stdout, stderr) {
		return errors.New("standard error is redirected, so the runner cannot read Pillion's commands; remove the redirection")
	}
	escape := strings.NewReplacer("%", percent, "\r", "%0D", "\n", "%0A")
	var text strings.Builder
	for _, argument := range arguments {
		// A command counts only at the start of a line.
		text.WriteString("\n" + command + escape.Replace(argument))
	}
	_, err = fmt.Fprintln(os.Stderr, text.String())
	return err
}
