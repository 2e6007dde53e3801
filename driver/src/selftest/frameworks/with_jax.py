import math
from typing import Callable

import jax
import jax.numpy as jnp
import measure


class Jax:
    def __init__(self) -> None:
        self.version = jax.__version__
        self.gpu = jax.devices("gpu")[0]
        self.counts = jnp.zeros(1024)
        self.add_one = jax.jit(lambda counts: counts + 1)

    def total(self) -> int:
        # JAX takes 75% of CUDA's total when it starts, and never uses more.
        return int(self.gpu.memory_stats()["bytes_limit"])

    def fits(self, size: int) -> bool:
        try:
            jnp.ones(size // 4).block_until_ready()
        except (RuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            return False
        return True

    def step(self) -> None:
        self.counts = self.add_one(self.counts)

    def finish(self) -> float:
        return float(self.counts[0])

    def long_kernel(self, length: int) -> Callable[[], None]:
        side = jnp.arange(math.isqrt(length), dtype=jnp.float32)
        # XLA makes one kernel of this, and never stores the square.
        row_sums = jax.jit(lambda side: jnp.sin(side[:, None] * side[None, :]).sum(axis=1)).lower(side).compile()
        return lambda: row_sums(side).block_until_ready()

    def pattern(self, size: int) -> Callable[[], bool]:
        count = size // 4
        ones = jnp.ones(count, dtype=jnp.int32).block_until_ready()
        return lambda: int(ones.sum()) == count


measure.main(Jax)
