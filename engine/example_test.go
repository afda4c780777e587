package engine_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/gradtrace/gradtrace/engine"
	"github.com/gradtrace/gradtrace/record"
)

// A program that keeps its losses, and with them their graphs, records itself.
// `analyze explain` then names losses[*] as the holder.
func Example() {
	path := filepath.Join(os.TempDir(), fmt.Sprintf("leak-%d.arrow", os.Getpid()))
	defer os.Remove(path)
	recording, err := record.Start(path, record.Options{})
	if err != nil {
		log.Fatal(err)
	}
	err = engine.Run(context.Background(), engine.Config{Recorder: recording}, func(e *engine.Engine) {
		weight := e.Module("model", "Net").Parameter("weight", e.Normal(0, 1, 512, 8))
		losses := e.List("losses")
		for range 10 {
			losses.Append(e.Uniform(0, 1, 512, 512).MatMul(weight).ReLU().Mean())
			e.Step()
		}
		fmt.Println(e.Stats().LiveBytes>>20, "MiB live, behind a", losses.At(0).GradFn())
	})
	if err := errors.Join(err, recording.Close()); err != nil {
		log.Fatal(err)
	}
	// Output: 10 MiB live, behind a MeanBackward0
}
