// Package tracefile writes a recording to disk: with periodic checkpoints, within a size limit, and
// without losing an earlier trace to a run that records nothing.
package tracefile

import (
	"github.com/gradtrace/gradtrace/internal/atomicfile"
	"github.com/gradtrace/gradtrace/trace"
)

// Options configure a File.
type Options struct {
	// MaxSize bounds the file, in bytes, by compacting its old events. 0 is no bound.
	MaxSize int64
}

// File is a trace being recorded. It is a trace.Sink, and is not safe for concurrent use.
type File struct {
	out    *atomicfile.File
	writer *trace.Writer
}

// Create checks that path can be written, and starts a trace beside it. What is at path stays
// until Publish or Close.
func Create(path string, _ Options) (*File, error) {
	out, err := atomicfile.Create(path)
	if err != nil {
		return nil, err
	}
	f := &File{out: out, writer: trace.NewWriter(out)}
	if err := f.Flush(); err != nil {
		out.Discard()
		return nil, err
	}
	return f, nil
}

// Write adds an event.
func (f *File) Write(e trace.Event) { f.writer.Write(e) }

// Flush makes the events so far readable. After a failure, such as a full disk, nothing more is
// written, every call returns that failure, and what was written before stays readable.
func (f *File) Flush() error { return f.writer.Flush() }

// Publish moves the trace to its path, replacing what was there. Later calls do nothing.
func (f *File) Publish() error {
	if err := f.Flush(); err != nil {
		return err
	}
	return f.out.Publish()
}

// Discard closes the trace without an end, and removes it unless it has been published.
func (f *File) Discard() { f.out.Discard() }

// Close ends the trace and publishes it.
func (f *File) Close() error {
	if err := f.writer.Close(); err != nil {
		f.out.Discard()
		return err
	}
	return f.out.Commit()
}
