package ci

import "os"

// GitLab is GitLab CI/CD.
type GitLab struct{}

// origin offers none: a job declares its tokens, in TokenVariable or a `token_env`.
func (GitLab) origin() (Origin, bool) { return Origin{}, false }

func (GitLab) advice() (string, bool) {
	return "add `id_tokens: {" + TokenVariable + ": {aud: " + DefaultAudience + "}}` to the job", isOn("GITLAB_CI")
}

// variables names the tokens that older versions of GitLab give every job.
func (GitLab) variables() (secret, other []string) {
	return []string{"CI_JOB_JWT", "CI_JOB_JWT_V1", "CI_JOB_JWT_V2"}, nil
}

func (GitLab) describe(claim Claims) (claimed, fromVariables Run) {
	claimed = Run{Actor: claim("user_login"), Commit: claim("sha")}
	if claim("project_path") != "" && claim("job_id") != "" {
		claimed.URL = claim("iss") + "/" + claim("job_project_path", "project_path") + "/-/jobs/" + claim("job_id")
	}
	return claimed, Run{URL: os.Getenv("CI_JOB_URL"), Actor: os.Getenv("GITLAB_USER_LOGIN"), Commit: os.Getenv("CI_COMMIT_SHA")}
}

func (GitLab) runner() (runner, bool) { return plainRunner{}, isTrue("GITLAB_CI") }
