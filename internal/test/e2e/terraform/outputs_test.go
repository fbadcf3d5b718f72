package terraform

import (
	"strings"
	"testing"

	"github.com/pillion-iac/pillion/internal/test/e2e"
)

const (
	sharedEnvironment = "  shared:\n    state: file://.pillion/shared\n    keys: [file://~/shared.key]\n"
	mockedDependency  = `
dependency "net" {
  config_path  = "../../shared/net"
  mock_outputs = { id = "mock" }
}
inputs = { net = dependency.net.outputs.id }
`
	consumer = "variable \"net\" {}\noutput \"got\" { value = var.net }\n"
)

func producer(id string) string {
	return e2e.Resource("value", "inside-the-state") + "output \"id\" { value = \"" + id + "\" }\n"
}

func TestADependencyInAnotherEnvironmentIsNeverMocked(t *testing.T) {
	t.Parallel()
	for tool, devDirs := range map[string]string{"terraform": "", "tofu": "    dirs: [live/**]\n"} {
		t.Run(tool, func(t *testing.T) {
			t.Parallel()
			p := e2e.NewLocal(t, "    reads: [shared]\n"+devDirs+sharedEnvironment+"    dirs: [shared/**]\n").With(map[string]string{"TG_TF_PATH": tool})
			p.Write("shared/net/terragrunt.hcl", "")
			p.Write("shared/net/main.tf", e2e.Backend+producer("real"))
			p.Write("live/app/terragrunt.hcl", mockedDependency)
			p.Write("live/app/main.tf", e2e.Backend+consumer)
			app, net := p.In("live/app"), p.In("shared/net")
			app.Under("dev", "terragrunt", "apply", "-auto-approve").Exits(125).Says("apply it first").Lacks(`"mock"`)

			net.Under("shared", "terragrunt", "apply", "-auto-approve").OK()
			app.Under("dev", "terragrunt", "apply", "-auto-approve").OK().Says(`got = "real"`)
			p.Remove("shared/net/.terragrunt-cache")
			app.Under("dev", "terragrunt", "plan", "-detailed-exitcode").OK()
			net.Under("dev", "terragrunt", "state", "pull").Exits(125).Says("`dirs`").Lacks("inside-the-state")
			net.Under("dev", "terragrunt", "apply", "-auto-approve").Exits(125).Says("`dirs`")
			p.Run("state", "list", "dev").OK().Lacks("shared/net")

			net.Under("shared", "terragrunt", "destroy", "-auto-approve").OK()
			app.Under("dev", "terragrunt", "plan").Exits(125).Says("apply it first").Lacks(`"mock"`)
			net.Under("shared", "terragrunt", "apply", "-auto-approve").OK()

			// Without the owner's `dirs`, nothing says that dev should not have a network of its own.
			p.Write("pillion.yaml", strings.NewReplacer("    dirs: [shared/**]\n", "", "    dirs: [live/**]\n", "").Replace(p.Read("pillion.yaml")))
			app.Under("dev", "terragrunt", "plan").Exits(125).Says("`dirs`").Lacks(`"mock"`)
		})
	}
}

func TestAnInstanceFallsBackOnTheMainStatesAndIsRemovedWhole(t *testing.T) {
	t.Parallel()
	p := e2e.NewLocal(t, "    reads: [dev]\n")
	p.In("net").Apply("dev", "tofu", producer("main"))
	p.Write("app/main.tf", e2e.Backend+`
data "terraform_remote_state" "net" {
  backend = "http"
  config  = { username = "dev/net" }
}
output "got" { value = data.terraform_remote_state.net.outputs.id }
`)
	review := func(instance, dir, script string) e2e.Result {
		return p.In(dir).Run("run", "dev", "--instance", instance, "--", "sh", "-ec", script).OK()
	}
	const apply = "tofu init; tofu apply -no-color -auto-approve"
	review("mr-1", "app", apply).Says(`got = "main"`)
	review("mr-1", "net", "tofu output -raw id").Prints("main")

	p.Write("net/main.tf", e2e.Backend+producer("own"))
	review("mr-1", "net", apply).Says("1 added")
	review("mr-1", "app", apply).Says(`got = "own"`)
	review("mr-10", "app", apply).Says(`got = "main"`)

	p.Run("state", "rm", "dev", "--instance", "mr-1").Exits(1).Says(`"mr-1/net" still holds resources`)
	review("mr-1", "app", "tofu output -raw got").Prints("own")
	review("mr-1", "net", "tofu destroy -auto-approve")
	review("mr-1", "app", apply).Says(`got = "main"`)
	p.Run("state", "rm", "dev", "--instance", "mr-1").OK().Says("mr-1/app", "mr-1/net").Lacks("mr-10")
	p.Run("state", "rm", "dev", "--instance", "mr-1").Exits(1).Says("no state")
	p.Run("state", "rm", "dev", "--instance", "").Exits(1).Says("--instance")
	p.Run("state", "rm", "dev").Exits(1).Says("missing")
	p.Run("state", "rm", "dev", "app", "--instance", "mr-10").Exits(1).Says("too many")
	p.Run("state", "pull", "dev", "mr-1/net").Exits(1)
	p.Run("state", "pull", "dev", "mr-10/app").OK()
	p.Run("state", "pull", "dev", "net").OK()
}
