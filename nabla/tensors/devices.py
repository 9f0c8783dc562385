"""Naming devices, and moving tensors between them. Only asking about a GPU imports MAX."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
import threading
from collections.abc import Iterator
from typing import Any, overload

import numpy as np

from .. import ir
from ..backends import settings
from ..errors import BackendError
from ..ir import Device, DeviceArray, Raw, type_of
from ..primitives.shape import Transfer, transfer
from . import handle as h
from .tensor import Tensor

__all__ = [
    "CPU",
    "Accelerator",
    "accelerator",
    "accelerator_count",
    "cpu",
    "default_device",
    "device",
    "gpu",
    "to_device",
    "transfer_to",
]

_NAME = re.compile(r"(cpu|gpu|cuda)(?::([0-9]{1,6}))?")


class _Default(threading.local):
    spec: Device | str | None = os.environ.get("NABLA_DEFAULT_DEVICE") or None


_default = _Default()


def accelerator_count() -> int:
    """How many GPUs MAX finds on this machine.

    A Mac's own has no float64, and counts only if `NABLA_METAL` is 1. It can be named regardless.
    """
    return 0 if sys.platform == "darwin" and not settings.counts_metal() else _found()


@functools.cache
def _found() -> int:
    from ..backends.max import devices

    return devices.accelerator_count()


def _upload(array: np.ndarray, device: Device) -> DeviceArray:
    from ..backends.max import devices

    return devices.upload(array, device)


Transfer.upload = staticmethod(_upload)


def _parse(spec: Any) -> Device | None:
    kind: object
    if isinstance(spec, str) and (match := _NAME.fullmatch(spec)):
        kind, number = match[1].replace("cuda", "gpu"), int(match[2] or 0)
    elif isinstance(spec, Device):
        kind, number = spec
    elif type(spec).__module__.startswith("max.") and hasattr(spec, "id"):
        # A driver's device has a label, and a graph's reference to one has a type.
        kind = getattr(spec, "label", None) or getattr(spec, "device_type", None)
        kind, number = getattr(kind, "value", kind), spec.id
    else:
        return None
    valid = (kind == "gpu" and type(number) is int and number >= 0) or (kind, number) == ir.CPU
    return Device(str(kind), number) if valid else None


def is_device(spec: Any) -> bool:
    """Whether `spec` names a device, which need not be present; `x.to(...)` also takes dtypes."""
    return _parse(spec) is not None


def as_device(spec: Any) -> Device:
    """The device that `spec` names, which must be present."""
    found = _parse(spec)
    if found is None:
        error = ValueError if isinstance(spec, (str, Device)) else TypeError
        raise error(f'expected a device, such as "cpu", "gpu" or "cuda:1", but got {spec!r:.100}')
    if found != ir.CPU and found.id >= (count := _found()):
        have = f"only {count}, numbered from 0" if count else "no GPU"
        raise BackendError(
            f"GPU {found.id} was asked for, but MAX finds {have} on this machine. To run anywhere, "
            "use `nb.accelerator() if nb.accelerator_count() else nb.cpu()`."
        )
    return found


def current_device() -> Device:
    """Where this thread puts new tensors."""
    spec = _default.spec
    if isinstance(spec, str):
        try:
            spec = _default.spec = as_device(spec)
        except (ValueError, BackendError) as error:
            raise type(error)(f"NABLA_DEFAULT_DEVICE is {spec!r}: {error}") from None
    return spec or ir.CPU


def place(raw: Raw, device: Any = None) -> Raw:
    """Moves a value to `device`. With none, a host value goes to the default device."""
    if device is None:
        if _default.spec is None or type_of(raw).device != ir.CPU:
            return raw
        target = current_device()
    else:
        target = as_device(device)
    return raw if type_of(raw).device == target else transfer(raw, device=target)


@contextlib.contextmanager
def default_device(device: Any) -> Iterator[Device]:
    """Within the block, this thread makes its new tensors on `device`."""
    chosen, outer = as_device(device), _default.spec
    _default.spec = chosen
    try:
        yield chosen
    finally:
        _default.spec = outer


def device(device_name: Any) -> Device:
    """The device called "cpu", "gpu" or "gpu:N"; "cuda" means "gpu"."""
    return as_device(device_name)


def to_device(x: h.ArrayLike, device: Any = None) -> Tensor:
    """`x` on `device`, or on the default device. Gradients flow back to where `x` lives."""
    return h.wrap(place(h.unwrap(x), current_device() if device is None else device))


transfer_to = to_device


@overload
def cpu() -> Device: ...
@overload
def cpu(x: h.ArrayLike) -> Tensor: ...
def cpu(x: h.ArrayLike = None) -> Device | Tensor:
    """The host; or, given a tensor, that tensor on the host."""
    return ir.CPU if x is None else to_device(x, ir.CPU)


def accelerator(x: Any = None, device_id: int | None = None) -> Any:
    """A GPU, as `accelerator()` or `accelerator(1)`; or, given a tensor, that tensor on the GPU."""
    if x is None or h.scalar_kind(x) is int:
        if x is not None and device_id is not None:
            raise TypeError(f"accelerator: got two device numbers, {x} and {device_id}")
        return Accelerator((device_id or 0) if x is None else x)
    return to_device(x, Accelerator(device_id or 0))


def gpu(x: h.ArrayLike) -> Tensor:
    """`x` on the first GPU."""
    return to_device(x, Accelerator())


def CPU() -> Device:
    """The host, by the name that MAX gives it."""
    return ir.CPU


def Accelerator(id: int = 0) -> Device:
    """GPU number `id`, by the name that MAX gives it."""
    return as_device(Device("gpu", h.as_size("accelerator", id)))
