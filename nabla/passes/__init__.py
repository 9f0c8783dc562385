"""Rewrites from Program to Program, which keep its inputs and outputs."""

from ..ir import Program
from .blocks import cut_into_blocks
from .dead_code import remove_dead_code
from .reorder import reorder
from .reorder.loops import move_products
from .simplify import simplify

__all__ = ["optimize"]


def optimize(program: Program, exact: bool = False) -> Program:
    """What a backend should run. Calls and custom rules are gone, so it is not differentiated.

    With `exact`, no sum is taken in another order.
    """
    if exact:
        return remove_dead_code(simplify(program, exact=True))
    program = move_products(remove_dead_code(simplify(program)))
    reordered = reorder(program)
    return cut_into_blocks(program if reordered is program else simplify(reordered), program)
