"""K-FAC (Martens and Grosse, 2015) and its eigenvalue correction (George et al., 2018).

A weight whose gradient is Σ_t a_t ⊗ g_t gets the block A ⊗ G, with A the mean of a aᵀ over the
examples and positions, and G the sum of g gᵀ. Any other leaf counts as a layer whose one input is
1, so that G is its exact block. Every array here has a leading axis of independent groups.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import primitives as p
from ..interpreters.flags import chosen, merge
from ..ir import ArrayType, Raw, Shape, type_of
from ..ops.creation import asarray, eye
from ..ops.elementwise import log, where
from ..ops.matrices import diagonal
from ..primitives.linalg import eigh
from ..primitives.rules import replaced
from ..primitives.shape import accumulator
from ..pytrees.flat import Trained
from ..pytrees.ravel import common
from ..pytrees.tree import register_pytree_node
from ..tensors.handle import ArrayLike, unwrap, wide_raw, wrap
from ..tensors.tensor import Tensor
from ..tracebacks import entry_point
from ..transforms.boundary import called, label
from ..transforms.custom import custom_jvp
from .batches import Batch, Data, Work, as_count
from .outer import Kind, Runs, size_of, swapped
from .statistics import products
from .sweep import Function, Sweep, weights_of


def _moments(left: Raw, right: Raw, max_size: int) -> Raw:
    """Σ left rightᵀ over the examples and positions, or only its diagonal if that is too large."""
    if left.shape[-1] > max_size:
        return p.reduce_sum(p.mul(left, right), axes=(0, 1))
    return p.dot(left, right, labels=((0, 1, 2, 3), (0, 1, 2, 4), (2, 3, 4)))


def _as_factors(gradients: Any) -> dict[Kind, tuple[Raw, Raw]]:
    if type(gradients) is dict:
        return gradients
    count, size = gradients.shape[0], int(math.prod(gradients.shape[1:]))
    ones, whole = p.full((count, 1, 1, 1), 1, gradients.dtype), (count, 1, 1, size)
    return {Kind((("g", size),), False): (ones, p.reshaped(gradients, whole))}


def _factor_sums(sweep: Sweep, max_size: int) -> dict[tuple[int, Kind], Any]:
    """For each leaf and kind of use, Σ a aᵀ, Σ g gᵀ, and how many positions there are in all."""

    def listed(row: list[Any]) -> dict[tuple[int, Kind], tuple[Raw, Raw]]:
        used = chosen(sweep.is_used, enumerate(row))
        return {(i, k): pair for i, x in used for k, pair in _as_factors(x).items()}

    def term(left: list[Any], right: list[Any]) -> list[Raw]:
        pairs = zip(listed(left).values(), listed(right).values())
        return [_moments(g, h, max_size) for (_, g), (_, h) in pairs]

    sums = {}
    for ((leaf, kind), (a, _)), g in zip(listed(sweep.row()).items(), sweep.total(term)):
        positions = a.shape[0] * a.shape[1]
        if kind.hot:
            counts = p.full((1, size_of(kind.runs, "a")), 0, g.dtype)
            index = p.reshaped(a, (1, positions))
            a = p.scatter(counts, index, p.full(index.shape, 1, g.dtype), op="add")
        else:
            a = _moments(a, a, max_size)
        sums[leaf, kind] = wrap(a), wrap(g), wrap(p.size_value(positions))
    return sums


def _trace(factor: Tensor) -> Tensor:
    return (factor if factor.ndim == 2 else diagonal(factor, axis1=1, axis2=2)).sum(-1)


def _times(factor: Tensor, scale: Tensor) -> Tensor:
    return factor * scale.reshape((-1, *[1] * (factor.ndim - 1)))


def _added(factors: Sequence[Tensor]) -> Tensor:
    if len({x.ndim for x in factors}) > 1:
        full = lambda x: x[..., None] * eye(x.shape[-1], dtype=x.dtype)
        factors = [full(x) if x.ndim == 2 else x for x in factors]
    return sum(factors[1:], factors[0])


def _merged(name: str, sums: dict[Kind, Any], type: ArrayType) -> tuple[Runs, Tensor, Tensor]:
    """One leaf's factors.

    A tied embedding is indexed by its rows and also gives them as logits, so its block is a sum of
    Kronecker products. The one product that has the same partial traces takes its place.
    """
    if not sums:  # no batch has used it
        size, dtype = int(type.size), accumulator(type.dtype)
        return (("g", size),), wrap(p.full((1, 1, 1), 1, dtype)), wrap(p.full((1, size), 0, dtype))
    runs = min(kind.runs for kind in sums)
    pairs = []
    for kind, (a, g, count) in sums.items():
        if kind.runs not in (runs, swapped(runs)):
            raise ValueError(f"{name}: the model uses a weight in different ways in two batches")
        a = a / where(count == 0, 1, count).astype(a.dtype)
        pairs.append((a, g) if kind.runs == runs else (g, a))
    if len(pairs) == 1:
        return runs, *pairs[0]
    total = _added([_trace(a) * _trace(g) for a, g in pairs])
    rows = _added([_times(a, _trace(g) / where(total == 0, 1, total)) for a, g in pairs])
    return runs, rows, _added([_times(g, _trace(a)) for a, g in pairs])


@custom_jvp
def _with_slope(x: Tensor, slope: Tensor) -> Tensor:
    return x


_with_slope.defjvp(lambda xs, dxs: (_with_slope(*xs), dxs[0] * xs[1]))


def _eigen(factor: Tensor) -> tuple[Tensor, Tensor | None]:
    """A diagonal factor needs no vectors."""
    if factor.ndim == 2 or factor.shape[-1] <= 1:
        return factor.reshape(factor.shape[:2]), None
    values, vectors = map(wrap, eigh(unwrap(factor), vectors=True))
    # Where only rounding parts two eigenvalues, the vectors' derivative is finite but arbitrary.
    noise = 64 * np.finfo(values.dtype).eps * abs(values).max(-1, keepdims=True)
    is_tied = (values[:, 1:] - values[:, :-1] <= noise).any()
    return values, _with_slope(vectors, where(is_tied, np.nan, 1).astype(values.dtype))


def _unrounded(values: Tensor) -> Tensor:
    """Zeros for the eigenvalues that only rounding has made negative."""
    if 0 in values.shape:
        return values
    noise = math.sqrt(np.finfo(values.dtype).eps) * abs(values).max()
    return where((values < 0) & (values >= -noise), 0, values)


def _order(runs: Runs) -> list[int]:
    return sorted(range(len(runs)), key=lambda i: "bag".index(runs[i][0]))


def _to_matrices(x: Raw, runs: Runs, lead: Shape = ()) -> Raw:
    """An array like a weight, as (groups, rows, columns)."""
    x = p.reshaped(x, (*lead, *(n for _, n in runs)))
    x = p.transpose(x, axes=(*range(len(lead)), *(len(lead) + i for i in _order(runs))))
    return p.reshaped(x, (*lead, *(size_of(runs, owner) for owner in "bag")))


def _from_matrices(x: Raw, runs: Runs, shape: Shape) -> Raw:
    order = _order(runs)
    x = p.reshaped(x, [runs[i][1] for i in order])
    return p.reshaped(p.transpose(x, axes=tuple(map(order.index, range(len(runs))))), shape)


def _turned(x: Raw, basis: Tensor | None, group: int, axis: int, back: bool = False) -> Raw:
    """One axis into the eigenvectors of a factor, or `back`."""
    if basis is None:
        return x
    axes, new = tuple(range(len(x.shape))), len(x.shape)
    own = (axes[group], new, axes[axis]) if back else (axes[group], axes[axis], new)
    return p.dot(x, unwrap(basis), labels=(axes, own, replaced(axes, axes[axis], new)))


def _rotated(x: Raw, bases: Sequence[Tensor | None], back: bool = False) -> Raw:
    return _turned(_turned(x, bases[0], -3, -2, back), bases[1], -3, -1, back)


def _in_eigenbasis(gradients: Any, runs: Runs, block: _Block) -> Raw:
    if type(gradients) is not dict:
        return _rotated(_to_matrices(gradients, runs, gradients.shape[:1]), block.bases)
    a, g = (_turned(x, q, -2, -1) for x, q in zip(gradients[Kind(runs, False)], block.bases))
    return p.dot(a, g, labels=((0, 1, 2, 3), (0, 1, 2, 4), (0, 2, 3, 4)))


class _Block(NamedTuple):
    factors: tuple[Tensor, Tensor]
    bases: tuple[Tensor | None, Tensor | None]
    values: Tensor


class Kronecker:
    """What `kfac` returns: a block-diagonal matrix, known by its eigenvalues and eigenvectors.

    Calling it, or `@`, multiplies a pytree like the parameters. Buffers and frozen parameters are
    no part of it, and come back as zeros. It is a pytree, so it passes through `compile`.
    """

    def __init__(self, outline: Any, blocks: Sequence[_Block]) -> None:
        self._outline, self._blocks = outline, blocks

    def _zeros(self) -> Any:
        treedef, floats, types, _ = self._outline
        return treedef.unflatten(
            merge(floats, (wrap(p.like(t, 0)) for t in types), [0] * len(floats))
        )

    @property
    def factors(self) -> dict[str, tuple[Tensor, Tensor]]:
        """By each trainable leaf's path, as in "0.weight": A for its inputs, G for its outputs.

        Each is (groups, n, n), or (groups, n) if only its diagonal is kept.
        """
        paths = Trained(self._zeros()).paths("")
        return {path.lstrip("."): block.factors for path, block in zip(paths, self._blocks)}

    @property
    def eigenvalues(self) -> Tensor:
        """One for each trainable element, block by block."""
        return wrap(common([unwrap(block.values) for block in self._blocks]))

    def _apply(self, v: Any, scale: Callable[[Tensor], Tensor]) -> Any:
        weights, results = Trained(self._zeros()), []
        vector = weights.converted(v, "Kronecker: the vector")
        for x, runs, (_, bases, values) in zip(vector, self._outline[-1], self._blocks):
            y = wrap(_rotated(_to_matrices(wide_raw(x), runs), bases)) * scale(values)
            y = _from_matrices(_rotated(unwrap(y), bases, back=True), runs, x.shape)
            results.append(p.as_dtype(y, x.dtype))
        return weights.derivative(results)

    @entry_point
    def __call__(self, v: Any) -> Any:
        return self._apply(v, lambda values: values)

    __matmul__ = __call__

    @entry_point
    def solve(self, v: Any, damping: ArrayLike) -> Any:
        """The inverse of K + damping I, times `v`."""
        return self._apply(v, lambda values: 1 / _damped(values, damping))

    @entry_point
    def power(self, v: Any, exponent: float, damping: ArrayLike) -> Any:
        """(K + damping I) ** exponent, times `v`. With -0.5, noise becomes a posterior's draw."""
        by = lambda values: _number("exponent", exponent, values)
        return self._apply(v, lambda values: _damped(values, damping) ** by(values))

    @entry_point
    def logdet(self, damping: ArrayLike) -> Tensor:
        """The logarithm of the determinant of K + damping I."""
        return _added([log(_damped(block.values, damping)).sum() for block in self._blocks])

    def __repr__(self) -> str:
        show = lambda x: f"{x.shape[1]}" if x.ndim == 3 else f"diagonal {x.shape[1]}"
        groups = lambda x: f"{x.shape[0]} of " * (x.shape[0] != 1)
        lines = (
            f"  {k}: {groups(a)}{show(a)} by {show(g)}\n" for k, (a, g) in self.factors.items()
        )
        return f"Kronecker(\n{''.join(lines)})"


