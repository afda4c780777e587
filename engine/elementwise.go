package engine

import "github.com/gradtrace/gradtrace/engine/backend"

// formula is a function of up to two elements, with its scalars.
type formula struct {
	op          backend.Op
	alpha, beta float64
}

// apply writes f of a and b, which broadcast to out or are nil, into out. It uses nothing up.
func (e *Engine) apply(f formula, out, a, b *Tensor) *Tensor {
	k := &backend.Map{Op: f.op, Alpha: f.alpha, Beta: f.beta}
	tensors, operands := [...]*Tensor{out, a, b}, [...]*backend.Operand{&k.Out, &k.A, &k.B}
	for d, size := range out.shape {
		if size == 1 {
			continue
		}
		// A dimension merges into the one before it if every operand runs on from one to the other.
		var strides [len(tensors)]int64
		merges := k.Dims > 0
		for i, t := range tensors {
			if t != nil {
				strides[i] = int64(t.strideIn(len(out.shape), d))
				merges = merges && operands[i].Strides[k.Dims-1] == strides[i]*int64(size)
			}
		}
		if !merges {
			k.Shape[k.Dims] = 1
			k.Dims++
		}
		k.Shape[k.Dims-1] *= int64(size)
		for i, operand := range operands {
			operand.Strides[k.Dims-1] = strides[i]
		}
	}
	if k.Dims == 0 {
		k.Dims, k.Shape[0] = 1, 1
	}
	for i, t := range tensors {
		if t != nil {
			operands[i].Address = t.address()
		}
	}
	e.launch(k)
	return out
}

// copyInto copies from, broadcast if need be, into to. It uses nothing up.
func (e *Engine) copyInto(to, from *Tensor) *Tensor {
	if to.dtype == Int64 {
		return e.apply(formula{op: backend.OpCopyInt64}, to, from, nil)
	}
	return e.apply(formula{op: backend.OpCopy}, to, from, nil)
}

// packed returns t if it is contiguous, or else a contiguous copy that the running operation holds.
func (e *Engine) packed(t *Tensor) *Tensor {
	if t.contiguous() {
		return t
	}
	return e.copyInto(e.hold(e.empty(t.dtype, t.shape...)), t)
}

func (t *Tensor) unary(f formula) *Tensor {
	t.engine.expect(Float32, t)
	return t.engine.apply(f, t.engine.empty(Float32, t.shape...), t, nil)
}

func (t *Tensor) binary(f formula, other *Tensor) *Tensor {
	e := t.engine
	e.expect(Float32, t, other)
	shape, ok := broadcast(t.shape, other.shape)
	if !ok {
		e.fail("shapes %v and %v do not broadcast", t.shape, other.shape)
	}
	return e.apply(f, e.empty(Float32, shape...), t, other)
}

func identity(grad *Tensor) *Tensor { return grad }

// Add returns t + other. Like all functions of two tensors, it broadcasts.
func (t *Tensor) Add(other *Tensor) *Tensor {
	defer t.engine.begin("aten::add", t, other).end()
	out := t.binary(formula{op: backend.OpAdd, alpha: 1}, other)
	if n := t.engine.record("AddBackward0", out, t, other); n != nil {
		n.derive(identity, identity)
	}
	return out
}

// Sub returns t - other.
func (t *Tensor) Sub(other *Tensor) *Tensor {
	defer t.engine.begin("aten::sub", t, other).end()
	out := t.binary(formula{op: backend.OpAdd, alpha: -1}, other)
	if n := t.engine.record("SubBackward0", out, t, other); n != nil {
		n.derive(identity, (*Tensor).Neg)
	}
	return out
}

// Mul returns t × other.
func (t *Tensor) Mul(other *Tensor) *Tensor {
	defer t.engine.begin("aten::mul", t, other).end()
	out := t.binary(formula{op: backend.OpMul}, other)
	if n := t.engine.record("MulBackward0", out, t, other); n != nil {
		n.deriveProduct(t, other)
	}
	return out
}

func (n *node) deriveProduct(self, other *Tensor) {
	a, b := n.saveFor(1, "self", self), n.saveFor(0, "other", other)
	n.derive(func(grad *Tensor) *Tensor { return grad.Mul(b.get()) }, func(grad *Tensor) *Tensor { return grad.Mul(a.get()) })
}

// Div returns t / other.
func (t *Tensor) Div(other *Tensor) *Tensor {
	defer t.engine.begin("aten::div", t, other).end()
	out := t.binary(formula{op: backend.OpDiv}, other)
	if n := t.engine.record("DivBackward0", out, t, other); n != nil {
		a, b := n.saveFor(1, "self", t), n.save("other", other)
		n.derive(
			func(grad *Tensor) *Tensor { return grad.Div(b.get()) },
			func(grad *Tensor) *Tensor { return grad.Neg().Mul(a.get().Div(b.get()).Div(b.get())) })
	}
	return out
}

