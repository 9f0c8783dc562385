"""The paths that a piece of code spells out, and what becomes of the value at the end of each.

`cfg.lr * helper(params["w"]) + sum(extra)` has the paths `cfg.lr`, which an operator takes,
`params["w"]`, which `helper` takes, and `extra`, which `sum` takes. So the rest of `cfg` and of
`params` need not be watched. Bytecode that is not understood here takes every value on the stack,
which may cost a trace but never gives a stale result.
"""

from __future__ import annotations

import dis
import re
from functools import lru_cache
from types import CodeType
from typing import Any

# It starts at ("local", name), ("global", name) or ("globals", None), and goes on by (".", name),
# by an item's key, which is ("constant", key) or a variable, by ("named by", a path) for `getattr`,
# or by LENGTH or IF_DICT. () is unknown, and ("like", "layer*") is a value such as f"layer{i}".
Path = tuple[tuple[str, Any], ...]
LENGTH, IF_DICT = ("length", None), ("if it is a dict", None)
_ANY = (("like", "*"),)
_GETTERS = [(("global", "getattr"),), (("global", "hasattr"),)]
_SILENT = ("EXTENDED_ARG", "PUSH_NULL", "PRECALL", "KW_NAMES", "NOT_TAKEN")
_CALLS = ("CALL", "CALL_FUNCTION", "CALL_METHOD")
_OPERATORS = ("BINARY_OP", "COMPARE_OP", "BINARY_ADD", "BINARY_SUBTRACT", "BINARY_MULTIPLY")
_FORMATS = ("FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC", "BUILD_STRING")


