package bench

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/pillion-iac/pillion/internal/parallel"
	"github.com/pillion-iac/pillion/internal/test/rig"
)

// secretValue is as long as a usual token, and differs from its first character on.
func secretValue(i int) string { return fmt.Sprintf("%.16x", sha256.Sum256(fmt.Append(nil, i))) }

// withSecrets puts count secrets in Vault, and returns the setting that delivers them as S0, S1 and so on.
func withSecrets(b *testing.B, vault *rig.Vault, count int) (setting string) {
	var members []string
	for i := range count {
		url := vault.KV(b, fmt.Sprint("secret/app/", i), map[string]any{"value": secretValue(i)})
		members = append(members, fmt.Sprintf(`S%d: "%s#value"`, i, url))
	}
	return "secrets: {" + strings.Join(members, ", ") + "}"
}

// checkSecrets is a child that fails unless it has the first and the last of count secrets.
func checkSecrets(count int) []string {
	return []string{"sh", "-c", fmt.Sprintf(`test "$S0 $S%d" = "%s %s"`, count-1, secretValue(0), secretValue(count-1))}
}

func (l lab) callVault(client *http.Client, method, path, body string) {
	call(l.b, client, method, l.Env["VAULT_ADDR"]+"/v1/"+path, body, http.Header{"X-Vault-Token": {l.Env["VAULT_TOKEN"]}})
}

func vaultSecrets(b *testing.B) {
	const count = 50
	vault := rig.NewVault(b)
	l := newLab(b).reaching(vault.Env())
	l.configure(withSecrets(b, vault, count))
	var references strings.Builder
	for i := range count {
		fmt.Fprintf(&references, "S%d: ref+vault://secret/app/%[1]d#/value\n", i)
	}
	l.Write("vals.yaml", references.String())
	results := inTurn(5,
		func(int) sample { return l.time(under(checkSecrets(count)...)...) },
		func(int) sample {
			return l.time(append([]string{"vals", "exec", "-i", "-f", "vals.yaml", "--"}, checkSecrets(count)...)...)
		},
		func(int) sample {
			client := coldClient(b)
			return timeOf(func() {
				l.callVault(client, http.MethodGet, "sys/internal/ui/mounts/secret", "")
				parallel.Range(count, func(i int) { l.callVault(client, http.MethodGet, fmt.Sprint("secret/data/app/", i), "") })
			})
		})
	addSpeedup(fmt.Sprint(count, " Vault secrets into a child"), results[0], results[1], "`vals exec`",
		"finding the mount, then all at once: "+duration(results[2].time), 10)
}

func rotateDirectory(b *testing.B) {
	count, size, vault := sized(100, 16), 100*kb, rig.NewVault(b)
	l := newLab(b).reaching(vault.Env(), map[string]string{"SOPS_DISABLE_VERSION_CHECK": "1"})
	l.fillDirectory(count, size, vault.TransitKey(b, "bench"))
	var files []string
	for seed := range count {
		files = append(files, l.stateFile(size, seed))
	}
	l.Write("files", strings.Join(files, "\n"))
	sops := []string{"xargs", "--arg-file=files", "--max-args=1", "--max-procs=16", "sops"}
	l.do(append(sops, "encrypt", "--in-place", "--hc-vault-transit", l.Env["VAULT_ADDR"]+"/v1/transit/keys/bench")...)
	results := inTurn(5,
		func(int) sample { return l.time("pillion", "rotate", environment) },
		func(int) sample { return l.time(append(sops, "rotate", "--in-place")...) },
		func(int) sample {
			client := coldClient(b)
			return timeOf(func() {
				for range 2 {
					l.callVault(client, http.MethodPut, "transit/encrypt/bench", `{"plaintext":"AAAA"}`)
				}
			})
		})
	addSpeedup(fmt.Sprintf("rotating %d states of %s in a directory, under Transit", count, byteSize(size)), results[0], results[1],
		"16 `sops rotate` at a time", "two calls to Vault: "+duration(results[2].time), 5)
}
