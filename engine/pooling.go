package engine

import "github.com/gradtrace/gradtrace/engine/backend"

func (e *Engine) poolWindow(images *Tensor, size, stride, padding int) (w backend.Window, pooled []int) {
	w = e.window(images, size, stride, padding)
	if padding > size/2 {
		e.fail("padding %d is more than half of the window's size %d", padding, size)
	}
	return w, []int{images.shape[0], images.shape[1], int(w.OutHeight), int(w.OutWidth)}
}

// MaxPool2d takes the largest pixel of each square window of t [batch, channels, height, width].
func (t *Tensor) MaxPool2d(size, stride, padding int) *Tensor {
	e := t.engine
	defer e.begin("aten::max_pool2d", t).end()
	w, shape := e.poolWindow(t, size, stride, padding)
	out, indices := e.empty(Float32, shape...), e.hold(e.empty(Int64, shape...))
	e.launch(&backend.MaxPool{Pooled: out.address(), Indices: indices.address(), Images: e.packed(t).address(), Window: w})
	if n := e.record("MaxPool2DWithIndicesBackward0", out, t); n != nil {
		self, chosen := n.save("self", t), n.save("result1", indices)
		n.derive(func(grad *Tensor) *Tensor {
			defer e.begin("aten::max_pool2d_with_indices_backward").end()
			images := e.empty(Float32, self.get().shape...)
			e.launch(&backend.MaxPoolGrad{Pooled: e.packed(grad).address(), Indices: chosen.get().address(), Images: images.address(), Window: w})
			return images
		})
	}
	return out
}

// AvgPool2d averages each square window of t [batch, channels, height, width]. Padding counts as zeros.
func (t *Tensor) AvgPool2d(size, stride, padding int) *Tensor {
	e := t.engine
	defer e.begin("aten::avg_pool2d", t).end()
	w, shape := e.poolWindow(t, size, stride, padding)
	// With every plane as an image of its own, a window is one column of the unfolded matrix.
	w.Batch, w.Channels = w.Batch*w.Channels, 1
	unfolded, share := append([]int{size * size}, shape...), 1/float64(size*size)
	columns := e.hold(e.empty(Float32, unfolded...))
	e.launch(&backend.Unfold{Columns: columns.address(), Images: e.packed(t).address(), Window: w})
	out := e.reduce(columns, append([]int{1}, shape...), shape, share)
	if n := e.record("AvgPool2DBackward0", out, t); n != nil {
		self := n.save("self", t)
		n.derive(func(grad *Tensor) *Tensor {
			defer e.begin("aten::avg_pool2d_backward").end()
			shares, images := e.hold(grad.Expand(unfolded...).MulScalar(share)), e.empty(Float32, self.get().shape...)
			e.launch(&backend.Fold{Columns: shares.address(), Images: images.address(), Window: w})
			return images
		})
	}
	return out
}
