package arrowio

import (
	"bytes"
	"encoding/binary"
	"io"
	"slices"

	"github.com/apache/arrow/go/v15/arrow"
	"github.com/apache/arrow/go/v15/arrow/array"
	"github.com/apache/arrow/go/v15/arrow/bitutil"
	"github.com/apache/arrow/go/v15/arrow/ipc"
	"github.com/apache/arrow/go/v15/arrow/memory"
	flatbuffers "github.com/google/flatbuffers/go"
	"github.com/klauspost/compress/zstd"
)

// Numbers from Arrow's File.fbs.
const (
	footerVersion, footerSchema, footerDictionaries, footerBatches = 0, 1, 2, 3
	blockSize                                                      = 24
)

// Writer writes an IPC file, compressed with zstd.
type Writer struct {
	out      io.Writer
	written  int64
	pending  []byte // what the next call of out.Write gets
	isString []bool // by column

	schema                []byte // its message
	dictionaries, batches []block

	zstd    *zstd.Encoder
	builder *flatbuffers.Builder
	body    []byte
}

// block is the footer's entry for a message.
type block struct{ offset, metadata, body int64 }

// NewWriter returns a Writer for schema. dictionaries holds, by column, the values that never change.
// Nothing reaches out before the first batch.
func NewWriter(out io.Writer, schema *arrow.Schema, dictionaries map[int][]string) (*Writer, error) {
	encoder, err := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(1),
		zstd.WithEncoderCRC(false), zstd.WithWindowSize(1<<18))
	if err != nil {
		return nil, err
	}
	w := &Writer{out: out, pending: []byte(fileMagic), zstd: encoder, builder: flatbuffers.NewBuilder(0)}
	// Arrow writes a schema and dictionaries only on the way to a batch, so it is given an empty one.
	empty := array.NewRecordBuilder(memory.DefaultAllocator, schema)
	for i, field := range schema.Fields() {
		w.isString = append(w.isString, field.Type.ID() == arrow.STRING)
		if column, ok := empty.Field(i).(*array.BinaryDictionaryBuilder); ok {
			values := array.NewStringBuilder(memory.DefaultAllocator)
			values.AppendValues(dictionaries[i], nil)
			if err := column.InsertStringDictValues(values.NewStringArray()); err != nil {
				return nil, err
			}
		}
	}
	return w, ipc.NewWriterWithPayloadWriter(preamble{w}, ipc.WithSchema(schema)).Write(empty.NewRecord())
}

// preamble takes the messages that Arrow encodes.
type preamble struct{ *Writer }

func (preamble) Start() error { return nil }
func (preamble) Close() error { return nil }

func (p preamble) WritePayload(payload ipc.Payload) error {
	var body bytes.Buffer
	if err := payload.SerializeBody(&body); err != nil {
		return err
	}
	metadata := payload.Meta().Bytes()
	switch root(metadata).uint8(messageHeaderTag) {
	case tagSchema:
		p.schema = slices.Clone(metadata)
		p.add(metadata, nil)
	case tagDictionary:
		p.dictionaries = append(p.dictionaries, p.add(metadata, body.Bytes()))
	}
	return nil
}

// Write sends a batch to the underlying writer, in one call.
func (w *Writer) Write(rows int, columns []Column) error {
	var nodes, buffers []pair
	w.body = w.body[:0]
	for i, column := range columns {
		nulls := 0
		if column.Valid != nil {
			nulls = rows - bitutil.CountSetBits(column.Valid, 0, rows)
		}
		nodes = append(nodes, pair{int64(rows), int64(nulls)})
		buffers = append(buffers, w.compress(column.Valid), w.compress(column.Values))
		if w.isString[i] {
			buffers = append(buffers, w.compress(column.Text))
		}
	}
	w.batches = append(w.batches, w.add(w.batchMetadata(rows, nodes, buffers), w.body))
	return w.send()
}

// compress adds a buffer to the body. It does so even where that saves nothing, since not every
// reader takes a raw buffer in a compressed batch.
func (w *Writer) compress(data []byte) pair {
	start := len(w.body)
	if len(data) > 0 {
		w.body = w.zstd.EncodeAll(data, binary.LittleEndian.AppendUint64(w.body, uint64(len(data))))
	}
	stored := pair{int64(start), int64(len(w.body) - start)}
	w.body = pad(w.body)
	return stored
}

