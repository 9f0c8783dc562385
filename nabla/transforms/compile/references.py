"""Reads from a function's bytecode what it refers to: `scale`, `cfg.lr` or `params["w"]`."""

from __future__ import annotations

import dis
import functools
from types import CodeType
from typing import Any, NamedTuple

_SILENT = ("EXTENDED_ARG", "PUSH_NULL")


class Reference(NamedTuple):
    is_global: bool  # otherwise it is an argument, a local or a closure variable
    name: str
    steps: tuple[tuple[bool, Any], ...]  # (True, an attribute) or (False, a constant key)


@functools.lru_cache(maxsize=1024)
def references(code: CodeType) -> tuple[Reference, ...]:
    """Those of this code, and those that the functions within it take from outside themselves."""
    ops = [i for i in dis.get_instructions(code) if i.opname not in _SILENT]
    found, cells = [], code.co_cellvars + code.co_freevars
    for at, op in enumerate(ops, 1):
        is_global = op.opname in ("LOAD_GLOBAL", "LOAD_NAME")
        if is_global or op.opname == "LOAD_DEREF" or "LOAD_FAST" in op.opname:
            *before, name = op.argval if type(op.argval) is tuple else [op.argval]
            loaded = [Reference(False, other, ()) for other in before if op.opname[0] == "L"]
            loaded.append(Reference(is_global, name, _steps(ops, at)))
            # Since Python 3.13, LOAD_FAST of a cell only hands it to an inner function.
            found += [r for r in loaded if "FAST" not in op.opname or r.name not in cells]
    for inner in code.co_consts:
        if type(inner) is CodeType:
            found += [r for r in references(inner) if r.is_global or r.name in inner.co_freevars]
    return tuple(dict.fromkeys(found))


def _steps(ops: list[dis.Instruction], at: int) -> tuple[tuple[bool, Any], ...]:
    steps = []
    while True:  # code ends in a return or a jump
        if ops[at].opname in ("LOAD_ATTR", "LOAD_METHOD"):
            steps.append((True, ops[at].argval))
            at += 1
        elif ops[at].opname == "LOAD_CONST" and ops[at + 1].opname == "BINARY_SUBSCR":
            steps.append((False, ops[at].argval))
            at += 2
        else:
            return tuple(steps)
