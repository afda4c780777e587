package arrowio

import (
	"errors"
	"runtime"

	flatbuffers "github.com/google/flatbuffers/go"
)

// table is a flatbuffers table whose fields are read by their number in Arrow's Message.fbs and
// Schema.fbs. Arrow's own bindings are internal to its module.
type table struct{ flatbuffers.Table }

var errMetadata = errors.New("a message's metadata is malformed")

// guard turns a read outside the metadata into an error. The flatbuffers library has no verifier
// for Go, and follows any offset until the runtime's bounds check stops it.
func guard(err *error) {
	switch fault := recover().(type) {
	case nil:
	case runtime.Error:
		*err = errMetadata
	default:
		panic(fault)
	}
}

func root(metadata []byte) table {
	return table{flatbuffers.Table{Bytes: metadata[:len(metadata):len(metadata)], Pos: flatbuffers.GetUOffsetT(metadata)}}
}

func slot(field int) flatbuffers.VOffsetT { return flatbuffers.VOffsetT(4 + 2*field) }

func (t table) offset(field int) flatbuffers.UOffsetT {
	return flatbuffers.UOffsetT(t.Offset(slot(field)))
}

func (t table) uint8(field int) uint8 { return t.GetUint8Slot(slot(field), 0) }
func (t table) int16(field int) int16 { return t.GetInt16Slot(slot(field), 0) }
func (t table) int32(field int) int32 { return t.GetInt32Slot(slot(field), 0) }
func (t table) int64(field int) int64 { return t.GetInt64Slot(slot(field), 0) }

func (t table) follow(at flatbuffers.UOffsetT) table {
	return table{flatbuffers.Table{Bytes: t.Bytes, Pos: t.Indirect(at)}}
}

func (t table) child(field int) (child table, present bool) {
	if t.offset(field) == 0 {
		return table{}, false
	}
	return t.follow(t.Pos + t.offset(field)), true
}

// vector returns the bytes of a vector whose elements have the given size.
func (t table) vector(field, size int) []byte {
	at := t.offset(field)
	if at == 0 {
		return nil
	}
	return t.Bytes[t.Vector(at):][:t.VectorLen(at)*size]
}

// name returns a string field, cut to a length that no name of ours exceeds: many entries may
// point at one long string.
func (t table) name(field int) string {
	const longest = 256
	text := t.vector(field, 1)
	return string(text[:min(len(text), longest)])
}

func (t table) children(field int) []table {
	children := make([]table, len(t.vector(field, flatbuffers.SizeUOffsetT))/flatbuffers.SizeUOffsetT)
	for i := range children {
		children[i] = t.follow(t.Vector(t.offset(field)) + flatbuffers.UOffsetT(i*flatbuffers.SizeUOffsetT))
	}
	return children
}
