package analyze

// Shape is how an origin's survivors behave over the steps.
type Shape uint8

// The shapes. Only Growing is a leak.
const (
	Flat     Shape = iota // a few survive at a time; warm-up included
	Growing               // what survives keeps rising, to the last steps
	Levelled              // it rose and then held steady while it was still in use: a bounded buffer
	Stopped               // it rose for as long as its line ran, which stopped early
	Sawtooth              // it piles up and is given back
	Resized               // as many survive as before, but ever larger
)

// Trend is the verdict on an origin.
type Trend struct {
	Shape Shape
	// From and To are the steps between which its floor rose, Rises times. The floor at a step is
	// the least that is alive then or later: what is never given back.
	From, To uint32
	Rises    int
	// Bytes and Count are how far the floor rose. For a Sawtooth they are the highest pile.
	Bytes, Count               int64
	BytesPerStep, CountPerStep float64
}

const (
	fewestRises = 3 // lazy initialisation rises once or twice
	// A cache of a few keys slows down as it fills. A leak's later half keeps this much of its pace.
	keepsPace = 0.3
)

// Trend judges the origin by what survives from earlier steps.
func (o *Origin) Trend() Trend {
	floor := o.floor()
	rises := risesOf(floor, func(p OriginPoint) int64 { return p.Count })
	shape := Growing
	if len(rises) < fewestRises {
		rises, shape = risesOf(floor, func(p OriginPoint) int64 { return p.Bytes }), Resized
	}
	if len(rises) < fewestRises || o.roseAsHighBefore(rises[0], shape) {
		return o.pile()
	}
	from, to := floor[rises[0]-1], floor[rises[len(rises)-1]]
	if shape == Growing && 3*to.Old < to.Count-from.Count { // each step makes more, as on longer sequences, and keeps none
		return Trend{}
	}
	t := Trend{Shape: shape, From: from.Step, To: to.Step, Rises: len(rises), Bytes: to.Bytes - from.Bytes, Count: to.Count - from.Count}
	// The first rise is left out of the rate: it may follow a long wait, or include warm-up.
	first := floor[rises[0]]
	steps := float64(to.Step - first.Step)
	t.BytesPerStep, t.CountPerStep = float64(to.Bytes-first.Bytes)/steps, float64(to.Count-first.Count)/steps
	interval := steps / float64(len(rises)-1)
	t.From = max(t.From, first.Step-min(first.Step, uint32(interval+0.5)))

	middle := (&Origin{Points: floor}).At(first.Step + (o.LastStep-first.Step)/2)
	early, late := middle.Count-first.Count, to.Count-middle.Count
	if shape == Resized {
		early, late = middle.Bytes-first.Bytes, to.Bytes-middle.Bytes
	}
	switch quiet := float64(o.LastStep - to.Step); {
	case quiet <= 2*interval && float64(late) >= keepsPace*float64(early):
	case quiet > 2*interval && float64(floor[len(floor)-1].Step-to.Step) <= interval:
		t.Shape = Stopped
	default:
		t.Shape = Levelled
	}
	return t
}

func (o *Origin) floor() []OriginPoint {
	floor := make([]OriginPoint, len(o.Points))
	for i := len(floor) - 1; i >= 0; i-- {
		if floor[i] = o.Points[i]; i+1 < len(floor) {
			floor[i].Bytes, floor[i].Count = min(floor[i].Bytes, floor[i+1].Bytes), min(floor[i].Count, floor[i+1].Count)
		}
	}
	return floor
}

func risesOf(floor []OriginPoint, value func(OriginPoint) int64) (rises []int) {
	for i := 1; i < len(floor); i++ {
		if value(floor[i]) > value(floor[i-1]) {
			rises = append(rises, i)
		}
	}
	return rises
}

// roseAsHighBefore reports whether the last ramp is only another tooth, or chance.
func (o *Origin) roseAsHighBefore(firstRise int, shape Shape) bool {
	value := func(p OriginPoint) (least, most int64) {
		if shape == Resized {
			return p.Bytes, p.MostBytes
		}
		return p.Count, p.MostCount
	}
	base, _ := value(o.Points[firstRise-1])
	end, _ := value(o.Points[len(o.Points)-1])
	for _, p := range o.Points[:firstRise-1] {
		if _, most := value(p); 2*(most-base) >= end-base {
			return true
		}
	}
	return false
}

// pile tells a Sawtooth from a Flat origin.
func (o *Origin) pile() Trend {
	if len(o.Points) == 0 {
		return Trend{}
	}
	low, high, fell := o.Points[0], o.Points[0], false
	for _, p := range o.Points {
		fell = fell || p.Count < high.MostCount
		if p.Count < low.Count {
			low = p
		}
		if p.MostCount > high.MostCount {
			high = p
		}
	}
	if !fell || high.MostCount-low.Count < fewestRises {
		return Trend{}
	}
	return Trend{Shape: Sawtooth, From: o.Points[0].Step, To: high.Step, Bytes: high.MostBytes - low.Bytes, Count: high.MostCount - low.Count}
}
