//go:build !(cgo && linux)

package sample

import (
	"errors"

	"github.com/gradtrace/gradtrace/trace"
)

// Cards samples NVIDIA cards. This build has none to sample.
type Cards struct{}

// OpenCards fails: NVML is reached through cgo, on Linux.
func OpenCards() (*Cards, error) {
	return nil, errors.New("this build has no NVML support, which needs Linux and cgo")
}

// Close does nothing.
func (*Cards) Close() {}

// Environment is empty.
func (*Cards) Environment() trace.Environment { return nil }

// Sample returns nothing.
func (*Cards) Sample(string, trace.Device, int) []Value { return nil }
