// Package parquet writes rows of any Go type as a flat Parquet table, a row group at a time.
package parquet

import (
	"errors"
	"io"

	"github.com/apache/arrow/go/v15/parquet"
	"github.com/apache/arrow/go/v15/parquet/compress"
	"github.com/apache/arrow/go/v15/parquet/file"
	"github.com/apache/arrow/go/v15/parquet/schema"
)

// groupRows is DuckDB's own row group size, and so its unit of parallel work.
const groupRows = 122_880

// Column names a column and says how to get its value from a Row. Every column may hold nulls.
type Column[Row any] struct {
	name     string
	physical parquet.Type
	logical  schema.LogicalType
	write    func(file.ColumnChunkWriter, []Row) error
}

func column[Row, Value any](name string, physical parquet.Type, logical schema.LogicalType, get func(*Row) (Value, bool)) Column[Row] {
	type batchWriter interface {
		WriteBatch(values []Value, defined, repeated []int16) (int64, error)
	}
	return Column[Row]{name, physical, logical, func(to file.ColumnChunkWriter, rows []Row) error {
		values, defined := make([]Value, 0, len(rows)), make([]int16, len(rows))
		for i := range rows {
			if value, present := get(&rows[i]); present {
				values, defined[i] = append(values, value), 1
			}
		}
		_, err := to.(batchWriter).WriteBatch(values, defined, nil)
		return err
	}}
}

// Int64 returns a column of integers, which is null where get returns false.
func Int64[Row any](name string, get func(*Row) (int64, bool)) Column[Row] {
	return column(name, parquet.Types.Int64, schema.NewIntLogicalType(64, true), get)
}

// Bool returns a column of truth values.
func Bool[Row any](name string, get func(*Row) bool) Column[Row] {
	return column(name, parquet.Types.Boolean, schema.NoLogicalType{}, func(row *Row) (bool, bool) { return get(row), true })
}

// String returns a column of UTF-8 text, which is null where the text is empty.
func String[Row any](name string, get func(*Row) string) Column[Row] {
	var last parquet.ByteArray // neighbouring rows often agree
	return column(name, parquet.Types.ByteArray, schema.StringLogicalType{}, func(row *Row) (parquet.ByteArray, bool) {
		if text := get(row); text != string(last) {
			last = parquet.ByteArray(text)
		}
		return last, len(last) > 0
	})
}

// Writer writes one table.
type Writer[Row any] struct {
	out     *patientWriter
	file    *file.Writer
	columns []Column[Row]
	rows    []Row
}

// patientWriter keeps a failure to itself. Arrow's Parquet writer panics on some and drops others.
type patientWriter struct {
	out io.Writer
	err error
}

func (w *patientWriter) Write(data []byte) (int, error) {
	if w.err == nil {
		_, w.err = w.out.Write(data)
	}
	return len(data), nil
}

// NewWriter starts a table in out.
func NewWriter[Row any](out io.Writer, columns ...Column[Row]) (*Writer[Row], error) {
	const noID, noLength = -1, -1
	fields := make(schema.FieldList, len(columns))
	for i, c := range columns {
		var err error
		if fields[i], err = schema.NewPrimitiveNodeLogical(c.name, parquet.Repetitions.Optional, c.logical, c.physical, noLength, noID); err != nil {
			return nil, err
		}
	}
	root, err := schema.NewGroupNode("schema", parquet.Repetitions.Required, fields, noID)
	if err != nil {
		return nil, err
	}
	w := &Writer[Row]{out: &patientWriter{out: out}, columns: columns}
	properties := []parquet.WriterProperty{parquet.WithCompression(compress.Codecs.Zstd)}
	for _, c := range columns {
		properties = append(properties, parquet.WithDictionaryFor(c.name, c.physical == parquet.Types.ByteArray))
	}
	w.file = file.NewParquetWriter(w.out, root, file.WithWriterProps(parquet.NewWriterProperties(properties...)))
	return w, nil
}

// Write adds a row.
func (w *Writer[Row]) Write(row Row) error {
	if w.rows = append(w.rows, row); len(w.rows) < groupRows {
		return nil
	}
	return w.writeGroup()
}

func (w *Writer[Row]) writeGroup() error {
	group := w.file.AppendRowGroup()
	for _, c := range w.columns {
		chunk, err := group.NextColumn()
		if err != nil {
			return err
		}
		if err := c.write(chunk, w.rows); err != nil {
			return err
		}
	}
	w.rows = w.rows[:0]
	return errors.Join(group.Close(), w.out.err)
}

// Close ends the table. It does not close the underlying writer.
func (w *Writer[Row]) Close() error {
	if len(w.rows) > 0 {
		if err := w.writeGroup(); err != nil {
			return err
		}
	}
	return errors.Join(w.file.Close(), w.out.err)
}
