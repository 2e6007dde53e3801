from typing import Callable

import cupy
import measure

SPIN = """extern "C" __global__ void spin(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}"""


class CuPy:
    def __init__(self) -> None:
        self.version = cupy.__version__
        self.counts = cupy.zeros(1024, dtype="float32")

    def total(self) -> int:
        return int(cupy.cuda.runtime.memGetInfo()[1])

    def fits(self, size: int) -> bool:
        try:
            cupy.zeros(size // 4, dtype="float32")
        except cupy.cuda.memory.OutOfMemoryError:
            return False
        cupy.get_default_memory_pool().free_all_blocks()
        return True

    def step(self) -> None:
        self.counts += 1

    def finish(self) -> float:
        return float(self.counts[0])

    def long_kernel(self, length: int) -> Callable[[], None]:
        spin = cupy.RawKernel(SPIN, "spin")

        def run() -> None:
            spin((1,), (1,), (cupy.int64(length),))
            cupy.cuda.runtime.deviceSynchronize()

        return run

    def pattern(self, size: int) -> Callable[[], bool]:
        count = size // 8
        numbers = cupy.arange(count, dtype="int64")
        cupy.cuda.runtime.deviceSynchronize()
        return lambda: int(numbers.sum()) == count * (count - 1) // 2


measure.main(CuPy)
