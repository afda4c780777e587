package engine

import (
	"slices"

	"github.com/gradtrace/gradtrace/engine/backend"
)

// Sum adds t's elements along dims, or all of them if there are none.
func (t *Tensor) Sum(dims ...int) *Tensor { return t.reduction(false, false, dims) }

// SumKeepDims is Sum with the dimensions left in place, of size 1.
func (t *Tensor) SumKeepDims(dims ...int) *Tensor { return t.reduction(false, true, dims) }

// Mean averages t's elements along dims, or all of them if there are none.
func (t *Tensor) Mean(dims ...int) *Tensor { return t.reduction(true, false, dims) }

// MeanKeepDims is Mean with the dimensions left in place, of size 1.
func (t *Tensor) MeanKeepDims(dims ...int) *Tensor { return t.reduction(true, true, dims) }

func (t *Tensor) reduction(mean, keepDims bool, dims []int) *Tensor {
	operator, name, overload := "aten::sum", "SumBackward", "1"
	if mean {
		operator, name = "aten::mean", "MeanBackward"
	}
	if len(dims) == 0 {
		overload = "0"
	}
	e := t.engine
	defer e.begin(operator, t).end()
	e.expect(Float32, t)

	reduced := slices.Repeat([]bool{len(dims) == 0}, len(t.shape))
	for _, d := range dims {
		if reduced[t.dim(d)] {
			e.fail("dimensions %v name one twice", dims)
		}
		reduced[t.dim(d)] = true
	}
	whole, kept, shape := t.shape, slices.Clone(t.shape), []int{}
	for d := range whole {
		if reduced[d] {
			kept[d] = 1
		}
		if keepDims || !reduced[d] {
			shape = append(shape, kept[d])
		}
	}
	scale := 1.0
	if mean {
		scale = float64(product(kept)) / float64(t.count())
	}
	out := e.reduce(t, kept, shape, scale)
	if n := e.record(name+overload, out, t); n != nil {
		n.derive(func(grad *Tensor) *Tensor {
			spread := grad.Reshape(kept...).Expand(whole...)
			if mean {
				return spread.MulScalar(scale)
			}
			return spread
		})
	}
	return out
}

// reduce sums t down to the shape kept, and returns scale times that in the given shape.
// Each run of neighbouring dimensions takes one pass, from the innermost out.
func (e *Engine) reduce(t *Tensor, kept, shape []int, scale float64) *Tensor {
	in, sizes := e.packed(t), slices.Clone(t.shape)
	for {
		end := len(sizes)
		for end > 0 && sizes[end-1] == kept[end-1] {
			end--
		}
		start := end
		for start > 0 && kept[start-1] == 1 {
			start--
		}
		k := &backend.Reduce{In: in.address(), Outer: product(sizes[:start]), Length: product(sizes[start:end]), Inner: product(sizes[end:]), Scale: 1}
		copy(sizes[start:end], kept[start:end])
		if slices.Equal(sizes, kept) {
			out := e.empty(Float32, shape...)
			k.Out, k.Scale = out.address(), scale
			e.launch(k)
			return out
		}
		in = e.hold(e.empty(Float32, sizes...))
		k.Out = in.address()
		e.launch(k)
	}
}

// sumTo undoes broadcasting from shape. It returns t itself if there was none.
func (t *Tensor) sumTo(shape []int) *Tensor {
	if slices.Equal(t.shape, shape) {
		return t
	}
	defer t.engine.begin("aten::sum", t).end()
	return t.engine.reduce(t, append(slices.Repeat([]int{1}, len(t.shape)-len(shape)), shape...), shape, 1)
}

// sumOfSquares needs no temporary of t's size.
func (t *Tensor) sumOfSquares() float64 {
	e := t.engine
	defer e.begin("aten::linalg_vector_norm", t).end()
	in, out := e.packed(t), e.empty(Float32)
	e.launch(&backend.Reduce{Out: out.address(), In: in.address(), Outer: 1, Length: t.count(), Inner: 1, Squares: 1, Scale: 1})
	return out.Item()
}
