"""Fourier transforms, with SciPy on the host. They are linear.

Each is the plain sum over its `axes`, times n ** (-halves / 2) for n points of the signal. The real
transforms keep only the frequencies from 0 up along the last of the `axes`.
"""

from typing import Any

import numpy as np

from ..interpreters.core import Op
from ..ir import ArrayType, Raw, kinds
from ..ir.primitive import Rule
from ..ir.types import COMPLEXES, Axes, complex_dtype, real_dtype
from .complex import conj
from .elementwise import mul
from .rules import are_axes, replaced, require, unary
from .shape import broadcast

_NORMS = ("backward", "ortho", "forward")  # SciPy's names for 0, 1 and 2 halves going forwards


def _scipy(name: str, x: Raw, axes: Axes, halves: int, **options: Any) -> Raw:
    import scipy.fft  # takes longer than the rest of `import nabla`

    norm = _NORMS[2 - halves if name.startswith("i") else halves]
    return getattr(scipy.fft, name)(x, axes=axes, norm=norm, **options)


def _transform(name: str, type_rule: Rule, eval: Rule, transpose: Rule, **params: Any) -> Op:
    def checked(x: ArrayType, axes: Axes, halves: int, **rest: Any) -> ArrayType:
        fits = axes and are_axes(sorted(axes), len(x.shape)) and halves <= 2
        require(fits and all(x.shape[a] != 0 for a in axes), name, x, axes, halves)
        return type_rule(x, axes[-1], **rest)

    op: Op = unary(
        name,
        checked,
        eval,
        jvp=lambda out, xs, dxs, **params: op(dxs[0], **params),
        transpose=lambda ct, x, **params: [transpose(ct, x, **params)],
        params={"axes": kinds.COUNTS, "halves": kinds.COUNT, **params},
        along="axes",
        host=True,
    )
    return op


def _fft_type(x: ArrayType, last: int, inverse: bool) -> ArrayType:
    require(x.dtype in COMPLEXES, "fft", x)
    return x


def _rfft_type(x: ArrayType, last: int) -> ArrayType:
    require(x.dtype in map(real_dtype, COMPLEXES), "rfft", x)
    return ArrayType(replaced(x.shape, last, int(x.shape[last]) // 2 + 1), complex_dtype(x.dtype))


def _irfft_type(x: ArrayType, last: int, length: int) -> ArrayType:
    require(x.dtype in COMPLEXES and length and x.shape[last] == length // 2 + 1, "irfft", x)
    return ArrayType(replaced(x.shape, last, length), real_dtype(x.dtype))


def _weighted(z: Raw, axis: int, length: int, weight: float) -> Raw:
    """Weighs the frequencies that stand for their negatives too: all but 0 and length / 2."""
    weights = np.ones(z.shape[axis], z.dtype)
    weights[1 : (length + 1) // 2] = weight
    return mul(z, broadcast(weights, shape=z.shape, axes=(axis,)))


def _rfft_transpose(ct: Raw, x: Any, axes: Axes, halves: int) -> Raw:
    length = x.shape[axes[-1]]
    half = _weighted(conj(ct), axes[-1], length, 0.5)
    return irfft(half, axes=axes, halves=halves, length=length)


fft: Op = _transform(
    "fft",
    _fft_type,
    lambda x, axes, halves, inverse: _scipy("ifftn" if inverse else "fftn", x, axes, halves),
    lambda ct, x, **params: fft(ct, **params),  # its matrix is symmetric
    inverse=kinds.FLAG,
)
rfft: Op = _transform(
    "rfft", _rfft_type, lambda x, axes, halves: _scipy("rfftn", x, axes, halves), _rfft_transpose
)
irfft: Op = _transform(
    "irfft",
    _irfft_type,
    lambda x, axes, halves, length: _scipy(
        "irfftn", x, axes, halves, s=[*(x.shape[a] for a in axes[:-1]), length]
    ),
    lambda ct, x, axes, halves, length: _weighted(
        conj(rfft(ct, axes=axes, halves=halves)), axes[-1], length, 2
    ),
    length=kinds.COUNT,
)
