package adopt

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/pillion-iac/pillion/internal/test/rig"
)

const shop = `name: shop
runtime: yaml
config:
  password: {type: string, secret: true}
resources:
  db: {type: 'fake:index:Thing', properties: {value: '1-${password}'}}
outputs:
  password: ${password}
`

func pulumiInAndOut(t *testing.T, c cloud) {
	rig.Tool(t, "pulumi-resource-fake")
	const secret = "tangerine-4471"
	p := c.project("    dirs: [shop]\n").In("shop")
	p.Write("Pulumi.yaml", shop)
	p.Write(p.Home+"/old/.keep", "")
	old := p.With(map[string]string{"PULUMI_BACKEND_URL": "file://" + p.Home + "/old", "PULUMI_CONFIG_PASSPHRASE": "the old passphrase"})
	old.Exec("pulumi", "stack", "init", "other").OK()
	old.Run("adopt", "prod", "--new").Exits(1).Says(`no stack "prod"`, "--stack")
	old.Exec("sh", "-ec", "pulumi stack init prod; pulumi config set --secret password "+secret+"; pulumi up --yes --skip-preview").OK()
	file := p.Read("Pulumi.prod.yaml")

	lock := p.Home + "/old/.pulumi/locks/organization/shop/prod/theirs.json"
	p.Write(lock, "{}")
	old.Run("adopt", "prod").Exits(1).Says("is locked", "theirs.json")
	p.Remove(lock)
	old.Run("adopt", "prod", "--stack", "other").Exits(1).Says("it is empty")

	// Cut off after the copy, while the old backend goes on.
	old.With(map[string]string{"PULUMI_CONFIG_PASSPHRASE": "wrong"}).Run("adopt", "prod").Exits(1).Says("still under the old provider")
	wantFile(p, "Pulumi.prod.yaml", file)
	p.Write("Pulumi.yaml", strings.Replace(shop, "1-$", "2-$", 1))
	old.Exec("pulumi", "up", "--yes", "--skip-preview").OK()

	// Killed while Pulumi itself holds the lock.
	for n := int64(1); !strings.Contains(p.Run("state", "list", "prod").Stdout, "moving its secrets"); n++ {
		if !c.runUntil(old, n, "adopt", "prod") {
			t.Fatal("adopt ended before Pulumi took a lock")
		}
	}
	old.Run("adopt", "prod").OK().Says("changed shop/Pulumi.prod.yaml", "the stack other of shop stays", "stacks/shop/prod.json")
	wantIn(p, "Pulumi.prod.yaml", "hashivault://pillion")
	if left := p.Glob(filepath.Dir(lock) + "/*"); len(left) > 0 {
		t.Errorf("locks are left: %v", left)
	}
	p.Under("prod", "pulumi", "preview", "--stack", "prod", "--expect-no-changes").OK()
	old.Run("adopt", "prod").OK().Says("up to date").Lacks("changed")

	eject := []string{"eject", "prod", "--to", "s3://" + c.old + "/back?endpoint=" + c.URL}
	p.Run(eject...).Exits(1).Says("--secrets-provider")
	free := p.With(map[string]string{"PULUMI_CONFIG_PASSPHRASE": "the new passphrase"})
	free.Run(append(eject, "--secrets-provider", "passphrase")...).OK().Says("changed shop/Pulumi.yaml", "changed shop/Pulumi.prod.yaml")
	free.Run(eject...).OK().Says("up to date")
	p.Run("state", "list", "prod").OK().Says("ejected to s3://")
	p.NoneHolds(secret)
	free.Exec("pulumi", "preview", "--stack", "prod", "--expect-no-changes").OK()
	free.Exec("pulumi", "stack", "output", "--stack", "prod", "--show-secrets", "password").OK().Prints(secret + "\n")

	// A checkout from before cannot start the stack afresh.
	p.Remove("Pulumi.prod.yaml")
	p.Under("prod", "pulumi", "stack", "select", "--create", "prod").Exits(125).Says("was ejected")
}
