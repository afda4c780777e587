package plain

import (
	"errors"
	"fmt"
	"io"
)

const windowSize = 256 << 10

// input is a window on a stream. It keeps the first error, and gives nothing but zeros after it,
// so that a decoder checks once per value and not once per byte.
type input struct {
	source io.Reader
	window []byte
	next   int
	passed int64 // bytes before the window
	err    error
}

// fail keeps err with its place in the file, unless an earlier error is kept.
func (in *input) fail(err error) {
	if in.err == nil && err != nil {
		in.err = fmt.Errorf("at byte %d: %w", in.passed+int64(in.next), err)
		in.window, in.next = nil, 0
	}
}

// fill makes n bytes available. The window grows only as bytes arrive, whatever n claims.
func (in *input) fill(n int) bool {
	if in.err != nil {
		return false
	}
	in.passed += int64(in.next)
	in.window, in.next = append(in.window[:0], in.window[in.next:]...), 0
	for len(in.window) < n {
		if len(in.window) == cap(in.window) {
			in.window = append(make([]byte, 0, max(windowSize, 2*len(in.window))), in.window...)
		}
		read, err := in.source.Read(in.window[len(in.window):cap(in.window)])
		in.window = in.window[:len(in.window)+read]
		if err != nil && len(in.window) < n {
			if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
				err = errCut
			}
			in.next = len(in.window)
			in.fail(err)
			return false
		}
	}
	return true
}

// at returns the byte i places ahead, and consumes nothing.
func (in *input) at(i int) byte {
	if in.next+i < len(in.window) {
		return in.window[in.next+i]
	}
	return in.fillAt(i)
}

func (in *input) fillAt(i int) byte {
	if i > MaxString {
		in.fail(errTooLong)
	}
	if !in.fill(i + 1) {
		return 0
	}
	return in.window[i]
}

// take consumes n bytes, which stay valid until the next read.
func (in *input) take(n uint64) []byte {
	if n > MaxString {
		in.fail(errTooLong)
		return nil
	}
	if len(in.window)-in.next < int(n) && !in.fill(int(n)) {
		return nil
	}
	in.next += int(n)
	return in.window[in.next-int(n) : in.next]
}

// unsigned consumes a little-endian number of n bytes.
func (in *input) unsigned(n uint64) (number uint64) {
	for i, b := range in.take(n) {
		number |= uint64(b) << (8 * i)
	}
	return number
}

// line consumes a line, and returns it without its end.
func (in *input) line() []byte {
	n := 0
	for in.at(n) != '\n' {
		if in.err != nil {
			return nil
		}
		n++
	}
	return in.take(uint64(n + 1))[:n]
}
