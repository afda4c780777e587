package convert

import (
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"github.com/gradtrace/gradtrace/trace"
)

// published holds files that other people recorded on real cards, with figures read straight from them.
const published = "../../../shared/gpu-traces"

func TestPublishedFiles(t *testing.T) {
	list, err := os.ReadFile(filepath.Join(published, "expected.json"))
	if err != nil {
		t.Skipf("the published traces are not beside the checkout: %v", err)
	}
	var files []struct {
		File  string
		AtEnd map[string]int64       `json:"at_end"`
		Peaks map[trace.Device]int64 `json:"peak_live_bytes"`
	}
	if err := json.Unmarshal(list, &files); err != nil {
		t.Fatal(err)
	}
	for _, want := range files {
		t.Run(want.File, func(t *testing.T) {
			file, err := os.ReadFile(filepath.Join(published, want.File))
			if err != nil {
				t.Fatal(err)
			}
			a := imported(t, file)
			card := a.on(trace.CUDA(0))
			atEnd := map[string]int64{
				"live_bytes": card.live, "requested_bytes": card.requested, "reserved_bytes": card.reserved, "live_blocks": int64(len(card.blocks)),
			}
			for key, value := range want.AtEnd {
				if atEnd[key] != value {
					t.Errorf("%s = %d, want %d", key, atEnd[key], value)
				}
			}
			for device, peak := range want.Peaks {
				if got := a.on(device).peak; got != peak {
					t.Errorf("peak of %s = %d, want %d", device, got, peak)
				}
			}
			if a.noticed("does not lead to") || a.noticed("did not follow") {
				t.Errorf("a whole history was taken for a partial one: %v", a.of(trace.KindNotice))
			}
		})
	}
}
