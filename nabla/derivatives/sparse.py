"""Jacobians and Hessians that stay compressed, and the Hessian's diagonal."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import numpy as np

from .. import primitives as p
from ..interpreters.batch import Axis
from ..interpreters.flags import cut
from ..interpreters.stage import stage
from ..ir import Raw
from ..ir.types import refuse_complex
from ..passes.sparsity import Pattern
from ..pytrees.ravel import common, join, starts_of
from ..pytrees.tree import register_pytree_node
from ..tensors.handle import printable, promote, unwrap, wrap
from ..tensors.tensor import Tensor
from ..transforms.autodiff import Argnums, Differentiated, grad, scalar_only
from ..transforms.boundary import label, transformed
from .jacobian import push_forward
from .matrix import Entries, LinearMap, Plan, dense_block, over_range, seed

P = ParamSpec("P")
CHUNK_ELEMENTS = 1 << 25  # about how many a chunk of passes writes, unless the user chooses


class SparseMatrix:
    """A matrix that holds `data[k]` at `(rows[k], columns[k])`, and zeros elsewhere.

    It is a pytree whose one leaf is `data`, so it passes through `compile`, `grad` and `vmap`.
    SciPy's iterative solvers take it as it is. `np.asarray` makes it dense.
    """

    def __init__(self, data: Tensor, pattern: Pattern) -> None:
        self.data, self._pattern = data, pattern

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and of columns."""
        return self._pattern.shape

    @property
    def dtype(self) -> np.dtype:
        """The dtype of `data`."""
        return self.data.dtype

    @property
    def nnz(self) -> int:
        """How many entries are stored. Some may be zero for this input."""
        return len(self._pattern.rows)

    @property
    def rows(self) -> np.ndarray:
        """The row of each stored entry, in rising order."""
        return np.broadcast_to(self._pattern.rows, self.nnz)

    @property
    def columns(self) -> np.ndarray:
        """The column of each stored entry."""
        return np.broadcast_to(self._pattern.columns, self.nnz)

    def _single(self, use: str) -> Tensor:
        if self.data.shape != (self.nnz,):
            raise ValueError(
                f"{use} needs one matrix, but its data has shape {self.data.shape}. Call it under "
                "vmap, or pick one with nb.tree_map(lambda data: data[i], matrix)."
            )
        return self.data

    def to_scipy(self) -> Any:
        """A `scipy.sparse.csr_array`; 16-bit floats, which SciPy lacks, become float32."""
        import scipy.sparse

        data = printable(np.asarray(self._single("to_scipy")))
        starts = np.append(0, self._pattern.row_lengths.cumsum())
        data = data.astype(np.promote_types(data.dtype, np.float32))
        return scipy.sparse.csr_array((data, self.columns.copy(), starts), shape=self.shape)

    def to_dense(self) -> Tensor:
        """The whole matrix, zeros included."""
        data = self._single("to_dense")
        entries = Entries(self._pattern.rows, self._pattern.columns, unwrap(data))
        return wrap(dense_block(entries, *(data._type.with_shape((n,)) for n in self.shape)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a SparseMatrix cannot become a dense array without a copy")
        return np.array(self.to_dense(), dtype)

    @property
    def T(self) -> SparseMatrix:
        """The transpose."""
        order = np.argsort(self.columns, kind="stable")
        pattern = Pattern(self.shape[::-1], self.columns[order], self.rows[order])
        return SparseMatrix(wrap(p.gather(unwrap(self._single(".T")), order)), pattern)

    def _times(self, x: Any, rows: np.ndarray, columns: np.ndarray, shape: Sequence[int]) -> Tensor:
        data, x = promote(self._single("a product"), x)
        if len(x.shape) not in (1, 2) or x.shape[0] != shape[1]:
            raise ValueError(f"cannot multiply a sparse matrix of shape {shape} by shape {x.shape}")
        picked = p.gather(x, columns)
        zeros = p.full((shape[0], *x.shape[1:]), 0, x.dtype)
        return wrap(p.scatter(zeros, rows, p.mul(p.leading(data, picked.shape), picked), op="add"))

    def __matmul__(self, x: Any) -> Tensor:
        """The product with a vector or a dense matrix."""
        return self._times(x, self._pattern.rows, self._pattern.columns, self.shape)

    __call__ = __matmul__

    def matvec(self, x: Any) -> np.ndarray:
        """`self @ x` as a NumPy array, for SciPy."""
        return (self @ x).to_numpy()

    def rmatvec(self, x: Any) -> np.ndarray:
        """`self.T @ x` as a NumPy array, for SciPy."""
        return self._times(
            x, self._pattern.columns, self._pattern.rows, self.shape[::-1]
        ).to_numpy()

    def __repr__(self) -> str:
        return f"SparseMatrix(shape={self.shape}, data={self.data!r})"


register_pytree_node(
    SparseMatrix,
    lambda matrix: ([matrix.data], matrix._pattern),
    lambda pattern, children: SparseMatrix(children[0], pattern),
    lambda _: [".data"],
)


def _derivative(flat: Differentiated) -> LinearMap:
    """Stages the primals too, so that no value of theirs can shape the pattern."""
    primals, n = flat.inputs.values, len(flat.inputs.values)
    column = lambda *args: push_forward(flat, args[:n])(*args[n:])
    program, captured = stage(column, flat.inputs.types * 2, flat.name)
    refuse_complex(flat.name, *(t.dtype for t in flat.inputs.types + flat.outputs.types))
    return LinearMap(program, captured, flat.count, flat.name, primals)


def _chunk(linear: LinearMap, passes: int, chunk_size: int | None) -> int | None:
    if chunk_size is not None:
        return chunk_size
    fitting = max(CHUNK_ELEMENTS // max(linear.work, 1), 8)
    return fitting if fitting < passes else None


def _compressed(plan: Plan, chunk_size: int | None) -> tuple[SparseMatrix, list[Raw]]:
    linear = plan.map
    blocks, rest = plan.evaluate(_chunk(linear, plan.passes, chunk_size))
    keys, values = [], []
    for row, top in zip(blocks, starts_of(linear.out_types)):
        for entries, left in zip(row, starts_of(linear.in_types)):
            keys.append((entries.rows + top) * plan.pattern.shape[1] + entries.columns + left)
            values.append(entries.values)
    data = common(values)
    if len(values) > 1 or len(plan.long):
        data = p.gather(data, np.argsort(np.concatenate([plan.long[:0], *keys]), kind="stable"))
    return SparseMatrix(wrap(data), plan.pattern), rest


def _sparse(
    name: str,
    fun: Callable[..., Any],
    inner: Callable[..., Any],
    argnums: Argnums,
    has_aux: bool,
    chunk_size: int | None,
) -> Callable[..., Any]:
    @transformed(fun)
    def sparse(*args: Any, **kwargs: Any) -> Any:
        flat = Differentiated(name, inner, args, kwargs, argnums, has_aux)
        matrix, aux = _compressed(_derivative(flat).plan(), chunk_size)
        return (matrix, flat.aux.rebuild(aux)) if has_aux else matrix

    return sparse


def sparse_jacobian(
    fun: Callable[P, Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    chunk_size: int | None = None,
) -> Callable[P, Any]:
    """The Jacobian as a `SparseMatrix`, whose pattern holds at every point of differentiation.

    Unless it is compiled, the other arguments and captured values narrow the pattern.
    Rows follow `ravel(output)` and columns `ravel(argument)`. The dense matrix is never built.
    `fun` is traced, and the pattern is found on each call unless the result is compiled.
    """
    return _sparse(label("sparse_jacobian", fun), fun, fun, argnums, has_aux, chunk_size)


def sparse_hessian(
    fun: Callable[P, Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    chunk_size: int | None = None,
) -> Callable[P, Any]:
    """The Hessian of a scalar function as a `SparseMatrix`; see `sparse_jacobian`."""
    name = label("sparse_hessian", fun)
    gradient = grad(scalar_only(name, fun, has_aux), argnums, has_aux)
    return _sparse(name, fun, gradient, argnums, has_aux, chunk_size)


def _diagonal(linear: LinearMap, chunk_size: int | None) -> tuple[list[Raw], list[Raw]]:
    """The diagonal of a map between like spaces, shaped as its inputs; and further outputs."""
    types = linear.in_types
    for size in linear.symbols:
        int(size)
    if plan := linear.cheaper_plan():
        blocks, rest = plan.evaluate(_chunk(linear, plan.passes, chunk_size))
        parts = []
        for i, type in enumerate(types):
            rows, columns, values = blocks[i][i]
            on = np.flatnonzero(rows == columns)
            part = p.scatter(join([p.like(type, 0)]), rows[on], p.gather(values, on), op="add")
            parts.append(p.reshaped(part, type.shape))
        return parts, rest

    starts = starts_of(types)

    def entry(i: Raw) -> list[Raw]:
        columns, rest = cut(linear(*seed(i, types)), len(types))
        own = [p.reshape(p.sub(i, p.size_value(start)), shape=(1,)) for start in starts]
        clamped = lambda k, n: p.minimum(p.maximum(k, p.like(k, 0)), p.like(k, n - 1))
        picks = [
            p.gather(join([x]), clamped(k, t.size)) if t.size else p.full((1,), 0, t.dtype)
            for x, k, t in zip(columns, own, types)
        ]
        return picks + rest

    outs, batched = over_range(
        entry, starts[-1], _chunk(linear, starts[-1], chunk_size), linear.name
    )
    picks, rest = cut(outs, len(types))
    triples = zip(Axis(starts[-1]).spread(picks, batched), starts, types)
    return [p.reshaped(p.slice_axis(x, 0, start, t.size), t.shape) for x, start, t in triples], rest


def hessian_diagonal(
    fun: Callable[P, Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    chunk_size: int | None = None,
) -> Callable[P, Any]:
    """The exact diagonal of a scalar function's Hessian, in the structure of its gradient.

    A sparse Hessian takes a few passes. A dense one takes one for each element, `chunk_size` at a
    time, and by default few enough that the matrix is never in memory.
    """
    name = label("hessian_diagonal", fun)
    gradient = grad(scalar_only(name, fun, has_aux), argnums, has_aux)

    @transformed(fun)
    def diagonal(*args: P.args, **kwargs: P.kwargs) -> Any:
        flat = Differentiated(name, gradient, args, kwargs, argnums, has_aux)
        parts, aux = _diagonal(_derivative(flat), chunk_size)
        result = flat.inputs.fill(map(wrap, parts))
        return (result, flat.aux.rebuild(aux)) if has_aux else result

    return diagonal
