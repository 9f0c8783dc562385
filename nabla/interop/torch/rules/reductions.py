"""Reductions, sorting and products."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .... import linalg
from .... import numpy as xp
from ....ir.types import accumulator
from ....ops import special
from ....tensors.handle import wide
from .shapes import along
from .table import aten, each


def _axes(x: Any, dims: Any) -> Any:
    """PyTorch reduces all axes if it is given none."""
    if dims is None or dims == [] or not x.ndim:
        return None
    return tuple(dims) if type(dims) is list else dims


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def rule(
        x: Any, dims: Any = None, keep: bool = False, *, dtype: Any = None, out_dtype: Any
    ) -> Any:
        x = x.astype(out_dtype).astype(accumulator(out_dtype))
        return function(x, axis=_axes(x, dims), keepdims=keep)

    return rule


def _position(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, dim, keep: function(x, axis=_axes(x, dim), keepdims=keep)


def _extreme(position: Callable[..., Any]) -> Callable[..., Any]:
    """The value at the first extreme, which gets all of the gradient, and its index."""

    def rule(x: Any, dim: int, keep: bool) -> Any:
        index = position(x, axis=dim, keepdims=True)
        found = xp.take_along_axis(x, index, dim), index
        return found if keep else [xp.squeeze(y, dim) for y in found]

    return rule


def _spread(name: str, function: Callable[..., Any]) -> None:
    def rule(x: Any, dims: Any, *, correction: Any = None, keepdim: bool = False) -> Any:
        ddof = 1 if correction is None else correction
        return function(wide(x), axis=_axes(x, dims), ddof=ddof, keepdims=keepdim)

    each(
        {
            f"{name}.correction": rule,
            f"{name}_mean.correction": lambda x, dims, *, correction=None, keepdim=False: (
                rule(x, dims, correction=correction, keepdim=keepdim),
                xp.mean(wide(x), _axes(x, dims), keepdims=keepdim),
            ),
            f"{name}.default": lambda x, unbiased: rule(x, None, correction=int(unbiased)),
            f"{name}.dim": lambda x, dims, unbiased, keep: rule(
                x, dims, correction=int(unbiased), keepdim=keep
            ),
        }
    )


_spread("var", xp.var)
_spread("std", xp.std)


@aten("linalg_vector_norm")
def _norm(x: Any, order: Any, dims: Any, keep: bool, *, dtype: Any = None, out_dtype: Any) -> Any:
    x = x.astype(accumulator(out_dtype))
    return linalg.vector_norm(x, axis=_axes(x, dims), keepdims=keep, ord=order)


@aten("_cdist_forward")
def _distances(x: Any, y: Any, order: float, how: Any) -> Any:
    return linalg.vector_norm(x[..., :, None, :] - y[..., None, :, :], axis=-1, ord=order)


@aten("sort.default")
def _sort(x: Any, dim: int = -1, descending: bool = False, *, stable: Any = None) -> Any:
    order = xp.argsort(x, axis=dim, descending=descending)
    return xp.take_along_axis(x, order, dim), order


@aten("topk")
def _top(x: Any, k: Any, dim: int, largest: bool, in_order: bool) -> Any:
    order = xp.argsort(x, axis=dim, descending=largest)[along(x, dim, slice(k))]
    return xp.take_along_axis(x, order, dim), order


@aten("addmm baddbmm addmv")
def _add_product(x: Any, a: Any, b: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    product = a @ b if alpha == 1 else alpha * (a @ b)
    return product if beta == 0 else product + (x if beta == 1 else beta * x)


def _along(function: Callable[..., Any]) -> Callable[..., Any]:
    def rule(x: Any, dim: int, to: Any = None, *, dtype: Any = None, out_dtype: Any) -> Any:
        """`to` and `dtype` ask for the result's dtype."""
        return function(x.astype(out_dtype).astype(accumulator(out_dtype)), axis=dim)

    return rule


each(
    {
        "sum": _reduction(xp.sum),
        "mean": _reduction(xp.mean),
        "prod": _reduction(xp.prod),
        "amax max.default": _reduction(xp.max),
        "amin min.default": _reduction(xp.min),
        "any.default any.dim": _reduction(xp.any),
        "all.default all.dim": _reduction(xp.all),
        "any.dims": lambda x, dims, keep: xp.any(
            x, dims if dims is None else tuple(dims), keepdims=keep
        ),
        "logsumexp": _reduction(special.logsumexp),
        "argmax": _position(xp.argmax),
        "argmin": _position(xp.argmin),
        "max.dim": _extreme(xp.argmax),
        "min.dim": _extreme(xp.argmin),
        "sort.stable": lambda x, *, stable, dim=-1, descending=False: _sort(x, dim, descending),
        "cumsum": _along(xp.cumsum),
        "cumprod": _along(xp.cumprod),
        "softmax.int _softmax": _along(special.softmax),
        "log_softmax.int _log_softmax": _along(special.log_softmax),
        "matmul mm.default bmm.default mv dot": lambda x, y: x @ y,
        "einsum": lambda equation, xs, *, path=None: xp.einsum(equation, *xs),
    }
)
