package tracefile_test

import (
	"fmt"
	"path/filepath"
	"testing"

	"github.com/gradtrace/gradtrace/internal/tracefile"
	"github.com/gradtrace/gradtrace/trace/tracetest"
)

func BenchmarkFile(b *testing.B) {
	events := tracetest.Training{Steps: 8000, Layers: 40}.Events()
	for _, maxSize := range []int64{0, 2 << 20} {
		b.Run(fmt.Sprint("MaxSize=", maxSize), func(b *testing.B) {
			for b.Loop() {
				file, err := tracefile.Create(filepath.Join(b.TempDir(), "t.arrow"), tracefile.Options{MaxSize: maxSize})
				if err != nil {
					b.Fatal(err)
				}
				for _, e := range events {
					file.Write(e)
				}
				if err := file.Close(); err != nil {
					b.Fatal(err)
				}
			}
			b.ReportMetric(float64(b.Elapsed())/float64(b.N*len(events)), "ns/event")
		})
	}
}
