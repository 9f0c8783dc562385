"""All that the engine holds ready: whole kernels, and the interpreter's steps.

Each has a name, and `source` is the Mojo that hands out their addresses in the order of `names`.
The steps are made from the rows of `formulas.py`, as compiled loops are.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from nabla.backends.max import target
from nabla.backends.max.cpu import formulas
from nabla.backends.max.cpu.formulas import BOOL, mojo_dtype, stored_dtype, unsigned
from nabla.backends.max.cpu.views import Formula, Value, dense

IMPORTS = """\
from std.math import ceil, floor, sqrt
from std.memory import bitcast

from {package}.angles import acos, acosh, asin, asinh, atan2, atanh, cosh, sine, sinh
from {package}.maths import *
from {package}.memory import *
from {package}.powers import power
from {package}.special import erf, erf_inv, erfc, erfcx, lgamma, ndtri, polygamma
"""
CUMSUM_LANES, MATRIX_LANES = 16, 8
_FLOATS: list[np.dtype] = [np.dtype("float32"), np.dtype("float64")]
_ACCUMULATED = _FLOATS + [np.dtype(name) for name in ("int32", "int64", "uint32", "uint64")]
_BITS = [np.dtype(f"u{size}") for size in (1, 2, 4, 8)]
_REDUCTIONS = "add", "mul", "maximum", "minimum"


def combining(dtype: np.dtype, op: str) -> str:
    """The parameters of a kernel that combines by `op`. Most need not know an integer's sign."""
    is_blind = op == "set" or (dtype.kind == "i" and op in ("add", "mul"))
    return f'{stored_dtype(unsigned(dtype) if is_blind else dtype)}, "{op}"'


def product_lanes(dtype: np.dtype) -> list[int]:
    most = target.vector_bytes() // dtype.itemsize
    return [lanes for lanes in (4, 8) if lanes < most] + [most]


def product_tiles(dtype: np.dtype, lanes: int) -> list[tuple[int, int]]:
    """The rows and vectors of the register tiles. Narrow vectors serve rows that fit in one."""
    if lanes * dtype.itemsize < target.vector_bytes():
        return [(8, 1)]
    if target.vector_registers() == 32:
        return [(6, 4), (8, 3), (4, 4), (4, 3), (8, 2), (4, 2), (8, 1)]
    return [(6, 2), (4, 3), (4, 2), (8, 1)]


def small_products(dtype: np.dtype) -> dict[tuple[int, int], str]:
    """The kernels for small products, by the lanes and the vectors of their tiles of four rows."""
    tiles = {(w, nv) for w in product_lanes(dtype) for _, nv in product_tiles(dtype, w)}
    return {(w, nv): f"small_product[{mojo_dtype(dtype)}, {w}, {nv}]" for w, nv in sorted(tiles)}


def dots(dtype: np.dtype) -> tuple[str, int, int]:
    """The kernel for skinny products, its lanes, and the columns of its tile of four rows."""
    lanes, columns = product_lanes(dtype)[-1], target.vector_registers() // 8
    return f"dots[{mojo_dtype(dtype)}, {lanes}, {columns}]", lanes, columns


@functools.lru_cache(4096)
def step(text: str, result: np.dtype, *operands: np.dtype) -> str:
    """The name of the step for a formula."""
    if text.startswith("bitcast"):
        return copy(result)
    dtypes = [result, *operands]
    if text == formulas.SELECT:
        dtypes = [unsigned(result), BOOL, unsigned(result), unsigned(result)]
    elif text in formulas.SIGN_BLIND:
        dtypes = [unsigned(dtype) if dtype.kind == "i" else dtype for dtype in dtypes]
    return "\n".join([text, *map(mojo_dtype, dtypes)])


def copy(dtype: np.dtype) -> str:
    return step("{0}", unsigned(dtype), unsigned(dtype))


def _kernels() -> Iterator[str]:
    yield from ("interpret", "clear", "pivot_columns")
    for kernel in ("solve", "slogdet", "cholesky"):
        yield from (f"{kernel}[{lanes}]" for lanes in (1, MATRIX_LANES))
    for dtype in _FLOATS:
        yield f"scatter_sum[{mojo_dtype(dtype)}]"
        yield dots(dtype)[0]
        yield from small_products(dtype).values()
        for lanes in product_lanes(dtype):
            for rows, vectors in product_tiles(dtype, lanes):
                yield f"contract[{mojo_dtype(dtype)}, {lanes}, {rows}, {vectors}]"
    for dtype in _BITS:
        yield from (f"gather[{mojo_dtype(dtype)}]", f"scatter[{combining(dtype, 'set')}]")
    for dtype in _ACCUMULATED:
        name = mojo_dtype(dtype)
        yield from (f"scatter[{combining(dtype, op)}]" for op in _REDUCTIONS)
        if dtype.kind != "i":
            yield from (f"cumsum[{name}, {lanes}]" for lanes in (1, CUMSUM_LANES))
        yield from (f"position[{name}, True]", f"position[{name}, False]", f"argsort[{name}]")


