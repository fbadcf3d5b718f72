package adopt

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/pillion-iac/pillion/internal/test/e2e"
)

const appKey = "app/terraform.tfstate"

func heldLocks(t *testing.T, c cloud) {
	p := c.project("")
	module := c.backend(appKey) + e2e.Resource("value", "v")
	p.Write("app/main.tf", module)
	c.put(appKey, e2e.State("l", 5, "v"))
	refused := func(id string) {
		t.Helper()
		for _, how := range [][]string{nil, {"--tool", "terraform"}} {
			p.Run(append([]string{"adopt", "prod"}, how...)...).Exits(1).Says("is locked", "someone@elsewhere", id)
			if held := c.locks(); len(held) != 1 {
				t.Fatalf("the locks are %v, where only the other run's should be", held)
			}
		}
		wantFile(p, "app/main.tf", module)
		p.Run("state", "list", "prod").OK().Lacks("app")
	}
	c.put(appKey+".tflock", lockOf("in-the-bucket"))
	refused("in-the-bucket")
	c.DeleteObject(t, c.old, appKey+".tflock")

	key := map[string]any{"LockID": map[string]string{"S": c.old + "/" + appKey}}
	c.Call(t, "dynamodb", "PutItem", map[string]any{"TableName": c.table, "Item": map[string]any{
		"LockID": key["LockID"], "Info": map[string]string{"S": lockOf("in-the-table")},
	}})
	refused("in-the-table")
	c.Call(t, "dynamodb", "DeleteItem", map[string]any{"TableName": c.table, "Key": key})

	p.Run("adopt", "prod", "--tool", "terraform").OK().Says("copied")
	c.wantUnlocked()
	p.Run("state", "pull", "prod", "app").OK().Says(`"serial": 5`, `"lineage": "l"`)
	unchanged(p.In("app"), "prod", "terraform")
}

// runUntil runs pillion, and kills it once the cloud has carried out its nth change. It reports whether that came.
func (c cloud) runUntil(p *e2e.Project, n int64, args ...string) (killed bool) {
	target, _ := url.Parse(c.URL)
	proxy := httputil.NewSingleHostReverseProxy(target)
	victim := make(chan *os.Process, 1)
	var changes atomic.Int64
	proxy.ModifyResponse = func(reply *http.Response) error {
		if reply.Request.Method != http.MethodGet && changes.Add(1) == n {
			return (<-victim).Kill()
		}
		return nil
	}
	proxy.ErrorHandler = func(w http.ResponseWriter, _ *http.Request, _ error) { w.WriteHeader(http.StatusBadGateway) }
	server := httptest.NewServer(proxy)
	defer server.Close()
	through := p.With(map[string]string{"AWS_ENDPOINT_URL": server.URL})
	process := through.Start(through.Command("pillion", args...))
	victim <- process.Process
	result := process.Wait()
	if changes.Load() < n {
		result.OK()
	}
	return changes.Load() >= n
}

func killedAdoption(t *testing.T, c cloud) {
	p := c.project("")
	for n, killed := int64(1), true; killed; n++ {
		dir := fmt.Sprint("app", n)
		key := dir + "/terraform.tfstate"
		p.Write(dir+"/main.tf", c.backend(key))
		c.put(key, e2e.State(dir, 5, "first"))
		killed = c.runUntil(p, n, "adopt", "prod", dir)
		args, want := []string{"adopt", "prod", dir}, c.get(key)
		if p.Read(dir+"/main.tf") != e2e.Backend {
			want = e2e.State(dir, 6, "second") // someone broke the lock and applied
			c.put(key, want)
		}
		p.Run(args...).OK()
		p.Run("state", "pull", "prod", dir).OK().Prints(want)
		wantFile(p, dir+"/main.tf", e2e.Backend)
		c.wantUnlocked()
		if !killed && n < 8 {
			t.Fatalf("an adoption made only %d changes", n-1)
		}
	}
	p.Run("state", "list", "prod").OK().Lacks("locked")
	p.NoFileHolds(`"first"`, `"second"`)
}

func killedEjection(t *testing.T, c cloud) {
	for n, killed := int64(1), true; killed; n++ {
		c := newCloud(t, c.Moto)
		p := c.project("")
		content := e2e.State("l", 5, "v")
		p.Write("app/main.tf", e2e.Backend)
		p.Pipe(content, "state", "push", "prod", "app", "-").OK()
		args := []string{"eject", "prod", "--to", "s3://" + c.old}
		killed = c.runUntil(p, n, args...)
		p.Run(args...).OK()
		if c.get(appKey) != content {
			t.Fatalf("after a kill at change %d the bucket holds %q", n, c.get(appKey))
		}
		wantIn(p, "app/main.tf", `backend "s3"`)
		p.Run("state", "list", "prod").OK().Lacks("locked")
		p.Run("state", "pull", "prod", "app").Exits(1).Says("was ejected to")
		c.wantUnlocked()
	}
}

