// A card that has addresses but no memory, and runs no kernel.
//
// Preloaded into Python, this answers for the CUDA runtime, the driver, cuBLAS and NVML, so that
// PyTorch's real caching allocator, dispatcher and autograd run with no GPU. Sizes and lifetimes
// are true; every value read back is zero.
//
// FAKE_CUDA_CAPACITY is each card's size in bytes, FAKE_CUDA_OUTSIDE the part of it that something
// else has taken, and FAKE_CUDA_DEVICES the number of cards.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <pthread.h>
#include <search.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_DEVICES = 8, DRIVER_VERSION = 13020, DRIVER_OUT_OF_MEMORY = 2, NVML_NOT_SUPPORTED = 3 };

// Like the real driver's, addresses descend. They lie where Linux maps nothing, and are never reused.
#define TOP_ADDRESS UINT64_C(0x500000000000)
#define LOWEST_ADDRESS UINT64_C(0x200000000000)

typedef struct {
  uint64_t address;
  size_t size;
  int device;
} Allocation;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void* allocations;
static size_t used[MAX_DEVICES];
static _Atomic uint64_t next_address = TOP_ADDRESS;
static _Atomic uintptr_t next_handle = 0x1000;
static atomic_int busy;
static _Thread_local int current_device;

static size_t setting(const char* name, size_t otherwise) {
  const char* text = getenv(name);
  return text ? strtoull(text, NULL, 10) : otherwise;
}

static size_t capacity(void) { return setting("FAKE_CUDA_CAPACITY", (size_t)16 << 30); }
static size_t available(void) { return capacity() - setting("FAKE_CUDA_OUTSIDE", 0) - used[current_device]; }
static uint64_t take_addresses(size_t size) { return next_address -= size; }
static int on_device(const void* pointer) { return (uint64_t)pointer >= LOWEST_ADDRESS && (uint64_t)pointer < TOP_ADDRESS; }

static int by_address(const void* a, const void* b) {
  uint64_t x = ((const Allocation*)a)->address, y = ((const Allocation*)b)->address;
  return (x > y) - (x < y);
}

static Allocation* take_memory(size_t size) {
  Allocation* allocation = NULL;
  pthread_mutex_lock(&lock);
  if (size <= available()) {
    used[current_device] += size;
    allocation = malloc(sizeof *allocation);
    *allocation = (Allocation){.size = size, .device = current_device};
  }
  pthread_mutex_unlock(&lock);
  return allocation;
}

static int give_back(Allocation* allocation) {
  pthread_mutex_lock(&lock);
  used[allocation->device] -= allocation->size;
  pthread_mutex_unlock(&lock);
  free(allocation);
  return 0;
}

// While the card is busy no event completes, so a block that another stream used stays deferred.
void fake_cuda_set_busy(int is_busy) { busy = is_busy; }

// Memory.

int cudaMalloc(void** pointer, size_t size) {
  Allocation* allocation = take_memory(size);
  if (!allocation) return cudaErrorMemoryAllocation;
  allocation->address = take_addresses(size);
  pthread_mutex_lock(&lock);
  tsearch(allocation, &allocations, by_address);
  pthread_mutex_unlock(&lock);
  *pointer = (void*)allocation->address;
  return 0;
}

int cudaFree(void* pointer) {
  if (!pointer) return 0;
  Allocation key = {.address = (uint64_t)pointer};
  pthread_mutex_lock(&lock);
  Allocation** found = tfind(&key, &allocations, by_address);
  Allocation* allocation = found ? *found : NULL;
  tdelete(&key, &allocations, by_address);
  pthread_mutex_unlock(&lock);
  return allocation ? give_back(allocation) : cudaErrorInvalidValue;
}

int cudaMemGetInfo(size_t* free_bytes, size_t* total) {
  *free_bytes = available();
  *total = capacity();
  return 0;
}

int cuMemAddressReserve(uint64_t* address, size_t size) {
  *address = take_addresses(size);
  return 0;
}

