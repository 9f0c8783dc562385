"""Joins the views to notebooks, without importing them until something is displayed."""

from __future__ import annotations

import reprlib
from typing import Any

from ..derivatives.sparse import SparseMatrix
from ..ir import Program
from ..pytrees.roles import AnyModule
from ..tensors.tensor import Tensor


def _repr_html_(value: Any) -> str:
    from .tree import render

    return render(value)


class View:
    """A value that a notebook draws with Nabla's views, and a terminal prints as text."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def _repr_html_(self) -> str:
        return _repr_html_(self.value)

    def __repr__(self) -> str:
        brief = reprlib.Repr()
        brief.maxlevel, brief.maxother = 4, 1000
        brief.maxdict = brief.maxlist = brief.maxtuple = 12
        return brief.repr(self.value)


def show(tree: Any) -> View:
    """Any pytree as a foldable tree with shapes and counts, whose arrays open into heat maps.

    End a notebook's cell with it, or pass it to IPython's `display`. Tensors, modules, Programs and
    sparse matrices display like this by themselves.
    """
    return View(tree)


for _class in (Tensor, Program, SparseMatrix, AnyModule):  # their layers may not import this one
    _class._repr_html_ = _repr_html_  # type: ignore[union-attr]
