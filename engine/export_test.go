package engine

import "slices"

// NodeNames returns the sorted names of the nodes in t's graph.
func NodeNames(t *Tensor) (names []string) {
	for _, n := range t.engine.plan(t.gradientTarget()).order {
		names = append(names, n.name)
	}
	slices.Sort(names)
	return names
}

// DeleteAll deletes the outermost scope's names.
func DeleteAll(e *Engine) { e.clear() }
