package convert

import (
	"slices"

	"github.com/gradtrace/gradtrace/trace"
)

// The profiler reports only what its own threads did inside its window, but each report carries
// the allocator's total. This file pairs frees with allocations, and works out from the totals
// what the reports leave out, so that live bytes equal the total after every report.

// madeUp is where addresses begin for memory whose own are not in the file. No machine has them.
const madeUp uint64 = 1 << 60

// change is a report, and what follows from it.
type change struct {
	*report
	free     *change   // for an allocation: the report that frees it, if any
	made     *change   // for a free: the reverse
	freed    bool      // for an allocation: its block is gone
	earlier  bool      // for a free: its block was live before the first report
	ignored  bool      // it neither allocates nor frees a block that the total counts
	unseen   int64     // live bytes that no block explains, afterwards
	vanished []*change // blocks that were freed, unreported, just before
}

// ledger is one device's reports, reconciled.
type ledger struct {
	changes   []change
	unseen    int64 // before the first report
	addresses uint64
	uncounted bool // it has shared memory, which the total leaves out
	missed    bool // other threads allocated or freed
}

func (l *ledger) newAddress(size int64) uint64 {
	address := madeUp + l.addresses
	l.addresses += uint64(size)
	return address
}

func (l *ledger) reconcile() {
	l.pair()
	l.followTotals()
	l.findEarlierBlocks()
}

// pair matches each free with its allocation. Before PyTorch 1.10 reports have no address, and the
// best match is the latest block of that size.
func (l *ledger) pair() {
	live, bySize := map[uint64]*change{}, map[int64][]uint64{}
	for i := range l.changes {
		c := &l.changes[i]
		if c.failed {
			continue
		}
		if size := max(c.bytes, -c.bytes); c.address == 0 {
			if same := bySize[size]; c.bytes < 0 && len(same) > 0 {
				c.address, bySize[size] = same[len(same)-1], same[:len(same)-1]
			} else if c.address = l.newAddress(size); c.bytes > 0 {
				bySize[size] = append(same, c.address)
			}
		}
		before := live[c.address]
		delete(live, c.address)
		if before != nil && c.bytes == -before.bytes {
			before.free, c.made, c.ignored = c, before, before.ignored
			continue
		}
		if before != nil && !before.ignored {
			c.vanished = append(c.vanished, before)
		}
		if c.bytes > 0 {
			live[c.address] = c
			c.ignored = c.allocated == 0 // only shared memory is reported so
			l.uncounted = l.uncounted || c.ignored
		} else {
			c.earlier = true
		}
	}
}

// followTotals sets unseen. Where the total falls below the blocks that are known to be live,
// another thread has freed some of those that no report frees.
func (l *ledger) followTotals() {
	var known, unseen int64
	var unfreed, others candidates
	started := false
	for i := range l.changes {
		c := &l.changes[i]
		c.vanished = slices.DeleteFunc(c.vanished, func(block *change) bool { return block.freed })
		for _, block := range c.vanished {
			known, block.freed, l.missed = known-block.bytes, true, true
		}
		// The free of shared memory that was mapped earlier has a total of 0, whatever is live.
		if c.earlier && c.allocated == 0 && c.device == trace.CPU && known+unseen != -c.bytes {
			c.earlier, c.ignored = false, true
		}
		expected := unseen
		switch {
		case c.earlier:
			expected += c.bytes
		case !c.ignored && !c.failed:
			known += c.bytes
		}
		if c.made != nil {
			c.made.freed = true
		}
		if !c.ignored && c.allocated >= 0 {
			for known > c.allocated {
				block := unfreed.take(known - c.allocated)
				if block == nil { // it also made a twin at the same address, which a report frees
					if block = others.take(known - c.allocated); block == nil {
						break
					}
					block.free.earlier = true
				}
				known, c.vanished, l.missed = known-block.bytes, append(c.vanished, block), true
			}
			unseen = max(0, c.allocated-known)
			if !started {
				l.begin(i, unseen-expected)
			}
			l.missed, started = l.missed || started && unseen != expected, true
		}
		c.unseen = unseen
		if c.free != nil && !c.ignored {
			others.add(c)
		} else if c.bytes > 0 && !c.ignored && !c.failed {
			unfreed.add(c)
		}
	}
	if !started {
		l.assumeEarlierBlocks()
	}
}

// begin sets what was unseen before the first report that has a total.
func (l *ledger) begin(first int, unseen int64) {
	l.unseen = unseen
	for i := range first {
		l.changes[i].unseen = unseen
	}
}

// assumeEarlierBlocks serves a trace with no totals, where all that is known of the start is
// what was later freed.
func (l *ledger) assumeEarlierBlocks() {
	for i := len(l.changes) - 1; i >= 0; i-- {
		l.changes[i].unseen = l.unseen
		if l.changes[i].earlier {
			l.unseen -= l.changes[i].bytes
		}
	}
}

// findEarlierBlocks turns unseen bytes into the blocks that reports later free. Such a block was
// live from the start if there were always enough unseen bytes for it; otherwise another thread made it.
func (l *ledger) findEarlierBlocks() {
	room := l.unseen
	for i := range l.changes {
		c := &l.changes[i]
		if c.earlier && -c.bytes > room {
			c.earlier, c.ignored = false, true
		} else if c.earlier {
			room += c.bytes
		}
		room = min(room, c.unseen)
	}
	var found int64
	for i := len(l.changes) - 1; i >= 0; i-- {
		l.changes[i].unseen -= found
		if l.changes[i].earlier {
			found -= l.changes[i].bytes
		}
	}
	l.unseen -= found
}

// candidates are blocks that another thread may have freed.
type candidates struct {
	all    []*change
	bySize map[int64][]*change
}

func (c *candidates) add(block *change) {
	if c.bySize == nil {
		c.bySize = map[int64][]*change{}
	}
	c.all, c.bySize[block.bytes] = append(c.all, block), append(c.bySize[block.bytes], block)
}

// take frees the latest block of a size, or else the latest of all. It returns nil if none is left.
func (c *candidates) take(size int64) (block *change) {
	if len(c.all) == 0 {
		return nil
	}
	if block, c.bySize[size] = latest(c.bySize[size]); block == nil {
		block, c.all = latest(c.all)
	}
	if block != nil {
		block.freed = true
	}
	return block
}

func latest(blocks []*change) (block *change, rest []*change) {
	for i, block := range slices.Backward(blocks) {
		if !block.freed {
			return block, blocks[:i]
		}
	}
	return nil, nil
}
