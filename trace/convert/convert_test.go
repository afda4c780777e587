package convert

import (
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"io"
	"math/rand/v2"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/text/encoding/unicode"

	"github.com/gradtrace/gradtrace/trace"
)

// smallPickle is a snapshot with one live block of 512 bytes, allocated at train.py:7.
const smallPickle = "\x80\x04}\x94(\x8c\x08segments]}(\x8c\x07address\x8a\x06\x00\x00\x00\x00\x00\x7f\x8c\x0atotal_sizeJ\x00\x00\x20\x00\x8c\x06blocks]" +
	"}(\x8c\x04size\x94M\x00\x02\x8c\x05state\x8c\x10active_allocated\x8c\x06frames\x94]\x94" +
	"}(\x8c\x08filename\x8c\x08train.py\x8c\x04lineK\x07\x8c\x04name\x8c\x04mainuauaua" +
	"\x8c\x0ddevice_traces]]}(\x8c\x06action\x8c\x05alloc\x8c\x04addr\x8a\x06\x00\x00\x00\x00\x00\x7fh\x01K\x64h\x02h\x03uaau."

// smallProfile has what the profiler prints wrong: a Windows path, a bare word, a quote and a last comma.
const smallProfile = `{"schemaVersion": 1, "traceName": "C:\Users\x\trace.json", "traceEvents": [
 {"ph": "X", "cat": "kernel", "name": "say "hi" twice", "args": {"blocks per SM": inf, "x": N/A}},
 {"ph": "X", "cat": "python_function", "name": "C:\work\train.py(7): main", "pid": 1, "tid": 1, "ts": 1, "dur": 5},
 {"ph": "i", "name": "[memory]", "pid": 1, "tid": 1, "ts": 2, "args": {"Device Type": 1, "Device Id": 0, "Addr": 9, "Bytes": 512, "Total Allocated": 512}},
]}`

func gzipped(t testing.TB, content string) string {
	t.Helper()
	var file bytes.Buffer
	w := gzip.NewWriter(&file)
	if _, err := io.WriteString(w, content); err != nil || w.Close() != nil {
		t.Fatal(err)
	}
	return file.String()
}

func page(pickle string) string {
	return "\n<!DOCTYPE html>\n<html>\n<script type=\"module\">\nconst local_files = [{\"name\": \"snapshot.pickle\", \"base64\": \"" +
		base64.StdEncoding.EncodeToString([]byte(pickle+"\x00")) + "\"}]\n</script>\n"
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	utf16 := func(text string) string {
		saved, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
		if err != nil {
			t.Fatal(err)
		}
		return saved
	}
	for name, file := range map[string]string{
		"pickle":               smallPickle,
		"gzipped pickle":       gzipped(t, smallPickle),
		"page":                 page(smallPickle),
		"page from Windows":    utf16(strings.ReplaceAll(page(smallPickle), "\n", "\r\n")),
		"profile":              smallProfile,
		"gzipped twice":        gzipped(t, gzipped(t, smallProfile)),
		"with a mark":          "\xef\xbb\xbf" + strings.ReplaceAll(smallProfile, "\n", "\r\n"),
		"UTF-16, gzipped":      gzipped(t, utf16(smallProfile)),
		"through a data frame": strings.ReplaceAll(smallProfile, "512", "512.0"),
		"only its events":      smallProfile[strings.Index(smallProfile, "[") : len(smallProfile)-1],
	} {
		t.Run(name, func(t *testing.T) {
			a := imported(t, []byte(file))
			if live, site := a.on(trace.CUDA(0)).live, a.spell(a.of(trace.KindAlloc)[0].Stack); live != 512 || site != "main*" {
				t.Errorf("%d bytes live from %q, want 512 from main", live, site)
			}
			slow := newAudit()
			if err := Convert(iotest.OneByteReader(strings.NewReader(file)), slow); err != nil {
				t.Fatal(err)
			}
			if diff := cmp.Diff(a.events, slow.events); diff != "" {
				t.Errorf("a byte at a time (-whole +slow):\n%s", diff)
			}
		})
	}
}

