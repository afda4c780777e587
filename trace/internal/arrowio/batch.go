package arrowio

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"

	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
)

// Numbers from Arrow's Message.fbs.
const (
	batchLength, batchNodes, batchBuffers, batchCompression = 0, 1, 2, 3
	compressionCodec, codecLZ4, codecZstd, codecNone        = 0, 0, 1, -1
	// A FieldNode is a length and a count of nulls; a Buffer is an offset and a length.
	pairSize = 16
	// A compressed buffer begins with its decompressed length, or with this if it was left as it is.
	storedRaw = -1
)

var (
	errTooLarge = fmt.Errorf("a batch claims more than the limit of %d MiB", MaxBatch>>20)
	errLayout   = errors.New("a batch's buffers do not match its columns")
)

// Batch is a record batch, or the values of a dictionary. It can be used again, and keeps its memory.
type Batch struct {
	Offset       int64 // of its message in the file
	Rows         int
	IsDictionary bool
	IsDelta      bool  // the values add to the dictionary
	Dictionary   int64 // its id

	codec          int
	nodes, buffers []pair
	body           []byte
	decoded        [][]byte // by buffer
	columns        []Column
}

type pair struct{ first, second int64 }

// Column is one decompressed column, long enough for its batch's rows.
type Column struct {
	Valid  []byte // a bit a row, or nil if no row is null
	Values []byte // integers, indices, or a string's offsets; aligned to 8 bytes
	Text   []byte // what the offsets point into
}

func (b *Batch) parse(header table) error {
	rows := header.int64(batchLength)
	if rows < 0 || rows > MaxBatch {
		return errTooLarge
	}
	b.Rows, b.codec = int(rows), codecNone
	if compression, present := header.child(batchCompression); present {
		b.codec = int(compression.uint8(compressionCodec))
	}
	b.nodes = parsePairs(b.nodes[:0], header.vector(batchNodes, pairSize))
	b.buffers = parsePairs(b.buffers[:0], header.vector(batchBuffers, pairSize))
	return nil
}

func parsePairs(pairs []pair, raw []byte) []pair {
	for entry := range slices.Chunk(raw, pairSize) {
		pairs = append(pairs, pair{int64(binary.LittleEndian.Uint64(entry)), int64(binary.LittleEndian.Uint64(entry[8:]))})
	}
	return pairs
}

// stored returns buffer i as it is in the body, and its length once decompressed.
func (b *Batch) stored(i int) (data []byte, length int, compressed bool, err error) {
	if i >= len(b.buffers) {
		return nil, 0, false, errLayout
	}
	offset, size := b.buffers[i].first, b.buffers[i].second
	if offset < 0 || size < 0 || size > int64(len(b.body))-offset {
		return nil, 0, false, errLayout
	}
	data = b.body[offset:][:size]
	if b.codec == codecNone || size == 0 {
		return data, len(data), false, nil
	}
	if size < 8 {
		return nil, 0, false, errLayout
	}
	claimed, data := int64(binary.LittleEndian.Uint64(data)), data[8:]
	if claimed == storedRaw {
		return data, len(data), false, nil
	}
	// Zstandard's densest block turns 4 bytes into 128 KiB, and LZ4 does less.
	const densest = 1 << 15
	if claimed < 0 || claimed > densest*size {
		return nil, 0, false, errLayout
	}
	return data, int(claimed), true, nil
}

// Size checks that the batch begins with the given columns, and returns the most memory that it
// takes with them decoded.
func (b *Batch) Size(fields []Field) (int, error) {
	total, buffer := 0, 0
	for i, field := range fields {
		if i >= len(b.nodes) || b.nodes[i].first != int64(b.Rows) {
			return 0, errLayout
		}
		for range field.bufferCount() {
			_, length, _, err := b.stored(buffer)
			if err != nil {
				return 0, err
			}
			if total += length; total > MaxBatch {
				return 0, errTooLarge
			}
			buffer++
		}
	}
	return total + len(b.body), nil
}

func (f Field) bufferCount() int {
	if f.Type == String && f.IndexWidth == 0 {
		return 3
	}
	return 2
}