class Mentions:
    """Runs the bytecode on a stack of paths."""

    def __init__(self, code: CodeType) -> None:
        # Each path with its taker: a function's path, () for anything, or None if it is not opened.
        self.uses: dict[tuple[Path, Path | None], None] = {}
        self.attributes: dict[str, bool] = {}  # all that it may ask for, and if only to call it
        self.uses_is = False  # on something other than None
        self._stack: list[Path] = []
        ops = [*dis.get_instructions(code)]
        self.modules = [op.argval for op in ops if op.opname == "IMPORT_NAME"]
        self._assigned = {name for op in ops for verb, name in _variables(op) if verb != "LOAD"}
        self._asked: list[tuple[str, bool]] = []
        self._cells = code.co_cellvars + code.co_freevars
        for op in ops:
            if op.is_jump_target:
                self._take_all()
            self._run(op)
        self.names = {path[0][1] for path, _ in self.uses}
        for inner in code.co_consts:  # a comprehension may be a function of its own
            if type(inner) is CodeType and inner.co_name.endswith(("comp>", "genexpr>")):
                self._asked += (mentions := Mentions(inner))._asked
                for path, _ in mentions.uses:  # it may ask those of what this code holds
                    if path[:1] == _ANY and path[1][0] == "named by":
                        self._take(self._attribute((), _joined(path[1][1])))
        # A `getattr` comes first, since it may widen what is noted of the others.
        self.uses = dict.fromkeys(sorted(self.uses, key=lambda use: "named by" not in dict(use[0])))
        texts = [x for x in code.co_consts if type(x) is str and x.isidentifier()]
        for name, is_called in self._asked + [(text, False) for text in texts]:
            self.attributes[name] = self.attributes.get(name, True) and is_called

    def _pop(self) -> Path:
        return self._stack.pop() if self._stack else ()

    def _take(self, path: Path, taker: Path | None = ()) -> None:
        if path in _GETTERS:  # such as `reduce(getattr, names, x)`
            path = self._attribute((), ())
        if path and path[0][0] != "constant" and (path[0][0] != "like" or path[1:]):
            self.uses[path, taker] = None

    def _take_all(self) -> None:
        while self._stack:
            self._take(self._pop())

    def _is_steady(self, path: Path) -> bool:
        """Whether it starts from the same value all through the code."""
        return bool(path) and (path[0][0] == "constant" or path[0][1] not in self._assigned)

    def _item(self, holder: Path, key: Path) -> Path:
        self._take(key)
        if holder and len(key) == 1 and self._is_steady(key):
            return holder + key
        self._take(holder)
        return ()

    def _attribute(self, holder: Path, name: Path) -> Path:
        self._take(name)
        if not self._is_steady(holder):
            self._take(holder)
            holder = _ANY
        return (*holder, ("named by", name if self._is_steady(name) else _ANY))

    def _run(self, op: dis.Instruction) -> None:
        name, stack = op.opname, self._stack
        if variables := _variables(op):
            for verb, variable in variables:
                if verb == "LOAD" and "FAST" in name and variable in self._cells:
                    stack.append(())  # a cell, for a function whose own reads will be seen
                elif verb == "LOAD":
                    stack.append((("global" if op.opcode in dis.hasname else "local", variable),))
                else:
                    self._take_all()
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append((("constant", op.argval),))
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            self._asked.append((op.argval, name == "LOAD_METHOD" or "NULL|self" in op.argrepr))
            stack.append((holder := self._pop()) and (*holder, (".", op.argval)))
        elif name == "BINARY_SUBSCR" or (name, op.argrepr) == ("BINARY_OP", "[]"):
            key = self._pop()
            stack.append(self._item(self._pop(), key))
        elif name == "CONTAINS_OP":
            holder = self._pop()
            self._take(self._item(holder and (*holder, IF_DICT), self._pop()), None)
            stack.append(())
        elif name in _CALLS or name in ("CALL_KW", "CALL_FUNCTION_KW"):
            args = [self._pop() for _ in range(op.argval + (name not in _CALLS))][::-1]
            stack.append(self._call(self._pop(), args))
        elif name in ("COPY", "DUP_TOP", "DUP_TOP_TWO"):
            for depth in [2, 2] if name == "DUP_TOP_TWO" else [op.arg or 1]:
                stack.append(stack[-depth] if len(stack) >= depth else ())
        elif (name == "INPLACE_ADD" or op.argrepr == "+=") and self._is_count():
            # `stats.calls += 1` passes the count to nothing else. Its holder was copied, to store.
            del stack[-1]
            holder, kind = stack[-1][:-1], stack.pop()[-1][0]
            self._take(holder, None)
            del stack[len(stack) - (0 if not holder else 1 if kind == "." else 2) :]
            del self._asked[len(self._asked) - (kind == ".") :]
            self._take_all()
        elif name in _OPERATORS or name == "IS_OP":
            right, taker = self._pop(), None if name == "IS_OP" else ()
            self.uses_is |= name == "IS_OP" and right != (("constant", None),)
            self._take(right, taker)
            self._take(left := self._pop(), taker)
            stack.append(_joined(left, right) if name == "BINARY_ADD" or op.argrepr == "+" else ())
        elif name in _FORMATS:
            parts = [self._pop() for _ in range(1 - dis.stack_effect(op.opcode, op.arg))]
            for part in parts:
                self._take(part)
            stack.append(_joined(*parts[::-1]) if name == "BUILD_STRING" else ())
        elif name not in _SILENT:
            if name in ("IMPORT_FROM", "LOAD_SUPER_ATTR"):
                self._asked.append((op.argval, False))
            if name == "MATCH_CLASS":
                self._asked += [(key, False) for _, keys in self._pop() for key in keys]
                self._take(self._attribute((), ()) if op.arg else ())  # as in `case Point(x, y)`
            if name == "STORE_SUBSCR":
                self._take(self._pop())
            if name in ("STORE_ATTR", "STORE_SUBSCR") or name.endswith("_NONE"):
                self._take(self._pop(), None)
            self._take_all()

    def _is_count(self) -> bool:
        count, step = [(), (), *self._stack][-2:]
        return bool(count) and len(step) == 1 and step[0][0] == "constant"

    def _call(self, function: Path, args: list[Path]) -> Path:
        if function[-1:] == ((".", "get"),) and args:
            for default in args[1:]:
                self._take(default)
            return self._item((*function[:-1], IF_DICT), args[0])
        if function in _GETTERS and len(args) > 1:
            self._take(args[-1])
            return self._attribute(*args[:2])
        if function == (("global", "vars"),) and args and args[0]:
            return (*args[0], (".", "__dict__"))
        self._take(function)
        for arg in args:
            if arg and function == (("global", "len"),):
                self._take((*arg, LENGTH))
            elif arg is args[0] and function == (("global", "isinstance"),):
                self._take(arg, None)
            else:
                self._take(arg, function if self._is_steady(function) else ())
        return (("globals", None),) if function == (("global", "globals"),) else ()


mentions_of = lru_cache(maxsize=4096)(Mentions)


def pattern_of(path: Path) -> str:
    """What is known of a string before the code runs."""
    kind, text = (path if len(path) == 1 else _ANY)[0]
    return text if kind in ("constant", "like") and type(text) is str else "*"


def _joined(*parts: Path) -> Path:
    return (("like", text),) if (text := "".join(map(pattern_of, parts))).strip("*") else ()


def _variables(op: dis.Instruction) -> list[tuple[str, str]]:
    """What it does to which variables: STORE_FAST_LOAD_FAST has two."""
    verbs = re.findall(r"(LOAD|STORE|DELETE)\w*?(?:FAST|DEREF|GLOBAL|NAME)", op.opname)
    return [*zip(verbs, op.argval if type(op.argval) is tuple else [op.argval])]