int cuMemCreate(Allocation** handle, size_t size) { return (*handle = take_memory(size)) ? 0 : DRIVER_OUT_OF_MEMORY; }
int cuMemRelease(Allocation* handle) { return give_back(handle); }

int cuMemGetAllocationGranularity(size_t* granularity) {
  *granularity = 2 << 20;
  return 0;
}

// Pinned memory is told by its address, and is never reused.
static _Alignas(4096) char pinned[256 << 20];
static _Atomic size_t pinned_used;

int cudaHostAlloc(void** pointer, size_t size) {
  size = (size + 4095) & ~(size_t)4095;
  size_t end = pinned_used += size;
  if (end > sizeof pinned) return cudaErrorMemoryAllocation;
  *pointer = pinned + end - size;
  return 0;
}

int cudaFreeHost(void* pointer) { return 0; }

int cudaMemcpy(void* to, const void* from, size_t size) {
  if (on_device(to)) return 0;
  if (on_device(from)) memset(to, 0, size);
  else memcpy(to, from, size);
  return 0;
}

int cudaMemcpyAsync(void* to, const void* from, size_t size) { return cudaMemcpy(to, from, size); }

int cudaPointerGetAttributes(struct cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = (struct cudaPointerAttributes){.type = on_device(pointer) ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered};
  if ((uintptr_t)pointer - (uintptr_t)pinned < sizeof pinned) attributes->type = cudaMemoryTypeHost;
  return 0;
}

// Devices, streams and events.

int cudaGetDeviceProperties(struct cudaDeviceProp* properties) {
  *properties = (struct cudaDeviceProp){
      .name = "Fake card", .totalGlobalMem = capacity(), .major = 8, .minor = 0, .warpSize = 32,
      .multiProcessorCount = 108, .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
      .maxBlocksPerMultiProcessor = 32, .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {INT32_MAX, 65535, 65535},
      .sharedMemPerBlock = 48 << 10, .sharedMemPerBlockOptin = 163 << 10, .sharedMemPerMultiprocessor = 164 << 10,
      .regsPerBlock = 65536, .regsPerMultiprocessor = 65536, .l2CacheSize = 40 << 20};
  return 0;
}

int cudaGetDeviceProperties_v2(struct cudaDeviceProp* properties) { return cudaGetDeviceProperties(properties); }

int cudaSetDevice(int device) {
  current_device = device;
  return 0;
}

int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -1;
  return 0;
}

int cudaStreamIsCapturing(void* stream, int* status) { return *status = cudaStreamCaptureStatusNone; }
int cudaStreamGetCaptureInfo(void* stream, int* status) { return cudaStreamIsCapturing(stream, status); }
int cudaStreamGetCaptureInfo_v2(void* stream, int* status) { return cudaStreamIsCapturing(stream, status); }
int cudaEventQuery(void) { return busy ? cudaErrorNotReady : 0; }

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return 0;
}

int cuDeviceGetAttribute(int* value) { return *value = 0; }

int cudaFuncGetAttributes(struct cudaFuncAttributes* attributes) {
  *attributes = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 80, .binaryVersion = 80};
  return 0;
}

int cudaDeviceGetAttribute(int* value, enum cudaDeviceAttr attribute) {
  *value = attribute == cudaDevAttrComputeCapabilityMajor ? 8 : attribute == cudaDevAttrComputeCapabilityMinor ? 0 : 1 << 16;
  return 0;
}

// Calls whose first argument takes their one result.
#define GIVES(name, type, value) \
  int name(type* result) {       \
    *result = (type)(value);     \
    return 0;                    \
  }
