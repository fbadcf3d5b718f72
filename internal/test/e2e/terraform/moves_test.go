package terraform

import (
	"testing"

	"github.com/pillion-iac/pillion/internal/test/e2e"
)

func TestMovedDirectory(t *testing.T) {
	t.Parallel()
	p := e2e.NewLocal(t, "")
	p.In("old").Apply("dev", "terraform", e2e.Resource("value", "x"))
	p.Rename("old", "new")
	p.Write("old/.terraform/left-behind", "")
	for _, tool := range e2e.Tools {
		p.In("new").Under("dev", tool, "plan").Exits(125).Says("pillion state mv dev old new", "--new").Lacks("to add")
	}
	p.In("new").Run("run", "dev", "--new", "--", "tofu", "plan").OK().Says("1 to add")
	p.In("new").Under("dev", "tofu", "plan").Exits(125).Says("pillion state mv dev old new")

	p.Run("state", "mv", "dev", "old", "new").OK()
	p.In("new").Unchanged("dev", "tofu")
	p.Write("old/main.tf", e2e.Backend)
	p.In("old").Under("dev", "tofu", "init").Exits(125).Says(`was moved to "new"`, "merge")
	p.Run("state", "rm", "dev", "old").OK().Says("is free").Lacks("restore")
}

func TestModulesThatMoveTogetherAreNotGivenEachOthersState(t *testing.T) {
	t.Parallel()
	p := e2e.NewLocal(t, "")
	for _, region := range []string{"eu", "us"} {
		p.In("live/"+region).Apply("dev", "tofu", e2e.Resource("db", region))
	}
	p.Rename("live", "envs")
	p.In("envs/us").Under("dev", "tofu", "plan").Exits(125).Says(`["live/eu" "live/us"]`, "state mv dev OLD envs/us")
	p.Run("state", "mv", "dev", "live/us", "envs/us").OK()
	p.In("envs/eu").Under("dev", "tofu", "plan").Exits(125).Says("state mv dev live/eu envs/eu")
}

func TestMovedModuleThatLeavesFilesOrTakesADestroyedName(t *testing.T) {
	t.Parallel()
	p := e2e.NewLocal(t, "")
	p.In("spent").Apply("dev", "tofu", e2e.Resource("other", "x"))
	p.In("spent").Under("dev", "tofu", "destroy", "-auto-approve").OK()
	p.In("old").Apply("dev", "tofu", e2e.Resource("value", "x"))
	p.Write("old/versions.tf", "terraform {}\n")

	p.Write("new/main.tf", p.Read("old/main.tf"))
	p.Remove("old/main.tf")
	p.In("new").Under("dev", "tofu", "init").Exits(125).Says("pillion state mv dev old new")

	p.Rename("new/main.tf", "spent/main.tf")
	p.In("spent").Under("dev", "tofu", "plan").Exits(125).Says("`pillion state rm dev spent` and then `pillion state mv dev old spent`").Lacks("to add")
	p.Run("state", "rm", "dev", "spent").OK()
	p.Run("state", "mv", "dev", "old", "spent").OK()
	p.In("spent").Unchanged("dev", "tofu")
}

func TestOnlyThisBranchGivesEvidenceOfAMove(t *testing.T) {
	t.Parallel()
	p := e2e.NewLocal(t, "")
	value, extra := e2e.Resource("value", "x"), e2e.Resource("extra", "x")
	p.Write(".gitignore", ".terraform\ngenerated/\n")
	git(p, "git init -b main; git add -A; git commit -m start; git checkout -b queue")
	p.In("queue").Apply("dev", "tofu", value)
	p.In("generated/app").Apply("dev", "tofu", value)
	git(p, "git add -A; git commit -m queue; git checkout main; rm -r generated")

	// The same resource names, on another branch or in a generated directory, mean nothing.
	p.In("cache").Apply("dev", "tofu", value+extra)

	// To move the whole state for a part of its resources would destroy the rest.
	git(p, "git add -A; git commit -m cache; git rm -r cache")
	p.Write("part/main.tf", e2e.Backend+extra)
	p.In("part").Under("dev", "tofu", "init").Exits(125).Says(`"cache" holds terraform_data.extra`, "--new").Lacks("state mv")

	// A shallow clone knows no other branch.
	git(p, "rm -rf .git; git init -b main; git add -A; git commit -m shallow")
	p.In("part").Under("dev", "tofu", "init").OK()
	p.Write("same/main.tf", e2e.Backend+value)
	p.In("same").Under("dev", "tofu", "init").Exits(125).Says("on another branch, pass --new")
}