func pad(data []byte) []byte { return append(data, make([]byte, -len(data)&7)...) }

func (w *Writer) batchMetadata(rows int, nodes, buffers []pair) []byte {
	b := w.builder
	b.Reset()
	pairs := func(pairs []pair) flatbuffers.UOffsetT {
		b.StartVector(pairSize, len(pairs), 8)
		for _, p := range slices.Backward(pairs) {
			b.PrependInt64(p.second)
			b.PrependInt64(p.first)
		}
		return b.EndVector(len(pairs))
	}
	nodesAt, buffersAt := pairs(nodes), pairs(buffers)

	b.StartObject(compressionCodec + 1)
	b.PrependInt8Slot(compressionCodec, codecZstd, codecLZ4)
	compression := b.EndObject()

	b.StartObject(batchCompression + 1)
	b.PrependInt64Slot(batchLength, int64(rows), 0)
	b.PrependUOffsetTSlot(batchNodes, nodesAt, 0)
	b.PrependUOffsetTSlot(batchBuffers, buffersAt, 0)
	b.PrependUOffsetTSlot(batchCompression, compression, 0)
	batch := b.EndObject()

	b.StartObject(messageBodyLength + 1)
	b.PrependInt64Slot(messageBodyLength, int64(len(w.body)), 0)
	b.PrependUOffsetTSlot(messageHeader, batch, 0)
	b.PrependInt16Slot(messageVersion, int16(ipc.MetadataV5), 0)
	b.PrependUint8Slot(messageHeaderTag, tagBatch, 0)
	b.Finish(b.EndObject())
	return b.FinishedBytes()
}

// add frames a message. With no metadata, that is the stream's end marker.
func (w *Writer) add(metadata, body []byte) block {
	start := len(w.pending)
	w.pending = binary.LittleEndian.AppendUint32(append(w.pending, continuation...), uint32(len(metadata)+7)&^7)
	w.pending = pad(append(w.pending, metadata...))
	entry := block{offset: w.written + int64(start), metadata: int64(len(w.pending) - start), body: int64(len(body))}
	w.pending = append(w.pending, body...)
	return entry
}

func (w *Writer) send() error {
	n, err := w.out.Write(w.pending)
	w.written, w.pending = w.written+int64(n), w.pending[:0]
	return err
}

// Close writes the footer. It does not close the underlying writer.
func (w *Writer) Close() error {
	w.add(nil, nil)
	footer := w.footer()
	w.pending = binary.LittleEndian.AppendUint32(append(w.pending, footer...), uint32(len(footer)))
	w.pending = append(w.pending, ipc.Magic...)
	return w.send()
}

func (w *Writer) footer() []byte {
	b := w.builder
	b.Reset()
	blocks := func(blocks []block) flatbuffers.UOffsetT {
		b.StartVector(blockSize, len(blocks), 8)
		for _, entry := range slices.Backward(blocks) {
			b.PrependInt64(entry.body)
			b.PrependInt64(entry.metadata) // an int32 and its padding
			b.PrependInt64(entry.offset)
		}
		return b.EndVector(len(blocks))
	}
	dictionaries, batches := blocks(w.dictionaries), blocks(w.batches)

	// A flatbuffer's offsets are relative, so the footer can point into a copy of the schema's message.
	b.Prep(8, len(w.schema))
	for _, c := range slices.Backward(w.schema) {
		b.PlaceByte(c)
	}
	header, _ := root(w.schema).child(messageHeader)
	schema := b.Offset() - header.Pos

	b.StartObject(footerBatches + 1)
	b.PrependUOffsetTSlot(footerSchema, schema, 0)
	b.PrependUOffsetTSlot(footerDictionaries, dictionaries, 0)
	b.PrependUOffsetTSlot(footerBatches, batches, 0)
	b.PrependInt16Slot(footerVersion, int16(ipc.MetadataV5), 0)
	b.Finish(b.EndObject())
	return b.FinishedBytes()
}
