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


measure.main(Jax)
