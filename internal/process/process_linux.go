package process

import (
	"bytes"
	"fmt"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// The ioctl requests for a terminal.
const (
	getModes   = unix.TCGETS
	setModes   = unix.TCSETS
	countInput = unix.TIOCINQ
)

// childrenIn lists the processes of a group by their parent.
func childrenIn(group int) map[int][]int {
	children := map[int][]int{}
	entries, _ := os.ReadDir("/proc") // with no table, only the program itself is signalled
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
		afterName := stat[bytes.LastIndexByte(stat, ')')+1:]
		var state string
		var parent, itsGroup int
		_, err = fmt.Sscan(string(afterName), &state, &parent, &itsGroup)
		if err == nil && itsGroup == group {
			children[parent] = append(children[parent], pid)
		}
	}
	return children
}
