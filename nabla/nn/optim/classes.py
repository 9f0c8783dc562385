"""Optimizers that keep their own state: thin covers over the pure updates."""

from __future__ import annotations

from collections.abc import Iterator, ValuesView
from typing import Any

from ...pytrees.tree import tree_flatten, tree_leaves, tree_map
from ...tensors.devices import as_device
from ...tensors.handle import assign, is_tensor, unwrap
from ...tensors.tape import refuse_under_transforms
from ...transforms.compile.outside import observed
from ..module import Module
from . import updates
from .schedules import Rate
from .updates import State, check_settings


@observed
class Optimizer:
    """Holds `params`, which is a module, a pytree or an iterator of tensors, and a `state`.

    A subclass defines `init` and `update`. The state lives where the parameters do, so `device`
    only checks that they are there.
    """

    def __init__(self, params: Any, *, device: Any = None) -> None:
        self.params = list(params) if isinstance(params, (Iterator, ValuesView)) else params
        name, tensors = type(self).__name__, [*filter(is_tensor, tree_leaves(self.params))]
        if not tensors:
            raise ValueError(f"{name}: there are no parameters; an iterator can be used only once")
        found = {x.device for x in tensors}
        if device is not None and found != {as_device(device)}:
            raise ValueError(
                f"{name}: device={device!r}, but the parameters are on {sorted(found)}; call "
                "model.to(device) first"
            )
        self._mark()
        self.state = self.init(self.params)

    def _mark(self) -> None:
        for node in tree_leaves(self.params, lambda x: isinstance(x, Module)):
            if isinstance(node, Module):
                node._mark()

    def init(self, params: Any) -> State:
        """The state before the first step."""
        return {"step": 0}

    def update(self, params: Any, grads: Any, state: State) -> tuple[Any, State]:
        """The new `(params, state)`. Subclasses define it, and it changes nothing."""
        raise NotImplementedError(f"{type(self).__name__} must define update")

    @property
    def step_count(self) -> int:
        """How many steps have been taken."""
        return self.state["step"]

    def step(self, grads: Any = None) -> Any:
        """Takes a step, and returns the parameters.

        With no argument it reads each `.grad`, skips those that are None, and updates in place.
        Given `grads` it changes no tensor: `params` becomes a new tree, which is returned.
        """
        refuse_under_transforms(f"{type(self).__name__}.step()")
        if grads is not None:
            grads = list(grads) if isinstance(grads, Iterator) else grads
            self.params, self.state = self.update(self.params, grads, self.state)
            return self.params
        leaves, treedef = tree_flatten(self.params)
        found = [x.grad if is_tensor(x) else None for x in leaves]
        if all(grad is None for grad in found):
            raise RuntimeError(
                f"{type(self).__name__}.step: no parameter has a .grad. Call backward() on a loss "
                "that was computed from them, or pass the gradients."
            )
        new, self.state = self.update(self.params, treedef.unflatten(found), self.state)
        for x, value, grad in zip(leaves, treedef.flatten_up_to(new), found):
            if grad is not None:
                assign(x, unwrap(value.detach()))
        return self.params

    def zero_grad(self) -> None:
        """Sets each parameter's `.grad` to None."""
        for x in filter(is_tensor, tree_leaves(self.params)):
            x.grad = None

    def state_dict(self) -> State:
        """The moments and the step, as a pytree for a checkpoint."""
        return dict(self.state)

    def load_state_dict(self, state: State) -> None:
        """Takes a result of `state_dict` for parameters like these."""
        shapes = lambda tree: tree_map(lambda x: getattr(x, "shape", ()), tree)
        if tree_leaves(shapes(self.state)) != tree_leaves(
            shapes({k: state[k] for k in self.state})
        ):
            raise ValueError(f"{type(self).__name__}: this state is for parameters of other shapes")
        self.state = dict(state)


@observed
class SGD(Optimizer):
    """Gradient descent with momentum; see `sgd_update`."""

    def __init__(
        self,
        params: Any,
        *,
        lr: Rate,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        device: Any = None,
    ) -> None:
        check_settings("SGD", lr=lr, momentum=momentum, weight_decay=weight_decay)
        self.lr, self.momentum, self.weight_decay = lr, momentum, weight_decay
        super().__init__(params, device=device)

    def init(self, params: Any) -> State:
        return updates.sgd_init(params)

    def update(self, params: Any, grads: Any, state: State) -> tuple[Any, State]:
        return updates.sgd_update(
            params, grads, state, lr=self.lr, momentum=self.momentum, weight_decay=self.weight_decay
        )

    @property
    def bufs(self) -> Any:
        """The momentum of each parameter."""
        return self.state["momentum_buffers"]


@observed
class Adam(Optimizer):
    """Adam, with `weight_decay` added to the gradient; see `adam_update`."""

    _update: Any = staticmethod(updates.adam_update)

    def __init__(
        self,
        params: Any,
        *,
        lr: Rate,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        device: Any = None,
    ) -> None:
        self.lr, self.eps, self.weight_decay = lr, eps, weight_decay
        self.beta1, self.beta2 = betas
        check_settings(type(self).__name__, **self._settings())
        super().__init__(params, device=device)

    def _settings(self) -> dict[str, Any]:
        # Spelled out, so that a compiled function that calls `update` notices a change.
        betas = {"beta1": self.beta1, "beta2": self.beta2}
        return {"lr": self.lr, "eps": self.eps, "weight_decay": self.weight_decay, **betas}

    def init(self, params: Any) -> State:
        return updates.adam_init(params)

    def update(self, params: Any, grads: Any, state: State) -> tuple[Any, State]:
        return self._update(params, grads, state, **self._settings())

    @property
    def m(self) -> Any:
        """The running mean of each gradient."""
        return self.state["m"]

    @property
    def v(self) -> Any:
        """The running mean of each gradient's square."""
        return self.state["v"]


@observed
class AdamW(Adam):
    """Adam, with `weight_decay` apart from the moments; see `adamw_update`."""

    _update = staticmethod(updates.adamw_update)


@observed
class RMSProp(Optimizer):
    """Divides each gradient by the root of its running mean square; see `rmsprop_update`."""

    def __init__(
        self,
        params: Any,
        *,
        lr: Rate,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        device: Any = None,
    ) -> None:
        check_settings("RMSProp", lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay)
        self.lr, self.alpha, self.eps, self.weight_decay = lr, alpha, eps, weight_decay
        super().__init__(params, device=device)

    def init(self, params: Any) -> State:
        return updates.rmsprop_init(params)

    def update(self, params: Any, grads: Any, state: State) -> tuple[Any, State]:
        settings = {"alpha": self.alpha, "eps": self.eps, "weight_decay": self.weight_decay}
        return updates.rmsprop_update(params, grads, state, lr=self.lr, **settings)


def clip_grad_norm_(params: Any, max_norm: float) -> Any:
    """Applies `clip_by_global_norm` to each `.grad`, and returns their norm before that."""
    leaves = list(params) if isinstance(params, (Iterator, ValuesView)) else tree_leaves(params)
    tensors = list({id(x): x for x in leaves if is_tensor(x)}.values())
    grads = [x.grad for x in tensors]
    for x, grad in zip(tensors, updates.clip_by_global_norm(grads, max_norm)):
        x.grad = grad
    return updates.global_norm(grads)
