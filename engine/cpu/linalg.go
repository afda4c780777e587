package cpu

import (
	"math"

	"gonum.org/v1/gonum/blas"
	"gonum.org/v1/gonum/blas/gonum"

	"github.com/gradtrace/gradtrace/engine/backend"
)

func gemm(k *backend.Gemm) {
	transposeA, a := operand(k.A, k.M, k.K)
	transposeB, b := operand(k.B, k.K, k.N)
	gonum.Implementation{}.Sgemm(transposeA, transposeB, int(k.M), int(k.N), int(k.K),
		1, a, int(k.A.Stride), b, int(k.B.Stride), float32(k.Accumulate), floats(k.Out, k.M*k.N), int(k.N))
}

func operand(m backend.Matrix, rows, columns int64) (blas.Transpose, []float32) {
	if m.Transposed != 0 {
		return blas.Trans, floats(m.Address, (columns-1)*m.Stride+rows)
	}
	return blas.NoTrans, floats(m.Address, (rows-1)*m.Stride+columns)
}

// factor is Gaussian elimination. gonum's LAPACK has only float64.
func factor(k *backend.LU) {
	n := k.N
	each(k.Batch, n*n*n, func(item int64) {
		a, pivots := row(floats(k.Matrices, k.Batch*n*n), item, n*n), row(at[int64](k.Pivots, k.Batch*n), item, n)
		sign, logAbs := float32(1), 0.0
		for c := range n {
			best := c
			for r := c + 1; r < n; r++ {
				if math.Abs(float64(a[r*n+c])) > math.Abs(float64(a[best*n+c])) {
					best = r
				}
			}
			pivots[c] = best
			if best != c {
				sign = -sign
				for j := range n {
					a[c*n+j], a[best*n+j] = a[best*n+j], a[c*n+j]
				}
			}
			pivot := a[c*n+c]
			logAbs += math.Log(math.Abs(float64(pivot)))
			if pivot == 0 {
				sign = 0
				continue
			}
			if pivot < 0 {
				sign = -sign
			}
			for r := c + 1; r < n; r++ {
				a[r*n+c] /= pivot
				for j := c + 1; j < n; j++ {
					a[r*n+j] -= a[r*n+c] * a[c*n+j]
				}
			}
		}
		floats(k.Sign, k.Batch)[item], floats(k.LogAbs, k.Batch)[item] = sign, float32(logAbs)
	})
}

// invert solves for one unit vector at a time. Solution j is row j of the transposed inverse.
func invert(k *backend.LUInverse) {
	n := k.N
	each(k.Batch*n, n*n, func(item int64) {
		a, x := row(floats(k.Matrices, k.Batch*n*n), item/n, n*n), row(floats(k.Out, k.Batch*n*n), item, n)
		clear(x)
		x[item%n] = 1
		for r, pivot := range row(at[int64](k.Pivots, k.Batch*n), item/n, n) {
			x[r], x[pivot] = x[pivot], x[r]
		}
		for r := range n {
			for j := range r {
				x[r] -= a[r*n+j] * x[j]
			}
		}
		for r := n - 1; r >= 0; r-- {
			for j := r + 1; j < n; j++ {
				x[r] -= a[r*n+j] * x[j]
			}
			x[r] /= a[r*n+r]
		}
	})
}
