"""Wrappers that take only some steps: one in several, or those whose gradients are finite."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ..ops import elementwise as e
from ..pytrees.flat import is_numeric
from ..pytrees.prefixes import by_path
from ..pytrees.tree import tree_flatten, tree_map
from ..tensors.dtypes import DType
from ..tensors.handle import is_known, scalar_kind, tensor_of, unwrap
from ..tensors.tensor import Tensor
from .formulas import branch, like, require
from .leaves import ZEROS, Leaves, Moment, cast
from .protocol import (
    GradientTransformationExtraArgs,
    new_count,
    require_state,
    safe_increment,
    transformation,
    unrecorded,
    with_extra_args_support,
)


def _step_if(
    wanted: Tensor, inner: Any, updates: Any, state: Any, params: Any, extra_args: Any
) -> tuple[Any, Any]:
    """The inner step, or else zeros and the old state. Only the one that is wanted runs."""
    taken = []

    def take() -> Any:
        taken.append(inner.update(updates, state, params, **extra_args))
        return taken[-1]

    def skip() -> Any:
        if not taken:
            leaves = Leaves("update", updates)
            return leaves.updates(map(ZEROS.start, leaves.values)), state
        # Both branches are traced, and must agree. The step may have changed the state's form: its
        # modules follow an `eval()`, and a parameter that has just thawed gets its first moments.
        new_updates, new_state = taken[-1]
        zeros = lambda x: cast(0, unwrap(x).dtype).broadcast_to(x.shape) if is_numeric(x) else x
        old, treedef = by_path(state), tree_flatten(new_state)[1]
        if any(old.get(path) is None for path in treedef.paths()):
            fresh = by_path(inner.init(updates if params is None else params))
            old = fresh | {path: x for path, x in old.items() if x is not None}
        return tree_map(zeros, new_updates), treedef.unflatten(map(old.get, treedef.paths()))

    return branch(~wanted, skip, take)


def _count_not_finite(name: str, updates: Any) -> Tensor:
    counts = [(~e.isfinite(u)).sum() for u in Leaves(name, updates).values]
    return sum(counts, cast(0, DType.int64))


def skip_not_finite(updates: Any, gradient_step: Any, params: Any) -> tuple[Tensor, Any]:
    """For `MultiSteps`: leaves out a gradient that holds a NaN or an infinity."""
    count = _count_not_finite("skip_not_finite", updates)
    return count > 0, {"should_skip": count > 0, "num_not_finite": count}


class MultiStepsState(NamedTuple):
    """The gradients gathered since the last step, how many they are, and how many steps came."""

    mini_step: Tensor
    gradient_step: Tensor
    inner_opt_state: Any
    acc_grads: Any
    skip_state: Any = ()


class MultiSteps:
    """Gathers k gradients, and then gives `opt` their mean or sum. Until then the updates are zero.

    `every_k_schedule` is k, or a function of the count of `opt`'s steps. Gradients for which
    `should_skip_update_fn(updates, gradient_step, params)` gives `(True, anything)` do not count.
    """

    takes_extra_args = True

    def __init__(
        self,
        opt: Any,
        every_k_schedule: Any,
        use_grad_mean: bool = True,
        should_skip_update_fn: Callable[..., tuple[Any, Any]] | None = None,
        accumulator_dtype: Any = None,
    ) -> None:
        k = every_k_schedule
        if scalar_kind(k) is float or (is_known(k) and k < 1):
            raise ValueError(f"MultiSteps: every_k_schedule must be a positive integer, not {k}")
        self.inner_opt = with_extra_args_support(opt)
        self._k = k if callable(k) else lambda step: k
        self._takes_mean, self._should_skip = use_grad_mean, should_skip_update_fn
        self._sum = Moment(dtype=accumulator_dtype)

    @unrecorded
    def init(self, params: Any) -> MultiStepsState:
        """The state before any gradient."""
        leaves, report = Leaves("MultiSteps", params, "params"), ()
        if self._should_skip:
            report = self._should_skip(leaves.start(), new_count(), params)[1]
        inner = self.inner_opt.init(params)
        return MultiStepsState(new_count(), new_count(), inner, leaves.start(self._sum), report)

    @unrecorded
    def update(
        self, updates: Any, state: MultiStepsState, params: Any = None, **extra_args: Any
    ) -> tuple[Any, MultiStepsState]:
        """Takes one more gradient."""
        require_state("MultiSteps", state, MultiStepsState)
        leaves, report = Leaves("MultiSteps", updates), ()
        old, store = leaves.resume(state.acc_grads, "acc_grads", self._sum)
        count = safe_increment(state.mini_step)
        if self._takes_mean:
            new = [x + (u - x) / like(count, x) for x, u in zip(old, leaves.values)]
        else:
            new = [x + u for x, u in zip(old, leaves.values)]
        is_due = count >= self._k(state.gradient_step)
        if self._should_skip:
            skipped, report = self._should_skip(updates, state.gradient_step, params)
            if (skipped := tensor_of(skipped)).dtype != DType.bool or skipped.shape:
                raise TypeError(
                    f"MultiSteps: should_skip_update_fn must give one bool, not {skipped.type}"
                )
            new = [e.where(skipped, x, y) for x, y in zip(old, new)]
            count, is_due = e.where(skipped, state.mini_step, count), is_due & ~skipped
        updates, inner = _step_if(
            is_due, self.inner_opt, leaves.updates(new), state.inner_opt_state, params, extra_args
        )
        steps = e.where(is_due, safe_increment(state.gradient_step), state.gradient_step)
        left = store([e.where(is_due, 0, x) for x in new])
        return updates, MultiStepsState(e.where(is_due, 0, count), steps, inner, left, report)

    def has_updated(self, state: MultiStepsState) -> Tensor:
        """Whether the last call of `update` took a step of the inner optimizer."""
        return (state.mini_step == 0) & (state.gradient_step > 0)

    def gradient_transformation(self) -> GradientTransformationExtraArgs:
        """`init` and `update` as a plain transformation."""
        return GradientTransformationExtraArgs(self.init, self.update)


class ApplyIfFiniteState(NamedTuple):
    """How many gradients were not finite, in a row and in all, and whether the last one was."""

    notfinite_count: Tensor
    last_finite: Tensor
    total_notfinite: Tensor
    inner_state: Any


def apply_if_finite(inner: Any, max_consecutive_errors: int) -> GradientTransformationExtraArgs:
    """Skips each step whose gradient holds a NaN or an infinity.

    After `max_consecutive_errors` of them in a row it takes the step, so that the failure shows.
    """
    name, inner = "apply_if_finite", with_extra_args_support(inner)
    require(name, max_consecutive_errors=max_consecutive_errors)

    def init(params: Any) -> ApplyIfFiniteState:
        return ApplyIfFiniteState(new_count(), tensor_of(True), new_count(), inner.init(params))

    def update(updates: Any, state: Any, params: Any, **extra_args: Any) -> tuple[Any, Any]:
        is_finite = _count_not_finite(name, updates) == 0
        run = e.where(is_finite, 0, safe_increment(state.notfinite_count))
        total = e.where(is_finite, state.total_notfinite, safe_increment(state.total_notfinite))
        wanted = is_finite | (run > max_consecutive_errors)
        updates, own = _step_if(wanted, inner, updates, state.inner_state, params, extra_args)
        return updates, ApplyIfFiniteState(run, is_finite, total, own)

    return transformation(name, ApplyIfFiniteState, init, update, GradientTransformationExtraArgs)
