package toy

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
)

// Main is the real program, which the shim stands in for.
func Main() {
	if err := program(os.Args[1], os.Args[2:]); err != nil {
		fmt.Fprintln(os.Stderr, "toy:", err)
		os.Exit(1)
	}
}

func program(command string, args []string) error {
	backend, token := os.Getenv("TOY_BACKEND"), os.Getenv("TOY_TOKEN")
	switch command {
	case "version":
		fmt.Println("toy v1.2.0")
		return nil
	case "env":
		fmt.Println(os.Getenv(args[0]))
		return nil
	case "set":
		_, err := Send(backend, token, "toy "+args[0])
		return err
	case "plan":
		return os.WriteFile(args[0], []byte("toy "+args[1]), 0o600)
	case "apply":
		plan, err := os.ReadFile(args[0])
		if err == nil {
			_, err = Send(backend, token, string(plan))
		}
		return err
	case "lose": // writes its state where a tool does that cannot hand it over
		_, err := Send(backend, token, "")
		return errors.Join(err, os.WriteFile("toy.errored", []byte("toy "+args[0]), 0o600), errors.New("the state was not stored"))
	}
	text, err := Send(backend, token, "")
	fmt.Println(text)
	return err
}

// Send stores a state in a backend or, if that is empty, reads one.
func Send(backend, token, text string) (string, error) {
	method := http.MethodGet
	if text != "" {
		method = http.MethodPut
	}
	request, err := http.NewRequest(method, backend, strings.NewReader(text))
	if err != nil {
		return "", err
	}
	request.Header.Set(TokenHeader, token)
	reply, err := http.DefaultClient.Do(request)
	if err != nil {
		return "", err
	}
	defer reply.Body.Close()
	answer, err := io.ReadAll(reply.Body)
	if reply.StatusCode != http.StatusOK {
		return "", errors.New(reply.Status)
	}
	return string(answer), err
}
