package e2e

import (
	"fmt"
	"os"
	"slices"

	"github.com/pillion-iac/pillion/internal/test/must"
)

// Resource is a module's text for one resource that needs no provider, and an output of its value.
func Resource(name, value string) string {
	return fmt.Sprintf("resource \"terraform_data\" %q {\n  input = %q\n}\n\noutput %[1]q {\n  value = terraform_data.%[1]s.output\n}\n", name, value)
}

// Apply writes main.tf with the backend block and body, and applies it in a session.
func (p *Project) Apply(environment, tool, body string) Result {
	p.T.Helper()
	p.Write("main.tf", Backend+body)
	return p.Under(environment, "sh", "-ec", tool+" init -no-color; "+tool+" apply -no-color -auto-approve").OK()
}

// Unchanged checks that a plan finds nothing to do.
func (p *Project) Unchanged(environment, tool string) {
	p.T.Helper()
	p.Under(environment, tool, "plan", "-no-color", "-detailed-exitcode").OK().Says("No changes")
}

// State is a small Terraform state whose one resource holds value.
func State(lineage string, serial int, value string) string {
	return fmt.Sprintf(`{"version":4,"terraform_version":"1.5.7","serial":%d,"lineage":%q,"outputs":{"value":{"value":%q,"type":"string"}},`+
		`"resources":[{"mode":"managed","type":"terraform_data","name":"value","provider":"provider[\"terraform.io/builtin/terraform\"]",`+
		`"instances":[{"schema_version":0,"attributes":{"id":"fixed","input":{"value":%[3]q,"type":"string"},"output":{"value":%[3]q,"type":"string"},"triggers_replace":null}}]}]}`+"\n",
		serial, lineage, value)
}

// Newest returns the path of the last version that was written to a state in a directory store.
func (p *Project) Newest(store, escapedName string) string {
	p.T.Helper()
	return slices.Max(p.Glob(store + "/states/" + escapedName + "/versions/0*"))
}

// FlipBit damages a file near its end.
func (p *Project) FlipBit(path string) {
	p.T.Helper()
	content := []byte(p.Read(path))
	content[len(content)-20] ^= 1
	p.Write(path, string(content))
}

// Remove deletes a file or a tree.
func (p *Project) Remove(path string) {
	p.T.Helper()
	must.Do(p.T, os.RemoveAll(p.Path(path)))
}

// Rename moves a file or a tree.
func (p *Project) Rename(from, to string) {
	p.T.Helper()
	must.Do(p.T, os.Rename(p.Path(from), p.Path(to)))
}

// Copy copies a tree, such as an example, into the working directory.
func (p *Project) Copy(tree string) {
	p.T.Helper()
	must.Do(p.T, os.CopyFS(p.Dir, os.DirFS(tree)))
}
