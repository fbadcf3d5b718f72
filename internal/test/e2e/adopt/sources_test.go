package adopt

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/pillion-iac/pillion/internal/test/e2e"
	"github.com/pillion-iac/pillion/internal/test/rig"
	"github.com/pillion-iac/pillion/internal/test/rig/azurerig"
	"github.com/pillion-iac/pillion/internal/test/rig/gcprig"
)

func TestLocalStateInAndOut(t *testing.T) {
	t.Parallel()
	p := e2e.NewLocal(t, "")
	p.Write("main.tf", e2e.Resource("value", "v"))
	plain(p, "terraform", "apply -auto-approve")
	content := p.Read("terraform.tfstate")
	p.Write("terraform.tfstate.backup", content)

	held, err := os.OpenFile(p.Path("terraform.tfstate"), os.O_RDWR, 0)
	if err != nil || syscall.FcntlFlock(held.Fd(), syscall.F_SETLK, &syscall.Flock_t{Type: syscall.F_WRLCK}) != nil {
		t.Fatal("cannot lock the state as Terraform does", err)
	}
	p.Run("adopt", "dev").Exits(1).Says("is locked")
	held.Close()

	p.Run("adopt", "dev").OK().Says("changed backend.tf", "  terraform.tfstate.adopted\n", "  terraform.tfstate.backup\n")
	wantFile(p, "terraform.tfstate.adopted", content)
	wantFile(p, "backend.tf", e2e.Backend)
	p.Run("state", "pull", "dev", "root").OK().Prints(content)
	unchanged(p, "dev", "terraform")
	p.Run("adopt", "dev").OK().Says("up to date").Lacks("changed")

	// As after a kill between the switch and the renaming.
	p.Rename("terraform.tfstate.adopted", "terraform.tfstate")
	p.Run("adopt", "dev").OK()
	wantFile(p, "terraform.tfstate.adopted", content)

	p.Run("eject", "dev", "--to", "file://.pillion/dev/out").Exits(1).Says("own store")
	p.Run("eject", "dev", "--to", "file://states").OK()
	wantFile(p, "states/root/terraform.tfstate", content)
	wantFile(p, "backend.tf", "terraform {\n  backend \"local\" {\n    path = \"states/root/terraform.tfstate\"\n  }\n}\n")
	plain(p, "terraform", "plan -detailed-exitcode").Says("No changes")
	p.Run("verify", "dev").OK()
}

func TestEmptyAndUnreadableSources(t *testing.T) {
	t.Parallel()
	p := e2e.NewLocal(t, "")
	const backend = "terraform {\n  backend \"local\" {\n    path = \"old.json\"\n  }\n}\n"
	p.Write("main.tf", backend)
	p.Run("adopt", "dev").Exits(1).Says("there is no state at old.json")
	for content, wanted := range map[string]string{
		"": "there is no state", `{"version":4,"serial":1,"lineage":"l","outputs":{},"resources":[]}`: "there is no state",
		"{}": "cannot read", e2e.State("l", 2, "v")[:90]: "cannot read", "<html>": "cannot read",
		`{"serial":2,"lineage":"l","meta":{},"encrypted_data":"AAAA","encryption_version":"v0"}`: "TF_ENCRYPTION",
	} {
		p.Write("old.json", content)
		p.Run("adopt", "dev").Exits(1).Says(wanted)
	}
	wantFile(p, "main.tf", backend)
	p.Run("state", "list", "dev").OK().Lacks("root")
	p.Run("adopt", "dev", "missing").Exits(1).Says("missing")
	p.Run("eject", "dev", "--to", "ftp://x/y").Exits(1).Says("s3://BUCKET/PATH")
	p.Run("eject", "dev", "--to", "file://out").Exits(1).Says("no state to eject")
}

func TestADifferentStateIsNeverOverwritten(t *testing.T) {
	t.Parallel()
	p := e2e.NewLocal(t, "")
	stored := e2e.State("l", 5, "stored")
	p.Pipe(stored, "state", "push", "dev", "root", "-").OK()
	p.Write("main.tf", "")
	for _, other := range []string{e2e.State("other", 9, "x"), e2e.State("l", 5, "x"), e2e.State("l", 6, "x"), e2e.State("l", 4, "x")} {
		p.Write("terraform.tfstate", other)
		p.Run("adopt", "dev").Exits(1).Says("already has a different state")
		wantFile(p, "terraform.tfstate", other)
	}
	p.Run("state", "pull", "dev", "root").OK().Prints(stored)
	p.Run("adopt", "dev", "--state", "second").OK()
	p.Run("state", "pull", "dev", "second").OK().Says(`"serial":4`)
}

func TestTwoModulesWithOneState(t *testing.T) {
	t.Parallel()
	p := e2e.NewLocal(t, "")
	p.Write("one.tfstate", e2e.State("l", 2, "v"))
	for _, dir := range []string{"a", "b"} {
		p.Write(dir+"/main.tf", "terraform {\n  backend \"local\" {\n    path = \"../one.tfstate\"\n  }\n}\n")
	}
	p.Run("adopt", "dev").Exits(1).Says("a: b has the same state", "b: a has the same state")
}

