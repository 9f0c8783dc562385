"""The imperative style: `requires_grad`, `backward`, `no_grad` and `Tape`.

A tensor requires a gradient when its value is a tracer of the recording interpreter.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from .. import primitives as p
from ..interpreters import record
from ..interpreters.core import Op, Trace, Tracer, state
from ..interpreters.record import Leaf, Recorded, leaf_of, mode, plain
from ..ir import Raw, is_inexact, type_of
from . import handle as h
from .devices import place
from .scope import scopes
from .tensor import Tensor, extends_tensor

__all__ = ["Tape", "backward", "no_grad"]


def own_leaf(x: Tensor) -> Leaf | None:
    """The leaf that gathers this handle's gradient."""
    return x._leaf if x._leaf and not x._leaf.frozen else None


def make_leaf(x: Tensor, parameter: bool = False) -> None:
    """Starts a history at a concrete float tensor, and leaves any other as it is."""
    if is_inexact(x.dtype) and not isinstance(value := plain(x._value), Tracer):
        leaf = x._leaf = x._leaf or Leaf(x)
        if leaf_of(x._value) is not leaf:
            x._value, leaf.frozen, leaf.grad = Recorded(value, leaf), False, None
        leaf.parameter |= parameter


def refuse_under_transforms(what: str) -> None:
    if scopes.innermost:
        raise RuntimeError(
            f"{what} cannot run under {scopes.innermost.name}. Keep it outside the function, or "
            "write the step with nb.value_and_grad and an update such as nn.optim.adamw_update."
        )


