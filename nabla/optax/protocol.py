"""What a transformation is, how its updates are applied, and how the built-in ones are made."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..interpreters.record import mode, recording
from ..ops import elementwise as e
from ..pytrees.flat import is_differentiable
from ..tensors.dtypes import DType
from ..tensors.handle import ArrayLike, tensor_of
from ..tensors.tensor import Tensor
from ..tracebacks import F, entry_point
from .formulas import Scalar, average
from .leaves import ZEROS, Leaves, Moment, cast, widest

Params = Any
Updates = Any
OptState = Any
Schedule = Callable[[Any], Any]
ScalarOrSchedule = Any


class GradientTransformation(NamedTuple):
    """`state = init(params)`, and then `updates, state = update(grads, state, params)`."""

    init: Callable[..., Any]
    update: Callable[..., tuple[Any, Any]]


class GradientTransformationExtraArgs(GradientTransformation):
    """A transformation whose `update` takes further keywords, such as a line search's `value`."""


class EmptyState(NamedTuple):
    """The state of a transformation that remembers nothing."""


def unrecorded(function: F) -> F:
    """Parameters require gradients, but a loop must gather no history unless a `Tape` is open."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        with recording(mode.enabled and mode.tapes > 0):
            return function(*args, **kwargs)

    return entry_point(run)  # type: ignore[return-value]


def require_state(name: str, state: Any, kind: type) -> None:
    if type(state) is not kind:
        raise TypeError(
            f"{name}: expected the {kind.__name__} that its init(params) gives, but got a "
            f"{type(state).__name__}. The call is update(updates, state, params)."
        )


def transformation(
    name: str,
    kind: type,
    init: Callable[..., Any],
    update: Callable[..., Any],
    cls: Any = GradientTransformation,
) -> Any:
    """A transformation whose state is of this `kind`."""

    def checked(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
        require_state(name, state, kind)
        if extra_args and cls is GradientTransformation:
            raise TypeError(f"{name}: update takes no {', '.join(extra_args)}")
        return update(updates, state, params, **extra_args)

    checked.__name__ = "update"
    return cls(unrecorded(init), unrecorded(checked))


def new_count() -> Tensor:
    return cast(0, DType.int32)


def safe_increment(count: ArrayLike) -> Tensor:
    """count + 1, which stops at the largest integer of its dtype."""
    count = tensor_of(count)
    return e.minimum(count, np.iinfo(count.dtype).max - 1) + 1


def leafwise(
    name: str,
    prepare: Callable[[Any, np.dtype], Callable[..., Any]],
    kind: Any = EmptyState,
    *,
    needs_params: bool = False,
    keeps_rest: bool = False,
    **moments: Moment,
) -> GradientTransformation:
    """A transformation that treats each trained leaf by itself.

    Each field of `kind` but `count` is a tree of moments, zeros unless a keyword says otherwise.
    Once a step, `prepare(count, dtype)` computes the scalars and gives the rule. `count` includes
    this step. The rule maps `(update, [param], *moments)` to `(update, *moments)`.
    """
    fields = {field: moments.get(field, ZEROS) for field in kind._fields if field != "count"}
    counts = "count" in kind._fields

    def init(params: Any) -> Any:
        leaves = Leaves(name, params, "params")
        trees = {field: leaves.start(moment) for field, moment in fields.items()}
        return kind(**trees, **({"count": new_count()} if counts else {}))

    def update(updates: Any, state: Any, params: Any) -> tuple[Any, Any]:
        leaves = Leaves(name, updates)
        new = {"count": safe_increment(state.count)} if counts else {}
        kept = {f: leaves.resume(getattr(state, f), f, moment) for f, moment in fields.items()}
        columns = [leaves.values, *([leaves.beside(params)] if needs_params else [])]
        columns += [values for values, _ in kept.values()]
        rule = prepare(new.get("count"), widest(leaves.values))
        rows = [row if fields else (row,) for row in map(rule, *columns)]
        for i, (field, (_, store)) in enumerate(kept.items(), 1):
            new[field] = store([row[i] for row in rows])
        build = leaves.build if keeps_rest else leaves.updates
        return build([row[0] for row in rows]), kind(**new)

    return transformation(name, kind, init, update)


def mapping(name: str, rule: Callable[..., Tensor], needs_params: bool = False) -> Any:
    """A `leafwise` transformation with no state."""
    return leafwise(name, lambda *_: rule, needs_params=needs_params)


def with_extra_args_support(tx: Any) -> GradientTransformationExtraArgs:
    """The same transformation, whose `update` passes over keywords that are meant for others."""
    if isinstance(tx, GradientTransformationExtraArgs):
        return tx
    if not callable(getattr(tx, "update", None)) or not hasattr(tx, "init"):
        hint = f"; call it, as in {getattr(tx, '__name__', 'f')}(...)" if callable(tx) else ""
        raise TypeError(f"expected a transformation with init and update, but got {tx!r:.60}{hint}")
    if getattr(tx, "takes_extra_args", False):
        return GradientTransformationExtraArgs(tx.init, tx.update)
    update = lambda updates, state, params=None, **_: tx.update(updates, state, params)
    return GradientTransformationExtraArgs(tx.init, update)


def stateless(f: Callable[[Any, Any], Any]) -> GradientTransformation:
    """The transformation that gives `f(updates, params)`."""
    update = lambda updates, state, params: (f(updates, params), state)
    return transformation("stateless", EmptyState, lambda params: EmptyState(), update)


def identity() -> GradientTransformation:
    """Leaves the updates as they are."""
    return stateless(lambda updates, params: updates)


def set_to_zero() -> GradientTransformation:
    """Gives zero updates, and so holds parameters still; for use in `partition` or `masked`."""
    return mapping("set_to_zero", ZEROS.start)


@unrecorded
def apply_updates(params: Params, updates: Updates) -> Params:
    """params + updates, in the parameters' dtypes.

    Buffers, frozen parameters and leaves whose update is None stay as they are.
    """
    leaves = Leaves("apply_updates", params, "params")
    items = leaves.aligned(updates, "updates")
    for i, (x, item, role) in enumerate(zip(leaves.all, items, leaves.roles)):
        is_pair = role is None and x is not None and item is not None
        if is_pair and is_differentiable(x) != is_differentiable(item):
            found = " and ".join(str(getattr(y, "dtype", type(y).__name__)) for y in (x, item))
            raise TypeError(
                f"apply_updates: {leaves.path(i)} and its update must both be floats, not {found}"
            )
    leaves.narrow(items)
    return leaves.successors(map(e.add, leaves.values, leaves.beside(updates, "update")))


@unrecorded
def incremental_update(new_tensors: Params, old_tensors: Params, step_size: Scalar) -> Params:
    """step_size * new + (1 - step_size) * old: a running average of parameters, or a target net.

    What is not trained comes from `new_tensors`. The result has at least 32 bits.
    """
    leaves = Leaves("incremental_update", new_tensors, "new_tensors")
    pairs = zip(leaves.values, leaves.beside(old_tensors, "old value"))
    return leaves.build([average(new, old, step_size) for new, old in pairs])
