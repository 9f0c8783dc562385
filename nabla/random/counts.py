"""Draws of counts. They work in float64, since log(k!) cancels in float32 from k ≈ 1e4."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..ops import elementwise as e
from ..ops.creation import asarray, zeros_like
from ..ops.shaping import broadcast_to, flip, moveaxis
from ..ops.special import constant
from ..ops.statistics import cumsum
from ..tensors.dtypes import DType, as_dtype, default_float
from ..tensors.handle import ArrayLike, broadcast_shapes, tensor_of
from ..tensors.tensor import Tensor
from ..transforms.control.loops import scan, while_loop
from .continuous import float_dtype, uniform
from .draws import Draw
from .keys import split

_F64 = DType.float64


def _uniform(key: Tensor, fine: Tensor, dtype: np.dtype) -> Tensor:
    """JAX's uniforms of this dtype, but float64's where the result needs more than 23 bits."""
    u = uniform(key, fine._shape, _F64)
    return u if dtype == _F64 else e.where(fine, u, uniform(key, fine._shape, DType.float32))


def _integers(draw: Draw, counts: Tensor, dtype: Any) -> Tensor:
    dtype = DType.int32 if dtype is None else as_dtype(dtype, draw.name)
    if dtype.kind not in "iu":
        raise TypeError(f"{draw.name}: the dtype must be an integer, but is {dtype}")
    draw.refuse(
        counts >= np.iinfo(dtype).max + 1.0, f"a draw does not fit {dtype}; widen the dtype"
    )
    return counts.astype(dtype)


def _by_rejection(
    key: Tensor, fine: Tensor, dtype: np.dtype, propose: Callable[[Tensor, Tensor], Any]
) -> Tensor:
    """Hörmann's loop. `propose(u, v)` gives counts, and whether each is accepted."""

    def step(state: Any) -> Any:
        key, for_u, for_v = split(state[0], 3)
        k, accepted = propose(_uniform(for_u, fine, dtype) - 0.5, _uniform(for_v, fine, dtype))
        return key, e.where(accepted, k, state[1]), accepted | state[2]

    start = key, zeros_like(fine, dtype=_F64), zeros_like(fine)
    return while_loop(lambda state: ~state[2].all(), step, start)[1]


def _by_waiting(key: Tensor, total: Tensor, wait: Callable[[Tensor], Any]) -> Tensor:
    """How many waits fit within `total`. `wait(key)` gives the next key and the waits."""

    def step(state: Any) -> Any:
        key, time = wait(state[0])
        return key, state[1] + time, state[2] + (state[1] + time <= total)

    start = key, zeros_like(total), zeros_like(total)
    return while_loop(lambda state: (state[1] < total).any(), step, start)[2]


def poisson(key: ArrayLike, lam: ArrayLike, shape: Any = None, dtype: Any = None) -> Tensor:
    """Counts with the mean `lam`, which may be up to 1e12."""
    draw = Draw("poisson", key, shape, _F64)
    lam = constant(*draw.parameters(lam))
    draw.refuse(~((lam >= 0) & (lam <= 1e12)), "lam must be from 0 to 1e12")
    small, fine = lam < 10, (lam > 1e6) | (lam < 1e-4)
    mean = e.where(small, 1e5, lam)
    b = 0.931 + 2.53 * e.sqrt(mean)
    a = 0.02483 * b - 0.059

    def propose(u: Tensor, v: Tensor) -> Any:
        edge = 0.5 - abs(u)
        k = e.floor((2 * a / edge + b) * u + mean + 0.43)
        hat = e.log(v * (1.1239 + 1.1328 / (b - 3.4)) / (a / edge**2 + b))
        under = hat <= k * e.log(mean) - mean - e.lgamma(k + 1)
        sure = (edge >= 0.07) & (v <= 0.9277 - 3.6224 / (b - 2))
        return k, sure | (under & (k >= 0) & ((edge >= 0.013) | (v <= edge)))

    def wait(key: Tensor) -> Any:
        key, used = split(key)
        return key, -e.log(_uniform(used, fine, DType.float32))

    few = _by_waiting(draw.key, e.where(small, lam, 0), wait)
    many = _by_rejection(draw.key, fine, DType.float32, propose)
    return _integers(draw, e.where(small, few, many), dtype)


