"""What every optimizer object does: hold parameters and a state, by groups, and step them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...optax.leaves import Leaves
from ...pytrees.flat import tensor_leaves
from ...pytrees.prefixes import by_path
from ...pytrees.tree import same_static, tree_flatten, tree_leaves
from ...tensors.devices import as_device
from ...tensors.handle import assign, is_tensor, unwrap
from ...tensors.tape import refuse_under_transforms
from ...transforms.compile.outside import observed
from ..module import Module
from .groups import NOTES, ParamGroup, are_groups, is_group, listed
from .schedules import rate_at
from .updates import State, check_settings


def _spelled_out(settings: dict[str, Any]) -> dict[str, Any]:
    """A group's settings as the keywords of an update."""
    keywords = {k: x for k, x in settings.items() if k not in ("betas", "first_step", *NOTES)}
    if "betas" in settings:
        keywords["beta1"], keywords["beta2"] = settings["betas"]
    return keywords


@observed
class Optimizer:
    """Holds `params`, which is a module, a pytree or an iterator of tensors, and a `state`.

    `params` may also be a list of groups, like `{"params": ..., "lr": 0.1}`; see `param_groups`.
    A subclass defines `init` and `update`. The state lives where the parameters do, so `device`
    only checks that they are there.
    """

    _SETTINGS: tuple[str, ...] = ()  # the attributes that a group may override
    # The settings that each group has of its own. They are replaced, and never changed.
    _groups: tuple[dict[str, Any], ...] = ({},)
    _is_grouped = False

    def __init__(self, params: Any, *, device: Any = None) -> None:
        name, self.params = type(self).__name__, listed(params)
        if are_groups(name, self.params, self._SETTINGS):
            self.params, self._groups = self._with_groups([], (), self.params)
            self._is_grouped = True
        if not (tensors := tensor_leaves(self.params)):
            raise ValueError(f"{name}: there are no parameters; an iterator can be used only once")
        found = {x.device for x in tensors}
        if device is not None and found != {as_device(device)}:
            raise ValueError(
                f"{name}: device={device!r}, but the parameters are on {sorted(found)}; call "
                "model.to(device) first"
            )
        self._require_rates(self._groups)
        self._mark()
        self.state = self.init(self.params)

    def _check(self, settings: dict[str, Any]) -> None:
        name, known = type(self).__name__, (*self._SETTINGS, *NOTES)
        if unknown := [key for key in settings if key not in known]:
            raise ValueError(
                f"{name}: a parameter group cannot set {unknown[0]!r}, but only {', '.join(known)}"
            )
        check_settings(name, **_spelled_out(settings))

    def _require_rates(self, groups: Any) -> None:
        if self._SETTINGS and any(own.get("lr", vars(self).get("lr", 0)) is None for own in groups):
            raise TypeError(f"{type(self).__name__} needs lr, unless each parameter group has one")

    def _with_groups(self, params: list[Any], groups: Any, added: Any) -> tuple[list[Any], Any]:
        for group in added:
            self._check(own := {key: x for key, x in group.items() if key != "params"})
            tree, taken = listed(group["params"]), set(map(id, tensor_leaves(params)))
            if any(id(x) in taken for x in tensor_leaves(tree)):
                raise ValueError(
                    f"{type(self).__name__}: a parameter of group {len(params)} is in an earlier "
                    "group too"
                )
            params, groups = [*params, {"params": tree}], (*groups, own)
        return params, groups

    @property
    def param_groups(self) -> tuple[ParamGroup, ...]:
        """A dict for each group, or one for all: its `"params"`, and settings that may be set."""
        return tuple([ParamGroup(self, i) for i in range(len(self._groups))])

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Starts to train more parameters. Their moments start now, and a schedule goes on."""
        name = f"{type(self).__name__}.add_param_group"
        if not self._SETTINGS:
            raise NotImplementedError(f"{name}: only the built-in optimizers can extend a state")
        if not is_group(param_group, self._SETTINGS):
            raise TypeError(f'{name}: expected a dict of "params" and settings')
        as_groups = lambda tree: tree if self._is_grouped else [{"params": tree}]
        params, groups = self._with_groups(as_groups(self.params), self._groups, [param_group])
        self._require_rates(groups)
        groups[-1]["first_step"], fresh = self.step_count, self.init(params[-1:])
        grown = {key: as_groups(self.state[key]) + fresh[key] for key in fresh if key != "step"}
        self.params, self.state, self._groups = params, self.state | grown, groups
        self._is_grouped = True
        self._mark()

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
        """The moments and the step, as a pytree for a checkpoint.

        With groups, `"param_groups"` has each one's settings too, but for schedules.
        """
        if not self._is_grouped:
            return dict(self.state)
        saved = [
            {key: view[key] for key in self._SETTINGS if not callable(view[key])}
            | {"first_step": own.get("first_step", 0)}
            for view, own in zip(self.param_groups, self._groups)
        ]
        return self.state | {"param_groups": saved}

    def load_state_dict(self, state: State) -> None:
        """Takes a result of `state_dict` for parameters like these."""
        name, state = type(self).__name__, dict(state)
        saved = state.pop("param_groups", None)
        if self.state.keys() - state.keys() or state.keys() - self.state.keys() & _MOMENTS:
            raise ValueError(f"{name}: expected a state with {[*self.state]}, but got {[*state]}")
        mine, given = by_path(self.state), by_path({key: state[key] for key in self.state})
        if mine.keys() == given.keys():  # in any order, and a frozen parameter may have no moments
            paths = [path for path in mine if mine[path] is not None and given[path] is not None]
            mine, given = ({path: side[path] for path in paths} for side in (mine, given))
        shapes = lambda side: [getattr(x, "shape", ()) for x in side.values() if x is not None]
        if shapes(mine) != shapes(given):
            raise ValueError(f"{name}: this state is for parameters of other shapes")
        if saved is not None:
            if not self._is_grouped or len(saved) != len(self._groups):
                raise ValueError(f"{name}: this state is for {len(saved)} other parameter groups")
            for group in saved:
                self._check({key: x for key, x in group.items() if key != "first_step"})
            follows = lambda own, k, x: k not in own and same_static(x, getattr(self, k, 0))
            self._groups = tuple(
                own | {key: x for key, x in group.items() if not follows(own, key, x)}
                for own, group in zip(self._groups, saved)
            )
        self.state = state


_MOMENTS = {"m", "v", "momentum_buffers"}  # a state with one too many is another optimizer's


@observed
class BuiltIn(Optimizer):
    """One whose update is a function of `updates.py`, which each group calls with its settings."""

    _update: Any

    def _settings(self) -> dict[str, Any]:
        """The attributes, spelled out so that a compiled function notices a change."""
        raise NotImplementedError

    def __setattr__(self, key: str, value: Any) -> None:
        setting = "betas" if key in ("beta1", "beta2") else key
        if setting in self._SETTINGS and all(setting in own for own in self._groups):
            raise AttributeError(
                f"{type(self).__name__}: each group has its own {setting}, so this would do "
                f"nothing; set param_groups[i][{setting!r}]"
            )
        super().__setattr__(key, value)

    def update(self, params: Any, grads: Any, state: State) -> tuple[Any, State]:
        if not self._is_grouped:
            return self._update(params, grads, state, **self._settings())
        Leaves(type(self).__name__, params, "params").aligned(grads, "grads")
        step, moments, results = state["step"], _MOMENTS & state.keys(), []
        for i, (own, tree) in enumerate(zip(self._groups, params, strict=True)):
            settings = self._settings() | _spelled_out(own)
            settings["lr"] = rate_at(settings["lr"], step)
            part = {key: state[key][i] for key in moments}
            part["step"] = step - own.get("first_step", 0)
            results.append(self._update(tree, grads[i], part, **settings))
        trees = {key: [part[key] for _, part in results] for key in moments}
        return [tree for tree, _ in results], state | trees | {"step": step + 1}
