package analyze

import (
	"time"

	"github.com/gradtrace/gradtrace/internal/live"
)

// curve bins a device's live bytes along time or steps, and keeps the split by owner at each
// bin's highest point.
//
// Copying the split at every new high would cost a copy per allocation of a forward pass. Instead
// an owner's value is saved when it first changes after a high, so an event costs a comparison.
type curve struct {
	bins  []Bin
	open  Bin
	begun bool
	shift uint // a bin is 1<<shift positions wide

	high  uint64 // counts the highs
	saved []savedValue
}

type savedValue struct {
	high  uint64
	bytes int64
}

// change is told of an owner's value before it changes.
func (c *curve) change(owner int32, before int64) {
	if saved := &c.saved[owner]; saved.high != c.high {
		saved.high, saved.bytes = c.high, before
	}
}

// moment is a device's state after an event.
type moment struct {
	time   time.Duration
	step   uint32
	serial uint64
	memory *live.Memory
	nodes  int
}

// note takes the state after an event at a position.
func (c *curve) note(position int64, now *moment, tally []int64) {
	b, bytes := &c.open, now.memory.Live
	if key := position >> (c.shift & 63); key > b.key || !c.begun {
		c.close(tally)
		*b = Bin{key: position >> (c.shift & 63), Start: max(now.time, b.End), End: b.End, Step: now.step, Min: bytes, Max: -1}
		c.begun = true
	}
	b.End, b.EndStep, b.Last, b.LastReserved, b.Nodes = max(b.End, now.time), now.step, bytes, now.memory.Reserved, now.nodes
	b.Min, b.Reserved = min(b.Min, bytes), max(b.Reserved, now.memory.Reserved)
	if bytes > b.Max {
		b.Max, b.MaxTime, b.serial = bytes, b.End, now.serial
		c.high++
	}
}

func (c *curve) close(tally []int64) {
	if !c.begun {
		return
	}
	c.open.tally = make([]int64, len(tally))
	for owner, bytes := range tally {
		if c.saved[owner].high == c.high {
			bytes = c.saved[owner].bytes
		}
		c.open.tally[owner] = bytes
	}
	if n := len(c.bins); n > 0 && c.bins[n-1].key == c.open.key { // they met when bins were widened
		c.bins[n-1].absorb(c.open)
	} else {
		c.bins = append(c.bins, c.open)
	}
	c.begun = false
	c.widen(MaxBins - 1)
}

func (c *curve) widen(most int) {
	for len(c.bins) > most {
		c.shift++
		merged := c.bins[:0]
		for _, b := range c.bins {
			if b.key >>= 1; len(merged) > 0 && merged[len(merged)-1].key == b.key {
				merged[len(merged)-1].absorb(b)
			} else {
				merged = append(merged, b)
			}
		}
		clear(c.bins[len(merged):])
		c.bins = merged
	}
}

func (b *Bin) absorb(next Bin) {
	if next.Max > b.Max {
		b.Max, b.MaxTime, b.tally, b.serial = next.Max, next.MaxTime, next.tally, next.serial
	}
	b.End, b.EndStep, b.Last, b.LastReserved, b.Nodes = next.End, next.EndStep, next.Last, next.LastReserved, next.Nodes
	b.Min, b.Reserved = min(b.Min, next.Min), max(b.Reserved, next.Reserved)
}

// backdate moves a block to the role that was noticed late, in the highs since its birth and since
// a time. It is called after the tally has the move.
func (c *curve) backdate(b *live.Block, since time.Duration, from, to int32) {
	if c.begun && c.open.serial >= b.Serial && c.open.MaxTime >= since {
		moved := min(b.Bytes, c.saved[from].bytes)
		c.saved[from].bytes -= moved
		c.saved[to].bytes += moved
	}
	for i := len(c.bins) - 1; i >= 0 && c.bins[i].serial >= b.Serial && c.bins[i].MaxTime >= since; i-- {
		if tally := c.bins[i].tally; int(from) < len(tally) {
			moved := min(b.Bytes, tally[from])
			tally[from] -= moved
			tally[to] += moved
		}
	}
}