func workspacesOnS3(_ *testing.T, c cloud) {
	p := c.project("  staging:\n    state: file://.pillion/staging\n    keys: [file://~/staging.key]\n")
	p.Write("app/main.tf", c.backend(appKey))
	for _, workspace := range []string{"prod", "staging", "mr-7"} {
		c.put("env:/"+workspace+"/"+appKey, e2e.State(workspace, 2, workspace))
	}
	p.Run("adopt", "prod", "app").Exits(1).Says("there is no state at")
	p.Run("adopt", "prod", "app", "--workspace", "prdo").Exits(1).Says(`no workspace "prdo"`, `"mr-7"`)
	p.Run("adopt", "prod", "app", "--workspace", "prod").Exits(1).Says("other workspaces (mr-7, staging)")
	p.Run("adopt", "staging", "app", "--workspace", "mr-7", "--instance", "mr-7", "--tool", "tofu").Exits(1).Says("other workspaces (staging)")
	wantFile(p, "app/main.tf", c.backend(appKey))
	p.Run("adopt", "staging", "app", "--workspace", "staging").OK().Says("changed app/main.tf", "env:/prod/"+appKey, "env:/mr-7/"+appKey)
	for environment, states := range map[string]map[string]string{"prod": {"app": "prod"}, "staging": {"app": "staging", "mr-7/app": "mr-7"}} {
		for name, lineage := range states {
			p.Run("state", "pull", environment, name).OK().Says(fmt.Sprintf(`"lineage":%q`, lineage))
		}
	}
}

func partialBackend(t *testing.T, c cloud) {
	p := c.project("  staging:\n    state: file://.pillion/staging\n    keys: [file://~/staging.key]\n")
	p.Write("main.tf", "terraform {\n  backend \"s3\" {}\n}\n"+e2e.Resource("value", "v"))
	for _, environment := range []string{"prod", "staging"} {
		p.Write(environment+".tfbackend", strings.ReplaceAll(c.settings(environment+".tfstate"), "\n", "\r\n"))
		c.put(environment+".tfstate", e2e.State(environment, 2, "v"))
	}
	p.Run("adopt", "prod").Exits(1).Says("--backend-config")
	p.Run("adopt", "prod", "--backend-config", "prod.tfbackend").Exits(1).Says("copied", `environment "staging" may have a state of its own`)

	// What init recorded completes the backend, and its credentials leave with it.
	const secret = "the-old-backends-secret-key"
	p.Exec("terraform", "init", "-backend-config=staging.tfbackend", "-backend-config=access_key=AKIAOLD", "-backend-config=secret_key="+secret).OK()
	p.Run("adopt", "staging").OK().Says("s3://" + c.old + "/staging.tfstate")
	p.NoneHolds(secret)
	for _, environment := range []string{"prod", "staging"} {
		unchanged(p, environment, "terraform")
	}
	if left := p.Glob(p.Tmp + "/*"); len(left) > 0 {
		t.Errorf("temporary files are left: %v", left)
	}
}

func ejectOverAState(t *testing.T, c cloud) {
	p := c.project("")
	app := p.In("app")
	app.Write("main.tf", c.backend(appKey)+e2e.Resource("value", "first"))
	plain(app, "terraform", "apply -auto-approve")
	adopted := c.get(appKey)
	p.Run("adopt", "prod").OK()
	app.Apply("prod", "terraform", e2e.Resource("value", "second"))
	current, before := p.Run("state", "pull", "prod", "app").OK().Stdout, app.Read("main.tf")
	eject := []string{"eject", "prod", "--to", "s3://" + c.old + "?use_path_style=true", "--backend-config", "dynamodb_table=" + c.table}

	stranger := e2e.State("another", 1, "x")
	c.put(appKey, stranger)
	p.Run(eject...).Exits(1).Says("holds a different state", "nothing is switched")
	c.put(appKey+".tflock", lockOf("theirs"))
	p.Run(eject...).Exits(1).Says("locked by someone@elsewhere")
	c.DeleteObject(t, c.old, appKey+".tflock")
	if c.get(appKey) != stranger {
		t.Fatal("another state was overwritten")
	}
	app.Unchanged("prod", "terraform")

	// The copy that adopt left is in the history, so it may go. The table's digest must follow.
	c.put(appKey, adopted)
	p.Run(eject...).OK()
	if c.get(appKey) != current {
		t.Fatalf("the bucket holds %s", c.get(appKey))
	}
	plain(app, "terraform", "plan -detailed-exitcode").Says("No changes")

	// A checkout from before is stopped.
	after := app.Read("main.tf")
	app.Write("main.tf", before)
	app.Remove(".terraform")
	app.Under("prod", "terraform", "init").Exits(125).Says("was ejected to s3://" + c.old + "/" + appKey)

	app.Write("main.tf", strings.Replace(after, "second", "third", 1))
	app.Remove(".terraform")
	plain(app, "terraform", "apply -auto-approve")
	p.Run(eject...).OK().Says("up to date")
	p.Run("adopt", "prod").OK().Says("copied")
	unchanged(app, "prod", "terraform")
}
