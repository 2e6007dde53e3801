"""Does on the GPU what each line of its input says, and answers with a line of JSON when that is done."""

from __future__ import annotations

import json
import sys
import time
from typing import Callable, Protocol

PIECE_SECONDS = 0.25


class Framework(Protocol):
    def long_kernel(self, length: int) -> Callable[[], None]:
        """Returns a function that launches one kernel and waits for it. Its time is proportional to `length`."""

    def pattern(self, size: int) -> Callable[[], bool]:
        """Fills `size` bytes. Returns a function that says whether they still hold the same."""


def seconds_for(run: Callable[[], None]) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def length_per_second(framework: Framework) -> float:
    length = 1 << 20
    while True:
        run = framework.long_kernel(length)
        # The first launch also loads the kernel.
        seconds = min(seconds_for(run), seconds_for(run))
        if seconds > 0.05:
            return length / seconds
        length *= 4


def work_half_the_time(run: Callable[[], None], seconds: float) -> float:
    busy = 0.0
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        busy += seconds_for(run)
        time.sleep(PIECE_SECONDS)
    return busy


def serve(framework: Framework) -> None:
    speed = length_per_second(framework)
    piece = framework.long_kernel(int(speed * PIECE_SECONDS))
    checks: list[Callable[[], bool]] = []
    print(json.dumps(None), flush=True)
    for line in sys.stdin:
        request, amount = line.split()
        answer: float | bool | None = None
        if request == "rest":
            time.sleep(float(amount))
            answer = 0.0
        elif request == "work-half":
            answer = work_half_the_time(piece, float(amount))
        elif request == "one-kernel":
            answer = seconds_for(framework.long_kernel(int(speed * float(amount))))
        elif request == "fill":
            checks.append(framework.pattern(int(amount)))
        else:
            answer = checks[int(amount)]()
        print(json.dumps(answer), flush=True)
