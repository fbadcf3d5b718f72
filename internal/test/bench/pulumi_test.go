package bench

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"
)

// pulumiProject makes the working directory a program of count resources.
func (l lab) pulumiProject(count int) lab {
	var program strings.Builder
	program.WriteString("name: bench\nruntime: yaml\nresources:\n")
	for i := range count {
		fmt.Fprintf(&program, "  item%d:\n    type: fake:index:Thing\n    properties: {value: item-%[1]d}\n", i)
	}
	l.Write("Pulumi.yaml", program.String())
	return l.with(map[string]string{
		// With no backend at all, Pulumi would turn to its cloud service.
		"PULUMI_BACKEND_URL": cmp.Or(l.Env["PULUMI_BACKEND_URL"], "file://"+l.Path("no-backend")),
		"PULUMI_HOME":        l.Home + "/pulumi", "PULUMI_SKIP_UPDATE_CHECK": "true",
		"PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION": "true", "PULUMI_DISABLE_REGISTRY_RESOLVE": "true",
	})
}

// up creates a new stack's resources in each round. Prefix is the command line up to `pulumi`.
func (l lab) up(count int, prefix []string, initFlags ...string) contender {
	l = l.pulumiProject(count)
	return func(round int) sample {
		stack := fmt.Sprint("round", round)
		l.do(slices.Concat(prefix, []string{"stack", "init", stack, "--non-interactive"}, initFlags)...)
		s := l.time(slices.Concat(prefix, []string{"up", "--stack", stack, "--yes", "--non-interactive"})...)
		return l.expect(s, fmt.Sprint(count+1, " created")) // the stack counts as one
	}
}

func pulumiUp(b *testing.B) {
	l, count := newLab(b), sized(40, 5)
	plain, secrets := []string{"pulumi"}, "--secrets-provider="+underKMS+"?awssdk=v2"
	onS3 := map[string]string{"PULUMI_BACKEND_URL": inS3 + "/peer?s3ForcePathStyle=true&endpoint=" + l.Env["AWS_ENDPOINT_URL"]}
	onDisk := map[string]string{"PULUMI_BACKEND_URL": "file://" + b.TempDir(), "AWS_ENDPOINT_URL": l.amazon.url}
	results := inTurn(3,
		l.in("app").create(inS3+"/pillion", underKMS).up(count, under("pulumi")),
		l.in("peer").with(onS3).up(count, plain, secrets),
		l.in("limit").with(onDisk).up(count, plain, secrets))
	checkpoints := 2*count + 5
	addSpeedup(fmt.Sprintf("`pulumi up`, %d new resources", count), results[0], results[1], "its own S3 backend",
		fmt.Sprintf("%s on local disk; %s with a round trip for each of %d checkpoints",
			duration(results[2].time), duration(results[2].time+time.Duration(checkpoints)*roundTrip), checkpoints), 3)
}

func widePulumi(s *scale, l lab, count int) {
	s.add("`pulumi up`, new resources", inTurn(1, l.create(inS3, underKMS).up(count, under("pulumi")))[0].withoutMemory())
}
