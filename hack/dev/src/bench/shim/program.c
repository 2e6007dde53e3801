/* This program prints how many nanoseconds a start, an allocation, a free and 1,000 launches take,
   and then the total memory that CUDA has reported. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <time.h>

/* About as many functions as the CUDA 13 runtime looks up. */
enum { LOOKUPS = 475, BLOCKS = 1000, LAUNCHES = 50000, ROUNDS = 20 };

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e9 + time.tv_nsec;
}

int main(void) {
  static uint64_t blocks[BLOCKS];
  uint64_t context, free_bytes, total;
  void *function;

  double started = now();
  void *cuda = dlopen("libcuda.so.1", RTLD_NOW);
  int (*look_up)(const char *, void **, int, uint64_t) = dlsym(cuda, "cuGetProcAddress");
  int (*retain)(uint64_t *, int) = dlsym(cuda, "cuDevicePrimaryCtxRetain");
  int (*memory_info)(uint64_t *, uint64_t *) = dlsym(cuda, "cuMemGetInfo_v2");
  int (*allocate)(uint64_t *, uint64_t) = dlsym(cuda, "cuMemAlloc_v2");
  int (*release)(uint64_t) = dlsym(cuda, "cuMemFree_v2");
  for (int i = 0; i < LOOKUPS; i++) look_up("cuLaunchKernel", &function, 13000, 0);
  int failed = retain(&context, 0) | memory_info(&free_bytes, &total) | allocate(blocks, 512);
  double start = now() - started, allocating = 0, freeing = 0, launching = 0;
  int (*launch)(void) = function;

  for (int round = 0; round < ROUNDS; round++) {
    started = now();
    for (int i = 0; i < BLOCKS; i++) failed |= allocate(blocks + i, 2 << 20);
    allocating += now() - started;
    started = now();
    for (int i = 0; i < BLOCKS; i++) failed |= release(blocks[i]);
    freeing += now() - started;
    started = now();
    for (int i = 0; i < LAUNCHES; i++) failed |= launch();
    launching += now() - started;
  }
  printf("%.0f %.0f %.0f %.0f %lu\n", start, allocating / ROUNDS / BLOCKS,
         freeing / ROUNDS / BLOCKS, launching / ROUNDS / LAUNCHES * 1000, total);
  return failed;
}
