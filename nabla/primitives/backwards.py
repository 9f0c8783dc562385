"""Transposing a sub-Program, whose cotangents cross its edge as plain arrays, masks included."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..interpreters.cotangents import Linear, Masked, is_linear
from ..interpreters.flags import chosen, cut, merge, others
from ..interpreters.stage import stage_closed
from ..interpreters.transpose import transpose
from ..ir import Program, Raw


def layout_of(cotangents: Sequence[Any]) -> tuple[int, ...]:
    """How many arrays each cotangent has: none for a zero, and two with a mask."""
    return tuple(0 if ct is None else 2 if type(ct) is Masked else 1 for ct in cotangents)


def arrays_of(cotangents: Sequence[Any]) -> list[Raw]:
    groups = ([] if ct is None else ct if type(ct) is Masked else [ct] for ct in cotangents)
    return [x for group in groups for x in group]


def cotangents_from(layout: Sequence[int], arrays: Sequence[Raw]) -> list[Any]:
    groups = cut(arrays, *layout)[:-1]
    return [Masked(*group) if len(group) == 2 else group[0] if group else None for group in groups]


def backwards(program: Program, args: Sequence[Any], cts: Sequence[Any]) -> tuple[Program, Any]:
    """A Program from the known operands and `arrays_of(cts)` to arrays of the returned layout."""
    linear = [is_linear(x) for x in args]
    wanted = [Linear(t, x.wants_mask) for t, x in chosen(linear, zip(program.in_types, args))]
    types = others(linear, program.in_types)
    for t, count in zip(program.out_types, layout_of(cts)):
        types += [t, t._replace(dtype=np.dtype(bool))][:count]
    layout: list[int] = []

    def run(*xs: Raw) -> list[Raw]:
        known, arrays = cut(xs, linear.count(False))
        results = transpose(
            program, merge(linear, wanted, known), cotangents_from(layout_of(cts), arrays)
        )
        layout.extend(layout_of(results))
        return arrays_of(results)

    return stage_closed(run, types), layout


def backward_operands(args: Sequence[Any], cts: Sequence[Any]) -> list[Raw]:
    return [x for x in args if not is_linear(x)] + arrays_of(cts)