#define MAKES(name) GIVES(name, uintptr_t, next_handle += 16)
GIVES(cudaGetDeviceCount, int, setting("FAKE_CUDA_DEVICES", 1))
GIVES(cudaGetDevice, int, current_device)
GIVES(cudaDriverGetVersion, int, DRIVER_VERSION)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
GIVES(cuDeviceGet, int, 0)
GIVES(cuCtxGetCurrent, uintptr_t, 1)
GIVES(nvmlDeviceGetCount_v2, int, setting("FAKE_CUDA_DEVICES", 1))
GIVES(nvmlSystemGetCudaDriverVersion_v2, int, DRIVER_VERSION)
MAKES(cudaStreamCreateWithPriority)
MAKES(cudaEventCreateWithFlags)
MAKES(cublasCreate_v2)
MAKES(__cudaGetKernel)

// Calls that have nothing to do.
#define SUCCEEDS(name) \
  int name(void) { return 0; }
SUCCEEDS(cudaGetLastError)
SUCCEEDS(cudaPeekAtLastError)
SUCCEEDS(cudaDeviceSynchronize)
SUCCEEDS(cudaStreamSynchronize)
SUCCEEDS(cudaStreamQuery)
SUCCEEDS(cudaStreamWaitEvent)
SUCCEEDS(cudaEventRecord)
SUCCEEDS(cudaEventRecordWithFlags)
SUCCEEDS(cudaEventSynchronize)
SUCCEEDS(cudaEventDestroy)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
SUCCEEDS(cudaMemsetAsync)
SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(cudaLaunchKernel)
SUCCEEDS(cudaLaunchKernelExC)
SUCCEEDS(__cudaLaunchKernel)
SUCCEEDS(__cudaPopCallConfiguration)
SUCCEEDS(cuInit)
SUCCEEDS(cuMemMap)
SUCCEEDS(cuMemUnmap)
SUCCEEDS(cuMemSetAccess)
SUCCEEDS(cuMemAddressFree)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSgemm_v2)
SUCCEEDS(cublasSgemmEx)
SUCCEEDS(cublasSgemv_v2)
SUCCEEDS(cublasSgemmStridedBatched)
SUCCEEDS(cublasGemmEx)
SUCCEEDS(cublasGemmStridedBatchedEx)
SUCCEEDS(nvmlInit)
SUCCEEDS(nvmlInit_v2)
SUCCEEDS(nvmlShutdown)
SUCCEEDS(nvmlDeviceGetHandleByPciBusId_v2)

// The code that nvcc generates skips a launch when this does not return 0.
int __cudaPushCallConfiguration(void) { return 1; }

int nvmlDeviceGetComputeRunningProcesses(void* device, unsigned* count) { return *count = 0; }

// A recorder that the program starts inherits this library, and then finds no card to sample.
#define NOT_IN_NVML(name) \
  int name(void) { return NVML_NOT_SUPPORTED; }
NOT_IN_NVML(nvmlDeviceGetGpuFabricInfoV)
NOT_IN_NVML(nvmlDeviceGetNvLinkRemoteDeviceType)
NOT_IN_NVML(nvmlDeviceGetNvLinkRemotePciInfo_v2)
NOT_IN_NVML(nvmlDeviceGetHandleByIndex)
NOT_IN_NVML(nvmlDeviceGetHandleByIndex_v2)
NOT_IN_NVML(nvmlDeviceGetHandleByUUID)
NOT_IN_NVML(nvmlSystemGetDriverVersion)
NOT_IN_NVML(nvmlSystemGetCudaDriverVersion)

// PyTorch looks up many driver calls at once, and insists on finding even those it never makes.
static int not_supported(void) { return cudaErrorNotSupported; }

int cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long flags, int* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = (void*)not_supported;
  if (status) *status = cudaDriverEntryPointSuccess;
  return 0;
}

int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version, unsigned long long flags, int* status) {
  return cudaGetDriverEntryPoint(name, function, flags, status);
}

// Releases before 2.8 find these with dlsym instead.
#define UNSUPPORTED(name) \
  int name(void) { return not_supported(); }
UNSUPPORTED(cuGetErrorString)
UNSUPPORTED(cuMemsetD32Async)
UNSUPPORTED(cuStreamWriteValue32)
UNSUPPORTED(cuMemExportToShareableHandle)
UNSUPPORTED(cuMemImportFromShareableHandle)
