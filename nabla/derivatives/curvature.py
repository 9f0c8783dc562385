"""Second derivatives without the matrix: the Laplacian, and products with curvature."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec

import numpy as np

from .. import primitives as p
from ..interpreters.batch import Axis
from ..interpreters.laplacian import LaplacianTrace
from ..ir import Raw
from ..ir.types import refuse_complex
from ..primitives.shape import accumulator
from ..pytrees.flat import Flat, is_differentiable
from ..pytrees.ravel import common, pieces, starts_of
from ..tensors.handle import is_array, printable, unwrap, wrap
from ..tracebacks import entry_point
from ..transforms.autodiff import Argnums, Differentiated, grad, jvp, linearize, scalar_only, vjp
from ..transforms.boundary import label, transformed
from .matrix import over_range, seed

P = ParamSpec("P")
Product = Callable[[Any], Any]


@dataclass
class _Directions:
    axis: Axis

    def first(self, x: Raw) -> Raw:
        return p.reshape(p.slice_axis(x, 0, 0, 1), shape=x.shape[1:])

    def total(self, x: Raw) -> Raw:
        return p.reduce_sum(x, axes=(0,))

    def inner(self, a: Raw, b: Raw) -> Raw:
        labels = tuple(range(len(a.shape)))
        return p.dot(a, b, labels=(labels, labels, labels[1:]))

    def share(self, x: Raw) -> Raw:
        wide = p.as_dtype(x, accumulator(x.dtype))
        count = p.as_dtype(p.size_value(self.axis.size), wide.dtype)
        return p.as_dtype(p.div(wide, p.leading(count, x.shape)), x.dtype)

    def ones(self, x: Raw) -> Raw:
        return p.like(x, 1)


def laplacian(
    fun: Callable[P, Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[P, Any]:
    """The trace of the Hessian, Σ_i ∂²f/∂x_i², for each element of the output.

    The sum is over every floating-point element of the arguments in `argnums`; `vmap` it for a
    batch of points. It takes one forward pass, in which each value carries its gradient.
    """
    name = label("laplacian", fun)

    @transformed(fun)
    def evaluate(*args: P.args, **kwargs: P.kwargs) -> Any:
        flat = Differentiated(name, fun, args, kwargs, argnums, has_aux)
        refuse_complex(name, *(t.dtype for t in flat.inputs.types))
        axis = Axis(starts_of(flat.inputs.types)[-1])
        slopes, _ = over_range(lambda i: seed(i, flat.inputs.types), axis.size, None, name)
        slopes = [None if axis.size == 0 else x for x in slopes]
        with LaplacianTrace(_Directions(axis), name) as trace:
            outs, _, laplacians = trace.unpack(flat(*map(trace.pack, flat.inputs.values, slopes)))
        result = flat.tangents(laplacians)
        return (result, flat.aux.rebuild(outs[flat.count :])) if has_aux else result

    return evaluate


def _like(x: Any, vector: Any, name: str) -> Any:
    """The direction in the dtypes of `x`, since SciPy tries a product on a vector of integers."""
    flat, root = Flat(x, is_differentiable), f"{name}: the vector"
    leaves = flat.treedef.flatten_up_to(vector, root)
    types = iter(flat.types)
    dtypes = [next(types).dtype if selected else None for selected in flat.selected]
    converted = [
        wrap(unwrap(v, dtype)) if dtype is not None and is_array(v) else v
        for v, dtype in zip(leaves, dtypes)
    ]
    return flat.fill(map(wrap, flat.matching(flat.treedef.unflatten(converted), root)))


class Curvature:
    """A symmetric matrix that is known by its products, at one point.

    Calling it, or `@`, multiplies a pytree like that point. `shape`, `dtype` and `matvec` work on
    its `ravel`, and are what `scipy.sparse.linalg` asks of a matrix.
    """

    def __init__(self, name: str, product: Product, point: Any) -> None:
        self._name, self._product, self._point = name, product, point
        self._flat = Flat(point, is_differentiable)
        vector = common(self._flat.values)
        refuse_complex(name, vector.dtype)
        self.shape, self.dtype = vector.shape * 2, vector.dtype

    @entry_point
    def __call__(self, vector: Any) -> Any:
        return self._product(_like(self._point, vector, self._name))

    __matmul__ = __call__

    def matvec(self, vector: Any) -> np.ndarray:
        """The product with a flat vector, as a NumPy array."""
        value = unwrap(vector)
        if value.shape not in (self.shape[:1], (self.shape[0], 1)):
            raise ValueError(f"{self._name} has shape {self.shape}, but the vector {value.shape}")
        tree = self._flat.rebuild(pieces(self._flat, p.reshaped(value, self.shape[:1])))
        product = common(Flat(self(tree), is_differentiable).values)
        return printable(wrap(product).to_numpy()).reshape(value.shape)

    rmatvec = matvec

    def __repr__(self) -> str:
        return f"<{self._name} of shape {self.shape}>"


def hessian_product(fun: Callable[..., Any]) -> Callable[..., Any]:
    """The function `(x, v, *args) -> H @ v`, with H the Hessian of `fun(x, *args)` in `x`.

    This is `hvp` in the form that `scipy.optimize.minimize` takes as `hessp`.
    """
    name = label("hessian_product", fun)
    gradient = grad(scalar_only(name, fun))

    @entry_point
    def product(x: Any, v: Any, /, *args: Any, **kwargs: Any) -> Any:
        return jvp(lambda x: gradient(x, *args, **kwargs), (x,), (_like(x, v, name),))[1]

    return product


def hessian_operator(fun: Callable[..., Any]) -> Callable[..., Curvature]:
    """The function `(x, *args) -> Curvature`. `fun` runs once, however many products follow."""
    name = label("hessian_operator", fun)
    gradient = grad(scalar_only(name, fun))

    @entry_point
    def at(x: Any, /, *args: Any, **kwargs: Any) -> Curvature:
        return Curvature(name, linearize(lambda x: gradient(x, *args, **kwargs), x)[1], x)

    return at


def _gauss_newton(
    name: str, model: Callable[..., Any], loss: Callable[..., Any] | None
) -> Callable[..., Curvature]:
    middle = None if loss is None else hessian_operator(scalar_only(name, loss))

    @entry_point
    def at(x: Any, /, *args: Any, **kwargs: Any) -> Curvature:
        out, push = linearize(lambda x: model(x, *args, **kwargs), x)
        refuse_complex(f"{name}: the model's output", *(t.dtype for t in Flat(out).types))
        flat = Flat(x, is_differentiable)
        # The derivative of a linear map is that map, so the model and its random draws run once.
        _, pull = vjp(push, flat.fill(wrap(p.like(v, 0)) for v in flat.values))
        weigh = middle(out, *args, **kwargs) if middle else lambda v: v
        return Curvature(name, lambda v: pull(weigh(push(v)))[0], x)

    return at


def gauss_newton_operator(
    model: Callable[..., Any], loss: Callable[..., Any] | None = None
) -> Callable[..., Curvature]:
    """The function `(x, *args) -> Curvature` for the Gauss-Newton matrix `J.T @ H @ J`.

    J is the Jacobian of `model(x, *args)` in `x`, and H the Hessian of `loss(output, *args)` in the
    output. Without a loss H is the identity, as for half the sum of squared residuals. Unlike the
    Hessian, it has no negative eigenvalue if the loss is convex.
    """
    return _gauss_newton(label("gauss_newton_operator", model), model, loss)


def gauss_newton_product(
    model: Callable[..., Any], loss: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """The function `(x, v, *args) -> J.T @ H @ J @ v`; see `gauss_newton_operator`."""
    at = _gauss_newton(label("gauss_newton_product", model), model, loss)

    @entry_point
    def product(x: Any, v: Any, /, *args: Any, **kwargs: Any) -> Any:
        return at(x, *args, **kwargs)(v)

    return product
