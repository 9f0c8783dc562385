"""Second derivatives without the matrix: the Laplacian, and products with curvature."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec

import numpy as np

from .. import primitives as p
from ..interpreters.batch import Axis
from ..interpreters.flags import cut
from ..interpreters.laplacian import LaplacianTrace
from ..ir import Raw
from ..ir.types import refuse_complex
from ..pytrees.flat import Flat, Trained, is_differentiable
from ..pytrees.ravel import common, pieces, starts_of
from ..pytrees.roles import FROZEN
from ..pytrees.tree import tree_map
from ..tensors.handle import is_array, printable, scalar_kind, unwrap, wide_raw, wrap
from ..tensors.scope import Scope
from ..tensors.tensor import Tensor
from ..tracebacks import entry_point
from ..transforms.autodiff import Argnums, Differentiated, grad, jvp, linearize, scalar_only, vjp
from ..transforms.boundary import label, transformed
from .batches import Batch, Batches, Data, Numbered, Work, untraced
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
        wide = wide_raw(x)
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
    flat = Flat(x, is_differentiable)
    return flat.fill(map(wrap, flat.converted(vector, f"{name}: the vector")))


class Curvature:
    """A symmetric matrix that is known by its products, at one point.

    Calling it, or `@`, multiplies a pytree like that point. `shape`, `dtype` and `matvec` work on
    its `ravel`, and are what `scipy.sparse.linalg` asks of a matrix.
    """

    def __init__(self, name: str, product: Product, point: Any) -> None:
        self._name, self._product, self._point = name, product, point
        self._flat = Flat(point, is_differentiable)
        self.shape = (starts_of(self._flat.types)[-1],) * 2
        self.dtype = common([p.full((), 0, t.dtype) for t in self._flat.types]).dtype
        refuse_complex(name, self.dtype)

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


def _over_batches(name: str, reduction: str | None, in_memory: Callable[..., Any]) -> Any:
    """Gives `(x, *args) -> Curvature` for a `Batches` among the arguments, or else None.

    `in_memory(x, v, *args)` is the product on one batch.
    """
    if reduction not in (None, "sum", "mean"):
        raise ValueError(f'{name}: reduction must be "sum" or "mean", not {reduction!r}')

    def step(shared: Any, batch: Batch) -> dict[int, Tensor]:
        (x, before, after, kwargs), direction = shared
        weights = Trained(x, [FROZEN])
        v = weights.derivative(map(unwrap, direction))
        with Scope(name, Numbered(batch.key, batch.start)):
            result = in_memory(x, v, *before, *batch.args, *after, **kwargs)
        share = batch.size if reduction == "mean" else 1
        return {i: wrap(wide_raw(y)) * share for i, y in enumerate(weights.matching(result, name))}

    work = Work(name, step)

    def at(x: Any, args: Sequence[Any], kwargs: Any, repeats: bool) -> Curvature | None:
        places = [i for i, arg in enumerate(args) if isinstance(arg, Batches)]
        if not places:
            return None
        if places[1:] or reduction is None:
            raise TypeError(
                f'{name}: give one Batches, and reduction="mean" or "sum" to say how the function '
                "combines the examples of a batch"
            )
        data, weights = Data(name, [args[places[0]]], repeats), Trained(x, [FROZEN])
        # A number stays a weak one. If it is `compile`'s stand-in, this asks for its value.
        plain = lambda v: kind(v) if not is_array(v) and (kind := scalar_kind(v)) else v
        rest = x, args[: places[0]], args[places[0] + 1 :], kwargs
        fixed = Flat(tree_map(plain, rest), is_array)
        types = weights.types

        def one_pass(key: Raw, *values: Raw) -> list[Raw]:
            held, direction = cut(values, len(fixed.values))
            shared = fixed.rebuild(held), [*map(wrap, direction)]
            sums = work.total(data, shared, key).values()
            count = data.count if reduction == "mean" else 1
            return [p.as_dtype(unwrap(y / count), t.dtype) for y, t in zip(sums, types)]

        def product(v: Any) -> Any:
            operands = data.key, *fixed.values, *weights.matching(v, name)
            return weights.derivative(untraced(one_pass, operands, types))

        return Curvature(name, product, x)

    return at


def _hessian_product(name: str, fun: Callable[..., Any]) -> Callable[..., Any]:
    gradient = grad(scalar_only(name, fun))

    def product(x: Any, v: Any, /, *args: Any, **kwargs: Any) -> Any:
        return jvp(lambda x: gradient(x, *args, **kwargs), (x,), (_like(x, v, name),))[1]

    return product


def _product(name: str, reduction: str | None, in_memory: Callable[..., Any]) -> Callable[..., Any]:
    batched = _over_batches(name, reduction, in_memory)

    @entry_point
    def product(x: Any, v: Any, /, *args: Any, **kwargs: Any) -> Any:
        matrix = batched(x, args, kwargs, False)
        return matrix(v) if matrix else in_memory(x, v, *args, **kwargs)

    return product


def _applied(at: Callable[..., Curvature]) -> Callable[..., Any]:
    return lambda x, v, /, *args, **kwargs: at(x, *args, **kwargs)(v)


def _operator(
    name: str, reduction: str | None, in_memory: Callable[..., Curvature]
) -> Callable[..., Curvature]:
    batched = _over_batches(name, reduction, _applied(in_memory))

    @entry_point
    def at(x: Any, /, *args: Any, **kwargs: Any) -> Curvature:
        return batched(x, args, kwargs, True) or in_memory(x, *args, **kwargs)

    return at


def hessian_product(fun: Callable[..., Any], *, reduction: str | None = None) -> Callable[..., Any]:
    """The function `(x, v, *args) -> H @ v`, with H the Hessian of `fun(x, *args)` in `x`.

    This is `hvp` in the form that `scipy.optimize.minimize` takes as `hessp`. For `reduction`, see
    `hessian_operator`.
    """
    name = label("hessian_product", fun)
    return _product(name, reduction, _hessian_product(name, fun))


def hessian_operator(
    fun: Callable[..., Any], *, reduction: str | None = None
) -> Callable[..., Curvature]:
    """The function `(x, *args) -> Curvature`. `fun` runs once, however many products follow.

    With `Batches` in place of a batch's arguments, each product is a pass over them instead. Then
    `reduction` must say whether `fun` takes the "mean" or the "sum" over a batch's examples, and
    the matrix is that of the same over all examples.
    """
    name = label("hessian_operator", fun)
    gradient = grad(scalar_only(name, fun))

    def at(x: Any, /, *args: Any, **kwargs: Any) -> Curvature:
        return Curvature(name, linearize(lambda x: gradient(x, *args, **kwargs), x)[1], x)

    return _operator(name, reduction, at)


def _gauss_newton(
    name: str, model: Callable[..., Any], loss: Callable[..., Any] | None
) -> Callable[..., Curvature]:
    middle = None if loss is None else hessian_operator(scalar_only(name, loss))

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
    model: Callable[..., Any],
    loss: Callable[..., Any] | None = None,
    *,
    reduction: str | None = None,
) -> Callable[..., Curvature]:
    """The function `(x, *args) -> Curvature` for the Gauss-Newton matrix `J.T @ H @ J`.

    J is the Jacobian of `model(x, *args)` in `x`, and H the Hessian of `loss(output, *args)` in the
    output. Without a loss H is the identity, as for half the sum of squared residuals. Unlike the
    Hessian, it has no negative eigenvalue if the loss is convex. For `Batches` and `reduction`, see
    `hessian_operator`.
    """
    name = label("gauss_newton_operator", model)
    return _operator(name, reduction, _gauss_newton(name, model, loss))


def gauss_newton_product(
    model: Callable[..., Any],
    loss: Callable[..., Any] | None = None,
    *,
    reduction: str | None = None,
) -> Callable[..., Any]:
    """The function `(x, v, *args) -> J.T @ H @ J @ v`; see `gauss_newton_operator`."""
    name = label("gauss_newton_product", model)
    return _product(name, reduction, _applied(_gauss_newton(name, model, loss)))
