package workloads

import (
	"strconv"

	"github.com/gradtrace/gradtrace/engine"
	"github.com/gradtrace/gradtrace/engine/nn"
)

// determinantNet is a residual network that ends in the log determinant of a matrix.
type determinantNet struct {
	*engine.Module
	layers []*nn.Linear
	matrix *nn.Linear
}

const determinantInputs = 12

func newDeterminantNet(m *engine.Module) *determinantNet {
	net, layers := &determinantNet{Module: m}, m.Child("layers", "ModuleList")
	for i := range 20 {
		net.layers = append(net.layers, nn.NewLinear(layers, strconv.Itoa(i), determinantInputs, determinantInputs))
	}
	net.matrix = nn.NewLinear(m, "matrix", determinantInputs, determinantInputs*determinantInputs)
	return net
}

func (net *determinantNet) Forward(x *engine.Tensor) *engine.Tensor {
	locals := net.Enter()
	defer locals.Exit()
	locals.Let("x", x)
	for _, layer := range net.layers {
		x = locals.Let("x", x.Add(layer.Forward(x).Tanh()))
	}
	sign, logDet := net.matrix.Forward(x.MeanKeepDims(0)).View(determinantInputs, determinantInputs).SLogDet()
	sign.Discard()
	return logDet
}

// retainedLoss keeps each loss with its graph. Backward has freed what the nodes saved, so a step leaves
// one small block and its nodes. In PyTorch those nodes also pin the C heap, which the twin shows.
func retainedLoss(e *engine.Engine, o Options) {
	model := newDeterminantNet(e.Module("model", "Net"))
	optimizer := e.SGD("optimizer", model.Module, 1e-5, 0)

	history := e.List("history")
	var numbers []float64
	steps := o.scaled(200, 1)
	for step := range steps {
		samples := e.Let("samples", e.Normal(0, 1, 1024, determinantInputs))
		loss := e.Let("loss", model.Forward(samples).Pow(2))
		optimizer.ZeroGrad()
		loss.Backward()
		optimizer.Step()
		if o.Fixed {
			numbers = append(numbers, loss.Item())
		} else {
			history.Append(loss)
		}
		if step == 0 {
			o.report(e, "after the first step")
		}
	}
	o.report(e, "after "+strconv.Itoa(history.Len()+len(numbers))+" steps")
}
