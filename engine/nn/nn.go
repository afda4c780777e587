// Package nn has the engine's layers. Each fills in a Module, with PyTorch's parameter names and initial values.
package nn

import (
	"math"

	"github.com/gradtrace/gradtrace/engine"
)

// Layer is anything with a forward pass. Like an operation, it uses up a temporary and returns one.
type Layer interface {
	Forward(x *engine.Tensor) *engine.Tensor
}

// scaledUniform draws from ±1/√fanIn.
func scaledUniform(m *engine.Module, fanIn int, shape ...int) *engine.Tensor {
	bound := 1 / math.Sqrt(float64(fanIn))
	return m.Engine().Uniform(-bound, bound, shape...)
}

// Linear is a fully connected layer.
type Linear struct {
	*engine.Module
	Weight, Bias *engine.Tensor
}

// NewLinear adds a Linear to parent.
func NewLinear(parent *engine.Module, name string, inputs, outputs int) *Linear {
	m := parent.Child(name, "Linear")
	return &Linear{m, m.Parameter("weight", scaledUniform(m, inputs, outputs, inputs)), m.Parameter("bias", scaledUniform(m, inputs, outputs))}
}

// Forward maps [batch, inputs] to [batch, outputs].
func (l *Linear) Forward(x *engine.Tensor) *engine.Tensor {
	defer l.Enter().Exit()
	return x.Linear(l.Weight, l.Bias)
}

// Conv2d is a convolution with no bias, as one that a normalization follows.
type Conv2d struct {
	*engine.Module
	Weight          *engine.Tensor
	stride, padding int
}

// NewConv2d adds a Conv2d to parent.
func NewConv2d(parent *engine.Module, name string, inputs, outputs, size, stride, padding int) *Conv2d {
	m := parent.Child(name, "Conv2d")
	return &Conv2d{m, m.Parameter("weight", scaledUniform(m, inputs*size*size, outputs, inputs, size, size)), stride, padding}
}

// Forward takes [batch, inputs, height, width].
func (c *Conv2d) Forward(x *engine.Tensor) *engine.Tensor {
	defer c.Enter().Exit()
	return x.Conv2d(c.Weight, nil, c.stride, c.padding)
}

// BatchNorm is batch normalization, for any number of dimensions after the channels.
type BatchNorm struct {
	*engine.Module
	Weight, Bias, RunningMean, RunningVar *engine.Tensor
}

// NewBatchNorm adds a BatchNorm to parent.
func NewBatchNorm(parent *engine.Module, name string, channels int) *BatchNorm {
	m, e := parent.Child(name, "BatchNorm"), parent.Engine()
	return &BatchNorm{m, m.Parameter("weight", e.Full(1, channels)), m.Parameter("bias", e.Zeros(channels)),
		m.Buffer("running_mean", e.Zeros(channels)), m.Buffer("running_var", e.Full(1, channels))}
}

// Forward takes [batch, channels, ...].
func (b *BatchNorm) Forward(x *engine.Tensor) *engine.Tensor {
	defer b.Enter().Exit()
	return x.BatchNorm(b.Weight, b.Bias, b.RunningMean, b.RunningVar, b.Training())
}

// Sequential runs layers one after another. They should be children of its Module, named "0", "1" and so on.
type Sequential struct {
	*engine.Module
	Layers []Layer
}

// Forward gives each layer the result of the one before.
func (s *Sequential) Forward(x *engine.Tensor) *engine.Tensor {
	defer s.Enter().Exit()
	for _, layer := range s.Layers {
		x = layer.Forward(x)
	}
	return x
}

// ReLU is the activation as a layer, for a Sequential.
type ReLU struct{ *engine.Module }

// NewReLU adds a ReLU to parent.
func NewReLU(parent *engine.Module, name string) ReLU { return ReLU{parent.Child(name, "ReLU")} }

// Forward returns max(x, 0).
func (r ReLU) Forward(x *engine.Tensor) *engine.Tensor {
	defer r.Enter().Exit()
	return x.ReLU()
}
