// Package tracetest helps tests to make traces and read them back.
package tracetest

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/gradtrace/gradtrace/trace"
)

// Events is a Sink that keeps what it is given.
type Events []trace.Event

// Write appends e.
func (events *Events) Write(e trace.Event) { *events = append(*events, e) }

// Encode returns a complete trace of events.
func Encode(t testing.TB, events []trace.Event) []byte {
	t.Helper()
	var file bytes.Buffer
	w := trace.NewWriter(&file)
	for _, e := range events {
		w.Write(e)
	}
	if err := w.Close(); err != nil {
		t.Fatal(err)
	}
	return file.Bytes()
}

// WriteFile writes a complete trace of events in a temporary directory, and returns its path.
func WriteFile(t testing.TB, events []trace.Event) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "trace.arrow")
	if err := os.WriteFile(path, Encode(t, events), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

// Drain returns the events that r has left.
func Drain(r *trace.Reader) (Events, error) {
	var all Events
	for e, err := range r.All() {
		if err != nil {
			return all, err
		}
		all.Write(*e)
	}
	return all, nil
}

// ReadFile returns the events of the trace at path, and the Reader's warnings.
func ReadFile(t testing.TB, path string) (Events, []string) {
	t.Helper()
	r, err := trace.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	events, err := Drain(r)
	if err := errors.Join(err, r.Close()); err != nil {
		t.Fatal(err)
	}
	return events, r.Warnings()
}
