// Package plain decodes pickles and JSON into plain data: numbers, strings, lists and dicts.
//
// It runs nothing, trusts no length, and counts what it keeps against a Budget. General decoders
// spend a pointer-laden object on every value; a snapshot has tens of millions, nearly all of them
// the same few stacks. So values here are 32-bit handles into a Heap with no pointers to scan, where
// equal strings, and equal lists of handles, are stored once.
package plain

import (
	"hash/maphash"
	"iter"
	"math"
	"slices"
	"unsafe"
)

// Value is a handle to something in a Heap, or a small integer. The zero Value is None.
type Value uint32

// Kind is the type of a Value. Booleans are the integers 0 and 1, and tuples are lists.
type Kind uint8

// The kinds of value.
const (
	None Kind = iota
	Int
	Float
	String
	List
	Dict
)

const (
	immediate   Value = 1 << 31 // the remaining bits are the integer itself
	chunkBits         = 14
	chunkSize         = 1 << chunkBits
	sharedItems       = 1024 // longer containers get a block of their own
	entryCost         = 48   // a map entry, with its share of the map's slack
)

type object struct {
	at    uint64 // a number's bits, a string's index, or a container's block<<32 | offset
	items uint32
	kind  Kind
	owned bool // the container has its block to itself, so it may grow there
}

// Heap holds decoded values. Asking a value for what it is not gives the zero answer.
type Heap struct {
	budget  *Budget
	objects [][]object
	count   int
	texts   []string
	strings map[string]Value
	blocks  [][]Value
	open    int // the shared block that is being filled
	lists   map[uint64]object
	seed    maphash.Seed
}

// NewHeap returns a Heap that holds only None.
func NewHeap(budget *Budget) *Heap {
	h := &Heap{
		budget: budget, strings: map[string]Value{}, lists: map[uint64]object{},
		blocks: [][]Value{nil}, seed: maphash.MakeSeed(),
	}
	h.add(object{})
	return h
}

// Objects returns how many values the heap holds. A reader that visits more containers than this
// is being led in circles.
func (h *Heap) Objects() int { return h.count }

// Kind returns the type of v.
func (h *Heap) Kind(v Value) Kind {
	if v >= immediate {
		return Int
	}
	return h.object(v).kind
}

// Int returns v as an integer. Unsigned 64-bit numbers wrap.
func (h *Heap) Int(v Value) (n int64, isInt bool) {
	if v >= immediate {
		return int64(v - immediate), true
	}
	if o := h.object(v); o.kind == Int {
		return int64(o.at), true
	}
	return 0, false
}

// Float returns any number as a float.
func (h *Heap) Float(v Value) float64 {
	if h.Kind(v) == Float {
		return math.Float64frombits(h.object(v).at)
	}
	n, _ := h.Int(v)
	return float64(n)
}

// Text returns a string's text.
func (h *Heap) Text(v Value) string {
	if h.Kind(v) != String {
		return ""
	}
	return h.texts[h.object(v).at]
}

// List returns a list's items, which the caller must not change.
func (h *Heap) List(v Value) []Value {
	if h.Kind(v) != List {
		return nil
	}
	return h.items(h.object(v))
}

// Contents identifies a list's items: lists with the same Contents are equal, and short equal lists
// have the same Contents.
func (h *Heap) Contents(v Value) uint64 {
	if len(h.List(v)) == 0 {
		return 0
	}
	return h.object(v).at + 1
}

// Pairs yields a dict's keys and values.
func (h *Heap) Pairs(v Value) iter.Seq2[Value, Value] {
	return func(yield func(key, value Value) bool) {
		if h.Kind(v) != Dict {
			return
		}
		items := h.items(h.object(v))
		for i := 0; i < len(items) && yield(items[i], items[i+1]); i += 2 {
		}
	}
}

// Get returns what a dict holds under key, or None.
func (h *Heap) Get(dict Value, key string) Value {
	for k, v := range h.Pairs(dict) {
		if h.Text(k) == key {
			return v
		}
	}
	return 0
}

func (h *Heap) object(v Value) *object { return &h.objects[v>>chunkBits][v%chunkSize] }

func (h *Heap) items(o *object) []Value {
	offset := uint32(o.at)
	return h.blocks[o.at>>32][offset : offset+o.items]
}

func (h *Heap) add(o object) Value {
	if h.count%chunkSize == 0 {
		h.budget.Spend(chunkSize * int(unsafe.Sizeof(o)))
		h.objects = append(h.objects, make([]object, chunkSize))
	}
	v := Value(h.count)
	*h.object(v) = o
	h.count++
	return v
}

func (h *Heap) newInt(n int64) Value {
	if n >= 0 && n < int64(immediate) {
		return immediate + Value(n)
	}
	return h.add(object{kind: Int, at: uint64(n)})
}

func (h *Heap) newFloat(f float64) Value { return h.add(object{kind: Float, at: math.Float64bits(f)}) }

func (h *Heap) newString(text []byte) Value {
	v, known := h.strings[string(text)]
	if !known {
		h.budget.Spend(len(text) + 4*entryCost) // in the map and in texts, as both grow
		v = h.add(object{kind: String, at: uint64(len(h.texts))})
		h.texts = append(h.texts, string(text))
		h.strings[h.texts[len(h.texts)-1]] = v
	}
	return v
}

func (h *Heap) newContainer(kind Kind, items []Value) Value {
	v := h.add(object{kind: kind})
	h.extend(h.object(v), items)
	return v
}

// extend appends to a container. Shared items are never changed: a container that grows a second
// time moves to a block of its own.
func (h *Heap) extend(o *object, items []Value) {
	switch {
	case len(items) == 0:
	case o.items > 0 || len(items) > sharedItems:
		if !o.owned {
			h.budget.Spend(4*int(o.items) + 3*entryCost) // the table of blocks grows too
			h.blocks = append(h.blocks, slices.Clone(h.items(o)))
			o.at, o.owned = uint64(len(h.blocks)-1)<<32, true
		}
		h.blocks[o.at>>32] = Append(h.budget, h.blocks[o.at>>32], items...)
		o.items += uint32(len(items))
	case o.kind == List:
		hash := h.hash(items)
		if same, known := h.lists[hash]; known && slices.Equal(h.items(&same), items) {
			*o = same
			return
		}
		h.store(o, items)
		h.budget.Spend(entryCost)
		h.lists[hash] = *o
	default:
		h.store(o, items)
	}
}

func (h *Heap) store(o *object, items []Value) {
	if block := h.blocks[h.open]; cap(block)-len(block) < len(items) {
		h.budget.Spend(4 * chunkSize)
		h.open = len(h.blocks)
		h.blocks = append(h.blocks, make([]Value, 0, chunkSize))
	}
	o.at, o.items = uint64(h.open)<<32|uint64(len(h.blocks[h.open])), uint32(len(items))
	h.blocks[h.open] = append(h.blocks[h.open], items...)
}

func (h *Heap) hash(items []Value) uint64 {
	return maphash.Bytes(h.seed, unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(items))), 4*len(items)))
}
