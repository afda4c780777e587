package trace

import (
	"github.com/apache/arrow/go/v15/arrow"
	"github.com/apache/arrow/go/v15/arrow/bitutil"

	"github.com/gradtrace/gradtrace/trace/internal/arrowio"
)

// columns is a batch being filled, in Arrow's layout.
type columns struct {
	n                                  int
	seq, id, ref                       [batchRows]uint64
	micros, bytes, requested           [batchRows]int64
	process, step, stack, name, stream [batchRows]uint32
	device                             [batchRows]int16
	kind                               [batchRows]int8
	flags                              [batchRows]uint8
	textEnds                           [batchRows + 1]int32
	text                               []byte
	hasNulls                           bool // in requested
}

func (c *columns) rows() int { return c.n }

func (c *columns) reset() { c.n, c.hasNulls, c.text = 0, false, c.text[:0] }

// add appends a row, and returns its digest.
func (c *columns) add(e *Event) uint64 {
	i, kind, micros := c.n, kindIndex(e), e.Time.Microseconds()
	c.n++
	c.seq[i], c.micros[i], c.kind[i], c.device[i] = e.Seq, micros, int8(kind), int16(e.Device)
	c.process[i], c.step[i], c.id[i], c.ref[i] = uint32(e.Process), e.Step, e.ID, e.Ref
	c.bytes[i], c.requested[i], c.stream[i], c.flags[i] = e.Bytes, e.Requested, e.Stream, uint8(e.Flags)
	c.stack[i], c.name[i] = uint32(e.Stack), uint32(e.Name)
	if e.Requested == UnknownSize {
		c.hasNulls = true
	}
	var text uint32
	if e.Text != "" {
		c.text = append(c.text, e.Text...)
		text = checksum(c.text[c.textEnds[i]:])
	}
	c.textEnds[i+1] = int32(len(c.text))
	return digest(e, micros, join(kindLabels[kind].checksum, deviceLabels[e.Device].checksum), text)
}

// arrow returns the batch's columns, which share its memory.
func (c *columns) arrow() []arrowio.Column {
	n := c.n
	var valid []byte
	if c.hasNulls {
		valid = make([]byte, bitutil.BytesForBits(int64(n)))
		for i, requested := range c.requested[:n] {
			bitutil.SetBitTo(valid, i, requested != UnknownSize)
		}
	}
	return []arrowio.Column{
		colSeq:       {Values: arrow.GetBytes(c.seq[:n])},
		colTime:      {Values: arrow.GetBytes(c.micros[:n])},
		colKind:      {Values: arrow.GetBytes(c.kind[:n])},
		colProcess:   {Values: arrow.GetBytes(c.process[:n])},
		colStep:      {Values: arrow.GetBytes(c.step[:n])},
		colDevice:    {Values: arrow.GetBytes(c.device[:n])},
		colID:        {Values: arrow.GetBytes(c.id[:n])},
		colRef:       {Values: arrow.GetBytes(c.ref[:n])},
		colBytes:     {Values: arrow.GetBytes(c.bytes[:n])},
		colRequested: {Values: arrow.GetBytes(c.requested[:n]), Valid: valid},
		colStack:     {Values: arrow.GetBytes(c.stack[:n])},
		colName:      {Values: arrow.GetBytes(c.name[:n])},
		colStream:    {Values: arrow.GetBytes(c.stream[:n])},
		colFlags:     {Values: c.flags[:n]},
		colText:      {Values: arrow.GetBytes(c.textEnds[:n+1]), Text: c.text},
	}
}
