// The engine's kernels. `make ptx` compiles them to kernels.ptx, which is what the build embeds.
//
// Each takes one struct, the twin of the one that engine/backend/kernels.go documents. They keep to
// what C and CUDA share, so that the tests' fake driver can run this same source on the host.
// Blocks have THREADS threads, and every kernel loops over its work, so any grid is right.

#ifndef KERNEL
#define KERNEL(Args) extern "C" __global__ void run##Args(const Args k)
#endif

#define THREADS 256
#define MAX_DIMS 6
#define TILE 16 // TILE × TILE = THREADS

typedef long long i64;
typedef unsigned long long u64;

#define EACH_THREAD(i, count) \
  for (i64 i = (i64)blockIdx.x * THREADS + threadIdx.x; i < (count); i += (i64)gridDim.x * THREADS)
#define EACH_BLOCK(i, count) for (i64 i = blockIdx.x; i < (count); i += gridDim.x)
#define WITHIN_BLOCK(i, count) for (i64 i = threadIdx.x; i < (count); i += THREADS)

// Gives every thread of the block the sum, or the largest, of their values.
static __device__ double combine(double value, int largest) {
  __shared__ double values[THREADS];
  values[threadIdx.x] = value;
  __syncthreads();
  for (unsigned half = THREADS / 2; half > 0; half /= 2) {
    if (threadIdx.x < half) {
      double mine = values[threadIdx.x], other = values[threadIdx.x + half];
      values[threadIdx.x] = largest ? fmax(mine, other) : mine + other;
    }
    __syncthreads();
  }
  value = values[0];
  __syncthreads(); // before the next call overwrites it
  return value;
}

static __device__ double blockSum(double value) { return combine(value, 0); }
static __device__ double blockMax(double value) { return combine(value, 1); }

enum Op {
  OpFill, OpCopy, OpCopyInt64, OpAffine, OpPow, OpClampMin, OpExp, OpLog, OpSqrt, OpTanh, OpSigmoid,
  OpAdd, OpMul, OpDiv, OpReLUGrad, OpClampGrad, OpPowGrad, OpSqrtGrad, OpTanhGrad, OpSigmoidGrad
};

typedef struct { float *address; i64 strides[MAX_DIMS]; } Operand;
typedef struct { i64 op, dims, shape[MAX_DIMS]; Operand out, a, b; double alpha, beta; } Map;

static __device__ float power(float x, float exponent) {
  return exponent == 1 ? x : exponent == 2 ? x * x : powf(x, exponent);
}

static __device__ float apply(i64 op, float a, float b, float alpha, float beta) {
  switch (op) {
  case OpFill: return alpha;
  case OpAffine: return alpha * a + beta;
  case OpPow: return power(a, alpha);
  case OpClampMin: return a < alpha ? alpha : a;
  case OpExp: return expf(a);
  case OpLog: return logf(a);
  case OpSqrt: return sqrtf(a);
  case OpTanh: return tanhf(a);
  case OpSigmoid: return 1 / (1 + expf(-a));
  case OpAdd: return a + alpha * b;
  case OpMul: return a * b;
  case OpDiv: return a / b;
  case OpReLUGrad: return b <= 0 ? 0 : a;
  case OpClampGrad: return b >= alpha ? a : 0;
  case OpPowGrad: return a * alpha * power(b, alpha - 1);
  case OpSqrtGrad: return a / (2 * b);
  case OpTanhGrad: return a * (1 - b * b);
  case OpSigmoidGrad: return a * b * (1 - b);
  default: return a;
  }
}

KERNEL(Map) {
  i64 count = 1;
  for (i64 d = 0; d < k.dims; d++) count *= k.shape[d];
  EACH_THREAD(element, count) {
    i64 out = 0, a = 0, b = 0, rest = element;
    for (i64 d = k.dims - 1; d >= 0; d--) {
      i64 i = d == 0 ? rest : rest % k.shape[d];
      if (d > 0) rest /= k.shape[d];
      out += i * k.out.strides[d];
      a += i * k.a.strides[d];
      b += i * k.b.strides[d];
    }
    if (k.op == OpCopyInt64) {
      ((i64 *)k.out.address)[out] = ((i64 *)k.a.address)[a];
    } else {
      k.out.address[out] = apply(k.op, k.a.address ? k.a.address[a] : 0, k.b.address ? k.b.address[b] : 0,
                                 (float)k.alpha, (float)k.beta);
    }
  }
}

typedef struct { float *out; i64 count; u64 seed; i64 normal; double scale, shift; } Random;

