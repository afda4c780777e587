package plain

import (
	"bytes"
	"encoding/json"
	"regexp"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/google/go-cmp/cmp"
)

func newHeap() *Heap { return NewHeap(&Budget{Limit: 64 << 20}) }

// native returns a value as encoding/json would.
func native(h *Heap, v Value) any {
	switch h.Kind(v) {
	case Int, Float:
		return h.Float(v)
	case String:
		return h.Text(v)
	case List:
		list := []any{}
		for _, item := range h.List(v) {
			list = append(list, native(h, item))
		}
		return list
	case Dict:
		dict := map[string]any{}
		for key, item := range h.Pairs(v) {
			dict[h.Text(key)] = native(h, item)
		}
		return dict
	default:
		return nil
	}
}

func TestUnpickleEveryProtocol(t *testing.T) {
	// Each is Python's pickle of {"a": s, "b": s, "t": (True, None)}, where s = [-2, 2**40, 0.5, "é\\\n中"].
	shared := []any{-2.0, float64(1 << 40), 0.5, "é\\\n中"}
	want := map[string]any{"a": shared, "b": shared, "t": []any{1.0, nil}}
	for protocol, pickle := range []string{
		"(dp0\x0aVa\x0ap1\x0a(lp2\x0aI-2\x0aaL1099511627776L\x0aaF0.5\x0aaV\xe9\x5cu005c\x5cu000a\x5cu4e2d\x0ap3\x0aasVb\x0ap4\x0ag2\x0asVt\x0ap5\x0a(I01\x0aNtp6\x0as.",
		"}q\x00(X\x01\x00\x00\x00aq\x01]q\x02(J\xfe\xff\xff\xffL1099511627776L\x0aG?\xe0\x00\x00\x00\x00\x00\x00X\x07\x00\x00\x00\xc3\xa9\x5c\x0a\xe4\xb8\xadq\x03eX\x01\x00\x00\x00bq\x04h\x02X\x01\x00\x00\x00tq\x05(I01\x0aNtq\x06u.",
		"\x80\x02}q\x00(X\x01\x00\x00\x00aq\x01]q\x02(J\xfe\xff\xff\xff\x8a\x06\x00\x00\x00\x00\x00\x01G?\xe0\x00\x00\x00\x00\x00\x00X\x07\x00\x00\x00\xc3\xa9\x5c\x0a\xe4\xb8\xadq\x03eX\x01\x00\x00\x00bq\x04h\x02X\x01\x00\x00\x00tq\x05\x88N\x86q\x06u.",
		"\x80\x03}q\x00(X\x01\x00\x00\x00aq\x01]q\x02(J\xfe\xff\xff\xff\x8a\x06\x00\x00\x00\x00\x00\x01G?\xe0\x00\x00\x00\x00\x00\x00X\x07\x00\x00\x00\xc3\xa9\x5c\x0a\xe4\xb8\xadq\x03eX\x01\x00\x00\x00bq\x04h\x02X\x01\x00\x00\x00tq\x05\x88N\x86q\x06u.",
		"\x80\x04\x95;\x00\x00\x00\x00\x00\x00\x00}\x94(\x8c\x01a\x94]\x94(J\xfe\xff\xff\xff\x8a\x06\x00\x00\x00\x00\x00\x01G?\xe0\x00\x00\x00\x00\x00\x00\x8c\x07\xc3\xa9\x5c\x0a\xe4\xb8\xad\x94e\x8c\x01b\x94h\x02\x8c\x01t\x94\x88N\x86\x94u.",
		"\x80\x05\x95;\x00\x00\x00\x00\x00\x00\x00}\x94(\x8c\x01a\x94]\x94(J\xfe\xff\xff\xff\x8a\x06\x00\x00\x00\x00\x00\x01G?\xe0\x00\x00\x00\x00\x00\x00\x8c\x07\xc3\xa9\x5c\x0a\xe4\xb8\xad\x94e\x8c\x01b\x94h\x02\x8c\x01t\x94\x88N\x86\x94u.",
	} {
		h := newHeap()
		v, err := h.Unpickle(strings.NewReader(pickle))
		if err != nil {
			t.Fatalf("protocol %d: %v", protocol, err)
		}
		if diff := cmp.Diff(want, native(h, v)); diff != "" {
			t.Errorf("protocol %d (-want +got):\n%s", protocol, diff)
		}
	}
}

func TestAppendingToAListLeavesAnEqualOneAlone(t *testing.T) {
	h := newHeap()
	v, err := h.Unpickle(strings.NewReader("\x80\x04(](K\x01K\x02e](K\x01K\x02eK\x03a](K\x01K\x02et."))
	if err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff([]any{[]any{1.0, 2.0}, []any{1.0, 2.0, 3.0}, []any{1.0, 2.0}}, native(h, v)); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
	if lists := h.List(v); h.Contents(lists[0]) != h.Contents(lists[2]) || h.Contents(lists[0]) == h.Contents(lists[1]) {
		t.Error("equal lists, and only those, must have the same Contents")
	}
}

func TestLongStringsAreRefused(t *testing.T) {
	in := newHeap().ReadJSON(strings.NewReader(`["` + strings.Repeat("x", 3*MaxString)))
	if in.Scalar(); in.Err() == nil || !strings.Contains(in.Err().Error(), "longer than the limit") {
		t.Errorf("error = %v", in.Err())
	}
}

// readOtherwise matches what differs by design: booleans are integers, and unsigned 64-bit numbers wrap.
var readOtherwise = regexp.MustCompile(`true|false|\d{19}`)

// FuzzJSON holds the lenient reader to the standard one on every array that is valid.
func FuzzJSON(f *testing.F) {
	f.Add([]byte(`{"a\"": [1, -2.5e3, null, "\u00e9\\", "\",", {}, []], "b": {"x": 1, "y": "z", "w": 3}}`))
	f.Fuzz(func(t *testing.T, text []byte) {
		text = append(append([]byte("["), text...), ']')
		h := newHeap()
		in := h.ReadJSON(bytes.NewReader(text))
		v := in.Value()
		var want any
		if !utf8.Valid(text) || len(text) >= MaxDepth || readOtherwise.Match(text) || json.Unmarshal(text, &want) != nil {
			return
		}
		if diff := cmp.Diff(want, native(h, v)); in.Err() != nil || diff != "" {
			t.Fatalf("%q: error %v (-want +got):\n%s", text, in.Err(), diff)
		}
	})
}
