package terraform

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/pillion-iac/pillion/internal/test/e2e"
	"github.com/pillion-iac/pillion/internal/test/rig"
)

func remoteState(user string) string {
	return `
data "terraform_remote_state" "network" {
  backend = "http"
  config  = { username = "` + user + `" }
}
output "seen" {
  value = data.terraform_remote_state.network.outputs.value
}
`
}

func TestRemoteStateGivesOutputsOnly(t *testing.T) {
	for _, tool := range e2e.Tools {
		t.Run(tool, func(t *testing.T) {
			t.Parallel()
			environment := func(name string) string {
				return "  " + name + ":\n    state: file://.pillion/" + name + "\n    keys: [file://~/" + name + ".key]\n"
			}
			p := e2e.NewLocal(t, "    reads: [shared]\n"+environment("shared")+environment("prod"))
			for _, name := range []string{"shared", "prod"} {
				p.Pipe(e2e.State("l", 1, "vpc-"+name), "state", "push", name, "network", "-").OK()
			}
			app := p.In("app")
			app.Apply("dev", tool, remoteState("shared/network")).Says("vpc-shared")
			p.Run("state", "pull", "dev", "app").OK().Lacks("127.0.0.1", "terraform_data")

			for user, wanted := range map[string]string{"prod/network": "`reads`", "shared/typo": "no such state", "network": "ENV/NAME"} {
				app.Write("main.tf", e2e.Backend+remoteState(user))
				app.Under("dev", tool, "plan").Exits(125).Says(wanted)
			}
		})
	}
}

func TestInstancesDirsAndTypedNames(t *testing.T) {
	t.Parallel()
	p := e2e.NewLocal(t, "    dirs: [live/**]\n")
	for _, dir := range []string{"live/app", "live/db", "sandbox"} {
		p.Write(dir+"/main.tf", e2e.Backend+e2e.Resource("value", dir))
	}
	p.In("sandbox").Under("dev", "tofu", "init").Exits(125).Says("`dirs`")
	app := p.In("live/app")
	app.Under("dev", "tofu", "init").OK()
	app.Under("dev", "tofu", "apply", "-auto-approve").OK()
	app.Run("run", "dev", "--instance", "mr-42", "--", "tofu", "apply", "-auto-approve", "-no-color").OK().Says("1 added")
	app.Run("run", "dev", "--state", "By hand", "--", "tofu", "apply", "-auto-approve", "-no-color").OK().Says("1 added")
	p.Run("run", "dev", "--state", "one", "--", "sh", "-ec", "tofu -chdir=live/app init; tofu -chdir=live/db init").Exits(125).Says("two modules")

	var states []struct{ Name string }
	p.Run("state", "list", "dev", "--json").OK().JSON(&states)
	if len(states) != 3 || states[0].Name != "By hand" || states[1].Name != "live/app" || states[2].Name != "mr-42/live/app" {
		t.Errorf("the states are %v", states)
	}
}

func TestInstanceCannotTakeADirectorysState(t *testing.T) {
	t.Parallel()
	p := e2e.NewLocal(t, "")
	p.In("staging/app").Apply("dev", "tofu", e2e.Resource("value", "x"))
	p.Write("app/main.tf", e2e.Backend)
	p.In("app").Run("run", "dev", "--instance", "staging", "--", "sh", "-c", "tofu init && tofu apply -auto-approve").Exits(125).Says(`"staging/app"`)
	p.In("staging/app").Unchanged("dev", "tofu")
}

func TestOldestTerraform(t *testing.T) {
	t.Parallel()
	p := e2e.NewLocal(t, "")
	p.Write("old/terraform", "#!/bin/sh\nexec "+rig.Tool(t, "terraform-oldest")+` "$@"`+"\n")
	p = p.With(map[string]string{"PATH": p.Path("old") + ":" + p.Env["PATH"]})
	p.Apply("dev", "terraform", e2e.Resource("value", "x"))
	p.Write("more.tf", e2e.Resource("more", "y"))
	p.Under("dev", "sh", "-ec", "terraform plan -out=p; terraform apply p").OK()
	p.Unchanged("dev", "terraform")
	p.Run("state", "pull", "dev", "root").OK().Says(`"terraform_version": "1.5.7"`)
}

