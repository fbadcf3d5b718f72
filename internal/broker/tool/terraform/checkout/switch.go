package checkout

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"

	"github.com/pillion-iac/pillion/internal/broker/tool/terraform/tfmodule"
	"github.com/pillion-iac/pillion/internal/files"
)

const (
	// overrideFile replaces whatever backend a module has.
	overrideFile = "backend_override.tf"

	generateOverride = `generate = {
  path      = "` + overrideFile + `"
  if_exists = "overwrite_terragrunt"
}`
)

// UnitPath stands for each unit's path from the file that they include, in a
// setting of the backend that Switch is given.
const UnitPath = "@@pillion-unit-path@@"

func expand(text string) string {
	return strings.ReplaceAll(text, UnitPath, "${path_relative_to_include()}")
}

func indent(text string) string { return "  " + strings.ReplaceAll(text, "\n", "\n  ") }

// Switch changes the backend in the site's Setup.File, and so for all of that file's users.
func (s *Site) Switch(ctx context.Context, to *tfmodule.Backend) error {
	setup, err := s.Setup(ctx)
	if err != nil {
		return err
	}
	return editFile(setup.File, func(file *editor) {
		switch {
		case filepath.Ext(file.Path) != ".hcl":
			file.setBackend(to)
		case setup.generator == "" || setup.overridden || !file.setGenerated(setup.generator, setup.Backend.Type, to):
			file.setRemoteState(to)
		}
	})
}

// SwitchAlone gives the site a backend of its own, which outranks one in a file that it shares.
func (s *Site) SwitchAlone(to *tfmodule.Backend) (path string, err error) {
	path, set := filepath.Join(s.Dir, overrideFile), (*editor).setBackend
	if s.Kind == Unit {
		path, set = s.ownFile(), (*editor).setRemoteState
	}
	return path, editFile(path, func(file *editor) { set(file, to) })
}

func (e *editor) setBackend(to *tfmodule.Backend) {
	if blocks := e.Backends(); len(blocks) > 0 {
		e.replace(blocks[0].Range, to.HCL())
	} else {
		e.add("terraform {\n" + indent(to.HCL()) + "\n}")
	}
}

func (e *editor) setRemoteState(to *tfmodule.Backend) {
	kind, config := tfmodule.HCL(to.Type), expand(tfmodule.HCL(to.With(nil).Settings))
	whole := "remote_state {\n" + indent("backend = "+kind+"\n"+generateOverride+"\nconfig = "+config) + "\n}"
	switch blocks := e.Blocks("remote_state"); {
	case !e.hasRemoteState():
		e.add(whole)
	case len(blocks) == 0:
		e.replace(e.Attribute("remote_state").Range, whole)
	case blocks[0].Attribute("backend") == nil || blocks[0].Attribute("config") == nil:
		e.replace(blocks[0].Range, whole)
	default:
		e.replace(blocks[0].Attribute("backend").Expr.Range(), kind)
		// Without it the module declares the backend's type, and the module may be another repository's.
		if blocks[0].Attribute("generate") == nil {
			config += "\n" + generateOverride
		}
		e.replace(blocks[0].Attribute("config").Expr.Range(), config)
		if encryption := blocks[0].Attribute("encryption"); encryption != nil {
			e.remove(encryption.Range)
		}
	}
}

// setGenerated changes the backend block in the heredoc of a generate block, and reports whether it could.
func (e *editor) setGenerated(label, kind string, to *tfmodule.Backend) bool {
	contents, text := e.generator(label).Attribute("contents"), expand(to.HCL())
	// An escaped template would lose its escape on the way through the heredoc.
	if contents == nil || strings.Contains(text, "$${") || strings.Contains(text, "%%{") {
		return false
	}
	heredoc, opening := e.quote(contents.Expr), "backend "+tfmodule.HCL(kind)
	if !strings.HasPrefix(heredoc, "<<") || strings.Count(heredoc, opening) != 1 {
		return false
	}
	start := hcl.Pos{Byte: contents.Expr.Range().Start.Byte + strings.Index(heredoc, opening)}
	tokens, _ := hclsyntax.LexConfig(e.Text[start.Byte:contents.Expr.Range().End.Byte], "", start)
	depth := 0
	for _, token := range tokens {
		switch token.Type {
		case hclsyntax.TokenOBrace:
			depth++
		case hclsyntax.TokenCBrace:
			depth--
			if depth == 0 {
				e.replace(hcl.Range{Start: start, End: token.Range.End}, text)
				return true
			}
		}
	}
	return false
}

// DropEncryption removes `state` from OpenTofu's encryption block in the site's own files, and returns those that it changed.
func (s *Site) DropEncryption(ctx context.Context) (changed []string, err error) {
	setup, err := s.Setup(ctx)
	if err != nil || setup.Encryption == "" {
		return nil, err
	}
	for _, path := range setup.files {
		// A file that is linked in has other users, whose states may still need it.
		if filepath.Ext(path) == ".json" || files.Real(path) != path {
			continue
		}
		err := editFile(path, func(file *editor) {
			for _, block := range file.Blocks("terraform", "encryption", "state") {
				file.remove(block.Range)
				changed = append(changed, path)
			}
		})
		if err != nil {
			return changed, err
		}
	}
	return changed, nil
}

