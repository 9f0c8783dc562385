"""Line searches, which choose how far to go along the updates by evaluating the loss there."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ..ops import elementwise as e
from ..pytrees.tree import tree_leaves, tree_map
from ..tensors.handle import tensor_of
from ..tensors.tensor import Tensor
from ..transforms.autodiff import scalar_only, value_and_grad
from ..transforms.control.loops import while_loop
from . import formulas as f
from .combining import Combined
from .formulas import Scalar
from .leaves import Leaves, cast, in_order_of, widest
from .protocol import apply_updates, new_count, transformation, unrecorded


class Point(NamedTuple):
    """The loss, and its slope along the line, at `step` times the updates."""

    step: Tensor
    value: Tensor
    slope: Tensor


def _pick(condition: Tensor, yes: Any, no: Any) -> Any:
    return tree_map(lambda a, b: e.where(condition, a, b), yes, no)


def _excess(x: Tensor) -> Tensor:
    """By how much a condition x <= 0 fails. Leaving the loss's domain is the worst failure."""
    return e.where(e.isnan(x), math.inf, e.maximum(x, 0))


class _Line:
    """The loss along the updates, from the keywords that `update` was given."""

    def __init__(self, name: str, updates: Any, params: Any, keywords: dict[str, Any]) -> None:
        if missing := [key for key in ("value", "grad", "value_fn") if key not in keywords]:
            raise TypeError(
                f"{name}: update lacks {', '.join(missing)}. Call update(grad, state, params, "
                "value=value, grad=grad, value_fn=loss)."
            )
        value, grad, loss = (keywords.pop(key) for key in ("value", "grad", "value_fn"))
        if keywords:
            try:
                inspect.signature(loss).bind_partial(**keywords)
            except TypeError as error:
                raise TypeError(f"{name}: further keywords go to value_fn, which {error}") from None
        self.leaves, self.params = Leaves(name, updates), params
        self.leaves.beside(params)
        self.loss = scalar_only(name, lambda params: loss(params, **keywords))
        self.dtype, self.grad = widest(self.leaves.values), self.leaves.beside(grad, "gradient")
        self.start = self._point(0, value, self.grad)

    def number(self, x: Any) -> Tensor:
        return cast(x, self.dtype).reshape(())

    def _point(self, step: Any, value: Any, grad: list[Tensor]) -> Point:
        return Point(*map(self.number, (step, value, f.dot(grad, self.leaves.values))))

    def updates(self, step: Tensor) -> Any:
        """A step of 0 stays put even if the direction is not finite."""
        scaled = (e.where(step == 0, 0, f.times(step, u)) for u in self.leaves.values)
        return self.leaves.updates(scaled)

    def value_at(self, step: Tensor) -> Tensor:
        return self.number(self.loss(apply_updates(self.params, self.updates(step))))

    def at(self, step: Tensor) -> tuple[Point, list[Tensor]]:
        value, grads = value_and_grad(self.loss)(apply_updates(self.params, self.updates(step)))
        grad = self.leaves.beside(grads, "gradient")
        return self._point(step, value, grad), grad


def _start(name: str, params: Any) -> tuple[Leaves, Callable[[float], Tensor]]:
    leaves = Leaves(name, params, "params")
    return leaves, lambda x: cast(x, widest(leaves.values))


class ZoomLinesearchInfo(NamedTuple):
    """How many points the last search tried, and by how much its last failed each condition."""

    num_linesearch_steps: Tensor
    decrease_error: Tensor
    curvature_error: Tensor


class ScaleByZoomLinesearchState(NamedTuple):
    """The last step's size, and the loss and its gradient where that step led."""

    learning_rate: Tensor
    value: Tensor
    grad: Any
    info: ZoomLinesearchInfo


class _Search(NamedTuple):
    """`low` is the best point that decreases enough, and once `is_bracketed` a point that meets
    both conditions lies between it and `high`. `spare` is a third, for the cubic."""

    last: tuple[Point, list[Tensor]]
    fallback: tuple[Point, list[Tensor]]  # a point that meets the first condition, at least
    low: Point
    high: Point
    spare: Point
    is_bracketed: Tensor
    has_failed: Tensor
    goes_on: Tensor
    info: ZoomLinesearchInfo


def _between(low: Point, high: Point, spare: Point) -> Tensor:
    """The minimum of a cubic through the points, or of a parabola, if that is well inside the
    interval; or else its middle. Both take the value and the slope at `low`."""
    width, reach = high.step - low.step, spare.step - low.step
    # With t measured from `low`, the cubic is value + slope t + (b + a t) t². A bend is b + a t.
    bend, far_bend = (
        (point.value - low.value - low.slope * t) / t / t
        for point, t in ((high, width), (spare, reach))
    )
    a = (bend - far_bend) / (width - reach)
    b = bend - a * width
    cubic = (e.sqrt(b * b - 3 * a * low.slope) - b) / (3 * a)
    parabola = -low.slope / (2 * bend)
    is_inside = lambda t, margin: (t / width > margin) & (t / width < 1 - margin)
    otherwise = e.where(is_inside(parabola, 0.1), parabola, width / 2)
    return low.step + e.where(is_inside(cubic, 0.2), cubic, otherwise)


