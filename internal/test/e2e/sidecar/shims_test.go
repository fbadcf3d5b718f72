package sidecar

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/pillion-iac/pillion/internal/test/e2e"
	"github.com/pillion-iac/pillion/internal/test/rig"
)

func symlink(t testing.TB, target, link string) {
	t.Helper()
	if err := os.MkdirAll(filepath.Dir(link), 0o700); err != nil {
		t.Fatal(err)
	}
	if err := os.Symlink(target, link); err != nil {
		t.Fatal(err)
	}
}

// setupTerraform does what the action of that name does.
func (r *runner) setupTerraform() {
	dir := r.T.TempDir()
	r.Write(dir+"/terraform", r.Read(filepath.Join(rig.Root(), "internal/test/e2e/sidecar/testdata/wrapper.js")))
	symlink(r.T, rig.Tool(r.T, "terraform"), dir+"/terraform-bin")
	r.Env["TERRAFORM_CLI_PATH"], r.Env["PATH"] = dir, dir+":"+r.Env["PATH"]
}

func TestSetupTerraformsWrapper(t *testing.T) {
	t.Parallel()
	r := onGitHub(withSecret(t, ""))
	r.setupTerraform()
	// Left to itself, the wrapper hides exit code 2 and keeps what the tool printed.
	r.Write("bare/main.tf", e2e.Resource("db", "in-the-open"))
	r.step("terraform -chdir=bare plan -detailed-exitcode").OK()
	if !strings.Contains(r.outputs["stdout"], "in-the-open") {
		t.Fatalf("the stand-in gave the outputs %q", r.outputs)
	}

	r.step("pillion start dev").OK()
	r.step("terraform init").OK()
	r.step("terraform plan -no-color -detailed-exitcode -out=plan").Exits(2)
	if r.outputs["exitcode"] != "2" || !strings.Contains(r.outputs["stdout"], `"uses ***"`) {
		t.Errorf("the plan gave the outputs %q", r.outputs)
	}
	r.step("terraform apply plan").OK()
	for _, command := range []string{"state pull", "output -json"} {
		r.step("terraform " + command).OK().Says(password)
		if r.outputs["stdout"] != "" || r.outputs["exitcode"] != "0" {
			t.Errorf("%s gave the outputs %q", command, r.outputs)
		}
	}
	r.step("terraform plan -no-color -bogus").Exits(1)
	if !strings.Contains(r.outputs["stderr"], "bogus") {
		t.Errorf("the failure gave the outputs %q", r.outputs)
	}
	r.step("pillion stop").OK()
}

func TestVersionManagersShims(t *testing.T) {
	t.Parallel()
	terraform := rig.Tool(t, "terraform")
	for name, install := range map[string]func(p *e2e.Project, shims string){
		// tfenv's script runs the version that a file names, with that version's directory first on PATH.
		"tfenv": func(p *e2e.Project, shims string) {
			symlink(p.T, terraform, p.Home+"/versions/1.2.3/terraform")
			p.Write(".terraform-version", "1.2.3\n")
			p.Write(shims+"/terraform", "#!/bin/sh\nPATH=$HOME/versions/$(cat .terraform-version):$PATH exec terraform \"$@\"\n")
		},
		// For the version `system`, asdf looks on PATH again without its shims, and so finds Pillion's shim.
		"asdf": func(p *e2e.Project, shims string) {
			symlink(p.T, terraform, p.Home+"/system/terraform")
			p.Env["PATH"] = p.Home + "/system:" + p.Env["PATH"]
			p.Write(shims+"/terraform", fmt.Sprintf("#!/bin/bash\nPATH=${PATH//%q:/} exec terraform \"$@\"\n", shims))
		},
		"mise": func(p *e2e.Project, shims string) {
			symlink(p.T, terraform, p.Home+"/pinned/bin/terraform")
			symlink(p.T, rig.Tool(p.T, "mise"), shims+"/terraform")
			p.Write(p.Home+"/mise.toml", fmt.Sprintf("[tools]\nterraform = %q\n", "path:"+p.Home+"/pinned"))
			closed := "http://" + rig.FreeAddress(p.T)
			p.Env = p.With(map[string]string{
				"MISE_GLOBAL_CONFIG_FILE": p.Home + "/mise.toml", "MISE_DATA_DIR": filepath.Dir(shims), "MISE_OFFLINE": "1",
				"HTTPS_PROXY": closed, "HTTP_PROXY": closed,
			}).Env
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := withSecret(t, "")
			shims := p.Home + "/manager/shims"
			install(p, shims)
			// Only the shim leads to the tool.
			p.Env["PATH"] = shims + ":" + strings.Replace(p.Env["PATH"], filepath.Join(rig.Root(), ".tools", "bin")+":", "", 1)
			p.Exec("bash", "-ec", `
eval "$(pillion start dev)"
terraform version
terraform init
terraform plan -detailed-exitcode -out=plan || echo "exit code $?"
terraform apply plan
terraform plan -detailed-exitcode
pillion stop`).OK().Says("exit code 2", "uses ***", "No changes")
			p.NoneHolds(password)
		})
	}
}
