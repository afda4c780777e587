package convert

import (
	"cmp"
	"slices"
	"strings"
)

// stepFinder finds the ends of steps among record_function annotations: those of the optimizer,
// or failing that those of the profiler's schedule.
type stepFinder struct{ optimizer, profiler []boundary }

type boundary struct {
	at    int64
	depth int // +1 at a start, -1 at an end
}

func (f *stepFinder) begin(name string, at int64) { f.add(name, boundary{at, +1}) }
func (f *stepFinder) end(name string, at int64)   { f.add(name, boundary{at, -1}) }

func (f *stepFinder) add(name string, b boundary) {
	switch {
	case strings.HasPrefix(name, "Optimizer.step#"):
		f.optimizer = append(f.optimizer, b)
	case strings.HasPrefix(name, "ProfilerStep#"):
		f.profiler = append(f.profiler, b)
	}
}

// ends returns the times in order. An optimizer that wraps another makes one step, not two.
func (f *stepFinder) ends() (times []int64) {
	boundaries := f.optimizer
	if len(boundaries) == 0 {
		boundaries = f.profiler
	}
	slices.SortStableFunc(boundaries, func(a, b boundary) int { return cmp.Compare(a.at, b.at) })
	depth := 0
	for _, b := range boundaries {
		if depth = max(0, depth+b.depth); depth == 0 {
			times = append(times, b.at)
		}
	}
	return times
}

// markSteps finds steps in a history with no annotations: one ends with the optimizer's last
// event before the next pass. An optimizer that allocates nothing leaves no mark.
func markSteps(entries []entry) (found bool) {
	var last *entry
	for i := range entries {
		switch e := &entries[i]; {
		case e.from.doing&inOptimizer != 0 && (e.action == actAlloc || last != nil):
			if last != nil {
				last.endsStep = false
			}
			last, e.endsStep, found = e, true, true
		case e.action == actAlloc && e.from.doing&(inForward|inBackward) != 0:
			last = nil
		}
	}
	return found
}
