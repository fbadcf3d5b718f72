package adopt

import (
	"fmt"
	"strings"
	"testing"

	"github.com/pillion-iac/pillion/internal/test/e2e"
	"github.com/pillion-iac/pillion/internal/test/rig"
)

const (
	unitModule = `variable "name" {}

resource "terraform_data" "value" {
  input = var.name
}

output "value" {
  value = terraform_data.value.output
}
`
	includeRoot = "include \"root\" {\n  path = find_in_parent_folders(\"root.hcl\")\n}\n"
	unitKey     = "${path_relative_to_include()}/terraform.tfstate"
)

func (c cloud) rootFile() string {
	return "# Shared by every unit.\nremote_state {\n  backend = \"s3\"\n  generate = {\n    path      = \"backend.tf\"\n    if_exists = \"overwrite_terragrunt\"\n  }\n" +
		"  config = {\n" + c.settings(unitKey) + "    skip_bucket_versioning = true\n  }\n}\n"
}

// writeUnit writes a unit whose value is its name, after that of the sibling that it depends on, if any.
func writeUnit(p *e2e.Project, dir, dependency string) {
	text := includeRoot + fmt.Sprintf("terraform {\n  source = %q\n}\n", p.Path("modules/unit"))
	value := dir
	if dependency != "" {
		text, value = text+fmt.Sprintf("dependency \"on\" {\n  config_path = \"../%s\"\n}\n", dependency), "${dependency.on.outputs.value} > "+dir
	}
	p.Write(dir+"/terragrunt.hcl", text+fmt.Sprintf("inputs = {\n  name = \"%s\"\n}\n", value))
	p.Write("modules/unit/main.tf", unitModule)
}

// withState writes units with no dependencies, and puts in the old bucket what applying them would.
func (c cloud) withState(p *e2e.Project, keyAfter string, dirs ...string) {
	for _, dir := range dirs {
		writeUnit(p, dir, "")
		c.put(strings.TrimPrefix(dir, keyAfter)+"/terraform.tfstate", e2e.State("of "+dir, 3, dir))
	}
}

func tenUnits(t *testing.T, c cloud) {
	issuer := rig.NewIssuer(t)
	sts := rig.NewSTS(t, issuer)
	p := e2e.New(t).With(c.Env(), map[string]string{"TG_TF_PATH": "terraform"})
	job := p.AsJob(issuer, map[string]string{"AWS_ENDPOINT_URL": sts.Gate(t, c.URL)}, sts.Env())
	config := e2e.ProdFor(issuer) + fmt.Sprintf("    aws: {role: %q, region: %s}\n", rig.AWSRole, rig.AWSRegion) + c.stateLines()
	p.Write("pillion.yaml", config)
	p.Write("root.hcl", c.rootFile())
	var dirs []string
	for i, dependency := range []string{"", "u0", "u0", "u1", "", "u4", "", "", "u7", "u7"} {
		dirs = append(dirs, fmt.Sprintf("live/u%d", i))
		writeUnit(p, dirs[i], dependency)
	}
	p.Exec("terragrunt", "run", "--all", "apply").OK()
	before := c.Objects(t, c.old)
	job.Run("init").OK()

	// With nothing to guard the unit that is left out, the shared file stays as it is.
	nine := append([]string{"adopt", "prod"}, dirs[:9]...)
	job.Run(nine...).Exits(1).Says("root.hcl still names the old backend", "live/u9", "migrate_from")
	wantFile(p, "root.hcl", c.rootFile())

	p.Write("pillion.yaml", config+c.migrateFrom(""))
	logins := sts.Calls.Load()
	job.Run(nine...).OK().Says("changed root.hcl", "live/u9 is left out", "s3://"+c.old+"/live/u0/terraform.tfstate, with its earlier versions")
	if n := sts.Calls.Load() - logins; n != 1 {
		t.Errorf("adopt logged in %d times", n)
	}
	wantIn(p, "root.hcl", "# Shared by every unit.\nremote_state {\n  backend = \"http\"\n", "  config = {}\n}\n")
	if left := p.Glob("live/*/.terragrunt-cache"); len(left) > 0 {
		t.Errorf("caches are left: %v", left)
	}
	if plan := job.In(dirs[9]).Under("prod", "terragrunt", "plan").Says("it is in the old backend").Lacks("to add"); plan.Code == 0 {
		t.Error("a plan of the unit that was left out succeeded")
	}
	job.Run("adopt", "prod", "--backend-config", "dynamodb_table="+c.table).OK().Says("copied", "up to date")
	c.wantUnlocked()
	for _, dir := range dirs {
		job.Run("state", "pull", "prod", dir).OK().Prints(string(before[dir+"/terraform.tfstate"]))
	}

	logins = sts.Calls.Load()
	plan := job.Under("prod", "terragrunt", "run", "--all", "--", "plan", "-detailed-exitcode").OK()
	if n, quiet := sts.Calls.Load()-logins, strings.Count(plan.Output(), "No changes."); n != 1 || quiet != len(dirs) {
		t.Errorf("the run logged in %d times, and %d plans show no changes", n, quiet)
	}

	job.Run("eject", "prod", "--to", "s3://"+c.old+"/back?use_path_style=true").OK().Says("changed root.hcl")
	wantIn(p, "root.hcl", `"back/`+unitKey+`"`)
	c.wantUnlocked()
	for _, dir := range dirs {
		if key := dir + "/terraform.tfstate"; c.get("back/"+key) != string(before[key]) {
			t.Errorf("%s came back changed", key)
		}
	}
	plan = p.Exec("terragrunt", "run", "--all", "--", "plan", "-detailed-exitcode").OK()
	if quiet := strings.Count(plan.Output(), "No changes."); quiet != len(dirs) {
		t.Errorf("%d plans without Pillion show no changes", quiet)
	}
}