def _in_place(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if not mode.enabled and scopes.capture:
            scopes.capture.updated.append(self)
        if mode.enabled or not own_leaf(self):
            return NotImplemented
        h.assign(self, _like("an in-place result", self._value, function(self, other)))
        return self

    return method


def with_requires_grad(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A function that makes a tensor, with the further keyword `requires_grad`."""

    @functools.wraps(make)
    def made(*args: Any, requires_grad: bool = False, **options: Any) -> Tensor:
        x = make(*args, **options)
        return x.detach().requires_grad_() if requires_grad else x

    return made


@extends_tensor
class Imperative:
    """The members of `Tensor` that concern recorded history."""

    @property
    def requires_grad(self: Any) -> bool:
        """Whether what is computed from this tensor is recorded for `backward`.

        Inside a transform, it is also true of a module's trainable parameters.
        """
        scope = scopes.innermost
        return type(self._value) is Recorded or bool(scope and id(self) in scope.parameters)

    @requires_grad.setter
    def requires_grad(self: Any, value: bool) -> None:
        if value and not is_inexact(self.dtype):
            raise TypeError(f"only a floating-point tensor can require a gradient, not {self.type}")
        if value and isinstance(plain(self._value), Tracer):
            refuse_under_transforms("setting requires_grad on a traced tensor")
        if not value and not self.is_leaf:
            raise RuntimeError("requires_grad cannot be turned off on a result; use detach()")
        if not value:
            self._value, self._leaf = plain(self._value), self._leaf or Leaf(self)
            self._leaf.frozen, self._leaf.grad = True, None
        elif self.is_leaf:
            make_leaf(self)
        else:
            self._leaf = None

    def requires_grad_(self: Any, value: bool = True) -> Tensor:
        """Sets `requires_grad`, and returns this tensor."""
        self.requires_grad = value
        return self

    @property
    def is_leaf(self: Any) -> bool:
        """False for a recorded result; true for any other tensor."""
        return type(self._value) is not Recorded or leaf_of(self._value) is not None

    @property
    def grad(self: Any) -> Tensor | None:
        """What the last `backward` that reached this leaf found, or None."""
        if scopes.capture:
            refuse_under_transforms("reading .grad")
        leaf = leaf_of(self._value)
        return leaf.grad if leaf else None

    @grad.setter
    def grad(self: Any, value: Any) -> None:
        refuse_under_transforms("setting .grad")
        if leaf := leaf_of(self._value):
            leaf.grad = None if value is None else h.wrap(_like(".grad", self._value, value))
        elif value is not None:
            raise RuntimeError("only a leaf that requires a gradient has a .grad to set")

    def detach(self: Any) -> Tensor:
        """The same values, as a constant for `backward` and for every other derivative."""
        value = plain(h.unwrap(self))
        return h.wrap(p.stop_gradient(value) if isinstance(value, Tracer) else value)

    def backward(
        self: Any,
        gradient: Any = None,
        retain_graph: bool = False,
        create_graph: bool = False,
        *,
        accumulate: bool = False,
    ) -> None:
        """Overwrites `.grad` of each leaf behind this tensor; see `nb.backward`."""
        _backward([self], [gradient], retain_graph, create_graph, accumulate)

    # Under `no_grad` these change a leaf in place, as in `w -= lr * w.grad`. Otherwise Python falls
    # back on the plain operator, and rebinds the name.
    __iadd__, __isub__ = _in_place(operator.add), _in_place(operator.sub)
    __imul__, __itruediv__ = _in_place(operator.mul), _in_place(operator.truediv)

    def zero_(self: Any) -> Tensor:
        """Fills this tensor with zeros in place. Its history goes, but `requires_grad` stays."""
        recorded = self.requires_grad
        h.assign(self, place(p.like(self._value, 0), self.device))
        if recorded:
            make_leaf(self)
        return self


def _like(name: str, x: Raw, given: Any) -> Raw:
    value = h.unwrap(given, x.dtype)
    if value.shape != x.shape:
        raise ValueError(f"{name} must have the tensor's shape {x.shape}, but has {value.shape}")
    return value


def _backward(outputs: Any, cotangents: Any, retain: bool, create: bool, add: bool) -> list[Leaf]:
    refuse_under_transforms("backward()")
    if not isinstance(outputs, (list, tuple)):
        outputs, cotangents = [outputs], [cotangents]
    cotangents = [None] * len(outputs) if cotangents is None else cotangents
    if not isinstance(cotangents, (list, tuple)) or len(cotangents) != len(outputs):
        raise ValueError(f"backward: {len(outputs)} outputs need a list of as many gradients")
    values, seeds = [h.unwrap(x) for x in outputs], []
    for x, given in zip(values, cotangents):
        if type(x) is not Recorded:
            raise RuntimeError(
                f"backward: this tensor ({type_of(x)}) has no history. Compute it outside no_grad "
                "from tensors that have requires_grad=True."
            )
        if given is None and math.prod(x.shape) != 1:
            raise ValueError(
                f"backward: a tensor of shape {x.shape} needs a gradient of that shape; pass one, "
                "or reduce the tensor to a scalar"
            )
        if given is None and x.dtype.kind == "c":
            raise TypeError(
                f"backward: a {x.dtype} tensor needs a gradient; pass one, or start from a real "
                "tensor, such as its .real or its abs()"
            )
        seeds.append(p.like(x, 1) if given is None else _like("backward: the gradient", x, given))
    gradients = record.backward(values, seeds, retain, create)
    for leaf, gradient in gradients.items():
        adds = add and leaf.grad is not None
        leaf.grad = h.wrap(p.add(h.unwrap(leaf.grad), gradient) if adds else gradient)
    return list(gradients)


def backward(
    outputs: Any,
    cotangents: Any = None,
    *,
    retain_graph: bool = False,
    create_graph: bool = False,
    accumulate: bool = False,
) -> None:
    """Overwrites `.grad` of each leaf behind one tensor or a list of them, or with
    `accumulate` adds to it.

    An output with several elements needs its cotangent. The history is freed, unless
    `retain_graph` is set. With `create_graph` the gradients have a history of their own.
    """
    _backward(outputs, cotangents, retain_graph, create_graph, accumulate)


class _ConstantTrace(Trace):
    """Makes `no_grad` hold for the running transforms too, by stopping every operand's slope."""

    def process(self, primitive: Op, args: Sequence[Raw], params: dict[str, Any]) -> Any:
        inner, state.dynamic = state.dynamic, self.outer
        try:
            args = [p.stop_gradient(x) if is_inexact(x.dtype) else x for x in args]
            return primitive(*args, **params)
        finally:
            state.dynamic = inner

    def __enter__(self) -> None:
        self.outer, state.dynamic = state.dynamic, self

    def __exit__(self, *_: object) -> None:
        state.dynamic = self.outer


@contextlib.contextmanager
def no_grad() -> Iterator[None]:
    """What this thread computes in the block, or in the decorated function, is a constant."""
    constants = _ConstantTrace("no_grad") if scopes.innermost else contextlib.nullcontext()
    with record.recording(False), constants:
        yield


class Tape:
    """A block in which everything is recorded, and the gradients that came of it."""

    def __init__(self) -> None:
        self._leaves: set[Leaf] = set()
        self._outer: list[bool] = []

    def __enter__(self) -> Tape:
        refuse_under_transforms("a Tape")
        self._outer.append(mode.enabled)
        mode.enabled, mode.tapes = True, mode.tapes + 1
        return self

    def __exit__(self, *_: object) -> None:
        mode.enabled, mode.tapes = self._outer.pop(), mode.tapes - 1

    def backward(
        self,
        loss: Any = None,
        grads: Mapping[Tensor, Any] | None = None,
        *,
        accumulate: bool = False,
    ) -> None:
        """Differentiates a one-element `loss`, or the keys of `grads` along its values."""
        pairs = [*([] if loss is None else [(loss, None)]), *(grads or {}).items()]
        if not pairs:
            raise TypeError("Tape.backward needs a loss, or grads={output: its gradient}")
        outputs, cotangents = zip(*pairs)
        self._leaves.update(_backward(outputs, cotangents, False, False, accumulate))

    def zero(self) -> None:
        """Clears every `.grad` that this tape's `backward` set."""
        while self._leaves:
            self._leaves.pop().grad = None
