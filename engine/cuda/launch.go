package cuda

import (
	_ "embed" // for the PTX
	"fmt"
	"reflect"
	"runtime"

	"github.com/gradtrace/gradtrace/engine/backend"
)

//go:embed kernels.ptx
var ptx string

// The first two are as in kernels.cu.
const (
	threads   = 256
	tile      = 16
	maxBlocks = 1 << 16 // enough to fill any card; the kernels loop over the rest
)

// Launch queues a kernel. The kernel runX takes a backend.X, byte for byte.
func (b *Backend) Launch(kernel backend.Kernel) error {
	if gemm, isGemm := kernel.(*backend.Gemm); isGemm && b.blas != nil && fitsBLAS(gemm) {
		return b.within(func() error { return b.blas.gemm(gemm) })
	}
	value := reflect.ValueOf(kernel)
	name, arguments := "run"+value.Elem().Type().Name(), value.UnsafePointer()
	function, known := b.functions[name]
	if !known {
		if err := b.call("cuModuleGetFunction "+name, func() result { return b.function(&function, b.module, name) }); err != nil {
			return err
		}
		b.functions[name] = function
	}
	var pinner runtime.Pinner // the driver reaches the struct through a pointer to a pointer
	pinner.Pin(arguments)
	defer pinner.Unpin()
	grid := uint32(min(blocks(kernel), maxBlocks))
	if err := b.call("cuLaunchKernel", func() result { return b.launch(function, grid, 1, 1, threads, 1, 1, 0, 0, &arguments, 0) }); err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	return nil
}

// blocks returns how many a kernel can keep busy.
func blocks(kernel backend.Kernel) int64 {
	covering := func(count, each int64) int64 { return (count + each - 1) / each }
	var elements int64 // for the kernels that give each a thread
	switch k := kernel.(type) {
	case *backend.Gemm:
		return covering(k.M, tile) * covering(k.N, tile)
	case *backend.BatchNorm:
		return k.Channels
	case *backend.BatchNormGrad:
		return k.Channels
	case *backend.LogSoftmax:
		return k.Rows
	case *backend.NLL:
		return 1
	case *backend.Reduce:
		if elements = k.Outer * k.Inner; k.Length >= threads {
			return elements
		}
	case *backend.Map:
		elements = 1
		for _, size := range k.Shape[:k.Dims] {
			elements *= size
		}
	case *backend.Random:
		elements = k.Count
	case *backend.Unfold:
		elements = k.Channels * k.Size * k.Size * k.Batch * k.OutHeight * k.OutWidth
	case *backend.Fold:
		elements = k.Batch * k.Channels * k.Height * k.Width
	case *backend.MaxPool:
		elements = k.Batch * k.Channels * k.OutHeight * k.OutWidth
	case *backend.MaxPoolGrad:
		elements = k.Batch * k.Channels * k.Height * k.Width
	case *backend.Gather:
		elements = k.Count * k.Width
	case *backend.ScatterAdd:
		elements = k.Count * k.Width
	case *backend.NLLGrad:
		elements = k.Rows * k.Columns
	case *backend.LU:
		elements = k.Batch
	case *backend.LUInverse:
		elements = k.Batch * k.N
	case *backend.Adam:
		elements = k.Count
	}
	return covering(elements, threads)
}
