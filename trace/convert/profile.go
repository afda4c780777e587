package convert

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"time"
	"unsafe"

	"github.com/dustin/go-humanize"

	"github.com/gradtrace/gradtrace/trace"
)

func (p *profile) convert(out *output) error {
	if err := p.check(); err != nil {
		return err
	}
	slices.SortStableFunc(p.reports, func(a, b report) int { return cmp.Or(cmp.Compare(a.time, b.time), cmp.Compare(a.index, b.index)) })
	start := p.reports[0].time
	p.introduce(out, start)
	if err := p.locate(out); err != nil {
		return fmt.Errorf("reading the profiler trace: %w", err)
	}

	// Reconciling takes a change and some map entries for each report.
	out.budget.Spend(len(p.reports) * (int(unsafe.Sizeof(change{})) + definitionCost))
	if err := out.budget.Err(); err != nil {
		return fmt.Errorf("reading the profiler trace: %w", err)
	}
	counts := map[trace.Device]int{}
	for _, r := range p.reports {
		counts[r.device]++
	}
	devices := map[trace.Device]*profiledDevice{}
	for i := range p.reports {
		r := &p.reports[i]
		if devices[r.device] == nil {
			devices[r.device] = &profiledDevice{device: r.device, out: out}
			devices[r.device].changes = make([]change, 0, counts[r.device])
		}
		devices[r.device].changes = append(devices[r.device].changes, change{report: r})
	}
	for _, device := range slices.Sorted(maps.Keys(devices)) {
		p.describe(device, out)
		devices[device].start()
	}

	stepEnds := p.steps.ends()
	stepUntil := func(now int64) {
		for ; len(stepEnds) > 0 && stepEnds[0] < now; stepEnds = stepEnds[1:] {
			out.advance(time.Duration(stepEnds[0] - start))
			out.step()
		}
	}
	for _, r := range p.reports {
		stepUntil(r.time)
		out.advance(time.Duration(r.time - start))
		devices[r.device].playNext()
	}
	stepUntil(1<<63 - 1)
	return nil
}

func (p *profile) check() error {
	switch profiled, _ := p.heap.Int(p.sections["profile_memory"]); {
	case p.err != nil:
		return fmt.Errorf("reading the profiler trace: %w", p.err)
	case len(p.reports) > 0:
		return nil
	case p.foreign:
		return errors.New("the profiler trace has memory events only of devices other than the CPU and CUDA cards")
	case profiled != 0:
		return errors.New("the profiler trace has no memory events although profile_memory=True was set: " +
			"nothing was allocated in its window, or ProfilerActivity.CPU was not among its activities")
	default:
		return errors.New("the profiler trace has no memory events: record it with torch.profiler.profile(profile_memory=True)")
	}
}

func (p *profile) introduce(out *output, start int64) {
	heap, distributed := p.heap, p.sections["distributedInfo"]
	about := trace.Process{Source: trace.SourceProfiler, PID: int(p.pid), Host: heap.Text(p.sections["host_name"])}
	if rank, given := heap.Int(heap.Get(distributed, "rank")); given {
		about.Rank = new(int(rank))
	}
	base, _ := heap.Int(p.sections["baseTimeNanoseconds"])
	if started := time.Unix(0, base+start).UTC(); started.Year() >= 2020 { // some clocks count from the machine's start
		about.Started = started
	}
	out.write(about.Event(process, 0))

	environment := trace.Environment{}
	for section, key := range map[string]string{"cuda_runtime_version": "cuda.runtime", "cuda_driver_version": "cuda.driver_api"} {
		if version, given := heap.Int(p.sections[section]); given {
			environment[key] = fmt.Sprintf("%d.%d", version/1000, version%1000/10)
		}
	}
	if size, given := heap.Int(heap.Get(distributed, "world_size")); given {
		environment[trace.EnvVariable+"WORLD_SIZE"] = strconv.FormatInt(size, 10)
	}
	if len(environment) > 0 {
		out.write(environment.Event(process, 0))
	}
	out.noticeNoGraph("profiler trace")
	if p.foreign {
		out.notice("Memory events of devices other than the CPU and CUDA cards were left out.")
	}
}

// describe writes a card's name and size.
func (p *profile) describe(device trace.Device, out *output) {
	for _, card := range p.heap.List(p.sections["deviceProperties"]) {
		if index, given := p.heap.Int(p.heap.Get(card, "id")); !given || index != int64(device.Index()) {
			continue
		}
		out.write(trace.Environment{device.String(): p.heap.Text(p.heap.Get(card, "name"))}.Event(process, 0))
		if size, _ := p.heap.Int(p.heap.Get(card, "totalGlobalMem")); size > 0 && size <= maxSize {
			out.write(trace.Event{Kind: trace.KindSample, Device: device, Text: trace.SampleDeviceTotal, Bytes: size})
		}
		return
	}
}

// profiledDevice writes one device's events.
type profiledDevice struct {
	ledger
	device   trace.Device
	out      *output
	next     int
	lumps    stand // for the unseen bytes
	segments stand // for the reserved bytes
}

