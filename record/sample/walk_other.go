//go:build !linux

package sample

import (
	"time"

	"github.com/prometheus/procfs"
)

func privateDirty(procfs.Proc) int64 { return 0 }

func threadTime() time.Duration { return 0 }
