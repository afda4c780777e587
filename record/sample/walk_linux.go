package sample

import (
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// privateDirty returns 0 for a process that has ended.
func privateDirty(proc procfs.Proc) int64 {
	rollup, _ := proc.ProcSMapsRollup()
	return int64(rollup.PrivateDirty)
}

func threadTime() time.Duration {
	var used unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &used) // every Linux has this clock
	return time.Duration(used.Nano())
}