def scale_by_zoom_linesearch(
    max_linesearch_steps: int,
    max_learning_rate: Scalar = None,
    tol: Scalar = 0.0,
    increase_factor: Scalar = 2.0,
    slope_rtol: Scalar = 1e-4,
    curv_rtol: Scalar = 0.9,
    approx_dec_rtol: Scalar = 1e-6,
    stepsize_precision: Scalar = 1e-5,
    initial_guess_strategy: str = "keep",
) -> Combined:
    """Scales the updates to meet the strong Wolfe conditions, by bracketing and then zooming.

    The loss must fall by `slope_rtol` of what its slope promises, and the slope must shrink to
    `curv_rtol` of its size. Once the loss changes by under `approx_dec_rtol` of itself, the slope
    alone decides the first. The first guess is "one", or with "keep" the last step's size.
    `update` needs the keywords `value`, `grad` and `value_fn`, and passes any others to `value_fn`.
    """
    name = "scale_by_zoom_linesearch"
    f.require(name, tol=tol, slope_rtol=slope_rtol, stepsize_precision=stepsize_precision)
    if max_linesearch_steps < 1 or initial_guess_strategy not in ("one", "keep"):
        raise ValueError(
            f'{name} needs at least one step and the strategy "one" or "keep", but got '
            f"{max_linesearch_steps} and {initial_guess_strategy!r}"
        )
    longest = math.inf if max_learning_rate is None else max_learning_rate

    def errors(start: Point, new: Point) -> tuple[Tensor, Tensor]:
        rise = new.value - start.value
        decrease = rise - f.times(slope_rtol, new.step * start.slope)
        if approx_dec_rtol is not None:  # Hager and Zhang's test, for when rounding hides the fall
            by_slope = new.slope - f.times(2 * slope_rtol - 1, start.slope)
            is_level = rise - f.times(approx_dec_rtol, abs(start.value))
            decrease = e.minimum(decrease, e.maximum(by_slope, is_level))
        return _excess(decrease), _excess(abs(new.slope) - f.times(curv_rtol, abs(start.slope)))

    def advance(line: _Line, guess: Tensor, s: _Search) -> _Search:
        """Tries one point: a longer step until there is a bracket, and then one inside it."""
        count, zooms, low = s.info.num_linesearch_steps, s.is_bracketed, s.low
        longer = e.where(count == 0, guess, f.times(increase_factor, low.step))
        longer = e.minimum(longer, line.number(longest))
        new, _ = last = line.at(e.where(zooms, _between(low, s.high, s.spare), longer))
        decrease, curvature = errors(line.start, new)
        is_safe = (decrease <= tol) & (~zooms | (new.value < s.fallback[0].value))
        fallback = _pick(is_safe, last, s.fallback)

        is_too_far = (decrease > 0) | ((new.value >= low.value) & (count > 0))
        has_turned = new.slope * e.where(zooms, s.high.step - low.step, 1) >= 0
        closes = is_too_far | has_turned
        high = _pick(is_too_far, new, _pick(has_turned, low, s.high))
        best = _pick(is_too_far, low, new)
        spare = _pick(zooms, _pick(closes, s.high, low), best)

        is_at_limit = ~zooms & ~closes & (new.step >= longest)
        is_done = (e.maximum(decrease, curvature) <= tol) | is_at_limit
        is_narrow = zooms & (abs(s.high.step - low.step) <= stepsize_precision)
        gives_up = (count + 1 >= max_linesearch_steps) | (is_narrow & (fallback[0].step > 0))
        flags = zooms | closes, gives_up & ~is_done, ~gives_up & ~is_done
        info = ZoomLinesearchInfo(count + 1, decrease, curvature)
        return _Search(last, fallback, best, high, spare, *flags, info)

    def init(params: Any) -> ScaleByZoomLinesearchState:
        leaves, number = _start(name, params)
        info = ZoomLinesearchInfo(new_count(), number(math.inf), number(math.inf))
        return ScaleByZoomLinesearchState(number(1), number(math.inf), leaves.start(), info)

    def update(updates: Any, state: Any, params: Any, **keywords: Any) -> tuple[Any, Any]:
        line = _Line(name, updates, params, keywords)
        guess = line.number(state.learning_rate if initial_guess_strategy == "keep" else 1)
        here, no, worst = (line.start, line.grad), tensor_of(False), line.number(math.inf)
        info = ZoomLinesearchInfo(new_count(), worst, worst)
        search = while_loop(
            lambda s: s.goes_on,
            lambda s: advance(line, guess, s),
            _Search(here, here, line.start, line.start, line.start, no, no, ~no, info),
            max_steps=max_linesearch_steps,
        )
        is_better = (search.fallback[0].step > 0) | e.isinf(search.info.decrease_error)
        end, grad = _pick(search.has_failed & is_better, search.fallback, search.last)
        grad = in_order_of(state.grad, line.leaves.only(grad))
        state = ScaleByZoomLinesearchState(end.step, end.value, grad, search.info)
        return line.updates(end.step), state

    return transformation(name, ScaleByZoomLinesearchState, init, update, Combined)


