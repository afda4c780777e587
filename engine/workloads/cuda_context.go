package workloads

import (
	"errors"
	"os"
	"strings"

	"github.com/gradtrace/gradtrace/engine"
	"github.com/gradtrace/gradtrace/trace"
)

func configureCUDAContext(config *engine.Config, o Options) error {
	if config.Device == trace.CPU {
		return errors.New("cuda-context needs an NVIDIA card, and cannot run on the CPU")
	}
	loading := "EAGER" // every kernel of every library at once, as before CUDA 11.7
	if o.Fixed {
		loading = "LAZY"
	}
	return os.Setenv("CUDA_MODULE_LOADING", loading) // the driver reads it as it starts
}

// cudaContext sends one integer to a card. The engine has by now sampled the host and the card around
// each stage of CUDA's start; the libraries that PyTorch links follow. None of that memory comes back,
// and none of it is taken again.
func cudaContext(e *engine.Engine, o Options) {
	if libraries := e.LoadLibraries(); len(libraries) > 0 {
		o.printf("loaded %s", strings.Join(libraries, ", "))
	} else {
		o.printf("found none of cuBLAS, cuDNN, cuSPARSE and cuSOLVER on the library path")
	}
	e.Let("one", e.FromInts([]int64{1}, 1))
	o.report(e, "after one integer")
	e.Del("one")
	e.EmptyCache()
	o.report(e, "after deleting it and emptying the cache")
	for range o.scaled(20, 1) {
		e.Let("one", e.FromInts([]int64{1}, 1))
		e.Step()
	}
	o.report(e, "after more integers")
}
