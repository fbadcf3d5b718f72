//go:build unix

package move

import (
	"os"
	"syscall"
)

// lockAsTerraform takes the record lock that the local backend takes, which flock would not meet.
func lockAsTerraform(file *os.File) error {
	return syscall.FcntlFlock(file.Fd(), syscall.F_SETLK, &syscall.Flock_t{Type: syscall.F_WRLCK})
}
