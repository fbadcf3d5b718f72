// Command helper is two small programs for the benchmark.
//
// Named terraform, it stands in for that tool: it makes the tool's requests to
// the http backend, and streams the state without parsing or keeping it.
//
// Under any other name it runs the command in its arguments, and writes its
// nanoseconds and peak resident bytes to descriptor 3. The benchmark cannot do
// that itself, since Linux counts a parent's memory toward its child's peak.
package main

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

func main() {
	run := measure
	if filepath.Base(os.Args[0]) == "terraform" {
		run = terraform
	}
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func measure(args []string) error {
	const report = 3
	syscall.CloseOnExec(report)
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	start := time.Now()
	if err := cmd.Run(); err != nil {
		return err
	}
	_, err := fmt.Fprintln(os.NewFile(report, "report"), time.Since(start).Nanoseconds(), cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss<<10)
	return err
}

func terraform(args []string) error {
	last := args[len(args)-1]
	switch command := strings.Join(args, " "); {
	case command == "state pull":
		return timed(http.MethodGet, nil)
	case strings.HasPrefix(command, "state push "):
		return push(last)
	case strings.HasPrefix(command, "plan -out"):
		return copyFile(strings.TrimPrefix(last, "-out="), os.Getenv("BENCH_PLAN"))
	case strings.HasPrefix(command, "apply "):
		return copyFile(os.DevNull, last)
	}
	return fmt.Errorf("the stand-in for terraform does not know %q", args)
}

func push(path string) error {
	const lock = `{"ID":"bench","Operation":"OperationTypeApply"}`
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := request("LOCK", strings.NewReader(lock)); err != nil {
		return err
	}
	if err := cmp.Or(request(http.MethodGet, nil), timed(http.MethodPost, file)); err != nil {
		return err
	}
	return request("UNLOCK", strings.NewReader(lock))
}

// timed prints how many nanoseconds a request took.
func timed(method string, body io.Reader) error {
	start := time.Now()
	err := request(method, body)
	fmt.Println(time.Since(start).Nanoseconds())
	return err
}

func request(method string, body io.Reader) error {
	r, err := http.NewRequest(method, os.Getenv("TF_HTTP_ADDRESS"), body)
	if err != nil {
		return err
	}
	if file, ok := body.(*os.File); ok {
		info, err := file.Stat()
		if err != nil {
			return err
		}
		r.ContentLength = info.Size()
	}
	r.SetBasicAuth(cmp.Or(os.Getenv("BENCH_REMOTE_STATE"), os.Getenv("TF_HTTP_USERNAME")), os.Getenv("TF_HTTP_PASSWORD"))
	reply, err := http.DefaultClient.Do(r)
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	// Only a push may find no state.
	if reply.StatusCode != http.StatusOK && (reply.StatusCode != http.StatusNoContent || os.Args[2] != "push") {
		return fmt.Errorf("%s: %s", method, reply.Status)
	}
	// Hiding ReadFrom makes the copy use this buffer, and not one of 8 KiB.
	_, err = io.CopyBuffer(struct{ io.Writer }{io.Discard}, reply.Body, make([]byte, 1<<20))
	return err
}

func copyFile(to, from string) error { return exec.Command("cp", from, to).Run() }
