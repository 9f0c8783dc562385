"""Optimizers that keep their own state: thin covers over the pure updates."""

from __future__ import annotations

from typing import Any

from ...pytrees.flat import tensor_leaves
from ...transforms.compile.outside import observed
from . import updates
from .groups import listed
from .optimizer import BuiltIn
from .optimizer import Optimizer as Optimizer
from .schedules import Rate
from .updates import State, check_settings


@observed
class SGD(BuiltIn):
    """Gradient descent with momentum; see `sgd_update`."""

    _SETTINGS = "lr", "momentum", "weight_decay"
    _update = staticmethod(updates.sgd_update)

    def __init__(
        self,
        params: Any,
        lr: Rate = None,
        *,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        device: Any = None,
    ) -> None:
        self.lr, self.momentum, self.weight_decay = lr, momentum, weight_decay
        check_settings("SGD", **self._settings())
        super().__init__(params, device=device)

    def _settings(self) -> dict[str, Any]:
        return {"lr": self.lr, "momentum": self.momentum, "weight_decay": self.weight_decay}

    def init(self, params: Any) -> State:
        return updates.sgd_init(params)

    @property
    def bufs(self) -> Any:
        """The momentum of each parameter."""
        return self.state["momentum_buffers"]


@observed
class Adam(BuiltIn):
    """Adam, with `weight_decay` added to the gradient; see `adam_update`."""

    _SETTINGS = "lr", "betas", "eps", "weight_decay"
    _update: Any = staticmethod(updates.adam_update)

    def __init__(
        self,
        params: Any,
        lr: Rate = None,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        device: Any = None,
    ) -> None:
        self.lr, self.betas, self.eps, self.weight_decay = lr, betas, eps, weight_decay
        check_settings(type(self).__name__, **self._settings())
        super().__init__(params, device=device)

    def _settings(self) -> dict[str, Any]:
        betas = {"beta1": self.beta1, "beta2": self.beta2}
        return {"lr": self.lr, "eps": self.eps, "weight_decay": self.weight_decay, **betas}

    def init(self, params: Any) -> State:
        return updates.adam_init(params)

    @property
    def betas(self) -> tuple[float, float]:
        """`(beta1, beta2)`, the decays of the two moments."""
        return self.beta1, self.beta2

    @betas.setter
    def betas(self, betas: tuple[float, float]) -> None:
        self.beta1, self.beta2 = betas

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
class RMSProp(BuiltIn):
    """Divides each gradient by the root of its running mean square; see `rmsprop_update`."""

    _SETTINGS = "lr", "alpha", "eps", "weight_decay"
    _update = staticmethod(updates.rmsprop_update)

    def __init__(
        self,
        params: Any,
        lr: Rate = None,
        *,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        device: Any = None,
    ) -> None:
        self.lr, self.alpha, self.eps, self.weight_decay = lr, alpha, eps, weight_decay
        check_settings("RMSProp", **self._settings())
        super().__init__(params, device=device)

    def _settings(self) -> dict[str, Any]:
        decays = {"alpha": self.alpha, "weight_decay": self.weight_decay}
        return {"lr": self.lr, "eps": self.eps, **decays}

    def init(self, params: Any) -> State:
        return updates.rmsprop_init(params)


def clip_grad_norm_(params: Any, max_norm: float) -> Any:
    """Applies `clip_by_global_norm` to each `.grad`, and returns their norm before that."""
    tensors = list({id(x): x for x in tensor_leaves(listed(params))}.values())
    grads, norm = updates.clip_with_norm("clip_grad_norm_", [x.grad for x in tensors], max_norm)
    for x, grad in zip(tensors, grads):
        x.grad = grad
    return norm
