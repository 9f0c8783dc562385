"""Finds the scans whose trips can go to different threads.

A thread that takes whole trips keeps their data in its own cache, and meets the others once rather
than after each kernel. Carries that only sum are no obstacle:

    for x in xs:                      shares = [f(x) for x in xs]    # in any order
        total = total + f(x)          for share in shares:
                                          total = total + share

The sums keep their order, and the choice follows from the shapes alone, so the bits do not depend
on the number of threads.
"""

from __future__ import annotations

from collections import Counter

from nabla import primitives as p
from nabla.backends.max.sizes import assumed, typical
from nabla.ir import Atom, Program, Size, Var
from nabla.passes.cost import PER_SECOND, program_cost

_CACHED_BYTES = 1 << 20  # a trip whose arrays are no larger is too short to share kernel by kernel
_MOST_BYTES = 1 << 25  # in the arrays of one trip, which each thread holds, and in all the shares
_MOST_SECONDS = 2  # an interrupt waits for the end


def _bytes(atom: Atom) -> int:
    return typical(atom.type.size) * atom.type.dtype.itemsize


def _pays(body: Program, shares: list[Atom], trips: int) -> bool:
    equations = list(body.walk())
    if body.effects or any(e.primitive.host or e.primitive.user_kernel for e in equations):
        return False
    sizes = [_bytes(v) for e in equations if not e.primitive.view for v in e.outputs] or [0]
    fewest = 4 if max(sizes) <= _CACHED_BYTES else 16
    if trips < fewest or sum(sizes) > 4 * _MOST_BYTES:
        return False
    # Keeping the shares must cost less than a trip's own traffic.
    kept = sum(map(_bytes, shares))
    if trips * kept > _MOST_BYTES or 8 * kept >= sum(sizes):
        return False
    return trips * program_cost(body, assumed()) < _MOST_SECONDS * PER_SECOND


def split(body: Program, consts: int, carries: int, length: Size) -> tuple[Program, Program] | None:
    """A body with no carries that also returns the shares, and a body that adds them up."""
    totals, results = body.inputs[consts : consts + carries], body.outputs[:carries]
    uses = Counter([*body.outputs, *(a for e in body.equations for a in e.inputs)])
    makers = {e.outputs[0]: e for e in body.equations if e.primitive is p.add}
    shares, stand_ins, sums = [], [], []
    for total, result in zip(totals, results):
        add = makers.get(result) if isinstance(result, Var) else None
        if not add or total not in add.inputs or uses[total] > 1 or uses[result] > 1:
            return None
        shares.append(add.inputs[1 - add.inputs.index(total)])
        stand_ins.append(Var(shares[-1].type))
        sums.append(add._replace(inputs=[a if a is total else stand_ins[-1] for a in add.inputs]))
    inputs = [*body.inputs[:consts], *body.inputs[consts + carries :]]
    trip = Program(inputs, body.equations, [*shares, *body.outputs[carries:]]).pruned()
    if not _pays(trip, shares, typical(length)):
        return None
    return trip, Program([*totals, *stand_ins], sums, results)
