"""L-BFGS: a step by the inverse Hessian that the last few gradients suggest."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..ops import elementwise as e
from ..ops.creation import iota
from ..tensors.handle import as_size
from ..tensors.tensor import Tensor
from ..transforms.control.loops import scan
from . import formulas as f
from .combining import Combined, chain
from .leaves import Leaves, Moment, cast, widest
from .linesearch import scale_by_zoom_linesearch
from .protocol import (
    GradientTransformation,
    ScalarOrSchedule,
    identity,
    new_count,
    safe_increment,
    transformation,
)
from .scaling import scale_by_learning_rate

Vector = list[Tensor]


class ScaleByLBFGSState(NamedTuple):
    """The last point and gradient, and in a ring the changes s and y of each, with 1 / (s . y)."""

    count: Tensor  # type: ignore[assignment]
    params: Any
    updates: Any
    diff_params_memory: Any
    diff_updates_memory: Any
    weights_memory: Tensor


def _two_loops(q: Vector, s: Vector, y: Vector, weights: Tensor, scale: Any, order: Tensor) -> Any:
    """The inverse Hessian times q. `order` lists the ring's slots from the oldest."""

    def newest_first(q: Vector, i: Tensor) -> tuple[Vector, Tensor]:
        alpha = weights[i] * f.dot([x[i] for x in s], q)
        return [f.plus(x, -alpha, change[i]) for x, change in zip(q, y)], alpha

    def oldest_first(r: Vector, slot: tuple[Tensor, Tensor]) -> tuple[Vector, None]:
        i, alpha = slot
        beta = weights[i] * f.dot([x[i] for x in y], r)
        return [f.plus(x, alpha - beta, change[i]) for x, change in zip(r, s)], None

    q, alphas = scan(newest_first, q, order, reverse=True)
    return scan(oldest_first, [f.times(scale, x) for x in q], (order, alphas))[0]


def scale_by_lbfgs(
    memory_size: int = 10, scale_init_precond: bool = True
) -> GradientTransformation:
    """Multiplies the gradient by an inverse Hessian fitted to the last `memory_size` steps.

    With `scale_init_precond` the fit starts from (s . y) / (y . y) times the identity, and the
    first step has a norm of at most 1.
    """
    name = "scale_by_lbfgs"
    if (size := as_size(name, memory_size)) < 1:
        raise ValueError(f"{name}: memory_size must be positive, but is {size}")
    ring = Moment(shape=lambda shape: (size, *shape))

    def init(params: Any) -> ScaleByLBFGSState:
        leaves = Leaves(name, params, "params")
        weights = ring.start(cast(0, widest(leaves.values)))
        trees = leaves.start(), leaves.start(), leaves.start(ring), leaves.start(ring)
        return ScaleByLBFGSState(new_count(), *trees, weights)

    def update(updates: Any, state: ScaleByLBFGSState, params: Any) -> tuple[Any, Any]:
        leaves, has_past, slot = Leaves(name, updates), state.count > 0, (state.count - 1) % size
        grads, trees, changes, rings = leaves.values, {}, [], []
        for field, now in {"params": leaves.beside(params), "updates": grads}.items():
            before, store = leaves.resume(getattr(state, field), field)
            trees[field] = store(now)
            changes.append([e.where(has_past, x - old, 0) for x, old in zip(now, before)])
            field = f"diff_{field}_memory"
            old, store = leaves.resume(getattr(state, field), field, ring)
            rings.append([x.at[slot].set(change) for x, change in zip(old, changes[-1])])
            trees[field] = store(rings[-1])
        curvature, scale = f.dot(*changes), 1.0
        # Near the optimum the product underflows, and a pair with an infinite weight is left out.
        weight = e.where(e.isinf(1 / curvature), 0, 1 / curvature)
        weights = state.weights_memory.at[slot].set(f.like(weight, state.weights_memory))
        if scale_init_precond:
            length = f.norm(*changes[1])
            first = 1 / e.maximum(f.norm(*grads), 1)
            scale = e.where(has_past, e.where(length > 0, curvature / length / length, 1), first)
        order = (state.count + iota(size)) % size
        direction = _two_loops(grads, rings[0], rings[1], weights, scale, order)
        count = safe_increment(state.count)
        return leaves.updates(direction), ScaleByLBFGSState(count, **trees, weights_memory=weights)

    return transformation(name, ScaleByLBFGSState, init, update)


_ZOOM = scale_by_zoom_linesearch(20, initial_guess_strategy="one")


def lbfgs(
    learning_rate: ScalarOrSchedule = None,
    memory_size: int = 10,
    scale_init_precond: bool = True,
    linesearch: Any = _ZOOM,
) -> Combined:
    """L-BFGS, by default with up to 20 steps of `scale_by_zoom_linesearch`; None has no search.

    Call `update(grad, state, params, value=value, grad=grad, value_fn=loss)`.
    """
    return chain(
        scale_by_lbfgs(memory_size, scale_init_precond),
        scale_by_learning_rate(1.0 if learning_rate is None else learning_rate),
        identity() if linesearch is None else linesearch,
    )
