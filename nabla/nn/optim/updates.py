"""Optimizers as pure functions over pytrees.

A state is a dict: `"step"`, and for each moment a tree like the parameters. It has None where a
leaf is not trained: buffers, frozen parameters, and whatever is not a float. `lr` is a number, a
tensor, or a schedule, which is given the count of earlier steps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ... import primitives as p
from ...interpreters.record import recording
from ...ir import type_of
from ...ops import elementwise as e
from ...primitives.shape import accumulator
from ...pytrees.flat import block_until_ready, is_differentiable
from ...pytrees.roles import BUFFER, FROZEN, leaf_roles
from ...pytrees.tree import PyTreeDef, tree_flatten
from ...tensors.devices import place
from ...tensors.dtypes import DType
from ...tensors.handle import ArrayLike, is_tensor, unwrap, wrap
from ...tensors.tape import make_leaf, own_leaf
from ...tensors.tensor import Tensor
from .schedules import Rate, rate_at

State = dict[str, Any]


def check_settings(name: str, **settings: Any) -> None:
    """Decay rates lie in [0, 1), and nothing is negative. Run-time values cannot be checked."""
    for key, value in settings.items():
        below = 1 if key in ("beta1", "beta2", "alpha") else float("inf")
        if type(value) in (int, float) and not 0 <= value < below:
            raise ValueError(f"{name}: {key} must be in [0, {below}), but is {value}")


def _trained(tree: Any) -> tuple[list[Any], PyTreeDef, list[bool]]:
    leaves, treedef = tree_flatten(tree)
    pairs = zip(leaves, leaf_roles(treedef))
    return leaves, treedef, [r not in (BUFFER, FROZEN) and is_differentiable(x) for x, r in pairs]


def _aligned(treedef: PyTreeDef, tree: Any, root: str) -> list[Any]:
    """What `tree` holds at each leaf. Modules may differ in settings, as after `eval()`."""
    try:
        return treedef.flatten_up_to(tree, root)
    except ValueError:
        leaves, theirs = tree_flatten(tree, lambda x: x is None)
        found, paths = dict(zip(theirs.paths(), leaves)), treedef.paths()
        if not set(paths) <= found.keys():
            raise
        aligned = [found.pop(path) for path in paths]
        if any(x is not None for x in found.values()):
            raise
        return aligned


def _wide(x: ArrayLike) -> Tensor:
    """Sixteen bits cannot hold a squared gradient or `eps`, so updates run in float32."""
    value = unwrap(x)
    if value.dtype.kind == "c":
        raise TypeError(
            f"nn.optim does not take {value.dtype}; train its .real and .imag as two tensors"
        )
    return wrap(p.as_dtype(value, accumulator(value.dtype)))


def _zeros(like: ArrayLike) -> Tensor:
    shape, dtype, device = type_of(unwrap(like))
    return wrap(place(p.full(shape, 0, accumulator(dtype)), device))


def _init(params: Any, *moments: str) -> State:
    leaves, treedef, flags = _trained(params)
    zeros = lambda: [_zeros(x) if trained else None for x, trained in zip(leaves, flags)]
    return {key: treedef.unflatten(zeros()) for key in moments} | {"step": 0}


def _update(
    name: str,
    params: Any,
    grads: Any,
    state: State,
    moments: Sequence[str],
    rule: Callable[..., Sequence[Any]],
    **settings: Any,
) -> tuple[Any, State]:
    """Applies `rule(param, grad, *moments, step, lr)` to each trained leaf that has a gradient."""
    check_settings(name, **settings)
    if not isinstance(state, dict) or not {*moments, "step"} <= state.keys():
        raise TypeError(
            f"{name}: the state must come from {name.replace('update', 'init')}(params)"
        )
    leaves, treedef, flags = _trained(params)
    columns = [_aligned(treedef, grads, f"{name}: grads")]
    columns += [_aligned(treedef, state[key], f"{name}: state[{key!r}]") for key in moments]
    step, lr = state["step"] + 1, rate_at(settings["lr"], state["step"])
    with recording(False):
        for i, (leaf, trained, *given) in enumerate(zip(leaves, flags, *columns)):
            if not trained or given[0] is None:
                continue
            param = _wide(leaf)
            given = [_zeros(param) if x is None else wrap(unwrap(x, param.dtype)) for x in given]
            for what, x in zip(("gradient", *moments), given):
                if x._shape != param._shape:
                    raise ValueError(
                        f"{name}: {treedef.paths('params')[i]} has shape {param.shape}, but its "
                        f"{what} has shape {x.shape}"
                    )
            new, *results = rule(param, *given, step, lr)
            leaves[i] = wrap(unwrap(new, unwrap(leaf).dtype))
            if is_tensor(leaf) and (was := own_leaf(leaf)):
                make_leaf(leaves[i], was.parameter)
            for column, result in zip(columns[1:], results):
                column[i] = wrap(unwrap(result, param.dtype))
    trees = {key: treedef.unflatten(column) for key, column in zip(moments, columns[1:])}
    return treedef.unflatten(leaves), state | trees | {"step": step}


def _plus(x: Any, weight: Any, y: Any) -> Any:
    """x + weight * y, at no cost if the weight is known to be zero."""
    return x if type(weight) in (int, float) and weight == 0 else x + weight * y


def adamw_step(
    param: Tensor,
    grad: Tensor,
    m: Tensor,
    v: Tensor,
    step: Any,
    *,
    lr: Any,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    bias_correction: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """One tensor's `(param, m, v)` after p - lr (m̂ / (√v̂ + eps) + weight_decay p).

    Steps count from 1.
    """
    if bias_correction and type(step) is int and step < 1:
        raise ValueError(f"adamw_step: steps count from 1, but got {step}")
    m, v = beta1 * m + (1 - beta1) * grad, beta2 * v + (1 - beta2) * (grad * grad)
    mean, square = m, v
    if bias_correction:
        step = step.astype(accumulator(m.dtype)) if is_tensor(step) else step
        mean, square = m * (1 / (1 - beta1**step)), v * (1 / (1 - beta2**step))
    return param - lr * _plus(mean / (e.sqrt(square) + eps), weight_decay, param), m, v


def adamw_init(params: Any) -> State:
    """The state `{"m", "v", "step"}` for `adamw_update` and `adam_update`."""
    return _init(params, "m", "v")


adam_init = adamw_init


def adamw_update(
    params: Any,
    grads: Any,
    state: State,
    *,
    lr: Rate,
    weight_decay: float = 0.0,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    bias_correction: bool = True,
    realize: bool | None = None,
) -> tuple[Any, State]:
    """The new `(params, state)`, by Adam with weight decay apart from the moments.

    With `realize` it waits until the devices have computed them.
    """
    fixed: Any = {"beta1": beta1, "beta2": beta2, "eps": eps, "weight_decay": weight_decay}

    def rule(param: Tensor, grad: Tensor, m: Tensor, v: Tensor, step: Any, lr: Any) -> Any:
        return adamw_step(param, grad, m, v, step, lr=lr, bias_correction=bias_correction, **fixed)

    result = _update("adamw_update", params, grads, state, ("m", "v"), rule, lr=lr, **fixed)
    return block_until_ready(result) if realize else result


def adam_update(
    params: Any,
    grads: Any,
    state: State,
    *,
    lr: Rate,
    weight_decay: float = 0.0,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
) -> tuple[Any, State]:
    """The new `(params, state)`, by Adam. `weight_decay * param` is added to the gradient."""
    fixed: Any = {"beta1": beta1, "beta2": beta2, "eps": eps}

    def rule(param: Tensor, grad: Tensor, m: Tensor, v: Tensor, step: Any, lr: Any) -> Any:
        return adamw_step(param, _plus(grad, weight_decay, param), m, v, step, lr=lr, **fixed)

    settings = fixed | {"lr": lr, "weight_decay": weight_decay}
    return _update("adam_update", params, grads, state, ("m", "v"), rule, **settings)


def sgd_step(
    param: Tensor,
    grad: Tensor,
    momentum_buffer: Tensor | None = None,
    *,
    lr: Any,
    weight_decay: float = 0.0,
    momentum: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """One tensor's `(param, buffer)`: buffer = momentum buffer + grad + weight_decay p."""
    grad = _plus(grad, weight_decay, param)
    buffer = grad if momentum_buffer is None else _plus(grad, momentum, momentum_buffer)
    return param - lr * buffer, buffer


