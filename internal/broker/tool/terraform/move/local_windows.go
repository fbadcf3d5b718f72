package move

import (
	"math"
	"os"

	"golang.org/x/sys/windows"
)

// lockAsTerraform locks the whole file, as the local backend does.
func lockAsTerraform(file *os.File) error {
	const flags = windows.LOCKFILE_EXCLUSIVE_LOCK | windows.LOCKFILE_FAIL_IMMEDIATELY
	return windows.LockFileEx(windows.Handle(file.Fd()), flags, 0, 0, math.MaxUint32, new(windows.Overlapped))
}