func TestOtherFilesAreNotRecognized(t *testing.T) {
	for _, file := range []string{"", "ARROW1\x00\x00", gzipped(t, "ARROW1\x00\x00"), "\xff\xff\xff\xff", "import torch\n", "\x1f\x8b", "[INFO] started"} {
		if Recognize([]byte(file)) {
			t.Errorf("recognized %q", file)
		}
	}
}

func TestBadFilesNameTheirFault(t *testing.T) {
	compressed := gzipped(t, smallProfile)
	wrongSum := compressed[:len(compressed)-8] + "\x00\x00\x00\x00" + compressed[len(compressed)-4:]
	overfull := string(encoded(t, []dict{segment(base, 512, liveBlock(1024, 1000))}))
	repeated := "\x80\x04}(\x8c\x08segments]\x8c\x0ddevice_traces](]\x94(}\x94(\x8c\x06action\x8c\x08snapshotu" + strings.Repeat("h\x01", 1000) + "eh\x00eu."
	for _, test := range []struct{ file, want string }{
		{"", "empty"},
		{"hello", "not a PyTorch memory snapshot"},
		{"PK\x03\x04", "zip archive"},
		{"<html><img></html>", "no snapshot inside"},
		{"\x80\x04}.", `has no "segments"`},
		{`{"model": "gpt2"}`, `no "traceEvents"`},
		{`[[1, 2], [3, 4]]`, `no "traceEvents"`},
		{`{"segments": [], "device_traces": [[]]}`, "holds no memory"},
		{`{"traceEvents": [{"ph": "X", "name": "aten::add"}]}`, "profile_memory=True)"},
		{`{"profile_memory": 1, "schemaVersion": 1, "traceEvents": []}`, "ProfilerActivity.CPU"},
		{string(encoded(t, profileOf(withArgument(memoryEvent(1, 1, 1, 1), "Device Type", 13)))), "other than the CPU and CUDA"},
		{string(encoded(t, profileOf(withArgument(memoryEvent(1, 1, 1, 1), "Bytes", "many")))), `"Bytes"`},
		{string(encoded(t, snapshotOf(nil, happened("alloc", base, -5)))), "entry 0 of the history of cuda:0"},
		{string(encoded(t, []dict{with(segment(base, 512), "device", 4000)})), "no device 4000"},
		{overfull, "its blocks take 1024 bytes"},
		{wrongSum, "checksum"},
		{repeated, "over and over"},
		{"\x80\x02cos\nsystem\nX\x02\x00\x00\x00ls\x85R.", `would call "os.system"`},
		{"\x80\x04\x8c\x05posix\x8c\x06system\x93.", `would call "posix.system"`},
		{"\x80\x09}.", "protocol 9"},
		{"\x80\x04\x8d\xff\xff\xff\xff\xff\xff\xff\x7f", "longer than the limit"},
		{"\x80\x04X\xff\xff\xff\x00abc", "ends too soon"},
		{"\x80\x04]r\xff\xff\xff\xff.", "stores value 4294967295"},
		{"\x80\x04" + strings.Repeat("](", 100_000), "nest deeper"},
		{"\x80\x04]" + strings.Repeat("\x85", 10_000) + ".", `has no "segments"`},
		{"\x80\x04](" + strings.Repeat("]", 1<<20), "more than the limit of 4.0 MiB"},
		{strings.Repeat("[", 100_000), "nest deeper"},
		{strings.Repeat(`{"a":`, 100_000), "nest deeper"},
		{`{"segments": [` + strings.Repeat("[],", 1<<20), "more than the limit of 4.0 MiB"},
		{`{"a": 1 "b": 2}`, "at byte 8: the JSON is damaged"},
	} {
		if err := convert(strings.NewReader(test.file), newAudit(), 4*mib); err == nil || !strings.Contains(err.Error(), test.want) {
			t.Errorf("%.50q: error = %v, want %q", test.file, err, test.want)
		}
	}
}

