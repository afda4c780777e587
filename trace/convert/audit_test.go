package convert

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/gradtrace/gradtrace/trace"
)

// audit is a naive reader of events. It keeps totals, and the first event that breaks the format's rules.
type audit struct {
	events  []trace.Event
	devices map[trace.Device]*usage
	strings map[trace.StringID]string
	frames  map[trace.FrameID]trace.Frame
	stacks  map[trace.StackID]trace.Event
	modules map[uint64]string
	nodes   map[uint64]trace.Event
	fault   error
}

type usage struct {
	blocks, pending                 map[uint64]trace.Event
	live, requested, reserved, peak int64
}

func newAudit() *audit {
	return &audit{
		devices: map[trace.Device]*usage{}, strings: map[trace.StringID]string{0: ""}, frames: map[trace.FrameID]trace.Frame{},
		stacks: map[trace.StackID]trace.Event{0: {}}, modules: map[uint64]string{}, nodes: map[uint64]trace.Event{0: {}},
	}
}

func (a *audit) require(holds bool, e trace.Event, rule string) {
	if !holds && a.fault == nil {
		a.fault = fmt.Errorf("event %d: %s: %s %+v", len(a.events), rule, e.Kind, e)
	}
}

func (a *audit) Write(e trace.Event) {
	switch e.Kind {
	case trace.KindString:
		a.strings[trace.StringID(e.ID)] = e.Text
	case trace.KindFrame:
		var frame trace.Frame
		a.require(json.Unmarshal([]byte(e.Text), &frame) == nil, e, "a frame is JSON")
		a.frames[trace.FrameID(e.ID)] = frame
	case trace.KindStack:
		a.stacks[trace.StackID(e.ID)] = e
	case trace.KindModule:
		a.modules[e.ID] = e.Text
	default:
		_, stackKnown := a.stacks[e.Stack]
		_, nameKnown := a.strings[e.Name]
		a.require(stackKnown && nameKnown, e, "definitions come first")
		a.require(len(a.events) > 0 || e.Kind == trace.KindProcess, e, "the process comes first")
		a.require(len(a.events) == 0 || e.Time >= a.events[len(a.events)-1].Time, e, "time goes forwards")
		a.account(e)
		a.events = append(a.events, e)
	}
}

func (a *audit) on(device trace.Device) *usage {
	if a.devices[device] == nil {
		a.devices[device] = &usage{blocks: map[uint64]trace.Event{}, pending: map[uint64]trace.Event{}}
	}
	return a.devices[device]
}

func (a *audit) account(e trace.Event) {
	u := a.on(e.Device)
	made, live := u.blocks[e.ID]
	_, pending := u.pending[e.ID]
	switch e.Kind {
	case trace.KindNode:
		a.nodes[e.ID] = e
	case trace.KindAlloc:
		_, nodeKnown := a.nodes[e.Ref]
		a.require(!live && !pending && nodeKnown && e.Bytes > 0, e, "an alloc is of free memory")
		u.blocks[e.ID] = e
		u.live, u.requested = u.live+e.Bytes, u.requested+e.Requested
		u.peak = max(u.peak, u.live)
	case trace.KindFree:
		a.require(live && made.Bytes == e.Bytes && made.Requested == e.Requested, e, "a free matches its alloc")
		delete(u.blocks, e.ID)
		u.live, u.requested = u.live-e.Bytes, u.requested-e.Requested
		if e.Flags&trace.FreeDeferred != 0 {
			u.pending[e.ID] = e
		}
	case trace.KindReclaim:
		a.require(pending, e, "a reclaim follows a deferred free")
		delete(u.pending, e.ID)
	case trace.KindRole:
		a.require(live, e, "a role is of a live block")
	case trace.KindSegmentAlloc:
		u.reserved += e.Bytes
	case trace.KindSegmentFree:
		u.reserved -= e.Bytes
	default:
	}
}

// of returns the events of some kinds.
func (a *audit) of(kinds ...trace.Kind) (events []trace.Event) {
	for _, e := range a.events {
		if slices.Contains(kinds, e.Kind) {
			events = append(events, e)
		}
	}
	return events
}

// story spells the memory events and steps, one a line.
func (a *audit) story() (lines []string) {
	for _, e := range a.events {
		line := e.Kind.String()
		switch e.Kind {
		case trace.KindAlloc, trace.KindFree, trace.KindSegmentAlloc, trace.KindSegmentFree:
			line += fmt.Sprintf(" %d", e.Bytes)
		case trace.KindOOM:
			line += fmt.Sprintf(" %d with %d free", e.Requested, e.Bytes)
		case trace.KindReclaim, trace.KindEmptyCache, trace.KindStep:
		default:
			continue
		}
		if e.Flags != 0 {
			line += fmt.Sprintf(" flags=%d", e.Flags)
		}
		lines = append(lines, line)
	}
	return lines
}

// spell gives a stack outermost first, with the user's frames starred and modules in brackets.
func (a *audit) spell(stack trace.StackID) string {
	if stack == 0 {
		return ""
	}
	frame := a.frames[trace.FrameID(a.stacks[stack].Name)]
	text := frame.Function
	if frame.User {
		text += "*"
	}
	if frame.Module != 0 {
		text += "[" + a.modules[frame.Module] + "]"
	}
	return strings.TrimPrefix(a.spell(trace.StackID(a.stacks[stack].Ref))+" > "+text, " > ")
}

func (a *audit) noticed(words string) bool {
	return slices.ContainsFunc(a.of(trace.KindNotice), func(e trace.Event) bool { return strings.Contains(e.Text, words) })
}

// imported converts a file that must be sound.
func imported(t testing.TB, file []byte) *audit {
	t.Helper()
	if !Recognize(file[:min(len(file), HeadSize)]) {
		t.Fatalf("not recognized: %.60q", file)
	}
	a := newAudit()
	if err := Convert(bytes.NewReader(file), a); err != nil {
		t.Fatal(err)
	}
	if a.fault != nil {
		t.Fatal(a.fault)
	}
	return a
}
