// Package convert turns the files that PyTorch writes, memory snapshots and profiler traces,
// into trace events.
package convert

import (
	"errors"
	"io"

	"github.com/gradtrace/gradtrace/trace"
)

// HeadSize is how much of a file's start Recognize wants to see.
const HeadSize = 4096

// Recognize reports whether a file that starts with head is one for Convert.
func Recognize(head []byte) bool { return false }

// Convert reads a snapshot or a profiler trace, gzipped or not, and writes its events to sink.
func Convert(r io.Reader, sink trace.Sink) error { return errors.New("not a PyTorch file") }
