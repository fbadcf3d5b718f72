package identity

import (
	"cmp"
	"context"
	"os"
	"os/exec"
	"os/user"
	"strings"
	"time"
	"unicode"

	"github.com/pillion-iac/pillion/internal/broker/ci"
	"github.com/pillion-iac/pillion/internal/environ"
)

// Who describes the job or person behind a session, for locks and audit records.
type Who struct {
	Verified bool   `json:"verified"` // set when Issuer and Subject come from a token whose signature was checked
	Issuer   string `json:"issuer,omitempty"`
	Subject  string `json:"subject,omitempty"` // the token's, or else user@host
	Actor    string `json:"actor,omitempty"`   // whoever started the CI run
	Run      string `json:"run,omitempty"`     // the URL or id of the CI run
	Commit   string `json:"commit,omitempty"`
}

func (w Who) String() string {
	var details []string
	if w.Actor != "" {
		details = append(details, "by "+w.Actor)
	}
	if w.Run != "" {
		details = append(details, "run "+w.Run)
	}
	text := cmp.Or(w.Subject, "unknown")
	if len(details) > 0 {
		text += " (" + strings.Join(details, ", ") + ")"
	}
	return strings.Map(func(r rune) rune {
		if unicode.IsGraphic(r) {
			return r
		}
		return ' '
	}, text)
}

// unverified describes the job or person without asking any service.
func (s *Source) unverified(ctx context.Context) Who {
	if s.hasOrigin && !s.origin.Mints {
		if token, err := s.fetch(ctx, s.origin, ""); err == nil {
			return token.who(s.systems)
		}
	}
	who := new(token).who(s.systems)
	host, _ := os.Hostname()
	name := cmp.Or(os.Getenv("USER"), os.Getenv("USERNAME"))
	if current, err := user.Current(); err == nil {
		name = current.Username
	}
	who.Subject = cmp.Or(name, "unknown") + "@" + host
	return who
}

func (t *token) who(systems ci.Systems) Who {
	run := systems.Describe(t.claims.text)
	return Who{Issuer: t.Issuer, Subject: t.Subject, Actor: run.Actor, Run: cmp.Or(run.URL, run.ID), Commit: run.Commit}
}

func isCommit(text string) bool { return text != "" && strings.Trim(text, "0123456789abcdef") == "" }

// headCommit returns the commit that is checked out at or above dir, or "" if git cannot say so promptly.
func headCommit(ctx context.Context, dir string) string {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	git := exec.CommandContext(ctx, "git", "-C", dir, "rev-parse", "--verify", "HEAD")
	// A git hook's variables may lead to another repository than the one that holds dir.
	git.Env = environ.Unset("GIT_DIR", "GIT_COMMON_DIR", "GIT_WORK_TREE", "GIT_OBJECT_DIRECTORY").Apply(os.Environ())
	git.WaitDelay = time.Second
	output, err := git.Output()
	commit := strings.TrimSpace(string(output))
	if err != nil || !isCommit(commit) {
		return ""
	}
	return commit
}
