//go:build !linux

package memfile

import "os"

// The file gets a directory of its own, which stays private even if a tool
// replaces the file or changes its mode.
func create(string) (*File, error) {
	dir, err := os.MkdirTemp("", "pillion-")
	if err != nil {
		return nil, err
	}
	file, err := os.CreateTemp(dir, "")
	if err != nil {
		os.Remove(dir)
		return nil, err
	}
	return &File{File: file, path: file.Name(), dir: dir}, nil
}
