package thin_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/gradtrace/gradtrace/internal/live"
	"github.com/gradtrace/gradtrace/internal/tracefile/thin"
	"github.com/gradtrace/gradtrace/trace"
	"github.com/gradtrace/gradtrace/trace/tracetest"
)

// chaos makes consistent events of every kind in a random order, by asking the state what is possible.
type chaos struct {
	*rand.Rand
	state  live.State
	events tracetest.Events
	nodes  uint64
}

func (c *chaos) write(p *live.Process, e trace.Event) {
	e.Process, e.Time = p.ID, time.Duration(len(c.events))*100*time.Microsecond
	c.state.Apply(&e)
	c.events.Write(e)
}

func (c *chaos) memoryEvent(p *live.Process) {
	e := trace.Event{Device: trace.CUDA(c.IntN(2)), ID: 1 + c.Uint64N(6), Bytes: 1 + c.Int64N(1000)}
	m := p.Memory(e.Device)
	switch {
	case m != nil && m.Deferred[e.ID].Bytes != 0:
		e.Kind = trace.KindReclaim
	case m.Block(e.ID) == nil:
		e.Kind, e.Ref = trace.KindAlloc, c.nodes-c.Uint64N(2)
	case c.IntN(8) == 0:
		e.Kind, e.Flags = trace.KindRole, trace.Flags(c.IntN(3))
	case p.Node(c.nodes) != nil && c.IntN(2) == 0:
		e.Kind, e.ID, e.Ref = trace.KindRetain, c.nodes, e.ID
	default:
		e.Kind, e.Flags = trace.KindFree, trace.Flags(c.IntN(2))
	}
	c.write(p, e)
}

func (c *chaos) graphEvent(p *live.Process) {
	nodes := p.Nodes()
	if len(nodes) <= c.IntN(5) {
		c.nodes++
		c.write(p, trace.Event{Kind: trace.KindNode, ID: c.nodes, Name: trace.StringID(1 + c.IntN(2))})
		return
	}
	kind := []trace.Kind{trace.KindEdge, trace.KindRelease, trace.KindNodeDeath}[c.IntN(3)]
	c.write(p, trace.Event{Kind: kind, ID: nodes[c.IntN(len(nodes))].ID, Ref: nodes[0].ID})
}

// segmentEvent maps two pages, and unmaps one or both.
func (c *chaos) segmentEvent(p *live.Process) {
	e := trace.Event{Kind: trace.KindSegmentAlloc, Device: trace.CUDA(0), ID: 16 * c.Uint64N(3), Bytes: 2}
	if m := p.Memory(e.Device); m != nil {
		if i := slices.IndexFunc(m.Segments, func(g live.Segment) bool { return g.Address/16 == e.ID/16 }); i >= 0 {
			e.Kind, e.ID, e.Bytes = trace.KindSegmentFree, m.Segments[i].Address, m.Segments[i].Bytes
			if c.IntN(10) == 0 {
				e.Bytes = 1
			}
		}
	}
	c.write(p, e)
}

func chaoticEvents(seed uint64) []trace.Event {
	c := &chaos{Rand: rand.New(rand.NewPCG(seed, 0)), nodes: 1}
	for i, name := range []string{"MulBackward0", "AddBackward0"} {
		c.write(&live.Process{ID: trace.ProcessID(i + 1)}, trace.Event{Kind: trace.KindString, ID: uint64(i + 1), Text: name})
	}
	for range 20_000 {
		switch p, roll := c.state.Process(trace.ProcessID(1+c.IntN(2))), c.IntN(10_000); {
		case roll < 2:
			c.write(p, trace.Event{Kind: trace.KindCheckpoint, Flags: trace.CheckpointReset})
			c.write(p, trace.Event{Kind: trace.KindCheckpointEnd})
		case roll < 30:
			c.write(p, trace.Event{Kind: trace.KindCensus})
			c.write(p, trace.Event{Kind: trace.KindObject, ID: 1})
			c.write(p, trace.Event{Kind: trace.KindCensusEnd})
		case roll < 60:
			c.write(p, trace.Event{Kind: []trace.Kind{trace.KindOOM, trace.KindMark}[c.IntN(2)]})
		case roll < 300:
			c.write(p, trace.Event{Kind: trace.KindStep, ID: uint64(p.Steps + 1)})
		case roll < 500:
			c.write(p, trace.Event{Kind: trace.KindSample, Text: []string{"rss", "file:a"}[c.IntN(2)], Bytes: c.Int64N(1 << 30)})
		case roll < 1000:
			c.segmentEvent(p)
		case roll < 4000:
			c.graphEvent(p)
		default:
			c.memoryEvent(p)
		}
	}
	return c.events
}

