package engine

import (
	"cmp"
	"slices"

	"github.com/gradtrace/gradtrace/engine/backend"
	"github.com/gradtrace/gradtrace/trace"
)

// Backward adds the gradient of t, which has one element, to every leaf that it depends on.
// Each node lets go of what it saved as soon as it has run. The nodes live on for as long as t does.
func (t *Tensor) Backward() { t.backward(false) }

// BackwardRetainingGraph is Backward with retain_graph: nodes keep what they saved.
func (t *Tensor) BackwardRetainingGraph() { t.backward(true) }

// pass is a running backward pass.
type pass struct {
	engine  *Engine
	order   []*node
	waiting map[*node]int     // edges into a node that have yet to bring their gradient
	inbox   map[*node]*Tensor // the sum of those that have
	outbox  []*Tensor         // what the running node produced, by edge
	running *node
}

func (t *Tensor) backward(retainGraph bool) {
	e := t.engine
	defer e.begin("", t).end()
	if !t.RequiresGrad() {
		e.fail("backward: the tensor does not require a gradient")
	}
	if t.count() != 1 {
		e.fail("backward: want one element, not shape %v", t.shape)
	}
	root := t.gradientTarget()
	root.refs++
	defer root.release()
	defer e.pauseGrad()()
	e.tracer.here(trace.Event{Kind: trace.KindBackward})

	p := e.plan(root)
	e.pass = p
	defer p.end()
	p.inbox[root] = e.Full(1, t.shape...).claim()
	for _, n := range p.order {
		if p.inbox[n] != nil {
			p.run(n, retainGraph)
		}
	}
}

// plan orders the nodes under root newest first, as PyTorch's ready queue does.
func (e *Engine) plan(root *node) *pass {
	p := &pass{engine: e, order: []*node{root}, waiting: map[*node]int{}, inbox: map[*node]*Tensor{}}
	for i := 0; i < len(p.order); i++ {
		for _, edge := range p.order[i].edges {
			if edge.to == nil {
				continue
			}
			if p.waiting[edge.to]++; p.waiting[edge.to] == 1 {
				p.order = append(p.order, edge.to)
			}
		}
	}
	slices.SortFunc(p.order, func(a, b *node) int { return cmp.Compare(b.id, a.id) })
	return p
}

// end releases the gradients that a failure left on their way.
func (p *pass) end() {
	p.engine.pass = nil
	for _, grad := range p.outbox {
		grad.release()
	}
	for _, n := range p.order {
		p.inbox[n].release()
	}
}

func (p *pass) run(n *node, retainGraph bool) {
	p.running = n
	if n.variable != nil {
		p.accumulate(n)
		return
	}
	p.evaluate(n)
	p.empty(n)
	if !retainGraph {
		p.engine.tracer.write(trace.Event{Kind: trace.KindRelease, ID: n.id})
		n.releaseSaved()
	}
	for i, edge := range n.edges {
		if edge.to != nil {
			p.inbox[edge.to] = p.engine.addGradients(p.inbox[edge.to], p.outbox[i])
			p.outbox[i] = nil
			p.waiting[edge.to]--
		}
	}
	// An AccumulateGrad runs as early as it can, however old it is, so that its gradient does not wait.
	for _, edge := range n.edges {
		if edge.to != nil && edge.to.variable != nil && p.waiting[edge.to] == 0 && p.inbox[edge.to] != nil {
			p.run(edge.to, retainGraph)
		}
	}
}

func (p *pass) empty(n *node) {
	p.inbox[n].release()
	delete(p.inbox, n)
}

func (p *pass) evaluate(n *node) {
	e := p.engine
	defer e.begin("").end()
	grads := n.backward(e.hold(p.inbox[n].Dense()))
	p.outbox = make([]*Tensor, len(n.edges))
	for i, edge := range n.edges {
		if edge.to != nil {
			p.outbox[i] = grads[i].sumTo(edge.shape).claim()
		}
	}
}

// addGradients takes over a reference to each, unless it fails, and returns one to their sum.
func (e *Engine) addGradients(sum, grad *Tensor) *Tensor {
	if sum == nil {
		return grad
	}
	if sum.sparse != nil || grad.exclusive() && !sum.exclusive() {
		sum, grad = grad, sum
	}
	var total *Tensor
	switch {
	case sum.sparse != nil:
		total = joinSparse(grad, sum).claim()
	case sum.exclusive() && !e.config.OutOfPlaceSums:
		sum.addScaled(grad, 1)
		total = sum.retain()
	case grad.sparse != nil:
		copied := sum.Clone()
		copied.addScaled(grad, 1)
		total = copied.claim()
	default:
		total = sum.Add(grad).claim()
	}
	sum.release()
	grad.release()
	return total
}

// addScaled adds alpha times other, which may be sparse, to t. Autograd does not see it.
func (t *Tensor) addScaled(other *Tensor, alpha float64) {
	e := t.engine
	defer e.begin("aten::add_").end()
	t.storage.version++
	if other.sparse != nil {
		e.scatterAdd(t, other.sparse.indices, other.sparse.values, alpha)
	} else {
		e.apply(formula{op: backend.OpAdd, alpha: alpha}, t, t, other)
	}
}

// accumulate is AccumulateGrad. A first gradient that nothing else can see becomes the leaf's without a copy.
func (p *pass) accumulate(n *node) {
	leaf, grad := n.variable, p.inbox[n]
	switch {
	case leaf.gradFn != nil:
		p.engine.fail("a leaf was modified in place, and is now inside its own graph")
	case !leaf.leaf:
	case leaf.grad == nil && grad.exclusive():
		leaf.setGrad(grad.retain())
	case leaf.grad == nil && grad.sparse != nil:
		leaf.setGrad(joinSparse(grad).claim())
	case leaf.grad == nil:
		leaf.setGrad(grad.Clone().claim())
	case leaf.grad.sparse == nil:
		leaf.grad.addScaled(grad, 1)
	case grad.sparse != nil:
		leaf.setGrad(joinSparse(leaf.grad, grad).claim())
	default:
		total := grad.Clone()
		total.addScaled(leaf.grad, 1)
		leaf.setGrad(total.claim())
	}
	p.empty(n)
}
