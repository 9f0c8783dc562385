"""Any value as a foldable tree, whose leaves open into their own views."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice
from typing import Any

import numpy as np

from ..derivatives.sparse import SparseMatrix
from ..ir import Program, type_of
from ..ir.types import DTYPES
from ..pytrees.roles import BUFFER, FROZEN, AnyModule, leaf_roles
from ..pytrees.tree import KINDS, tree_flatten
from ..tensors.handle import is_tensor
from .arrays import array_view, number, pattern_view, values_of
from .graph import program_view
from .markup import PAGE, counted, faint, fold, in_bytes, row, text

MAX_ROWS, MAX_CHILDREN, MAX_DEPTH = 400, 50, 20
MAX_BYTES, MAX_ELEMENTS = 200_000, 1 << 24  # past either, further leaves do not open
PLAIN = frozenset([bool, int, float, complex, str])
OPEN_ROWS = 30  # containers start unfolded until this many rows are in sight


def _is_array(x: Any) -> bool:
    return is_tensor(x) or (type(x) is np.ndarray and x.dtype in DTYPES)


def _opened(x: Any) -> tuple[Iterable[str], list[Any]] | None:
    """The names and the children of a container. A module's are its tensors and its modules."""
    if issubclass(type(x), AnyModule):
        stateful = lambda item: is_tensor(item) or issubclass(type(item), AnyModule)
        members = [(name, item) for _, name, item in x._members() if stateful(item)]
        return [name for name, _ in members], [item for _, item in members]
    if x is None or (kind := KINDS[type(x)]) is None:
        return None
    children, static = kind.flatten(x)
    return kind.names(static) if kind.names else (f"[{i}]" for i in count()), list(children)


def _arrays(tree: Any) -> Iterator[Any]:
    """Each array once, even if it is held twice or the tree contains itself."""
    seen, pending = {}, [tree]
    while pending:
        if id(x := pending.pop()) not in seen:
            seen[id(x)] = x
            if _is_array(x):
                yield x
            elif container := _opened(x):
                pending += [child for child in container[1] if type(child) not in PLAIN]


def _totals(tree: Any, roles: dict[int, str | None]) -> str:
    arrays = [x for x in _arrays(tree) if all(type(n) is int for n in x.shape)]
    size = lambda *wanted: sum(x.size for x in arrays if roles.get(id(x)) in wanted)
    if not arrays:
        return ""
    elements = sum(x.size for x in arrays)
    if issubclass(type(tree), AnyModule):
        parts = [counted(elements - size(BUFFER), "parameter")]
        parts += [f"{size(FROZEN):,} frozen"] * bool(size(FROZEN))
        parts += [f"{size(BUFFER):,} in buffers"] * bool(size(BUFFER))
    else:
        parts = [counted(len(arrays), "array"), counted(elements, "element")]
    memory = sum(x.size * x.dtype.itemsize for x in arrays)
    return ", ".join([*parts, in_bytes(memory)])


class _Page:
    """One rendering, and what is left of its limits."""

    def __init__(self) -> None:
        self.rows, self.bytes, self.elements, self.in_sight = MAX_ROWS, MAX_BYTES, MAX_ELEMENTS, 0
        self.roles: dict[int, str | None] = {}

    def node(self, x: Any, label: str, depth: int, visible: bool) -> str:
        self.rows -= 1
        if _is_array(x):
            return self.array(x, label, depth)
        if type(x) is SparseMatrix:
            (rows, columns), size = x.shape, math.prod(x.shape)
            share = f" ({100 * x.nnz / size:.3g}%)" if size else ""
            about = f"{rows:,} × {columns:,}, {x.nnz:,} stored{share}, data {text(x.data._type)}"
            head = f"{label}<b>SparseMatrix</b> {faint(about)}"
            return self.leaf(head, lambda: pattern_view(x), x.nnz, depth) if size else row(head)
        if type(x) is Program:
            head = f"{label}<b>Program</b> {faint(counted(len(x.equations), 'equation'))}"
            return self.leaf(head, lambda: program_view(x), 0, depth)
        if container := _opened(x):
            return self.container(x, *container, label, depth, visible)
        return row(label + text(repr(x)))

    def leaf(self, head: str, view: Callable[[], str], elements: int, depth: int) -> str:
        if self.bytes <= 0 or self.elements <= 0:
            return row(head)
        body = view()
        self.bytes, self.elements = self.bytes - len(body), self.elements - elements
        return fold(head, body, is_open=depth == 0)

    def array(self, x: Any, label: str, depth: int) -> str:
        head = f"{label}<b>{text(x._type if is_tensor(x) else type_of(x))}</b>"
        if (role := self.roles.get(id(x))) in (BUFFER, FROZEN):
            head += " " + faint("buffer" if role == BUFFER else "frozen")
        if x.ndim and min(self.bytes, self.elements) <= 0:  # spares a copy from a device
            return row(head)
        if (values := values_of(x)) is None:
            return row(f"{head} {faint('traced')}")
        if not values.size:
            return row(f"{head} {faint('empty')}")
        if not values.ndim:
            return row(f"{head} {number(values.flat[0])}")
        return self.leaf(head, lambda: array_view(values), values.size, depth)

    def container(
        self,
        x: Any,
        names: Iterable[str],
        children: list[Any],
        label: str,
        depth: int,
        visible: bool,
    ) -> str:
        head = f"{label}<b>{text(type(x).__name__)}</b>"
        if issubclass(type(x), AnyModule):
            head += f"({text(x.extra_repr())})"
            leaves, treedef = tree_flatten(x)
            self.roles = dict(zip(map(id, leaves), leaf_roles(treedef))) | self.roles
        head += " " + faint(_totals(x, self.roles))
        if not children:
            return row(head)
        shown = min(len(children), MAX_CHILDREN) if depth < MAX_DEPTH else 0
        visible = visible and (depth == 0 or self.in_sight + shown <= OPEN_ROWS)
        self.in_sight += shown * visible
        rows: list[str] = []
        for name, child in islice(zip(names, children), shown):
            if self.rows > 0:
                rows.append(self.node(child, f"{text(name)}: ", depth + 1, visible))
        if len(rows) < len(children):
            rows.append(row(faint(f"… and {len(children) - len(rows):,} more")))
        return fold(head, "".join(rows), visible)


def render(x: Any) -> str:
    """The HTML for a tensor, a Program, a sparse matrix, a module, or any pytree of them."""
    with np.errstate(all="ignore"):
        return f'<div style="{PAGE}">{_Page().node(x, "", 0, True)}</div>'
