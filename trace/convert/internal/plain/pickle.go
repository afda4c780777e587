package plain

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"math/bits"
	"strconv"
	"unicode/utf8"
)

// The opcodes that build plain data, in protocols 0 to 5. Python's pickletools describes each.
const (
	opMark       = '('
	opStop       = '.'
	opNone       = 'N'
	opTextInt    = 'I'
	opTextLong   = 'L'
	opTextFloat  = 'F'
	opTextString = 'V'
	opTextGet    = 'g'
	opTextPut    = 'p'
	opInt1       = 'K'
	opInt2       = 'M'
	opInt4       = 'J'
	opFloat      = 'G'
	opString4    = 'X'
	opBytes1     = 'C'
	opBytes4     = 'B'
	opGet1       = 'h'
	opGet4       = 'j'
	opPut1       = 'q'
	opPut4       = 'r'
	opEmptyList  = ']'
	opEmptyDict  = '}'
	opEmptyTuple = ')'
	opList       = 'l'
	opDict       = 'd'
	opTuple      = 't'
	opAppend     = 'a'
	opAppends    = 'e'
	opSetItem    = 's'
	opSetItems   = 'u'
	opProtocol   = 0x80
	opTuple1     = 0x85
	opTuple2     = 0x86
	opTuple3     = 0x87
	opTrue       = 0x88
	opFalse      = 0x89
	opLong1      = 0x8a
	opString1    = 0x8c
	opString8    = 0x8d
	opMemoize    = 0x94
	opFrame      = 0x95

	// These two begin every call that a pickle can make.
	opGlobal      = 'c'
	opStackGlobal = 0x93

	newestProtocol = 5
)

var errStack = errors.New("the pickle is damaged: an instruction lacks the values that it works on")

type unpickler struct {
	input
	heap  *Heap
	stack []Value
	marks []int
	memo  []Value
}

// Unpickle decodes the first pickle in r. One that names a class or a function is refused.
func (h *Heap) Unpickle(r io.Reader) (Value, error) {
	u := unpickler{input: input{source: r}, heap: h}
	for u.err == nil {
		u.recallRun()
		op := byte(u.unsigned(1))
		if op == opStop && len(u.stack) == 1 && len(u.marks) == 0 {
			return u.stack[0], nil
		}
		u.execute(op)
		u.fail(h.budget.Err())
	}
	return 0, u.err
}

// recallRun is the fast path: nine in ten of a snapshot's instructions recall a frame or a key.
func (u *unpickler) recallRun() {
	rest, stack, memo := u.window[u.next:], u.stack, u.memo
	for len(rest) >= 5 && len(stack) < cap(stack) {
		index, size := uint64(rest[1]), 2
		if rest[0] == opGet4 {
			index, size = uint64(binary.LittleEndian.Uint32(rest[1:])), 5
		} else if rest[0] != opGet1 {
			break
		}
		if index >= uint64(len(memo)) {
			break
		}
		stack, rest = append(stack, memo[index]), rest[size:]
	}
	u.stack, u.next = stack, len(u.window)-len(rest)
}

func (u *unpickler) execute(op byte) {
	h := u.heap
	switch op {
	case opProtocol:
		if protocol := u.unsigned(1); protocol > newestProtocol {
			u.fail(fmt.Errorf("pickle protocol %d is newer than %d, the newest known", protocol, newestProtocol))
		}
	case opFrame:
		u.take(8)
	case opMark:
		if u.marks = append(u.marks, len(u.stack)); len(u.marks) > MaxDepth {
			u.fail(errTooDeep)
		}

	case opNone:
		u.push(0)
	case opFalse:
		u.push(h.newInt(0))
	case opTrue:
		u.push(h.newInt(1))
	case opInt1:
		u.push(h.newInt(int64(u.unsigned(1))))
	case opInt2:
		u.push(h.newInt(int64(u.unsigned(2))))
	case opInt4:
		u.push(h.newInt(int64(int32(u.unsigned(4)))))
	case opLong1:
		u.push(u.long())
	case opFloat:
		u.push(h.newFloat(math.Float64frombits(bits.ReverseBytes64(u.unsigned(8)))))
	case opTextInt, opTextLong, opTextFloat:
		u.push(h.newNumber(bytes.TrimSuffix(u.line(), []byte("L"))))
	case opString1, opBytes1:
		u.push(h.newString(u.take(u.unsigned(1))))
	case opString4, opBytes4:
		u.push(h.newString(u.take(u.unsigned(4))))
	case opString8:
		u.push(h.newString(u.take(u.unsigned(8))))
	case opTextString:
		u.push(h.newString(unescapeRaw(u.line())))

	case opEmptyList, opEmptyTuple:
		u.push(h.newContainer(List, nil))
	case opEmptyDict:
		u.push(h.newContainer(Dict, nil))
	case opList, opTuple:
		u.push(h.newContainer(List, u.pop(u.sinceMark())))
	case opTuple1, opTuple2, opTuple3:
		u.push(h.newContainer(List, u.pop(int(op-opTuple1)+1)))
	case opDict:
		items := u.pop(u.sinceMark())
		dict := h.newContainer(Dict, nil)
		u.extend(dict, Dict, items)
		u.push(dict)
	case opAppend:
		u.extendTop(List, 1)
	case opAppends:
		u.extendTop(List, u.sinceMark())
	case opSetItem:
		u.extendTop(Dict, 2)
	case opSetItems:
		u.extendTop(Dict, u.sinceMark())

	case opMemoize:
		u.remember(uint64(len(u.memo)))
	case opPut1:
		u.remember(u.unsigned(1))
	case opPut4:
		u.remember(u.unsigned(4))
	case opTextPut:
		u.remember(u.decimal())
	case opGet1:
		u.recall(u.unsigned(1))
	case opGet4:
		u.recall(u.unsigned(4))
	case opTextGet:
		u.recall(u.decimal())

	case opGlobal:
		module := string(u.line())
		u.refuse(module, string(u.line()))
	case opStackGlobal:
		if name := u.pop(2); name != nil {
			u.refuse(h.Text(name[0]), h.Text(name[1]))
		}
	case opStop:
		u.fail(errors.New("the pickle is damaged: it stops with its value unfinished"))
	default:
		u.fail(fmt.Errorf("the pickle is damaged, or holds more than plain data: instruction 0x%02x", op))
	}
}

