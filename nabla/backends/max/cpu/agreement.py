"""The check that a compiled loop must pass before it serves: it gives the interpreter's bits."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Mapping

import numpy as np

from nabla.backends.max.cpu import source
from nabla.backends.max.cpu.loops import Nest
from nabla.backends.max.cpu.tiles import SCRATCH_BYTES, table_for
from nabla.backends.max.sizes import Bindings, evaluate
from nabla.ir import is_float

_KERNEL = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)
_ROWS, _COLUMNS = 3, 256


def holds(loop: source.Source, bindings: Bindings, steps: Mapping[str, int], compiled: int) -> bool:
    """Runs both forms on random values, over a corner of the loop. All NaNs count as equal."""
    corner = source.write(_corner(loop.nest, bindings))
    nest, table = corner.nest.sized(bindings), table_for(corner, bindings, steps)
    extent = math.prod(evaluate(n, bindings) for n in corner.counts)
    scratch, results = np.empty(SCRATCH_BYTES, np.uint8), []
    for kernel in (steps["interpret"], compiled):
        random = np.random.default_rng(0)
        arrays = [_array(nest, j, random) for j in range(len(nest.arrays))]
        starts = [x.ctypes.data * a.in_memory for x, a in zip(arrays, nest.arrays)]
        args = np.array([table.address, *starts], np.int64)
        _KERNEL(kernel)(args.ctypes.data, 0, extent, scratch.ctypes.data)
        results.append([*map(_bits, arrays)])
    return results[0] == results[1]


def _bits(x: np.ndarray) -> bytes:
    return (np.where(x != x, x.dtype.type(math.nan), x) if is_float(x.dtype) else x).tobytes()


def _corner(nest: Nest, bindings: Bindings) -> Nest:
    """The same kernel's Nest for a few elements of each axis."""
    axes = []
    for i, axis in enumerate(nest.axes):
        if not axis.literal:
            size = evaluate(axis.size, bindings)
            most = _COLUMNS + size % nest.lanes if i == nest.vector else _ROWS
            axis = axis._replace(size=min(size, most))
        axes.append(axis)
    return nest._replace(axes=tuple(axes))


def _array(nest: Nest, j: int, random: np.random.Generator) -> np.ndarray:
    dtype, total = nest.arrays[j].dtype, nest.total
    runs = [(axis.size, axis.strides[j]) for axis in nest.axes if axis.strides[j]]
    if total and j == total.array:
        runs.append((total.parts, total.part_stride))
    reaches = [max(size - 1, 0) * stride for size, stride in runs]
    memory = np.zeros(sum(map(abs, reaches)) + 1, dtype)  # only the pages that are used cost
    shape, strides = [size for size, _ in runs], [s * dtype.itemsize for _, s in runs]
    start = -sum(reach for reach in reaches if reach < 0) * dtype.itemsize
    array = np.ndarray(shape, dtype, memory, start, strides)
    array[...] = random.normal(0.5, 1, shape) if is_float(dtype) else random.integers(0, 9, shape)
    return array
