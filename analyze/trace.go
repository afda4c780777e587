// Package analyze replays a trace and answers who owns and who holds its memory. It returns
// values, and draws and prints nothing. It does not know whether PyTorch, the engine or an
// import made the events.
//
// [Open] a trace, then ask for an [Trace.Attribute] at one moment, or for its [Trace.Timeline].
// The packages below this one find faults, compare runs and replay allocators.
package analyze

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"

	"github.com/gradtrace/gradtrace/internal/live"
	"github.com/gradtrace/gradtrace/internal/term"
	"github.com/gradtrace/gradtrace/trace"
	"github.com/gradtrace/gradtrace/trace/convert"
)

// Trace is an open trace, which can be replayed any number of times. A file that is still being
// written is read as it was when opened. A Trace is not safe for concurrent use.
type Trace struct {
	// Path is the file's name, as given to Open.
	Path string
	// Progress, if set, is told how far each pass has come. Its last call has done == total.
	Progress func(done, total int64)

	source   source
	file     io.Closer
	warnings []string

	// Answers that cost a pass are kept.
	checkpoints []trace.Checkpoint
	indexed     bool
	periods     map[trace.ProcessID]period
	end         *live.State
	timeline    *Timeline
}

// source is a trace.Reader, or the events of an imported file.
type source interface {
	Next() ([]trace.Event, error)
	SeekTo(trace.Checkpoint) error
	Checkpoints() []trace.Checkpoint
	Progress() (done, total int64)
	Warnings() []string
	Close() error
}

// Open opens a trace, a PyTorch memory snapshot or a profiler trace, which it tells apart by content.
func Open(ctx context.Context, path string) (*Trace, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	events, err := openSource(ctx, file)
	if err != nil {
		_ = file.Close()
		if errors.As(err, new(*os.PathError)) || ctx.Err() != nil {
			return nil, err
		}
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return &Trace{Path: path, source: events, file: file}, nil
}

func openSource(ctx context.Context, file *os.File) (source, error) {
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	content := io.NewSectionReader(file, 0, info.Size())
	if !info.Mode().IsRegular() { // a pipe can be read only once
		all, err := io.ReadAll(interruptible{ctx, file})
		if err != nil {
			return nil, err
		}
		content = io.NewSectionReader(bytes.NewReader(all), 0, int64(len(all)))
	}
	buffered := bufio.NewReaderSize(interruptible{ctx, io.NewSectionReader(content, 0, content.Size())}, convert.HeadSize)
	if head, _ := buffered.Peek(convert.HeadSize); convert.Recognize(head) { // a short file is all head
		events := &stored{}
		if err := convert.Convert(buffered, events); err != nil {
			return nil, err
		}
		events.Write(trace.Event{Kind: trace.KindEnd})
		return events, nil
	}
	return trace.NewReader(content)
}

type interruptible struct {
	ctx context.Context
	io.Reader
}

func (r interruptible) Read(p []byte) (int, error) {
	if err := r.ctx.Err(); err != nil {
		return 0, err
	}
	return r.Reader.Read(p)
}

// Close releases the file.
func (t *Trace) Close() error { return errors.Join(t.source.Close(), t.file.Close()) }

// Warnings says, a line each, what the passes so far found missing or wrong in the trace, and what
// its recorder could not see.
func (t *Trace) Warnings() []string { return slices.Clone(t.warnings) }

func (t *Trace) warn(lines ...string) {
	for _, line := range lines {
		if !slices.Contains(t.warnings, line) {
			t.warnings = append(t.warnings, line)
		}
	}
}

func (t *Trace) warnOfState(s *live.State) {
	for _, what := range slices.Sorted(maps.Keys(s.Contradictions)) {
		t.warn(fmt.Sprintf("ignored %s contradicting the rest: %s", term.Count(s.Contradictions[what], "event"), what))
	}
	if recording := s.Process(0); recording != nil {
		t.warn(recording.Notices...)
	}
	for p := range s.Processes() {
		t.warn(p.Notices...)
		if p.Gaps > 0 {
			t.warn(fmt.Sprintf("pid %d lost %s in a gap, so its peak may have been higher", p.Info.PID, term.Count(p.Lost, "event")))
		}
	}
}

// stored holds an imported file's events, in chunks so that growing copies nothing.
type stored struct {
	chunks [][]trace.Event
	rows   uint64
	steps  map[trace.ProcessID]uint32
	next   int
}

const storedChunk = 1 << 13

// Write fills in what a trace.Writer would.
func (s *stored) Write(e trace.Event) {
	if e.Kind == trace.KindStep {
		if s.steps == nil {
			s.steps = map[trace.ProcessID]uint32{}
		}
		s.steps[e.Process] = uint32(e.ID)
	}
	if !e.Restated {
		e.Step = s.steps[e.Process]
	}
	if e.Seq = s.rows; s.rows%storedChunk == 0 {
		s.chunks = append(s.chunks, make([]trace.Event, 0, storedChunk))
	}
	last := &s.chunks[len(s.chunks)-1]
	*last = append(*last, e)
	s.rows++
}

func (s *stored) Next() ([]trace.Event, error) {
	if s.next == len(s.chunks) {
		return nil, io.EOF
	}
	s.next++
	return s.chunks[s.next-1], nil
}

func (s *stored) SeekTo(trace.Checkpoint) error   { s.next = 0; return nil }
func (s *stored) Checkpoints() []trace.Checkpoint { return nil }
func (s *stored) Progress() (done, total int64)   { return int64(s.next), int64(len(s.chunks)) }
func (s *stored) Warnings() []string              { return nil }
func (s *stored) Close() error                    { return nil }
