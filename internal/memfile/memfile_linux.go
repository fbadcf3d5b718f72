package memfile

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// maxLabel is the longest name that memfd_create takes.
const maxLabel = 249

func create(name string) (*File, error) {
	// Not Getpid: /proc may belong to another PID namespace.
	self, err := os.Readlink("/proc/self")
	if err != nil {
		return nil, err
	}
	fd, err := unix.MemfdCreate(name[:min(len(name), maxLabel)], unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	path := fmt.Sprintf("/proc/%s/fd/%d", self, fd)
	file := os.NewFile(uintptr(fd), path)
	if err := file.Chmod(0o600); err != nil {
		file.Close()
		return nil, err
	}
	return &File{File: file, path: path}, nil
}
