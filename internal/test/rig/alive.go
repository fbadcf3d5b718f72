package rig

import (
	"os"
	"regexp"
	"strconv"
	"syscall"
)

var zombieStatus = regexp.MustCompile(`(?m)^State:\s[ZX]`)

// Alive reports whether one of this user's processes is running. A zombie is not.
func Alive(pid int) bool {
	status, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/status")
	return pid > 0 && !zombieStatus.Match(status) && syscall.Kill(pid, 0) == nil
}
