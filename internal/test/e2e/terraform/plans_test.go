package terraform

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/pillion-iac/pillion/internal/test/e2e"
	"github.com/pillion-iac/pillion/internal/test/rig"
)

const secretModule = `
variable "password" {}
resource "terraform_data" "database" {
  input = var.password
}
`

func TestPlanMadeInOneJobIsAppliedInAnother(t *testing.T) {
	for _, tool := range e2e.Tools {
		t.Run(tool, func(t *testing.T) {
			t.Parallel()
			const planted = "planted-plan-secret-81d2"
			p := e2e.NewLocal(t, "    require_plan: true\n    secrets: {TF_VAR_password: 'pillion://password'}\n"+
				"  staging:\n    state: file://.pillion/staging\n    keys: [file://~/dev.key]\n")
			p.Pipe(planted, "secret", "set", "dev", "password").OK()
			app, other := p.In("app"), p.In("other")
			for _, module := range []*e2e.Project{app, other} {
				module.Write("main.tf", e2e.Backend+secretModule)
				module.Under("dev", tool, "init").OK()
			}
			app.Under("dev", tool, "apply", "-auto-approve").Exits(125).Says("plan -out=FILE")
			app.Under("dev", tool, "destroy", "-auto-approve").Exits(125).Says("plan -destroy -out=FILE")
			for _, file := range []string{"first.plan", "second.plan"} {
				app.With(map[string]string{"TF_IN_AUTOMATION": ""}).Run("run", "dev", "--as", "read", "--", tool, "plan", "-no-color", "-detailed-exitcode", "-out="+file).
					Exits(2).Says("Saved the plan to: " + file).Lacks("/proc/")
			}
			sealed := app.Read("first.plan")
			if strings.Contains(sealed, "tfplan") || !strings.HasPrefix(sealed, "PILLION") {
				t.Fatal("the plan is not sealed")
			}
			for path, mode := range map[string]os.FileMode{"first.plan": 0o600, ".terraform": 0o700} {
				if info, err := os.Stat(app.Path(path)); err != nil || info.Mode().Perm() != mode {
					t.Errorf("%s: %v, %v; want mode %v", path, info.Mode(), err, mode)
				}
			}
			app.Under("dev", tool, "show", "-no-color", "first.plan").OK().Says("1 to add", "***")

			app.Write("edited.plan", sealed)
			app.FlipBit("edited.plan")
			app.Write("plain.plan", "PK\x03\x04")
			app.Under("dev", tool, "apply", "edited.plan").Exits(125).Says("damaged or altered")
			app.Under("dev", tool, "apply", "plain.plan").Exits(125).Says("not a sealed plan")
			app.Under("staging", tool, "apply", "first.plan").Exits(125).Says("another environment")
			other.Under("dev", tool, "apply", "../app/first.plan").Exits(125).Says(`made for state "app"`)

			// The plan keeps its variables, so a secret that has changed since does not stop it.
			p.Pipe("changed-since-the-plan", "secret", "set", "dev", "password").OK()
			p.Under("dev", tool, "-chdir=app", "apply", "-no-color", "first.plan").OK().Says("1 added")
			app.Under("dev", tool, "apply", "second.plan").Exits(125).Says("stale")
			p.NoneHolds(planted)
			p.NoFileHolds("127.0.0.1")

			digest := fmt.Sprintf("%x", sha256.Sum256([]byte(sealed)))
			p.Run("audit", "dev", "--state", "app", "--json").OK().Says(digest, `"applied": true`)
			p.Run("state", "pull", "dev", "app").OK().Says(planted)
		})
	}
}

func TestChecksGateEveryApply(t *testing.T) {
	for _, tool := range e2e.Tools {
		t.Run(tool, func(t *testing.T) {
			t.Parallel()
			p := e2e.New(t)
			p.Copy(filepath.Join(rig.Root(), "examples", "checks"))
			p.Run("init").OK()
			p.Under("dev", tool, "init").OK()
			p.Under("dev", tool, "apply", "-auto-approve").Exits(125).Says("only sealed plans")
			p.Run("run", "dev", "--no-state", "--", tool, "apply", "-auto-approve").Exits(125).Says("only sealed plans")
			p.Under("dev", tool, "plan", "-out=create.plan").OK()
			p.Under("dev", tool, "apply", "-no-color", "create.plan").OK().Says("1 added")

			p.Under("dev", tool, "plan", "-destroy", "-out=destroy.plan").OK()
			p.Under("dev", tool, "apply", "destroy.plan").Exits(125).Says("terraform_data.database would be deleted", "fails the check `conftest")
			p.Unchanged("dev", tool)
			p.Pipe(`{"format_version": "1.2", "terraform_version": "1.9.0", "planned_values": {"root_module": {"resources": [
				{"address": "aws_s3_bucket.open", "mode": "managed", "type": "aws_s3_bucket", "name": "open"}]}},
				"resource_changes": [{"address": "aws_s3_bucket.open", "mode": "managed", "type": "aws_s3_bucket", "name": "open",
				"change": {"actions": ["create"], "after": {"bucket": "open", "acl": "public-read"}}}]}`,
				"run", "dev", "--", "./trivy.sh").Exits(1).Says("public ACL")
		})
	}
}

func TestExternalAndEphemeralExample(t *testing.T) {
	for _, tool := range e2e.Tools {
		t.Run(tool, func(t *testing.T) {
			t.Parallel()
			const token, password = "planted-api-token-55", "planted-admin-password-66"
			p := e2e.New(t)
			p.Copy(filepath.Join(rig.Root(), "examples", "external"))
			p.Write("providers.tf", p.RequiredProviders("external"))
			p.Run("init").OK()
			p.Pipe(token+"\n", "secret", "set", "dev", "api_token").OK()
			p.Pipe(password, "secret", "set", "dev", "admin_password").OK()
			p.Under("dev", "sh", "-ec", fmt.Sprintf("%s init; %[1]s plan -out=p", tool)).OK()
			p.Under("dev", tool, "apply", "p").OK()
			if got := strings.TrimSpace(p.Read("password-length")); got != fmt.Sprint(len(password)) {
				t.Errorf("the provisioner got a password of %s bytes", got)
			}
			p.NoneHolds(token, password)
			p.Run("state", "pull", "dev", "root").OK().Says(token).Lacks(password)
		})
	}
}

func TestPlanRefusesAPathThatEndsWithTheSession(t *testing.T) {
	t.Parallel()
	p := e2e.NewLocal(t, "    secrets: {TF_VAR_password: {from: 'pillion://password', as: file}}\n")
	p.Pipe("planted-file", "secret", "set", "dev", "password").OK()
	p.Write("main.tf", e2e.Backend+secretModule)
	p.Under("dev", "tofu", "init").OK()
	p.Under("dev", "tofu", "plan", "-out=p").Exits(125).Says("TF_VAR_password", "ephemeral = true")
}
