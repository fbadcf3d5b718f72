package identity

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/pillion-iac/pillion/internal/broker/ci"
	"github.com/pillion-iac/pillion/internal/broker/config"
	"github.com/pillion-iac/pillion/internal/test/must"
	"github.com/pillion-iac/pillion/internal/test/rig"
)

func git(t *testing.T, dir string, args ...string) string {
	t.Helper()
	output, err := exec.Command("git", append([]string{"-C", dir, "-c", "user.name=t", "-c", "user.email=t@example.com"}, args...)...).Output()
	must.Do(t, err)
	return strings.TrimSpace(string(output))
}

// newRepository makes one with a commit that no other has.
func newRepository(t *testing.T) (dir, commit string) {
	t.Setenv("PATH", realPath)
	dir = t.TempDir()
	git(t, dir, "init")
	git(t, dir, "commit", "--allow-empty", "--message", dir)
	return dir, git(t, dir, "rev-parse", "HEAD")
}

// commitIn returns the commit of a grant for a configuration in dir, and checks that nothing is printed.
func commitIn(t *testing.T, dir string) string {
	t.Helper()
	stderr := os.Stderr
	defer func() { os.Stderr = stderr }()
	os.Stderr = must.Get(os.Create(filepath.Join(t.TempDir(), "stderr")))
	defer os.Stderr.Close()
	grant, err := authorizeIn(t, dir, "", "", config.Read)
	must.Do(t, err)
	if printed := must.Get(os.ReadFile(os.Stderr.Name())); len(printed) > 0 {
		t.Errorf("standard error has %q", printed)
	}
	return grant.Who.Commit
}

func TestCommitComesFromGit(t *testing.T) {
	dir, commit := newRepository(t)
	other, _ := newRepository(t)
	linked := filepath.Join(t.TempDir(), "linked")
	git(t, dir, "worktree", "add", "--detach", linked)
	// A hook of the other repository runs Pillion, in a build that Buildkite knows only as HEAD.
	setenv(t, map[string]string{
		"GIT_DIR": other + "/.git", "GIT_COMMON_DIR": other + "/.git", "GIT_OBJECT_DIRECTORY": other + "/.git/objects", "GIT_WORK_TREE": other,
		"BUILDKITE_COMMIT": "HEAD",
	})
	for _, place := range []string{dir, dir + "/deep/module", linked} {
		if got := commitIn(t, place); got != commit {
			t.Errorf("%s: got %q, want %q", place, got, commit)
		}
	}
}

func TestNoCommitWhereGitCannotTell(t *testing.T) {
	fake := func(script string) func(*testing.T, string) {
		return func(t *testing.T, _ string) {
			t.Setenv("PATH", filepath.Dir(write(t, filepath.Join(t.TempDir(), "git"), "#!/bin/sh\n"+script))+":"+realPath)
		}
	}
	for name, spoil := range map[string]func(t *testing.T, dir string){
		"no git": func(t *testing.T, _ string) { t.Setenv("PATH", "") },
		"no repository": func(t *testing.T, dir string) {
			t.Setenv("GIT_CEILING_DIRECTORIES", filepath.Dir(dir))
			must.Do(t, os.RemoveAll(dir+"/.git"))
		},
		"an unborn branch": func(t *testing.T, dir string) { git(t, dir, "checkout", "--orphan", "new") },
		"dubious ownership": func(t *testing.T, _ string) {
			setenv(t, map[string]string{"GIT_TEST_ASSUME_DIFFERENT_OWNER": "1", "GIT_CONFIG_NOSYSTEM": "1"})
		},
		"git hangs":         fake("echo abcd; exec sleep 3600"),
		"git says nonsense": fake("echo welcome"),
	} {
		t.Run(name, func(t *testing.T) {
			dir, _ := newRepository(t)
			spoil(t, dir)
			if got := commitIn(t, dir); got != "" {
				t.Errorf("got %q", got)
			}
		})
	}
}

func TestGitIsNotRunWhenAVariableGivesTheCommit(t *testing.T) {
	dir := t.TempDir()
	write(t, dir+"/git", "#!/bin/sh\n: >\"$0.ran\"\n")
	setenv(t, map[string]string{"PATH": dir, "CI_COMMIT_SHA": "bbbb"})
	if got := commitIn(t, dir); got != "bbbb" {
		t.Errorf("got %q", got)
	}
	t.Setenv(ci.TokenVariable, sign(rig.NewIssuer(t), object{"sha": "cccc"}))
	if got := commitIn(t, dir); got != "cccc" {
		t.Errorf("with a claim too: got %q", got)
	}
	if _, err := os.Stat(dir + "/git.ran"); err == nil {
		t.Error("git was run")
	}
}

func TestWhoFitsOnOneLine(t *testing.T) {
	for who, want := range map[Who]string{
		{}:                       "unknown",
		{Subject: "s", Run: "7"}: "s (run 7)",
		{Subject: "s", Actor: "a\n::b", Run: "7"}: "s (by a ::b, run 7)",
	} {
		if got := who.String(); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
