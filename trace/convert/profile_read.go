package convert

import (
	"bytes"
	"fmt"
	"math"
	"strconv"

	"github.com/gradtrace/gradtrace/trace"
	"github.com/gradtrace/gradtrace/trace/convert/internal/plain"
)

// profile is what is kept of a torch.profiler trace: its memory events, and the spans of time
// that say what each thread was doing. Kernels, flows and shapes, most of the file, are passed over.
type profile struct {
	heap       *plain.Heap
	budget     *plain.Budget
	recognized bool
	sections   map[string]plain.Value

	reports []report
	threads map[string]*thread
	names   map[string]uint32
	texts   []string
	steps   stepFinder
	pid     int64
	foreign bool  // it has memory events of a device that is neither the host nor a CUDA card
	err     error // the first memory event that makes no sense

	scratch rawEvent
}

type thread struct {
	spans []span
	open  []activeSpan
}

type spanKind uint8

const (
	spanOperator spanKind = iota
	spanAnnotation
	spanPython
)

type span struct {
	start, end int64  // nanoseconds
	sequence   int64  // links an operator to the node that it made, or -1
	name       uint32 // in profile.texts
	callStack  uint32 // in profile.texts: frames, as PyTorch before 1.11 gives them
	kind       spanKind
}

// report is one "[memory]" or "[OutOfMemory]" event.
type report struct {
	time      int64 // nanoseconds
	index     int64 // the profiler's own order, which breaks ties
	address   uint64
	bytes     int64 // negative for a free
	allocated int64 // the allocator's totals afterwards, or -1
	reserved  int64
	thread    *thread
	from      origin
	device    trace.Device
	failed    bool
	backward  bool // the first report of a backward pass
}

// rawEvent is a trace event's fields, which come in any order.
type rawEvent struct {
	phase, category, name, pid, tid, callStack []byte

	start, duration, sequence, index                        int64
	deviceType, deviceIndex, address, size, total, reserved int64
	sized                                                   bool
}

// PyTorch's numbers for kinds of device.
const (
	deviceCPU    = 0
	deviceCUDA   = 1
	deviceMKLDNN = 2
	deviceIDEEP  = 5
	deviceHIP    = 6
)

func newProfile(heap *plain.Heap, budget *plain.Budget) *profile {
	return &profile{
		heap: heap, budget: budget, sections: map[string]plain.Value{},
		threads: map[string]*thread{}, names: map[string]uint32{"": 0}, texts: []string{""},
	}
}

// readSection reads the value of one top-level key.
func (p *profile) readSection(key string, in *plain.JSON) {
	switch key {
	case "traceEvents":
		for range in.Elements() {
			p.scratch.read(in)
			p.keep(&p.scratch)
		}
	case "schemaVersion":
		p.recognized = true
		in.Scalar()
	case "deviceProperties", "distributedInfo", "baseTimeNanoseconds", "host_name", "profile_memory",
		"cuda_runtime_version", "cuda_driver_version":
		p.sections[key] = in.Value()
	default:
		in.Scalar()
	}
}

func (e *rawEvent) read(in *plain.JSON) {
	*e = rawEvent{
		phase: e.phase[:0], category: e.category[:0], name: e.name[:0], pid: e.pid[:0], tid: e.tid[:0], callStack: e.callStack[:0],
		sequence: -1, total: -1, reserved: -1,
	}
	for key := range in.Members() {
		switch string(key) {
		case "ph":
			e.phase = append(e.phase[:0], in.Scalar()...)
		case "cat":
			e.category = append(e.category[:0], in.Scalar()...)
		case "name":
			e.name = append(e.name[:0], in.Scalar()...)
		case "pid":
			e.pid = append(e.pid[:0], in.Scalar()...)
		case "tid":
			e.tid = append(e.tid[:0], in.Scalar()...)
		case "ts":
			e.start = nanoseconds(in.Scalar())
		case "dur":
			e.duration = nanoseconds(in.Scalar())
		case "args":
			e.readArguments(in)
		default:
			in.Scalar()
		}
	}
}

