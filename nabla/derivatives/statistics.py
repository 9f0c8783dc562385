"""Statistics of per-example gradients: their inner products, projections and squares."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

from .. import primitives as p
from ..interpreters.jvp import jvp
from ..ir import ArrayType, Raw
from ..ops.shaping import concatenate
from ..primitives.shape import INDEX, accumulator
from ..primitives.threefry import fold_in, signs
from ..pytrees.tree import LEAF, tree_flatten
from ..tensors.handle import ArrayLike, unwrap, wrap
from ..tensors.scope import Scope
from ..tensors.stream import as_key
from ..tensors.tensor import Tensor
from ..tracebacks import entry_point
from ..transforms.autodiff import scalar_only
from ..transforms.boundary import called, label
from ..transforms.vmap import vmap
from .batches import Batch, Data, Numbered, Work, as_count
from .outer import Kind
from .sweep import Function, Sweep, in_weights, weights_of

LONG_VECTOR = 4096  # a longer one is projected as a square matrix, whose sides need fewer signs


def _joined(parts: Iterable[Tensor], axis: int = 0) -> Tensor:
    first, *rest = parts
    return concatenate([first, *rest], axis) if rest else first


def _summed(terms: Iterable[Raw]) -> Tensor:
    return functools.reduce(Tensor.__add__, map(wrap, terms))


def _one_array(name: str, fun: Function) -> Function:
    """`fun`, refusing a pytree such as `(loss, aux)`."""

    @functools.wraps(fun, updated=())
    def checked(*args: Any) -> Any:
        if (treedef := tree_flatten(result := fun(*args))[1]) is not LEAF:
            raise TypeError(f"{name}: the function must return one tensor, not {treedef}")
        return result

    return checked


def _one_number(name: str, loss: Function) -> Function:
    return scalar_only(name, _one_array(name, loss))


def ntk(model: Function) -> Callable[..., Tensor]:
    """The function `(params, first, second=None) -> J1 @ J2.T`: the empirical tangent kernel.

    J is the Jacobian of `model(params, *example)` in the trainable leaves. `first` and `second`
    are each an array of examples, a tuple of such arguments, or `Batches`; by default `second` is
    `first`. The result has shape `(n1, *output, n2, *output)`. For a loss it is (n1, n2), and holds
    the dot products of the examples' gradients.
    """
    name = label("ntk", model)

    def block(params: Any, *batches: Batch) -> Tensor:
        shape: list[Any] = []
        jacobians = []
        for batch in batches:
            sweep = Sweep(name, _one_array(name, model), None, params, batch)
            shape += [batch.size, *sweep.outputs.types[0].shape]
            jacobians.append(sweep.rows())
        shape *= 3 - len(batches)

        def gram(left: Raw, right: Raw) -> Raw:
            weight = range(4, len(left.shape) + 2)
            return p.dot(left, right, labels=((1, 0, *weight), (3, 2, *weight), (0, 1, 2, 3)))

        return wrap(p.reshaped(unwrap(_summed(map(gram, jacobians[0], jacobians[-1]))), shape))

    work = Work(name, block)

    @entry_point
    @called(name)
    def kernel(params: Any, first: Any, second: Any = None) -> Tensor:
        arguments = lambda x: x if type(x) is tuple else (x,)
        is_square = second is None or second is first
        rows = Data(name, arguments(first), is_square, is_square)
        columns = rows if is_square else Data(name, arguments(second), bool(rows.batches), True)
        if is_square and not rows.batches:
            return _joined(work.each(rows, params))
        run = functools.partial(work.run, bool(rows.batches or columns.batches), params)
        strips = []
        for left in rows.read():
            blocks = [run(left, right) for right in columns.read(progress=not rows.batches)]
            strips.append(_joined(blocks, blocks[0].ndim // 2))
        return _joined(strips)

    return kernel


def gradient_dots(loss: Function) -> Callable[..., Tensor]:
    """The function `(params, v, *batch)` that gives each example's gradient times the pytree `v`.

    `loss(params, *example)` is one example's. It takes one forward pass and builds no gradient.
    Map it over `v` with `vmap` to serve many vectors in one pass over `Batches`.
    """
    name = label("gradient_dots", loss)

    def dots(shared: Any, batch: Batch) -> Tensor:
        params, direction = shared

        def example(number: Tensor, *args: Any) -> Tensor:
            flat = in_weights(name, _one_number(name, loss), params, args)
            with Scope(name, Numbered(batch.key, number)):
                _, slopes = jvp(flat, flat.inputs.values, [*map(unwrap, direction)], name)
            return flat.tangents(slopes).reshape(())

        return vmap(example)(wrap(batch.numbers()), *batch.args)

    work = Work(name, dots)

    @entry_point
    @called(name)
    def product(params: Any, v: Any, /, *batch: Any) -> Tensor:
        direction = [*map(wrap, weights_of(name, params).converted(v, f"{name}: the vector"))]
        return _joined(work.each(Data(name, batch), (params, direction)))

    return product


def _sides(type: ArrayType) -> tuple[int, int]:
    """The matrix that a weight is projected as. A vector may need zeros to fill it."""
    size = int(type.size)
    if len(axes := [int(n) for n in type.shape if n != 1]) > 1:
        return math.prod(axes[:-1]), axes[-1]
    columns = math.isqrt(size) if size > LONG_VECTOR else 1
    return -(-size // columns), columns


def _projected(gradients: Any, u: Raw, v: Raw) -> Raw:
    """u @ G @ v for each example and each column of the signs."""
    if type(gradients) is dict:  # u @ (Σ_t a_t ⊗ g_t) @ v = Σ_t (a_t @ u) (g_t @ v)
        terms = []
        for kind, pair in gradients.items():
            ends = []
            for x, own in zip(pair, (u, v) if kind.runs[0][0] == "a" else (v, u)):
                count, shape = math.prod(x.shape[:2]), (*x.shape[:2], own.shape[1])
                if x.dtype == INDEX:
                    ends.append(p.reshaped(p.gather(own, p.reshaped(x, [count])), shape))
                else:
                    x = p.reshaped(x, (*x.shape[:2], x.shape[3]))
                    ends.append(p.dot(x, own, labels=((0, 1, 2), (2, 3), (0, 1, 3))))
            terms.append(p.reduce_sum(p.mul(*ends), axes=(1,)))
        return functools.reduce(p.add, terms)
    count, rows, columns = gradients.shape[0], u.shape[0], v.shape[0]
    if (size := math.prod(gradients.shape[1:])) < rows * columns:
        gradients = p.reshaped(gradients, (count, size))
        gradients = p.pad(gradients, start=(0, 0), shape=(count, rows * columns), step=(1, 1))
    matrix = p.reshaped(gradients, (count, rows, columns))
    # The longer side goes first, which leaves less to hold.
    (u, v), axes = ((u, v), (0, 1, 2)) if rows >= columns else ((v, u), (0, 2, 1))
    half = p.dot(matrix, u, labels=(axes, (1, 3), (0, 2, 3)))
    return p.dot(half, v, labels=((0, 2, 3), (2, 3), (0, 3)))


def projected_grad(loss: Function, size: int, key: ArrayLike) -> Callable[..., Tensor]:
    """The function `(params, *batch)` that gives `size` random features of each example's gradient.

    The dot product of two rows, from any calls with one key, estimates that of their gradients
    without bias. Its standard error is at most 3 / sqrt(size) times the product of their norms.
    A feature is Σ u @ G @ v / sqrt(size) over the weights, with vectors u and v of random signs,
    so an m by n weight needs m + n signs for each feature, not m n.
    """
    name, key = label("projected_grad", loss), wrap(as_key("projected_grad", key, "`key`"))
    size = as_count(name, "size", size)

    def features(shared: Any, batch: Batch) -> Tensor:
        params, pairs = shared

        def factored(i: int, positions: dict[Kind, int]) -> bool:
            rows, columns = map(len, pairs[i])
            fits = (("a", rows), ("g", columns)), (("g", rows), ("a", columns))
            cost = sum(positions.values()) * (rows + columns)
            return cost < rows * columns and all(kind.runs in fits for kind in positions)

        sweep = Sweep(name, _one_number(name, loss), None, params, batch, factored)
        parts = (_projected(x, *map(unwrap, pair)) for x, pair in zip(sweep.row(), pairs))
        return _summed(parts) / math.sqrt(size)

    work = Work(name, features)

    @entry_point
    @called(name)
    def projected(params: Any, /, *batch: Any) -> Tensor:
        def draw(number: int, side: int, type: ArrayType) -> Tensor:
            own = fold_in(unwrap(key), p.full((), number, INDEX))
            return wrap(signs(own, (side, size), accumulator(type.dtype)))

        data = Data(name, batch)
        pairs = [
            [draw(2 * i + j, side, type) for j, side in enumerate(_sides(type))]
            for i, type in enumerate(weights_of(name, params).types)
        ]
        return _joined(work.each(data, (params, pairs)))

    return projected


def products(left: Raw, right: Raw) -> Raw:
    """Summed over the examples."""
    return p.reduce_sum(p.mul(left, right), axes=(0,))


def _diagonal(name: str, model: Function, loss: Function | None) -> Function:
    def squares(params: Any, batch: Batch) -> dict[int, Tensor]:
        sweep = Sweep(name, model, loss, params, batch)
        return dict(enumerate(map(wrap, sweep.total(lambda a, b: [*map(products, a, b)]))))

    work = Work(name, squares)

    @entry_point
    @called(name)
    def diagonal(params: Any, /, *batch: Any) -> Any:
        weights = weights_of(name, params)
        return weights.derivative(map(unwrap, work.total(Data(name, batch), params).values()))

    return diagonal


def fisher_diagonal(loss: Function) -> Function:
    """The function `(params, *batch)` that sums the squares of the examples' gradients.

    That is the diagonal of the empirical Fisher matrix, as a tree like the gradient, in at least 32
    bits. `loss(params, *example)` is one example's. For the true Fisher matrix of a softmax or a
    Gaussian, use `gauss_newton_diagonal`.
    """
    name = label("fisher_diagonal", loss)
    return _diagonal(name, _one_number(name, loss), None)


def gauss_newton_diagonal(model: Function, loss: Function | None = None) -> Function:
    """The function `(params, *batch)` for the exact diagonal of Σ `J.T @ H @ J` over the examples.

    J is the Jacobian of `model(params, *example)`, and H the Hessian of `loss(output, *example)`,
    or without a loss the identity. Each element of one example's output takes a backward pass, or
    two with a loss. The result is as for `fisher_diagonal`.
    """
    return _diagonal(label("gauss_newton_diagonal", model), model, loss)
