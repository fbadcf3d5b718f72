package ci

import "os"

// Jenkins has tokens only through a plug-in.
type Jenkins struct{}

// origin offers none: a job binds its token to TokenVariable or TokenFileVariable.
func (Jenkins) origin() (Origin, bool) { return Origin{}, false }

func (Jenkins) advice() (string, bool)              { return generalAdvice, isSet("JENKINS_SERVER_COOKIE") }
func (Jenkins) variables() (secret, other []string) { return nil, nil }

func (Jenkins) describe(claim Claims) (claimed, fromVariables Run) {
	return Run{ID: claim("build_number")}, Run{URL: os.Getenv("BUILD_URL"), Commit: os.Getenv("GIT_COMMIT")}
}

func (Jenkins) runner() (runner, bool) { return plainRunner{}, isSet("JENKINS_SERVER_COOKIE") }
