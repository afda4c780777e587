package trace

import (
	"bytes"
	"io"

	"github.com/apache/arrow/go/v15/arrow"
	"github.com/apache/arrow/go/v15/arrow/array"
	"github.com/apache/arrow/go/v15/arrow/bitutil"
	"github.com/apache/arrow/go/v15/arrow/ipc"
	"github.com/apache/arrow/go/v15/arrow/memory"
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
	nulls                              int // of requested
}

func (c *columns) rows() int { return c.n }

func (c *columns) reset() { c.n, c.nulls, c.text = 0, 0, c.text[:0] }

// add appends a row, and returns its digest.
func (c *columns) add(e *Event) uint64 {
	i, kind, micros := c.n, kindIndex(e), e.Time.Microseconds()
	c.n++
	c.seq[i], c.micros[i], c.kind[i], c.device[i] = e.Seq, micros, int8(kind), int16(e.Device)
	c.process[i], c.step[i], c.id[i], c.ref[i] = uint32(e.Process), e.Step, e.ID, e.Ref
	c.bytes[i], c.requested[i], c.stream[i], c.flags[i] = e.Bytes, e.Requested, e.Stream, uint8(e.Flags)
	c.stack[i], c.name[i] = uint32(e.Stack), uint32(e.Name)
	if e.Requested == UnknownSize {
		c.nulls++
	}
	var text uint32
	if e.Text != "" {
		c.text = append(c.text, e.Text...)
		text = checksum(c.text[c.textEnds[i]:])
	}
	c.textEnds[i+1] = int32(len(c.text))
	return digest(e, micros, join(kindLabels[kind].checksum, deviceLabels[e.Device].checksum), text)
}

// buffers returns each column's buffers, the validity bitmap first. They share the batch's memory.
func (c *columns) buffers() [columnCount][][]byte {
	n := c.n
	var valid []byte
	if c.nulls > 0 {
		valid = make([]byte, bitutil.BytesForBits(int64(n)))
		for i, requested := range c.requested[:n] {
			bitutil.SetBitTo(valid, i, requested != UnknownSize)
		}
	}
	return [columnCount][][]byte{
		colSeq:       {nil, arrow.GetBytes(c.seq[:n])},
		colTime:      {nil, arrow.GetBytes(c.micros[:n])},
		colKind:      {nil, arrow.GetBytes(c.kind[:n])},
		colProcess:   {nil, arrow.GetBytes(c.process[:n])},
		colStep:      {nil, arrow.GetBytes(c.step[:n])},
		colDevice:    {nil, arrow.GetBytes(c.device[:n])},
		colID:        {nil, arrow.GetBytes(c.id[:n])},
		colRef:       {nil, arrow.GetBytes(c.ref[:n])},
		colBytes:     {nil, arrow.GetBytes(c.bytes[:n])},
		colRequested: {valid, arrow.GetBytes(c.requested[:n])},
		colStack:     {nil, arrow.GetBytes(c.stack[:n])},
		colName:      {nil, arrow.GetBytes(c.name[:n])},
		colStream:    {nil, arrow.GetBytes(c.stream[:n])},
		colFlags:     {nil, c.flags[:n]},
		colText:      {nil, arrow.GetBytes(c.textEnds[:n+1]), c.text},
	}
}

// batchFile writes batches as an Arrow IPC file.
type batchFile struct {
	out          io.Writer
	staged       staging
	arrow        *ipc.FileWriter
	dictionaries [columnCount]*array.Data
}

// staging gathers Arrow's many small writes. Arrow seeks only to learn its position.
type staging struct {
	bytes.Buffer
	sent int64
}

func (s *staging) Seek(int64, int) (int64, error) { return s.sent + int64(s.Len()), nil }

func newBatchFile(out io.Writer) (*batchFile, error) {
	f := &batchFile{out: out}
	f.dictionaries[colKind], f.dictionaries[colDevice] = dictionary(kindLabels), dictionary(deviceLabels)
	var err error
	f.arrow, err = ipc.NewFileWriter(&f.staged, ipc.WithSchema(schema), ipc.WithZstd())
	return f, err
}

func dictionary(labels []label) *array.Data {
	names := array.NewStringBuilder(memory.DefaultAllocator)
	for _, entry := range labels {
		names.Append(entry.name)
	}
	return names.NewArray().Data().(*array.Data)
}

func (f *batchFile) write(c *columns) error {
	arrays := make([]arrow.Array, columnCount)
	for i, raw := range c.buffers() {
		buffers := make([]*memory.Buffer, len(raw))
		for j := range raw {
			buffers[j] = memory.NewBufferBytes(raw[j])
		}
		nulls := 0
		if i == colRequested {
			nulls = c.nulls
		}
		arrays[i] = array.MakeFromData(array.NewDataWithDictionary(schema.Field(i).Type, c.n, buffers, nulls, 0, f.dictionaries[i]))
	}
	if err := f.arrow.Write(array.NewRecord(schema, arrays, int64(c.n))); err != nil {
		return err
	}
	return f.send()
}

func (f *batchFile) finish() error {
	if err := f.arrow.Close(); err != nil {
		return err
	}
	return f.send()
}

func (f *batchFile) send() error {
	n, err := f.staged.WriteTo(f.out)
	f.staged.sent += n
	return err
}
