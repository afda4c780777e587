package engine

import "github.com/gradtrace/gradtrace/engine/backend"

// Copy sets t to from, broadcast. It uses up temporaries on both sides, so that
// x.Select(0, i).Copy(row) is Python's x[i] = row.
func (t *Tensor) Copy(from *Tensor) {
	e := t.engine
	defer e.begin("aten::copy_", t, from).end()
	e.expect(t.dtype, t, from)
	t.overwrite("CopyBackwards", from, func() { e.copyInto(t, from) }, func(n *node) { n.derive(zerosLike, identity) })
}

// Fill sets every element of t to value. Like Copy, it uses up a temporary.
func (t *Tensor) Fill(value float64) {
	e := t.engine
	defer e.begin("aten::fill_", t).end()
	e.expect(Float32, t)
	t.overwrite("FillBackward2", nil, func() { e.apply(formula{op: backend.OpFill, alpha: value}, t, nil, nil) },
		func(n *node) { n.derive(zerosLike) })
}

func zerosLike(grad *Tensor) *Tensor { return grad.engine.Zeros(grad.shape...) }

// AddInPlace adds other to t. It returns t, which stays a temporary if it was one.
func (t *Tensor) AddInPlace(other *Tensor) *Tensor {
	return t.update("aten::add_", other, func(e *Engine) {
		e.expect(Float32, other)
		t.overwrite("AddBackward0", other, func() { e.apply(formula{op: backend.OpAdd, alpha: 1}, t, t, other) },
			func(n *node) { n.derive(identity, identity) })
	})
}

// MulInPlace multiplies t by other, and returns t as AddInPlace does.
func (t *Tensor) MulInPlace(other *Tensor) *Tensor {
	return t.update("aten::mul_", other, func(e *Engine) {
		e.expect(Float32, other)
		original, factor := t, other
		if e.tracks(other) {
			original = e.hold(t.Detach().Clone())
		}
		if e.tracks(t) && other.storage == t.storage {
			factor = e.hold(other.Detach().Clone())
		}
		t.overwrite("MulBackward0", other, func() { e.apply(formula{op: backend.OpMul}, t, t, other) },
			func(n *node) { n.deriveProduct(original, factor) })
	})
}

// ReLUInPlace sets t's negative elements to zero, and returns t as AddInPlace does.
func (t *Tensor) ReLUInPlace() *Tensor {
	return t.update("aten::relu_", nil, func(e *Engine) {
		t.overwrite(relu.node, nil, func() { e.apply(relu.forward, t, t, nil) }, func(n *node) { n.deriveFunction(relu, t) })
	})
}

// update runs an operation that returns its receiver.
func (t *Tensor) update(operator string, other *Tensor, run func(*Engine)) *Tensor {
	wasTemporary := t.temporary
	defer t.engine.begin(operator, t, other).end()
	t.engine.expect(Float32, t)
	run(t.engine)
	if wasTemporary {
		return t.Temporary()
	}
	return t
}

// overwrite checks that t may be written, calls write, and moves t's history on to a new node,
// which define completes. If t is a view, the node is a CopySlices and belongs to its base.
func (t *Tensor) overwrite(name string, other *Tensor, write func(), define func(*node)) {
	e, root := t.engine, t.root()
	if !e.noGrad && root.leaf {
		e.fail("a leaf that requires a gradient, or a view of one, cannot be modified in place outside NoGrad")
	}
	if t.repeats() != nil {
		e.fail("several elements of the tensor share memory: Clone it first")
	}
	if other != nil {
		e.expectStretches(other.shape, t.shape)
		if overlap(t, other) {
			e.fail("the input overlaps the tensor that is written: Clone it first")
		}
	}
	write()
	if t.base != nil {
		name = "CopySlices"
	}
	n := e.record(name, root, root, other)
	t.storage.version++
	if n == nil {
		return
	}
	define(n)
	if t.base != nil {
		n.restrictTo(root.layout, t.layout)
	}
}

// overlap reports whether writing a could change an element of b before it is read.
func overlap(a, b *Tensor) bool {
	if a.storage != b.storage || a.equal(b.layout) || a.offset >= b.offset+b.span() || b.offset >= a.offset+a.span() {
		return false
	}
	written := map[int]bool{} // the spans interleave, as two columns do, so only the elements can tell
	for position := range a.positions() {
		written[position] = true
	}
	for position := range b.positions() {
		if written[position] {
			return true
		}
	}
	return false
}

// restrictTo turns the node of a write to part of whole into CopySlices: the gradient passes through
// unchanged, except in that part.
func (n *node) restrictTo(whole, part layout) {
	e, inner := n.engine, n.backward
	n.backward = func(grad *Tensor) []*Tensor {
		all, written := e.zerosAround(whole, part)
		e.copyInto(e.hold(all), grad)
		grads := inner(e.hold(written.Clone()))
		if n.needs(0) {
			e.copyInto(written, grads[0])
			grads[0] = all
		}
		return grads
	}
}
