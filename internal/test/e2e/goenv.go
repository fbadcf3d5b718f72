package e2e

import (
	"encoding/json"
	"os/exec"
	"testing"
)

// GoEnv returns the variables that let a build in a project use this machine's Go caches and settings.
func GoEnv(t testing.TB) map[string]string {
	t.Helper()
	var variables map[string]string
	text, err := exec.Command("go", "env", "-json", "GOCACHE", "GOMODCACHE", "GOPATH", "GOENV", "GOFLAGS", "GOPROXY", "GOSUMDB", "GOTOOLCHAIN").Output()
	if err == nil {
		err = json.Unmarshal(text, &variables)
	}
	if err != nil {
		t.Fatal(err)
	}
	return variables
}
