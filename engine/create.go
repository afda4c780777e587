package engine

import (
	"unsafe"

	"github.com/gradtrace/gradtrace/engine/backend"
)

// Zeros returns a float32 tensor of zeros. With no shape it is a scalar.
func (e *Engine) Zeros(shape ...int) *Tensor {
	defer e.begin("aten::zeros").end()
	return e.Full(0, shape...)
}

// Full returns a float32 tensor whose every element is value.
func (e *Engine) Full(value float64, shape ...int) *Tensor {
	defer e.begin("aten::full").end()
	return e.apply(formula{op: backend.OpFill, alpha: value}, e.empty(Float32, shape...), nil, nil)
}

// Uniform returns random values between low and high.
func (e *Engine) Uniform(low, high float64, shape ...int) *Tensor {
	defer e.begin("aten::uniform_").end()
	return e.draw(backend.Random{Scale: high - low, Shift: low}, shape)
}

// Normal returns normally distributed values.
func (e *Engine) Normal(mean, deviation float64, shape ...int) *Tensor {
	defer e.begin("aten::normal_").end()
	return e.draw(backend.Random{Normal: 1, Scale: deviation, Shift: mean}, shape)
}

func (e *Engine) draw(kernel backend.Random, shape []int) *Tensor {
	out := e.empty(Float32, shape...)
	kernel.Out, kernel.Count, kernel.Seed = out.address(), out.count(), e.random.Int64()
	e.launch(&kernel)
	return out
}

// RandInt returns random int64 values from 0 up to, but not including, limit.
func (e *Engine) RandInt(limit int, shape ...int) *Tensor {
	defer e.begin("aten::randint").end()
	if limit < 1 {
		e.fail("the limit must be positive, not %d", limit)
	}
	e.checkShape(shape)
	values := make([]int64, product(shape))
	for i := range values {
		values[i] = e.random.Int64N(int64(limit))
	}
	return e.FromInts(values, shape...)
}

// FromFloats copies values, given row by row, into a new tensor.
func (e *Engine) FromFloats(values []float32, shape ...int) *Tensor {
	return upload(e, Float32, values, shape)
}

// FromInts is FromFloats for int64.
func (e *Engine) FromInts(values []int64, shape ...int) *Tensor {
	return upload(e, Int64, values, shape)
}

// Floats returns a copy of t's values, row by row.
func (t *Tensor) Floats() []float32 { return download[float32](t, Float32) }

// Ints is Floats for int64.
func (t *Tensor) Ints() []int64 { return download[int64](t, Int64) }

// Item returns the value of a float32 tensor that has one element.
func (t *Tensor) Item() float64 {
	defer t.engine.begin("aten::item", t).end()
	if t.count() != 1 {
		t.engine.fail("want one element, not shape %v", t.shape)
	}
	return float64(t.Floats()[0])
}

func upload[T float32 | int64](e *Engine, dtype DType, values []T, shape []int) *Tensor {
	defer e.begin("aten::to").end()
	if int64(len(values)) != product(shape) {
		e.fail("%d values do not fill shape %v", len(values), shape)
	}
	out := e.empty(dtype, shape...)
	e.check(e.backend.Upload(out.address(), bytesOf(values)))
	return out
}

func download[T float32 | int64](t *Tensor, dtype DType) []T {
	e := t.engine
	defer e.begin("aten::to", t).end()
	e.expect(dtype, t)
	values := make([]T, t.count())
	e.check(e.backend.Download(bytesOf(values), e.packed(t).address()))
	return values
}

func bytesOf[T float32 | int64](values []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(&values[0])), len(values)*int(unsafe.Sizeof(values[0])))
}