// Clean removes what earlier runs set up for another backend: the record of its
// settings and credentials, the selected workspace, and Terragrunt's cache. No state file is removed.
func (s *Site) Clean() error {
	err := (&tfmodule.Module{Dir: s.Dir}).ForgetInit(os.Getenv)
	if s.Kind != Unit {
		return err
	}
	return errors.Join(err, sweep(filepath.Join(s.Dir, CacheDir)), s.removeGenerated())
}

// sweep removes a tree, but for the state files in it and the directories that hold them.
func sweep(dir string) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return files.IgnoreAbsent(err)
	}
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		if entry.IsDir() && entry.Name() != ".terraform" {
			err = sweep(path)
		} else if !IsStateFile(entry) {
			err = os.RemoveAll(path)
		}
		if err != nil {
			return err
		}
	}
	_ = os.Remove(dir) // this fails if a state file is left in it
	return nil
}

// IsStateFile reports whether an entry is named as a state or a backup of one is.
func IsStateFile(entry fs.DirEntry) bool {
	return entry.Type().IsRegular() && strings.Contains(entry.Name(), ".tfstate")
}

// removeGenerated removes the backend file that older versions of Terragrunt wrote into a unit with no source.
func (s *Site) removeGenerated() error {
	paths, _ := filepath.Glob(filepath.Join(s.Dir, "*.tf"))
	generated := func(e *editor) bool {
		return len(e.Backends()) > 0 && bytes.HasPrefix(e.Text, []byte("# Generated by Terragrunt."))
	}
	if path := firstWith(paths, generated); path != "" {
		return os.Remove(path)
	}
	return nil
}

// An editor holds a file of native HCL, and the changes that are waiting to be made to it.
type editor struct {
	*tfmodule.File
	edits []edit
}

type edit struct {
	start, end int
	text       string
}

// openNative reads a file that Pillion could edit. One that does not exist is empty.
func openNative(path string) (*editor, error) {
	if filepath.Ext(path) == ".json" {
		return nil, fmt.Errorf("%s is JSON, which Pillion does not edit; change its backend by hand", path)
	}
	text, err := os.ReadFile(path)
	if files.IgnoreAbsent(err) != nil {
		return nil, err
	}
	file, err := tfmodule.ParseFile(path, text)
	return &editor{File: file}, err
}

func (e *editor) quote(expr hcl.Expression) string { return string(expr.Range().SliceBytes(e.Text)) }
func (e *editor) lineStart(at int) int             { return bytes.LastIndexByte(e.Text[:at], '\n') + 1 }

// replace puts text, indented as the line that it starts on, in place of a range.
func (e *editor) replace(at hcl.Range, text string) {
	line := e.Text[e.lineStart(at.Start.Byte):]
	indent := line[:len(line)-len(bytes.TrimLeft(line, " \t"))]
	e.edits = append(e.edits, edit{at.Start.Byte, at.End.Byte, strings.ReplaceAll(text, "\n", "\n"+string(indent))})
}

// remove takes out a range, and the lines that it has to itself.
func (e *editor) remove(at hcl.Range) {
	start, end := at.Start.Byte, at.End.Byte
	rest, _, _ := bytes.Cut(e.Text[end:], []byte("\n"))
	if first := e.lineStart(start); len(bytes.TrimSpace(e.Text[first:start]))+len(bytes.TrimSpace(rest)) == 0 {
		start, end = first, min(len(e.Text), end+len(rest)+1)
	}
	e.edits = append(e.edits, edit{start, end, ""})
}

// add puts a block at the end of the file.
func (e *editor) add(block string) {
	switch {
	case bytes.HasSuffix(e.Text, []byte("\n")):
		block = "\n" + block
	case len(e.Text) > 0:
		block = "\n\n" + block
	}
	e.edits = append(e.edits, edit{len(e.Text), len(e.Text), block + "\n"})
}

// editFile makes the changes that plan asks for, with the line ending that the file has, unless the result does not parse.
func editFile(path string, plan func(*editor)) error {
	e, err := openNative(path)
	if err != nil {
		return err
	}
	plan(e)
	if len(e.edits) == 0 {
		return nil
	}
	ending := "\n"
	if bytes.Contains(e.Text, []byte("\r\n")) {
		ending = "\r\n"
	}
	text := slices.Clone(e.Text)
	slices.SortFunc(e.edits, func(a, b edit) int { return b.start - a.start })
	for _, change := range e.edits {
		text = slices.Replace(text, change.start, change.end, []byte(strings.ReplaceAll(change.text, "\n", ending))...)
	}
	if _, err := tfmodule.ParseFile(e.Path, text); err != nil {
		return fmt.Errorf("%s is left as it was, since the change would break it (%w); change its backend by hand", e.Path, err)
	}
	return files.Rewrite(e.Path, text)
}
