"""This module stands in for CuPy in the hardware check's test.

Its memory comes from libcuda, and its arithmetic is Python's.
"""

from ctypes import CDLL, CFUNCTYPE, byref, c_int, c_uint64, c_void_p
from types import SimpleNamespace

__version__ = "stand-in"

driver, context, address = CDLL("libcuda.so.1"), c_uint64(), c_void_p()
driver.cuInit(0)
driver.cuDevicePrimaryCtxRetain(byref(context), 0)
driver.cuCtxSetCurrent(context)
driver.cuGetProcAddress(b"cuMemAlloc", byref(address), 12000, c_uint64(0))
allocate = CFUNCTYPE(c_int, c_void_p, c_uint64)(address.value)


class zeros:
    def __init__(self, count, dtype):
        self.address, self.value = c_uint64(), 0
        if allocate(byref(self.address), count * 4):
            raise MemoryError

    def __iadd__(self, number):
        self.value += number
        return self

    def __getitem__(self, _):
        return self.value

    def __del__(self):
        driver.cuMemFree_v2(self.address)


class arange(zeros):
    def __init__(self, count, dtype):
        super().__init__(count * 2, dtype)
        self.count = count

    def sum(self):
        launch(1)
        driver.cuCtxSynchronize()
        return self.count * (self.count - 1) // 2


int64 = int


def launch(microseconds):
    if driver.cuLaunchKernel(None, microseconds, 1, 1, 1, 1, 1, 0, None, None, None):
        raise RuntimeError("the launch failed")


def RawKernel(code, name):
    return lambda grid, block, arguments: launch(arguments[0] // 1000)


def memory_info():
    free, total = c_uint64(), c_uint64()
    driver.cuMemGetInfo_v2(byref(free), byref(total))
    return free.value, total.value


def get_default_memory_pool():
    return SimpleNamespace(free_all_blocks=lambda: None)


cuda = SimpleNamespace(
    runtime=SimpleNamespace(memGetInfo=memory_info, deviceSynchronize=driver.cuCtxSynchronize),
    memory=SimpleNamespace(OutOfMemoryError=MemoryError),
)
