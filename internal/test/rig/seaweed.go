package rig

import (
	"bytes"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
)

// NewSeaweed starts SeaweedFS, a real S3-compatible server that checks signatures.
// In its first 15 seconds, a write may wait for it to finish warming up.
func NewSeaweed(t testing.TB) *S3Server {
	t.Helper()
	dir := t.TempDir()
	identities := fmt.Sprintf(`{"identities": [{"name": "test", "actions": ["Admin", "Read", "Write", "List"],
		"credentials": [{"accessKey": %q, "secretKey": %q}]}]}`, awsAccessKey, awsSecretKey)
	if err := os.WriteFile(filepath.Join(dir, "s3.json"), []byte(identities), 0o600); err != nil {
		t.Fatal(err)
	}
	cmd := exec.Command(Tool(t, "weed"), "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false",
		"-master.peers=none", "-master.volumeSizeLimitMB=1024", "-volume.max=100", "-volume.minFreeSpace=0",
		"-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock")
	cmd.Dir = dir
	addresses := map[string]string{}
	for _, listener := range []string{"master.port.grpc", "master.port", "volume.port.grpc", "volume.port", "filer.port.grpc", "filer.port", "s3.port.grpc", "s3.port"} {
		addresses[listener] = FreeAddress(t)
		_, port, _ := net.SplitHostPort(addresses[listener])
		cmd.Args = append(cmd.Args, "-"+listener+"="+port)
	}
	server := &S3Server{URL: "http://" + addresses["s3.port"], Stop: Serve(t, cmd, addresses["s3.port"])}
	Eventually(t, "SeaweedFS has a volume server", func() bool {
		req, _ := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+addresses["master.port"]+"/dir/status", nil)
		status, _ := answerTo(req)
		return bytes.Contains(status, []byte(addresses["volume.port"]))
	})
	return server
}
