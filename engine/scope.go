package engine

import (
	"slices"
)

// object is something that holds tensors and other objects under names: a scope, a list, a module or
// an optimizer. Each has one owner, so objects need no counts and make no cycles.
type object struct {
	engine   *Engine
	class    string
	slots    []slot
	list     bool
	released bool
}

// slot is one reference of an object, to a tensor or to another object.
type slot struct {
	step   string // as Python would write it: history, .weight, [*]
	tensor *Tensor
	object *object
	// lastly, if set, runs before the reference is dropped.
	lastly func()
}

func (o *object) checkAlive() {
	if o.released {
		o.engine.fail("a %s was used after its release", o.class)
	}
}

// set replaces the slot with the same step, and releases that afterwards, as Python's assignment does.
func (o *object) set(s slot) {
	i := o.find(s.step)
	if i < 0 {
		o.slots = append(o.slots, s)
		return
	}
	old := o.slots[i]
	o.slots[i] = s
	old.release()
}

func (o *object) find(step string) int {
	return slices.IndexFunc(o.slots, func(s slot) bool { return s.step == step })
}

// take returns a reference to t for one of o's slots.
func (o *object) take(t *Tensor) *Tensor {
	o.checkAlive()
	o.engine.checkAlive(t)
	return t.claim()
}

// adopt makes child a new object of o's.
func (o *object) adopt(step string, child *object, class string) {
	o.checkAlive()
	child.engine, child.class = o.engine, class
	o.set(slot{step: step, object: child})
}

func (o *object) clear() {
	slots := o.slots
	o.slots = nil
	for _, s := range slots {
		s.release()
	}
}

func (s slot) release() {
	if s.lastly != nil {
		s.lastly()
	}
	s.tensor.release()
	if s.object != nil {
		s.object.released = true
		s.object.clear()
	}
}

// Scope holds a function's variables.
type Scope struct {
	object
	depth  int     // frames from the goroutine's first to the function's; 0 if nothing is recorded
	module *Module // that the function is the forward of
}

// Enter opens a scope for the calling function, which must defer its Exit.
func (e *Engine) Enter() *Scope { return e.enter(nil) }

// enter must be called straight from the method that the scope's function calls.
func (e *Engine) enter(module *Module) *Scope {
	s := &Scope{object: object{engine: e, class: "scope"}, module: module}
	if e.tracer.on() {
		s.depth = len(e.tracer.callers(callersOfEnter))
	}
	e.scopes = append(e.scopes, s)
	return s
}

// Exit releases the scope's variables. To return one, pass it through Temporary first.
func (s *Scope) Exit() {
	e := s.engine
	if len(e.scopes) == 1 || e.scopes[len(e.scopes)-1] != s {
		e.fail("Exit must close the scope that was entered last")
	}
	e.scopes = e.scopes[:len(e.scopes)-1]
	s.released = true
	s.clear()
	for m := s.module; m != nil; m = m.parent {
		if m.AfterForward != nil {
			m.AfterForward()
		}
	}
}

// Let names t, and returns it. Whatever had the name before is released.
func (s *Scope) Let(name string, t *Tensor) *Tensor {
	s.set(slot{step: name, tensor: s.take(t)})
	return t
}

// Del deletes a name: that of a tensor, list, module or optimizer.
func (s *Scope) Del(name string) {
	i := s.find(name)
	if i < 0 {
		s.engine.fail("nothing is named %q", name)
	}
	old := s.slots[i]
	s.slots = slices.Delete(s.slots, i, i+1)
	old.release()
}

// List is a list of tensors.
type List struct{ object }

// List makes an empty list, and names it.
func (s *Scope) List(name string) *List {
	l := &List{object{list: true}}
	s.adopt(name, &l.object, "list")
	return l
}

// Append adds t to the list, which holds it.
func (l *List) Append(t *Tensor) {
	l.slots = append(l.slots, slot{step: "[*]", tensor: l.take(t)})
	l.engine.tracer.defineLine()
}

// Len returns the number of tensors.
func (l *List) Len() int { return len(l.slots) }

// At returns the i'th tensor.
func (l *List) At(i int) *Tensor {
	if i < 0 || i >= len(l.slots) {
		l.engine.fail("index %d is out of range for a list of %d", i, len(l.slots))
	}
	return l.slots[i].tensor
}

// Clear releases all the tensors.
func (l *List) Clear() { l.clear() }
