"""Optimizers as pure functions over pytrees, on the formulas of `nabla.optax`.

A state is a dict: `"step"`, and for each moment a tree like the parameters. It has None where a
leaf is not trained: buffers, frozen parameters, and whatever is not a float. `lr` is a number, a
tensor, or a schedule, which is given the count of earlier steps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ...interpreters.record import recording
from ...optax import formulas as f
from ...optax.leaves import Leaves, cast, widest
from ...optax.scaling import global_norm as global_norm
from ...pytrees.flat import block_until_ready
from ...tensors.handle import result_dtype, unwrap, wide
from ...tensors.tensor import Tensor
from ...tracebacks import entry_point
from .schedules import Rate, rate_at

State = dict[str, Any]
_ADAM = "m", "v"


def check_settings(name: str, **settings: Any) -> None:
    """Decay rates lie in [0, 1), and nothing is negative. Run-time values cannot be checked."""
    for key, value in settings.items():
        f.require(name, 1 if key in ("beta1", "beta2", "alpha") else float("inf"), **{key: value})


def _init(params: Any, *moments: str) -> State:
    leaves = Leaves("init", params, "params")
    return {key: leaves.start() for key in moments} | {"step": 0}


@entry_point
def _update(
    name: str,
    params: Any,
    grads: Any,
    state: State,
    moments: Sequence[str],
    prepare: Callable[[Any, Any], Callable[..., Sequence[Tensor]]],
    *,
    lr: Rate,
    weight_decay: Any,
    decoupled: bool = False,
    **settings: Any,
) -> tuple[Any, State]:
    """Steps each trained leaf that has a gradient.

    `prepare(step, dtype)` gives the rule from `(grad, *moments)` to `(direction, *moments)`.
    """
    check_settings(name, lr=lr, weight_decay=weight_decay, **settings)
    if not isinstance(state, dict) or not {*moments, "step"} <= state.keys():
        raise TypeError(
            f"{name}: the state must come from {name.replace('update', 'init')}(params)"
        )
    step, lr = state["step"] + 1, rate_at(lr, state["step"])
    with recording(False):
        leaves = Leaves(name, params, "params")
        leaves.narrow(leaves.aligned(grads, "grads"))
        kept = [leaves.resume(state[key], key) for key in moments]
        rule = prepare(step, widest(leaves.values))
        columns = zip(leaves.values, leaves.beside(grads, "gradient"), *(old for old, _ in kept))
        rows = [_step(rule, lr, weight_decay, decoupled, *column) for column in columns]
        trees = [store([row[i] for row in rows]) for i, (_, store) in enumerate(kept, 1)]
        new = leaves.successors([row[0] for row in rows])
    return new, state | dict(zip(moments, trees)) | {"step": step}


def _step(
    rule: Any, lr: Any, decay: Any, decoupled: bool, param: Tensor, grad: Tensor, *moments: Tensor
) -> tuple[Tensor, ...]:
    """Weight decay joins the gradient before the rule, or if `decoupled` the direction after it."""
    direction, *new = rule(grad if decoupled else f.plus(grad, decay, param), *moments)
    direction = f.plus(direction, decay, param) if decoupled else direction
    return param - f.times(lr, direction), *new


def _step_alone(
    prepare: Any, lr: Any, decay: Any, decoupled: bool, *tensors: Tensor
) -> tuple[Any, ...]:
    """`_step` in at least 32 bits. The parameter gets its dtype back, and the moments stay wide."""
    dtype = wide(cast(0, result_dtype([*tensors, 0.0]))).dtype
    new, *moments = _step(prepare(dtype), lr, decay, decoupled, *(cast(x, dtype) for x in tensors))
    return cast(new, result_dtype([*tensors[:2], 0.0])), *moments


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

    Steps count from 1. The moments of a 16-bit parameter come back as float32.
    """
    if bias_correction and type(step) is int and step < 1:
        raise ValueError(f"adamw_step: steps count from 1, but got {step}")
    prepare = lambda dtype: f.adam(step if bias_correction else None, dtype, beta1, beta2, eps)
    return _step_alone(prepare, lr, weight_decay, True, param, grad, m, v)


def adamw_init(params: Any) -> State:
    """The state `{"m", "v", "step"}` for `adamw_update` and `adam_update`."""
    return _init(params, *_ADAM)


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
    prepare = lambda n, dtype: f.adam(n if bias_correction else None, dtype, beta1, beta2, eps)
    fixed = {"lr": lr, "weight_decay": weight_decay, "beta1": beta1, "beta2": beta2, "eps": eps}
    result = _update("adamw_update", params, grads, state, _ADAM, prepare, decoupled=True, **fixed)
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
    prepare = lambda step, dtype: f.adam(step, dtype, beta1, beta2, eps)
    fixed = {"lr": lr, "weight_decay": weight_decay, "beta1": beta1, "beta2": beta2, "eps": eps}
    return _update("adam_update", params, grads, state, _ADAM, prepare, **fixed)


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
    buffer, momentum = (grad, 0) if momentum_buffer is None else (momentum_buffer, momentum)
    prepare = lambda dtype: partial(f.momentum, decay=momentum)
    return _step_alone(prepare, lr, weight_decay, False, param, grad, buffer)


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
    prepare = lambda step, dtype: partial(f.momentum, decay=momentum)
    fixed = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
    state = sgd_init(params) if state is None else state
    return _update("sgd_update", params, grads, state, ["momentum_buffers"], prepare, **fixed)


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

    def rule(grad: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        v = f.average_square(v, grad, alpha)
        return f.over_root(grad, v, 0, eps), v

    fixed = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}
    return _update("rmsprop_update", params, grads, state, ["v"], lambda *_: rule, **fixed)


def clip_with_norm(name: str, grads: Any, max_norm: Any) -> tuple[Any, Tensor]:
    f.require_bound(name, max_norm=max_norm)
    leaves = Leaves(name, grads, "grads")
    values, norm = f.clipped(leaves.values, max_norm)
    dtypes = [unwrap(leaves.all[i]).dtype for i in leaves.places]
    return leaves.build(map(cast, values, dtypes)), norm


def clip_by_global_norm(grads: Any, max_norm: Any) -> Any:
    """The gradients, scaled together so that their `global_norm` is at most `max_norm`."""
    return clip_with_norm("clip_by_global_norm", grads, max_norm)[0]