def _moves() -> Iterator[str]:
    yield "count_rows"
    for dtype in _BITS:
        yield from (f"read_rows[{mojo_dtype(dtype)}]", f"write_rows[{combining(dtype, 'set')}]")
    for dtype in _ACCUMULATED:
        yield f"write_rows[{combining(dtype, 'add')}]"
        for way, op in itertools.product(("down", "across"), _REDUCTIONS):
            yield f"reduce_{way}[{combining(dtype, op)}]"


def _steps(value: Value) -> Iterator[str]:
    if isinstance(value, Formula) and value.operands:
        yield step(value.text, value.dtype, *(x.dtype for x in value.operands))
        for operand in value.operands:
            yield from _steps(operand)


@functools.lru_cache(1024)
def composed(outer: str, position: int, inner: str, arity: int) -> str:
    """The text of one formula with another as an operand, whose own operands take its place."""
    before = [f"{{{i}}}" for i in range(position)]
    own = inner.format(*(f"{{{position + i}}}" for i in range(arity)), w="{w}")
    after = [f"{{{position + arity + i}}}" for i in range(4)]
    return outer.format(*before, f"({own})", *after, w="{w}")


@functools.cache
def pairs() -> frozenset[str]:
    """Two cheap formulas in one step, which spares a trip through memory."""
    return frozenset(_pairs())


def _pairs() -> Iterator[str]:
    add, sub, mul, maximum, less = (formulas.TABLE[n][0] for n in "add sub mul maximum lt".split())
    for dtype in _FLOATS:
        for inner, outer in itertools.product((add, sub, mul), (add, sub, mul)):
            yield from (step(composed(outer, i, inner, 2), *[dtype] * 4) for i in range(2))
        yield step(composed(maximum, 0, add, 2), *[dtype] * 4)
        yield step(composed(formulas.SELECT, 0, less, 2), *[dtype] * 5)


def _formulas() -> Iterator[str]:
    yield from map(copy, _BITS)
    yield from _pairs()
    for value in formulas.every_kind(lambda dtype: dense(None, dtype, ())):
        yield from _steps(value)


@functools.cache
def _entries() -> tuple[list[str], ...]:
    return tuple(list(dict.fromkeys(group)) for group in (_kernels(), _moves(), _formulas()))


def names() -> list[str]:
    return [name for group in _entries() for name in group]


def _definition(function: str, name: str) -> str:
    text, result, *operands = name.split("\n")
    values = [
        f"x{i}.next[{dtype}]()" if "bool" not in dtype else f"x{i}.next[DType.uint8]().ne(0)"
        for i, dtype in enumerate(operands, 1)
    ]
    value = text.format(*values, w="LANES")
    if "bool" in result:
        value = f"({value}).cast[DType.uint8]()"
    streams = "".join(f"    var x{i} = Stream(at, bases, {i})\n" for i in range(len(operands) + 1))
    head = f'def {function}(at: Int, bases: Int, count: Int) abi("C"):\n'
    loop = f"    var n = count\n    while n > 0:\n        x0.put({value})\n        n -= LANES\n"
    return head + streams + loop


def source() -> str:
    kernels, moves, steps = _entries()
    functions = [f"step{i}" for i in range(len(steps))]
    addresses = [f"kernel_address({name})" for name in kernels]
    addresses += [f"step_address({name})" for name in moves + functions]
    return "\n".join(
        [
            IMPORTS.format(package=""),
            "from .contract import contract, dots",
            "from .indexing import argsort, clear, cumsum, gather, position, scatter",
            "from .indexing import scatter_sum",
            "from .linalg import cholesky, pivot_columns, slogdet, solve",
            "from .small import small_product",
            "from .interpreter import *\n",
            *map(_definition, functions, steps),
            "def publish(table: Int):",
            *(f"    set_word(table, {i}, {address})" for i, address in enumerate(addresses)),
        ]
    )
