package engine

import "github.com/gradtrace/gradtrace/trace"

// node is one operation in the autograd graph. Tensors and later nodes count references to it.
// Its edges always lead to older nodes, so descending ids are an order for the backward pass.
type node struct {
	engine *Engine
	id     uint64
	name   string // PyTorch's
	refs   int
	edges  []edge // one for each input
	saved  []*savedTensor

	// backward turns the output's gradient into those of the inputs that have an edge. They must be
	// held, and may still have the shape that an input was broadcast to.
	backward func(grad *Tensor) []*Tensor
	variable *Tensor // of an AccumulateGrad, which has no backward
}

type edge struct {
	to    *node // nil if the input needs no gradient
	shape []int
}

// savedTensor is what a node keeps for its backward. Formulas reach tensors only through these:
// one that a closure merely captured would not be counted, and could be gone.
type savedTensor struct {
	node    *node
	name    string
	tensor  *Tensor // nil once released
	version uint64
}

// derivative gives the gradient of one input from that of the output.
type derivative func(grad *Tensor) *Tensor

// tracks reports whether an operation on these inputs joins the graph.
func (e *Engine) tracks(inputs ...*Tensor) bool {
	for _, t := range inputs {
		if t != nil && !e.noGrad && t.RequiresGrad() {
			return true
		}
	}
	return false
}

// record makes the node that computed out from inputs, or returns nil if there is no need of one.
func (e *Engine) record(name string, out *Tensor, inputs ...*Tensor) *node {
	if !e.tracks(inputs...) {
		return nil
	}
	return e.attach(name, out, inputs...)
}

func (e *Engine) attach(name string, out *Tensor, inputs ...*Tensor) *node {
	edges := make([]edge, len(inputs))
	for i, t := range inputs {
		if t != nil && t.RequiresGrad() {
			edges[i] = edge{t.gradientTarget(), t.shape}
			edges[i].to.refs++
		}
	}
	n := e.newNode(name, edges)
	previous := out.gradFn
	out.gradFn, out.viewVersion = n, out.storage.version
	n.refs++
	previous.release()
	return n
}

func (e *Engine) newNode(name string, edges []edge) *node {
	e.nodes++
	n := &node{engine: e, id: e.nodes, name: name, edges: edges}
	e.tracer.node(n)
	return n
}

// gradientTarget returns the node that takes the gradient of t, which requires one.
func (t *Tensor) gradientTarget() *node {
	t.refreshView()
	if t.gradFn != nil {
		return t.gradFn
	}
	if t.accumulator == nil {
		t.accumulator = t.engine.newNode("AccumulateGrad", nil)
		t.accumulator.variable = t.retain()
		t.engine.tracer.retain(t.accumulator, "variable", t, trace.RetainLasting)
	}
	return t.accumulator
}

func (n *node) needs(input int) bool { return n.edges[input].to != nil }

// derive sets n's backward from one derivative for each input.
func (n *node) derive(derivatives ...derivative) {
	n.backward = func(grad *Tensor) []*Tensor {
		grads := make([]*Tensor, len(derivatives))
		for i, d := range derivatives {
			if n.needs(i) {
				grads[i] = n.engine.hold(d(grad))
			}
		}
		return grads
	}
}

// save keeps t for the backward pass. An input is kept itself, as PyTorch does, which is how a later
// write in place can close a cycle. The output would close one at once, so only its storage is kept.
func (n *node) save(name string, t *Tensor) *savedTensor {
	kept := t
	if t.gradFn == n || t.base != nil && t.base.gradFn == n {
		kept = t.alias(t.layout).claim()
	} else {
		kept.retain()
	}
	s := &savedTensor{n, name, kept, t.storage.version}
	n.saved = append(n.saved, s)
	n.engine.tracer.retain(n, name, t, 0)
	return s
}

// saveFor is save for a tensor that only one input's derivative reads.
func (n *node) saveFor(input int, name string, t *Tensor) *savedTensor {
	if !n.needs(input) {
		return nil
	}
	return n.save(name, t)
}

func (s *savedTensor) get() *Tensor {
	e := s.node.engine
	if s.tensor == nil {
		e.fail("the saved %q was freed by an earlier backward pass: use BackwardRetainingGraph for all but the last", s.name)
	}
	if now := s.tensor.storage.version; now != s.version {
		e.fail("the saved %q of shape %v was modified in place: it is at version %d, and was saved at %d", s.name, s.tensor.shape, now, s.version)
	}
	return s.tensor
}

func (n *node) releaseSaved() {
	for _, s := range n.saved {
		t := s.tensor
		s.tensor = nil
		t.release()
	}
}

// release drops a reference, if n is not nil. It loops, since a chain may be millions of nodes long.
func (n *node) release() {
	for pending := []*node{n}; len(pending) > 0; {
		n, pending = pending[len(pending)-1], pending[:len(pending)-1]
		if n == nil {
			continue
		}
		if n.refs--; n.refs > 0 {
			continue
		}
		n.engine.tracer.write(trace.Event{Kind: trace.KindNodeDeath, ID: n.id})
		n.releaseSaved() // while the edges still hold the saved inputs' nodes, so that this does not recurse
		if n.variable != nil {
			n.variable.accumulator = nil
			n.variable.release()
		}
		for _, e := range n.edges {
			pending = append(pending, e.to)
		}
		n.edges, n.saved, n.backward, n.variable = nil, nil, nil, nil
	}
}

// RequiresGrad reports whether a backward pass would compute t's gradient.
func (t *Tensor) RequiresGrad() bool {
	return t.leaf || t.gradFn != nil || t.base != nil && t.base.RequiresGrad()
}

// SetRequiresGrad says whether a tensor that no recorded operation computed collects a gradient.
// It returns t, which stays a temporary if it was one.
func (t *Tensor) SetRequiresGrad(requires bool) *Tensor {
	e := t.engine
	e.expect(Float32, t)
	if t.RequiresGrad() && (t.gradFn != nil || !t.leaf) {
		e.fail("only a leaf can change whether it requires a gradient: Detach it first")
	}
	t.leaf = requires
	if requires {
		t.base.release()
		t.base = nil
	}
	return t
}

// GradFn returns PyTorch's name for the node that computed t, such as "ReluBackward0", or "".
func (t *Tensor) GradFn() string {
	t.engine.checkAlive(t)
	t.refreshView()
	if t.gradFn == nil {
		return ""
	}
	return t.gradFn.name
}

// Detach returns a tensor that shares t's memory and version, but not its graph.
func (t *Tensor) Detach() *Tensor {
	defer t.engine.begin("aten::detach", t).end()
	t.engine.expectDense(t)
	return t.alias(t.layout)
}

// Grad returns the gradient that a leaf has collected, or nil. The leaf holds it.
func (t *Tensor) Grad() *Tensor {
	t.engine.checkAlive(t)
	return t.grad
}

// setGrad takes over a reference to grad, which may be nil.
func (t *Tensor) setGrad(grad *Tensor) {
	old := t.grad
	t.grad = grad
	if old != nil && t.member != nil {
		old.dropRole()
	}
	old.release()
	if grad != nil && t.member != nil {
		grad.setRole(trace.RoleGradient, t.member, ".grad")
	}
}
