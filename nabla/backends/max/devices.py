"""Accelerators, and the copies between their memory and the host's."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nabla.backends.max import runtime
from nabla.errors import BackendError
from nabla.ir import CPU, ArrayType, Device, DeviceArray, Raw, type_of
from nabla.ir.types import COMPLEXES, real_dtype
from nabla.passes.pairs import interleaved_type

__all__ = ["MaxArray", "accelerator_count", "download", "upload"]


def accelerator_count() -> int:
    try:
        return int(runtime.driver.accelerator_count())
    except Exception as error:
        raise BackendError(f"MAX could not count the accelerators: {error}") from error


def require(device: Device) -> None:
    if device != CPU and not 0 <= device.id < (count := accelerator_count()):
        raise BackendError(f"{device} was asked for, but MAX finds {count} GPUs on this machine")


class MaxArray(DeviceArray):
    """A MAX buffer on a GPU. That of a complex array holds its parts, along a last axis."""

    def to_host(self) -> np.ndarray:
        return from_pairs(from_buffer(self.buffer, real_dtype(self.dtype)), self.dtype)

    def wait(self) -> None:
        self.buffer.device.synchronize()

    @classmethod
    def from_host(cls, array: np.ndarray, device: Device) -> DeviceArray:
        return upload(array, device)


def upload(array: Raw, device: Device) -> DeviceArray:
    require(device)
    return MaxArray(to_buffer(as_pairs(array), device), ArrayType(array.shape, array.dtype, device))


def as_pairs(x: Raw) -> Raw:
    """A complex array's memory as a real one with a last axis of two. Any other stays as it is."""
    if x.dtype not in COMPLEXES:
        return x
    if isinstance(x, DeviceArray):
        return MaxArray(x.buffer, interleaved_type(x.type))
    return np.asarray(x)[..., None].view(real_dtype(x.dtype))


def from_pairs(x: Raw, dtype: np.dtype) -> Raw:
    """Undoes `as_pairs`, for a contiguous array."""
    if dtype not in COMPLEXES:
        return x
    if isinstance(x, DeviceArray):
        return MaxArray(x.buffer, ArrayType(x.shape[:-1], dtype, x.type.device))
    return x.view(dtype).reshape(x.shape[:-1])


def download(x: Raw) -> np.ndarray:
    return x.to_host() if isinstance(x, DeviceArray) else np.asarray(x)


def moved(x: Raw, device: Device) -> Raw:
    if type_of(x).device == device:
        return x
    return download(x) if device == CPU else upload(x, device)


def empty(array_type: ArrayType) -> DeviceArray:
    with runtime.reporting(f"allocate {array_type}"):
        return MaxArray(_allocate(*array_type), array_type)


def set_row(stack: DeviceArray, i: int, row: Raw) -> None:
    """Overwrites `stack[i]`, in an array that nobody else holds yet."""
    if size := math.prod(row.shape):
        source = to_buffer(row, stack.type.device)
        with runtime.reporting("copy on a device"):
            flat = stack.buffer.view(source.dtype, (stack.shape[0] * size,))
            flat[i * size : (i + 1) * size].inplace_copy_from(source.view(source.dtype, (size,)))
            source.device.synchronize()  # the copy is queued, and does not keep `source` alive


def architecture(device: Device) -> tuple[str, str]:
    require(device)
    with runtime.reporting(f"query {device}"):
        return runtime.handle(device).api, runtime.handle(device).architecture_name


def _allocate(shape: tuple[int, ...], dtype: np.dtype, device: Device) -> Any:
    return runtime.driver.Buffer(runtime.DType[dtype.name], shape, runtime.handle(device))


def to_buffer(x: Raw, device: Device) -> Any:
    """A MAX buffer on `device` with the value of `x`.

    A host array is always copied, since MAX's kernels assume its own alignment. Both ways it goes
    as bytes, since DLPack would not carry bfloat16.
    """
    if isinstance(x, DeviceArray) and x.type.device == device:
        return x.buffer
    array = download(x)
    with runtime.reporting(f"copy an array to {device}"):
        if not array.size:
            return _allocate(array.shape, array.dtype, device)
        raw = runtime.driver.Buffer.from_dlpack(array.ravel().view(np.uint8))
        copy = raw.view(runtime.DType[array.dtype.name], array.shape).copy(runtime.handle(device))
        copy.device.synchronize()
        return copy


def from_buffer(buffer: Any, dtype: np.dtype) -> np.ndarray:
    """A fresh array with the value of a MAX buffer on any device."""
    if 0 in buffer.shape:
        return np.empty(buffer.shape, dtype)
    with runtime.reporting("copy an array to the host"):
        on_host = buffer if buffer.is_host else buffer.to(runtime.handle(CPU))
        buffer.device.synchronize()
        raw = on_host.view(runtime.DType.uint8, (buffer.num_elements * dtype.itemsize,))
        return np.ndarray(buffer.shape, dtype, np.from_dlpack(raw)).copy()
