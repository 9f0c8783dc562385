"""The role of each of a module's tensors, and how transforms treat it.

A role is never read from a record. `role_of` works it out from two facts, each with one home:

- What a place was *declared* as is the module's. A rebuilt module may hold anything there, even
  None or another module's tensor, so its tensors cannot carry that.
- What `requires_grad` was last set to is the tensor's, and wins. A tensor may be in several modules
  and knows none of them, so they cannot be told.

A tree's structure carries a snapshot of the roles, which is all that transforms see, and which a
module that is rebuilt from it takes as declared.

A module's parameters require gradients, so that `backward` works on it. A functional training loop
must not gather that history. So `adopt` tells the tape which leaves are only there for a module's
sake, and a transform that gives a module back does not record them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .. import primitives as p
from ..interpreters.record import is_orphan, is_wanted, leaf_of, mode, recording
from ..ir import Raw
from ..tensors.handle import is_tensor
from ..tensors.scope import scopes
from ..tensors.tape import make_leaf
from ..tensors.tensor import Tensor
from .tree import LEAF, PyTreeDef

PARAMETER, FROZEN, BUFFER = "parameter", "frozen", "buffer"


class AnyModule:
    """What the layers below `nn` may ask of a `Module`."""

    __slots__ = ()

    def modules(self) -> Iterator[Any]:
        """This module and all below it, each once."""
        raise NotImplementedError

    def _members(self) -> Iterator[tuple[Any, str, Any]]:
        """What its attributes hold, through any containers: a place, a dotted name, the item."""
        raise NotImplementedError

    def _guard(self) -> Callable[[], bool]:
        """For `compile`, when it captures this module: a check that it is still as it is now."""
        raise NotImplementedError


class AnyView:
    """A pytree around a module, in which only the trainable leaves count as variables."""

    __slots__ = ()


def every_name(module: AnyModule, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """All that a module holds, under each dotted name that it has: a tied weight has several."""
    for _, name, item in module._members():
        if issubclass(type(item), AnyModule):
            yield from every_name(item, f"{prefix}{name}.")
        else:
            yield prefix + name, item


def role_of(tensor: Any, declared: str | None) -> str:
    """Setting `requires_grad` overrides what a tensor was registered as."""
    if is_tensor(tensor):
        if leaf := tensor._leaf:
            return PARAMETER if not leaf.frozen else BUFFER if declared == BUFFER else FROZEN
        # A copy of a leaf, or a result such as `0.1 * nb.ones(3, requires_grad=True)`.
        if declared is None and (leaf_of(tensor._value) or is_orphan(tensor._value)):
            return PARAMETER
    return declared or BUFFER


def adopt(x: Tensor) -> None:
    """Makes a parameter a leaf of the tape, unless a gradient is wanted further back."""
    if x.is_leaf or not is_wanted(x._value) or is_orphan(x._value):
        make_leaf(x, parameter=True)


def enrolled(x: Tensor, declared: str | None) -> str:
    """The role of a tensor that a module takes in, with its history cut to suit that role."""
    if declared == FROZEN and role_of(x, None) == PARAMETER:  # it was made to have a gradient
        declared = PARAMETER
    role = role_of(x, declared)
    # `teacher.w = 0.9 * teacher.w + 0.1 * student.w` must not lead back to the student.
    is_computed = role == FROZEN and not x.is_leaf
    if (role == PARAMETER or is_computed) and not scopes.capture:
        adopt(x)
        if is_computed and x.is_leaf:
            x.requires_grad = False
    return role


def leaf_roles(treedef: PyTreeDef) -> list[str | None]:
    """The role of each leaf, which is None outside a module."""
    if treedef is LEAF:
        return [None]
    if (roles := getattr(treedef.static, "leaf_roles", None)) is None:
        return [role for child in treedef.children for role in leaf_roles(child)]
    return [role for role, child in zip(roles, treedef.children) for _ in range(child.num_leaves)]


def set_aside(treedef: PyTreeDef) -> list[bool]:
    """Whether each leaf is a buffer or a frozen parameter inside a view of trainable leaves."""
    if treedef is LEAF:
        return [False]
    if issubclass(treedef.cls, AnyView):
        return [role != PARAMETER for role in leaf_roles(treedef)]
    if hasattr(treedef.static, "leaf_roles"):
        return [False] * treedef.num_leaves
    return [flag for child in treedef.children for flag in set_aside(child)]


def frozen_held(values: Sequence[Raw], roles: Sequence[str | None]) -> list[Raw]:
    """The values, with no slope for those of frozen parameters."""
    return [p.stop_gradient(x) if role == FROZEN else x for x, role in zip(values, roles)]


def note_parameters(leaves: Sequence[Any], roles: Sequence[str | None]) -> None:
    """Makes `requires_grad` true of a transform's copies of trainable parameters, while it runs."""
    if scope := scopes.innermost:
        scope.parameters.update((id(x), x) for x, role in zip(leaves, roles) if role == PARAMETER)


def seal(treedef: PyTreeDef, leaves: Sequence[Any]) -> None:
    """Makes the innermost transform refuse writes to its copies of modules, which are lost."""
    scope = scopes.innermost
    for leaf, role in zip(leaves, leaf_roles(treedef)):
        if role and scope and is_tensor(leaf):
            leaf._born = min(leaf._born, scope.start - 1)


def released(x: Raw, handle: Any, role: str | None) -> Raw:
    """A handle's value, as a plain one if it is a parameter, unless a `Tape` is open."""
    is_parameter = (leaf := leaf_of(x)) and (leaf.parameter or (role and handle._leaf))
    return x.value if is_parameter and not mode.tapes else x


def unrecorded(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls it, with no history unless a `Tape` is open."""
    with recording(mode.enabled and mode.tapes > 0):
        return fun(*args, **kwargs)


unrecorded_call = functools.partial(unrecorded, p.call)
