package sample

import "github.com/prometheus/procfs"

// privateDirty returns 0 for a process that has ended.
func privateDirty(proc procfs.Proc) int64 {
	rollup, _ := proc.ProcSMapsRollup()
	return int64(rollup.PrivateDirty)
}
