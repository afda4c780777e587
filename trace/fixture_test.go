package trace_test

import (
	"os"
	"testing"

	"github.com/apache/arrow/go/v15/arrow/array"

	"github.com/gradtrace/gradtrace/trace"
)

func TestVersion1StillOpensWhole(t *testing.T) {
	file, err := os.ReadFile("../fixtures/format-v1.arrow")
	if err != nil {
		t.Fatal(err)
	}
	events, record := readWhole(t, file), table(t, file)
	kinds, ids, texts := record.Column(2), record.Column(6).(*array.Uint64), record.Column(14)
	for row := range int(record.NumRows()) {
		if kinds.ValueStr(row) == "seal" {
			continue
		}
		e, kind := events[0], events[0].Kind.String()
		if events = events[1:]; e.Restated {
			kind = "checkpoint." + kind
		}
		if e.Seq != uint64(row) || kind != kinds.ValueStr(row) || e.ID != ids.Value(row) || e.Text != texts.ValueStr(row) {
			t.Fatalf("row %d, a %s, is read as %+v", row, kinds.ValueStr(row), e)
		}
		if (e.Kind == trace.KindEnd) != (len(events) == 0) {
			t.Fatalf("row %d is a %s, with %d to go", row, kind, len(events))
		}
	}
}