// A unit's key starts at root.hcl and its name at pillion.yaml, so this migrate_from would find nothing.
func migrateFromThatMisses(_ *testing.T, c cloud) {
	p := c.project(c.migrateFrom(""))
	p.Write("live/root.hcl", c.rootFile())
	c.withState(p, "live/", "live/a", "live/b")
	p.Run("adopt", "prod", "live/a").Exits(1).Says("live/b: it is not adopted, and its state is at s3://"+c.old+"/b/terraform.tfstate", "looks at")
	wantFile(p, "live/root.hcl", c.rootFile())

	writeUnit(p, "live/never", "")
	p.Run("adopt", "prod").Exits(1).Says("there is no state at s3://"+c.old+"/never/terraform.tfstate", "--new")
	wantFile(p, "live/root.hcl", c.rootFile())
	p.Run("adopt", "prod", "--new").OK().Says("changed live/root.hcl", "live/never is taken to be new")
	p.Run("state", "list", "prod").OK().Says("live/a", "live/b").Lacks("never")

	// The state is known to be named by its directory.
	p.Rename("live/a", "live/moved")
	p.In("live/moved").Under("prod", "terragrunt", "plan").Says("state mv prod live/a live/moved")

	// Only the units that leave get the new backend.
	p.Rename("live/moved", "live/a")
	p.Run("eject", "prod", "--to", "s3://"+c.old+"/back?use_path_style=true").OK().Says("changed live/a/terragrunt.hcl", "changed live/b/terragrunt.hcl").Lacks("root.hcl")
	p.In("live/a").Exec("terragrunt", "plan", "-detailed-exitcode").OK().Says("No changes")
}

func stagedAdoption(_ *testing.T, c cloud) {
	p := c.project("    dirs: [prod/**]\n  staging:\n    dirs: [staging/**]\n    state: file://.pillion/staging\n    keys: [file://~/staging.key]\n")
	p.Write("root.hcl", c.rootFile())
	c.withState(p, "", "prod/a", "prod/b", "staging/a")
	p.Run("adopt", "staging").Exits(1).Says("copied", `prod/a: it is not adopted, and environment "prod"`)
	p.Run("adopt", "prod", "prod/a").Exits(1).Says("prod/b").Lacks("staging/a")

	// Work goes on in the old backend, in units that were copied days ago.
	c.put("prod/a/terraform.tfstate", e2e.State("of prod/a", 4, "newer"))
	c.put("staging/a/terraform.tfstate", e2e.State("of staging/a", 4, "newer"))
	p.Run("adopt", "prod", "prod/b").Exits(1).Says(`environment "staging" has a copy of its state that may be outdated`)
	p.Run("state", "pull", "prod", "prod/a").OK().Says("newer")
	p.Run("adopt", "staging").OK().Says("changed root.hcl")
	p.Run("state", "pull", "staging", "staging/a").OK().Says("newer")
	c.wantUnlocked()
}

