"""nabla-ml's switches, so that programs that read or set them still run.

They steer its lazy graph. Nabla computes eagerly, and so nothing here changes what it does.
"""

import contextlib
import functools
from collections.abc import Iterator

EAGER_MAX_GRAPH = VERIFY_EAGER_SHAPES = TRACING = False


def _set(name: str, value: bool) -> None:
    globals()[name] = value


@contextlib.contextmanager
def _within(name: str, value: bool) -> Iterator[None]:
    outer = globals()[name]
    _set(name, value)
    try:
        yield
    finally:
        _set(name, outer)


set_eager_max_graph = functools.partial(_set, "EAGER_MAX_GRAPH")
set_verify_eager_shapes = functools.partial(_set, "VERIFY_EAGER_SHAPES")
set_tracing = functools.partial(_set, "TRACING")
eager_max_graph_context = functools.partial(_within, "EAGER_MAX_GRAPH")
verify_eager_shapes_context = functools.partial(_within, "VERIFY_EAGER_SHAPES")
tracing_context = functools.partial(_within, "TRACING")

__all__ = [
    "EAGER_MAX_GRAPH", "TRACING", "VERIFY_EAGER_SHAPES", "eager_max_graph_context",
    "set_eager_max_graph", "set_tracing", "set_verify_eager_shapes", "tracing_context",
    "verify_eager_shapes_context",
]  # fmt: skip
