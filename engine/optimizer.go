package engine

import (
	"math"

	"github.com/gradtrace/gradtrace/engine/backend"
	"github.com/gradtrace/gradtrace/trace"
)

// Optimizer updates a model's parameters from their gradients. It holds them, and its own state.
type Optimizer struct {
	object
	parameters []*parameter
	update     func(*parameter)
}

type parameter struct {
	*Tensor
	state   map[string]*Tensor
	updates int
}

func (s *Scope) optimizer(name, class string, model *Module) *Optimizer {
	model.checkAlive()
	o := &Optimizer{}
	s.adopt(name, &o.object, class)
	for _, t := range model.parameters {
		o.slots = append(o.slots, memberSlot(`.param_groups[*]["params"][*]`, o.take(t)))
		o.parameters = append(o.parameters, &parameter{Tensor: t, state: map[string]*Tensor{}})
	}
	return o
}

// state returns a tensor of p's shape that starts at zero, and is made when it is first needed.
func (o *Optimizer) state(p *parameter, key string) *Tensor {
	if p.state[key] == nil {
		t := o.engine.Zeros(p.shape...).claim()
		t.setRole(trace.RoleOptimizer, p.member, "."+key)
		o.slots = append(o.slots, slot{step: `.state[*]["` + key + `"]`, tensor: t})
		p.state[key] = t
	}
	return p.state[key]
}

// SGD makes an optimizer for stochastic gradient descent, and names it. With momentum, it keeps one
// dense tensor for each parameter.
func (s *Scope) SGD(name string, model *Module, learningRate, momentum float64) *Optimizer {
	o := s.optimizer(name, "SGD", model)
	o.update = func(p *parameter) {
		direction := p.grad
		if momentum != 0 {
			direction = o.state(p, "momentum_buffer")
			direction.scale(momentum)
			direction.addScaled(p.grad, 1)
		}
		p.addScaled(direction, -learningRate)
	}
	return o
}

// Adam makes an Adam optimizer with PyTorch's defaults, and names it. It keeps two tensors for each parameter.
func (s *Scope) Adam(name string, model *Module, learningRate float64) *Optimizer {
	const beta1, beta2, epsilon = 0.9, 0.999, 1e-8
	e, o := s.engine, s.optimizer(name, "Adam", model)
	o.update = func(p *parameter) {
		if p.grad.sparse != nil || !p.contiguous() {
			e.fail("Adam needs contiguous parameters and dense gradients, which %s lacks", p.member.name)
		}
		mean, square := o.state(p, "exp_avg"), o.state(p, "exp_avg_sq")
		p.updates++
		p.storage.version++
		e.launch(&backend.Adam{
			Weights: p.address(), Grad: p.grad.address(), Mean: mean.address(), Square: square.address(), Count: p.count(),
			Beta1: beta1, Beta2: beta2, Epsilon: epsilon,
			StepSize: learningRate / (1 - math.Pow(beta1, float64(p.updates))), Correction: math.Sqrt(1 - math.Pow(beta2, float64(p.updates))),
		})
	}
	return o
}

// eachGradient visits the parameters that have one, as one operation outside the graph.
func (o *Optimizer) eachGradient(operator string, visit func(*parameter)) {
	o.checkAlive()
	defer o.engine.begin(operator).end()
	defer o.engine.pauseGrad()()
	for _, p := range o.parameters {
		if p.grad != nil {
			visit(p)
		}
	}
}

// Step updates the parameters, and ends a step of the trace.
func (o *Optimizer) Step() {
	o.eachGradient("Optimizer.step#"+o.class+".step", o.update)
	o.engine.Step()
}

// ZeroGrad releases the gradients, as zero_grad() does.
func (o *Optimizer) ZeroGrad() {
	o.eachGradient("", func(p *parameter) { p.setGrad(nil) })
}

// ZeroGradInPlace keeps dense gradients and fills them with zeros, as zero_grad(set_to_none=False) does.
func (o *Optimizer) ZeroGradInPlace() {
	o.eachGradient("", func(p *parameter) {
		if p.grad.sparse != nil {
			p.setGrad(nil)
		} else {
			p.grad.Fill(0)
		}
	})
}

// ClipGradNorm scales the gradients so that their joint norm is at most limit, and returns what it was.
func (o *Optimizer) ClipGradNorm(limit float64) float64 {
	var squares float64
	o.eachGradient("", func(p *parameter) {
		if p.grad.sparse != nil {
			p.setGrad(p.grad.coalesced().claim())
		}
		squares += p.grad.values().sumOfSquares()
	})
	norm := math.Sqrt(squares)
	if factor := limit / (norm + 1e-6); factor < 1 {
		o.eachGradient("", func(p *parameter) { p.grad.values().scale(factor) })
	}
	return norm
}

// values returns the dense tensor that holds t's numbers.
func (t *Tensor) values() *Tensor {
	if t.sparse != nil {
		return t.sparse.values
	}
	return t
}

// scale multiplies t by factor. Autograd does not see it.
func (t *Tensor) scale(factor float64) {
	t.storage.version++
	t.engine.apply(formula{op: backend.OpAffine, alpha: factor}, t, t, nil)
}
