package plain

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"iter"
	"slices"
	"strconv"
)

// JSON reads a stream value by value, so that a file of gigabytes need not be held.
//
// It is lenient where PyTorch's profiler, which prints its JSON by hand, is wrong: Windows paths
// with bare backslashes, quotes and control characters inside strings, bare words such as nan and
// N/A, and a comma before a closing bracket. encoding/json refuses all of those files.
type JSON struct {
	input
	heap   *Heap
	depth  int
	key    []byte
	stack  []Value
	shared map[uint64]Value
}

// ReadJSON returns a reader of r whose Value method decodes into h.
func (h *Heap) ReadJSON(r io.Reader) *JSON {
	return &JSON{input: input{source: r}, heap: h, shared: map[uint64]Value{}}
}

// Err returns the first error. After it, every method gives a zero answer.
func (j *JSON) Err() error {
	j.fail(j.heap.budget.Err())
	return j.err
}

// Next returns the first byte of the next value.
func (j *JSON) Next() byte {
	for {
		if c := j.at(0); !isSpace(c) {
			return c
		}
		j.next++
	}
}

// Members yields an object's keys. The loop's body must consume one value, after which the key
// is invalid, and must not break. Anything but an object is skipped.
func (j *JSON) Members() iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		for more := j.enter('{', '}'); more; more = j.advance('}') {
			j.expect('"')
			j.key = append(j.key[:0], j.quoted()...)
			j.expect(':')
			if !yield(j.key) {
				return
			}
		}
	}
}

// Elements is Members for an array.
func (j *JSON) Elements() func(func() bool) {
	return func(yield func() bool) {
		for more := j.enter('[', ']'); more && yield(); more = j.advance(']') {
		}
	}
}

// Scalar consumes a value, and returns the text of a string or the spelling of a number, valid
// until the next call. An object or an array gives nil.
func (j *JSON) Scalar() []byte {
	switch j.Next() {
	case '{':
		for range j.Members() {
			j.Scalar()
		}
	case '[':
		for range j.Elements() {
			j.Scalar()
		}
	case '"':
		j.next++
		return j.quoted()
	default:
		return j.word()
	}
	return nil
}

// Int consumes a value, and returns it if it is an integer.
func (j *JSON) Int() (n int64, isInt bool) { return parseInt(j.Scalar()) }

// Value consumes a value, and keeps it in the heap.
func (j *JSON) Value() Value {
	h, from, kind := j.heap, len(j.stack), List
	switch j.Next() {
	case '{':
		kind = Dict
		for key := range j.Members() {
			name := h.newString(key)
			j.push(name)
			j.push(j.Value())
			if len(j.stack)-from > 2*MaxKeys {
				j.fail(errTooWide)
			}
		}
	case '[':
		for range j.Elements() {
			j.push(j.Value())
		}
	case '"':
		return h.newString(j.Scalar())
	default:
		return h.newNumber(j.word())
	}
	items := j.stack[from:]
	j.stack = j.stack[:from]
	if j.Err() != nil {
		return 0
	}
	if kind == Dict && len(items) == frameItems {
		return j.frame(items)
	}
	return h.newContainer(kind, items)
}

// frameItems is the size of a frame: a file, a line and a name, with their keys.
const frameItems = 6

// frame shares equal frames, as a pickle would have, so that equal stacks are equal lists.
func (j *JSON) frame(items []Value) Value {
	hash := j.heap.hash(items)
	v, known := j.shared[hash]
	if !known || !slices.Equal(j.heap.items(j.heap.object(v)), items) {
		j.heap.budget.Spend(entryCost)
		v = j.heap.newContainer(Dict, items)
		j.shared[hash] = v
	}
	return v
}

func (j *JSON) push(v Value) {
	if len(j.stack) >= MaxItems {
		j.fail(errTooMany)
		return
	}
	j.stack = Append(j.heap.budget, j.stack, v)
}

// enter opens a container, and reports whether anything is in it.
func (j *JSON) enter(opener, closer byte) bool {
	if j.Next() != opener {
		j.Scalar()
		return false
	}
	j.next++
	if j.depth++; j.depth > MaxDepth {
		j.fail(errTooDeep)
	}
	return j.continues(closer)
}

func (j *JSON) advance(closer byte) bool {
	j.fail(j.heap.budget.Err())
	if j.Next() != closer {
		j.expect(',')
	}
	return j.continues(closer)
}

func (j *JSON) continues(closer byte) bool {
	if j.Next() == closer {
		j.next++
		j.depth--
		return false
	}
	return j.err == nil
}

func (j *JSON) expect(want byte) {
	if c := j.Next(); c == want {
		j.next++
	} else {
		j.fail(fmt.Errorf("the JSON is damaged: %q stands where %q should", c, want))
	}
}

func (j *JSON) word() []byte {
	n := 0
	for c := j.at(0); c > ' ' && c != '"' && c != '{' && c != '[' && !isDelimiter(c); c = j.at(n) {
		n++
	}
	if n == 0 {
		j.fail(fmt.Errorf("the JSON is damaged: %q stands where a value should", j.at(0)))
	}
	return j.take(uint64(n))
}

// quoted reads the rest of a string. It ends at the first bare quote that a delimiter follows.
func (j *JSON) quoted() []byte {
	for n := 0; j.err == nil; {
		found := bytes.IndexByte(j.window[j.next+n:], '"')
		if found < 0 {
			n = len(j.window) - j.next
			j.at(n)
			continue
		}
		n += found + 1
		after := n
		for isSpace(j.at(after)) {
			after++
		}
		if !isDelimiter(j.at(after)) {
			continue
		}
		text := j.window[j.next : j.next+n-1]
		if backslashes := len(text) - len(bytes.TrimRight(text, `\`)); backslashes%2 == 0 {
			j.next += n
			return unescape(text)
		}
	}
	return nil
}

// unescape leaves text that is not properly escaped as it stands: it is a Windows path.
func unescape(text []byte) []byte {
	if bytes.IndexByte(text, '\\') < 0 {
		return text
	}
	var decoded string
	if json.Unmarshal(slices.Concat([]byte{'"'}, text, []byte{'"'}), &decoded) != nil {
		return text
	}
	return []byte(decoded)
}

func isSpace(c byte) bool     { return c == ' ' || c == '\n' || c == '\r' || c == '\t' }
func isDelimiter(c byte) bool { return c == ',' || c == ':' || c == '}' || c == ']' }

// newNumber reads a number or a boolean. Any other word is None.
func (h *Heap) newNumber(word []byte) Value {
	if n, isInt := parseInt(word); isInt {
		return h.newInt(n)
	}
	switch string(word) {
	case "false":
		return h.newInt(0)
	case "true":
		return h.newInt(1)
	}
	if f, err := strconv.ParseFloat(string(word), 64); err == nil {
		return h.newFloat(f)
	}
	return 0
}

func parseInt(word []byte) (int64, bool) {
	word = bytes.TrimSuffix(word, []byte(".0")) // as a data frame writes integers back
	if n, err := strconv.ParseInt(string(word), 10, 64); err == nil {
		return n, true
	}
	n, err := strconv.ParseUint(string(word), 10, 64)
	return int64(n), err == nil
}