// moments describes a process's state at each of its steps, censuses, failures and marks, by time,
// and its peaks under negative times.
func moments(t *testing.T, events []trace.Event) map[time.Duration]string {
	t.Helper()
	var state live.State
	found := map[time.Duration]string{}
	for _, e := range events {
		state.Apply(&e)
		if !slices.Contains([]trace.Kind{trace.KindStep, trace.KindCensus, trace.KindOOM, trace.KindMark}, e.Kind) {
			continue
		}
		p := state.Process(e.Process)
		for _, sample := range p.Samples() {
			found[e.Time] += fmt.Sprintln(sample.Name, sample.Bytes)
		}
		for _, n := range p.Nodes() {
			found[e.Time] += fmt.Sprintln(n.ID, n.Released, slices.DeleteFunc(p.Next(n), func(id uint64) bool { return p.Node(id) == nil }))
		}
		for m := range p.Memories() {
			for _, g := range m.Segments {
				found[e.Time] += fmt.Sprintln(g.Address, g.Bytes, g.Time)
			}
			for _, b := range m.Blocks() {
				found[e.Time] += fmt.Sprintln(b.Address, b.Bytes, b.Time, m.Owner(b), b.Producer, len(m.Deferred))
			}
		}
	}
	for p := range state.Processes() {
		for device := range 2 {
			m := p.Memory(trace.CUDA(device))
			found[-time.Duration(p.ID)] += fmt.Sprintln(m.Peak, m.PeakReserved.Bytes, m.Live, m.Reserved)
		}
	}
	if state.Contradictions != nil {
		t.Fatalf("contradictions: %v", state.Contradictions)
	}
	return found
}

func thinned(t *testing.T, events []trace.Event, rows int64) (kept tracetest.Events) {
	t.Helper()
	r, err := trace.NewReader(bytes.NewReader(tracetest.Encode(t, events)))
	if err != nil {
		t.Fatal(err)
	}
	plan, err := thin.NewPlan(t.Context(), r, uint64(len(events)-200))
	if err != nil {
		t.Fatal(err)
	}
	if err := r.SeekTo(trace.Checkpoint{}); err != nil {
		t.Fatal(err)
	}
	filter := plan.Filter(plan.Fit(rows, thin.MostDetail))
	for e, err := range r.All() {
		if err != nil {
			t.Fatal(err)
		}
		if filter.Keep(e) {
			kept.Write(*e)
		}
	}
	return kept
}

func TestWhatRemainsIsExactAtItsMoments(t *testing.T) {
	for seed := range uint64(3) {
		events := chaoticEvents(seed)
		want := moments(t, events)
		for _, rows := range []int64{14_000, 7000} { // the second thins what the first left
			events = thinned(t, events, rows)
			got := moments(t, events)
			if n := int64(len(events)); n > rows*11/10 || n < rows/3 || len(got) < 40 {
				t.Errorf("seed %d: asked for %d rows, got %d with %d moments", seed, rows, n, len(got))
			}
			for at := range got {
				if got[at] != want[at] {
					t.Fatalf("seed %d, %d rows, at %v:\n%s\nwant\n%s", seed, rows, at, got[at], want[at])
				}
			}
		}
	}
}

func TestLongLivesDoNotKeepARowFromEveryStep(t *testing.T) {
	events := []trace.Event{{Kind: trace.KindNode, Process: 1, ID: 1}, {Kind: trace.KindAlloc, Process: 1, ID: 1, Bytes: 1}}
	for step := range uint64(5000) {
		events = append(events,
			trace.Event{Kind: trace.KindRelease, Process: 1, ID: 1},
			trace.Event{Kind: trace.KindRole, Process: 1, ID: 1, Flags: trace.Flags(step % 2)},
			trace.Event{Kind: trace.KindStep, Process: 1, ID: step + 1})
	}
	if kept := thinned(t, events, 500); len(kept) > 500 {
		t.Errorf("asked for 500 rows, got %d", len(kept))
	}
}
