package explain

import (
	"slices"
	"strings"

	"github.com/gradtrace/gradtrace/analyze"
	"github.com/gradtrace/gradtrace/internal/holders"
	"github.com/gradtrace/gradtrace/internal/stores"
	"github.com/gradtrace/gradtrace/trace"
)

// holding is everything that one holder has in one census.
type holding struct {
	holder   *holders.Holder
	seen     *holders.Analysis
	suspects []*suspect
	bytes    int64
}

// standing finds the faults that a census shows by itself, with no trend over steps: a cycle made
// once, a view of something huge, and the graphs that a loop between or after the steps has piled up.
func (in *inquiry) standing(known []*suspect) []*suspect {
	taken := map[place]bool{}
	blamed := map[string]bool{}
	for _, s := range known {
		taken[s.place] = true
		for _, h := range s.members() {
			blamed[h.Name] = true
		}
	}
	worst := map[string]*holding{}
	var names []string
	for _, census := range in.Censuses {
		for _, h := range in.holdings(in.analysis(census), taken) {
			name := h.holder.Name
			if blamed[name] || !in.isFault(h) {
				continue
			}
			if worst[name] == nil {
				names = append(names, name)
			}
			if worst[name] == nil || h.bytes >= worst[name].bytes {
				worst[name] = h
			}
		}
	}
	var suspects []*suspect
	for _, name := range names {
		suspects = append(suspects, worst[name].suspects...)
	}
	return suspects
}

func (in *inquiry) holdings(seen *holders.Analysis, skip map[place]bool) []*holding {
	type key struct {
		holder *holders.Holder
		place
	}
	var all []*holding
	byHolder, byPlace := map[*holders.Holder]*holding{}, map[key]*suspect{}
	for v := range seen.Objects {
		at, ok := in.placeOf(&seen.Objects[v])
		holder := seen.Of(v)
		if !ok || holder == nil || skip[at] {
			continue
		}
		h := byHolder[holder]
		if h == nil {
			h = &holding{holder: holder, seen: seen}
			byHolder[holder], all = h, append(all, h)
		}
		s := byPlace[key{holder, at}]
		if s == nil {
			s = &suspect{place: at, holder: holder, seen: seen, Trend: analyze.Trend{From: seen.Objects[v].Step, To: seen.Step}}
			byPlace[key{holder, at}], h.suspects = s, append(h.suspects, s)
		}
		s.vertices, s.Count, s.From = append(s.vertices, v), s.Count+1, min(s.From, seen.Objects[v].Step)
		if !at.nodes {
			s.Bytes += seen.Objects[v].Bytes
			h.bytes += seen.Objects[v].Bytes
		}
	}
	return all
}

func (in *inquiry) isFault(h *holding) bool {
	switch h.suspects[0].kind() {
	case holders.GraphCycle:
		return h.bytes >= cycleBytes
	case holders.PythonCycle:
		return h.bytes >= noteBytes
	case holders.Reference:
		return h.bytes >= garbageBytes && in.pilesUpGraphs(h) || h.bytes >= noteBytes && (&cause{h.suspects}).isViews()
	default:
		return false
	}
}

// pilesUpGraphs reports whether a holder collects many results of a line that backward never runs
// through. The many nodes of one recurrent forward pass have no such collector.
func (in *inquiry) pilesUpGraphs(h *holding) bool {
	const many = 6
	type operation struct {
		stack trace.StackID // not the canonical one, which like layers share
		name  trace.StringID
	}
	repeats, counts := 0, map[operation]int{}
	for _, s := range h.suspects {
		for _, v := range s.vertices {
			if o := &h.seen.Objects[v]; s.nodes && !in.Differentiated[s.stack] && s.stack != 0 {
				counts[operation{o.Stack, o.Name}]++
				repeats = max(repeats, counts[operation{o.Stack, o.Name}])
			}
		}
	}
	return repeats >= many && slices.ContainsFunc(h.suspects[0].members(), func(member *holders.Holder) bool {
		if member.Kind != holders.Reference {
			return false
		}
		if slices.ContainsFunc(member.Path.Containers(), func(c *holders.Path) bool { return c.Length >= many }) {
			return true
		}
		strength := stores.Into(member.Path.Variable())
		return slices.ContainsFunc(h.suspects, func(s *suspect) bool {
			line := in.defs.Site(s.stack).Source
			return s.nodes && s.Count >= many && strength(line) == stores.Accumulates && strings.Contains(line, "+")
		})
	})
}

// concatenatesOntoItself tells a tensor that is regrown from its own contents, which is a leak,
// from a variable that is given ever longer batches.
func (in *inquiry) concatenatesOntoItself(s *suspect) bool {
	for _, h := range s.members() {
		if h.Kind != holders.Reference {
			continue
		}
		strength := stores.Into(h.Path.Variable())
		// `x = x.to(device)` also reads what it assigns, but copies nothing of the last step.
		if slices.ContainsFunc(in.defs.Frames(s.stack), func(f trace.Frame) bool {
			return strength(f.Source) >= stores.Accumulates && (concatenates(f.Source) || concatenates(s.origin.Operator))
		}) {
			return true
		}
	}
	if !concatenates(s.origin.Operator) && !concatenates(in.defs.Site(s.stack).Source) {
		return false
	}
	// Longer batches make everything else that is alive at a step's end longer too.
	return !slices.ContainsFunc(in.Origins, func(other *analyze.Origin) bool {
		return other.Trend().Shape == analyze.Resized && !concatenates(other.Operator) && !concatenates(in.defs.Site(other.Stack).Source)
	}) && in.onlyCopiesGrow(s)
}

// onlyCopiesGrow reports whether the work inside a step grew by no more than a few copies of the suspect.
func (in *inquiry) onlyCopiesGrow(s *suspect) bool {
	bins := in.Device(s.device).ByStep
	first := max(0, slices.IndexFunc(bins, func(b analyze.Bin) bool { return b.Step > s.From }))
	last := max(first, len(bins)-2)
	swing := func(b analyze.Bin) int64 { return b.Max - b.Min }
	return swing(bins[last])-swing(bins[first]) <= 3*s.Bytes/2
}

func concatenates(text string) bool {
	return slices.ContainsFunc([]string{"::cat", "::concat", "stack", "cat(", "concatenate("}, func(word string) bool { return strings.Contains(text, word) })
}
