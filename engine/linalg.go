package engine

import (
	"slices"

	"github.com/gradtrace/gradtrace/engine/backend"
)

// matrix describes t to Gemm, packing it first if it lies neither by rows nor by columns.
func (e *Engine) matrix(t *Tensor) backend.Matrix {
	switch {
	case t.strides[1] == 1 && t.strides[0] >= t.shape[1]:
		return backend.Matrix{Address: t.address(), Stride: int64(t.strides[0])}
	case t.byColumns():
		return backend.Matrix{Address: t.address(), Stride: int64(t.strides[1]), Transposed: 1}
	}
	return backend.Matrix{Address: e.packed(t).address(), Stride: int64(t.shape[1])}
}

func (l layout) byColumns() bool { return l.strides[0] == 1 && l.strides[1] >= l.shape[0] }

// gemm writes or adds a·b to the contiguous out. It uses up a and b.
func (e *Engine) gemm(out, a, b *Tensor, accumulate bool) {
	defer e.begin("aten::mm", a, b).end()
	e.launch(&backend.Gemm{Out: out.address(), A: e.matrix(a), B: e.matrix(b),
		M: int64(a.shape[0]), N: int64(b.shape[1]), K: int64(a.shape[1]), Accumulate: backend.FlagOf(accumulate)})
}

// emptyProduct returns a temporary with the shape of a·b.
func (e *Engine) emptyProduct(a, b *Tensor) *Tensor {
	e.expect(Float32, a, b)
	if len(a.shape) != 2 || len(b.shape) != 2 || a.shape[1] != b.shape[0] {
		e.fail("shapes %v and %v are not matrices that can be multiplied", a.shape, b.shape)
	}
	return e.empty(Float32, a.shape[0], b.shape[1])
}

// MatMul returns the product of two matrices.
func (t *Tensor) MatMul(other *Tensor) *Tensor {
	e := t.engine
	defer e.begin("aten::mm", t, other).end()
	out := e.emptyProduct(t, other)
	e.gemm(out, t, other, false)
	if n := e.record("MmBackward0", out, t, other); n != nil {
		n.derive(factorDerivatives(n.saveFor(1, "self", t), n.saveFor(0, "mat2", other), other.byColumns()))
	}
	return out
}

// factorDerivatives gives the right factor a gradient laid out as itself. A layer's transposed weight
// thus gets one that is contiguous once transposed back, and that AccumulateGrad need not copy.
func factorDerivatives(left, right *savedTensor, rightByColumns bool) (derivative, derivative) {
	return func(grad *Tensor) *Tensor { return grad.MatMul(right.get().T()) },
		func(grad *Tensor) *Tensor {
			if rightByColumns {
				return grad.T().MatMul(left.get()).T()
			}
			return left.get().T().MatMul(grad)
		}
}

// Linear returns t·weightᵀ + bias for a matrix t. bias may be nil.
func (t *Tensor) Linear(weight, bias *Tensor) *Tensor {
	e := t.engine
	defer e.begin("aten::linear", t, weight, bias).end()
	e.checkAlive(weight)
	if bias == nil {
		return t.MatMul(weight.T())
	}
	transposed := e.hold(weight.T())
	e.expect(Float32, bias)
	out := e.emptyProduct(t, transposed)
	e.expectStretches(bias.shape, out.shape)
	e.gemm(e.copyInto(out, bias), t, transposed, true)
	if n := e.record("AddmmBackward0", out, bias, t, transposed); n != nil {
		left, right := factorDerivatives(n.saveFor(2, "mat1", t), n.saveFor(1, "mat2", transposed), transposed.byColumns())
		n.derive(identity, left, right)
	}
	return out
}

// SLogDet returns the sign of the determinant and the logarithm of its size, for each square matrix in
// t's last two dimensions. Both are temporaries: Discard the one that you do not need.
func (t *Tensor) SLogDet() (sign, logAbs *Tensor) {
	e := t.engine
	defer e.begin("aten::linalg_slogdet", t).end()
	e.expect(Float32, t)
	dims := len(t.shape)
	if dims < 2 || t.shape[dims-1] != t.shape[dims-2] {
		e.fail("want square matrices, not shape %v", t.shape)
	}
	batch := t.shape[:dims-2]
	factors := e.copyInto(e.hold(e.empty(Float32, t.shape...)), t)
	pivots := e.hold(e.empty(Int64, t.shape[:dims-1]...))
	sign, logAbs = e.empty(Float32, batch...), e.empty(Float32, batch...)
	count, size := product(batch), int64(t.shape[dims-1])
	e.launch(&backend.LU{Matrices: factors.address(), Pivots: pivots.address(), Sign: sign.address(), LogAbs: logAbs.address(), Batch: count, N: size})
	if n := e.record("LinalgSlogdetBackward0", logAbs, t); n != nil {
		matrices, savedFactors, savedPivots := n.save("A", t), n.save("LU", factors), n.save("pivots", pivots)
		n.save("sign", sign)
		n.derive(func(grad *Tensor) *Tensor {
			defer e.begin("aten::linalg_lu_solve").end()
			inverse := e.empty(Float32, matrices.get().shape...)
			e.launch(&backend.LUInverse{Out: inverse.address(), Matrices: savedFactors.get().address(), Pivots: savedPivots.get().address(), Batch: count, N: size})
			return inverse.Mul(grad.Reshape(slices.Concat(batch, []int{1, 1})...))
		})
	}
	return sign, logAbs
}
