package terraform

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/pillion-iac/pillion/broker/client"
	"github.com/pillion-iac/pillion/internal/broker/config"
	"github.com/pillion-iac/pillion/internal/broker/shim"
	"github.com/pillion-iac/pillion/internal/broker/state"
	"github.com/pillion-iac/pillion/internal/broker/tool/terraform/checkout"
	"github.com/pillion-iac/pillion/internal/broker/tool/terraform/tfmodule"
	"github.com/pillion-iac/pillion/internal/environ"
	"github.com/pillion-iac/pillion/internal/shell"
)

// erroredFile is where the programs write, in plaintext, a state that they could not hand over.
const erroredFile = "errored.tfstate"

type command struct {
	*shim.Shim
	line   tfmodule.Command
	dir    string // the module's directory, after -chdir
	module *tfmodule.Module
}

// A detail is what the shim tells the endpoint.
type detail struct {
	Path   string `json:"path"`    // the name that the module's directory gives its state
	LockID string `json:"lock_id"` // what was typed after force-unlock
	Top    string `json:"top"`     // the directory of pillion.yaml, in the command's worktree
	Module string `json:"module"`  // the directory that the program reads
	Output bool   `json:"output"`  // the command is `output`
}

func (t Tool) Run(s *shim.Shim) (code int, err error) {
	t.liftGuard()
	c := &command{Shim: s, line: tfmodule.ParseArgs(s.Args, os.Getenv)}
	if c.line.Err != nil {
		return 0, c.line.Err
	}
	if c.line.Help || c.line.Version || c.line.Name == "" {
		return s.PassThrough(s.Args)
	}
	if c.dir, err = filepath.Abs(c.line.Chdir); err != nil {
		return 0, err
	}
	if s.Session.NoState || !c.line.TouchesState() {
		return c.runStateless()
	}
	return c.runOnState()
}

func (c *command) isTofu() bool { return shim.Unversioned(c.Program) == "tofu" }

// begin announces the command. Where the session wants a sealed plan, it says how to make one.
func (c *command) begin(request client.Request, d detail) error {
	request.Planned = c.line.Name == "apply" && c.line.PlanIn != ""
	switch {
	case !c.line.Changes():
	case c.line.Name == "apply" || c.line.Name == "destroy":
		request.Effect = client.ChangesInfrastructure
	default:
		request.Effect = client.ChangesState
	}
	err := c.Begin(request, d)
	if client.Has(err, client.CodePlanRequired) {
		flags := "-out=FILE"
		if c.line.Name == "destroy" {
			flags = "-destroy " + flags
		}
		return fmt.Errorf("%w; run `%s plan %s`, then `%[2]s apply FILE`", err, c.Program, flags)
	}
	if err != nil {
		return err
	}
	return c.MaskLog("TF_LOG_PATH")
}

func (c *command) runStateless() (int, error) {
	if err := c.begin(client.Request{}, detail{}); err != nil {
		return 0, err
	}
	if strings.HasPrefix(os.Getenv("TF_HTTP_ADDRESS"), c.Session.URL+"/") {
		c.Change(environ.Unset(backendVariables)) // they belong to a command further up
	}
	return c.Start(c.Args, c.line.PrintsData())
}

func (c *command) runOnState() (int, error) {
	if err := c.checkFlags(); err != nil {
		return 0, err
	}
	at, d, err := c.locate()
	if err != nil {
		return 0, err
	}
	if err := c.checkModule(at); err != nil {
		return 0, err
	}
	d.Output = c.line.Name == "output"
	scope := client.DirStates
	if c.Session.State == "" && (d.Output || c.line.Name == "init" && !c.line.Changes()) {
		scope = client.DirOutputs
	}
	if err := c.begin(client.Request{Scope: scope, Dir: at.Dir}, d); err != nil {
		return 0, err
	}
	if err := c.checkEncryption(); err != nil { // only now, since the variable may be one of the session's secrets
		return 0, err
	}
	if c.Session.Shared && !c.Session.New {
		if err := checkMoves(context.Background(), d.Top, d.Module, c.survey); err != nil {
			return 0, err
		}
	}
	address := c.Session.URL + Route
	c.Change(environ.Change{Unset: environ.Patterns{backendVariables}, Set: map[string]string{
		"TF_HTTP_ADDRESS": address, "TF_HTTP_LOCK_ADDRESS": address, "TF_HTTP_UNLOCK_ADDRESS": address,
		"TF_HTTP_USERNAME": OwnState, "TF_HTTP_PASSWORD": c.Launch.Tokens[Route],
	}})
	if c.line.Name == "init" {
		// A umask would shut others out too, but would also change the files that a module packs.
		_ = os.Mkdir(c.module.DataDir(os.Getenv), 0o700) // one that exists is the user's, and the tool reports any other failure
	}
	args, err := c.preparePlan()
	if err != nil {
		return 0, err
	}
	if err := c.captureErrored(c.stateName(d.Path)); err != nil {
		return 0, err
	}
	return c.Start(args, c.line.PrintsData())
}