func TestEveryCutIsAnError(t *testing.T) {
	for _, file := range []string{smallPickle, smallProfile, gzipped(t, smallPickle)} {
		for n := range len(file) {
			err := Convert(strings.NewReader(file[:n]), newAudit())
			if err == nil || n > 40 && !strings.Contains(err.Error(), "ends too soon") && !strings.Contains(err.Error(), "unexpected EOF") {
				t.Fatalf("%.12q cut at %d: error = %v", file, n, err)
			}
		}
	}
}

// checkAnyFile holds for every input: an error, or events that do not contradict each other.
func checkAnyFile(t *testing.T, file []byte) {
	a := newAudit()
	if err := convert(bytes.NewReader(file), a, 16*mib); err == nil && a.fault != nil {
		t.Fatalf("%q: %v", file, a.fault)
	}
}

func soundFiles(t testing.TB) [][]byte {
	history := snapshotOf([]dict{with(segment(base, 40*mib, liveBlock(2*mib, 2*mib), freeBlock(38*mib)), "is_expandable", true)},
		happened("free_requested", base+2*mib, 512, "a.py:1:f"), happened("segment_map", base+20*mib, 20*mib), happened("free_completed", base+2*mib, 512),
		happened("alloc", base, 2*mib, "??:0:at::_ops::mm::call()", "a.py:2:g"), happened("segment_free", base-2*mib, 2*mib), happened("oom", 1, 2))
	profile := profileOf(spanEvent("python_function", "nn.Module: Net_0", 0, 9), spanEvent("cpu_op", "MulBackward0", 1, 5),
		memoryEvent(1, 100, 10, 1010), memoryEvent(2, 200, -300, 710), onCPU(memoryEvent(3, 100, 10, 10)), memoryEvent(4, 100, -10, 700))
	return [][]byte{[]byte(smallPickle), []byte(page(smallPickle)), []byte(smallProfile), encoded(t, history), encoded(t, profile)}
}

func TestSeededDamage(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	for _, sound := range soundFiles(t) {
		for range 100 {
			file := bytes.Clone(sound)
			for range 1 + rng.IntN(3) {
				file[rng.IntN(len(file))] = file[rng.IntN(len(file))]
			}
			checkAnyFile(t, file)
		}
	}
}

func FuzzConvert(f *testing.F) {
	for _, file := range soundFiles(f) {
		f.Add(file)
	}
	f.Fuzz(checkAnyFile)
}

// FuzzHistories reaches what FuzzConvert seldom does: files that parse, with events in any order.
// Each four bytes are an entry of a snapshot, and an event of a profiler trace.
func FuzzHistories(f *testing.F) {
	f.Add([]byte("\x03\x00\x14\x00\x00\x00\x02\x01\x01\x00\x02\x02\x02\x00\x02\x03\x05\x20\x14\x04\x06\x20\x02\x05\x04\x00\x14\x06"))
	actions := []string{"alloc", "free_requested", "free_completed", "segment_alloc", "segment_free", "segment_map", "segment_unmap", "oom"}
	f.Fuzz(func(t *testing.T, script []byte) {
		var entries, events []dict
		for ; len(script) >= 4; script = script[4:] {
			address, size := int64(script[1]), int64(script[2])
			entries = append(entries, with(happened(actions[script[0]%8], base+address*mib, size*mib), "time_us", script[3]))
			event := withArgument(memoryEvent(len(events), address%8, int64(int8(size)), int64(script[3])-8), "Total Reserved", script[0])
			events = append(events, withArgument(event, "Device Type", script[0]%2))
		}
		checkAnyFile(t, encoded(t, profileOf(events...)))

		pending := with(liveBlock(2*mib, 2*mib), "state", "active_pending_free")
		a := imported(t, encoded(t, snapshotOf([]dict{
			segment(base, 20*mib, liveBlock(2*mib, 2*mib), pending, freeBlock(16*mib)),
			with(segment(base+32*mib, 20*mib, liveBlock(20*mib, 20*mib)), "is_expandable", true),
		}, entries...)))
		if end := a.on(trace.CUDA(0)); end.live != 22*mib || len(end.pending) != 1 || end.reserved != 40*mib {
			t.Fatalf("the end is not the final state: %d live, %d pending, %d reserved", end.live, len(end.pending), end.reserved)
		}
	})
}
