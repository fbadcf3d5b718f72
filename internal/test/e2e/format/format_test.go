// Package format opens a whole store that format 1 wrote. Nothing under
// testdata/format1 may ever change: it stands for what users have stored.
package format

import (
	"fmt"
	"testing"

	"github.com/pillion-iac/pillion/internal/test/e2e"
)

func frozen(serial int, value string) string {
	return fmt.Sprintf(`{"version":4,"terraform_version":"1.5.7","serial":%d,"lineage":"frozen","outputs":{"value":{"value":%q,"type":"string"}},"resources":[]}`+"\n", serial, value)
}

// The store has history, a name that needs escaping, a moved and a removed state, a secret, a
// Pulumi stack, and a run that died with a pending version, which holds up a rotation.
func TestFormat1StoreOpensWhole(t *testing.T) {
	p := e2e.New(t)
	p.Copy("testdata/format1")
	opensWhole := func() {
		t.Helper()
		for _, stored := range []struct{ name, version, content string }{
			{"live/app", "1", frozen(1, "first")},
			{"live/app", "2", frozen(2, "second")},
			{"Zürich/VPC", "1", frozen(1, "accents")},
			{"after", "1", frozen(1, "moved")},
			{"removed", "1", frozen(1, "removed")},
			{"locked", "1", frozen(1, "settled")},
			{"locked", "2", frozen(2, "pending")},
		} {
			p.Run("state", "pull", "frozen", stored.name, "--version", stored.version).OK().Prints(stored.content)
		}
		p.Run("state", "pull", "frozen", "before").Exits(1).Says(`moved to "after"`)
		p.Run("state", "pull", "frozen", "removed").Exits(1).Says("no such state")
		p.Run("secret", "get", "frozen", "DB_PASSWORD").OK().Prints("a stored secret")
		p.In("shop").Under("frozen", "sh", "-ec", "export PULUMI_STACK=dev; pulumi config get password; pulumi stack output password --show-secrets; pulumi stack tag get team").
			OK().Prints("a stack secret\na stack secret\npayments\n")
		p.In("shop").Under("frozen", "pulumi", "stack", "history", "--stack", "dev").OK().Says("succeeded")
		p.Run("audit", "frozen", "--until", "2027-01-02").OK().Says("live/app@2", "pillion state mv")
		p.Run("verify", "frozen").OK()
	}
	opensWhole()
	p.Run("state", "pull", "frozen", "locked").OK().Prints(frozen(2, "pending"))
	p.Run("keys", "frozen", "--check").Exits(1).Says(`"locked" has been locked since before the rotation`)

	p.Run("state", "push", "frozen", "locked", "unsaved.sealed").OK()
	p.Run("rotate", "frozen").OK()
	opensWhole()
	p.Run("state", "pull", "frozen", "locked").OK().Prints(frozen(3, "unsaved"))
}
