// NVML for the fake driver: it reports what that has handed out, and a fixed amount for a context.
#include <stdio.h>
#include <string.h>
#include <unistd.h>

size_t fakeUsed(void);
size_t fakeContextBytes(void);

enum { NOT_FOUND = 6 };
typedef unsigned long long u64;
typedef struct { u64 total, free, used; } Memory;
typedef struct { unsigned pid; u64 used; unsigned instances[2]; } Process;

static int card;
static u64 used(void) { return fakeUsed() + fakeContextBytes(); }

int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *version, unsigned size) { snprintf(version, size, "550.0"); return 0; }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = 12040; return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 1; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, int **device) { *device = &card; return index ? NOT_FOUND : 0; }

int nvmlDeviceGetHandleByUUID(const char *uuid, int **device) {
  *device = &card;
  return strcmp(uuid, "GPU-00010203-0405-0607-0809-0a0b0c0d0e0f") ? NOT_FOUND : 0;
}

int nvmlDeviceGetName(int *device, char *name, unsigned size) {
  snprintf(name, size, "Fake Card");
  return device == &card ? 0 : NOT_FOUND;
}

int nvmlDeviceGetMemoryInfo(int *device, Memory *memory) {
  const u64 total = 8ULL << 30;
  *memory = (Memory){total, total - used(), used()};
  return device == &card ? 0 : NOT_FOUND;
}

int nvmlDeviceGetComputeRunningProcesses_v3(int *device, unsigned *count, Process *processes) {
  *count = fakeContextBytes() > 0;
  if (*count) processes[0] = (Process){.pid = (unsigned)getpid(), .used = used()};
  return device == &card ? 0 : NOT_FOUND;
}
