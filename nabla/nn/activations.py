"""The activations of `jax.nn`, with its defaults. 16-bit inputs are computed in float32.

Values and slopes keep their digits in the tails. `nb.sigmoid`, `nb.tanh`, `nb.softmax` and
`nb.log_softmax` are quicker, but take their slopes from 1 - y, which is 0 once y rounds to 1.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

from ..ops import elementwise as e
from ..ops import special
from ..ops.creation import asarray
from ..ops.reduction import accumulating, mask_for
from ..tensors.handle import ArrayLike, as_axes, as_axis
from ..tensors.tensor import Tensor
from .moments import inverse_root, tamed

F = TypeVar("F", bound=Callable[..., Tensor])


def _in_32_bits(function: F) -> F:
    @functools.wraps(function)
    def widened(x: ArrayLike, *args: Any, **kwargs: Any) -> Tensor:
        x, dtype = accumulating(function.__name__, x)
        return function(x, *args, **kwargs).astype(dtype)

    return widened  # type: ignore[return-value]


def identity(x: ArrayLike) -> Tensor:
    """x."""
    return asarray(x)


def gelu(x: ArrayLike, approximate: bool = True) -> Tensor:
    """x Φ(x), by default in its tanh form. `nb.gelu` and `GELU` default to the exact one."""
    return special.gelu(x, approximate)


@_in_32_bits
def sigmoid(x: ArrayLike) -> Tensor:
    """1 / (1 + exp(-x))."""
    small = e.sigmoid(-abs(x))
    return e.where(x < 0, small, 1 - small)


@_in_32_bits
def tanh(x: ArrayLike) -> Tensor:
    """The hyperbolic tangent."""
    far = e.sign(x) * (1 - 2 * e.sigmoid(-2 * abs(x)))
    return e.where(abs(x) < 1, e.tanh(x), far)


def softmax(x: ArrayLike, axis: Any = -1, where: ArrayLike = None) -> Tensor:
    """exp(x) / sum(exp(x)). Elements that are -inf, or outside `where`, give 0."""
    # With a sloped peak, the largest element's derivative is minus the sum of the others'.
    shifted, axes, dtype = special.below_peak("softmax", x, axis, where, sloped=True)
    return special.softmax(shifted, axes, where=where).astype(dtype)


def log_softmax(x: ArrayLike, axis: Any = -1, where: ArrayLike = None) -> Tensor:
    """log(softmax(x)). Elements outside `where` give -inf."""
    shifted, axes, dtype = special.below_peak("log_softmax", x, axis, where, sloped=True)
    # The peak's own 1 is kept out of the sum, or [20, 0] would give log(1 + 2e-9) = 0.
    tops = (shifted == 0).astype(shifted.dtype)
    rest = (e.exp(shifted) - tops).sum(axes, keepdims=True) + (tops.sum(axes, keepdims=True) - 1)
    out = shifted - e.log1p(rest)
    return (out if where is None else e.where(where, out, -math.inf)).astype(dtype)


@_in_32_bits
def logmeanexp(
    x: ArrayLike, axis: Any = None, where: ArrayLike = None, keepdims: bool = False
) -> Tensor:
    """log(mean(exp(x))), without overflow."""
    counted = mask_for("logmeanexp", x, True if where is None else where)
    count = counted.sum(axis, keepdims=keepdims).astype(x.dtype)
    return special.logsumexp(x, axis, keepdims=keepdims, where=where) - e.log(count)


@_in_32_bits
def log1mexp(x: ArrayLike) -> Tensor:
    """log(1 - exp(-x)), for x ≥ 0."""
    return e.where(x < math.log(2), e.log(-e.expm1(-x)), e.log1p(-e.exp(-x)))


@_in_32_bits
def elu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Tensor:
    """x above zero, and alpha (exp(x) - 1) elsewhere."""
    return e.where(x > 0, x, e.expm1(e.where(x > 0, 0, x)) * alpha)


@_in_32_bits
def celu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Tensor:
    """x above zero, and alpha (exp(x / alpha) - 1) elsewhere."""
    return e.where(x > 0, x, e.expm1(e.where(x > 0, 0, x) / alpha) * alpha)


@_in_32_bits
def selu(x: ArrayLike) -> Tensor:
    """1.0507 elu(x, 1.6733), which keeps a mean of 0 and a variance of 1."""
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


@_in_32_bits
def leaky_relu(x: ArrayLike, negative_slope: ArrayLike = 0.01) -> Tensor:
    """x from zero up, and negative_slope x below."""
    return e.where(x >= 0, x, x * negative_slope)


def relu6(x: ArrayLike) -> Tensor:
    """x within [0, 6]. Its slope is 0 at both ends."""
    return e.where(e.greater_equal(x, 6), 6, e.relu(x))


def hard_tanh(x: ArrayLike) -> Tensor:
    """x within [-1, 1]."""
    return e.where(e.greater(x, 1), 1, e.where(e.less(x, -1), -1, x))


@_in_32_bits
def hard_sigmoid(x: ArrayLike) -> Tensor:
    """relu6(x + 3) / 6."""
    return relu6(x + 3) / 6


@_in_32_bits
def hard_silu(x: ArrayLike) -> Tensor:
    """x hard_sigmoid(x)."""
    return x * hard_sigmoid(x)


@_in_32_bits
def soft_sign(x: ArrayLike) -> Tensor:
    """x / (1 + |x|)."""
    size = abs(x)  # far from zero, the quotient rule would subtract two slopes that nearly agree
    return e.where(size < 1, x / (1 + size), e.sign(x) * (1 - 1 / (1 + size)))


@_in_32_bits
def mish(x: ArrayLike) -> Tensor:
    """x tanh(softplus(x))."""
    return x * e.tanh(special.softplus(x))


@_in_32_bits
def squareplus(x: ArrayLike, b: ArrayLike = 4) -> Tensor:
    """(x + √(x² + b)) / 2."""
    half = 0.5 * abs(x) + 0.5 * special.hypot(x, e.sqrt(asarray(b, dtype=x.dtype)))
    # The values at x and -x multiply to b / 4, which gives the small one without cancelling.
    return e.where(x < 0, 0.25 * (b / half), half)


@_in_32_bits
def sparse_plus(x: ArrayLike) -> Tensor:
    """0 up to -1, x from 1, and (x + 1)² / 4 between."""
    return e.where(x <= -1, 0, e.where(x >= 1, x, (x + 1) ** 2 / 4))


@_in_32_bits
def sparse_sigmoid(x: ArrayLike) -> Tensor:
    """(x + 1) / 2 within [0, 1]: the slope of `sparse_plus`."""
    return 0.5 * special.clip(x + 1, 0, 2)


@_in_32_bits
def glu(x: ArrayLike, axis: int = -1) -> Tensor:
    """The first half of an axis, times the sigmoid of the second."""
    axis = as_axis("glu", axis, x.ndim)
    if (size := x._shape[axis]) % 2 != 0:
        raise ValueError(f"glu: axis {axis} of the shape {x.shape} cannot be halved")
    before = (slice(None),) * axis
    return x[(*before, slice(size // 2))] * sigmoid(x[(*before, slice(size // 2, None))])


@_in_32_bits
def standardize(
    x: ArrayLike,
    axis: Any = -1,
    mean: ArrayLike = None,
    variance: ArrayLike = None,
    epsilon: ArrayLike = 1e-5,
    where: ArrayLike = None,
) -> Tensor:
    """(x - mean) / √(variance + epsilon), whose defaults come from the elements in `where`."""
    axes = as_axes("standardize", axis, x.ndim)
    if variance is not None:
        x = x - (x.mean(axes, keepdims=True, where=where) if mean is None else mean)
        return x / e.sqrt(asarray(variance, dtype=x.dtype) + epsilon)
    x, scale = tamed(x, axes, where)
    x = x - (x.mean(axes, keepdims=True, where=where) if mean is None else scale * mean)
    counted = x if where is None else e.where(where, x, 0)
    root = inverse_root(counted, axes, epsilon, where)
    if where is None:
        return x * root
    # An element outside `where` has a result too. If it is NaN, it must not reach root's gradient.
    finite = e.isfinite(x)
    return e.where(finite, e.where(finite, x, 0) * root, special.constant(x))


swish, hard_swish = special.silu, hard_silu
