package trace

import (
	"encoding/json"
	"errors"
	"time"
)

// Checkpoint is a place at which reading can start. The zero value is the start of the trace.
type Checkpoint struct {
	Seq   uint64 // of the checkpoint row
	Time  time.Duration
	Steps map[ProcessID]uint32 // the steps that each process had completed; absent if none
	// offset is where its batch begins in the file.
	offset int64
}

// checkpointText is the payload of KindCheckpoint.
type checkpointText struct {
	Steps map[ProcessID]uint32 `json:"steps,omitempty"`
}

// progress counts the steps that each process has completed.
type progress struct {
	steps map[ProcessID]uint32
	// Events come in long runs from one process, whose count is kept out of the map's way.
	process ProcessID
	current uint32
}

// stamp notes what e says of its process's steps, and sets its Step.
func (p *progress) stamp(e *Event) {
	if e.Process != p.process {
		p.process, p.current = e.Process, p.steps[e.Process]
	}
	reached := e.Step
	if e.Kind == KindStep {
		reached = max(reached, uint32(e.ID))
	}
	if reached > p.current {
		if p.steps == nil {
			p.steps = map[ProcessID]uint32{}
		}
		p.current, p.steps[e.Process] = reached, reached
	}
	if !e.Restated {
		e.Step = p.current
	}
}

func (p *progress) describe() string {
	text, _ := json.Marshal(checkpointText{Steps: p.steps}) // it holds only numbers
	return string(text)
}

// Checkpoints lists the checkpoints that restate every process, in order. It reads only the
// batches' headers, and does not move the Reader. It finds none in a gzipped trace, in one that is
// not seekable, or in one whose batches another program has rearranged.
func (r *Reader) Checkpoints() []Checkpoint {
	if r.input.file == nil || r.input.gzipped {
		return nil
	}
	scan, err := r.input.scanAt(0)
	if err != nil {
		return nil
	}
	var found []Checkpoint
	var lone chunk
	for {
		const checkpointAndSeal = 2
		next, err := scan.nextBatch(func(rows int) bool { return rows == checkpointAndSeal })
		if err != nil {
			return found
		}
		lone.batch, lone.from, lone.to = next, 0, checkpointAndSeal
		lone.decode()
		if scan.recycle(next); !lone.selfSealed() {
			continue
		}
		var payload checkpointText
		if e := lone.events[0]; e.Kind == KindCheckpoint && e.Process == 0 && json.Unmarshal([]byte(e.Text), &payload) == nil {
			found = append(found, Checkpoint{Seq: e.Seq, Time: e.Time, Steps: payload.Steps, offset: next.Offset})
		}
	}
}

// Reached returns the place after the events so far. Once a trace that is being written has grown, a
// new Reader can seek there to follow it. Nothing is restated at that place.
func (r *Reader) Reached() Checkpoint {
	return Checkpoint{Seq: r.verifier.sound, Time: r.verifier.soundTime, offset: r.offset}
}

// SeekTo makes the checkpoint's row the next to be read. The zero Checkpoint rewinds, which a
// gzipped trace can do too. The warnings are then those of the new pass.
func (r *Reader) SeekTo(at Checkpoint) error {
	if r.input.file == nil {
		return errors.New("a trace that comes through a pipe can be read only once")
	}
	if r.input.gzipped && at.offset != 0 {
		return errors.New("a gzipped trace can be read only from its start")
	}
	r.stop()
	scan, err := r.input.scanAt(at.offset)
	if err != nil {
		return err
	}
	r.pass = pass{scan: scan, verifier: verifier{next: at.Seq, sound: at.Seq, soundTime: at.Time}, offset: at.offset}
	return nil
}
