"""JAX's top-level names for what Nabla has under others."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..derivatives.jacobian import jacrev as jacobian
from ..ir import CPU, Device
from ..pytrees.flat import is_numeric
from ..pytrees.tree import tree_map
from ..tensors.devices import accelerator_count, current_device, to_device
from ..tensors.dtypes import _default, default_dtype
from ..tensors.handle import is_tensor
from ..transforms.abstract import eval_shape, with_zeros
from ..transforms.boundary import F, transformed
from ..transforms.compile.function import clear_caches
from ..transforms.compile.tracing import trace
from ..transforms.remat import checkpoint as remat

__all__ = ["clear_caches", "jacobian", "remat"]


def make_jaxpr(
    fun: Callable[..., Any], static_argnums: int | Iterable[int] = (), return_shape: bool = False
) -> Callable[..., Any]:
    """A function that gives `trace(fun, ...)`, in which all but arrays is static anyway."""

    @transformed(fun)
    def traced(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = with_zeros((args, kwargs))
        program = trace(fun, *args, **kwargs)
        return (program, eval_shape(fun, *args, **kwargs)) if return_shape else program

    return traced


def default_backend() -> str:
    """Where new tensors go: "cpu" or "gpu"."""
    return current_device().kind


def devices(backend: str | None = None) -> list[Device]:
    """The devices of one kind, by default that of the default device."""
    if (kind := backend or default_backend()) == "cpu":
        return [CPU]
    if kind not in ("gpu", "cuda") or not accelerator_count():
        raise RuntimeError(f"devices: this machine has no {kind!r} that Nabla can use")
    return [Device("gpu", i) for i in range(accelerator_count())]


def device_count(backend: str | None = None) -> int:
    """How many `devices` there are."""
    return len(devices(backend))


local_devices, local_device_count = devices, device_count


def device_put(x: Any, device: Any = None) -> Any:
    """The pytree with its arrays and numbers as tensors on a device."""
    return tree_map(lambda leaf: to_device(leaf, device) if is_numeric(leaf) else leaf, x)


def device_get(x: Any) -> Any:
    """The pytree with its tensors as NumPy arrays."""
    return tree_map(lambda leaf: leaf.to_numpy() if is_tensor(leaf) else leaf, x)


@contextlib.contextmanager
def enable_x64(new_val: bool = True) -> Iterator[None]:
    """A block in which the default float, and random integers, have 64 bits; or else 32."""
    outer, _default.x64 = _default.x64, bool(new_val)
    try:
        with default_dtype("float64" if new_val else "float32"):
            yield
    finally:
        _default.x64 = outer


@contextlib.contextmanager
def named_scope(name: str) -> Iterator[None]:
    """A label for XLA's profiler, which does nothing here: `nb.profile` goes by lines."""
    yield


def named_call(fun: F, *, name: str | None = None) -> F:
    """`fun` itself; see `named_scope`."""
    return fun