func (c *command) checkFlags() error {
	switch line := c.line; {
	case line.Name == "workspace new":
		return errors.New("there are no workspaces under Pillion; add an environment to pillion.yaml, or use `pillion run ENV --instance NAME`")
	case len(line.BackendConfig) > 0:
		return errors.New("-backend-config would override the backend that Pillion sets, and be kept in plaintext; remove it or, where a `remote_state` block passes it, write `config = {}` there")
	case line.State != "" || line.StateOut != "" || line.Backup != "" && line.Backup != "-":
		return errors.New("-state, -state-out and -backup name plaintext state files; remove them, and use `pillion state pull` or `push` where you need a file")
	}
	return nil
}

// stateName spells the full name that the session gives a state whose directory names it path.
func (c *command) stateName(path string) string {
	return state.Name{Instance: c.Session.Instance, Path: cmp.Or(c.Session.State, path)}.String()
}

// locate finds the module in the checkout, and names its state.
func (c *command) locate() (at shim.Location, d detail, err error) {
	s := c.Session
	if at, err = c.Locate(c.dir); err == nil {
		d.Path, err = tfmodule.StateName(at.Dir)
	}
	if s.State != "" && (errors.Is(err, tfmodule.ErrNoName) || errors.Is(err, shim.ErrNoRoot)) {
		d.Path, err = c.dir, nil // it only tells this module from others
	}
	if err != nil {
		return at, d, err
	}
	if twin := c.stateName(d.Path); s.Instance != "" && checkout.HoldsModule(filepath.Join(at.Top, twin)) {
		return at, d, fmt.Errorf("in instance %s this state would be named %q, as that of the module in that directory is; choose another name for the instance", s.Instance, twin)
	}
	if c.line.Name == "force-unlock" && len(c.line.Operands) > 0 {
		d.LockID = c.line.Operands[0]
	}
	d.Top, d.Module = at.Top, c.dir
	return at, d, nil
}

// checkModule makes sure that the program will keep the module's state nowhere else.
func (c *command) checkModule(at shim.Location) (err error) {
	if c.module, err = tfmodule.Load(c.dir, c.isTofu()); err != nil {
		return err
	}
	err = c.module.CheckBackend(os.Getenv)
	switch {
	case errors.Is(err, tfmodule.ErrNoBackend) && at.InCopy:
		// A working copy is not the user's, so it can simply be given the backend.
		if err := tfmodule.WriteOverride(c.dir); err != nil {
			return err
		}
		return c.checkModule(shim.Location{})
	case errors.Is(err, tfmodule.ErrNoBackend) && len(c.module.Files) == 0:
		return fmt.Errorf("%s holds no module; run this in a module's directory, or name one with -chdir", c.dir)
	case errors.Is(err, tfmodule.ErrInitialised) && c.line.Name == "init" && c.line.Reconfigure:
		return nil
	}
	return err
}

func (c *command) survey(dirs []string) (survey, error) {
	return client.Call[survey](&client.Session{URL: c.Session.URL, Token: c.Launch.Tokens[surveyRoute]}, surveyRoute, dirs)
}