class BacktrackingLinesearchInfo(NamedTuple):
    """How many points the last search tried, and by how much its last fell short."""

    num_linesearch_steps: Tensor
    decrease_error: Tensor


class ScaleByBacktrackingLinesearchState(NamedTuple):
    """The last step's size, and the loss where it led; with `store_grad`, the gradient too."""

    learning_rate: Tensor
    value: Tensor
    grad: Any
    info: BacktrackingLinesearchInfo


def scale_by_backtracking_linesearch(
    max_backtracking_steps: int,
    slope_rtol: Scalar = 1e-4,
    decrease_factor: Scalar = 0.8,
    increase_factor: Scalar = 1.5,
    max_learning_rate: Scalar = 1.0,
    atol: Scalar = 0.0,
    rtol: Scalar = 0.0,
    store_grad: bool = False,
) -> Combined:
    """Shrinks the step until the loss falls by `slope_rtol` of what its slope promises.

    The first guess is `increase_factor` times the last step's size. `update` takes the keywords
    that `scale_by_zoom_linesearch` does.
    """
    name, kind = "scale_by_backtracking_linesearch", ScaleByBacktrackingLinesearchState
    f.require(name, max_backtracking_steps=max_backtracking_steps, atol=atol, rtol=rtol)
    f.require(name, 1, decrease_factor=decrease_factor)

    def init(params: Any) -> Any:
        leaves, number = _start(name, params)
        info = BacktrackingLinesearchInfo(new_count(), number(math.inf))
        return kind(number(1), number(math.inf), leaves.start() if store_grad else None, info)

    def update(updates: Any, state: Any, params: Any, **keywords: Any) -> tuple[Any, Any]:
        line = _Line(name, updates, params, keywords)

        def attempt(carry: Any) -> Any:
            step, _, (count, _) = carry
            step = e.where(count > 0, f.times(decrease_factor, step), step)
            value, promised = line.value_at(step), f.times(slope_rtol, step * line.start.slope)
            error = _excess(value - f.times(1 + rtol, line.start.value) - promised)
            return step, value, BacktrackingLinesearchInfo(count + 1, error)

        guess = line.number(e.minimum(increase_factor * state.learning_rate, max_learning_rate))
        step, value, info = while_loop(
            lambda carry: (carry[2][1] > atol) & (carry[2][0] <= max_backtracking_steps),
            attempt,
            (
                guess,
                line.start.value,
                BacktrackingLinesearchInfo(new_count(), line.number(math.inf)),
            ),
            max_steps=max_backtracking_steps + 1,
        )
        step = e.where(e.isinf(info.decrease_error), 0, step)
        grad = in_order_of(state.grad, line.leaves.only(line.at(step)[1])) if store_grad else None
        return line.updates(step), kind(step, value, grad, info)

    return transformation(name, kind, init, update, Combined)


def value_and_grad_from_state(value_fn: Callable[..., Any]) -> Callable[..., tuple[Tensor, Any]]:
    """`value_and_grad(value_fn)`, which takes both from `state=` if a line search left them there.

    That is right only while the loss stays the same function, so not with a new batch each step.
    """
    name = "value_and_grad_from_state"

    @unrecorded
    def evaluate(params: Any, *args: Any, state: Any, **kwargs: Any) -> tuple[Tensor, Any]:
        is_search = lambda x: {"value", "grad"} <= set(getattr(type(x), "_fields", ()))
        found = [x for x in tree_leaves(state, is_search) if is_search(x) and x.grad is not None]
        if len(found) != 1:
            raise ValueError(
                f"{name}: the state must hold one value and gradient, but holds {len(found)}. They "
                "come from a zoom line search, or a backtracking one with store_grad=True."
            )
        value, grad = found[0].value, found[0].grad
        leaves = Leaves(name, params, "params")
        trained = lambda grads: leaves.only(leaves.beside(grads, "gradient"))

        def afresh() -> tuple[Tensor, Any]:
            new, grads = value_and_grad(scalar_only(name, value_fn))(params, *args, **kwargs)
            return cast(new, value.dtype).reshape(()), trained(grads)

        stored = leaves.aligned(grad, "the state's grad")
        if any(stored[i] is None for i in leaves.places):  # a parameter has thawed since
            return afresh()
        return f.branch(e.isfinite(value), lambda: (value, trained(grad)), afresh)

    return evaluate
