package trace_test

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/apache/arrow/go/v15/arrow/ipc"

	"github.com/gradtrace/gradtrace/trace"
	"github.com/gradtrace/gradtrace/trace/tracetest"
)

// smallTraces returns one trace of several batches, stored in each way that a Reader takes.
func smallTraces(t testing.TB) [][]byte {
	var file bytes.Buffer
	w := trace.NewWriter(&file)
	for i, e := range append(tracetest.Training{Steps: 2, Layers: 1, Leak: 8}.Events(), randomEvents(4)...) {
		if w.Write(e); i == 30 {
			w.Write(trace.Event{Kind: trace.KindCheckpoint})
			w.Write(trace.Event{Kind: trace.KindCheckpointEnd})
		}
	}
	if err := w.Close(); err != nil {
		t.Fatal(err)
	}
	record := table(t, file.Bytes())
	return [][]byte{file.Bytes(), gzipped(t, file.Bytes()), stream(t, 25, nil, record), stream(t, 50, []ipc.Option{ipc.WithLZ4()}, record)}
}

// checkSound fails unless damaged reads as all of want, or as a prefix with a warning, or is refused in one line.
func checkSound(t *testing.T, damaged []byte, want []trace.Event) {
	t.Helper()
	got, warnings, err := read(damaged)
	switch {
	case len(got) > len(want) || !slices.Equal(got, want[:len(got)]):
		t.Fatalf("events changed; warnings %q, error %v", warnings, err)
	case err != nil && (len(got) > 0 || strings.Contains(err.Error(), "\n")):
		t.Fatalf("error %q after %d events", err, len(got))
	case err == nil && (len(got) < len(want)) != (len(warnings) > 0):
		t.Fatalf("%d of %d events, with warnings %q", len(got), len(want), warnings)
	}
}

func TestCutsGiveAPrefix(t *testing.T) {
	file := smallTraces(t)[0]
	want := readWhole(t, file)
	for length := 0; length < len(file); length += 1 + length%29 {
		checkSound(t, file[:length], want)
	}
}

func TestDamageIsNeverSilentOrCostly(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	for _, file := range smallTraces(t) {
		want := readWhole(t, file)
		const rounds = 250
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		for range rounds {
			damaged, at := slices.Clone(file), random.IntN(len(file)-8)
			switch random.IntN(5) {
			case 0:
				damaged[at] ^= 1 << random.IntN(8)
			case 1:
				clear(damaged[at:min(at+random.IntN(512), len(file))])
			case 2: // a length or offset, which is aligned, becomes large
				binary.LittleEndian.PutUint32(damaged[at&^3:], random.Uint32()>>random.IntN(12))
			case 3:
				damaged = slices.Delete(damaged, at, at+1+random.IntN(8))
			case 4:
				copy(damaged[at:], file[random.IntN(len(file)-8):][:8])
			}
			checkSound(t, damaged, want)
		}
		runtime.ReadMemStats(&after)
		if each := (after.TotalAlloc - before.TotalAlloc) / rounds; each > 16<<20 {
			t.Errorf("a damaged file of %d bytes takes %d bytes to read, on average", len(file), each)
		}
	}
}

func TestWarningSaysHowMuchWasLost(t *testing.T) {
	file := tracetest.Encode(t, tracetest.Training{Steps: 700}.Events())
	file[len(file)/2] ^= 0xff
	_, warnings, err := read(file)
	if err != nil || len(warnings) != 1 {
		t.Fatalf("warnings %q, error %v", warnings, err)
	}
	for _, part := range []string{"is damaged", "first 16,384 rows", "KiB are lost"} {
		if !strings.Contains(warnings[0], part) {
			t.Errorf("%q does not say %q", warnings[0], part)
		}
	}
}

// FuzzReader holds that no change to a trace makes the Reader crash, or give other events in silence.
func FuzzReader(f *testing.F) {
	files := smallTraces(f)
	for _, file := range files {
		f.Add(file)
	}
	want, _, _ := read(files[0])
	f.Fuzz(func(t *testing.T, file []byte) {
		checkSound(t, file, want)
		r, err := trace.NewReader(bytes.NewReader(file))
		if err != nil {
			return
		}
		for _, at := range r.Checkpoints() {
			if err := r.SeekTo(at); err != nil {
				t.Fatal(err)
			}
			if got, _ := tracetest.Drain(r); len(got) == 0 || !slices.Contains(want, got[0]) {
				t.Fatalf("the checkpoint at row %d leads to %v", at.Seq, got)
			}
		}
	})
}
