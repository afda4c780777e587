package holders

import (
	"cmp"
	"slices"
	"strings"
	"unicode"

	"github.com/gradtrace/gradtrace/trace"
)

// Path is a way from a variable to some objects, written as Python. Elements of one container
// have one path.
type Path struct {
	// Scope is the module or function that has the variable. Frame is where that function was
	// running, or 0 for a module.
	Scope string
	Frame trace.StackID
	// OfUser is set if the scope is the main module or one of the user's frames.
	OfUser bool
	// Length is that of the longest container at this path, and Total that of them all. Limit is
	// the most that one can hold, or 0 if it has no bound.
	Length, Total, Limit int64
	Type                 string

	parent       *Path
	step         string
	depth        int
	children     map[string]*Path
	registry     string // "_modules", "_parameters" or "_buffers", if this is that dict of a module
	model        *Path  // the outermost module on the way
	isParameters bool
	isMirror     bool // it goes through IPython's own copy of a reference that the user knows by another name
}

const (
	anyElement   = "[*]"
	deepestPath  = 16
	fewestKeyed  = 8 // a dict with this many tensors under names is a collection, not a record
	mainModule   = "__main__"
	localsOf     = ".<locals>."
	andSoOn      = "..."
	parametersOf = ".parameters()"
)

var notebookMirrors = []string{".user_ns_hidden", ".displayhook", ".last_execution_result"}

func (p *Path) String() string {
	if p.parent == nil {
		return p.step
	}
	return p.parent.String() + p.step
}

// Containers returns the paths of the containers whose elements the path goes through, outermost first.
func (p *Path) Containers() []*Path {
	var containers []*Path
	for ; p.parent != nil; p = p.parent {
		if p.step == anyElement && p.parent.Length > 0 {
			containers = append(containers, p.parent)
		}
	}
	slices.Reverse(containers)
	return containers
}

// Variable returns the last name on the path: the variable or attribute that has the reference.
func (p *Path) Variable() string {
	for ; p.parent != nil; p = p.parent {
		if _, local, found := strings.Cut(p.step, `.f_locals["`); found {
			return strings.TrimSuffix(local, `"]`)
		}
		if p.parent.step == ".__closure__" || p.parent.step == ".__defaults__" {
			return strings.Trim(p.step, `["]`)
		}
		if name := strings.TrimPrefix(p.step, "."); name != "" && (unicode.IsLetter(rune(name[0])) || name[0] == '_') {
			return name
		}
	}
	return ""
}

// TypesFrom returns the types of the objects from an earlier part of the path on, or of them all
// if that is nil.
func (p *Path) TypesFrom(earlier *Path) (types []string) {
	for ; p != nil; p = p.parent {
		if types = append(types, p.Type); p == earlier {
			break
		}
	}
	return types
}

func (p *Path) child(step string) *Path {
	switch {
	case step == "" || p.step == andSoOn:
		return p
	case p.depth == deepestPath, step[0] == '.' && p.depth > 1 && step == p.step && p.parent.step == step: // a linked list
		step = andSoOn
	}
	next := p.children[step]
	if next == nil {
		if p.children == nil {
			p.children = map[string]*Path{}
		}
		next = &Path{Scope: p.Scope, Frame: p.Frame, OfUser: p.OfUser, parent: p, step: step, depth: p.depth + 1}
		next.isMirror = p.isMirror || slices.Contains(notebookMirrors, step)
		p.children[step] = next
	}
	return next
}

// inRegistry spells an entry of a module's registry as the program does: model.fc, and not
// model._modules["fc"].
func (p *Path) inRegistry(step string) *Path {
	module := p.parent
	model := cmp.Or(module.model, module)
	if p.registry == "_parameters" {
		all := model.child(parametersOf).child(anyElement)
		all.isParameters = true
		return all
	}
	if key, quoted := strings.CutPrefix(step, `["`); quoted {
		if key = strings.TrimSuffix(key, `"]`); key != "" && !unicode.IsDigit(rune(key[0])) {
			step = "." + key
		} else {
			step = anyElement
		}
	}
	entry := module.child(step)
	if p.registry == "_modules" {
		entry.model = model
	}
	return entry
}

// step returns the path through a reference from an outer object.
func (a *Analysis) step(reference int32) *Path {
	from := a.References[reference].From
	path, step := cmp.Or(a.paths[from], a.parameters[from]), a.name(reference)
	if path.registry != "" && step != "" {
		return path.inRegistry(step)
	}
	if isCache(a.defs.String(a.Objects[from].Name)) && a.defs.String(a.Objects[a.References[reference].To].Name) == "dict" && step == anyElement {
		return path // the cache's own table
	}
	if strings.HasPrefix(step, "[") && a.isElement(from, step) {
		step = anyElement
	}
	next := path.child(step)
	if step == "._modules" || step == "._parameters" || step == "._buffers" {
		next.registry = step[1:]
	}
	return next
}

