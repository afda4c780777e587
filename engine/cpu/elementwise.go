package cpu

import (
	"math"

	"github.com/gradtrace/gradtrace/engine/backend"
)

// runLength is how many elements of the innermost dimension mapElements takes at a time.
const runLength = 512

// mapElements works in runs. A strided operand's run is packed first, so that each Op needs only
// one loop, over contiguous slices.
func mapElements(k *backend.Map) {
	count := int64(1)
	for _, size := range k.Shape[:k.Dims] {
		count *= size
	}
	last := k.Dims - 1
	parallel(count, 1, func(from, to int64) {
		var packedOut, packedA, packedB [runLength]float32
		for from < to {
			var outAt, aAt, bAt int64
			for d, rest := last, from; rest > 0; d-- {
				i := rest % k.Shape[d]
				rest /= k.Shape[d]
				outAt, aAt, bAt = outAt+i*k.Out.Strides[d], aAt+i*k.A.Strides[d], bAt+i*k.B.Strides[d]
			}
			n := min(runLength, to-from, k.Shape[last]-from%k.Shape[last])
			from += n
			if k.Op == backend.OpCopyInt64 {
				copyStrided(strided[int64](&k.Out, outAt, last, n), k.Out.Strides[last], strided[int64](&k.A, aAt, last, n), k.A.Strides[last], n)
				continue
			}
			a, b := pack(packedA[:n], &k.A, aAt, last), pack(packedB[:n], &k.B, bAt, last)
			out := strided[float32](&k.Out, outAt, last, n)
			if k.Out.Strides[last] == 1 {
				apply(k, out, a, b)
			} else {
				apply(k, packedOut[:n], a, b)
				copyStrided(out, k.Out.Strides[last], packedOut[:n], 1, n)
			}
		}
	})
}

// strided returns the memory that n elements along dim span.
func strided[T any](o *backend.Operand, offset, dim, n int64) []T {
	return at[T](o.Address, offset+(n-1)*o.Strides[dim]+1)[offset:]
}

func pack(scratch []float32, o *backend.Operand, offset, dim int64) []float32 {
	if o.Address == 0 {
		return scratch
	}
	n := int64(len(scratch))
	run := strided[float32](o, offset, dim, n)
	if o.Strides[dim] == 1 {
		return run
	}
	copyStrided(scratch, 1, run, o.Strides[dim], n)
	return scratch
}

func copyStrided[T any](to []T, toStride int64, from []T, fromStride, n int64) {
	for i := range n {
		to[i*toStride] = from[i*fromStride]
	}
}

func apply(k *backend.Map, out, a, b []float32) {
	alpha, beta := float32(k.Alpha), float32(k.Beta)
	a, b = a[:len(out)], b[:len(out)]
	switch k.Op {
	case backend.OpFill:
		for i := range out {
			out[i] = alpha
		}
	case backend.OpCopy, backend.OpCopyInt64:
		copy(out, a)
	case backend.OpAffine:
		for i := range out {
			out[i] = alpha*a[i] + beta
		}
	case backend.OpPow:
		for i := range out {
			out[i] = pow(a[i], alpha)
		}
	case backend.OpClampMin:
		for i := range out {
			out[i] = max(a[i], alpha)
		}
	case backend.OpExp:
		through(math.Exp, out, a)
	case backend.OpLog:
		through(math.Log, out, a)
	case backend.OpSqrt:
		through(math.Sqrt, out, a)
	case backend.OpTanh:
		through(math.Tanh, out, a)
	case backend.OpSigmoid:
		through(func(x float64) float64 { return 1 / (1 + math.Exp(-x)) }, out, a)
	case backend.OpAdd:
		for i := range out {
			out[i] = a[i] + alpha*b[i]
		}
	case backend.OpMul:
		for i := range out {
			out[i] = a[i] * b[i]
		}
	case backend.OpDiv:
		for i := range out {
			out[i] = a[i] / b[i]
		}
	case backend.OpReLUGrad:
		for i := range out {
			out[i] = unless(b[i] <= 0, a[i])
		}
	case backend.OpClampGrad:
		for i := range out {
			out[i] = unless(!(b[i] >= alpha), a[i]) // NaN passes nothing
		}
	case backend.OpPowGrad:
		for i := range out {
			out[i] = a[i] * alpha * pow(b[i], alpha-1)
		}
	case backend.OpSqrtGrad:
		for i := range out {
			out[i] = a[i] / (2 * b[i])
		}
	case backend.OpTanhGrad:
		for i := range out {
			out[i] = a[i] * (1 - b[i]*b[i])
		}
	case backend.OpSigmoidGrad:
		for i := range out {
			out[i] = a[i] * b[i] * (1 - b[i])
		}
	}
}

func through(f func(float64) float64, out, in []float32) {
	for i, x := range in {
		out[i] = float32(f(float64(x)))
	}
}

// unless chooses between integers, which needs no branch: half of a ReLU's branches would be mispredicted.
func unless(zero bool, x float32) float32 {
	bits := math.Float32bits(x)
	if zero {
		bits = 0
	}
	return math.Float32frombits(bits)
}

func pow(x, exponent float32) float32 {
	switch exponent {
	case 1:
		return x
	case 2:
		return x * x
	}
	return float32(math.Pow(float64(x), float64(exponent)))
}

// random hashes the element's number with SplitMix64, and takes two 24-bit fractions from the result.
func random(k *backend.Random) {
	out, scale, shift := floats(k.Out, k.Count), float32(k.Scale), float32(k.Shift)
	parallel(k.Count, 1, func(from, to int64) {
		for i := from; i < to; i++ {
			z := uint64(k.Seed) + uint64(i)*0x9e3779b97f4a7c15
			z = (z ^ z>>30) * 0xbf58476d1ce4e5b9
			z = (z ^ z>>27) * 0x94d049bb133111eb
			z ^= z >> 31
			r := float32(int32(z>>40)) / (1 << 24)
			if k.Normal != 0 { // Box and Muller's transform
				turn := float64(z&0xffffff) / (1 << 24)
				r = float32(math.Sqrt(-2*math.Log(1-float64(r))) * math.Cos(2*math.Pi*turn))
			}
			out[i] = scale*r + shift
		}
	})
}

func adam(k *backend.Adam) {
	weights, grad := floats(k.Weights, k.Count), floats(k.Grad, k.Count)
	mean, square := floats(k.Mean, k.Count), floats(k.Square, k.Count)
	rate1, rate2 := float32(1-k.Beta1), float32(1-k.Beta2)
	stepSize, correction, epsilon := float32(k.StepSize), float32(k.Correction), float32(k.Epsilon)
	parallel(k.Count, 4, func(from, to int64) {
		for i := from; i < to; i++ {
			mean[i] += rate1 * (grad[i] - mean[i])
			square[i] += rate2 * (grad[i]*grad[i] - square[i])
			weights[i] -= stepSize * mean[i] / (float32(math.Sqrt(float64(square[i])))/correction + epsilon)
		}
	})
}
