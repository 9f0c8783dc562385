"""The methods of NumPy's binary ufuncs: `add.reduce`, `maximum.accumulate`, `multiply.outer`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..ops import elementwise as e
from ..ops import reduction as r
from ..ops.statistics import cumprod, cumsum, running
from ..tensors.handle import ArrayLike, tensor_of, unwrap, wrap
from ..tensors.tensor import Tensor


def _give_methods(ufunc: Any, total: Any = None, scan: Any = None) -> None:
    def outer(x: ArrayLike, y: ArrayLike, /) -> Tensor:
        x = tensor_of(x)
        return ufunc(x.reshape(x._shape + (1,) * tensor_of(y).ndim), y)

    def reduce(x: ArrayLike, /, axis: Any = 0, **options: Any) -> Tensor:
        return total(x, axis, **options)

    def accumulate(x: ArrayLike, /, axis: int = 0, dtype: Any = None) -> Tensor:
        if scan:
            return scan(x, axis, dtype)
        x = tensor_of(x) if dtype is None else tensor_of(x).astype(dtype)
        combine: Callable[..., Any] = lambda a, b: unwrap(ufunc(wrap(a), wrap(b)))
        value, axis = r.along(f"{ufunc.__name__}.accumulate", unwrap(ufunc(x, x)), axis)
        return wrap(running(combine, value, axis))

    ufunc.outer = outer
    if total:
        ufunc.reduce, ufunc.accumulate = reduce, accumulate


_give_methods(e.add, r.sum, cumsum)
_give_methods(e.multiply, r.prod, cumprod)
_give_methods(e.maximum, r.max)
_give_methods(e.minimum, r.min)
_give_methods(e.logical_and, r.all)
_give_methods(e.logical_or, r.any)
for _ufunc in (e.subtract, e.divide, e.power, e.equal, e.not_equal, e.less, e.greater):
    _give_methods(_ufunc)
