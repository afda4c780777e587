package trace

import (
	"encoding/json"
	"time"
)

// Sink takes events in order. A failure is kept and reported when the sink is flushed or closed,
// so that producers on a hot path need not check each event.
type Sink interface {
	Write(Event)
}

// Definer numbers strings, frames, stacks and modules, and writes each to its Sink on first use.
// A trace needs exactly one, since the numbers hold across its processes. It is not safe for
// concurrent use.
type Definer struct {
	sink    Sink
	strings map[string]StringID
	frames  map[Frame]FrameID
	stacks  map[call]StackID
	modules uint64
}

type call struct {
	caller StackID
	frame  FrameID
}

// NewDefiner returns a Definer that writes to sink.
func NewDefiner(sink Sink) *Definer {
	return &Definer{sink: sink, strings: map[string]StringID{"": 0}, frames: map[Frame]FrameID{}, stacks: map[call]StackID{}}
}

// String returns the number of text.
func (d *Definer) String(text string) StringID {
	id, known := d.strings[text]
	if !known {
		id = StringID(len(d.strings))
		d.strings[text] = id
		d.sink.Write(Event{Kind: KindString, ID: uint64(id), Text: text})
	}
	return id
}

// Frame returns the number of frame.
func (d *Definer) Frame(frame Frame) FrameID {
	id, known := d.frames[frame]
	if !known {
		id = FrameID(len(d.frames) + 1)
		d.frames[frame] = id
		d.sink.Write(Event{Kind: KindFrame, ID: uint64(id), Text: encode(frame)})
	}
	return id
}

// Stack returns the number of the stack in which caller has called frame.
func (d *Definer) Stack(caller StackID, frame FrameID) StackID {
	id, known := d.stacks[call{caller, frame}]
	if !known {
		id = StackID(len(d.stacks) + 1)
		d.stacks[call{caller, frame}] = id
		d.sink.Write(Event{Kind: KindStack, ID: uint64(id), Ref: uint64(caller), Name: StringID(frame)})
	}
	return id
}

// Module numbers a new module. Two modules may share a name.
func (d *Definer) Module(name string) uint64 {
	d.modules++
	d.RenameModule(d.modules, name)
	return d.modules
}

// RenameModule replaces a module's name, as when its path in a model becomes known.
func (d *Definer) RenameModule(id uint64, name string) {
	d.sink.Write(Event{Kind: KindModule, ID: id, Text: name})
}

// Event returns the event that introduces or updates process id.
func (p Process) Event(id ProcessID, at time.Duration) Event {
	return Event{Kind: KindProcess, Process: id, Time: at, Text: encode(p)}
}

// Event returns the event that adds these settings to process id.
func (e Environment) Event(id ProcessID, at time.Duration) Event {
	return Event{Kind: KindEnvironment, Process: id, Time: at, Text: encode(e)}
}

// Event returns the event that ends process id.
func (e Exit) Event(id ProcessID, at time.Duration) Event {
	return Event{Kind: KindExit, Process: id, Time: at, Text: encode(e)}
}

func encode[T Frame | Process | Environment | Exit](payload T) string {
	text, _ := json.Marshal(payload) // these hold only strings, numbers and a clock's time
	return string(text)
}
