"""How a piece of code uses each name in it: which attributes or items follow, or something else.

In `cfg.lr * params["w"].sum() + total(extra)`, only `.lr` follows `cfg` and only `["w"]` follows
`params`, while `extra` is used whole. This only narrows what is watched. Bytecode that is not
understood here counts as a whole use, which may cost a trace but never gives a stale result.
"""

from __future__ import annotations

import dis
import functools
import itertools
from collections import defaultdict
from types import CodeType
from typing import Any, NamedTuple

Step = tuple[str, Any]  # (".", an attribute), ("[]", a constant key) or WHOLE
WHOLE: Step = "whole", None
_SILENT = ("EXTENDED_ARG", "PUSH_NULL", "LOAD_CLOSURE", "MAKE_CELL")


class Mentions(NamedTuple):
    steps: dict[Any, set[Step]]  # after each variable, attribute or key
    globals: list[str]
    modules: list[str]  # that it imports
    attributes: list[str]  # all that it may ask of an object
    methods: set[str]  # those of them that it only calls
    optional: list[str]  # strings that it may pass to `getattr` or `hasattr`
    typed: list[str]  # the variables that it passes to `type`
    uses_is: bool  # on something other than None


def _instructions(code: CodeType) -> list[dis.Instruction]:
    """With those of its comprehensions, which before Python 3.12 are functions of their own."""
    inner = [c for c in code.co_consts if type(c) is CodeType and c.co_name.endswith("comp>")]
    own = [op for op in dis.get_instructions(code) if op.opname not in _SILENT]
    return own + [op for c in inner for op in _instructions(c)]


@functools.lru_cache(maxsize=4096)
def mentions(code: CodeType) -> Mentions:
    ops = _instructions(code)
    is_attribute = [op.opname.endswith(("_ATTR", "_METHOD")) for op in ops]
    steps: dict[Any, set[Step]] = defaultdict(set)
    for i, op in enumerate(ops[:-2]):
        at = i + 2 if _is_subscript(ops[i + 1]) else i + 1
        step = WHOLE
        if is_attribute[at]:
            step = ".", ops[at].argval
        elif at + 1 < len(ops) and _is_subscript(ops[at + 1]) and _is_constant(ops[at]):
            step = "[]", ops[at].argval
        # One instruction may load two variables, and nothing here follows the first.
        *others, last = op.argval if type(op.argval) is tuple and op.argval else [op.argval]
        steps[last].add(step)
        for other in others:
            steps[other].add(WHOLE)
    for op in ops[-2:]:
        steps[op.argval].add(WHOLE)
    pairs = zip(ops, is_attribute)
    named = {op.argval for op, attribute in pairs if op.opcode in dis.hasname and not attribute}
    asked = [op for op, attribute in zip(ops, is_attribute) if attribute or "FROM" in op.opname]
    texts = [op.argval for op in ops if _is_constant(op) and type(op.argval) is str]
    texts = [text for text in texts if text.isidentifier()]
    plain = {*texts, *(op.argval for op in asked if not _is_method(op))}
    methods = {op.argval for op in asked} - plain
    neighbours = list(itertools.pairwise(ops))
    return Mentions(
        dict(steps),
        sorted(named),
        [op.argval for op in ops if op.opname == "IMPORT_NAME"],
        sorted(name for name in plain | methods if type(name) is str),
        methods,
        texts if named & {"getattr", "hasattr"} else [],
        [b.argval for a, b in neighbours if a.opname == "LOAD_GLOBAL" and a.argval == "type"],
        any(b.opname == "IS_OP" and a.argrepr != "None" for a, b in neighbours),
    )


def _is_method(op: dis.Instruction) -> bool:
    return op.opname == "LOAD_METHOD" or "NULL|self" in op.argrepr


def _is_subscript(op: dis.Instruction) -> bool:
    return op.opname == "BINARY_SUBSCR" or (op.opname == "BINARY_OP" and op.argrepr == "[]")


def _is_constant(op: dis.Instruction) -> bool:
    return op.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
