"""The running transforms, as tensor handles see them.

A value never changes, but a few calls point a handle at a new one. A handle that is older than the
innermost transform is *outer* to it: `compile` re-reads such a handle on every call and writes it
back, and every other transform refuses a write to it.
"""

from __future__ import annotations

import threading
from typing import Any

from ..ir import Raw
from .tensor import Tensor


class Clock:
    """Ticks when a transform starts. A handle remembers the time at which it was made."""

    now = 0
    lock = threading.Lock()


class Scope:
    def __init__(self, name: str, stream: Any = None, defers: bool = False) -> None:
        self.name, self.stream, self.defers = name, stream, defers

    def write(self, handle: Tensor, value: Raw) -> None:
        raise RuntimeError(
            f"cannot change a tensor in place under {self.name}, since it was made outside the "
            "function. Use x.at[...].set(...), and return the new value."
        )

    def __enter__(self) -> Any:
        with Clock.lock:
            Clock.now = self.start = Clock.now + 1
        # By id, the copies of modules' trainable parameters that the running transforms have made.
        self.parameters: dict[int, Any] = scopes.innermost.parameters if scopes.innermost else {}
        self.outer = scopes.innermost, scopes.stream, scopes.deferring
        scopes.deferring |= self.defers
        scopes.innermost, scopes.stream = self, self.stream or scopes.stream
        return self

    def __exit__(self, *_: object) -> None:
        scopes.innermost, scopes.stream, scopes.deferring = self.outer


class Scopes(threading.local):
    innermost: Scope | None = None
    stream: Any = None  # the Stream of keyless random functions; None is the global one
    deferring = False  # whether the code that is being staged, such as a branch, may never run
    capture: Any = None  # the Scope of the function that `compile` is tracing


scopes = Scopes()