func TestTerragruntExample(t *testing.T) {
	t.Parallel()
	p := e2e.New(t)
	p.Copy(filepath.Join(rig.Root(), "examples", "terragrunt"))
	p.Run("init").OK()
	p.Under("dev", "terragrunt", "run", "--all", "apply").OK()
	p.Under("dev", "terragrunt", "run", "--all", "--", "plan", "-detailed-exitcode").OK()
	p.In("app").Under("dev", "terragrunt", "output", "-raw", "id").OK().Prints("app in network")

	// A full path in TG_TF_PATH still goes through the shim, and a cold cache finds the same states.
	p.Remove("app/.terragrunt-cache")
	p.Remove("network/.terragrunt-cache")
	path := strings.TrimSpace(p.Exec("sh", "-c", "command -v terraform").OK().Stdout)
	p.With(map[string]string{"TG_TF_PATH": path}).Under("dev", "terragrunt", "run", "--all", "--", "plan", "-detailed-exitcode").OK()
	p.With(map[string]string{"TG_DOWNLOAD_DIR": p.Path("downloads")}).In("network").Under("dev", "terragrunt", "plan").Says("TG_DOWNLOAD_DIR").Lacks("to add")

	var records []struct{ Command string }
	p.Run("audit", "dev", "--state", "network", "--json").OK().JSON(&records)
	if len(records) < 2 || records[0].Command != "terragrunt run --all apply" {
		t.Errorf("the records are %v", records)
	}
	p.Run("state", "list", "dev").OK().Says("app ", "network ").Lacks("terragrunt-cache")
}

func TestInitAndRunInAnUnrelatedDirectory(t *testing.T) {
	t.Parallel()
	p := e2e.New(t)
	p.Write("main.tf", e2e.Resource("value", "x"))
	p.Run("init").OK().Says("wrote pillion.yaml", "wrote backend.tf", "created environment dev")
	p.Run("init").OK().Says("exists")
	p.Under("dev", "terraform", "init").OK()
	p.Under("dev", "terraform", "apply", "-auto-approve").OK()
	p.Unchanged("dev", "terraform")

	// A key that is lost is never made again: that would hide the loss.
	p.Remove(p.Home + "/.config/pillion/infra-dev.key")
	p.Run("init").Exits(1).Says("infra-dev.key")
	if found := p.Glob(p.Home + "/.config/pillion/*.key"); len(found) > 0 {
		t.Errorf("init made %v", found)
	}
}

func TestDemoRunsTwice(t *testing.T) {
	t.Parallel()
	p := e2e.New(t)
	for _, file := range []string{"main.tf", "pillion.yaml"} {
		p.Write(file, p.Read(filepath.Join(rig.Root(), "examples", "quickstart", file)))
	}
	for range 2 {
		p.Exec(filepath.Join(rig.Root(), "scripts", "demo.sh"), p.Dir).OK().Says("app:***@", "No file holds it")
	}
}

func TestAProgramWithAVersionInItsNameGetsAShim(t *testing.T) {
	t.Parallel()
	p := e2e.NewLocal(t, "")
	p.Write("main.tf", e2e.Backend+e2e.Resource("value", "x"))
	p.Write(p.Home+"/bin/terraform1.5.7", "#!/bin/sh\nexec "+rig.Tool(t, "terraform-oldest")+` "$@"`+"\n")
	job := p.With(map[string]string{"PATH": p.Home + "/bin:" + p.Env["PATH"]})
	job.Under("dev", "sh", "-ec", "terraform1.5.7 init; terraform1.5.7 apply -auto-approve").OK()
	p.Run("state", "pull", "dev", "root").OK().Says(`"terraform_version": "1.5.7"`)
	p.Under("dev", p.Home+"/bin/terraform1.5.7", "plan", "-detailed-exitcode").OK()

	// The sidecar's own PATH does not have it.
	volume := filepath.Join(p.Home, "volume")
	sidecar := p.Start(p.Command("pillion", "serve", "dev", "--dir", volume))
	rig.Eventually(t, "the sidecar", func() bool { return len(p.Glob(volume+"/env")) > 0 })
	job.Exec("sh", "-c", `. "$0/env"; terraform1.5.7 plan -detailed-exitcode; echo "exit $?"; pillion stop`, volume).OK().Says("exit 0")
	sidecar.Wait().OK()
}

