package engine

import (
	"iter"
	"slices"
)

// layout places a tensor's elements in its storage. Layouts share slices, so none is ever changed.
type layout struct {
	shape, strides []int
	offset         int
}

func packedLayout(shape []int) layout {
	strides := make([]int, len(shape))
	stride := 1
	for d := len(shape) - 1; d >= 0; d-- {
		strides[d] = stride
		stride *= shape[d]
	}
	return layout{shape: shape, strides: strides}
}

func product(sizes []int) int64 {
	count := int64(1)
	for _, size := range sizes {
		count *= int64(size)
	}
	return count
}

func (l layout) count() int64 { return product(l.shape) }

func (l layout) contiguous() bool {
	stride := 1
	for d := len(l.shape) - 1; d >= 0; d-- {
		if l.shape[d] != 1 && l.strides[d] != stride {
			return false
		}
		stride *= l.shape[d]
	}
	return true
}

// span returns the number of elements from the first to the last, gaps included.
func (l layout) span() int {
	span := 1
	for d, size := range l.shape {
		span += (size - 1) * l.strides[d]
	}
	return span
}

// repeats returns the dimensions along which one element appears several times.
func (l layout) repeats() (dims []int) {
	for d, size := range l.shape {
		if size > 1 && l.strides[d] == 0 {
			dims = append(dims, d)
		}
	}
	return dims
}

func (l layout) equal(other layout) bool {
	return l.offset == other.offset && slices.Equal(l.shape, other.shape) && slices.Equal(l.strides, other.strides)
}

func (l layout) clone() layout {
	return layout{slices.Clone(l.shape), slices.Clone(l.strides), l.offset}
}

// reshaped is for a contiguous layout.
func (l layout) reshaped(shape ...int) layout {
	out := packedLayout(shape)
	out.offset = l.offset
	return out
}

func (l layout) transposed(a, b int) layout {
	out := l.clone()
	out.shape[a], out.shape[b], out.strides[a], out.strides[b] = l.shape[b], l.shape[a], l.strides[b], l.strides[a]
	return out
}

func (l layout) narrowed(dim, start, length int) layout {
	out := l.clone()
	out.shape[dim], out.offset = length, l.offset+start*l.strides[dim]
	return out
}

func (l layout) selected(dim, index int) layout {
	out := l.narrowed(dim, index, 1)
	out.shape, out.strides = slices.Delete(out.shape, dim, dim+1), slices.Delete(out.strides, dim, dim+1)
	return out
}

// strideIn returns the stride along dimension d of a shape with dims dimensions that l is broadcast to.
func (l layout) strideIn(dims, d int) int {
	d -= dims - len(l.shape)
	if d < 0 || l.shape[d] == 1 {
		return 0
	}
	return l.strides[d]
}

// broadcast returns the shape that both a and b stretch to.
func broadcast(a, b []int) (shape []int, ok bool) {
	if len(a) < len(b) {
		a, b = b, a
	}
	shape = slices.Clone(a)
	for d, size := range b {
		switch joint := &shape[d+len(a)-len(b)]; {
		case *joint == 1:
			*joint = size
		case size != 1 && size != *joint:
			return nil, false
		}
	}
	return shape, true
}

func (e *Engine) expectStretches(from, to []int) {
	if joint, ok := broadcast(from, to); !ok || !slices.Equal(joint, to) {
		e.fail("shape %v does not broadcast to %v", from, to)
	}
}

// positions yields each element's place in the storage.
func (l layout) positions() iter.Seq[int] {
	return func(yield func(int) bool) {
		for i := range int(l.count()) {
			position := l.offset
			for d := len(l.shape) - 1; d >= 0; d-- {
				position += i % l.shape[d] * l.strides[d]
				i /= l.shape[d]
			}
			if !yield(position) {
				return
			}
		}
	}
}
