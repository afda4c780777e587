package analyze

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/gradtrace/gradtrace/internal/live"
	"github.com/gradtrace/gradtrace/trace"
)

// Observer is called after each event is applied, and may change neither. It does not see
// checkpoints that repeat what is known. A checkpoint row that it does see has emptied the state
// of its process, or of all if that is 0, and Restated events then fill it again. In a trace
// without step events it is also given the inferred ones.
type Observer func(e *trace.Event, s *live.State) error

// ErrStop is what an Observer returns to end a replay early and without an error.
var ErrStop = errors.New("stop the replay")

// Replay applies every event in order, and returns the state after the last. The observer may be
// nil. The caller must not change the state.
func (t *Trace) Replay(ctx context.Context, observe Observer) (*live.State, error) {
	if err := t.inferSteps(ctx); err != nil {
		return nil, err
	}
	return t.play(ctx, pass{after: observe, clocks: newClocks(t.periods)})
}

// End returns the state after the last event, replaying only if no pass has reached it yet.
func (t *Trace) End(ctx context.Context) (*live.State, error) {
	if t.end != nil {
		return t.end, nil
	}
	return t.Replay(ctx, nil)
}

// Events passes on every row but the seals, as the file has them, in batches that are valid during the call.
func (t *Trace) Events(ctx context.Context, visit func([]trace.Event) error) error {
	_, err := t.read(ctx, trace.Checkpoint{}, visit)
	return err
}

// read reports whether it came to the end.
func (t *Trace) read(ctx context.Context, from trace.Checkpoint, visit func([]trace.Event) error) (whole bool, err error) {
	if err := t.source.SeekTo(from); err != nil {
		return false, fmt.Errorf("%s: %w", t.Path, err)
	}
	if t.Progress != nil {
		defer t.Progress(1, 1)
	}
	for ctx.Err() == nil {
		events, err := t.source.Next()
		if err != nil {
			t.warn(t.source.Warnings()...)
			if errors.Is(err, io.EOF) {
				return true, nil
			}
			return false, fmt.Errorf("%s: %w", t.Path, err)
		}
		if err := visit(events); errors.Is(err, ErrStop) {
			return false, nil
		} else if err != nil {
			return false, err
		}
		if t.Progress != nil {
			t.Progress(t.source.Progress())
		}
	}
	return false, ctx.Err()
}

// pass is one replay.
type pass struct {
	from   trace.Checkpoint
	before func(e *trace.Event, s *live.State) // sees every row, ahead of its effect
	after  Observer
	clocks clocks
	aside  bool // its steps are not the trace's, so its end state is not kept
}

func (t *Trace) play(ctx context.Context, p pass) (*live.State, error) {
	s := &live.State{}
	apply := func(e *trace.Event) error {
		if e.Kind == trace.KindSummary && e.Text != "" {
			t.warn(e.Text)
		}
		if p.before != nil {
			p.before(e, s)
		}
		if s.Apply(e) && p.after != nil {
			return p.after(e, s)
		}
		return nil
	}
	whole, err := t.read(ctx, p.from, func(events []trace.Event) error {
		for i := range events {
			e := &events[i]
			if p.clocks != nil {
				if step := p.clocks.stepBefore(e, s); step != nil {
					if err := apply(step); err != nil {
						return err
					}
				}
			}
			if err := apply(e); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	if whole && p.from.Seq == 0 && !p.aside {
		t.end = s
		t.warnOfState(s)
	}
	return s, nil
}

// index returns the checkpoints at which a pass can start.
func (t *Trace) index() []trace.Checkpoint {
	if !t.indexed {
		t.checkpoints, t.indexed = t.source.Checkpoints(), true
	}
	return t.checkpoints
}

// lastCheckpoint returns the last of the leading checkpoints that are early enough, or the start.
// Inferred steps are counted from the start, so a trace that has them never seeks.
func (t *Trace) lastCheckpoint(early func(trace.Checkpoint) bool) (last trace.Checkpoint) {
	for _, at := range t.index() {
		if len(t.periods) > 0 || !early(at) {
			break
		}
		last = at
	}
	return last
}
