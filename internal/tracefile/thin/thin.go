// Package thin makes a trace smaller by leaving rows out, so that what remains is still an ordinary,
// consistent trace that is exact at chosen moments.
//
// The moments are the ends of steps, evenly spaced times, the peaks of evenly spaced spans, censuses,
// failures and marks. A block, node or segment stays, with all its rows, if it is alive at one of its
// process's moments. So whatever leaks stays, with its own time and stack.
//
// Each moment has a Detail: about 2^d moments of a sort have detail d or less, and the peak has 0.
// One pass gives each block the least detail of the moments in its life, and any size can then be had
// by choosing a detail. Moments are placed by powers of two, so thinning again picks among the same.
//
// The alternative, a checkpoint and some numbers about what came before it, would be smaller. But it
// could not say who owned the peak, and every analysis would need a second way to read the past.
package thin

import (
	"context"
	"iter"
	"time"

	"github.com/gradtrace/gradtrace/trace"
)

// Detail says how much of a trace is kept. One more keeps about twice as many moments.
type Detail uint8

const (
	// LeastDetail still keeps enough steps to show growth.
	LeastDetail Detail = 4
	// MostDetail keeps every moment.
	MostDetail Detail = 48

	essential Detail = 0
	never            = MostDetail + 1 // alive at no moment
)

// Plan knows the detail at which each row is kept.
type Plan struct {
	// TailTime is the time from which every row is kept.
	TailTime time.Duration

	details []Detail         // by Seq, of the rows that begin something
	rows    [never + 1]int64 // how many are at each detail
}

// NewPlan reads r twice. Rows from Seq tail on are always kept.
func NewPlan(ctx context.Context, r *trace.Reader, tail uint64) (*Plan, error) {
	found := newSurvey(tail)
	if err := replay(ctx, r, found.observe); err != nil {
		return nil, err
	}
	plan := &Plan{TailTime: found.tailTime, details: make([]Detail, tail)}
	grader := newGrader(plan, found)
	err := replay(ctx, r, grader.observe)
	grader.close()
	return plan, err
}

// Fit returns the most detail, up to most, that keeps no more than so many rows; or LeastDetail.
func (p *Plan) Fit(rows int64, most Detail) Detail {
	for detail, count := range p.rows[:most+1] {
		if rows -= count; rows < 0 {
			return max(Detail(detail), LeastDetail+1) - 1
		}
	}
	return most
}

func replay(ctx context.Context, r *trace.Reader, observe func(*trace.Event)) error {
	if err := r.SeekTo(trace.Checkpoint{}); err != nil {
		return err
	}
	for e, err := range Events(ctx, r) {
		if err != nil {
			return err
		}
		observe(e)
	}
	return nil
}

// Events is r.All, ended early by ctx.
func Events(ctx context.Context, r *trace.Reader) iter.Seq2[*trace.Event, error] {
	return func(yield func(*trace.Event, error) bool) {
		for e, err := range r.All() {
			const stride = 1 << 12
			if err == nil && e.Seq%stride == 0 {
				err = ctx.Err()
			}
			if !yield(e, err) || err != nil {
				return
			}
		}
	}
}

// subject is a block, node or segment of one process.
type subject struct {
	id     uint64
	device trace.Device
	kind   trace.Kind // of the row that begins it
}

func block(e *trace.Event, address uint64) subject {
	return subject{address, e.Device, trace.KindAlloc}
}
func segment(e *trace.Event) subject { return subject{e.ID, e.Device, trace.KindSegmentAlloc} }
func node(id uint64) subject         { return subject{id, trace.CPU, trace.KindNode} }

// repeats follows the checkpoints that only repeat what is known. Thinning leaves them out.
type repeats struct{ inside bool }

func (r *repeats) holds(e *trace.Event) bool {
	if r.inside {
		r.inside = e.Restated
		return e.Restated || e.Kind == trace.KindCheckpointEnd
	}
	r.inside = e.Kind == trace.KindCheckpoint && e.Flags&trace.CheckpointReset == 0
	return r.inside
}
