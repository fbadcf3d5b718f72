package files_test

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/pillion-iac/pillion/internal/files"
	"github.com/pillion-iac/pillion/internal/test/must"
)

func TestPath(t *testing.T) {
	t.Setenv("HOME", "/home/me")
	for path, want := range map[string]string{"~": "/home/me", "~/k": "/home/me/k", "~k": "/repo/~k", "a/../b": "/repo/b", "/etc/k": "/etc/k"} {
		if got, err := files.Path("/repo", path); got != want || err != nil {
			t.Errorf("%s: got %s, %v, want %s", path, got, err, want)
		}
	}
}

func TestReadText(t *testing.T) {
	path := filepath.Join(t.TempDir(), "new", "text")
	for _, saved := range []string{"é\n", "\xef\xbb\xbfé\n", "\xff\xfe\xe9\x00\n\x00", "\xfe\xff\x00\xe9\x00\n"} {
		if err := files.Write(path, []byte(saved), 0o600); err != nil {
			t.Fatal(err)
		}
		if got, err := files.ReadText(path, 6); string(got) != "é\n" || err != nil {
			t.Errorf("%q: got %q, %v", saved, got, err)
		}
	}
	if _, err := files.ReadText(path, 5); !errors.Is(err, files.ErrTooLarge) {
		t.Errorf("past the limit: %v", err)
	}
}

func TestWriteLeavesOnePrivateFile(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "a", "b")
	if err := files.Write(filepath.Join(dir, "file"), nil, 0o600); err != nil {
		t.Fatal(err)
	}
	if err := files.Write(dir, nil, 0o600); err == nil {
		t.Error("a directory was replaced")
	}
	for dir, mode := range map[string]os.FileMode{filepath.Dir(dir): os.ModeDir | 0o700, dir: 0o600} {
		entries, _ := os.ReadDir(dir)
		if len(entries) != 1 {
			t.Fatalf("%s holds %v", dir, entries)
		}
		if info, _ := entries[0].Info(); info.Mode() != mode {
			t.Errorf("%s has mode %v", info.Name(), info.Mode())
		}
	}
}

func TestPathsAndLinks(t *testing.T) {
	for path, want := range map[string]bool{"/a": true, "/a/b": true, "/a/..b": true, "/ab": false, "/a/../c": false, "b": false} {
		if files.Within("/a", path) != want {
			t.Errorf("%s within /a: want %v", path, want)
		}
	}
	if _, err := files.Path("/repo", ""); err == nil {
		t.Error("an empty path was accepted")
	}
	dir := files.Real(t.TempDir())
	must.Do(t, os.Symlink(dir, dir+"/link"))
	must.Do(t, os.Symlink("absent", dir+"/broken"))
	if files.Real(dir+"/link") != dir || files.Real(dir+"/broken") != dir+"/broken" || !files.Exists(dir+"/link") || files.Exists(dir+"/broken") {
		t.Error("Real or Exists is wrong about a symbolic link")
	}
	if files.IgnoreAbsent(os.Remove(dir+"/absent")) != nil || files.IgnoreAbsent(os.Remove(dir)) == nil {
		t.Error("IgnoreAbsent does not tell an absent file from another failure")
	}
}

func read(path string) string { return string(must.Get(os.ReadFile(path))) }

func TestCreateNeverReplaces(t *testing.T) {
	path := filepath.Join(t.TempDir(), "new", "key")
	must.Do(t, files.Create(path, []byte("first"), 0o600))
	if err := files.Create(path, []byte("second"), 0o600); !errors.Is(err, os.ErrExist) || read(path) != "first" {
		t.Errorf("got %v, and the content %q", err, read(path))
	}
	if entries := must.Get(os.ReadDir(filepath.Dir(path))); len(entries) != 1 {
		t.Errorf("the directory holds %v", entries)
	}
}

func TestRewriteFollowsALinkAndKeepsTheMode(t *testing.T) {
	dir := t.TempDir()
	must.Do(t, files.Write(dir+"/target", nil, 0o750))
	must.Do(t, os.Symlink("target", dir+"/link"))
	for name, c := range map[string]struct {
		changed string
		mode    os.FileMode
	}{"link": {"target", 0o750}, "new": {"new", 0o644}} {
		must.Do(t, files.Rewrite(filepath.Join(dir, name), []byte("text")))
		path := filepath.Join(dir, c.changed)
		if mode := must.Get(os.Lstat(path)).Mode(); mode != c.mode || read(path) != "text" {
			t.Errorf("%s has mode %v and the content %q", c.changed, mode, read(path))
		}
	}
}

func TestGitIgnoresANewOwnDir(t *testing.T) {
	dir := t.TempDir()
	git := func(args ...string) string {
		cmd := exec.Command("git", args...)
		cmd.Dir, cmd.Env = dir, []string{"GIT_CONFIG_NOSYSTEM=1"}
		return string(must.Get(cmd.Output()))
	}
	git("init")
	must.Do(t, files.MakeDirs(filepath.Join(dir, files.OwnDir, "dev")))
	for _, path := range []string{files.OwnDir + "/dev/state", "module/" + files.OwnDir + "/state", "module/main.tf"} {
		must.Do(t, files.Write(filepath.Join(dir, path), nil, 0o600))
	}
	if got := git("status", "--porcelain", "--untracked-files=all"); got != "?? module/main.tf\n" {
		t.Errorf("git sees %q", got)
	}
}

func TestHideFromGitKeepsRulesAndMakesNoDirectory(t *testing.T) {
	dir := t.TempDir()
	must.Do(t, files.Write(dir+"/.gitignore", []byte("mine\n"), 0o600))
	must.Do(t, files.HideFromGit(dir))
	must.Do(t, files.HideFromGit(dir+"/absent"))
	if read(dir+"/.gitignore") != "mine\n" || files.Exists(dir+"/absent") {
		t.Error("the rules were replaced, or the directory was made")
	}
}
