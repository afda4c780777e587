package engine

import (
	"slices"
	"strconv"

	"github.com/gradtrace/gradtrace/trace"
)

// Module holds a layer's parameters, buffers and sublayers, under the names that the trace reports.
type Module struct {
	// AfterForward, if set, runs whenever this module or one inside it exits its scope.
	AfterForward func()

	object
	id         uint64 // in the trace
	path       string // from the model's class: ResNet.layer1.0
	prefix     string // of its parameters' names: layer1.0.
	parent     *Module
	parameters []*Tensor // its own and its descendants'
	evaluating bool
}

// member says what a tensor is to a model, for as long as a module or an optimizer holds it.
type member struct {
	name    string
	module  uint64
	holders int
}

// Module makes an empty model of the given class, and names it.
func (s *Scope) Module(name, class string) *Module {
	m := &Module{path: class}
	s.adopt(name, &m.object, class)
	m.id = s.engine.tracer.module(m.path)
	return m
}

// Child adds a sublayer. A name that is a number is an index, as in PyTorch's Sequential.
func (m *Module) Child(name, class string) *Module {
	child := &Module{path: m.path + "." + name, prefix: m.prefix + name + ".", parent: m}
	m.adopt(m.newStep(name), &child.object, class)
	child.id = m.engine.tracer.module(child.path)
	return child
}

func (m *Module) newStep(name string) string {
	step := "." + name
	if _, err := strconv.Atoi(name); err == nil {
		step = "[" + name + "]"
	}
	if m.find(step) >= 0 {
		m.engine.fail("%s already has a %q", m.path, name)
	}
	return step
}

// Parameter adds t as a leaf that requires a gradient, and returns it.
func (m *Module) Parameter(name string, t *Tensor) *Tensor {
	m.engine.checkAlive(t)
	tied := t.member != nil
	m.add(name, t.SetRequiresGrad(true), trace.RoleParameter)
	for owner := m; owner != nil; owner = owner.parent {
		if !tied || !slices.Contains(owner.parameters, t) {
			owner.parameters = append(owner.parameters, t)
		}
	}
	return t
}

// Buffer adds t as state that is not trained, and returns it.
func (m *Module) Buffer(name string, t *Tensor) *Tensor {
	m.add(name, t, trace.RoleBuffer)
	return t
}

func (m *Module) add(name string, t *Tensor, role trace.Role) {
	step := m.newStep(name)
	m.engine.expectDense(t)
	m.take(t)
	if t.member == nil {
		t.member = &member{name: m.prefix + name, module: m.id}
		t.setRole(role, t.member, "")
	}
	m.slots = append(m.slots, memberSlot(step, t))
}

// memberSlot takes over a reference to t. When the last such slot goes, t is an ordinary tensor again.
func memberSlot(step string, t *Tensor) slot {
	t.member.holders++
	return slot{step: step, tensor: t, lastly: func() {
		if t.member.holders--; t.member.holders > 0 {
			return
		}
		t.member = nil
		t.dropRole()
		if t.grad != nil && t.refs > 1 {
			t.grad.setRole(trace.RoleNone, &member{}, "")
		}
	}}
}

func (t *Tensor) setRole(role trace.Role, of *member, suffix string) {
	if t.sparse != nil {
		t.sparse.indices.setRole(role, of, suffix)
		t.sparse.values.setRole(role, of, suffix)
	} else if t.storage.role != role {
		t.storage.role = role
		t.engine.tracer.role(t, role, of, suffix)
	}
}

// dropRole takes t's role away, if its memory will outlive the reference that the caller is about to release.
func (t *Tensor) dropRole() {
	if t.refs > 1 || t.sparse == nil && t.storage.refs > 1 {
		t.setRole(trace.RoleNone, &member{}, "")
	}
}

// Enter opens the scope of the module's forward function, which must call it directly and defer its Exit.
// What is allocated until then is attributed to the module.
func (m *Module) Enter() *Scope {
	m.checkAlive()
	return m.engine.enter(m)
}

// Engine returns the engine that the module belongs to.
func (m *Module) Engine() *Engine { return m.engine }

// Parameters returns those of the module and its sublayers, in the order that they were added.
func (m *Module) Parameters() []*Tensor { return slices.Clone(m.parameters) }

// SetTraining switches the module and its sublayers between training, as they begin, and evaluation.
func (m *Module) SetTraining(training bool) { m.evaluating = !training }

// Training reports whether neither the module nor one around it was set to evaluation.
func (m *Module) Training() bool { return !m.evaluating && (m.parent == nil || m.parent.Training()) }
