package engine

import "github.com/gradtrace/gradtrace/engine/backend"

// PyTorch's defaults.
const (
	normMomentum = 0.1
	normEpsilon  = 1e-5
)

// BatchNorm normalizes each channel of t [batch, channels, ...], then scales and shifts it. In training it
// uses the batch's statistics, and moves the running ones towards them; otherwise it uses the running ones.
func (t *Tensor) BatchNorm(weight, bias, runningMean, runningVar *Tensor, training bool) *Tensor {
	e := t.engine
	defer e.begin("aten::batch_norm", t, weight, bias, runningMean, runningVar).end()
	e.expect(Float32, t)
	channels := t.shape[t.dim(1)]
	e.expectVector(channels, weight, bias, runningMean, runningVar)
	if training && t.count() == int64(channels) {
		e.fail("training needs more than one value for each channel, not shape %v", t.shape)
	}
	if !runningMean.contiguous() || !runningVar.contiguous() {
		e.fail("the running statistics must be contiguous")
	}
	out := e.empty(Float32, t.shape...)
	inputs := normInputs{t, weight, runningMean, runningVar}
	if training {
		inputs = append(inputs, e.hold(e.empty(Float32, channels)), e.hold(e.empty(Float32, channels)))
	}
	e.launch(&backend.BatchNorm{Norm: inputs.describe(), Out: out.address(), Bias: e.packed(bias).address(), Momentum: normMomentum})
	if n := e.record("NativeBatchNormBackward0", out, t, weight, bias); n != nil {
		for i, input := range inputs {
			n.save(normInputNames[i], input)
		}
		n.backward = func(grad *Tensor) []*Tensor { return e.holdAll(batchNormBackward(n, grad)) }
	}
	return out
}

// normInputs are what both directions read, in the order of normInputNames. The last two, the batch's
// mean and inverse deviation, exist only in training.
type normInputs []*Tensor

var normInputNames = [...]string{"input", "weight", "running_mean", "running_var", "result1", "result2"}

func (in normInputs) describe() backend.Norm {
	e, shape := in[0].engine, in[0].shape
	norm := backend.Norm{
		In: e.packed(in[0]).address(), Weight: e.packed(in[1]).address(), RunningMean: in[2].address(), RunningVar: in[3].address(),
		Batch: int64(shape[0]), Channels: int64(shape[1]), Plane: product(shape[2:]), Epsilon: normEpsilon,
	}
	if len(in) == len(normInputNames) {
		norm.Training, norm.Mean, norm.InvStd = 1, in[4].address(), in[5].address()
	}
	return norm
}

func batchNormBackward(n *node, grad *Tensor) []*Tensor {
	e := n.engine
	defer e.begin("aten::native_batch_norm_backward").end()
	inputs := make(normInputs, len(n.saved))
	for i, saved := range n.saved {
		inputs[i] = saved.get()
	}
	input, weight, bias := e.empty(Float32, grad.shape...), e.empty(Float32, grad.shape[1]), e.empty(Float32, grad.shape[1])
	e.launch(&backend.BatchNormGrad{Norm: inputs.describe(), Grad: e.packed(grad).address(),
		InGrad: input.address(), WeightGrad: weight.address(), BiasGrad: bias.address()})
	return []*Tensor{input, weight, bias}
}
