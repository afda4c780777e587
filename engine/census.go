package engine

import "github.com/gradtrace/gradtrace/trace"

// census writes who refers to whom. The engine knows every live tensor, so what the scopes do not
// reach is in the census too: only a cycle can be keeping it alive.
type census struct {
	*tracer
	vertices   map[any]uint64
	unvisited  []any
	references []trace.Event
}

// rootVertex refers to the scopes.
const rootVertex = 0

func (t *tracer) census(flags trace.Flags) {
	if !t.on() {
		return
	}
	e, c := t.engine, census{tracer: t, vertices: map[any]uint64{}}
	t.write(trace.Event{Kind: trace.KindCensus, Flags: flags})
	pcs := t.callers(callersOfCaller)
	for _, s := range e.scopes {
		name, stack := s.class, trace.StackID(0)
		if s.depth > 0 && s.depth <= len(pcs) {
			_, name = splitFunction(frameAt(pcs[s.depth-1]).Function)
			stack = t.number(pcs[:s.depth])
		}
		c.scope(&s.object, name, stack)
	}
	if unnamed := e.unnamed(); len(unnamed.slots) > 0 {
		c.scope(unnamed, unnamed.class, t.number(pcs))
	}
	for tensor := e.newest; tensor != nil; tensor = tensor.older {
		c.vertex(tensor)
	}
	for len(c.unvisited) > 0 {
		subject := c.unvisited[0]
		c.unvisited = c.unvisited[1:]
		c.visit(subject)
	}
	for _, reference := range c.references {
		t.write(reference)
	}
	t.write(trace.Event{Kind: trace.KindCensusEnd})
}

// unnamed lists the tensors that the engine itself holds for the moment, which are not garbage.
func (e *Engine) unnamed() *object {
	o := &object{class: "engine"}
	add := func(step string, t *Tensor) {
		if t != nil {
			o.slots = append(o.slots, slot{step: step, tensor: t})
		}
	}
	for _, t := range e.temporaries {
		add("temporaries[*]", t)
	}
	for _, p := range e.pins {
		if p.unnamed {
			add("temporaries[*]", p.tensor)
		}
	}
	if e.pass != nil {
		for _, n := range e.pass.order {
			add("pending_gradients[*]", e.pass.inbox[n])
		}
		for _, t := range e.pass.outbox {
			add("pending_gradients[*]", t)
		}
	}
	return o
}

func (c *census) scope(o *object, name string, stack trace.StackID) {
	id := c.add(o, trace.ObjectScope, trace.Event{Name: c.define.String(name), Stack: stack})
	c.references = append(c.references, trace.Event{Kind: trace.KindReference, ID: rootVertex, Ref: id})
}

func (c *census) add(subject any, class trace.ObjectClass, event trace.Event) uint64 {
	event.Kind, event.Flags, event.ID = trace.KindObject, trace.Flags(class), uint64(len(c.vertices)+1)
	c.vertices[subject] = event.ID
	c.unvisited = append(c.unvisited, subject)
	c.write(event)
	return event.ID
}

// vertex returns the number of an object, tensor, node or storage, and writes it if it is new.
func (c *census) vertex(subject any) uint64 {
	if id, known := c.vertices[subject]; known {
		return id
	}
	var class trace.ObjectClass
	var event trace.Event
	switch s := subject.(type) {
	case *object:
		class, event.Name = trace.ObjectPlain, c.define.String(s.class)
		if s.list {
			event.Bytes = int64(len(s.slots))
		}
	case *Tensor:
		class, event.Bytes = trace.ObjectTensor, s.values().count()*s.dtype.size()
	case *node:
		class, event.Ref = trace.ObjectNode, s.id
	case *storage:
		class, event.Ref, event.Device = trace.ObjectBlock, s.block.Address, c.engine.config.Device
	}
	return c.add(subject, class, event)
}

func (c *census) visit(subject any) {
	from := c.vertices[subject]
	switch s := subject.(type) {
	case *object:
		for _, slot := range s.slots {
			refer(c, from, slot.step, slot.tensor)
			refer(c, from, slot.step, slot.object)
		}
	case *Tensor:
		refer(c, from, "", s.storage)
		refer(c, from, ".grad_fn", s.gradFn)
		refer(c, from, ".grad", s.grad)
		refer(c, from, "._base", s.base)
		if s.sparse != nil {
			refer(c, from, "._indices()", s.sparse.indices)
			refer(c, from, "._values()", s.sparse.values)
		}
	case *node:
		for _, edge := range s.edges {
			refer(c, from, ".next_functions", edge.to)
		}
		for _, saved := range s.saved {
			refer(c, from, "._saved_"+saved.name, saved.tensor)
		}
		refer(c, from, ".variable", s.variable)
	}
}

// refer adds a reference, unless it leads nowhere.
func refer[T object | Tensor | node | storage](c *census, from uint64, step string, to *T) {
	if to != nil {
		c.references = append(c.references, trace.Event{Kind: trace.KindReference, ID: from, Ref: c.vertex(to), Name: c.define.String(step)})
	}
}