func generatedBackend(_ *testing.T, c cloud) {
	p := c.project("")
	root := func(backend string) string {
		return strings.ReplaceAll("generate \"backend\" {\n  path      = \"backend.tf\"\n  if_exists = \"overwrite\"\n  contents  = <<EOF\nterraform {\n  required_version = \">= 1.5\"\n"+backend+"}\nEOF\n}\n", "\n", "\r\n")
	}
	p.Write("live/root.hcl", root("  backend \"s3\" {\n"+c.settings(unitKey)+"  }\n"))
	c.withState(p, "live/", "live/a", "live/b")
	p.Run("adopt", "prod", "live").OK()
	wantFile(p, "live/root.hcl", root("  backend \"http\" {}\n"))
	p.In("live/a").Under("prod", "terragrunt", "plan", "-detailed-exitcode").OK().Says("No changes")

	p.Run("eject", "prod", "--to", "s3://"+c.old+"/back/{name}.tfstate?use_path_style=true").OK()
	wantIn(p, "live/root.hcl", "= \"back/live/${path_relative_to_include()}.tfstate\"\r\n")
	p.In("live/a").Exec("terragrunt", "plan", "-detailed-exitcode").OK().Says("No changes")
}

func TestUnitWhoseModuleDeclaresTheBackend(t *testing.T) {
	t.Parallel()
	p := e2e.NewLocal(t, "")
	p.Write("root.hcl", fmt.Sprintf("remote_state {\n  backend = \"local\"\n  config = {\n    path = \"%s/%s\"\n  }\n}\n", p.Path("states"), unitKey))
	writeUnit(p, "app", "")
	p.Write("modules/unit/backend.tf", "terraform {\n  backend \"local\" {}\n}\n")
	p.Write("states/app/terraform.tfstate", e2e.State("l", 2, "app"))
	p.Run("adopt", "dev").OK().Says("states/app/terraform.tfstate.adopted").Lacks("modules/unit")
	p.In("app").Under("dev", "terragrunt", "plan", "-detailed-exitcode").OK().Says("No changes")
}

func TestUnitWithLocalStateInItsCache(t *testing.T) {
	t.Parallel()
	p := e2e.NewLocal(t, "")
	p.Write("root.hcl", "")
	writeUnit(p, "app", "")
	app := p.In("app")
	app.Exec("terragrunt", "apply", "-auto-approve").OK()
	p.Run("adopt", "dev").OK().Says("copied", ".terragrunt-cache", "terraform.tfstate.adopted")
	app.Under("dev", "terragrunt", "plan", "-detailed-exitcode").OK().Says("No changes")

	p.Run("eject", "dev", "--to", "file://states").OK().Says("changed app/terragrunt.hcl")
	app.Exec("terragrunt", "plan", "-detailed-exitcode").OK().Says("No changes")
}

// One unit serves two environments, told apart by a variable. Its state is under OpenTofu's encryption.
func TestUnitWithAStateForEachEnvironment(t *testing.T) {
	t.Parallel()
	p := e2e.NewLocal(t, "  prod:\n    state: file://.pillion/prod\n    keys: [file://~/prod.key]\n")
	p.Write("root.hcl", fmt.Sprintf(`remote_state {
  backend  = "local"
  generate = { path = "backend.tf", if_exists = "overwrite_terragrunt" }
  config   = { path = "%s/${get_env("STAGE", "")}.tfstate" }
  encryption = {
    key_provider = "pbkdf2"
    passphrase   = "a passphrase that is long enough"
  }
}
`, p.Root))
	writeUnit(p, "app", "")
	in := func(stage string) *e2e.Project { return p.With(map[string]string{"STAGE": stage}) }
	in("prod").In("app").Exec("terragrunt", "apply", "-auto-approve").OK()
	p.Write("dev.tfstate", e2e.State("dev", 2, "app"))
	in("dev").Run("adopt", "dev").Exits(1).Says(`environment "prod" may have a state of its own`)
	in("prod").Run("adopt", "prod").OK().Says("changed root.hcl").Lacks("may still have")
	p.In("app").Under("prod", "terragrunt", "plan", "-detailed-exitcode").OK().Says("No changes")
}

func TestUnitWhoseDownloadedModuleHasABackend(t *testing.T) {
	t.Parallel()
	p := e2e.NewLocal(t, "")
	module := p.Home + "/module"
	p.Write(module+"/main.tf", fmt.Sprintf("terraform {\n  backend \"local\" {\n    path = %q\n  }\n}\n", p.Path("old"))+e2e.Resource("value", "v"))
	p.Exec("sh", "-ec", "cd ~/module; git init -q; git add .; git -c user.name=t -c user.email=t@example.com commit -qm module").OK()
	p.Write("old", e2e.State("l", 2, "v"))
	p.Write("app/terragrunt.hcl", fmt.Sprintf("terraform {\n  source = \"git::file://%s\"\n}\n", module))
	p.Run("adopt", "dev", "app").Exits(1).Says("terragrunt init")
	p.In("app").Exec("terragrunt", "init").OK()
	p.Run("adopt", "dev", "app").OK().Says("changed app/terragrunt.hcl")
	p.In("app").Under("dev", "terragrunt", "plan", "-detailed-exitcode").OK().Says("No changes")
}
