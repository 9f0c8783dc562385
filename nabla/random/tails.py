"""The normal distribution far from its centre, where erf has run out of digits.

In float32 erf(6 / √2) is 1, so its inverse cannot place a draw between 6 and 9. Here the unknown is
the distance t from the nearer bound a, and the equation is in logarithms. With Q the mass beyond a
point and h = density / Q the hazard,

    decay(t) = -log(Q(a + t) / Q(a)) = t (a + t / 2) + log(h(a + t) / h(a)),

which is convex, has the slope h(a + t), and neither underflows nor cancels.
"""

from __future__ import annotations

import numpy as np

from ..ops import elementwise as e
from ..tensors.dtypes import DType
from ..tensors.tensor import Tensor

START = 2  # nearer to the centre than this, erf is always good enough


def _hazard(x: Tensor) -> Tensor:
    """Laplace's continued fraction, x + 1 / (x + 2 / (x + 3 / ...))."""
    h = x
    for k in range(16, 0, -1):
        h = x + k / h
    return h


def _quantile(u: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The point with the share u of the mass between a and b below it, for START <= a <= b."""
    start = _hazard(a)

    def decay(t: Tensor) -> tuple[Tensor, Tensor]:
        slope = _hazard(a + t)
        return t * (a + t / 2) + e.log(slope / start), slope

    whole, _ = decay(e.minimum(b - a, 50 / a))  # beyond that is a share under exp(-50)
    wanted = -e.log1p(u * e.expm1(-whole))
    t = 2 * wanted / (start + e.sqrt(start * start + 2 * wanted))  # exact if h rose as t does
    for _ in range(3):  # Newton's method
        found, slope = decay(t)
        t = t - (found - wanted) / slope
    return a + t


def with_tails(x: Tensor, u: Tensor, lower: Tensor, upper: Tensor, width: Tensor) -> Tensor:
    """The draws x, made anew from their uniforms u where erf's `width` has too few values in it."""
    left = upper <= -START
    a, b = e.where(left, -upper, lower), e.where(left, -lower, upper)
    coarse = (a >= START) & (width < (2**-10 if x.dtype == DType.float32 else 2**-26))
    mirrored = 1 - float(np.finfo(u.dtype).eps) - u
    a, b = e.where(coarse, a, START), e.where(coarse, b, START + 1)
    far = _quantile(e.where(left, mirrored, u), a, b)
    return e.where(coarse, e.where(left, -far, far), x)