KERNEL(Random) {
  EACH_THREAD(i, k.count) {
    u64 z = k.seed + (u64)i * 0x9e3779b97f4a7c15ULL;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ULL;
    z = (z ^ z >> 27) * 0x94d049bb133111ebULL;
    z ^= z >> 31;
    float r = (float)(z >> 40) / (1 << 24), turn = (float)(z & 0xffffff) / (1 << 24);
    if (k.normal) r = sqrtf(-2 * logf(1 - r)) * cosf(6.28318530718f * turn);
    k.out[i] = (float)k.scale * r + (float)k.shift;
  }
}

typedef struct { float *out, *in; i64 outer, length, inner, squares; double scale; } Reduce;

static __device__ double term(Reduce k, i64 output, i64 l) {
  double x = k.in[(output / k.inner * k.length + l) * k.inner + output % k.inner];
  return k.squares ? x * x : x;
}

// A long sum takes a block, and a short one a thread.
KERNEL(Reduce) {
  if (k.length >= THREADS) {
    EACH_BLOCK(output, k.outer * k.inner) {
      double sum = 0;
      WITHIN_BLOCK(l, k.length) sum += term(k, output, l);
      sum = blockSum(sum);
      if (threadIdx.x == 0) k.out[output] = (float)(sum * k.scale);
    }
    return;
  }
  EACH_THREAD(output, k.outer * k.inner) {
    double sum = 0;
    for (i64 l = 0; l < k.length; l++) sum += term(k, output, l);
    k.out[output] = (float)(sum * k.scale);
  }
}

typedef struct { float *address; i64 stride, transposed; } Matrix;
typedef struct { float *out; Matrix a, b; i64 m, n, depth, accumulate; } Gemm;

static __device__ float element(Matrix m, i64 row, i64 column) {
  return m.address[m.transposed ? column * m.stride + row : row * m.stride + column];
}

// For when cuBLAS is not installed. A block computes one tile of the output.
KERNEL(Gemm) {
  __shared__ float a[TILE][TILE], b[TILE][TILE];
  i64 across = (k.n + TILE - 1) / TILE, y = threadIdx.x / TILE, x = threadIdx.x % TILE;
  EACH_BLOCK(tile, (k.m + TILE - 1) / TILE * across) {
    i64 row = tile / across * TILE + y, column = tile % across * TILE + x;
    float sum = 0;
    for (i64 start = 0; start < k.depth; start += TILE) {
      a[y][x] = row < k.m && start + x < k.depth ? element(k.a, row, start + x) : 0;
      b[y][x] = column < k.n && start + y < k.depth ? element(k.b, start + y, column) : 0;
      __syncthreads();
      for (int i = 0; i < TILE; i++) sum += a[y][i] * b[i][x];
      __syncthreads();
    }
    if (row < k.m && column < k.n) k.out[row * k.n + column] = k.accumulate ? k.out[row * k.n + column] + sum : sum;
  }
}

typedef struct { i64 batch, channels, height, width, size, stride, padding, outHeight, outWidth; } Window;
typedef struct { float *columns, *images; Window w; } Unfold, Fold;
typedef struct { float *pooled; i64 *indices; float *images; Window w; } MaxPool, MaxPoolGrad;

// Returns the position of the window that has this pixel at this offset, or -1.
static __device__ i64 windowAt(Window w, i64 pixel, i64 offset, i64 positions) {
  i64 start = pixel + w.padding - offset;
  return start >= 0 && start % w.stride == 0 && start / w.stride < positions ? start / w.stride : -1;
}

KERNEL(Unfold) {
  Window w = k.w;
  i64 plane = w.outHeight * w.outWidth;
  EACH_THREAD(i, w.channels * w.size * w.size * w.batch * plane) {
    i64 row = i / (w.batch * plane), image = i / plane % w.batch, channel = row / (w.size * w.size);
    i64 y = i % plane / w.outWidth * w.stride + row / w.size % w.size - w.padding;
    i64 x = i % w.outWidth * w.stride + row % w.size - w.padding;
    int inside = y >= 0 && y < w.height && x >= 0 && x < w.width;
    k.columns[i] = inside ? k.images[((image * w.channels + channel) * w.height + y) * w.width + x] : 0;
  }
}

KERNEL(Fold) {
  Window w = k.w;
  i64 plane = w.height * w.width;
  EACH_THREAD(i, w.batch * w.channels * plane) {
    i64 image = i / plane / w.channels, channel = i / plane % w.channels;
    float sum = 0;
    for (i64 offset = 0; offset < w.size * w.size; offset++) {
      i64 y = windowAt(w, i % plane / w.width, offset / w.size, w.outHeight);
      i64 x = windowAt(w, i % w.width, offset % w.size, w.outWidth);
      i64 row = channel * w.size * w.size + offset;
      if (y >= 0 && x >= 0) sum += k.columns[((row * w.batch + image) * w.outHeight + y) * w.outWidth + x];
    }
    k.images[i] = sum;
  }
}

