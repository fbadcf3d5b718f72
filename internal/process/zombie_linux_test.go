package process

import (
	"io"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/pillion-iac/pillion/internal/test/must"
)

// In a container, nothing may ever reap a tool whose shim was killed.
func TestWatchdogTakesAZombieAsEnded(t *testing.T) {
	tool := exec.Command("sh", "-c", "exit")
	must.Do(t, tool.Start())
	reader, hold, err := os.Pipe()
	must.Do(t, err)
	defer reader.Close()
	events := startWatchdog(tool.Process.Pid, hold, nil)
	must.Do(t, hold.Close())
	must.Do(t, events.(io.Closer).Close())
	must.Do(t, reader.SetReadDeadline(time.Now().Add(3*time.Minute)))
	if _, err := io.ReadAll(reader); err != nil {
		t.Errorf("the watchdog still holds the file: %v", err)
	}
	_ = tool.Wait()
}
