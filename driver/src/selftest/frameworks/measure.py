"""What is asked of every framework.

With a share's size in bytes as the argument, it also checks the limit. With `serve`, see that module.
"""

import json
import sys
import time
from typing import Callable, Protocol

import serve

STEPS = 2000
ROUNDS = 5


class Framework(serve.Framework, Protocol):
    version: str

    def total(self) -> int:
        """The largest figure that it gives for the memory that it can use."""

    def fits(self, size: int) -> bool:
        """Allocates and writes `size` bytes, and frees them. False means its own out-of-memory error."""

    def step(self) -> None:
        """Launches a small kernel, so that the time goes into calls to CUDA."""

    def finish(self) -> float:
        """Waits for the GPU, and returns an element to which each step has added one."""


def check_limit(framework: Framework, share: int) -> None:
    most = framework.total() * 9 // 10
    if not framework.fits(most):
        raise RuntimeError(f"90% of its total, {most} bytes, does not fit")
    if framework.fits(share):
        raise RuntimeError(f"it allocated {share} bytes beside its context, which is more than its share")


def step_microseconds(framework: Framework) -> float:
    seconds = []
    for _ in range(ROUNDS):
        started = time.perf_counter()
        for _ in range(STEPS):
            framework.step()
        counted = framework.finish()
        seconds.append(time.perf_counter() - started)
    if counted != STEPS * ROUNDS:
        raise RuntimeError(f"the GPU counted {counted} of {STEPS * ROUNDS} steps")
    return min(seconds) / STEPS * 1e6


def main(start: Callable[[], Framework]) -> None:
    try:
        framework = start()
        if sys.argv[1:] == ["serve"]:
            return serve.serve(framework)
        if len(sys.argv) > 1:
            check_limit(framework, int(sys.argv[1]))
        step = step_microseconds(framework)
        print(json.dumps({"version": framework.version, "total": framework.total(), "step_microseconds": step}))
    except Exception as error:
        # The report has one line for it, and the frameworks' messages have many.
        sys.exit(" ".join(f"{type(error).__name__}: {error}".split())[:300])
