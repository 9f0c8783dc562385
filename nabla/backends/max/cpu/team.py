"""Whether a call of many short kernels is shared among threads. Its results are the same anyway.

Each such kernel moves data from core to core. Where that is slow, as between the dies of one
processor or on a busy machine, a single thread is up to half again as fast. A virtual machine can
go from one state to the other within seconds, so the other way is tried now and then.
"""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_TRIES = 3  # the first refills the caches, and does not count
_LONGEST_SECONDS = 0.02  # trying a call that takes longer could be felt
_LEAST_CALLS, _PATIENCE = 200, 200  # between tries: calls, and multiples of what the last one lost


class Team:
    def __init__(self, threads: int) -> None:
        self.threads, self.other = threads, 1
        self.usual = self.tried = 0.0  # seconds
        self.countdown = _LEAST_CALLS

    def run(self, call: Callable[..., T], *args: object) -> T:
        """Times `call(threads, *args)`."""
        self.countdown = countdown = self.countdown - 1
        is_try = countdown < 0 and self.usual < _LONGEST_SECONDS
        start = time.perf_counter()
        result = call(self.other if is_try else self.threads, *args)
        elapsed = time.perf_counter() - start
        if not is_try:
            self.usual += (elapsed - self.usual) / 16
        elif countdown < -1:
            self.tried += elapsed / (_TRIES - 1)
        if countdown <= -_TRIES:
            ratio = self.tried / self.usual
            if 0 < ratio < 0.9:
                self.threads, self.other, self.usual = self.other, self.threads, self.tried
            self.tried, self.countdown = (
                0.0,
                max(_LEAST_CALLS, int(_PATIENCE * _TRIES * (ratio - 1))),
            )
        return result
