"""The matrix of a linear function: from every unit vector, or from a few sums of them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .. import primitives as p
from ..errors import NotDifferentiableError
from ..interpreters.basics import instantiate
from ..interpreters.batch import Axis, batch
from ..interpreters.core import user_line
from ..interpreters.cotangents import Linear, unmasked
from ..interpreters.eval import eval_program
from ..interpreters.flags import cut
from ..interpreters.partial_eval import split_program
from ..interpreters.stage import FlatFunction, stage_closed
from ..interpreters.transpose import transpose
from ..ir import CPU, ArrayType, Program, Raw, is_inexact
from ..ir.effects import has_collective
from ..passes import cost, sparsity
from ..passes.notes import Subject, listener, note
from ..passes.sparsity import Pattern
from ..primitives.call import with_fixed_calls
from ..pytrees.ravel import join, starts_of
from ..tensors.handle import HOST
from ..tensors.scope import scopes
from ..transforms.vmap import map_in_chunks
from .deferred import compiled_within, is_worth_study

# Detection handles an entry in the time of about 20 element writes. It may take a fixed allowance,
# which is small beside tracing, and a share of one dense evaluation.
ALLOWANCE, SHARE, STEP_COST = 60_000, 1 / 200, 1000
ONCE_SHARE = 1 / 50  # an eager pass is unfused, and several times dearer
CACHE_BYTES = 1 << 18  # for one array, of the several that are live
MIN_CHUNK = 32  # fewer rows would starve a matrix product
MAX_ENTRIES = 200_000_000  # handled when a pattern is demanded, beyond a multiple of one pass

DENSE = "Give chunk_size to bound the memory, or use products with it, such as jvp, vjp or hvp."


def seed(i: Raw, types: Sequence[ArrayType], colors: np.ndarray | None = None) -> list[Raw]:
    """Ones at the elements of colour `i`; by default each element has a colour of its own."""
    parts = []
    for type, start in zip(types, starts_of(types)):
        if colors is None:
            hit = p.eq(p.repeat(p.sub(i, p.size_value(start)), type.size), p.iota(size=type.size))
        else:
            hit = p.eq(p.repeat(i, type.size), colors[start : start + type.size])
        parts.append(p.reshaped(p.as_dtype(hit, type.dtype), type.shape))
    return parts


def over_range(
    fun: FlatFunction, count: Any, chunk_size: int | None, name: str
) -> tuple[list[Raw], list[bool]]:
    """`fun(i)` for each `i` below `count`, and which of its outputs vary."""
    if chunk_size is None:
        return batch(fun, Axis(count), [p.iota(size=count)], [True])
    return map_in_chunks(fun, [p.iota(size=count)], chunk_size, name)


class Entries(NamedTuple):
    """Entries of one block of a matrix, numbered within the block."""

    rows: np.ndarray
    columns: np.ndarray
    values: Raw

    def transposed(self) -> Entries:
        return Entries(self.columns, self.rows, self.values)


def _is_exact() -> bool:
    """Whether rounding must not change, as it may in a product over fewer vectors."""
    return bool(scopes.capture and scopes.capture.exact)


class LinearMap:
    """A staged function, whose first `count` outputs are linear in its last inputs.

    Before those it takes what it `captured`, and then the `point` at which it is a derivative. Its
    matrix has a row for each element of those outputs, and a column for each of those inputs.
    """

    def __init__(
        self,
        program: Program,
        captured: list[Raw],
        count: int,
        name: str,
        point: Sequence[Raw] = (),
    ) -> None:
        self.program, self.captured, self.name = program, captured, name
        self.fixed = [*captured, *point]
        self.linear = with_fixed_calls(program.pruned(program.outputs[:count], effects=False))
        self.in_types, self.out_types = program.in_types[len(self.fixed) :], self.linear.out_types

    def __call__(self, *args: Raw) -> list[Raw]:
        return eval_program(self.program, [*self.fixed, *args])

    @cached_property
    def symbols(self) -> list[Any]:
        return sparsity.symbolic_sizes(self.linear)

    @cached_property
    def work(self) -> int:
        """What one pass costs, with its seed and its result, in elements."""
        ends = sum(map(cost.elements, self.in_types + self.out_types))
        return ends + cost.work(sparsity.varying_equations(self.linear, len(self.fixed)))

    def cache_chunk(self) -> int | None:
        """How many passes fit the processor's cache, if all at once would stream through memory."""
        program, width = self.linear, starts_of(self.in_types)[-1]
        if width < 8 * MIN_CHUNK or _is_exact():
            return None
        looped = any(e.primitive.control_flow or e.primitive.host for e in program.walk())
        elsewhere = any(t.device != CPU for t in program.in_types)
        if looped or elsewhere or self.program.effects or self.symbols:
            return None
        if self.work < 16 * starts_of(self.out_types)[-1]:  # joining the chunks would cost more
            return None
        size = lambda t: t.size * t.dtype.itemsize
        made = sparsity.varying_equations(program, len(self.fixed))
        largest = max([1, *(size(v.type) for e in made for v in e.outputs)])
        # Each chunk reads the weights again, so it has to be at least as large as they are.
        chunk = max(max([CACHE_BYTES, *map(size, program.in_types)]) // largest, MIN_CHUNK)
        if width < 8 * chunk:
            return None
        if listener.on:
            text = f"Its passes are taken {chunk} at a time, so that they stay in cache."
            self._note(text, what="passes")
        return chunk

    def _pattern(self, budget: float, step_cost: float, floats: bool = True) -> Pattern:
        constants = sparsity.constants_behind(self.captured, budget)
        constants = [
            x if floats or x is None or not is_inexact(x.dtype) else None for x in constants
        ]
        constants += [None] * (len(self.fixed) - len(constants))
        return sparsity.find_pattern(self.linear, constants, budget, step_cost)

    def _is_collective(self) -> bool:
        """Participants may hold different constants, yet must make the same number of passes."""
        return has_collective(self.program.effects)

    def _has_finite_slopes(self) -> bool:
        """Whether a zero factor surely ends a dependence, as it does not in sqrt(x) ** 2 at 0."""
        if not all(type(x) in HOST for x in self.fixed):
            return False
        products = eval_program(self.linear, [*self.fixed, *(p.like(t, 1) for t in self.in_types)])
        return all(np.isfinite(x).all() for x in products)

    def cheaper_plan(self, once: bool = False) -> Plan | None:
        """A plan, if one is found quickly and beats a pass for every column.

        One that is used only `once` gets no allowance, but knows the values of the slopes.
        """
        width, work = starts_of(self.in_types)[-1], self.work
        if once and not is_worth_study(self.linear, width * work):
            return None
        if self._is_collective():
            return self._declined("The function uses a collective.", "Move that out of it.")
        if self.symbols:
            return self._declined("It has a dynamic size.", "Leave that out of dynamic_dims.")
        if _is_exact() or any(x.exact for x in compiled_within(self.linear)):
            return self._declined("exact=True forbids taking fewer passes.", "Leave that out.")
        budget = ONCE_SHARE * width * work if once else ALLOWANCE + SHARE * width * work
        try:
            pattern = self._pattern(budget, STEP_COST)
            if once and not self._has_finite_slopes():
                pattern = self._pattern(budget, STEP_COST, floats=False)
        except sparsity.OverBudget:
            return self._declined(
                "No sparse pattern was found in the time allowed.",
                f"{DENSE} If it is sparse, close over its indices and masks as NumPy arrays, and "
                "use sparse_jacobian or sparse_hessian, which search for longer.",
            )
        if 2 * len(pattern.rows) > width * pattern.shape[0]:
            return self._declined("More than half of its entries may be nonzero.", DENSE)
        plan = Plan(self, pattern)
        saved = width - plan.passes
        if saved < plan.passes or saved * work <= 8 * len(pattern.rows):
            return self._declined("Its pattern would save too little work.", DENSE)
        if listener.on:
            text = f"It is sparse, so it takes {plan.passes:,} passes in place of {width:,}."
            self._note(text)
        return plan

    def _note(self, text: str, advice: str = "", what: str = "matrix") -> None:
        if self.out_types:
            shape = starts_of(self.out_types)[-1], starts_of(self.in_types)[-1]
            subject = Subject(self.out_types[0].with_shape(shape), user_line())
            note(subject, text, advice, f"{what} of {self.name}")

    def _declined(self, why: str, advice: str) -> Plan | None:
        if listener.on:
            self._note(why, advice)
        return None

    def plan(self) -> Plan:
        """A plan at almost any cost. Symbolic sizes become static."""
        if self._is_collective():
            raise ValueError(f"{self.name}: the function uses a collective; use jacfwd or hessian")
        for size in self.symbols:
            int(size)
        budget = MAX_ENTRIES + 64 * self.work
        try:
            return Plan(self, self._pattern(budget, 0))
        except sparsity.OverBudget:
            raise ValueError(
                f"{self.name}: the matrix is not sparse, as far as its operations show: finding "
                f"its pattern takes tens of millions of entries. Indices and masks narrow it only "
                "if they are constant, as NumPy arrays that the function closes over are. For a "
                "dense matrix use jacfwd or hessian with chunk_size, or products with it."
            ) from None

    def transposed(self) -> LinearMap | None:
        """The map of the transposed matrix, if there is one to be had."""
        unknown = [False] * len(self.fixed) + [True] * len(self.in_types)
        made = [
            v.type for e in split_program(self.linear, unknown).unknown.walk() for v in e.outputs
        ]
        if not all(is_inexact(t.dtype) for t in self.in_types + self.out_types + made):
            return None  # a custom rule that compares its tangents is not linear

        def backwards(*args: Raw) -> list[Raw]:
            fixed, cotangents = cut(args, len(self.fixed))
            results = transpose(self.linear, [*fixed, *map(Linear, self.in_types)], cotangents)
            return list(map(instantiate, map(unmasked, results[len(fixed) :]), self.in_types))

        try:
            types = self.linear.in_types[: len(self.fixed)] + self.out_types
            program = stage_closed(backwards, types).pruned(effects=False)
        except NotDifferentiableError:  # as through a while loop
            return None
        result = LinearMap(program, self.fixed, len(self.in_types), self.name)
        return None if result._is_collective() else result


class Plan:
    """How to get a pattern's entries: a pass for each colour, and one back for each long row."""

    def __init__(self, map: LinearMap, pattern: Pattern) -> None:
        self.map, self.pattern = map, pattern
        long = sparsity.long_rows(pattern)
        self.backwards = map.transposed() if len(long) else None
        self.long = long if self.backwards else long[:0]
        self.row_colors = np.full(pattern.shape[0], -1)
        self.row_colors[self.long] = np.arange(len(self.long))
        self.is_long = self.row_colors[pattern.rows] >= 0
        self.colors = sparsity.color_columns(pattern.only(~self.is_long))
        self.count = int(self.colors.max(initial=0)) + 1
        self.passes = self.count + len(self.long)

    def _products(
        self, map: LinearMap, colors: np.ndarray, count: int, chunk_size: int | None
    ) -> tuple[list[Raw], list[Raw]]:
        """Each output's products, end to end, and the further outputs."""
        fun = lambda i: map(*seed(i, map.in_types, colors))
        outs, batched = over_range(fun, count, chunk_size, map.name)
        products, rest = cut(outs, len(map.out_types))
        return [join([x]) for x in Axis(count).spread(products, batched)], rest

    def evaluate(self, chunk_size: int | None) -> tuple[list[list[Entries]], list[Raw]]:
        """The entries of each block, by output and then by input, and the further outputs."""
        map, rows, columns = self.map, self.pattern.rows, self.pattern.columns
        products, rest = self._products(map, self.colors, self.count, chunk_size)
        if self.backwards:
            back, _ = self._products(self.backwards, self.row_colors, len(self.long), chunk_size)
        tops, lefts = starts_of(map.out_types), starts_of(map.in_types)
        width = len(map.in_types)
        block = (np.searchsorted(tops, rows, "right") - 1) * width
        block += np.searchsorted(lefts, columns, "right") - 1
        keys = 2 * block + self.is_long
        counts = np.bincount(keys, minlength=2 * width * len(products))
        groups = iter(np.split(np.argsort(keys, kind="stable"), counts.cumsum()))

        def entries(i: int, j: int) -> Entries:
            short, long, out = next(groups), next(groups), map.out_types[i]
            places = self.colors[columns[short]] * out.size + rows[short] - tops[i]
            values = p.gather(products[i], places)
            if len(long):
                places = (
                    self.row_colors[rows[long]] * map.in_types[j].size + columns[long] - lefts[j]
                )
                values = join([values, p.as_dtype(p.gather(back[j], places), out.dtype)])
            both = np.concatenate([short, long])
            return Entries(rows[both] - tops[i], columns[both] - lefts[j], values)

        return [[entries(i, j) for j in range(width)] for i in range(len(products))], rest


def dense_block(entries: Entries, rows: ArrayType, columns: ArrayType) -> Raw:
    """The array of shape `rows.shape + columns.shape` that is zero but for these entries."""
    flat = p.full((rows.size * columns.size,), 0, entries.values.dtype)
    if len(entries.rows):
        places = entries.rows * columns.size + entries.columns
        flat = p.scatter(flat, places, entries.values, op="add")
    return p.reshaped(flat, rows.shape + columns.shape)
