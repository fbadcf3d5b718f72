package e2e

import (
	"fmt"

	"github.com/pillion-iac/pillion/internal/test/rig"
)

// AsJob returns the project as a GitHub Actions job that gets its tokens from issuer.
func (p *Project) AsJob(issuer *rig.Issuer, variables ...map[string]string) *Project {
	return p.With(issuer.GitHubEnv(), map[string]string{"GITHUB_ACTIONS": "true"}).With(variables...)
}

// ProdFor starts a pillion.yaml whose environment prod lets the issuer's jobs write.
func ProdFor(issuer *rig.Issuer) string {
	return fmt.Sprintf(`environments:
  prod:
    allow:
      - access: write
        issuer: %s
        claims: {repository: acme/infra, environment: prod}
`, issuer.URL)
}
