"""Distributions that are a formula in a few uniform or normal draws, and so have slopes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .. import linalg
from ..ops import elementwise as e
from ..ops.creation import asarray
from ..tensors.dtypes import DType, as_dtype
from ..tensors.handle import ArrayLike, as_shape, broadcast_shapes, result_dtype, tensor_of
from ..tensors.tensor import Tensor
from .continuous import exponential, normal, uniform
from .discrete import bernoulli
from .draws import Draw
from .keys import as_key, split


def _inside(draw: Draw) -> Tensor:
    """Uniform on (0, 1): a 0 moves half a step up, to keep its logarithm near its neighbours'."""
    u = uniform(draw.key, draw.shape or (), draw.wide)
    return e.maximum(u, float(np.finfo(draw.wide).epsneg))


def cauchy(key: ArrayLike, shape: Any = (), dtype: Any = None) -> Tensor:
    """The density 1 / (π (1 + x²))."""
    draw = Draw("cauchy", key, shape, dtype)
    u = uniform(key, shape, draw.wide, float(np.finfo(draw.wide).eps), 1.0)
    return draw.result(e.tan(math.pi * (u - 0.5)))


def laplace(key: ArrayLike, shape: Any = (), dtype: Any = None) -> Tensor:
    """The density exp(-|x|) / 2."""
    draw = Draw("laplace", key, shape, dtype)
    u = uniform(key, shape, draw.wide, float(np.finfo(draw.wide).epsneg) - 1, 1.0)
    return draw.result(e.sign(u) * e.log1p(-abs(u)))


def logistic(key: ArrayLike, shape: Any = (), dtype: Any = None) -> Tensor:
    """The distribution whose CDF is the sigmoid."""
    draw = Draw("logistic", key, shape, dtype)
    u = _inside(draw)
    return draw.result(e.log(u) - e.log1p(-u))


def lognormal(
    key: ArrayLike, sigma: ArrayLike = 1.0, shape: Any = None, dtype: Any = None
) -> Tensor:
    """exp of a normal draw with the standard deviation `sigma`."""
    draw = Draw("lognormal", key, shape, dtype)
    (sigma,) = draw.not_negative(sigma=sigma)
    return draw.result(e.exp(sigma * normal(key, draw.shape, draw.wide)))


def pareto(key: ArrayLike, b: ArrayLike, shape: Any = None, dtype: Any = None) -> Tensor:
    """The density b / x**(b + 1), from 1 up."""
    draw = Draw("pareto", key, shape, dtype)
    (b,) = draw.not_negative(b=b)
    return draw.result(e.exp(exponential(key, draw.shape, draw.wide) / b))


def rayleigh(key: ArrayLike, scale: ArrayLike, shape: Any = None, dtype: Any = None) -> Tensor:
    """The length of a normal vector in two dimensions, with the standard deviation `scale`."""
    draw = Draw("rayleigh", key, shape, dtype)
    (scale,) = draw.not_negative(scale=scale)
    return draw.result(scale * e.sqrt(-2 * e.log(_inside(draw))))


def maxwell(key: ArrayLike, shape: Any = (), dtype: Any = None) -> Tensor:
    """The length of a standard normal vector in three dimensions."""
    draw = Draw("maxwell", key, shape, dtype)
    return draw.result(e.sqrt((normal(key, (*draw.shape, 3), draw.wide) ** 2).sum(-1)))


def rademacher(key: ArrayLike, shape: Any = (), dtype: Any = None) -> Tensor:
    """-1 or 1, with equal chances; integers by default."""
    as_key("rademacher", key)
    dtype = DType.int32 if dtype is None else as_dtype(dtype, "rademacher")
    if dtype.kind in "ub":
        raise TypeError(f"rademacher: the dtype must be able to hold -1, but is {dtype}")
    return e.where(bernoulli(key, 0.5, as_shape("rademacher", shape)), 1, -1).astype(dtype)


def double_sided_maxwell(
    key: ArrayLike, loc: ArrayLike, scale: ArrayLike, shape: Any = (), dtype: Any = None
) -> Tensor:
    """`loc + scale * maxwell`, with a random sign. The parameters' shape comes after `shape`."""
    draw = Draw("double_sided_maxwell", key, None, dtype)
    (loc, scale), (first, second) = draw.parameters(loc, scale), split(draw.key)
    shape = (*as_shape(draw.name, shape), *draw.shape)
    x = rademacher(second, shape, draw.wide) * maxwell(first, shape, draw.wide)
    return draw.result(loc + scale * x)


