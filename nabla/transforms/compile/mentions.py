"""How a piece of code uses each name in it: which attributes or items follow, or something else.

In `cfg.lr * params["w"].sum() + total(extra)`, only `.lr` follows `cfg` and only `["w"]` follows
`params`, while `extra` is used whole. This only narrows what is watched. Bytecode that is not
understood here counts as a whole use, which may cost a trace but never gives a stale result.
"""

from __future__ import annotations

import dis
import functools
from collections import defaultdict
from types import CodeType
from typing import Any, NamedTuple

Step = tuple[str, Any]  # (".", an attribute), ("[]", a constant key) or WHOLE
WHOLE: Step = "whole", None
_SILENT = ("EXTENDED_ARG", "PUSH_NULL", "LOAD_CLOSURE", "MAKE_CELL")


class Mentions(NamedTuple):
    steps: dict[Any, set[Step]]  # after each variable, attribute or key
    globals: list[str]
    attributes: list[str]  # all that it may ask of an object: `getattr`'s strings count too


@functools.lru_cache(maxsize=4096)
def mentions(code: CodeType) -> Mentions:
    ops = [op for op in dis.get_instructions(code) if op.opname not in _SILENT]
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
    texts = [text for text in code.co_consts if type(text) is str and text.isidentifier()]
    return Mentions(dict(steps), sorted(named), [*code.co_names, *texts])


def _is_subscript(op: dis.Instruction) -> bool:
    return op.opname == "BINARY_SUBSCR" or (op.opname == "BINARY_OP" and op.argrepr == "[]")


def _is_constant(op: dis.Instruction) -> bool:
    return op.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
