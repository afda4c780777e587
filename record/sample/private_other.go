//go:build !linux

package sample

import "github.com/prometheus/procfs"

func privateDirty(procfs.Proc) int64 { return 0 }
