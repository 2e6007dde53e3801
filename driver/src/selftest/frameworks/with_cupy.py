import cupy
import measure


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


measure.main(CuPy)