def _binomial(key: Tensor, n: Tensor, chance: Tensor) -> Tensor:
    p = e.minimum(chance, 1 - chance)
    small, fine = n * p <= 10, (n * p > 1e6) | (n * p < 1e-4)
    count, q = e.where(small, 1e4, n), e.where(small, 0.5, p)
    width, mode = e.sqrt(count * q * (1 - q)), e.floor((count + 1) * q)
    b = 1.15 + 2.53 * width
    a = 0.0248 * b + 0.01 * q - 0.0873
    log_mass = lambda k: k * (e.log(q) - e.log1p(-q)) - e.lgamma(k + 1) - e.lgamma(count - k + 1)
    peak = log_mass(mode)

    def propose(u: Tensor, v: Tensor) -> Any:
        edge = 0.5 - abs(u)
        k = e.floor((2 * a / edge + b) * u + count * q + 0.5)
        under = e.log(v * (2.83 + 5.1 / b) * width / (a / edge**2 + b)) <= log_mass(k) - peak
        sure = (edge >= 0.07) & (v <= 0.92 - 4.2 / b)
        return k, sure | (under & (k >= 0) & (k <= count))

    def wait(key: Tensor) -> Any:
        used, key = split(key)
        trials = e.log(_uniform(used, fine, default_float())) / e.log1p(-p)
        return key, e.where(p > 0, e.ceil(trials), math.inf)

    few = _by_waiting(key, e.where(small, n, 0), wait)
    k = e.where(small, few, _by_rejection(key, fine, default_float(), propose))
    return e.where(chance < 0.5, k, n - k)


def _trials(draw: Draw, n: Tensor) -> Tensor:
    draw.refuse(~((n >= 0) & (n <= 1e12)), "n must be from 0 to 1e12")
    return e.floor(constant(n))


def binomial(
    key: ArrayLike, n: ArrayLike, p: ArrayLike, shape: Any = None, dtype: Any = None
) -> Tensor:
    """The successes in `n` trials of the chance `p`, as floats."""
    draw = Draw("binomial", key, shape, _F64)
    n, p = draw.parameters(n, p)
    draw.refuse(~((p >= 0) & (p <= 1)), "p must be from 0 to 1")
    return _binomial(draw.key, _trials(draw, n), constant(p)).astype(float_dtype(draw.name, dtype))


def multinomial(
    key: ArrayLike,
    n: ArrayLike,
    p: ArrayLike,
    *,
    shape: Any = None,
    dtype: Any = None,
    unroll: Any = 1,
) -> Tensor:
    """How often each outcome, along the last axis of `p`, comes in `n` trials, as floats.

    `shape` includes that axis. `unroll` is a hint to JAX's compiler, and has no effect.
    """
    draw = Draw("multinomial", key, shape, _F64)
    if not tensor_of(p).ndim:
        raise ValueError("multinomial: p must have at least one axis, but is a scalar")
    n, p = asarray(n, _F64), asarray(p, _F64)
    shape = broadcast_shapes(draw.name, (*n._shape, 1), p._shape)
    p = moveaxis(constant(*draw.parameters(broadcast_to(p, shape))), -1, 0)
    left = flip(cumsum(flip(p, 0), 0), 0)
    valid = (p >= 0).all(0) & (left[0] > 0) & e.isfinite(left[0])
    draw.refuse(~valid, "p must be finite, not negative and not all zero")

    def share(n: Tensor, row: Any) -> Any:
        count = _binomial(row[0], n, row[1])
        return n - count, count

    rows = split(draw.key, p._shape[0]), e.where(left > 0, p / left, 0)
    _, counts = scan(share, broadcast_to(_trials(draw, n), p._shape[1:]), rows)
    return moveaxis(counts, 0, -1).astype(float_dtype(draw.name, dtype))


def geometric(key: ArrayLike, p: ArrayLike, shape: Any = None, dtype: Any = None) -> Tensor:
    """The number of trials of the chance `p` up to and including the first success."""
    draw = Draw("geometric", key, shape, _F64)
    p = constant(*draw.parameters(p))
    draw.refuse(~((p > 0) & (p <= 1)), "p must be above 0 and at most 1")
    u = _uniform(draw.key, p < 1e-4, default_float())
    u = e.where(u == 0, 2.0**-24, u)
    return _integers(draw, e.floor(e.log(u) / e.log1p(-p)) + 1, dtype)