func (d *profiledDevice) start() {
	first := *d.changes[0].report
	d.reconcile()
	d.lumps = stand{ledger: &d.ledger, add: d.adopt, drop: d.free}
	d.segments = stand{
		ledger: &d.ledger,
		add: func(address uint64, size int64) {
			e := trace.Event{Kind: trace.KindSegmentAlloc, ID: address, Bytes: size}
			if d.next == 0 {
				e.Flags = trace.SegmentPreexisting
			}
			d.write(e)
		},
		drop: func(address uint64, size int64) {
			d.write(trace.Event{Kind: trace.KindSegmentFree, ID: address, Bytes: size})
		},
	}

	d.followReserved(&first)
	d.lumps.resize(d.unseen)
	earlier := d.unseen
	seen := map[uint64]bool{}
	for i := range d.changes {
		c := &d.changes[i]
		if c.earlier {
			if seen[c.address] { // its address is in use until then, by a block that the reports do show
				c.address = d.newAddress(-c.bytes)
			}
			d.adopt(c.address, -c.bytes)
			earlier -= c.bytes
		}
		seen[c.address] = true
	}
	d.noticeGaps(&first, earlier)
}

func (d *profiledDevice) noticeGaps(first *report, earlier int64) {
	switch {
	case first.allocated < 0:
		d.out.notice("This trace is from a PyTorch before 1.10, and has no totals: memory that was live throughout is missing, " +
			"and frees are matched to allocations by size.")
	case d.device == trace.CPU:
		d.out.notice("On the CPU the profiler counts only what was allocated while it ran: earlier tensors are missing.")
	case earlier > 0:
		d.out.notice("%s on %s was live before the profiler started. It has no site, and what was never freed counts as one block.",
			humanize.IBytes(uint64(earlier)), d.device)
	}
	if d.device != trace.CPU && first.reserved >= 0 {
		d.out.notice("The profiler gives reserved bytes only as a total, so the layout of segments is unknown. " +
			"A snapshot has it: torch.cuda.memory._dump_snapshot.")
	}
	if d.missed {
		d.out.notice("Threads that the profiler did not follow allocated or freed memory on %s. Totals are right, but those bytes have no site.", d.device)
	}
	if d.uncounted {
		d.out.notice("Shared memory, such as DataLoader workers' batches, is left out, as it is from the profiler's own totals.")
	}
}

func (d *profiledDevice) playNext() {
	c := &d.changes[d.next]
	d.next++
	for _, block := range c.vanished {
		d.free(block.address, block.bytes)
	}
	if c.bytes > 0 {
		d.followReserved(c.report)
	}
	// Memory goes before any comes, so that live bytes never pass the total.
	d.lumps.resize(min(c.unseen, d.lumps.total))
	if c.backward {
		d.out.write(trace.Event{Kind: trace.KindBackward})
	}
	switch {
	case c.ignored:
	case c.failed:
		d.lumps.resize(c.unseen)
		d.write(trace.Event{Kind: trace.KindOOM, Requested: max(0, c.bytes), Stack: c.from.stack, Name: c.from.operator, Ref: c.from.node})
		d.out.notice("At an out-of-memory error the profiler does not say how much the card had free, and gives the size of the segment " +
			"that was needed in place of the request.")
	case c.bytes > 0:
		d.out.allocated(trace.Event{Device: d.device, ID: c.address, Bytes: c.bytes, Requested: d.requested(c.bytes)}, c.from)
	default:
		d.free(c.address, -c.bytes)
	}
	d.lumps.resize(c.unseen)
	d.followReserved(c.report)
}

func (d *profiledDevice) followReserved(r *report) {
	if d.device != trace.CPU && r.reserved >= 0 {
		d.segments.resize(r.reserved)
	}
}

// requested returns the request for a block: the host's allocator does not round, and a card's does.
func (d *profiledDevice) requested(size int64) int64 {
	if d.device == trace.CPU {
		return size
	}
	return trace.UnknownSize
}

func (d *profiledDevice) adopt(address uint64, size int64) {
	d.write(trace.Event{Kind: trace.KindAlloc, ID: address, Bytes: size, Requested: d.requested(size), Flags: trace.AllocPreexisting})
}

func (d *profiledDevice) free(address uint64, size int64) {
	d.write(trace.Event{Kind: trace.KindFree, ID: address, Bytes: size, Requested: d.requested(size)})
}

func (d *profiledDevice) write(e trace.Event) {
	e.Device = d.device
	d.out.write(e)
}

// stand is made-up pieces of memory that stand in for a total.
type stand struct {
	ledger    *ledger
	add, drop func(address uint64, size int64)
	pieces    []piece
	total     int64
}

type piece struct {
	address uint64
	size    int64
}

// resize drops the latest pieces until the total is not exceeded, then adds one for what is lacking.
func (s *stand) resize(total int64) {
	for s.total > total && len(s.pieces) > 0 {
		last := s.pieces[len(s.pieces)-1]
		s.pieces, s.total = s.pieces[:len(s.pieces)-1], s.total-last.size
		s.drop(last.address, last.size)
	}
	if lacking := total - s.total; lacking > 0 {
		added := piece{s.ledger.newAddress(lacking), lacking}
		s.pieces, s.total = append(s.pieces, added), total
		s.add(added.address, added.size)
	}
}
