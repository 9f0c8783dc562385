"""Values on the CPU: strided views of buffers, and expressions over them not yet computed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nabla.backends.max.sizes import Size, typical

Shape = tuple[Size, ...]


@dataclass(eq=False)
class Buffer:
    """Memory that the schedule will place.

    It lies at `home` inside another buffer, or wherever `register` points (which is inside one of
    `targets`, or in an argument of the call), or else in the arena.
    """

    size: Size = 0
    scope: object = None
    home: View | None = None
    register: int | None = None
    targets: Sequence[Buffer] = ()

    @property
    def span(self) -> int:
        """Roughly how many bytes it, or the array that it is a slice of, holds."""
        outer = [*self.targets, *([self.home.buffer] if self.home else [])]
        return max([typical(self.size), *(b.span for b in outer if b)])


@dataclass(frozen=True, eq=False)
class View:
    """An array in a buffer; strides and offset count elements.

    With no buffer, each element's value is its own position, which is how `iota` is held.
    """

    buffer: Buffer | None
    dtype: np.dtype
    shape: Shape
    strides: Shape
    offset: Size = 0

    def __post_init__(self) -> None:
        strides = tuple(0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True))
        object.__setattr__(self, "strides", strides)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, View) and self.buffer is other.buffer and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.buffer, self.shape, self.strides, self.offset))

    @property
    def is_dense(self) -> bool:
        return self.buffer is not None and self == dense(
            self.buffer, self.dtype, self.shape, self.offset
        )

    @property
    def footprint(self) -> int:
        """Roughly how many distinct elements of memory it covers."""
        if self.buffer is None:
            return 0
        return math.prod(typical(n) for n, s in zip(self.shape, self.strides) if s != 0)

    def transpose(self, axes: Sequence[int]) -> View:
        shape, strides = (tuple(sizes[i] for i in axes) for sizes in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def broadcast(self, shape: Shape, axes: Sequence[int]) -> View:
        """Axis `i` becomes axis `axes[i]` of `shape`."""
        strides = dict(zip(axes, self.strides))
        return replace(
            self, shape=shape, strides=tuple(strides.get(i, 0) for i in range(len(shape)))
        )

    def window(self, starts: Shape, shape: Shape, steps: Sequence[int] | None = None) -> View:
        offset = self.offset + sum(start * s for start, s in zip(starts, self.strides))
        strides = tuple(s * step for s, step in zip(self.strides, steps or [1] * len(shape)))
        return replace(self, shape=shape, strides=strides, offset=offset)

    def reshape(self, shape: Shape) -> View | None:
        """The same elements in a new shape, or None if that needs a copy."""
        runs = merged_axes(self.shape, self.strides)
        strides: list[Size] = []
        covered: Size = 1
        for n in reversed(shape):
            strides.append(runs[-1][1] * covered if runs else 0)
            covered = covered * n
            if runs and covered == runs[-1][0]:
                runs.pop()
                covered = 1
        return None if runs else replace(self, shape=shape, strides=tuple(reversed(strides)))


def merged_axes(shape: Shape, strides: Shape) -> list[tuple[Size, Size]]:
    """The fewest (size, stride) pairs that visit the same elements in the same order."""
    runs: list[tuple[Size, Size]] = []
    for n, stride in zip(shape, strides):
        if runs and n != 1 and runs[-1][1] == n * stride:
            runs[-1] = (runs[-1][0] * n, stride)
        elif n != 1:
            runs.append((n, stride))
    return runs


def dense(buffer: Buffer | None, dtype: np.dtype, shape: Shape, offset: Size = 0) -> View:
    strides = tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
    return View(buffer, dtype, shape, strides, offset)


@dataclass(frozen=True, eq=False)
class Formula:
    """An elementwise function: Mojo text in which `{0}`, `{1}`... stand for the operands.

    `{w}` stands for the number of lanes. A constant has `bits` in place of text. `cost` is in
    cycles per vector, operands included.
    """

    text: str
    dtype: np.dtype
    shape: Shape
    operands: tuple[Value, ...] = ()
    own_cost: int = 1
    bits: int | None = None
    cost: int = field(init=False)
    terms: int = field(init=False)

    def __post_init__(self) -> None:
        inner = [x for x in self.operands if isinstance(x, Formula)]
        object.__setattr__(self, "cost", self.own_cost + sum(x.cost for x in inner))
        object.__setattr__(self, "terms", 1 + len(self.operands) + sum(x.terms for x in inner))


Value = View | Formula


def views_in(value: Value) -> Iterator[View]:
    if isinstance(value, View):
        yield value
    else:
        for operand in value.operands:
            yield from views_in(operand)


def rearrange(value: Value, shape: Shape, change: Callable[[View], Any]) -> Value:
    """Moves a change of layout, whose result has `shape`, down to the views of an expression."""
    if isinstance(value, View):
        return change(value)
    operands = tuple(rearrange(x, shape, change) for x in value.operands)
    return Formula(value.text, value.dtype, shape, operands, value.own_cost, value.bits)
