package explain

import (
	"cmp"
	"maps"
	"regexp"
	"slices"

	"github.com/gradtrace/gradtrace/analyze"
	"github.com/gradtrace/gradtrace/internal/holders"
	"github.com/gradtrace/gradtrace/internal/live"
	"github.com/gradtrace/gradtrace/internal/stores"
	"github.com/gradtrace/gradtrace/trace"
)

// place is what an origin, and a census's blocks and nodes, are matched by.
type place struct {
	stack  trace.StackID
	device trace.Device
	nodes  bool
}

func (in *inquiry) placeOf(o *live.Object) (place, bool) {
	if o.Class == trace.ObjectNode {
		return place{stack: in.defs.Canonical(o.Stack), nodes: true}, true
	}
	return place{stack: in.defs.Canonical(o.Stack), device: o.Device}, o.Class == trace.ObjectBlock
}

// suspect is blocks or nodes from one stack that outlive their step, and who was seen to hold them.
type suspect struct {
	place
	analyze.Trend // Flat if only a census speaks against it
	origin        *analyze.Origin

	holder *holders.Holder // nil if no census saw enough of them
	// blamed is holder, or those of its members that collect; the others only happen to share.
	blamed   []*holders.Holder
	seen     *holders.Analysis
	vertices []int // in seen, those that holder holds
}

// cause is the suspects that one change to the program would free.
type cause struct {
	suspects []*suspect // the most bytes first
}

// causes finds what accumulates, step by step or otherwise, and groups it.
func (in *inquiry) causes() []*cause {
	in.growth = map[trace.Device]int64{}
	var suspects []*suspect
	for _, origin := range in.Origins {
		s := &suspect{place: place{origin.Stack, origin.Device, origin.Nodes}, Trend: origin.Trend(), origin: origin}
		if s.Shape == analyze.Growing || s.Shape == analyze.Resized {
			in.growth[s.device] += int64(s.BytesPerStep)
		}
		if s.Shape != analyze.Flat {
			suspects = append(suspects, s)
		}
	}
	in.identify(suspects)
	suspects = slices.DeleteFunc(suspects, func(s *suspect) bool { return !in.accumulates(s) })
	suspects = append(suspects, in.standing(suspects)...)
	for _, s := range suspects {
		s.blamed = in.collectors(s)
	}
	slices.SortStableFunc(suspects, func(a, b *suspect) int { return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), cmp.Compare(b.Count, a.Count)) })
	return in.group(suspects)
}

// identify finds each suspect's holder in the census that saw the most of it. The latest is not
// always that one: the locals of main() are gone by the end.
func (in *inquiry) identify(suspects []*suspect) {
	wanted := map[place]*suspect{}
	for _, s := range suspects {
		wanted[s.place] = s
	}
	for _, census := range slices.Backward(in.Censuses) {
		present := map[*suspect][]int{}
		for v := range census.Objects {
			if at, ok := in.placeOf(&census.Objects[v]); ok && wanted[at] != nil {
				present[wanted[at]] = append(present[wanted[at]], v)
			}
		}
		for s, vertices := range present {
			if len(vertices) > len(s.vertices) {
				s.consider(in.analysis(census), vertices)
			}
		}
	}
	for _, s := range suspects {
		// One survivor in a plain variable is the loop's own, and says nothing of the others.
		if len(s.vertices) == 1 && s.Shape != analyze.Resized && isVariable(s.holder) {
			s.holder, s.seen, s.vertices = nil, nil, nil
		}
	}
}

func isVariable(h *holders.Holder) bool {
	if h.Kind == holders.Joint {
		return !slices.ContainsFunc(h.Members, func(m *holders.Holder) bool { return !isVariable(m) })
	}
	return h.Kind == holders.Reference && len(h.Path.Containers()) == 0
}

// consider takes the holder of most of the vertices, if it holds more than the one known so far.
func (s *suspect) consider(seen *holders.Analysis, vertices []int) {
	held := map[*holders.Holder][]int{}
	weight := map[*holders.Holder]int64{}
	var best *holders.Holder
	for _, v := range vertices {
		h := seen.Of(v)
		if h == nil {
			continue
		}
		held[h] = append(held[h], v)
		// A holder that holds alone, and one that can hold many, win a tie.
		weight[h] += 4 * max(1, seen.Objects[v].Bytes)
		if len(held[h]) == 1 && h.Kind != holders.Joint {
			weight[h]++
		}
		if len(held[h]) == 1 && !isVariable(h) {
			weight[h] += 2
		}
		if weight[h] > weight[best] {
			best = h
		}
	}
	if len(held[best]) > len(s.vertices) {
		s.holder, s.seen, s.vertices = best, seen, held[best]
	}
}

