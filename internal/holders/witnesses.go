package holders

import (
	"time"

	"github.com/gradtrace/gradtrace/internal/live"
	"github.com/gradtrace/gradtrace/trace"
)

// Witnesses answers for the blocks that are live at one moment, from the censuses around it.
type Witnesses struct {
	defs      *live.Definitions
	at        time.Duration
	witnesses []witness
}

// witness is a census, analyzed when first asked.
type witness struct {
	census   *live.Census
	bySerial map[uint64]*Holder
	byStack  map[place]*Holder
}

type place struct {
	device trace.Device
	stack  trace.StackID
}

// NewWitnesses takes the censuses in order of trust: nearest to the moment first.
func NewWitnesses(defs *live.Definitions, at time.Duration, censuses []*live.Census) *Witnesses {
	w := &Witnesses{defs: defs, at: at}
	for _, census := range censuses {
		w.witnesses = append(w.witnesses, witness{census: census})
	}
	return w
}

var heldOutside = &Holder{Kind: Outside, Name: outside}

// HolderOf returns a block's holder in the first census that saw it. Failing that it infers the
// holder of most bytes with the same stack, and failing that returns nil.
func (w *Witnesses) HolderOf(device trace.Device, b *live.Block) (holder *Holder, inferred bool) {
	for i := range w.witnesses {
		seen := &w.witnesses[i]
		if seen.bySerial == nil {
			seen.read(w.defs)
		}
		if h := seen.bySerial[b.Serial]; h != nil && b.Serial != 0 {
			return h, false
		}
		if c := seen.census; !c.Partial() && b.Time < c.Time && c.Time <= w.at {
			return heldOutside, false
		}
	}
	for i := range w.witnesses {
		if h := w.witnesses[i].byStack[place{device, w.defs.Canonical(b.Stack)}]; h != nil && b.Stack != 0 {
			return h, true
		}
	}
	return nil, false
}

func (w *witness) read(defs *live.Definitions) {
	type share struct {
		place
		holder *Holder
	}
	a := Analyze(defs, w.census)
	w.bySerial, w.byStack = map[uint64]*Holder{}, map[place]*Holder{}
	shares := map[share]int64{}
	for v, o := range a.Objects {
		h := a.Of(v)
		if o.Class != trace.ObjectBlock || h == nil {
			continue
		}
		w.bySerial[o.Serial] = h
		at := place{o.Device, defs.Canonical(o.Stack)}
		if shares[share{at, h}] += o.Bytes; shares[share{at, h}] > shares[share{at, w.byStack[at]}] {
			w.byStack[at] = h
		}
	}
}
