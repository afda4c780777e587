// Package convert turns the files that PyTorch writes into trace events: memory snapshots (as a
// pickle, as JSON or inside a memory_viz page) and torch.profiler traces, gzipped or not.
//
// Neither kind holds an autograd graph or says who refers to a tensor. The events give what the
// file does reveal, and notice rows say what it cannot. docs/import.md has the details.
package convert

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"

	"github.com/gradtrace/gradtrace/trace"
	"github.com/gradtrace/gradtrace/trace/convert/internal/plain"
)

// HeadSize is how much of a file's start Recognize wants to see.
const HeadSize = 4096

// memoryLimit bounds what one file may take once decoded: some eight million snapshot entries.
const memoryLimit = 1536 << 20

// ErrUnrecognized is Convert's error for a file that is neither a snapshot nor a profiler trace.
var ErrUnrecognized = errors.New("not a PyTorch memory snapshot or profiler trace")

// Recognize reports whether a file that starts with head is for Convert. It tells only the
// container, so Convert may still find that a pickle, say, holds something else.
func Recognize(head []byte) bool {
	content, err := unwrap(bytes.NewReader(head))
	return err == nil && containerOf(content) != unknownContainer
}

// Convert reads a snapshot or a profiler trace, and writes its events to sink as those of process 1.
// Nothing in the file is run. After an error, what sink received should be discarded.
func Convert(r io.Reader, sink trace.Sink) error { return convert(r, sink, memoryLimit) }

func convert(r io.Reader, sink trace.Sink, limit int) error {
	content, err := unwrap(r)
	if err != nil {
		return err
	}
	out := newOutput(sink, &plain.Budget{Limit: limit})
	file, err := decode(content, out.budget)
	if err != nil {
		return err
	}
	// Only its last bytes tell whether a gzipped file is sound.
	if _, err := io.Copy(io.Discard, content); err != nil {
		return fmt.Errorf("reading the end of the file: %w", err)
	}
	if err := file.convert(out); err != nil {
		return err
	}
	return out.err()
}

// decoded is a file that has been read to its end.
type decoded interface {
	convert(*output) error
}

func decode(content *bufio.Reader, budget *plain.Budget) (decoded, error) {
	heap := plain.NewHeap(budget)
	switch containerOf(content) {
	case pickleContainer:
		return unpickle(heap, content, "the pickle")
	case pageContainer:
		pickle, err := pickleInPage(content)
		if err != nil {
			return nil, err
		}
		return unpickle(heap, pickle, "the snapshot inside the page")
	case jsonContainer:
		return decodeJSON(heap, content, budget)
	case zipContainer:
		return nil, errors.New("this is a zip archive: unpack it first (if torch.save wrote it, data.pkl inside is the snapshot)")
	default:
		if _, err := content.Peek(1); errors.Is(err, io.EOF) {
			return nil, errors.New("the file is empty")
		} else if err != nil {
			return nil, fmt.Errorf("reading the start of the file: %w", err)
		}
		return nil, ErrUnrecognized
	}
}

func unpickle(heap *plain.Heap, r io.Reader, what string) (decoded, error) {
	root, err := heap.Unpickle(r)
	if err != nil {
		return nil, fmt.Errorf("reading %s: %w", what, err)
	}
	file := &snapshotFile{heap: heap, sections: map[string]plain.Value{}}
	if heap.Kind(root) == plain.List {
		file.sections["segments"] = root // torch.cuda.memory_snapshot()
	}
	for key, value := range heap.Pairs(root) {
		file.sections[heap.Text(key)] = value
	}
	if !file.recognized() {
		return nil, fmt.Errorf(`%w: %s has no "segments"; save one with torch.cuda.memory._dump_snapshot`, ErrUnrecognized, what)
	}
	return file, nil
}

// decodeJSON reads a profiler trace or a snapshot. Only the keys tell which, and they come in any order.
func decodeJSON(heap *plain.Heap, content *bufio.Reader, budget *plain.Budget) (decoded, error) {
	head, _ := content.Peek(HeadSize)
	listsSegments := bytes.Contains(head, []byte(`"total_size"`))
	snapshot := &snapshotFile{heap: heap, sections: map[string]plain.Value{}}
	profile := newProfile(heap, budget)

	in := heap.ReadJSON(content)
	switch {
	case in.Next() == '{':
		for key := range in.Members() {
			switch name := string(key); name {
			case "segments", "device_traces", "allocator_settings", "external_annotations", "host_segments", "host_traces":
				snapshot.sections[name] = in.Value()
			default:
				profile.readSection(name, in)
			}
		}
	case listsSegments:
		snapshot.sections["segments"] = in.Value()
	default:
		profile.readSection("traceEvents", in)
	}

	switch {
	case in.Err() != nil:
		return nil, fmt.Errorf("reading the JSON: %w", in.Err())
	case profile.recognized:
		return profile, nil
	case snapshot.recognized():
		return snapshot, nil
	default:
		return nil, fmt.Errorf(`%w: the JSON has no "traceEvents" (from export_chrome_trace) and no "segments" (from a snapshot)`, ErrUnrecognized)
	}
}