// checkEncryption refuses OpenTofu's own state encryption, in the module or in the environment.
func (c *command) checkEncryption() error {
	const effect = "under which Pillion could not read, move or rotate the state"
	if c.module.EncryptsState {
		return errors.New("the module has OpenTofu's own state encryption, " + effect + "; remove the `state` block from `encryption`, after `pillion adopt` if a state exists")
	}
	if !c.isTofu() {
		return nil // Terraform ignores the variable
	}
	encrypts, err := tfmodule.VariableEncryptsState(c.Getenv("TF_ENCRYPTION"))
	if encrypts {
		return errors.New("TF_ENCRYPTION turns on OpenTofu's own state encryption, " + effect + ". " +
			"If Pillion already holds a state that was written so, first apply once with the method `unencrypted`, and the present one as its `fallback`. Then remove the `state` block")
	}
	return err
}

// captureErrored keeps the state out of errored.tfstate, for a command that writes one.
func (c *command) captureErrored(name string) error {
	path := filepath.Join(c.dir, erroredFile)
	info, err := os.Lstat(path)
	leftOver := err == nil && info.Mode().IsRegular()
	switch {
	case !c.line.Changes(), leftOver && c.line.Name == "state push":
		return nil
	case leftOver:
		return fmt.Errorf("%s holds, in plaintext, a state that an earlier run could not store; store it with `%s` or, if it is outdated, move it away",
			path, shell.Pillion("state push", c.Session.Environment, name, path))
	}
	return c.CaptureState(path)
}

// preparePlan returns the program's arguments, with a file in memory in place of any plan that they name.
func (c *command) preparePlan() (args []string, err error) {
	var plan string
	switch line := c.line; {
	case line.PlanOut != "":
		if err := c.refuseFleetingVariables(); err != nil {
			return nil, err
		}
		plan, err = c.SavePlan(c.dir, line.PlanOut)
	case line.PlanIn != "" && line.Name == "apply":
		if err := c.unsetSavedVariables(); err != nil {
			return nil, err
		}
		plan, err = c.ApplyPlan(c.dir, line.PlanIn, c.planJSON, backendVariables)
	case line.PlanIn != "":
		plan, err = c.ShowPlan(c.dir, line.PlanIn)
		if errors.Is(err, shim.ErrNotSealed) {
			return c.Args, nil // showing a plain plan or state changes nothing
		}
	default:
		return c.Args, nil
	}
	args, variables := c.line.WithPlan(plan)
	for _, variable := range variables {
		name, value, _ := strings.Cut(variable, "=")
		c.Change(environ.Set(name, value))
	}
	return args, err
}

// savedSecrets returns the secrets that reach variables whose values a saved plan keeps.
func (c *command) savedSecrets() ([]client.Secret, error) {
	byVariable := map[string]client.Secret{}
	for _, secret := range c.Launch.Secrets {
		if name, ok := strings.CutPrefix(secret.Name, "TF_VAR_"); ok && (secret.As == config.AsVariable || secret.As == config.AsFile) {
			byVariable[name] = secret
		}
	}
	if len(byVariable) == 0 {
		return nil, nil
	}
	variables, err := c.module.Variables()
	var saved []client.Secret
	for _, variable := range variables {
		if secret, ok := byVariable[variable.Name]; ok && !variable.Ephemeral {
			saved = append(saved, secret)
		}
	}
	return saved, err
}

func (c *command) refuseFleetingVariables() error {
	saved, err := c.savedSecrets()
	for _, secret := range saved {
		what := "a leased secret"
		if secret.As == config.AsFile {
			what = "the path of a file in memory"
		} else if !secret.Leased {
			continue
		}
		return fmt.Errorf("%s is %s, which ends with this session, and a saved plan would keep it; declare the variable with `ephemeral = true`, so that the apply gets its own",
			secret.Name, what)
	}
	return err
}

// unsetSavedVariables leaves the plan its own values. OpenTofu fails if one has changed since.
func (c *command) unsetSavedVariables() error {
	saved, err := c.savedSecrets()
	for _, secret := range saved {
		c.Change(environ.Unset(secret.Name))
	}
	return err
}

// planJSON returns the path of a plan's JSON, in memory.
func (c *command) planJSON(plan string) (string, error) {
	out, err := c.MemoryFile("plan.json", nil)
	if err != nil {
		return "", err
	}
	if err := c.Aside(environ.Unset("TF_CLI_ARGS*"), nil, out.File, "-chdir="+c.dir, "show", "-json", plan); err != nil {
		return "", fmt.Errorf("`%s show -json` could not read it for the checks: %w", c.Program, err)
	}
	return out.Path(), nil
}
