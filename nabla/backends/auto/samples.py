"""Inputs on which to check and time a Program."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ...ir import ArrayType, Dim, Equation, Program, Raw, is_float
from ...primitives import while_
from ...primitives.callback import callback
from ...primitives.effects import ERRORS

Sample = Sequence[np.ndarray | ArrayType]  # a type stands for an array that was too large to keep

REFUSALS = tuple(ERRORS.values())  # what a Program raises when it dislikes its inputs
_KEPT_BYTES = 4 << 20
_GUESSED_SIZE = 8


def keep(args: Sequence[Raw]) -> list[np.ndarray | ArrayType]:
    """Copies of the arguments that are cheap to keep, indices first: they cannot be made up."""
    kept: list[np.ndarray | ArrayType] = [ArrayType(x.shape, x.dtype) for x in args]
    room = _KEPT_BYTES
    for i in sorted(range(len(args)), key=lambda i: (is_float(args[i].dtype), args[i].nbytes)):
        if args[i].nbytes <= room:
            kept[i], room = np.array(args[i]), room - args[i].nbytes
    return kept


def complete(program: Program, sample: Sample | None) -> list[np.ndarray]:
    """Arrays for every input: small positive floats, or zeros, where the sample has none."""
    if sample is None:
        sizes: dict[str, int] = defaultdict(lambda: _GUESSED_SIZE)
        sample = [
            t.with_shape(tuple(n.evaluate(sizes) if type(n) is Dim else n for n in t.shape))
            for t in program.in_types
        ]
    random = np.random.default_rng(0)

    def made_up(t: ArrayType) -> np.ndarray:
        if is_float(t.dtype):
            return random.uniform(0.01, 0.1, t.shape).astype(t.dtype)
        return np.zeros(t.shape, t.dtype)

    return [made_up(x) if isinstance(x, ArrayType) else np.asarray(x) for x in sample]


def shaken(args: Sequence[np.ndarray], amount: float, seed: int, floor: float = 0) -> list[Raw]:
    """Each float moved by up to `amount` of itself, and zeros raised by up to `floor`.

    Signs stay, so that roots and logarithms stay defined. Integers stay, so that indices do too.
    """
    random = np.random.default_rng(seed)

    def shake(x: np.ndarray) -> np.ndarray:
        noise, wide = random.uniform(-1, 1, x.shape), x.astype(np.float64)
        return np.where(wide == 0, floor * abs(noise), wide * (1 + amount * noise)).astype(x.dtype)

    return [shake(x) if is_float(x.dtype) else x for x in args]


def has_open_loop(program: Program) -> bool:
    """Whether it might never end on inputs that the user did not give."""
    return any(equation.primitive is while_ for equation in program.walk())


def reaches_out(equation: Equation) -> bool:
    """Whether the user, or another process, could tell that it ran one more time."""
    if equation.primitive is callback:
        return True
    return bool(equation.primitive.effect) and equation.effects != {"check"}