register_pytree_node(Kronecker, lambda k: (k._blocks, k._outline), Kronecker)


def _number(what: str, x: ArrayLike, like: Tensor) -> Tensor:
    if (number := asarray(x, like.dtype)).ndim:
        raise TypeError(f"Kronecker: {what} must be one number, but has shape {number.shape}")
    return number


def _damped(values: Tensor, damping: ArrayLike) -> Tensor:
    return values + _number("damping", damping, values)


def kfac(
    model: Function,
    loss: Function | None = None,
    *,
    corrected: bool = False,
    max_size: int = 4096,
) -> Callable[..., Kronecker]:
    """The function `(params, *batch) -> Kronecker`, for Σ `J.T @ H @ J` over the examples.

    J and H are as for `gauss_newton_diagonal`. So `kfac(loss)`, for one example's loss, stands for
    the Fisher matrix, and takes one backward pass. With `corrected`, a second pass over the
    examples replaces each eigenvalue by the exact curvature along its eigenvector. A factor with
    more than `max_size` rows keeps only its diagonal.
    """
    name = label("kfac", model)
    max_size = as_count(name, "max_size", max_size)

    def factor_sums(params: Any, batch: Batch) -> dict[tuple[int, Kind], Any]:
        return _factor_sums(Sweep(name, model, loss, params, batch, lambda *_: True), max_size)

    def curvatures(shared: Any, batch: Batch) -> dict[int, Tensor]:
        params, rough = shared
        layouts = rough._outline[-1]

        def factored(i: int, positions: dict[Kind, int]) -> bool:
            """Whether it is cheaper to turn the factors than the gradient."""
            m, n = (size_of(layouts[i], side) for side in "ag")
            count = positions.get(Kind(layouts[i], False), math.inf)
            return len(positions) == 1 and count * (m * m + n * n) < m * n * (m + n)

        sweep = Sweep(name, model, loss, params, batch, factored)
        along = lambda row: [*map(_in_eigenbasis, row, layouts, rough._blocks)]

        def term(left: list[Any], right: list[Any]) -> list[Raw]:
            turned = along(left)
            return [*map(products, turned, turned if right is left else along(right))]

        return dict(enumerate(map(wrap, sweep.total(term))))

    first, second = Work(name, factor_sums), Work(name, curvatures)

    @entry_point
    @called(name)
    def at(params: Any, /, *batch: Any) -> Kronecker:
        weights, data = weights_of(name, params), Data(name, batch, corrected)
        by_leaf: dict[int, dict[Kind, Any]] = defaultdict(dict)
        for (leaf, kind), sums in first.total(data, params).items():
            by_leaf[leaf][kind] = sums
        layouts, blocks = [], []
        for leaf, type in enumerate(weights.types):
            runs, a, g = _merged(name, by_leaf.pop(leaf, {}), type)
            (rows, left), (columns, right) = _eigen(a), _eigen(g)
            values = _unrounded(rows)[:, :, None] * _unrounded(columns)[:, None]
            layouts.append(runs)
            blocks.append(_Block((a, g), (left, right), values))
        types = tuple(type_of(unwrap(x)) for x in chosen(weights.floats, weights.leaves))
        outline = weights.treedef, tuple(weights.floats), types, tuple(layouts)
        if corrected:
            exact = second.total(data, (params, Kronecker(outline, blocks))).values()
            blocks = [b._replace(values=_unrounded(x)) for b, x in zip(blocks, exact)]
        return Kronecker(outline, blocks)

    return at
