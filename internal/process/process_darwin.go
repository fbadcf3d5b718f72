package process

import "golang.org/x/sys/unix"

// The ioctl requests for a terminal.
const (
	getModes   = unix.TIOCGETA
	setModes   = unix.TIOCSETA
	countInput = 0x4004667f // FIONREAD
)

// childrenIn lists the processes of a group by their parent.
func childrenIn(group int) map[int][]int {
	children := map[int][]int{}
	members, _ := unix.SysctlKinfoProcSlice("kern.proc.pgrp", group) // with no table, only the program itself is signalled
	for _, member := range members {
		parent := int(member.Eproc.Ppid)
		children[parent] = append(children[parent], int(member.Proc.P_pid))
	}
	return children
}
