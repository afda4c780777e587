package parquet_test

import (
	"bytes"
	"strconv"
	"testing"

	arrowparquet "github.com/apache/arrow/go/v15/parquet"
	"github.com/apache/arrow/go/v15/parquet/file"

	"github.com/gradtrace/gradtrace/trace/parquet"
)

func TestRowsSpanGroupsAndKeepTheirNulls(t *testing.T) {
	const rows = 130_000
	label := func(i int) string { return strconv.Itoa(i / 5)[:i%2] }
	var table bytes.Buffer
	w, err := parquet.NewWriter(&table,
		parquet.String("label", func(i *int) string { return label(*i) }),
		parquet.Int64("number", func(i *int) (int64, bool) { return int64(*i), true }),
		parquet.Bool("even", func(i *int) bool { return *i%2 == 0 }))
	for i := 0; i < rows && err == nil; i++ {
		err = w.Write(i)
	}
	if err != nil || w.Close() != nil {
		t.Fatal(err)
	}

	r, err := file.NewParquetReader(bytes.NewReader(table.Bytes()))
	if err != nil || r.NumRows() != rows || r.NumRowGroups() != 2 {
		t.Fatalf("error %v, or not %d rows in two groups", err, rows)
	}
	row := 0
	for group := range r.NumRowGroups() {
		column, err := r.RowGroup(group).Column(0)
		if err != nil {
			t.Fatal(err)
		}
		for value, defined := make([]arrowparquet.ByteArray, 1), make([]int16, 1); column.HasNext(); row++ {
			_, present, err := column.(*file.ByteArrayColumnChunkReader).ReadBatch(1, value, defined, nil)
			if err != nil || present != row%2 || present == 1 && string(value[0]) != label(row) {
				t.Fatalf("row %d: %d values %q, error %v", row, present, value[0], err)
			}
		}
	}
	if row != rows {
		t.Errorf("read %d rows", row)
	}
}
