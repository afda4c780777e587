package analyze

import (
	"cmp"
	"slices"

	"github.com/gradtrace/gradtrace/internal/live"
	"github.com/gradtrace/gradtrace/trace"
)

// Origin is the blocks on one device, or the autograd nodes, that one stack made.
type Origin struct {
	Stack  trace.StackID // canonical: it stands for every stack with the same lines
	Device trace.Device
	Nodes  bool // it counts nodes, which have no bytes

	// Largest is the size of its largest block, and Operator the operator that made that block.
	Largest  int64
	Operator string

	// Points is how much of it was alive as steps ended. There is one for each step in which it
	// changed, or in a long run for the lowest of several.
	Points []OriginPoint
	// LastStep is the last step that the process completed, among those that can be compared.
	LastStep uint32
}

// OriginPoint is how much of an origin was alive from the end of a step on.
type OriginPoint struct {
	Step         uint32
	Bytes, Count int64
	Old          int64 // how many of Count were made in earlier steps
	// The highest values among the steps that the point stands for.
	MostBytes, MostCount int64
}

// At returns the point that holds at the end of a step.
func (o *Origin) At(step uint32) OriginPoint {
	after, _ := slices.BinarySearchFunc(o.Points, uint64(step)+1, func(p OriginPoint, step uint64) int { return cmp.Compare(uint64(p.Step), step) })
	if after == 0 {
		return OriginPoint{}
	}
	return o.Points[after-1]
}

// origins is indexed by stack.
type origins []originSurvey

// originSurvey records a step's value only when the origin next changes, so that a step costs
// nothing for the origins that it leaves alone.
type originSurvey struct {
	step         uint32 // steps completed at its last change
	bytes, count int64
	largest      int64
	// young counts those alive that were made in this step. Their serials start at firstYoung.
	young      int64
	firstYoung uint64

	points         []OriginPoint
	latest         OriginPoint
	stride, filled int32
	operator       trace.StringID
	differentiated bool
}

const mostOriginPoints = 64

func (all *origins) of(stack trace.StackID) *originSurvey { return at((*[]originSurvey)(all), stack) }

func (o *originSurvey) advance(step uint32) {
	if step > o.step {
		if o.count > 0 || o.points != nil {
			o.record()
		}
		o.step, o.young = step, 0
	}
}

// change notes a birth, or a death, whose bytes are negative. Serials rise in order of birth.
func (o *originSurvey) change(step uint32, serial uint64, bytes int64, born bool) {
	o.advance(step)
	if o.bytes += bytes; born {
		if o.young == 0 {
			o.firstYoung = serial
		}
		o.count, o.young = o.count+1, o.young+1
	} else if o.count--; o.young > 0 && serial >= o.firstYoung {
		o.young--
	}
}

func (o *originSurvey) point() OriginPoint {
	return OriginPoint{Step: o.step + 1, Bytes: o.bytes, Count: o.count, Old: o.count - o.young, MostBytes: o.bytes, MostCount: o.count}
}

func (o *originSurvey) record() {
	o.latest = o.point()
	if o.filled > 0 && o.filled < o.stride {
		o.points[len(o.points)-1].absorb(o.latest)
		o.filled++
		return
	}
	if o.stride = max(o.stride, 1); len(o.points) == mostOriginPoints {
		o.points, o.stride = halve(o.points, (*OriginPoint).absorb), 2*o.stride
	}
	o.points, o.filled = append(o.points, o.latest), 1
}

func (p *OriginPoint) absorb(next OriginPoint) {
	if next.Bytes < p.Bytes || next.Bytes == p.Bytes && next.Count < p.Count {
		p.Step, p.Bytes, p.Count, p.Old = next.Step, next.Bytes, next.Count, next.Old
	}
	p.MostBytes, p.MostCount = max(p.MostBytes, next.MostBytes), max(p.MostCount, next.MostCount)
}

// empty forgets what is alive, which a checkpoint is about to restate.
func (all origins) empty(step uint32) {
	for i := range all {
		o := &all[i]
		o.advance(step)
		o.bytes, o.count, o.young = 0, 0, 0
	}
}

func (all origins) finish(s *live.State, like Origin, lastStep uint32) []*Origin {
	var found []*Origin
	for stack := range all {
		o := &all[stack]
		if o.count == 0 && o.points == nil {
			continue
		}
		origin := like
		if o.step < lastStep {
			o.record()
		}
		origin.Points = o.points
		if o.filled > 1 && o.points[len(o.points)-1].Step != o.latest.Step {
			origin.Points = append(o.points, o.latest)
		}
		origin.Stack, origin.LastStep, origin.Largest = trace.StackID(stack), lastStep, o.largest
		origin.Operator = s.String(o.operator)
		found = append(found, &origin)
	}
	return found
}
