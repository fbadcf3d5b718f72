package debuglog_test

import (
	"fmt"
	"io"
	"log/slog"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pillion-iac/pillion/internal/debuglog"
	"github.com/pillion-iac/pillion/internal/test/must"
)

func start(t *testing.T, setting string) (*strings.Builder, error) {
	t.Cleanup(func() { _ = debuglog.Start(io.Discard) })
	t.Setenv(debuglog.Variable, setting)
	log := new(strings.Builder)
	return log, debuglog.Start(log)
}

func TestStepsAndCallsAreLoggedWithTheirTime(t *testing.T) {
	log := must.Get(start(t, " Debug "))
	synctest.Test(t, func(*testing.T) {
		end := debuglog.Step("open", "state", "app")
		time.Sleep(time.Second)
		debuglog.Call("GET", time.Now().Add(-time.Millisecond), "host", "store")
		slog.Debug("a library's request")
		end()
	})
	lines := strings.Split(strings.TrimSpace(log.String()), "\n")
	wanted := []string{`"begin open" pid=%d state=app`, `GET pid=%d host=store took=1ms`, `"end open" pid=%d state=app took=1s`}
	if len(lines) != len(wanted) {
		t.Fatalf("the log is\n%s", log)
	}
	for i, want := range wanted {
		if !strings.HasSuffix(lines[i], fmt.Sprintf(want, os.Getpid())) {
			t.Errorf("got %s, want %s", lines[i], want)
		}
	}
}

func TestNothingIsLoggedUnlessAskedFor(t *testing.T) {
	for setting, refused := range map[string]bool{"": false, "off": false, "trace": true} {
		t.Run(setting, func(t *testing.T) {
			log, err := start(t, setting)
			debuglog.Step("open")()
			if log.Len() > 0 || (err != nil) != refused {
				t.Errorf("got %v, and the log %q", err, log)
			}
		})
	}
}
