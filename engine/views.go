package engine

import "slices"

// view returns t seen through l. It keeps t's base alive, through which a write in place reaches the graph.
func (t *Tensor) view(name string, l layout, d derivative) *Tensor {
	e := t.engine
	e.expectDense(t)
	out := t.alias(l)
	if e.noGrad {
		return out
	}
	out.base = t.root().retain()
	if n := e.record(name, out, t); n != nil {
		n.derive(d)
	}
	return out
}

func (t *Tensor) root() *Tensor {
	if t.base != nil {
		return t.base
	}
	return t
}

// View returns a contiguous t in another shape, of which one size may be -1 for whatever fits.
func (t *Tensor) View(shape ...int) *Tensor {
	e := t.engine
	defer e.begin("aten::view", t).end()
	sizes := slices.Clone(shape)
	if free := slices.Index(sizes, -1); free >= 0 {
		sizes[free] = 1
		e.checkShape(sizes)
		sizes[free] = int(max(1, t.count()/product(sizes)))
	}
	e.checkShape(sizes)
	if product(sizes) != t.count() {
		e.fail("shape %v does not fit %v", shape, t.shape)
	}
	if !t.contiguous() {
		e.fail("the tensor is not contiguous: use Reshape")
	}
	from := t.shape
	return t.view("ViewBackward0", t.reshaped(sizes...), func(grad *Tensor) *Tensor { return grad.Reshape(from...) })
}

// Reshape is View, of a copy if t is not contiguous.
func (t *Tensor) Reshape(shape ...int) *Tensor {
	defer t.engine.begin("aten::reshape", t).end()
	if t.contiguous() {
		return t.View(shape...)
	}
	return t.Clone().View(shape...)
}

// T returns a view of a matrix's transpose.
func (t *Tensor) T() *Tensor {
	defer t.engine.begin("aten::t", t).end()
	t.engine.expectDims(t, 2, "a matrix")
	return t.view("TBackward0", t.transposed(0, 1), (*Tensor).T)
}

// Transpose returns a view with two dimensions swapped. Here and elsewhere, -1 is the last dimension.
func (t *Tensor) Transpose(a, b int) *Tensor {
	defer t.engine.begin("aten::transpose", t).end()
	return t.view("TransposeBackward0", t.transposed(t.dim(a), t.dim(b)), func(grad *Tensor) *Tensor { return grad.Transpose(a, b) })
}

// Expand returns a view of t broadcast to shape.
func (t *Tensor) Expand(shape ...int) *Tensor {
	defer t.engine.begin("aten::expand", t).end()
	t.engine.checkShape(shape)
	t.engine.expectStretches(t.shape, shape)
	l := layout{slices.Clone(shape), make([]int, len(shape)), t.offset}
	for d := range shape {
		l.strides[d] = t.strideIn(len(shape), d)
	}
	return t.view("ExpandBackward0", l, identity)
}

// Select returns a view of t at one index of dim, without that dimension.
func (t *Tensor) Select(dim, index int) *Tensor {
	defer t.engine.begin("aten::select", t).end()
	dim = t.rangeIn(dim, index, 1)
	whole := packedLayout(t.shape)
	return t.view("SelectBackward0", t.selected(dim, index), spread(whole, whole.selected(dim, index)))
}

// Narrow returns a view of length indices of dim, from start.
func (t *Tensor) Narrow(dim, start, length int) *Tensor {
	defer t.engine.begin("aten::narrow", t).end()
	dim = t.rangeIn(dim, start, length)
	whole := packedLayout(t.shape)
	return t.view("SliceBackward0", t.narrowed(dim, start, length), spread(whole, whole.narrowed(dim, start, length)))
}

func (t *Tensor) rangeIn(dim, start, length int) int {
	dim = t.dim(dim)
	if start < 0 || length < 1 || length > t.shape[dim]-start {
		t.engine.fail("%d indices from %d are out of range for dimension %d of shape %v", length, start, dim, t.shape)
	}
	return dim
}

// spread is the derivative of taking part of whole: the gradient goes to the same part of zeros.
func spread(whole, part layout) derivative {
	return func(grad *Tensor) *Tensor {
		e := grad.engine
		defer e.begin("aten::as_strided_backward").end()
		if repeats := part.repeats(); repeats != nil {
			grad = e.hold(grad.SumKeepDims(repeats...))
		}
		out, target := e.zerosAround(whole, layout{grad.shape, part.strides, part.offset})
		e.copyInto(target, grad)
		return out
	}
}

// zerosAround returns a temporary of zeros laid out as whole, and a held alias of its part.
func (e *Engine) zerosAround(whole, part layout) (all, inner *Tensor) {
	if whole.repeats() != nil {
		e.fail("a view's base has elements that share memory: Clone it before writing in place")
	}
	memory := e.hold(e.Zeros(whole.span()))
	part.offset -= whole.offset
	whole.offset = 0
	return memory.alias(whole), e.hold(memory.alias(part))
}

// refreshView brings a view's node up to date. After a write in place, its values come from whatever
// its base has become.
func (t *Tensor) refreshView() {
	if t.base != nil && t.base.RequiresGrad() && (t.gradFn == nil || t.viewVersion != t.storage.version) {
		t.engine.attach("AsStridedBackward0", t, t.base).derive(spread(t.base.layout, t.layout))
	}
}
