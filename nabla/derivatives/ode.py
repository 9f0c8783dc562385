"""An adaptive solver of ordinary differential equations, whose derivatives solve further ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from .. import primitives as p
from ..interpreters.eval import eval_program
from ..interpreters.flags import chosen, cut, merge, others
from ..interpreters.jvp import jvp
from ..interpreters.partial_eval import linearize
from ..interpreters.stage import stage, stage_closed
from ..interpreters.transpose import pull_back
from ..ir import Raw, is_float, is_inexact, type_of
from ..ir.types import COMPLEXES, FLOATS
from ..ops.creation import arange, asarray, zeros
from ..ops.elementwise import isfinite, maximum, minimum, operands, sqrt, where
from ..ops.shaping import concatenate, stack
from ..ops.special import clip
from ..primitives.custom import LazyRule
from ..primitives.rules import filled
from ..pytrees.flat import Flat
from ..pytrees.ravel import join, pieces
from ..pytrees.tree import tree_leaves, tree_map
from ..tensors.dtypes import promote_types
from ..tensors.handle import ArrayLike, is_array, promote, require, unwrap, wrap
from ..tensors.scope import Scope
from ..tensors.tensor import Tensor
from ..tracebacks import entry_point
from ..transforms.autodiff import stop_gradient
from ..transforms.control.loops import scan, while_loop
from ..transforms.vmap import vmap
from .implicit import lifted
from .krylov import Space, scale_of

Field = Callable[[Sequence[Raw], Tensor, Tensor], Tensor]  # (parameters, y, t) -> dy/dt

# Dormand and Prince's pair of orders 5 and 4. The last stage is at the new point.
_NODES = (1 / 5, 3 / 10, 4 / 5, 8 / 9, 1, 1)
_STAGES = (
    (1 / 5, 0, 0, 0, 0, 0, 0),
    (3 / 40, 9 / 40, 0, 0, 0, 0, 0),
    (44 / 45, -56 / 15, 32 / 9, 0, 0, 0, 0),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729, 0, 0, 0),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656, 0, 0),
    (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84, 0),
)
_ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)


def _integrate(f: Callable[..., Tensor], y0: Tensor, ts: Tensor, limits: Tensor) -> Tensor:
    """The solution at each time. Steps end on the times, so nothing is interpolated."""
    rtol, atol, most_steps, longest = limits
    nodes, weights, error = (asarray(x, y0.dtype) for x in (_NODES, _STAGES, _ERROR))
    rows = arange(7)[:, None]

    def size(x: Tensor, y: Tensor) -> Tensor:
        return sqrt((where(x == 0, 0, x / (atol + rtol * abs(y))) ** 2).mean())

    def advance(state: Any, goal: Tensor) -> Any:
        def unfinished(state: Any) -> Tensor:
            y, _, t, dt, steps = state
            return (t < goal) & (t + dt > t) & (steps < most_steps) & isfinite(y).all()

        def attempt(state: Any) -> Any:
            y, slope, t, dt, steps = state
            end = minimum(t + dt, goal)
            h = end - t

            def one_stage(carry: Any, row: Any) -> Any:  # a loop, so that `f` is traced once
                point = y + h * (row[1] @ carry[0])
                return (where(rows == row[2], f(point, t + h * row[0]), carry[0]), point), None

            start = where(rows == 0, slope, 0), y
            (slopes, new), _ = scan(one_stage, start, (nodes, weights, arange(1, 7)))
            ratio = size(h * (error @ slopes), maximum(abs(y), abs(new)))
            good = ratio <= 1
            factor = where(isfinite(ratio), clip(0.9 * ratio**-0.2, 0.2, 10.0), 0.2)
            # A step that was cut short says nothing against the longer one. One that failed must
            # shrink even where rounding the time has lengthened it.
            dt = where(good & (end == goal), maximum(dt, h * factor), minimum(h, dt) * factor)
            moved = tree_map(lambda a, b: where(good, a, b), (new, slopes[6], end), (y, slope, t))
            return *moved, minimum(dt, longest), steps + 1

        y, slope, t, dt, steps = while_loop(unfinished, attempt, (*state, 0))
        message = "it took mxstep={} steps without reaching the next time; raise mxstep"
        require((t >= goal) | (steps < most_steps), f"odeint: {message}", steps, "RuntimeError")
        y = where(t >= goal, y, math.nan)
        return (y, slope, t, dt), y

    slope = f(y0, ts[0])
    dt = 0.01 * size(y0, y0) / size(slope, y0)
    span = ts[-1] - ts[0]
    dt = clip(where(isfinite(dt), dt, 0), 1e-4 * span + 1e-6 * abs(ts[0]), longest)
    return concatenate([y0[None], scan(advance, (y0, slope, ts[0], dt), ts[1:])[1]])


def _solve(field: Field, held: Sequence[Raw], y0: Tensor, ts: Tensor, limits: Tensor) -> Tensor:
    """`_integrate`, with a rule that is staged only when a derivative asks for it."""
    args = [*held, *map(unwrap, (y0, ts, limits))]
    types, count = [type_of(x) for x in args], len(held)

    def body(*xs: Raw) -> list[Raw]:
        return [unwrap(_integrate(lambda *at: field(xs[:count], *at), *map(wrap, xs[count:])))]

    def rule(*xs: Raw) -> list[Raw]:
        held, primals, dheld, tangents = cut(xs, count, 3, count)
        (_, ts, limits), (dy0, dts, _) = map(wrap, primals), map(wrap, tangents)
        ys = wrap(*p.custom_jvp(*held, *primals, **params))
        slopes = vmap(lambda y, t: field(held, y, t))(ys, ts)
        # To start later is to start from a point further back along the same path.
        dys = _Sensitivity(field, held)(ys, ts, limits, dheld, dy0 - slopes[0] * dts[0])
        return [unwrap(ys), unwrap(dys + slopes * dts[:, None])]

    program = stage_closed(body, types)
    lazy = LazyRule("odeint", program, lambda: stage_closed(rule, types * 2))
    params: dict[str, Any] = {"body": program, "rule": lazy, "consts": 0}
    return wrap(*p.custom_jvp(*args, **params))


class _Sensitivity:
    """The linear map from changes in the parameters and in y0 to those in the solution.

    It and its transpose are each an ODE for `_solve`, so that they have derivatives in turn. Both
    scale what they are given to unit size, or `atol` would swallow a small tangent.
    """

    def __init__(self, field: Field, held: Sequence[Raw]) -> None:
        self.field, self.held = field, held
        self.floats = [is_float(x.dtype) for x in held]
        self.moving = Flat([wrap(x) for x in chosen(self.floats, held)])

    def __call__(self, ys: Tensor, ts: Tensor, limits: Tensor, dheld: Any, dy0: Tensor) -> Tensor:
        consts = [*self.held, *map(unwrap, (ys, ts, limits))]
        moves = [p.as_dtype(t, dy0.dtype) for t in chosen(self.floats, dheld)]
        change = join([unwrap(dy0), *moves])

        def staged(method: Callable[..., Tensor], last: Raw) -> Any:
            apply = lambda *xs: [unwrap(method(xs[:-4], *map(wrap, xs[-4:])))]
            return stage_closed(apply, [type_of(x) for x in (*consts, last)])

        forward, backward = staged(self.forward, change), staged(self.backward, unwrap(ys))
        params: Any = {"inverse": (), "consts": len(consts), "symmetric": False}
        return wrap(*p.linear_map(*consts, change, maps=(forward, forward, backward), **params))

    def at(self, held: Sequence[Raw], y: Tensor, t: Tensor) -> tuple[Any, list[Raw]]:
        """The field as a function of y and of the float parameters, and their values."""

        def function(y: Raw, *xs: Raw) -> list[Raw]:
            held_now = merge(self.floats, xs, others(self.floats, held))
            return [unwrap(self.field(held_now, wrap(y), t))]

        return function, [unwrap(y), *chosen(self.floats, held)]

    def forward(self, held: Any, ys: Tensor, ts: Tensor, limits: Tensor, change: Tensor) -> Tensor:
        n, scale = ys._shape[1], scale_of(change)

        def field(held: Sequence[Raw], z: Tensor, t: Tensor) -> Tensor:
            moves = [unwrap(z[n:]), *pieces(self.moving, held[-1])]
            outs, douts = jvp(*self.at(held[:-1], z[:n], t), moves)
            return wrap(join(outs + filled(outs, douts)))

        start, dheld = concatenate([ys[0], change[:n] / scale]), unwrap(change[n:] / scale)
        return _solve(field, [*held, dheld], start, ts, limits)[:, n:] * scale

    def backward(self, held: Any, ys: Tensor, ts: Tensor, limits: Tensor, cts: Tensor) -> Tensor:
        """The adjoint equation, which retraces y from each of the times to the one before."""
        n, scale = ys._shape[1], scale_of(cts.reshape(-1))
        slack = 0.05 * abs(stop_gradient(ys)).max() + 100 * limits[1]

        def field(held: Sequence[Raw], z: Tensor, back: Tensor) -> Tensor:
            linear = linearize(*self.at(held, z[:n], -back))
            parts = [p.neg(linear.outs[0]), *pull_back(linear, [unwrap(z[n : 2 * n])])]
            return wrap(join([p.as_dtype(x, z.dtype) for x in parts]))

        def interval(sums: Tensor, row: Any) -> Any:
            y, ct, times, before, i = row
            start = concatenate([y, sums[:n] + ct, sums[n:]])
            end = _solve(field, held, start, times, limits)[1]
            message = (
                "reverse mode cannot retrace the solution back to t[{}], since the equation "
                "forgets its past too quickly; put more times in t, or use forward mode"
            )
            retraced = (abs(end[:n] - before) <= slack).all() | ~isfinite(start).all()
            require(retraced, f"odeint: {message}", i, "RuntimeError")
            return end[n:], None

        times = -stack([ts[1:], ts[:-1]], axis=1)
        rows = ys[1:], cts[1:] / scale, times, ys[:-1], arange(ts._shape[0] - 1)
        start = zeros(n + sum(t.size for t in self.moving.types), ys.dtype)
        sums = scan(interval, start, rows, reverse=True)[0] * scale
        return concatenate([sums[:n] + cts[0], sums[n:]])


@entry_point
def odeint(
    func: Callable[..., Any],
    y0: Any,
    t: ArrayLike,
    *args: Any,
    rtol: Any = 1.4e-8,
    atol: Any = 1.4e-8,
    mxstep: Any = math.inf,
    hmax: Any = math.inf,
) -> Any:
    """The solution of `dy/dt = func(y, t, *args)` at the increasing times `t`, from `y0` at `t[0]`.

    `y0` is a pytree, and each leaf of the result has a leading axis for the times. The method is
    Dormand and Prince's, for equations that are not stiff, with steps no longer than `hmax`. More
    than `mxstep` steps between two times raise RuntimeError; a solution that blows up gives NaN.

    It is differentiable, in both modes and to any order, in `y0`, `t`, `args` and what `func`
    closes over. Reverse mode solves backwards between the times, and keeps only the result.
    """
    given = wrap(*operands("odeint", FLOATS, t))
    if given.ndim != 1 or given._shape[0] == 0:
        raise ValueError(f"odeint: t must be a vector of times, but has shape {given.shape}")
    if not all(is_inexact(leaf.dtype) for leaf in Flat(y0).values):
        raise TypeError("odeint: y0 must hold floats; write 1.0 for 1, or use .astype(float)")
    space = Space("odeint", y0, pairs=True)
    dtype = promote_types(space.vector.dtype, given.dtype)
    start, ts = space.vector.astype(dtype), given.astype(dtype)
    message = "the times must increase, but t[{}] does not; to go back, negate them and func"
    require(ts[1:] >= ts[:-1], f"odeint: {message}", arange(1, ts._shape[0]))
    args = tree_map(lambda x: wrap(unwrap(x)) if is_array(x) else x, args)

    def flat(y: Raw, time: Raw) -> list[Raw]:
        with Scope("odeint"):
            out = func(space.tree(wrap(y)), wrap(time).astype(given.dtype), *args)
        if space.flat.treedef.children:  # an array's derivative may be a tuple of its elements
            out = space.flat.treedef.flatten_up_to(_like(y0, out), "odeint: the result of func")
            out = chosen(space.flat.selected, out)
        slope = unwrap(space.real(join(promote(*tree_leaves(out), wrap(time))[:-1])), dtype)
        if slope.shape != y.shape:
            each = 2 if space.paired else 1
            raise ValueError(
                f"odeint: func must return as many numbers as y0 has, {y.shape[0] // each}, but "
                f"returned {slope.shape[0] // each}"
            )
        return [slope]

    program, held = lifted(*stage(flat, [start.type, ts[0].type], "odeint"))
    # The solver knows only real numbers, so a complex parameter goes in as two.
    parts = [[p.real(x), p.imag(x)] if x.dtype in COMPLEXES else [x] for x in held]
    counts, held = [len(xs) for xs in parts], [x for xs in parts for x in xs]

    def field(held: Sequence[Raw], y: Tensor, t: Tensor) -> Tensor:
        whole = [p.complex(*xs) if len(xs) == 2 else xs[0] for xs in cut(held, *counts)[:-1]]
        return wrap(*eval_program(program, [*whole, unwrap(y), unwrap(t)]))

    limits = stop_gradient(stack([asarray(x, dtype) for x in (rtol, atol, mxstep, hmax)]))
    valid = (limits >= 0).all() & (limits[0] + limits[1] > 0) & (limits[3] > 0)
    message = "hmax and one of rtol and atol must be positive, and no limit may be negative"
    require(valid, f"odeint: {message}")
    return vmap(space.tree)(_solve(field, held, start, ts, limits))


def _like(y0: Any, out: Any) -> Any:
    """The derivative of a list or a tuple may be any sequence, or an array."""
    return type(y0)(out) if type(y0) in (list, tuple) else out
