"""JAX's `config.update`, and nabla-ml's switches.

The latter steer its lazy graph. Nabla computes eagerly, and so they change nothing.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from . import debug
from .interpreters.core import state
from .tensors import devices, dtypes
from .transforms.compile import function

EAGER_MAX_GRAPH = VERIFY_EAGER_SHAPES = TRACING = False

# These say how XLA should compile, or how JAX should report.
_HINTS = """jax_default_matmul_precision jax_compilation_cache_dir jax_traceback_filtering
    jax_check_tracer_leaks jax_log_compiles""".split()


def update(name: str, value: Any) -> None:
    """Sets one of JAX's options for the whole process.

    "jax_enable_x64" makes float64 the default float, and draws integers in 64 bits.
    "jax_debug_nans" and "jax_disable_jit" do what `debug.nans` and `disable_jit` do in a block.
    "jax_platforms" takes "cpu". Those that only tune XLA's compiler or JAX's reports, such as
    "jax_default_matmul_precision", are accepted.
    """
    if name == "jax_enable_x64":
        _everywhere(dtypes._default, "dtype", dtypes.as_dtype("float64" if value else "float32"))
        _everywhere(dtypes._default, "x64", bool(value))
    elif name == "jax_debug_nans":
        _everywhere(state, "observer", debug._watch if value else None)
    elif name == "jax_disable_jit":
        _everywhere(function._switch, "off", bool(value))
    elif name in ("jax_platforms", "jax_platform_name") and value == "cpu":
        _everywhere(devices._default, "spec", None)
    elif name not in _HINTS:
        raise ValueError(f"config.update: Nabla has no option {name!r} that can be {value!r}")


def _everywhere(local: Any, name: str, value: Any) -> None:
    """Sets a thread-local setting here, and for every thread that has not set its own."""
    setattr(type(local), name, staticmethod(value) if callable(value) else value)
    vars(local).pop(name, None)


def __getattr__(name: str) -> bool:
    if name in ("jax_enable_x64", "x64_enabled"):
        return dtypes.default_float() == dtypes.DType.float64
    raise AttributeError(f"module 'nabla.config' has no attribute {name!r}")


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
    "update", "verify_eager_shapes_context",
]  # fmt: skip