KERNEL(MaxPool) {
  Window w = k.w;
  i64 plane = w.outHeight * w.outWidth;
  EACH_THREAD(i, w.batch * w.channels * plane) {
    const float *pixels = k.images + i / plane * w.height * w.width;
    i64 top = i % plane / w.outWidth * w.stride - w.padding, left = i % w.outWidth * w.stride - w.padding, best = -1;
    for (i64 y = top < 0 ? 0 : top; y < top + w.size && y < w.height; y++) {
      for (i64 x = left < 0 ? 0 : left; x < left + w.size && x < w.width; x++) {
        float value = pixels[y * w.width + x];
        if (best < 0 || value > pixels[best] || isnan(value)) best = y * w.width + x;
      }
    }
    k.pooled[i] = pixels[best];
    k.indices[i] = best;
  }
}

KERNEL(MaxPoolGrad) {
  Window w = k.w;
  i64 plane = w.height * w.width;
  EACH_THREAD(i, w.batch * w.channels * plane) {
    float sum = 0;
    for (i64 offset = 0; offset < w.size * w.size; offset++) {
      i64 y = windowAt(w, i % plane / w.width, offset / w.size, w.outHeight);
      i64 x = windowAt(w, i % w.width, offset % w.size, w.outWidth);
      i64 window = (i / plane * w.outHeight + y) * w.outWidth + x;
      if (y >= 0 && x >= 0 && k.indices[window] == i % plane) sum += k.pooled[window];
    }
    k.images[i] = sum;
  }
}

typedef struct {
  float *in, *weight, *mean, *invStd, *runningMean, *runningVar;
  i64 batch, channels, plane, training;
  double epsilon;
} Norm;
typedef struct { Norm n; float *out, *bias; double momentum; } BatchNorm;
typedef struct { Norm n; float *grad, *inGrad, *weightGrad, *biasGrad; } BatchNormGrad;

// Returns where a channel's i'th value is.
static __device__ i64 place(Norm n, i64 channel, i64 i) {
  return (i / n.plane * n.channels + channel) * n.plane + i % n.plane;
}

static __device__ float inverseRoot(Norm n, double variance) { return (float)(1 / sqrt(variance + n.epsilon)); }

KERNEL(BatchNorm) {
  Norm n = k.n;
  i64 count = n.batch * n.plane;
  EACH_BLOCK(c, n.channels) {
    float mean = n.runningMean[c], invStd = inverseRoot(n, n.runningVar[c]);
    if (n.training) {
      double sum = 0, squares = 0;
      WITHIN_BLOCK(i, count) sum += n.in[place(n, c, i)];
      double average = blockSum(sum) / count;
      WITHIN_BLOCK(i, count) {
        double deviation = n.in[place(n, c, i)] - average;
        squares += deviation * deviation;
      }
      squares = blockSum(squares);
      mean = (float)average;
      invStd = inverseRoot(n, squares / count);
      if (threadIdx.x == 0) {
        n.mean[c] = mean;
        n.invStd[c] = invStd;
        n.runningMean[c] += (float)(k.momentum * (average - n.runningMean[c]));
        n.runningVar[c] += (float)(k.momentum * (squares / (count - 1) - n.runningVar[c]));
      }
    }
    WITHIN_BLOCK(i, count) k.out[place(n, c, i)] = (n.in[place(n, c, i)] - mean) * (invStd * n.weight[c]) + k.bias[c];
  }
}

KERNEL(BatchNormGrad) {
  Norm n = k.n;
  i64 count = n.batch * n.plane;
  EACH_BLOCK(c, n.channels) {
    float mean = n.training ? n.mean[c] : n.runningMean[c];
    float invStd = n.training ? n.invStd[c] : inverseRoot(n, n.runningVar[c]);
    double sum = 0, dot = 0;
    WITHIN_BLOCK(i, count) {
      i64 at = place(n, c, i);
      sum += k.grad[at];
      dot += k.grad[at] * (n.in[at] - mean);
    }
    sum = blockSum(sum);
    dot = blockSum(dot);
    if (threadIdx.x == 0) {
      k.biasGrad[c] = (float)sum;
      k.weightGrad[c] = (float)dot * invStd;
    }
    float shift = n.training ? (float)(sum / count) : 0, slope = n.training ? (float)(dot / count) * invStd * invStd : 0;
    WITHIN_BLOCK(i, count) {
      i64 at = place(n, c, i);
      k.inGrad[at] = (k.grad[at] - shift - (n.in[at] - mean) * slope) * (invStd * n.weight[c]);
    }
  }
}

typedef struct { float *rows, *table; i64 *indices, count, width; } Gather;
typedef struct { Gather g; double alpha; } ScatterAdd;