func TestTheRestOfAFileIsKept(t *testing.T) {
	t.Parallel()
	p := e2e.NewLocal(t, "")
	file := func(backend string) string {
		return "\xef\xbb\xbf" + strings.ReplaceAll("# café\nterraform {\n\trequired_version   = \">= 1.5\"\n\t"+backend+" # state\n}", "\n", "\r\n")
	}
	p.Write("crlf/main.tf", file("backend \"local\" {\n\t\tpath = \"s\"\n\t}"))
	p.Write("json/main.tf.json", `{"terraform": {"backend": {"local": {"path": "s"}}}}`)
	for _, dir := range []string{"crlf", "json"} {
		p.Write(dir+"/s", e2e.State(dir, 2, "v"))
	}
	p.Write("modules/child/main.tf", e2e.Resource("value", "v"))
	p.Run("adopt", "dev").OK().Lacks("child")
	wantFile(p, "crlf/main.tf", file(`backend "http" {}`))
	wantFile(p, "json/backend_override.tf", e2e.Backend)
	if info, err := os.Stat(p.Path("crlf/main.tf")); err != nil || info.Mode() != 0o600 {
		t.Errorf("the file's mode changed: %v, %v", info, err)
	}

	// A name is text, even in HCL.
	const odd = `a${b} "c"`
	p.Write(odd+"/main.tf", e2e.Backend+e2e.Resource("value", "v"))
	p.Pipe(e2e.State("l", 2, "v"), "state", "push", "dev", odd, "-").OK()
	p.Run("eject", "dev", "--to", "file://states").OK()
	plain(p.In(odd), "tofu", "plan -detailed-exitcode").Says("No changes")
}

func TestLocalWorkspaces(t *testing.T) {
	t.Parallel()
	p := e2e.NewLocal(t, "")
	p.Write("main.tf", e2e.Resource("value", "blue"))
	for _, workspace := range []string{"blue", "green"} {
		p.Write("terraform.tfstate.d/"+workspace+"/terraform.tfstate", e2e.State(workspace, 2, workspace))
	}
	p.Write(".terraform/environment", "green")
	p.Run("adopt", "dev").Exits(1).Says(`"green" is selected`)
	p.Run("adopt", "dev", "--workspace", "blue").Exits(1).Says("other workspaces (green)")
	p.Run("adopt", "dev", "--workspace", "green", "--instance", "green").OK().Says("blue/terraform.tfstate.adopted", "green/terraform.tfstate.adopted")
	unchanged(p, "dev", "tofu")
}

func TestOpenTofuEncryption(t *testing.T) {
	t.Parallel()
	p := e2e.NewLocal(t, "    secrets: {TF_VAR_phrase: pillion://phrase}\n")
	const phrase, marker = "a passphrase that is long enough", "plaintext-marker"
	p.Pipe(phrase, "secret", "set", "dev", "phrase").OK()
	module := func(state string) string {
		return `variable "phrase" {}
resource "terraform_data" "value" {
  input = join("-", ["plaintext", "marker"])
}
terraform {
  encryption {
    key_provider "pbkdf2" "k" {
      passphrase = var.phrase
      iterations = 200000
    }
    method "aes_gcm" "m" {
      keys = key_provider.pbkdf2.k
    }
` + state + "  }\n}\n"
	}
	p.Write("main.tf", module("    state {\n      method = method.aes_gcm.m\n    }\n"))
	plain(p.With(map[string]string{"TF_VAR_phrase": phrase}), "tofu", "apply -auto-approve")
	p.Run("adopt", "dev").OK().Says("changed main.tf", "changed backend.tf").Lacks(marker, phrase, "may still have")
	wantFile(p, "main.tf", module(""))
	p.NoFileHolds(marker, phrase)
	unchanged(p, "dev", "tofu")
}

// No client of Pillion's speaks this backend, so the tool reads it and tries its lock.
func TestAnotherBackendThroughTheTool(t *testing.T) {
	for _, tool := range []string{"terraform", "tofu", "terraform-oldest"} {
		t.Run(tool, func(t *testing.T) {
			t.Parallel()
			const password, marker = "old-servers-password", "plaintext-marker"
			var busy atomic.Bool
			var held atomic.Int64
			server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				switch _, given, _ := r.BasicAuth(); {
				case given != password:
					w.WriteHeader(http.StatusUnauthorized)
				case r.Method == http.MethodGet:
					_, _ = io.WriteString(w, e2e.State("l", 7, marker))
				case r.Method == "LOCK" && busy.Load():
					http.Error(w, lockOf("theirs"), http.StatusLocked)
				case r.Method == "LOCK":
					held.Add(1)
				case r.Method == "UNLOCK":
					held.Add(-1)
				default:
					t.Errorf("the old backend got a %s", r.Method)
				}
			}))
			defer server.Close()
			p := e2e.NewLocal(t, "")
			p.Write("main.tf", fmt.Sprintf("terraform {\n  backend \"http\" {\n    address = %q\n    lock_address = %[1]q\n    unlock_address = %[1]q\n    username = \"u\"\n  }\n}\n", server.URL))
			adopt := []string{"adopt", "dev", "--tool", tool, "--backend-config", "password=" + password}
			p.Run(adopt[:4]...).Exits(1).Says("auth")
			busy.Store(true)
			p.Run(adopt...).Exits(1).Says("is locked", "theirs")
			busy.Store(false)
			p.With(map[string]string{"TF_LOG": "trace", "TF_LOG_PATH": p.Path("log")}).Run(adopt...).OK()
			wantFile(p, "main.tf", e2e.Backend)
			p.NoneHolds(password, marker)
			p.Run("state", "pull", "dev", "root").OK().Says(marker)
			if held.Load() != 0 {
				t.Error("the old backend is still locked")
			}
		})
	}
}