def weibull_min(
    key: ArrayLike, scale: ArrayLike, concentration: ArrayLike, shape: Any = (), dtype: Any = None
) -> Tensor:
    """The distribution with the share exp(-(x / scale)**concentration) above x."""
    draw = Draw("weibull_min", key, shape if as_shape("weibull_min", shape) else None, dtype)
    scale, concentration = draw.not_negative(scale=scale, concentration=concentration)
    return draw.result(scale * exponential(key, draw.shape, draw.wide) ** (1 / concentration))


def wald(key: ArrayLike, mean: ArrayLike, shape: Any = None, dtype: Any = None) -> Tensor:
    """The inverse Gaussian distribution with this mean and the shape parameter 1."""
    draw = Draw("wald", key, shape, dtype)
    (mean,), (first, second) = draw.not_negative(mean=mean), split(draw.key)
    v = abs(normal(first, draw.shape, draw.wide)) * e.sqrt(mean)
    # The two candidates are mean / ratio and mean * ratio. As a difference the first would cancel.
    ratio = (v + e.sqrt(v * v + 4)) ** 2 / 4
    smaller = uniform(second, draw.shape, draw.wide) <= ratio / (1 + ratio)
    return draw.result(e.where(smaller, mean / ratio, mean * ratio))


def triangular(
    key: ArrayLike,
    left: ArrayLike,
    mode: ArrayLike,
    right: ArrayLike,
    shape: Any = None,
    dtype: Any = None,
) -> Tensor:
    """The density that rises in a line from `left` to `mode`, and falls to `right`."""
    draw = Draw("triangular", key, shape, dtype)
    left, mode, right = draw.parameters(left, mode, right)
    draw.refuse((mode < left) | (right < mode), "mode must lie between left and right")
    u, width = _inside(draw), right - left
    rising = left + e.sqrt(u * width * (mode - left))
    falling = right - e.sqrt((1 - u) * width * (right - mode))
    return draw.result(e.where(u * width < mode - left, rising, falling))


def multivariate_normal(
    key: ArrayLike,
    mean: ArrayLike,
    cov: ArrayLike,
    shape: Any = None,
    dtype: Any = None,
    method: str = "cholesky",
) -> Tensor:
    """Normal vectors of shape (*shape, n), for `mean` (..., n) and `cov` (..., n, n).

    "cholesky" gives NaN for a singular `cov`, which the methods "svd" and "eigh" allow.
    """
    name = "multivariate_normal"
    if dtype is None and (own := result_dtype([mean, cov, 0.0])).itemsize == 8:
        dtype = own
    draw = Draw(name, key, shape, dtype)
    mean, cov = asarray(mean, draw.wide), asarray(cov, draw.wide)
    if not mean.ndim or cov._shape[-2:] != mean._shape[-1:] * 2:
        raise ValueError(
            f"{name}: mean and cov must have shapes (..., n) and (..., n, n), but have "
            f"{mean.shape} and {cov.shape}"
        )
    if method == "cholesky":
        factor = linalg.cholesky(cov)
    elif method in ("svd", "eigh"):
        values, vectors = linalg.eigh(cov)
        rounding = 8 * mean._shape[-1] * np.finfo(draw.wide).eps * values[..., -1:]
        values = e.where(values < -rounding, math.nan, e.relu(values))
        if method == "svd":
            vectors, values, _ = linalg.svd(e.where(e.isnan(values[..., :1, None]), math.nan, cov))
        factor = vectors * e.sqrt(values)[..., None, :]
    else:
        raise ValueError(f'{name}: method must be "cholesky", "svd" or "eigh", not {method!r}')
    batch = broadcast_shapes(name, mean._shape[:-1], cov._shape[:-2], draw.shape or ())
    if shape is not None and batch != draw.shape:
        raise ValueError(f"{name}: parameters with the batch shape {batch} do not fit {shape}")
    noise = normal(key, (*batch, mean._shape[-1]), draw.wide)
    mixed = noise @ factor.T if factor.ndim == 2 else (factor @ noise[..., None])[..., 0]
    return draw.result(mean + mixed)


def orthogonal(
    key: ArrayLike, n: int, shape: Any = (), dtype: Any = None, m: int | None = None
) -> Tensor:
    """Uniformly random matrices of shape (*shape, n, m) with orthonormal rows or columns."""
    draw = Draw("orthogonal", key, shape, dtype)
    n, m = as_shape("orthogonal", (n, n if m is None else m))
    q, r = linalg.qr(normal(key, (*draw.shape, max(n, m), min(n, m)), draw.wide))
    q = e.where(linalg.diagonal(tensor_of(r))[..., None, :] < 0, -q, q)
    return draw.result(linalg.matrix_transpose(q) if n < m else q)