func isCache(typeName string) bool { return strings.HasSuffix(typeName, "_lru_cache_wrapper") }

// isElement reports whether a subscript picks one of many like things, and not a field of a record.
func (a *Analysis) isElement(container int32, step string) bool {
	entries := len(a.graph.Out(container))
	if strings.HasPrefix(step, `["`) {
		return entries >= fewestKeyed || entries > 1 && strings.ContainsFunc(step, unicode.IsDigit)
	}
	return entries >= fewestKeyed || a.defs.String(a.Objects[container].Name) != "tuple"
}

// isOuter reports whether an object only leads to tensors, rather than being one in effect.
func (a *Analysis) isOuter(v int32) bool {
	o := &a.Objects[v]
	if o.Class != trace.ObjectPlain {
		return o.Class == trace.ObjectScope
	}
	return o.Bytes > 0 || !strings.HasSuffix(a.defs.String(o.Name), "ndarray")
}

// nameOuter gives each outer object its shortest path, from the scope that the user knows best.
func (a *Analysis) nameOuter() {
	var tiers [4][]int32
	for _, reference := range a.graph.Out(0) {
		v := a.References[reference].To
		if !a.isOuter(v) || a.paths[v] != nil {
			continue
		}
		o := &a.Objects[v]
		scope := a.defs.String(o.Name)
		tier, prefix := 2, scope+"."
		switch frame, _ := a.defs.Call(o.Stack); {
		case o.Class != trace.ObjectScope:
			tier, prefix = 3, scope
		case strings.HasPrefix(scope, "<") && o.Stack == 0: // what the interpreter itself holds
			tier, prefix = 3, ""
		case scope == mainModule || scope == "<module>":
			tier, prefix = 0, ""
		case o.Stack != 0 && a.defs.Frame(frame).User:
			tier, prefix = 1, scope+localsOf
		case o.Stack != 0:
			tier, prefix = 3, scope+localsOf
		}
		a.paths[v], a.via[v] = &Path{Scope: scope, Frame: o.Stack, OfUser: tier <= 1, step: prefix}, reference
		tiers[tier] = append(tiers[tier], v)
	}
	// An outer frame's variable outlasts an inner one's, so it is the better name.
	slices.SortStableFunc(tiers[1], func(v, w int32) int {
		return len(a.defs.Frames(a.Objects[v].Stack)) - len(a.defs.Frames(a.Objects[w].Stack))
	})
	a.spread(tiers[0])
	for _, frame := range tiers[1] {
		a.spread([]int32{frame})
	}
	a.spread(tiers[2])
	a.spread(tiers[3])
}

func (a *Analysis) spread(queue []int32) {
	for next := 0; next < len(queue); next++ {
		for _, reference := range a.publicFirst(queue[next]) {
			to := a.References[reference].To
			if a.paths[to] != nil || a.parameters[to] != nil {
				continue
			}
			path, o := a.step(reference), &a.Objects[to]
			if !a.isOuter(to) {
				if path.isParameters && o.Class == trace.ObjectTensor && a.paths[queue[next]] != nil {
					a.parameters[to], queue = path, append(queue, to)
				}
				continue
			}
			if path.Type == "" {
				path.Type = a.defs.String(o.Name)
			}
			// An instance's __dict__ shares its path, and is no container of the program's.
			if a.References[reference].Name != 0 || path.Type != "" && !a.hasAttributes(to) {
				path.Length, path.Total = max(path.Length, o.Bytes), path.Total+o.Bytes
			}
			if o.Limit > 0 && o.Bytes == 0 { // a cache has no length of its own
				path.Length = max(path.Length, min(o.Limit, int64(len(a.graph.Out(to))/2)))
			}
			path.Limit = max(path.Limit, o.Limit)
			a.paths[to], a.via[to] = path, reference
			queue = append(queue, to)
		}
	}
}

// publicFirst returns a vertex's references, with a scope's private names last: `Out` before `_oh`.
func (a *Analysis) publicFirst(v int32) []int32 {
	if a.Objects[v].Class != trace.ObjectScope {
		return a.graph.Out(v)
	}
	var public, private []int32
	for _, reference := range a.graph.Out(v) {
		if strings.HasPrefix(a.name(reference), "_") {
			private = append(private, reference)
		} else {
			public = append(public, reference)
		}
	}
	return append(public, private...)
}

func (a *Analysis) hasAttributes(v int32) bool {
	out := a.graph.Out(v)
	return len(out) > 0 && strings.HasPrefix(a.name(out[0]), ".")
}

// Containers returns the paths at which there are containers, in the order of their objects.
func (a *Analysis) Containers() []*Path {
	var containers []*Path
	seen := map[*Path]bool{}
	for _, path := range a.paths {
		if path != nil && path.Length > 0 && !seen[path] {
			containers, seen[path] = append(containers, path), true
		}
	}
	return containers
}
