"""An array as a heat map, and a sparse matrix as its pattern."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from ..derivatives.sparse import SparseMatrix
from ..errors import ConcretizationError, EscapedTracerError
from ..tensors.handle import is_tensor, printable, value_of
from .markup import Color, counted, faint, fold, line, picture, text

MAX_ROWS, MAX_COLUMNS, EDGE = 16, 12, 4  # a larger table keeps EDGE entries at each end
MAX_PIXELS = 128  # along each side of a picture
MAX_READ = 1 << 22  # elements; a larger matrix is sampled
MAX_SLICES = 3
LEVELS = 15  # shades for each sign
RED, BLUE, NOT_FINITE = (235, 80, 50), (45, 125, 245), (190, 70, 220, 255)
PALETTE: list[Color] = [
    *((*BLUE, 255 * k // LEVELS) for k in range(LEVELS, 0, -1)),
    *((*RED, 255 * k // LEVELS) for k in range(LEVELS + 1)),
    NOT_FINITE,
]


def values_of(x: Any) -> np.ndarray | None:
    """The values on the host, or None while they are being traced."""
    try:
        return value_of(x, "display") if is_tensor(x) else np.asarray(x)
    except (ConcretizationError, EscapedTracerError):
        return None


def number(x: np.generic) -> str:
    if x.dtype.kind == "c":
        return f"{x.item():.4g}"
    return str(x) if x.dtype.kind in "biu" else f"{float(x):.4g}"


def _shades(values: np.ndarray, scale: float) -> np.ndarray:
    """Indices into PALETTE. Only zero is left blank."""
    values = values.astype(np.float64)
    finite = np.isfinite(values)
    values = np.where(finite, values, 0)
    depth = np.clip(np.ceil(np.abs(values) / (scale or 1) * LEVELS), 1, LEVELS)
    return np.where(finite, LEVELS + np.sign(values) * depth, len(PALETTE) - 1).astype(int)


def _block(size: int) -> int:
    return max(1, math.ceil(size / MAX_PIXELS))


def _pooled(matrix: np.ndarray) -> np.ndarray:
    """The entry of largest magnitude in each block, so that a lone spike or NaN stays visible."""
    low = high = matrix
    for axis in (1, 0):
        starts = np.arange(0, matrix.shape[axis], _block(matrix.shape[axis]))
        low, high = np.minimum.reduceat(low, starts, axis), np.maximum.reduceat(high, starts, axis)
    low, high = low.astype(np.float64), high.astype(np.float64)
    return np.where(-low > high, low, high)


def _sample(matrix: np.ndarray) -> np.ndarray:
    """At most MAX_READ elements, evenly spaced. Equal steps keep a square matrix's diagonal."""
    short = min(*matrix.shape, math.isqrt(MAX_READ))
    kept = (short, MAX_READ // short)[:: 1 if matrix.shape[0] <= matrix.shape[1] else -1]
    rows, columns = (math.ceil(n / k) for n, k in zip(matrix.shape, kept))
    return printable(matrix[::rows, ::columns])


def _table(matrix: np.ndarray, scale: float, is_vector: bool) -> str:
    def ends(size: int, limit: int) -> list[int | None]:
        return [*range(size)] if size <= limit else [*range(EDGE), None, *range(size - EDGE, size)]

    def cell(content: str, style: str = "opacity:0.6") -> str:
        return f'<td style="padding:2px 6px;text-align:right;{style}">{content}</td>'

    def entry(i: int | None, j: int | None) -> str:
        if i is None or j is None:
            return cell("…")
        *rgb, alpha = PALETTE[_shades(np.asarray(matrix[i, j]), scale)]
        color = ",".join([*map(str, rgb), f"{0.6 * alpha / 255:.2f}"])  # pale enough for text
        return cell(number(matrix[i, j]), f"background-color:rgba({color})")

    index = lambda i: cell("" if i is None else str(i))
    label = lambda i: "" if is_vector else index(i)
    columns = ends(matrix.shape[1], MAX_COLUMNS)
    rows = [label(None) + "".join(map(index, columns))]
    for i in ends(matrix.shape[0], MAX_ROWS):
        rows.append(label(i) + "".join(entry(i, j) for j in columns))
    body = "".join(f'<tr style="background:none">{cells}</tr>' for cells in rows)
    style = "border-collapse:collapse;margin:4px 0;width:auto;font:inherit;color:inherit"
    return f'<table style="{style}">{body}</table>'


def _heat_map(array: np.ndarray) -> str:
    matrix = np.atleast_2d(array)
    sample = _sample(matrix)
    finite = sample[np.isfinite(sample)]
    low, high = (finite.min(), finite.max()) if finite.size else (np.int8(0), np.int8(0))
    scale = max(-float(low), float(high))
    table = _table(matrix, scale, array.ndim == 1)
    if matrix.shape[0] <= MAX_ROWS and matrix.shape[1] <= MAX_COLUMNS:
        return table
    notes = [f"from {number(low)} to {number(high)}"] if finite.size else []
    if finite.size < sample.size:
        notes.append(f"{sample.size - finite.size:,} NaN or infinite")
    if sample.size < matrix.size:
        notes.append(f"in a sample of {sample.size:,}")
    if max(sample.shape) > MAX_PIXELS:
        notes.append("each pixel is its block's largest magnitude")
    image = picture(_shades(_pooled(sample), scale), PALETTE, "heat map", matrix.shape)
    return image + line(faint(", ".join(notes))) + fold(faint("values"), table)


def array_view(array: np.ndarray) -> str:
    """Heat maps of the first matrices along the last two axes, each on a scale of its own."""
    if array.dtype.kind == "c":
        halves = {"real part": array.real, "imaginary part": array.imag}
        return "".join(line(faint(name)) + array_view(x) for name, x in halves.items())
    if array.ndim <= 2:
        return _heat_map(array)
    parts, count = [], math.prod(array.shape[:-2])
    for index in itertools.islice(
        itertools.product(*(range(min(n, MAX_SLICES)) for n in array.shape[:-2])), MAX_SLICES
    ):
        parts += [
            line(faint(text(f"[{', '.join(map(str, index))}, :, :]"))),
            _heat_map(array[index]),
        ]
    if count > MAX_SLICES:
        parts.append(line(faint(f"… and {counted(count - MAX_SLICES, 'more slice')}")))
    return "".join(parts)


def pattern_view(matrix: SparseMatrix) -> str:
    """Where entries are stored, whatever their values. The dense matrix is never built."""
    down, across = map(_block, matrix.shape)
    codes = np.zeros((math.ceil(matrix.shape[0] / down), math.ceil(matrix.shape[1] / across)), bool)
    codes[matrix.rows // down, matrix.columns // across] = True
    image = picture(codes, [(0, 0, 0, 0), (*BLUE, 255)], "sparsity pattern", matrix.shape)
    note = f"each pixel is a block of {down} × {across}"
    return image + (line(faint(note)) if down * across > 1 else "")
