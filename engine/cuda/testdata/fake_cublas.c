// cuBLAS for the fake driver: sgemm as BLAS defines it, by columns.
#include <stddef.h>

int fakeEnter(const char *call, int needsContext);
extern int fakeHandles;

enum { INVALID_VALUE = 7 };

int cublasCreate_v2(int **handle) {
  int status = fakeEnter(__func__, 1);
  fakeHandles += status == 0;
  *handle = &fakeHandles;
  return status;
}

int cublasDestroy_v2(int *handle) {
  --*handle;
  return fakeEnter(__func__, 1);
}

int cublasSgemm_v2(const int *handle, int transposeA, int transposeB, int m, int n, int k, const float *alpha,
                   const float *a, int lda, const float *b, int ldb, const float *beta, float *c, int ldc) {
  int status = fakeEnter(__func__, 1);
  if (status) return status;
  if (handle != &fakeHandles || lda < (transposeA ? k : m) || ldb < (transposeB ? n : k) || ldc < m) return INVALID_VALUE;
  for (ptrdiff_t j = 0; j < n; j++) {
    for (ptrdiff_t i = 0; i < m; i++) {
      float sum = 0;
      for (ptrdiff_t l = 0; l < k; l++) sum += a[transposeA ? l + i * lda : i + l * lda] * b[transposeB ? j + l * ldb : l + j * ldb];
      c[i + j * ldc] = *alpha * sum + (*beta == 0 ? 0 : *beta * c[i + j * ldc]);
    }
  }
  return 0;
}