// Neg returns -t.
func (t *Tensor) Neg() *Tensor { return t.affine("aten::neg", "NegBackward0", -1, 0) }

// AddScalar returns t + value.
func (t *Tensor) AddScalar(value float64) *Tensor {
	return t.affine("aten::add", "AddBackward0", 1, value)
}

// MulScalar returns t × value.
func (t *Tensor) MulScalar(value float64) *Tensor {
	return t.affine("aten::mul", "MulBackward0", value, 0)
}

func (t *Tensor) affine(operator, name string, scale, shift float64) *Tensor {
	defer t.engine.begin(operator, t).end()
	out := t.unary(formula{backend.OpAffine, scale, shift})
	if n := t.engine.record(name, out, t); n != nil {
		n.derive(func(grad *Tensor) *Tensor {
			if scale == 1 {
				return grad
			}
			return grad.MulScalar(scale)
		})
	}
	return out
}

// function is an elementwise function of one tensor, with its derivative: a formula of the gradient
// and of the one tensor that PyTorch saves for it.
type function struct {
	operator, node string
	forward        formula
	saves          string // "self" or "result"
	backward       formula
}

var relu = function{"aten::relu", "ReluBackward0", formula{op: backend.OpClampMin}, "result", formula{op: backend.OpReLUGrad}}

// ReLU returns max(t, 0), and saves its result.
func (t *Tensor) ReLU() *Tensor { return t.evaluate(relu) }

// ClampMin returns max(t, least), and saves t.
func (t *Tensor) ClampMin(least float64) *Tensor {
	return t.evaluate(function{"aten::clamp_min", "ClampMinBackward0",
		formula{op: backend.OpClampMin, alpha: least}, "self", formula{op: backend.OpClampGrad, alpha: least}})
}

// Pow returns t to the power of exponent.
func (t *Tensor) Pow(exponent float64) *Tensor {
	backward := formula{op: backend.OpPowGrad, alpha: exponent}
	if exponent == 0 {
		backward = formula{op: backend.OpFill} // the general formula is not a number at 0
	}
	return t.evaluate(function{"aten::pow", "PowBackward0", formula{op: backend.OpPow, alpha: exponent}, "self", backward})
}

// Exp returns e to the power of t.
func (t *Tensor) Exp() *Tensor {
	return t.evaluate(function{"aten::exp", "ExpBackward0", formula{op: backend.OpExp}, "result", formula{op: backend.OpMul}})
}

// Log returns the natural logarithm of t.
func (t *Tensor) Log() *Tensor {
	return t.evaluate(function{"aten::log", "LogBackward0", formula{op: backend.OpLog}, "self", formula{op: backend.OpDiv}})
}

// Sqrt returns the square root of t.
func (t *Tensor) Sqrt() *Tensor {
	return t.evaluate(function{"aten::sqrt", "SqrtBackward0", formula{op: backend.OpSqrt}, "result", formula{op: backend.OpSqrtGrad}})
}

// Tanh returns the hyperbolic tangent of t.
func (t *Tensor) Tanh() *Tensor {
	return t.evaluate(function{"aten::tanh", "TanhBackward0", formula{op: backend.OpTanh}, "result", formula{op: backend.OpTanhGrad}})
}

// Sigmoid returns the logistic function of t.
func (t *Tensor) Sigmoid() *Tensor {
	return t.evaluate(function{"aten::sigmoid", "SigmoidBackward0", formula{op: backend.OpSigmoid}, "result", formula{op: backend.OpSigmoidGrad}})
}

func (t *Tensor) evaluate(f function) *Tensor {
	defer t.engine.begin(f.operator, t).end()
	out := t.unary(f.forward)
	if n := t.engine.record(f.node, out, t); n != nil {
		if f.saves == "self" {
			n.deriveFunction(f, t)
		} else {
			n.deriveFunction(f, out)
		}
	}
	return out
}

func (n *node) deriveFunction(f function, keep *Tensor) {
	saved := n.save(f.saves, keep)
	n.derive(func(grad *Tensor) *Tensor {
		defer n.engine.begin(f.operator + "_backward").end()
		return grad.binary(f.backward, saved.get())
	})
}

// Clone returns a contiguous copy of t.
func (t *Tensor) Clone() *Tensor {
	e := t.engine
	defer e.begin("aten::clone", t).end()
	e.expectDense(t)
	out := e.copyInto(e.empty(t.dtype, t.shape...), t)
	if n := e.record("CloneBackward0", out, t); n != nil {
		n.derive(identity)
	}
	return out
}
