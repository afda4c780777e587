package workloads

import (
	"slices"
	"time"

	"github.com/gradtrace/gradtrace/engine"
	"github.com/gradtrace/gradtrace/engine/nn"
)

const classes = 10

func mlp(e *engine.Engine, o Options) {
	m := e.Module("model", "Sequential")
	model := &nn.Sequential{Module: m, Layers: []nn.Layer{
		nn.NewLinear(m, "0", 784, 256), nn.NewReLU(m, "1"),
		nn.NewLinear(m, "2", 256, 256), nn.NewReLU(m, "3"),
		nn.NewLinear(m, "4", 256, classes),
	}}
	newTraining(e, model, e.Adam("optimizer", m, 1e-3), 128, 784).train(o, o.scaled(100, 1))
}

func resnet18(e *engine.Engine, o Options) {
	model := newResNet(e.Module("model", "ResNet"), lean, 64)
	newTraining(e, model, e.SGD("optimizer", model.Module, 0.01, 0.9), 32, 3, 32, 32).train(o, o.scaled(20, 1))
}

// training is a task that needs no download: tell which of a few random patterns lies under the noise.
type training struct {
	*engine.Engine
	model     nn.Layer
	optimizer *engine.Optimizer
	patterns  *engine.Tensor
	shape     []int // of a batch
}

func newTraining(e *engine.Engine, model nn.Layer, optimizer *engine.Optimizer, shape ...int) *training {
	patterns := e.Uniform(-1, 1, slices.Concat([]int{classes}, shape[1:])...)
	return &training{e, model, optimizer, e.Let("patterns", patterns.View(classes, -1).Detach()), shape}
}

// train prints how the loss fell, and the median step's time.
func (t *training) train(o Options, steps int) {
	var losses []float64
	var times []time.Duration
	for range steps {
		began := time.Now()
		losses = append(losses, t.step())
		times = append(times, time.Since(began))
	}
	slices.Sort(times)
	o.printf("loss %.4f -> %.4f in %d steps, %.2f ms a step", losses[0], losses[steps-1], steps, times[steps/2].Seconds()*1000)
}

func (t *training) step() float64 {
	locals := t.Enter()
	defer locals.Exit()
	labels := locals.Let("labels", t.RandInt(classes, t.shape[0]))
	inputs := locals.Let("inputs", t.patterns.Embedding(labels).View(t.shape...).Add(t.Uniform(-2, 2, t.shape...)))
	t.optimizer.ZeroGrad()
	loss := locals.Let("loss", t.model.Forward(inputs).CrossEntropy(labels))
	loss.Backward()
	t.optimizer.Step()
	return loss.Item()
}
