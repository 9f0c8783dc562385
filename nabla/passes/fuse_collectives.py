"""Merges the psums that do not depend on each other, so that they travel in one buffer.

The result depends on the Program alone, so all ranks agree on it whichever backend serves them.
"""

from collections import defaultdict

from ..ir import Atom, Equation, Program
from ..primitives.collectives import psum


def fuse_collectives(program: Program) -> Program:
    """Schedules in rounds: all that can be computed, and then one psum for each group of ranks.

    Other effects keep their order. A psum may pass them, since it fails on all ranks or on none.
    """
    ready: dict[Atom, int] = defaultdict(int)  # the first round that can read a variable
    work: dict[int, list[Equation]] = defaultdict(list)
    sums: dict[int, dict[object, list[Equation]]] = defaultdict(dict)
    last_effect = 0
    for equation in program.equations:
        turn = max((ready[a] for a in equation.inputs), default=0)
        if equation.primitive is psum:
            sums[turn].setdefault(equation.params["over"], []).append(equation)
            turn += 1
        else:
            if equation.effects:
                turn = last_effect = max(turn, last_effect)
            work[turn].append(equation)
        ready.update(dict.fromkeys(equation.outputs, turn))
    equations = []
    for turn in sorted({*work, *sums}):
        equations += work[turn]
        for group in sums[turn].values():
            inputs = [a for equation in group for a in equation.inputs]
            outputs = [v for equation in group for v in equation.outputs]
            equations.append(group[0]._replace(inputs=inputs, outputs=outputs))
    return Program(program.inputs, equations, program.outputs)
