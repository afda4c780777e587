// Package settings picks the environment variables that bear on memory. The rest of an
// environment may hold secrets, and never enters a trace.
package settings

import (
	"slices"
	"strings"

	"github.com/gradtrace/gradtrace/trace"
)

var prefixes = []string{
	"MALLOC_", "MIMALLOC_", "TCMALLOC_", "OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "ONEDNN_", "DNNL_",
}

var names = []string{
	"GLIBC_TUNABLES", "LD_PRELOAD", "PYTHONMALLOC", "THP_MEM_ALLOC_ENABLE", "LRU_CACHE_CAPACITY", "ATEN_CPU_CAPABILITY",
	"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NO_CUDA_MEMORY_CACHING",
	"CUDA_MODULE_LOADING", "CUDA_MODULE_DATA_LOADING", "CUDA_VISIBLE_DEVICES", "CUDA_CACHE_DISABLE", "CUDA_FORCE_PTX_JIT",
	"CUBLAS_WORKSPACE_CONFIG", "CUBLASLT_WORKSPACE_SIZE", "CUDNN_CONV_WSCAP_DBG", "TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT",
	"NCCL_BUFFSIZE", "NCCL_CUMEM_ENABLE", "TORCH_NCCL_AVOID_RECORD_STREAMS", "GOGC", "GOMEMLIMIT", "GOMAXPROCS",
}

// FromVariables returns the allowed ones among variables, each of the form NAME=value.
func FromVariables(variables []string) trace.Environment {
	env := trace.Environment{}
	for _, variable := range variables {
		name, value, _ := strings.Cut(variable, "=")
		hasPrefix := func(prefix string) bool { return strings.HasPrefix(name, prefix) }
		if slices.Contains(names, name) || slices.ContainsFunc(prefixes, hasPrefix) {
			env[trace.EnvVariable+name] = value
		}
	}
	return env
}
