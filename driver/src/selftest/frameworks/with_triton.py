import measure
import triton
import triton.language as tl
from with_pytorch import PyTorch


@triton.jit
def add_one(counts: tl.tensor, size: tl.constexpr) -> None:
    elements = counts + tl.arange(0, size)
    tl.store(elements, tl.load(elements) + 1)


class Triton(PyTorch):
    """Its first launch compiles a C module and links it against libcuda."""

    def __init__(self) -> None:
        super().__init__()
        self.version = triton.__version__

    def step(self) -> None:
        add_one[(1,)](self.counts, size=len(self.counts))


measure.main(Triton)
