package trace

import (
	"bytes"
	"slices"
	"strings"
	"testing"
)

func TestRowsFromALaterReleaseArePassedOver(t *testing.T) {
	// A later release is played by this one, with one kind and one device spelled differently.
	kind, device := &kindLabels[kindIndex(&Event{Kind: KindNotice})], &deviceLabels[CUDA(5)]
	defer func(k, d label) { *kind, *device = k, d }(*kind, *device)
	*kind, *device = kindLabel("hologram"), deviceLabel("xpu:0")
	var file bytes.Buffer
	w := NewWriter(&file)
	for _, e := range []Event{{Kind: KindMark}, {Kind: KindAlloc, Device: CUDA(5)}, {Kind: KindNotice, Text: "?"}, {Kind: KindBackward}} {
		w.Write(e)
	}
	if err := w.Close(); err != nil {
		t.Fatal(err)
	}

	r, err := NewReader(&file)
	if err != nil {
		t.Fatal(err)
	}
	events, err := r.Next()
	if want := []Event{{Kind: KindMark}, {Seq: 3, Kind: KindBackward}, {Seq: 4, Kind: KindEnd}}; err != nil || !slices.Equal(events, want) {
		t.Errorf("got %v and error %v", events, err)
	}
	if warnings := r.Warnings(); len(warnings) != 1 || !strings.Contains(warnings[0], "2 rows") || !strings.Contains(warnings[0], "hologram") {
		t.Errorf("warnings: %q", warnings)
	}
}
