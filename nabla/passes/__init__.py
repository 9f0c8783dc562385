"""Rewrites from Program to Program, which keep its inputs and outputs."""

from ..ir import Program
from .dead_code import remove_dead_code
from .simplify import simplify

__all__ = ["optimize"]


def optimize(program: Program) -> Program:
    """What a backend should run. Calls and custom rules are gone, so it is not differentiated."""
    program = remove_dead_code(simplify(program))
    return program
