package engine

import (
	"slices"

	"github.com/gradtrace/gradtrace/engine/backend"
)

// window checks a square that slides over images [batch, channels, height, width].
func (e *Engine) window(images *Tensor, size, stride, padding int) backend.Window {
	e.expect(Float32, images)
	e.expectDims(images, 4, "images [batch, channels, height, width]")
	height, width := images.shape[2]+2*padding, images.shape[3]+2*padding
	if size < 1 || stride < 1 || padding < 0 || size > min(height, width) {
		e.fail("a window of size %d, stride %d and padding %d does not fit shape %v", size, stride, padding, images.shape)
	}
	return backend.Window{
		Batch: int64(images.shape[0]), Channels: int64(images.shape[1]), Height: int64(images.shape[2]), Width: int64(images.shape[3]),
		Size: int64(size), Stride: int64(stride), Padding: int64(padding),
		OutHeight: int64((height-size)/stride + 1), OutWidth: int64((width-size)/stride + 1),
	}
}

// workspace bounds a convolution's unfolded columns, in bytes, unless one image alone needs more.
const workspace = 4 << 20

// convolution multiplies the filters by the unfolded images, a few images at a time.
type convolution struct {
	engine  *Engine
	window  backend.Window
	filters int
}

// chunk is a run of images, with scratch matrices that have a column for each of their windows.
type chunk struct {
	convolution
	first, images    int
	columns, results *Tensor // [channels·size·size, windows] and [filters, windows]
}

func (c convolution) eachChunk(visit func(chunk)) {
	e, w := c.engine, c.window
	depth, windows := int(w.Channels*w.Size*w.Size), int(w.OutHeight*w.OutWidth)
	most := min(int(w.Batch), max(1, workspace/4/(depth*windows)))
	columns, results := e.hold(e.empty(Float32, depth, most*windows)), e.hold(e.empty(Float32, c.filters, most*windows))
	for first := 0; first < int(w.Batch); first += most {
		images := min(most, int(w.Batch)-first)
		c.window.Batch = int64(images)
		visit(chunk{c, first, images,
			e.hold(columns.alias(columns.reshaped(depth, images*windows))), e.hold(results.alias(results.reshaped(c.filters, images*windows)))})
	}
}

// part returns this chunk's images of a whole batch.
func (c chunk) part(batch *Tensor) *Tensor {
	return c.engine.hold(batch.alias(batch.narrowed(0, c.first, c.images)))
}

// resultImages returns the results as [images, filters, height, width].
func (c chunk) resultImages() *Tensor {
	l := c.results.reshaped(c.filters, c.images, int(c.window.OutHeight), int(c.window.OutWidth))
	return c.engine.hold(c.results.alias(l.transposed(0, 1)))
}

func (c chunk) unfolding(batch *Tensor) *backend.Unfold {
	return &backend.Unfold{Columns: c.columns.address(), Images: c.part(batch).address(), Window: c.window}
}

// flat returns contiguous filters as a temporary matrix.
func (c chunk) flat(filters *Tensor) *Tensor {
	return filters.alias(filters.reshaped(c.filters, c.columns.shape[0]))
}

// Conv2d slides square filters [filters, channels, size, size] over t [batch, channels, height, width].
// bias may be nil.
func (t *Tensor) Conv2d(weight, bias *Tensor, stride, padding int) *Tensor {
	e := t.engine
	defer e.begin("aten::conv2d", t, weight, bias).end()
	e.expect(Float32, weight)
	e.expectDims(weight, 4, "filters [filters, channels, size, size]")
	conv := convolution{e, e.window(t, weight.shape[2], stride, padding), weight.shape[0]}
	if weight.shape[1] != t.shape[1] || weight.shape[2] != weight.shape[3] {
		e.fail("want square filters with the channels of shape %v, not shape %v", t.shape, weight.shape)
	}
	if bias != nil {
		e.expectVector(conv.filters, bias)
	}
	out := e.empty(Float32, t.shape[0], conv.filters, int(conv.window.OutHeight), int(conv.window.OutWidth))
	images, filters := e.packed(t), e.packed(weight)
	conv.eachChunk(func(c chunk) {
		e.launch(c.unfolding(images))
		e.gemm(c.results, c.flat(filters), c.columns, false)
		e.copyInto(c.part(out), c.resultImages())
	})
	if bias != nil {
		perFilter := e.hold(bias.alias(layout{[]int{conv.filters, 1, 1}, []int{bias.strides[0], 0, 0}, bias.offset}))
		e.apply(formula{op: backend.OpAdd, alpha: 1}, out, out, perFilter)
	}
	if n := e.record("ConvolutionBackward0", out, t, weight, bias); n != nil {
		input, savedWeight := n.save("input", t), n.save("weight", weight)
		n.backward = func(grad *Tensor) []*Tensor {
			return e.holdAll(conv.backward(n, grad, input.get(), savedWeight.get()))
		}
	}
	return out
}

func (c convolution) backward(n *node, grad, input, weight *Tensor) []*Tensor {
	e := c.engine
	defer e.begin("aten::convolution_backward").end()
	var inputGrad, weightGrad, biasGrad *Tensor
	if n.needs(0) {
		inputGrad = e.empty(Float32, input.shape...)
	}
	if n.needs(1) {
		weightGrad = e.empty(Float32, weight.shape...)
	}
	if n.needs(2) {
		biasGrad = grad.Sum(0, 2, 3)
	}
	images, filters := e.packed(input), e.packed(weight)
	c.eachChunk(func(c chunk) {
		e.copyInto(c.resultImages(), c.part(grad))
		if weightGrad != nil {
			e.launch(c.unfolding(images))
			e.gemm(weightGrad, c.results, c.columns.T(), c.first > 0)
		}
		if inputGrad != nil {
			e.gemm(c.columns, c.flat(filters).T(), c.results, false)
			e.launch((*backend.Fold)(c.unfolding(inputGrad)))
		}
	})
	return []*Tensor{inputGrad, weightGrad, biasGrad}
}

func (e *Engine) holdAll(tensors []*Tensor) []*Tensor {
	for _, t := range tensors {
		if t != nil {
			e.hold(t)
		}
	}
	return tensors
}

func (e *Engine) expectVector(length int, tensors ...*Tensor) {
	e.expect(Float32, tensors...)
	for _, t := range tensors {
		if !slices.Equal(t.shape, []int{length}) {
			e.fail("want shape [%d], not %v", length, t.shape)
		}
	}
}
