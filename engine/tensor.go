package engine

import (
	"slices"

	"github.com/gradtrace/gradtrace/engine/backend"
)

// DType is the type of a tensor's elements.
type DType uint8

// The element types. Int64 is for indices and labels: it has views and copies, but no arithmetic.
const (
	Float32 DType = iota
	Int64
)

func (d DType) String() string { return [...]string{"float32", "int64"}[d] }

func (d DType) size() int64 { return [...]int64{4, 8}[d] }

// Tensor is a strided array on the engine's device. The package's comment says how long it lives.
type Tensor struct {
	layout
	engine  *Engine
	dtype   DType
	storage *storage    // nil if sparse
	sparse  *sparseRows // set only on gradients

	refs         int
	temporary    bool // one of refs belongs to whoever takes it next
	serial       uint64
	older, newer *Tensor // the engine's list of live tensors

	leaf        bool    // RequireGrad was called
	gradFn      *node   // how it was computed
	grad        *Tensor // of a leaf
	accumulator *node   // of a leaf. It is not counted: the node holds the tensor.
	base        *Tensor // of a view
	viewVersion uint64  // the storage's version when gradFn was made for this view
	member      *member // of a parameter or buffer
}

// newTensor returns a temporary. A nil storage is for a sparse one.
func (e *Engine) newTensor(s *storage, dtype DType, l layout) *Tensor {
	e.tensors++
	t := &Tensor{layout: l, engine: e, dtype: dtype, storage: s, refs: 1, temporary: true, serial: e.tensors, older: e.newest}
	if s != nil {
		s.refs++
	}
	if e.newest != nil {
		e.newest.newer = t
	}
	e.newest = t
	e.temporaries = append(e.temporaries, t)
	return t
}

// maxElements keeps a size in bytes far from overflowing.
const maxElements = 1 << 56

func (e *Engine) checkShape(shape []int) {
	if len(shape) > backend.MaxDims {
		e.fail("shape %v has more than %d dimensions", shape, backend.MaxDims)
	}
	count := int64(1)
	for _, size := range shape {
		if size < 1 {
			e.fail("shape %v has a size below 1", shape)
		}
		if int64(size) > maxElements/count {
			e.fail("shape %v is too large", shape)
		}
		count *= int64(size)
	}
}

// empty returns a temporary whose values are not set.
func (e *Engine) empty(dtype DType, shape ...int) *Tensor {
	e.checkShape(shape)
	l := packedLayout(slices.Clone(shape))
	return e.newTensor(e.allocate(l.count()*dtype.size()), dtype, l)
}

// alias returns a temporary over t's storage that autograd knows nothing about.
func (t *Tensor) alias(l layout) *Tensor { return t.engine.newTensor(t.storage, t.dtype, l) }

func (t *Tensor) address() uint64 {
	return t.storage.block.Address + uint64(int64(t.offset)*t.dtype.size())
}

// claim returns t with a reference for the caller: the temporary one if t has it, or else a new one.
func (t *Tensor) claim() *Tensor {
	if !t.temporary {
		return t.retain()
	}
	t.temporary = false
	e := t.engine
	i := len(e.temporaries) - 1 // it is nearly always the newest
	for e.temporaries[i] != t {
		i--
	}
	e.temporaries = slices.Delete(e.temporaries, i, i+1)
	return t
}

func (t *Tensor) retain() *Tensor {
	t.refs++
	return t
}

// release drops a reference. A nil tensor has none.
func (t *Tensor) release() {
	if t == nil {
		return
	}
	if t.refs--; t.refs > 0 {
		return
	}
	e := t.engine
	if t.older != nil {
		t.older.newer = t.newer
	}
	if t.newer != nil {
		t.newer.older = t.older
	} else {
		e.newest = t.older
	}
	t.older, t.newer = nil, nil
	t.setGrad(nil)
	t.gradFn.release()
	t.base.release()
	if t.sparse != nil {
		t.sparse.indices.release()
		t.sparse.values.release()
	} else {
		e.releaseStorage(t.storage)
	}
	t.gradFn, t.base = nil, nil
}

// exclusive reports whether only the caller can see t's memory, and all of it is t's.
func (t *Tensor) exclusive() bool {
	return t.refs == 1 && t.sparse == nil && t.storage.refs == 1 && t.contiguous() &&
		t.storage.block.Requested == t.count()*t.dtype.size()
}

func (e *Engine) checkAlive(t *Tensor) {
	switch {
	case t == nil:
		e.fail("the tensor is nil")
	case t.refs == 0:
		e.fail("a tensor of shape %v was used after its release: a temporary serves one operation, so name it with Let to use it again", t.shape)
	case t.engine != e:
		e.fail("the tensor belongs to another engine")
	}
}

// expect fails unless all the tensors are dense and of this type.
func (e *Engine) expect(dtype DType, tensors ...*Tensor) {
	for _, t := range tensors {
		e.expectDense(t)
		if t.dtype != dtype {
			e.fail("want a tensor of %s, not %s", dtype, t.dtype)
		}
	}
}

func (e *Engine) expectDense(t *Tensor) {
	e.checkAlive(t)
	if t.sparse != nil {
		e.fail("the tensor is sparse: call Dense first")
	}
}

func (e *Engine) expectDims(t *Tensor, dims int, what string) {
	if len(t.shape) != dims {
		e.fail("want %s, not shape %v", what, t.shape)
	}
}

// Temporary gives t one more reference, which the next operation uses up. A function returns a tensor
// that it has named this way, so that it outlives the function's scope.
func (t *Tensor) Temporary() *Tensor {
	t.engine.checkAlive(t)
	if !t.temporary {
		t.temporary = true
		t.engine.temporaries = append(t.engine.temporaries, t.retain())
	}
	return t
}

// Discard uses up a temporary that no operation will take. It leaves a named tensor alone.
func (t *Tensor) Discard() {
	t.engine.checkAlive(t)
	t.claim().release()
}

// Shape returns the sizes of t's dimensions.
func (t *Tensor) Shape() []int { return slices.Clone(t.shape) }

// DType returns the type of t's elements.
func (t *Tensor) DType() DType { return t.dtype }

// dim resolves a dimension that may count from the end.
func (t *Tensor) dim(d int) int {
	if d < -len(t.shape) || d >= len(t.shape) {
		t.engine.fail("shape %v has no dimension %d", t.shape, d)
	}
	return (d + len(t.shape)) % len(t.shape)
}