// Decode decompresses the batch's first columns. They are valid until the Batch is used again.
func (b *Batch) Decode(fields []Field) ([]Column, error) {
	if _, err := b.Size(fields); err != nil {
		return nil, err
	}
	b.columns = b.columns[:0]
	buffer := 0
	for i, field := range fields {
		column, err := b.decodeColumn(field, buffer, b.nodes[i].second != 0)
		if err != nil {
			return nil, fmt.Errorf("column %s: %w", field.Name, err)
		}
		b.columns = append(b.columns, column)
		buffer += field.bufferCount()
	}
	return b.columns, nil
}

func (b *Batch) decodeColumn(field Field, first int, hasNulls bool) (column Column, err error) {
	if b.Rows == 0 {
		return column, nil
	}
	if hasNulls {
		if column.Valid, err = b.decodeBuffer(first, uint64(b.Rows+7)/8); err != nil {
			return column, err
		}
	}
	if field.bufferCount() == 2 {
		column.Values, err = b.decodeBuffer(first+1, uint64(b.Rows*cmp.Or(field.IndexWidth, field.Width)))
		return column, err
	}
	if column.Values, err = b.decodeBuffer(first+1, uint64((b.Rows+1)*field.Width)); err != nil {
		return column, err
	}
	column.Text, err = b.decodeBuffer(first+2, column.Uint(b.Rows, field.Width))
	return column, err
}

// decodeBuffer returns the first need bytes of buffer i. The rows say how long a buffer must be, so
// a damaged length is caught before anything is allocated for it.
func (b *Batch) decodeBuffer(i int, need uint64) ([]byte, error) {
	const (
		unused = 16 << 20 // a writer may leave the rest of a buffer that it sliced
		slack  = 64       // lets the zstd decoder copy in whole words
	)
	data, length, compressed, _ := b.stored(i) // Size has checked it
	if uint64(length) < need || uint64(length) > need+unused {
		return nil, errLayout
	}
	for len(b.decoded) <= i {
		b.decoded = append(b.decoded, nil)
	}
	if cap(b.decoded[i]) < length+slack {
		b.decoded[i] = make([]byte, length+slack)
	}
	into := b.decoded[i][:length]
	if !compressed {
		copy(into, data) // for its alignment
	} else if err := decompress(b.codec, into, data); err != nil {
		// The cause is not wrapped: an early end of this buffer is not the end of the file.
		return nil, errors.New("it does not decompress: " + err.Error())
	}
	return into[:need], nil
}

var zstdDecoder = sync.OnceValues(func() (*zstd.Decoder, error) {
	return zstd.NewReader(nil, zstd.WithDecodeAllCapLimit(true), zstd.WithDecoderMaxMemory(MaxBatch), zstd.IgnoreChecksum(true))
})

func decompress(codec int, into, data []byte) error {
	if len(into) == 0 {
		return nil
	}
	switch codec {
	case codecLZ4:
		_, err := io.ReadFull(lz4.NewReader(bytes.NewReader(data)), into)
		return err
	case codecZstd:
		decoder, err := zstdDecoder()
		if err != nil {
			return err
		}
		got, err := decoder.DecodeAll(data, into[:0])
		if err != nil {
			return err
		}
		if len(got) != len(into) {
			return errLayout
		}
		if &got[0] != &into[0] {
			copy(into, got)
		}
		return nil
	default:
		return fmt.Errorf("unknown compression %d", codec)
	}
}

// Uint returns element i of Values, whose elements have the given width.
func (c *Column) Uint(i, width int) uint64 {
	switch width {
	case 1:
		return uint64(c.Values[i])
	case 2:
		return uint64(binary.LittleEndian.Uint16(c.Values[2*i:]))
	case 4:
		return uint64(binary.LittleEndian.Uint32(c.Values[4*i:]))
	default:
		return binary.LittleEndian.Uint64(c.Values[8*i:])
	}
}

// String returns element i of a column of strings whose offsets have the given width.
func (c *Column) String(i, width int) ([]byte, error) {
	from, to := c.Uint(i, width), c.Uint(i+1, width)
	if from > to || to > uint64(len(c.Text)) {
		return nil, errors.New("a string lies outside its buffer")
	}
	return c.Text[from:to], nil
}