func TestARunInsideASessionKeepsItsInstanceAndAccess(t *testing.T) {
	t.Parallel()
	p := e2e.NewLocal(t, "")
	p.Apply("dev", "tofu", e2e.Resource("value", "x"))
	inside := func(flags, command string) e2e.Result {
		return p.Exec("sh", "-c", `eval "$(pillion start dev `+flags+`)"; `+command+`; code=$?; pillion stop >/dev/null; exit $code`)
	}
	const destroy = " -- tofu destroy -auto-approve -no-color"
	inside("--instance mr-42", "tofu apply -auto-approve && pillion run dev -- pillion run dev"+destroy).OK().Says("1 destroyed")
	inside("--instance mr-42 --idle 1ms", "while tofu output 2>/dev/null; do sleep 1.1; done; pillion run dev"+destroy).OK().Says("0 destroyed")
	inside("--as read", "pillion run dev"+destroy).Exits(125).Says("has read access")
	inside("--as read", "pillion run dev -- pillion state rm dev root").Exits(1).Says("--as read")
	inside("--as read", "pillion state pull dev root && pillion verify dev --as rotate").OK()
	inside("--state named", "pillion run dev"+destroy).Exits(125).Says(`"named"`, "--state")
	inside("--instance mr-42", "pillion run dev --instance '' -- tofu plan -detailed-exitcode").OK()
	p.Unchanged("dev", "tofu")
}

// git runs shell lines in which git can commit.
func git(p *e2e.Project, lines string) {
	p.With(map[string]string{"GIT_AUTHOR_NAME": "test", "GIT_AUTHOR_EMAIL": "test@localhost", "GIT_COMMITTER_NAME": "test", "GIT_COMMITTER_EMAIL": "test@localhost"}).
		Exec("sh", "-ec", lines).OK()
}

func TestAWorktreeHasTheStatesOfItsRepository(t *testing.T) {
	t.Parallel()
	p := e2e.NewLocal(t, "    dirs: [app, other/app]\n")
	p.In("app").Apply("dev", "tofu", e2e.Resource("value", "x"))
	outside := filepath.Join(p.Home, "outside")
	git(p, "git init -q; git add pillion.yaml app/main.tf; git commit -qm first; git worktree add -q .worktrees/fix; git worktree add -q "+outside+"; git clone -q . other")
	plan := func(dir string) e2e.Result {
		return p.Under("dev", "sh", "-ec", `cd "$0"; tofu init; tofu plan -detailed-exitcode`, dir)
	}
	plan(".worktrees/fix/app").OK()
	plan(outside + "/app").OK()
	plan("other/app").Exits(2) // another repository, like a submodule, is a directory as any other
}

func TestTerragruntsGitFilterFindsTheSameStates(t *testing.T) {
	t.Parallel()
	p := e2e.NewLocal(t, "")
	for _, unit := range []string{"kept", "removed"} {
		p.Write(unit+"/terragrunt.hcl", "")
		p.Write(unit+"/main.tf", e2e.Backend+e2e.Resource(unit, "x"))
	}
	p.Write(".gitignore", ".terragrunt-cache\n.terraform.lock.hcl\n")
	git(p, "git init -q; git add .; git commit -qm first")
	p.Under("dev", "terragrunt", "run", "--all", "apply").OK()
	git(p, "git rm -qr removed; echo '# edited' >kept/terragrunt.hcl; git commit -qam second")
	p.Under("dev", "terragrunt", "run", "--all", "--no-color", "--filter", "[HEAD~1...HEAD]", "--filter-allow-destroy", "--", "plan", "-no-color").
		OK().Says("No changes", "0 to add, 0 to change, 1 to destroy")
}
