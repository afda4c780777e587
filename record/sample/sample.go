// Package sample measures memory from outside a process: its pages from procfs, and the
// machine's cards from NVML. What a machine cannot tell is left out; that is not an error.
package sample

import "github.com/gradtrace/gradtrace/trace"

// Value is one measure. Name is one of the trace.Sample names.
type Value struct {
	Name   string
	Device trace.Device
	Bytes  int64
}
