package shim

import (
	"iter"
	"os"
	"path/filepath"
	"strings"

	"github.com/pillion-iac/pillion/internal/files"
)

// inWorktreeOf returns what stands for top in the git worktree that holds dir, if that is another
// worktree of top's repository. Otherwise it returns top. Both are real paths.
func inWorktreeOf(dir, top string) string {
	for own, repository := range worktreesAbove(top) {
		for root, other := range worktreesAbove(dir) {
			if other == repository {
				relative, _ := filepath.Rel(own, top) // top is beneath it
				return filepath.Join(root, relative)
			}
		}
		break
	}
	return top
}

// worktreesAbove yields the root of each worktree that holds dir, nearest first, and the repository that it belongs to.
// It reads git's files, and does not run git, since every command of a tool comes through here.
func worktreesAbove(dir string) iter.Seq2[string, string] {
	return func(yield func(root, repository string) bool) {
		for root, below := dir, ""; root != below; root, below = filepath.Dir(root), root {
			git := filepath.Join(root, ".git")
			if files.Exists(git) && !yield(root, files.Real(repositoryOf(git))) {
				return
			}
		}
	}
}

// repositoryOf follows a linked worktree's .git file to its own directory, and that to the one which all worktrees share.
func repositoryOf(git string) string {
	if pointer, err := os.ReadFile(git); err == nil {
		git = files.Resolve(filepath.Dir(git), strings.TrimSpace(strings.TrimPrefix(string(pointer), "gitdir:")))
	}
	common, _ := os.ReadFile(filepath.Join(git, "commondir")) // the main worktree and a submodule have none
	return files.Resolve(git, strings.TrimSpace(string(common)))
}
