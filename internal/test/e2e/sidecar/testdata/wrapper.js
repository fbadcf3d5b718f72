#!/usr/bin/env node
// Stands in for the script that setup-terraform installs as `terraform`: it runs
// terraform-bin, copies both streams into the step's outputs, and takes exit code 2 for success.
const { spawnSync } = require("child_process");
const fs = require("fs");

const ran = spawnSync(`${process.env.TERRAFORM_CLI_PATH}/terraform-bin`, process.argv.slice(2), { encoding: "utf8" });
fs.writeSync(1, ran.stdout);
fs.writeSync(2, ran.stderr);
for (const [name, value] of Object.entries({ stdout: ran.stdout, stderr: ran.stderr, exitcode: ran.status })) {
  fs.appendFileSync(process.env.GITHUB_OUTPUT, `${name}<<ghadelimiter\n${value}\nghadelimiter\n`);
}
process.exitCode = ran.status === 0 || ran.status === 2 ? 0 : 1;