// Each state goes out to the cloud and comes back from it.
func TestGoogleAndAzure(t *testing.T) {
	content := e2e.State("l", 4, "v")
	leave := func(t *testing.T, to string, env ...map[string]string) *e2e.Project {
		p := e2e.NewLocal(t, "").With(env...)
		p.Write("app/main.tf", e2e.Backend)
		p.Pipe(content, "state", "push", "dev", "app", "-").OK()
		p.Run("eject", "dev", "--to", to).OK()
		return p
	}
	wantOnly := func(t *testing.T, objects map[string][]byte, key string) {
		for name, data := range objects {
			if len(objects) != 1 || !strings.HasSuffix(name, key) || string(data) != content {
				t.Fatalf("the bucket holds %q", objects)
			}
		}
	}
	t.Run("gcs", func(t *testing.T) {
		t.Parallel()
		gcs := gcprig.NewGCS(t, gcprig.NewGoogle(t, rig.NewIssuer(t)))
		bucket := gcs.Bucket(t)
		p := leave(t, bucket, map[string]string{"STORAGE_EMULATOR_HOST": gcs.Emulator})
		wantOnly(t, gcs.Dump(t, bucket), "app/default.tfstate")
		wantIn(p, "app/main.tf", `backend "gcs"`)
		p.Run("adopt", "dev").OK().Says("copied")
		wantOnly(t, gcs.Dump(t, bucket), "app/default.tfstate")
		p.Run("state", "pull", "dev", "app").OK().Prints(content)
	})
	t.Run("azurerm", func(t *testing.T) {
		t.Parallel()
		azurite := azurerig.NewAzurite(t)
		container := azurite.Container(t)
		p := leave(t, container, azurite.Env(), map[string]string{"AZURE_STORAGE_KEY": azurite.Key})
		wantOnly(t, azurite.Dump(t, container), "app/terraform.tfstate")
		wantIn(p, "app/main.tf", `backend "azurerm"`)
		p.Write("app/main.tf", e2e.Backend)
		p.Write("pillion.yaml", e2e.LocalConfig+"    migrate_from: "+container+"/{name}/terraform.tfstate\n")
		lease := func(action string) {
			blob := azurite.Endpoint + strings.TrimPrefix(container, "azblob:/") + "/app/terraform.tfstate?comp=lease&" + azurite.SAS
			p.Exec("curl", "-sSf", "--cacert", p.Env["SSL_CERT_FILE"], "-X", "PUT", "-H", "Content-Length: 0",
				"-H", "x-ms-lease-action: "+action, "-H", "x-ms-lease-duration: -1", blob).OK()
		}
		lease("acquire")
		p.Run("adopt", "dev").Exits(1).Says("is locked")
		lease("break")
		p.Run("adopt", "dev").OK().Says("copied")
		p.Run("state", "pull", "dev", "app").OK().Prints(content)
	})
}

func TestABackendFileThatIsLinkedIn(t *testing.T) {
	t.Parallel()
	p := e2e.NewLocal(t, "")
	const shared = "terraform {\n  backend \"local\" {}\n}\n"
	p.Write("common/backend.txt", shared)
	p.Write("a/terraform.tfstate", e2e.State("a", 2, "v"))
	p.Write("b/elsewhere", e2e.State("b", 2, "v"))
	p.Write("broken/terragrunt.hcl", "include {")
	p.Exec("sh", "-ec", "for d in a b; do ln -s ../common/backend.txt $d/backend.tf; done").OK()
	p.Run("adopt", "dev").Exits(1).Says("b: it is not adopted")
	p.Run("adopt", "dev", "a").Exits(1).Says("b: it is not adopted").Lacks("broken")
	wantFile(p, "common/backend.txt", shared)
	p.With(map[string]string{"TF_CLI_ARGS_init": "-backend-config=path=elsewhere"}).Run("adopt", "dev", "b").OK()
	wantFile(p, "a/backend.tf", e2e.Backend)
	wantFile(p, "a/terraform.tfstate.adopted", e2e.State("a", 2, "v"))
}