func (e *rawEvent) readArguments(in *plain.JSON) {
	for key := range in.Members() {
		switch string(key) {
		case "Sequence number":
			e.sequence, _ = in.Int()
		case "Ev Idx":
			e.index, _ = in.Int()
		case "Call stack":
			e.callStack = append(e.callStack[:0], in.Scalar()...)
		case "Device Type":
			e.deviceType, _ = in.Int()
		case "Device Id":
			e.deviceIndex, _ = in.Int()
		case "Addr":
			e.address, _ = in.Int()
		case "Bytes":
			e.size, e.sized = in.Int()
		case "Total Allocated":
			e.total = total(in)
		case "Total Reserved":
			e.reserved = total(in)
		default:
			in.Scalar()
		}
	}
}

func total(in *plain.JSON) int64 {
	if n, isInt := in.Int(); isInt && n >= 0 && n <= maxSize {
		return n
	}
	return -1
}

// nanoseconds reads a count of microseconds. A float64 would lose the last digits of a Unix time.
func nanoseconds(text []byte) int64 {
	const limit = math.MaxInt64 / 4000 // so that a start and a duration can be added
	whole, fraction, _ := bytes.Cut(text, []byte("."))
	micro, err := strconv.ParseInt(string(whole), 10, 64)
	if err != nil || bytes.ContainsAny(fraction, "eE") {
		if f, err := strconv.ParseFloat(string(text), 64); err == nil && math.Abs(f) < limit {
			return int64(f * 1000)
		}
		return 0
	}
	digits := []byte("000")
	copy(digits, fraction)
	nano, _ := strconv.ParseInt(string(digits), 10, 64)
	return max(-limit, min(micro, limit))*1000 + nano
}

func (p *profile) keep(e *rawEvent) {
	p.recognized = p.recognized || len(e.phase) > 0
	if failed := string(e.name) == "[OutOfMemory]"; failed || string(e.name) == "[memory]" {
		p.keepReport(e, failed)
		return
	}
	if string(e.phase) != "X" {
		return
	}
	s := span{start: e.start, end: e.start + max(0, e.duration), sequence: e.sequence}
	switch string(e.category) {
	case "cpu_op", "Operator":
		s.kind = spanOperator
	case "user_annotation":
		s.kind = spanAnnotation
	case "python_function", "Python":
		if bytes.HasPrefix(e.name, []byte("<built-in")) {
			return
		}
		s.kind = spanPython
	default:
		return
	}
	s.name, s.callStack = p.intern(e.name), p.intern(e.callStack)
	p.steps.begin(p.texts[s.name], s.start)
	p.steps.end(p.texts[s.name], s.end)
	t := p.thread(e)
	t.spans = plain.Append(p.budget, t.spans, s)
}

func (p *profile) keepReport(e *rawEvent, failed bool) {
	r := report{
		time: e.start, index: e.index, address: uint64(e.address), bytes: e.size,
		allocated: e.total, reserved: e.reserved, thread: p.thread(e), failed: failed,
	}
	switch e.deviceType {
	case deviceCPU, deviceMKLDNN, deviceIDEEP:
	case deviceCUDA, deviceHIP:
		r.device = trace.CUDA(int(max(0, e.deviceIndex)))
	default:
		p.foreign = true
		return
	}
	switch {
	case p.err != nil:
	case !e.sized || !failed && (e.size > maxSize || e.size < -maxSize):
		p.err = fmt.Errorf(`memory event %d: its "Bytes" is missing, or is no size of memory`, len(p.reports))
	case e.deviceIndex >= maxDevices:
		p.err = fmt.Errorf("memory event %d: there is no device %d", len(p.reports), e.deviceIndex)
	case e.size != 0:
		if p.pid == 0 {
			p.pid, _ = strconv.ParseInt(string(e.pid), 10, 32)
		}
		p.reports = plain.Append(p.budget, p.reports, r)
	}
}

func (p *profile) thread(e *rawEvent) *thread {
	e.tid = append(append(e.tid, '/'), e.pid...)
	t, known := p.threads[string(e.tid)]
	if !known {
		t = &thread{}
		p.threads[string(e.tid)] = t
		p.budget.Spend(definitionCost + len(e.tid))
	}
	return t
}

func (p *profile) intern(text []byte) uint32 {
	index, known := p.names[string(text)]
	if !known {
		index = uint32(len(p.texts))
		p.texts = append(p.texts, string(text))
		p.names[p.texts[index]] = index
		p.budget.Spend(definitionCost + len(text))
	}
	return index
}
