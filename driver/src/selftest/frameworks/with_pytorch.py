from typing import Callable

import measure
import torch


class PyTorch:
    def __init__(self) -> None:
        self.version = str(torch.__version__)
        self.counts = torch.zeros(1024, device="cuda")
        # A product of matrices loads cuBLAS, which takes memory of its own.
        square = torch.ones(256, 256, device="cuda")
        torch.mm(square, square).sum().item()

    def total(self) -> int:
        return int(max(torch.cuda.mem_get_info()[1], torch.cuda.get_device_properties(0).total_memory))

    def fits(self, size: int) -> bool:
        try:
            torch.ones(size // 4, device="cuda")[-1].item()
        except torch.cuda.OutOfMemoryError:
            return False
        torch.cuda.empty_cache()
        return True

    def step(self) -> None:
        self.counts.add_(1)

    def finish(self) -> float:
        return float(self.counts[0].item())

    def long_kernel(self, length: int) -> Callable[[], None]:
        def run() -> None:
            torch.cuda._sleep(length)
            torch.cuda.synchronize()

        return run

    def pattern(self, size: int) -> Callable[[], bool]:
        count = size // 8
        numbers = torch.arange(count, dtype=torch.int64, device="cuda")
        torch.cuda.synchronize()
        return lambda: numbers.sum().item() == count * (count - 1) // 2


if __name__ == "__main__":
    measure.main(PyTorch)
