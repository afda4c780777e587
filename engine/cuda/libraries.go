package cuda

import (
	"fmt"
	"math"

	"github.com/gradtrace/gradtrace/engine/backend"
)

// product is one of NVIDIA's libraries. It is installed if the system's loader finds it.
type product struct {
	name, stem      string
	versions        []int // newest first
	create, destroy string
}

var (
	cuBLAS = product{"cuBLAS", "cublas", []int{13, 12, 11}, "cublasCreate_v2", "cublasDestroy_v2"}
	others = []product{
		{"cuDNN", "cudnn", []int{9, 8}, "cudnnCreate", "cudnnDestroy"},
		{"cuSPARSE", "cusparse", []int{12, 11}, "cusparseCreate", "cusparseDestroy"},
		{"cuSOLVER", "cusolver", []int{12, 11}, "cusolverDnCreate", "cusolverDnDestroy"},
	}
)

// library is a loaded product with a handle, whose making is what loads its kernels.
type library struct {
	product
	file           string
	loaded, handle uintptr
	release        func(handle uintptr) int32
}

// load returns nil if no version is installed that works with this driver.
func (b *Backend) load(p product) (*library, error) {
	for _, version := range p.versions {
		l := &library{product: p, file: libraryName(p.stem, version)}
		var err error
		if l.loaded, err = openLibrary(l.file); err != nil {
			continue
		}
		var create func(handle *uintptr) int32
		if err := bind(l.loaded, map[string]any{p.create: &create, p.destroy: &l.release}); err != nil {
			return nil, fmt.Errorf("%s: %w", l.file, err)
		}
		var status int32
		if err := b.within(func() error { status = create(&l.handle); return nil }); err != nil {
			return nil, err
		}
		if status != 0 { // as when it is newer than the driver
			b.watcher.Reached(fmt.Sprintf("loaded %s, whose %s failed with status %d", l.file, p.create, status))
			continue
		}
		b.libraries = append(b.libraries, l)
		b.watcher.Reached("loaded " + p.name)
		return l, nil
	}
	return nil, nil
}

func (l *library) close() error { return checkStatus(l.destroy, l.release(l.handle)) }

func checkStatus(call string, status int32) error {
	if status != 0 {
		return fmt.Errorf("%s failed with status %d", call, status)
	}
	return nil
}

// LoadLibraries loads those of cuDNN, cuSPARSE and cuSOLVER that are installed, and returns the names of
// all loaded libraries. The engine does not call them: this shows what they cost a PyTorch process.
func (b *Backend) LoadLibraries() (names []string, err error) {
	for _, p := range others {
		if _, err := b.load(p); err != nil {
			return nil, err
		}
	}
	for _, l := range b.libraries {
		names = append(names, l.name)
	}
	return names, nil
}

type blas struct {
	*library
	sgemm func(handle uintptr, transposeA, transposeB, m, n, k int32,
		alpha *float32, a uint64, aStride int32, b uint64, bStride int32, beta *float32, c uint64, cStride int32) int32
}

func (b *Backend) openBLAS() error {
	l, err := b.load(cuBLAS)
	if l == nil {
		return err
	}
	b.blas = &blas{library: l}
	return bind(l.loaded, map[string]any{"cublasSgemm_v2": &b.blas.sgemm})
}

func fitsBLAS(k *backend.Gemm) bool {
	return max(k.M, k.N, k.K, k.A.Stride, k.B.Stride) <= math.MaxInt32
}

// gemm asks for Bᵀ·Aᵀ: cuBLAS reads by columns, so it sees each of our matrices transposed.
func (l *blas) gemm(k *backend.Gemm) error {
	alpha, beta := float32(1), float32(k.Accumulate)
	return checkStatus("cublasSgemm", l.sgemm(l.handle, int32(k.B.Transposed), int32(k.A.Transposed), int32(k.N), int32(k.M), int32(k.K),
		&alpha, k.B.Address, int32(k.B.Stride), k.A.Address, int32(k.A.Stride), &beta, k.Out, int32(k.N)))
}
