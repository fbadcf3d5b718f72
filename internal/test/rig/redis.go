package rig

import (
	"net"
	"os/exec"
	"testing"

	"github.com/redis/go-redis/v9"
)

// A Redis is a redis-server that asks for a password and keeps nothing on disk.
type Redis struct {
	// URL is the value for `locks`.
	URL string
	// Stop ends the server.
	Stop func()

	client *redis.Client
}

const redisPassword = "redis-password-93be"

// NewRedis starts a server, with any further arguments for it.
func NewRedis(t testing.TB, args ...string) *Redis {
	t.Helper()
	address := FreeAddress(t)
	host, port, _ := net.SplitHostPort(address)
	cmd := exec.Command(Tool(t, "redis-server"), append([]string{"--bind", host, "--port", port, "--save", "", "--requirepass", redisPassword}, args...)...)
	cmd.Dir = t.TempDir()
	r := &Redis{URL: "redis://" + address, Stop: Serve(t, cmd, address)}
	r.client = redis.NewClient(&redis.Options{Addr: address, Password: redisPassword})
	t.Cleanup(func() { r.client.Close() })
	return r
}

// Env returns the variables that hold the server's credentials.
func (r *Redis) Env() map[string]string {
	return map[string]string{"REDIS_USERNAME": "default", "REDIS_PASSWORD": redisPassword}
}

// Flush loses every key, as a restart without persistence does.
func (r *Redis) Flush(t testing.TB) {
	t.Helper()
	r.Do(t, "FLUSHALL")
}

// Do runs one command as the administrator.
func (r *Redis) Do(t testing.TB, command ...any) {
	t.Helper()
	if err := r.client.Do(t.Context(), command...).Err(); err != nil {
		t.Fatal(err)
	}
}