def sgd_init(params: Any) -> State:
    """The state `{"momentum_buffers", "step"}` for `sgd_update`."""
    return _init(params, "momentum_buffers")


def sgd_update(
    params: Any,
    grads: Any,
    state: State | None = None,
    *,
    lr: Rate,
    momentum: float = 0.0,
    weight_decay: float = 0.0,
) -> tuple[Any, State]:
    """The new `(params, state)`, by gradient descent with momentum. No state means a new one."""
    fixed = {"momentum": momentum, "weight_decay": weight_decay}

    def rule(param: Tensor, grad: Tensor, buffer: Tensor, step: Any, lr: Any) -> Any:
        return sgd_step(param, grad, buffer, lr=lr, **fixed)

    state = sgd_init(params) if state is None else state
    return _update("sgd_update", params, grads, state, ("momentum_buffers",), rule, lr=lr, **fixed)


def rmsprop_init(params: Any) -> State:
    """The state `{"v", "step"}` for `rmsprop_update`."""
    return _init(params, "v")


def rmsprop_update(
    params: Any,
    grads: Any,
    state: State,
    *,
    lr: Rate,
    alpha: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
) -> tuple[Any, State]:
    """The new `(params, state)`: v = alpha v + (1 - alpha) g², and p - lr g / (√v + eps)."""

    def rule(param: Tensor, grad: Tensor, v: Tensor, step: Any, lr: Any) -> Any:
        grad = _plus(grad, weight_decay, param)
        v = alpha * v + (1 - alpha) * (grad * grad)
        return param - lr * (grad / (e.sqrt(v) + eps)), v

    settings = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}
    return _update("rmsprop_update", params, grads, state, ("v",), rule, **settings)


def global_norm(tree: Any) -> Tensor:
    """The Euclidean norm of all the trained leaves together."""
    leaves, _, flags = _trained(tree)
    squares = [(_wide(x) ** 2).sum() for x, trained in zip(leaves, flags) if trained]
    total = sum(squares[1:], squares[0]) if squares else wrap(p.full((), 0, DType.float32))
    return e.where(total == 0, 0.0, e.sqrt(total))  # with a finite slope at zero


def clip_by_global_norm(grads: Any, max_norm: Any) -> Any:
    """The gradients, scaled together so that their `global_norm` is at most `max_norm`."""
    check_settings("clip_by_global_norm", max_norm=max_norm)
    leaves, treedef, flags = _trained(grads)
    norm = global_norm(grads)
    scale = e.where(norm <= max_norm, 1.0, max_norm / norm)
    scaled = lambda x: (_wide(x) * scale).astype(unwrap(x).dtype)
    return treedef.unflatten(scaled(x) if trained else x for x, trained in zip(leaves, flags))
