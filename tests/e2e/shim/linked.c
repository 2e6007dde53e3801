/* This calls two functions that the shim defines, and one that only NVIDIA's library has. */
int puts(const char *text);
int cuGetErrorName(int status, const char **name);
int cuMemFree_v2(unsigned long address);
int cuLaunchKernel(void);

int main(int count, char **arguments) {
  const char *name = "nothing";
  if (count > 1) return cuLaunchKernel();
  /* CUDA has not been initialised. */
  if (cuMemFree_v2(1) != 3) return 1;
  cuGetErrorName(2, &name);
  puts(name);
  return 0;
}
