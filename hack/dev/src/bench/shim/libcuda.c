/* This libcuda's calls cost nothing, so that what is measured through it is the shim. */
#include <stdint.h>
#include <string.h>

static uint64_t last_address = 1ULL << 40;

int cuInit(unsigned flags) { return 0; }
int cuDevicePrimaryCtxRetain(uint64_t *context, int device) { *context = 1; return 0; }
int cuCtxGetCurrent(uint64_t *context) { *context = 1; return 0; }
int cuCtxGetDevice(int *device) { *device = 0; return 0; }
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, 0, 16); return 0; }
int cuMemGetInfo_v2(uint64_t *free, uint64_t *total) { *free = *total = 80ULL << 30; return 0; }
int cuMemAlloc_v2(uint64_t *address, uint64_t size) { *address = last_address += size; return 0; }
int cuMemFree_v2(uint64_t address) { return 0; }
int cuLaunchKernel(void) { return 0; }
int cuGetProcAddress(const char *name, void **function, int version, uint64_t flags) {
  *function = cuLaunchKernel;
  return 0;
}
