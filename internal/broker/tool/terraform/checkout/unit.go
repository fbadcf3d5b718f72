package checkout

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/pillion-iac/pillion/internal/broker/tool/terraform/tfmodule"
	"github.com/pillion-iac/pillion/internal/files"
)

// A rendering is the part of `terragrunt render` that bears on state.
type rendering struct {
	RemoteState *struct {
		Backend            string
		Config, Encryption tfmodule.Settings
	} `json:"remote_state"`
	Generate map[string]struct {
		Path, Contents string
		Disable        bool
	}
	Terraform struct{ Source string }
	Binary    string `json:"terraform_binary"`
	Role      string `json:"iam_role"`
}

// terragruntOnly reports whether a setting of remote_state is about making the bucket, and so never reaches the backend.
func terragruntOnly(name string, _ any) bool {
	return slices.ContainsFunc([]string{
		"skip_bucket_", "skip_accesslogging_", "accesslogging_", "bucket_sse_", "s3_bucket_tags", "dynamodb_table_tags", "enable_lock_table_",
		"disable_aws_client_checksums", "disable_bucket_update", "gcs_bucket_labels", "enable_bucket_policy_only", "project", "location",
	}, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
}

func (s *Site) ownFile() string {
	path := filepath.Join(s.Dir, unitFile)
	if !files.Exists(path) {
		path += ".json"
	}
	return files.Real(path)
}

// unitFiles returns the unit's own file and those that it includes, with the one that wins first.
func (s *Site) unitFiles() ([]string, error) {
	own, err := openNative(s.ownFile())
	if err := cmp.Or(s.tree.UnitsErr, err); err != nil {
		return nil, err
	}
	paths := []string{own.Path}
	for _, include := range slices.Backward(own.Blocks("include")) {
		path := s.includes[strings.Join(include.Labels, "")]
		if path == "" {
			return nil, fmt.Errorf("Terragrunt cannot tell which file %s:%d includes; run `terragrunt render` in that directory to see why", own.Path, include.Range.Start.Line)
		}
		if strategy := include.Attribute("merge_strategy"); strategy == nil || own.quote(strategy.Expr) != `"no_merge"` {
			paths = append(paths, path)
		}
	}
	return paths, nil
}

// readUnit adds what Terragrunt gives the module to a setup that holds the files in the unit's directory.
func (s *Site) readUnit(ctx context.Context, setup *Setup) error {
	paths, err := s.unitFiles()
	if err != nil {
		return err
	}
	text, err := s.tree.terragrunt(ctx, s.Dir, "render", "--json")
	if err != nil {
		return err
	}
	var rendered rendering
	if json.Unmarshal(text, &rendered) != nil {
		return errors.New("`terragrunt render --json` printed something other than the unit's configuration; add --terragrunt-quiet to each run_cmd")
	}
	setup.Tool = rendered.Binary
	setup.Varies = firstWith(paths, (*editor).looksOutward) != ""
	if err := s.readCache(setup, rendered.Terraform.Source); err != nil {
		return err
	}
	overrides, err := setup.readGenerated(rendered)
	if err != nil {
		return err
	}
	if remote := rendered.RemoteState; remote != nil && !overrides {
		if remote.Backend == "s3" || remote.Backend == "gcs" {
			maps.DeleteFunc(remote.Config, terragruntOnly)
		}
		setup.Backend = &tfmodule.Backend{Type: remote.Backend, Settings: remote.Config}
		setup.Encryption += remoteEncryption(remote.Encryption)
		setup.File = firstWith(paths, (*editor).hasRemoteState)
		setup.generator, setup.overridden = "", false
	} else if setup.generator != "" {
		setup.File = firstWith(paths, func(file *editor) bool { return file.generator(setup.generator) != nil })
		setup.overridden = false
	}
	if setup.File == "" || setup.Backend == nil || setup.overridden {
		setup.File, setup.overridden = paths[0], true
	}
	if b := setup.Backend; b != nil && b.Type == "s3" && rendered.Role != "" && b.Settings["assume_role"] == nil && b.Settings["role_arn"] == nil {
		setup.Backend = b.With(tfmodule.Settings{"assume_role": map[string]any{"role_arn": rendered.Role}})
	}
	return nil
}

// readGenerated looks for a backend in the unit's generate blocks, and reports whether it is in an override file.
func (setup *Setup) readGenerated(rendered rendering) (overrides bool, err error) {
	for _, label := range slices.Sorted(maps.Keys(rendered.Generate)) {
		block := rendered.Generate[label]
		if block.Disable || !tfmodule.IsModuleFile(filepath.Base(block.Path)) || !strings.Contains(block.Contents, "terraform") {
			continue
		}
		file, err := tfmodule.ParseFile(block.Path, []byte(block.Contents))
		if err != nil {
			return false, fmt.Errorf("the contents of generate %q do not parse (%w); correct that block", label, err)
		}
		if backends := file.Backends(); len(backends) > 0 && !overrides {
			setup.generator, overrides = label, file.IsOverride()
			setup.Backend, err = backends[0].Backend()
		}
		if err := cmp.Or(err, setup.readEncryption(file.Blocks("terraform", "encryption"))); err != nil {
			return false, err
		}
	}
	return overrides, nil
}

// remoteEncryption prints the block that Terragrunt generates for remote_state's encryption.
func remoteEncryption(settings tfmodule.Settings) string {
	provider := settings.Text("key_provider")
	if provider == "" {
		return ""
	}
	delete(settings, "key_provider")
	return fmt.Sprintf(`encryption {
key_provider %s "default" %s
method "aes_gcm" "default" { keys = key_provider.%s.default }
state { method = method.aes_gcm.default }
}
`, tfmodule.HCL(provider), tfmodule.HCL(settings), provider)
}

// firstWith returns the first of the files that can be read and passes a test, or "".
func firstWith(paths []string, has func(*editor) bool) string {
	for _, path := range paths {
		if file, err := openNative(path); err == nil && has(file) {
			return path
		}
	}
	return ""
}

// hasRemoteState reports whether the file sets remote_state, as a block or as an attribute.
func (e *editor) hasRemoteState() bool {
	return len(e.Blocks("remote_state")) > 0 || e.Attribute("remote_state") != nil
}

// looksOutward reports whether what a file says may depend on who runs it, and how.
func (e *editor) looksOutward() bool {
	return slices.ContainsFunc([]string{"get_env", "get_aws_", "run_cmd", "feature.", "read_terragrunt_config"}, func(word string) bool {
		return bytes.Contains(e.Text, []byte(word))
	})
}

// generator returns the generate block with this label, or nil.
func (e *editor) generator(label string) *tfmodule.Block {
	for _, block := range e.Blocks("generate") {
		if slices.Equal(block.Labels, []string{label}) {
			return block
		}
	}
	return nil
}

// readCache reads what earlier runs left in a unit's cache, and the module that its source names.
func (s *Site) readCache(setup *Setup, source string) error {
	err := filepath.WalkDir(filepath.Join(s.Dir, CacheDir), func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() {
			return err
		}
		if name := entry.Name(); name == ".terraform" || name == ".git" || name == "terraform.tfstate.d" {
			return filepath.SkipDir
		}
		return setup.readLeftovers(path)
	})
	if source != "" && setup.Backend == nil {
		setup.overridden = true
		// Unless the module can be read here, only what init recorded tells whether it has a backend.
		setup.Backend = setup.Recorded
		var module Setup
		if module.readModule(files.Resolve(s.Dir, source)) == nil {
			setup.Backend, setup.ReadsOtherStates = module.Backend, module.ReadsOtherStates
			setup.Encryption, setup.Inputs = module.Encryption, module.Inputs
		}
	}
	return files.IgnoreAbsent(err)
}
