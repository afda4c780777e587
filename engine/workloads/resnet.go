package workloads

import (
	"fmt"

	"github.com/gradtrace/gradtrace/engine"
	"github.com/gradtrace/gradtrace/engine/nn"
)

// design is how a ResNet normalizes and rectifies. Both designs compute the same function.
type design struct {
	norm    func(parent *engine.Module, name string, channels int) nn.Layer
	rectify func(*engine.Tensor) *engine.Tensor
}

var (
	// lean saves two activations for each convolution: its output, and the ReLU's, which the next one shares.
	lean = design{
		norm: func(parent *engine.Module, name string, channels int) nn.Layer {
			return nn.NewBatchNorm(parent, name, channels)
		},
		rectify: (*engine.Tensor).ReLUInPlace,
	}
	// wasteful saves five: three in handNorm, the input of ClampMin, and its output.
	wasteful = design{
		norm:    newHandNorm,
		rectify: func(x *engine.Tensor) *engine.Tensor { return x.ClampMin(0) },
	}
)

// handNorm is batch normalization spelled out.
type handNorm struct {
	*engine.Module
	weight, bias *engine.Tensor
}

func newHandNorm(parent *engine.Module, name string, channels int) nn.Layer {
	m, e := parent.Child(name, "HandNorm"), parent.Engine()
	return &handNorm{m, m.Parameter("weight", e.Full(1, channels, 1, 1)), m.Parameter("bias", e.Zeros(channels, 1, 1))}
}

func (h *handNorm) Forward(x *engine.Tensor) *engine.Tensor {
	locals := h.Enter()
	defer locals.Exit()
	locals.Let("x", x)
	mean := locals.Let("mean", x.MeanKeepDims(0, 2, 3))
	variance := x.Sub(mean).Pow(2).MeanKeepDims(0, 2, 3)
	return x.Sub(mean).Div(variance.AddScalar(1e-5).Sqrt()).Mul(h.weight).Add(h.bias)
}

// basicBlock is two convolutions and a shortcut.
type basicBlock struct {
	*engine.Module
	design
	conv1, bn1, conv2, bn2 nn.Layer
	downsample             nn.Layer // nil if the shortcut is the input itself
}

func newBasicBlock(parent *engine.Module, name string, d design, inputs, outputs, stride int) *basicBlock {
	m := parent.Child(name, "BasicBlock")
	b := &basicBlock{Module: m, design: d}
	b.conv1, b.bn1 = nn.NewConv2d(m, "conv1", inputs, outputs, 3, stride, 1), d.norm(m, "bn1", outputs)
	b.conv2, b.bn2 = nn.NewConv2d(m, "conv2", outputs, outputs, 3, 1, 1), d.norm(m, "bn2", outputs)
	if stride != 1 {
		down := m.Child("downsample", "Sequential")
		b.downsample = &nn.Sequential{Module: down, Layers: []nn.Layer{nn.NewConv2d(down, "0", inputs, outputs, 1, stride, 0), d.norm(down, "1", outputs)}}
	}
	return b
}

func (b *basicBlock) Forward(x *engine.Tensor) *engine.Tensor {
	locals := b.Enter()
	defer locals.Exit()
	shortcut := locals.Let("x", x)
	out := b.rectify(b.bn1.Forward(b.conv1.Forward(x)))
	out = b.bn2.Forward(b.conv2.Forward(out))
	if b.downsample != nil {
		shortcut = b.downsample.Forward(x)
	}
	return b.rectify(out.Add(shortcut))
}

// resNet is ResNet-18.
type resNet struct {
	*engine.Module
	design
	conv1, bn1, fc nn.Layer
	stages         []nn.Layer
}

// newResNet gives the first stage width channels. The usual network has 64.
func newResNet(m *engine.Module, d design, width int) *resNet {
	r := &resNet{Module: m, design: d, conv1: nn.NewConv2d(m, "conv1", 3, width, 7, 2, 3), bn1: d.norm(m, "bn1", width)}
	for i, stride := range []int{1, 2, 2, 2} {
		stage, outputs := m.Child(fmt.Sprint("layer", i+1), "Sequential"), width*stride
		r.stages = append(r.stages, &nn.Sequential{Module: stage, Layers: []nn.Layer{
			newBasicBlock(stage, "0", d, width, outputs, stride),
			newBasicBlock(stage, "1", d, outputs, outputs, 1),
		}})
		width = outputs
	}
	r.fc = nn.NewLinear(m, "fc", width, classes)
	return r
}

func (r *resNet) Forward(x *engine.Tensor) *engine.Tensor {
	defer r.Enter().Exit()
	x = r.rectify(r.bn1.Forward(r.conv1.Forward(x))).MaxPool2d(3, 2, 1)
	for _, stage := range r.stages {
		x = stage.Forward(x)
	}
	return r.fc.Forward(x.Mean(2, 3))
}
