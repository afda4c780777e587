package trace

import (
	"errors"
	"fmt"
	"slices"
	"time"
)

// verifier holds rows back until their seal has matched.
type verifier struct {
	next      uint64  // the Seq that the next row must have
	held      []Event // rows of earlier chunks that wait for a seal
	sum       uint64
	text      int
	unknown   bool
	sound     uint64 // rows before this Seq have been verified
	soundTime time.Duration

	skipped     int // rows of kindUnknown
	skippedName string
}

// add takes a part's events, and returns those that it completes, less their seal.
func (v *verifier) add(events []Event, p part) ([]Event, error) {
	if events[0].Seq != v.next {
		return nil, fmt.Errorf("row %d is where row %d should be", events[0].Seq, v.next)
	}
	v.next += uint64(len(events))
	v.sum, v.text, v.unknown = v.sum+p.sum, v.text+p.text, v.unknown || p.unknown
	if v.next-v.sound > maxSealedRows || v.text > maxSealedText {
		return nil, fmt.Errorf("no seal comes within the limit of %d rows and %d MiB of text", maxSealedRows, maxSealedText>>20)
	}
	if !p.sealed || len(v.held) > 0 {
		v.held = append(v.held, events...)
		events = v.held
	}
	if !p.sealed {
		return nil, nil
	}
	seal, events := events[len(events)-1], events[:len(events)-1]
	if seal.ID != v.sum || seal.Seq != v.next-1 {
		return nil, errors.New("rows do not match their checksum")
	}
	if v.unknown {
		events = slices.DeleteFunc(events, v.skip)
	}
	v.held, v.sum, v.text, v.unknown = v.held[:0], 0, 0, false
	v.sound, v.soundTime = v.next, seal.Time
	return events, nil
}

func (v *verifier) skip(e Event) bool {
	if e.Kind == kindUnknown {
		v.skipped, v.skippedName = v.skipped+1, e.Text
	}
	return e.Kind == kindUnknown
}