func (u *unpickler) refuse(module, name string) {
	u.fail(fmt.Errorf("the pickle would call %.80q, but a snapshot holds only plain data; nothing was run", module+"."+name))
}

func (u *unpickler) push(v Value) {
	if len(u.stack) >= MaxItems {
		u.fail(errTooMany)
		return
	}
	u.stack = Append(u.heap.budget, u.stack, v)
}

// pop removes n values, which stay valid until the next push.
func (u *unpickler) pop(n int) []Value {
	from := len(u.stack) - n
	if from < 0 || len(u.marks) > 0 && from < u.marks[len(u.marks)-1] {
		u.fail(errStack)
		return nil
	}
	items := u.stack[from:]
	u.stack = u.stack[:from]
	return items
}

func (u *unpickler) top() Value {
	if len(u.stack) == 0 {
		u.fail(errStack)
		return 0
	}
	return u.stack[len(u.stack)-1]
}

// sinceMark removes the latest mark, and returns how many values follow it.
func (u *unpickler) sinceMark() int {
	if len(u.marks) == 0 {
		u.fail(errStack)
		return 0
	}
	mark := u.marks[len(u.marks)-1]
	u.marks = u.marks[:len(u.marks)-1]
	return len(u.stack) - mark
}

func (u *unpickler) extendTop(kind Kind, n int) {
	items := u.pop(n)
	u.extend(u.top(), kind, items)
}

func (u *unpickler) extend(v Value, kind Kind, items []Value) {
	switch {
	case u.heap.Kind(v) != kind || kind == Dict && len(items)%2 != 0:
		u.fail(errStack)
	case kind == Dict && int(u.heap.object(v).items)+len(items) > 2*MaxKeys:
		u.fail(errTooWide)
	case int(u.heap.object(v).items)+len(items) > MaxItems:
		u.fail(errTooMany)
	default:
		u.heap.extend(u.heap.object(v), items)
	}
}

// remember takes indices in order, as every pickler gives them, so one index cannot demand a huge table.
func (u *unpickler) remember(index uint64) {
	switch {
	case index < uint64(len(u.memo)):
		u.memo[index] = u.top()
	case index == uint64(len(u.memo)):
		u.memo = Append(u.heap.budget, u.memo, u.top())
	default:
		u.fail(fmt.Errorf("the pickle is damaged: it stores value %d after %d others", index, len(u.memo)))
	}
}

func (u *unpickler) recall(index uint64) {
	if index >= uint64(len(u.memo)) {
		u.fail(fmt.Errorf("the pickle is damaged: it recalls value %d of %d", index, len(u.memo)))
		return
	}
	u.push(u.memo[index])
}

func (u *unpickler) decimal() uint64 {
	n, err := strconv.ParseUint(string(u.line()), 10, 64)
	if err != nil {
		u.fail(errors.New("the pickle is damaged: an index is not a number"))
	}
	return n
}

// long reads a two's complement integer. One that needs more than 64 bits is None.
func (u *unpickler) long() Value {
	digits := u.take(u.unsigned(1))
	if len(digits) == 9 && digits[8] == 0 {
		digits = digits[:8]
	}
	if len(digits) > 8 {
		return 0
	}
	var word [8]byte
	copy(word[8-len(digits):], digits)
	return u.heap.newInt(int64(binary.LittleEndian.Uint64(word[:])) >> (64 - 8*len(digits)))
}

// unescapeRaw decodes protocol 0's strings: Latin-1, with \uXXXX and \UXXXXXXXX.
func unescapeRaw(raw []byte) (text []byte) {
	for len(raw) > 0 {
		r, size := rune(raw[0]), 1
		if bytes.HasPrefix(raw, []byte(`\u`)) || bytes.HasPrefix(raw, []byte(`\U`)) {
			escape := string(raw[:min(len(raw), len(`\U00000000`))])
			if value, _, tail, err := strconv.UnquoteChar(escape, 0); err == nil {
				r, size = value, len(escape)-len(tail)
			}
		}
		text, raw = utf8.AppendRune(text, r), raw[size:]
	}
	return text
}