KERNEL(Gather) {
  EACH_THREAD(i, k.count * k.width) k.rows[i] = k.table[k.indices[i / k.width] * k.width + i % k.width];
}

KERNEL(ScatterAdd) {
  Gather g = k.g;
  EACH_THREAD(i, g.count * g.width) {
    atomicAdd(&g.table[g.indices[i / g.width] * g.width + i % g.width], (float)k.alpha * g.rows[i]);
  }
}

typedef struct { float *out, *in; i64 rows, columns; } LogSoftmax;

KERNEL(LogSoftmax) {
  EACH_BLOCK(row, k.rows) {
    const float *scores = k.in + row * k.columns;
    float top = scores[0];
    WITHIN_BLOCK(i, k.columns) top = fmaxf(top, scores[i]);
    top = (float)blockMax(top);
    double sum = 0;
    WITHIN_BLOCK(i, k.columns) sum += expf(scores[i] - top);
    float logSum = logf((float)blockSum(sum));
    WITHIN_BLOCK(i, k.columns) k.out[row * k.columns + i] = scores[i] - top - logSum;
  }
}

typedef struct { float *loss, *scores; i64 *targets, rows, columns; } NLL, NLLGrad;

KERNEL(NLL) {
  EACH_BLOCK(only, 1) {
    double sum = 0;
    WITHIN_BLOCK(row, k.rows) sum -= k.scores[row * k.columns + k.targets[row]];
    sum = blockSum(sum);
    if (threadIdx.x == 0) k.loss[only] = (float)(sum / k.rows);
  }
}

KERNEL(NLLGrad) {
  EACH_THREAD(i, k.rows * k.columns) k.scores[i] = k.targets[i / k.columns] == i % k.columns ? -k.loss[0] : 0;
}

typedef struct { float *matrices; i64 *pivots; float *sign, *logAbs; i64 batch, n; } LU;
typedef struct { float *out, *matrices; i64 *pivots, batch, n; } LUInverse;

static __device__ void exchange(float *a, float *b) {
  float first = *a;
  *a = *b;
  *b = first;
}

// A thread factors a whole matrix, which suits many small ones.
KERNEL(LU) {
  i64 n = k.n;
  EACH_THREAD(item, k.batch) {
    float *a = k.matrices + item * n * n, sign = 1;
    double logAbs = 0;
    for (i64 c = 0; c < n; c++) {
      i64 best = c;
      for (i64 r = c + 1; r < n; r++) {
        if (fabsf(a[r * n + c]) > fabsf(a[best * n + c])) best = r;
      }
      k.pivots[item * n + c] = best;
      for (i64 j = 0; j < n; j++) exchange(&a[c * n + j], &a[best * n + j]);
      float pivot = a[c * n + c];
      logAbs += logf(fabsf(pivot));
      if ((best != c) != (pivot < 0)) sign = -sign;
      if (pivot == 0) sign = 0;
      for (i64 r = c + 1; r < n && pivot != 0; r++) {
        a[r * n + c] /= pivot;
        for (i64 j = c + 1; j < n; j++) a[r * n + j] -= a[r * n + c] * a[c * n + j];
      }
    }
    k.sign[item] = sign;
    k.logAbs[item] = (float)logAbs;
  }
}

KERNEL(LUInverse) {
  i64 n = k.n;
  EACH_THREAD(item, k.batch * n) {
    float *a = k.matrices + item / n * n * n, *x = k.out + item * n;
    for (i64 r = 0; r < n; r++) x[r] = r == item % n ? 1 : 0;
    for (i64 r = 0; r < n; r++) exchange(&x[r], &x[k.pivots[item / n * n + r]]);
    for (i64 r = 0; r < n; r++) {
      for (i64 j = 0; j < r; j++) x[r] -= a[r * n + j] * x[j];
    }
    for (i64 r = n - 1; r >= 0; r--) {
      for (i64 j = r + 1; j < n; j++) x[r] -= a[r * n + j] * x[j];
      x[r] /= a[r * n + r];
    }
  }
}

typedef struct {
  float *weights, *grad, *mean, *square;
  i64 count;
  double beta1, beta2, stepSize, correction, epsilon;
} Adam;

KERNEL(Adam) {
  float rate1 = (float)(1 - k.beta1), rate2 = (float)(1 - k.beta2);
  EACH_THREAD(i, k.count) {
    k.mean[i] += rate1 * (k.grad[i] - k.mean[i]);
    k.square[i] += rate2 * (k.grad[i] * k.grad[i] - k.square[i]);
    k.weights[i] -= (float)k.stepSize * k.mean[i] / (sqrtf(k.square[i]) / (float)k.correction + (float)k.epsilon);
  }
}