// accumulates dismisses the trends that have an innocent reading.
func (in *inquiry) accumulates(s *suspect) bool {
	switch s.Shape {
	case analyze.Sawtooth:
		return s.holder != nil && s.kind() == holders.PythonCycle
	case analyze.Resized:
		return in.concatenatesOntoItself(s)
	default:
		// Layers that are unfrozen one by one gain gradients and optimizer state.
		return len(s.vertices) == 0 || s.kind() != holders.Reference || slices.ContainsFunc(s.vertices, func(v int) bool {
			role := s.seen.Objects[v].Role
			return role != trace.RoleGradient && role != trace.RoleOptimizer
		}) || in.modelsAccumulate()
	}
}

// modelsAccumulate reports whether parameters were still being made late in the run.
func (in *inquiry) modelsAccumulate() bool {
	return slices.ContainsFunc(in.Censuses, func(c *live.Census) bool {
		steps := map[uint32]bool{}
		for _, o := range c.Objects {
			if o.Role == trace.RoleParameter {
				steps[o.Step] = true
			}
		}
		return len(steps) >= fewestSteps
	})
}

// members returns the holders that all hold the suspect.
func (s *suspect) members() []*holders.Holder {
	switch {
	case s.holder == nil:
		return nil
	case s.holder.Kind == holders.Joint:
		return s.holder.Members
	}
	return []*holders.Holder{s.holder}
}

// kind is how the suspect is held. What a cycle and a variable both hold, the variable holds.
func (s *suspect) kind() holders.Kind {
	kind := holders.Outside
	for _, h := range s.members() {
		kind = min(kind, h.Kind)
	}
	return kind
}

// container returns the container on a holder's path that has an element for each survivor.
func (s *suspect) container(h *holders.Holder) *holders.Path {
	if h.Kind != holders.Reference {
		return nil
	}
	births := map[uint32]bool{}
	for _, v := range s.vertices {
		births[s.seen.Objects[v].Step] = true
	}
	containers := h.Path.Containers()
	for _, c := range containers {
		if 2*c.Length > int64(len(births)) {
			return c
		}
	}
	return nil
}

// collectors picks, from the holders that share a suspect, those that made it pile up: a container
// with an element for each survivor, or else a variable that is updated from its own value.
func (in *inquiry) collectors(s *suspect) []*holders.Holder {
	members := slices.DeleteFunc(slices.Clone(s.members()), func(h *holders.Holder) bool { return h.Kind != s.kind() })
	if len(members) < 2 || s.kind() != holders.Reference {
		return members
	}
	for _, collects := range []func(*holders.Holder) bool{
		func(h *holders.Holder) bool { return s.container(h) != nil },
		func(h *holders.Holder) bool {
			return stores.Into(h.Path.Variable())(in.storeInto(h.Path, nil).Source) >= stores.Accumulates
		},
		(*holders.Holder).OfUser,
	} {
		if chosen := slices.DeleteFunc(slices.Clone(members), func(h *holders.Holder) bool { return !collects(h) }); len(chosen) > 0 {
			return chosen
		}
	}
	return members
}

var namedKey = regexp.MustCompile(`\["[^"]*"\]`)

// keys returns the names that tie a suspect to others of the same cause.
func (in *inquiry) keys(s *suspect) []string {
	if s.holder == nil {
		return []string{""}
	}
	var keys []string
	for _, h := range s.blamed {
		switch h.Kind {
		case holders.Reference:
			path := cmp.Or(s.container(h), h.Path)
			// The same attribute of several layers, filled by the same line, is one mistake.
			keys = append(keys, namedKey.ReplaceAllString(path.String(), "[*]"), path.Variable()+" from "+analyze.SiteOf(in.defs.Site(s.stack)).String())
		default:
			keys = append(keys, h.Name)
		}
	}
	return keys
}

// group joins the suspects that share a key.
func (in *inquiry) group(suspects []*suspect) []*cause {
	parent := map[string]string{}
	root := func(key string) string {
		for next, joined := parent[key]; joined; next, joined = parent[key] {
			key = next
		}
		return key
	}
	firstKeys := make([]string, len(suspects))
	for i, s := range suspects {
		keys := in.keys(s)
		firstKeys[i] = keys[0]
		for _, key := range keys[1:] {
			if a, b := root(keys[0]), root(key); a != b {
				parent[b] = a
			}
		}
	}
	var causes []*cause
	byRoot := map[string]*cause{}
	for i, s := range suspects {
		key := root(firstKeys[i])
		if byRoot[key] == nil {
			byRoot[key] = &cause{}
			causes = append(causes, byRoot[key])
		}
		byRoot[key].suspects = append(byRoot[key].suspects, s)
	}
	return causes
}

// heaviest returns the keys of a tally, the largest value first.
func heaviest[K cmp.Ordered, V int64 | float64](tally map[K]V) []K {
	return slices.SortedFunc(maps.Keys(tally), func(a, b K) int { return cmp.Or(cmp.Compare(tally[b], tally[a]), cmp.Compare(a, b)) })
}
