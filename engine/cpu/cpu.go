// Package cpu is the engine's backend for host memory. Segments are mapped from the operating system,
// outside Go's heap, so that freeing one lowers the resident set at once. Kernels use all cores.
package cpu

import (
	"fmt"
	"runtime"
	"strconv"
	"sync"
	"unsafe"

	"github.com/gradtrace/gradtrace/engine/backend"
	"github.com/gradtrace/gradtrace/trace"
)

// Backend computes on the host. The zero value is ready for use.
type Backend struct{}

// Device returns trace.CPU.
func (Backend) Device() trace.Device { return trace.CPU }

// Environment names the BLAS and the number of threads.
func (Backend) Environment() trace.Environment {
	return trace.Environment{"blas": "gonum", "threads": strconv.Itoa(runtime.GOMAXPROCS(0))}
}

// Available returns 0: a system that overcommits does not say what it will give.
func (Backend) Available() int64 { return 0 }

// Alloc maps size bytes.
func (b Backend) Alloc(size int64) (uint64, error) {
	address, err := b.Reserve(size)
	if err != nil {
		return 0, err
	}
	if err := b.Map(address, size); err != nil {
		_ = b.Unreserve(address, size) // the first failure is the one to report
		return 0, err
	}
	return address, nil
}

// Free unmaps what Alloc mapped.
func (b Backend) Free(address uint64, size int64) error { return b.Unreserve(address, size) }

// Upload copies into a block.
func (Backend) Upload(to uint64, from []byte) error {
	copy(at[byte](to, int64(len(from))), from)
	return nil
}

// Download copies out of a block.
func (Backend) Download(to []byte, from uint64) error {
	copy(to, at[byte](from, int64(len(to))))
	return nil
}

// Close does nothing.
func (Backend) Close() error { return nil }

// Launch runs a kernel to its end.
func (Backend) Launch(kernel backend.Kernel) error {
	switch k := kernel.(type) {
	case *backend.Map:
		mapElements(k)
	case *backend.Random:
		random(k)
	case *backend.Reduce:
		reduce(k)
	case *backend.Gemm:
		gemm(k)
	case *backend.Unfold:
		unfold(k)
	case *backend.Fold:
		fold(k)
	case *backend.MaxPool:
		maxPool(k)
	case *backend.MaxPoolGrad:
		maxPoolGrad(k)
	case *backend.BatchNorm:
		batchNorm(k)
	case *backend.BatchNormGrad:
		batchNormGrad(k)
	case *backend.Gather:
		gather(k)
	case *backend.ScatterAdd:
		scatterAdd(k)
	case *backend.LogSoftmax:
		logSoftmax(k)
	case *backend.NLL:
		nll(k)
	case *backend.NLLGrad:
		nllGrad(k)
	case *backend.LU:
		factor(k)
	case *backend.LUInverse:
		invert(k)
	case *backend.Adam:
		adam(k)
	default:
		return fmt.Errorf("no CPU kernel for %T", kernel)
	}
	return nil
}

// pointer converts an address in a mapped segment, which Go's collector neither moves nor frees.
func pointer(address uint64) unsafe.Pointer { return unsafe.Add(nil, address) }

func at[T any](address uint64, count int64) []T { return unsafe.Slice((*T)(pointer(address)), count) }

func floats(address uint64, count int64) []float32 { return at[float32](address, count) }

// row returns the i'th run of width elements.
func row[T any](all []T, i, width int64) []T { return all[i*width : (i+1)*width] }

// grain is the least work, in elements, that repays waking another core.
const grain = 1 << 15

// parallel splits items, each of which touches about cost elements, among the cores.
func parallel(items, cost int64, work func(from, to int64)) {
	workers := max(1, min(int64(runtime.GOMAXPROCS(0)), items, items*cost/grain))
	var group sync.WaitGroup
	for w := int64(1); w < workers; w++ {
		group.Go(func() { work(items*w/workers, items*(w+1)/workers) })
	}
	work(0, items/workers)
	group.Wait()
}

// each is parallel for work that keeps nothing from one item to the next.
func each(items, cost int64, work func(item int64)) {
	parallel(items, cost, func(from, to int64) {
		for item := from; item < to; item++ {
			work(item)
		}
	})
}
