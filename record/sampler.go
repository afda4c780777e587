package record

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/gradtrace/gradtrace/record/sample"
	"github.com/gradtrace/gradtrace/trace"
)

// A process is sampled every fiftieth of its age, within these bounds: a worker that lives for
// half a second still gets a curve, and a week-long job a small one.
const (
	samplesPerAge   = 50
	shortestSpacing = 10 * time.Millisecond
	longestSpacing  = 500 * time.Millisecond
)

// sampler measures a recording's processes, their cards and the machine.
type sampler struct {
	recording *Recording
	host      *sample.Host
	wake      chan struct{}

	mu         sync.Mutex // guards watched and each one's cards; never held while measuring
	watched    map[trace.ProcessID]*watched
	measuring  sync.Mutex // guards the rest
	cards      *sample.Cards
	triedCards bool
	nextHost   time.Time
}

type watched struct {
	pid         int
	process     *sample.Process
	since, next time.Time
	cards       map[trace.Device]string
}

func newSampler(recording *Recording) *sampler {
	return &sampler{recording: recording, host: sample.NewHost(), wake: make(chan struct{}, 1), watched: map[trace.ProcessID]*watched{}}
}

func (s *sampler) watch(id trace.ProcessID, pid int, forked bool) {
	s.mu.Lock()
	s.watched[id] = &watched{pid: pid, process: sample.NewProcess(pid, forked), since: time.Now(), cards: map[trace.Device]string{}}
	s.mu.Unlock()
	select {
	case s.wake <- struct{}{}:
	default:
	}
}

// watchCard adds a card to a process's samples. A guess never replaces what is certain.
func (s *sampler) watchCard(id trace.ProcessID, device trace.Device, card string, certain bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if w := s.watched[id]; w != nil && (certain || w.cards[device] == "") {
		w.cards[device] = card
	}
}

func (s *sampler) forget(id trace.ProcessID) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.watched, id)
}

func (s *sampler) run(stop <-chan struct{}) {
	for {
		next := s.sampleAll(false)
		select {
		case <-stop:
			return
		case <-s.wake:
		case <-time.After(time.Until(next)):
		}
	}
}

// sampleAll measures the processes that are due, or all if thorough, and returns when the next one is.
func (s *sampler) sampleAll(thorough bool) (next time.Time) {
	s.measuring.Lock()
	defer s.measuring.Unlock()
	if !s.triedCards {
		s.openCards()
	}
	s.mu.Lock()
	processes := maps.Clone(s.watched)
	s.mu.Unlock()

	now := time.Now()
	next = now.Add(longestSpacing)
	for _, id := range slices.Sorted(maps.Keys(processes)) {
		w := processes[id]
		if thorough || !now.Before(w.next) {
			s.sampleProcess(id, w, thorough)
			w.next = time.Now().Add(min(max(now.Sub(w.since)/samplesPerAge, shortestSpacing), longestSpacing))
		}
		if w.next.Before(next) {
			next = w.next
		}
	}
	if len(processes) > 0 && (thorough || now.After(s.nextHost)) {
		s.write(0, s.recording.Elapsed(), s.host.Sample())
		s.nextHost = now.Add(longestSpacing)
	}
	return next
}

func (s *sampler) sampleProcess(id trace.ProcessID, w *watched, thorough bool) {
	at := s.recording.Elapsed()
	values := w.process.Sample(thorough)
	s.mu.Lock()
	cards := maps.Clone(w.cards)
	s.mu.Unlock()
	if s.cards != nil {
		for _, device := range slices.Sorted(maps.Keys(cards)) {
			values = append(values, s.cards.Sample(cards[device], device, w.pid)...)
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.watched[id] != nil { // a process that ended meanwhile was measured while tearing down
		s.write(id, at, values)
	}
}

func (s *sampler) write(id trace.ProcessID, at time.Duration, values []sample.Value) {
	s.recording.mu.Lock()
	defer s.recording.mu.Unlock()
	for _, v := range values {
		s.recording.file.Write(trace.Event{Kind: trace.KindSample, Process: id, Time: at, Device: v.Device, Text: v.Name, Bytes: v.Bytes})
	}
}

// openCards runs on the sampling goroutine, since NVML can take a second to start.
func (s *sampler) openCards() {
	s.triedCards = true
	if cards, err := sample.OpenCards(); err == nil {
		s.cards = cards
		s.recording.Write(cards.Environment().Event(0, s.recording.Elapsed()))
	}
}

func (s *sampler) close() {
	s.measuring.Lock()
	defer s.measuring.Unlock()
	if s.cards != nil {
		s.cards.Close()
		s.cards = nil
	}
}
