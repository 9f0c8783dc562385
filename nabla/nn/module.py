"""`Module`: an object whose attributes are its parameters, buffers, children and settings."""

from __future__ import annotations

import functools
import gc
import textwrap
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from types import CellType, FunctionType
from typing import Any, NamedTuple, TypeVar

from .. import primitives as p
from ..errors import warn
from ..interpreters.record import leaf_of, mode, plain
from ..ir import is_float
from ..ir.types import accumulator
from ..pytrees.roles import BUFFER, FROZEN, PARAMETER, adopt, enrolled, note_parameters, role_of
from ..pytrees.tree import register_pytree_node, tree_map
from ..tensors.devices import as_device, is_device, place
from ..tensors.dtypes import as_dtype
from ..tensors.handle import ArrayLike, assign, is_tensor, tensor_of, unwrap, wrap
from ..tensors.scope import scopes
from ..tensors.tape import make_leaf, own_leaf
from ..tensors.tensor import Tensor
from ..transforms.compile.outside import observed
from .layout import RESERVED, Layout, Place, Rebuildable, flatten, flattened, members
from .ties import under_own_names

M = TypeVar("M", bound="Module")


class Unmatched(NamedTuple):
    """The names that `load_state_dict` found on one side only."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def _modules_in(function: Any) -> Iterator[Module]:
    """Those that a function holds: in its closure or its globals, or through other functions."""
    pending, seen = [function], {}
    while pending:
        if id(x := pending.pop()) in seen:
            continue
        seen[id(x)] = x
        if issubclass(type(x), Module):
            yield x
        elif type(x) is FunctionType:
            pending += x.__closure__ or ()
            if x is function or x.__globals__ is getattr(function, "__globals__", None):
                pending += map(x.__globals__.get, x.__code__.co_names)
        elif type(x) in (CellType, list, tuple, dict) or (callable(x) and type(x) is not type):
            pending += gc.get_referents(x)


def _hides(owner: Module, function: Any) -> bool:
    """Whether a function holds on to trainable parameters, which no copy of `owner` replaces."""
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    used = [x for at, _, x in owner._members() if at[0] in names]
    held = [x for module in _modules_in(function) for x in (used if module is owner else [module])]
    return any(
        PARAMETER in flattened(x).layout.leaf_roles
        if issubclass(type(x), Module)
        else is_tensor(x) and x.requires_grad
        for x in held
    )


def _entered(call: Callable[..., Any]) -> Callable[..., Any]:
    """What every call of a module does first, also when a subclass overrides `__call__`."""

    @functools.wraps(call)
    @observed
    def __call__(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self._marked and mode.enabled and not scopes.innermost:
            self._mark()
        return call(self, *args, **kwargs)

    return __call__


class Module(Rebuildable):
    """A layer or a model, and a pytree of its tensors. Subclasses define `forward`.

    An attribute that is a tensor with `requires_grad` is a parameter, and any other tensor is a
    buffer. Modules and tensors may also be held in lists, tuples and dicts. One that is held in two
    places stays one. Every other attribute is static: `compile` traces again when it changes.
    """

    __slots__ = ()
    training: bool
    _wide_buffers: tuple[str, ...] = ()  # the buffers that `to` leaves with at least 32 bits

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        self = super().__new__(cls)
        vars(self)["training"] = True
        return self

    def __init__(self) -> None:
        pass

    def __post_init__(self) -> None:
        """Has nothing to do, since attributes register as they are assigned."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        register_pytree_node(cls, flatten, Layout.build, lambda layout: layout.paths)
        if "__call__" in vars(cls):
            cls.__call__ = _entered(vars(cls)["__call__"])  # type: ignore[method-assign]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What calling the module computes."""
        raise NotImplementedError(f"{type(self).__name__} must define forward or __call__")

    @_entered
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def _guard(self) -> Callable[[], bool]:
        return flattened(self).holds

    def apply(self: M, /, *args: Any, **kwargs: Any) -> tuple[Any, M]:
        """Calls a copy of this module, and returns the output and that copy.

        This is how a module that updates its buffers, like `BatchNorm`, goes through a transform.
        """
        copy = tree_map(lambda x: wrap(unwrap(x)) if is_tensor(x) else x, self)
        return copy(*args, **kwargs), copy

    def __setattr__(self, name: str, value: Any) -> None:
        if name in RESERVED:
            raise AttributeError(
                f"a Module keeps the attribute {name} for itself; use another name"
            )
        old = vars(self).get(name)
        if (capture := scopes.capture) and is_tensor(old) and is_tensor(value):
            scope = scopes.innermost or capture  # a loop or a branch returns its own copy
            is_buffer = self._roles.get((name,)) == BUFFER
            is_outer = scope is capture or self._born < scope.start
            is_state = (is_buffer and is_outer) or self._born < capture.start
            if is_state and old._type.matches(value._type):  # type: ignore[union-attr]
                return assign(old, unwrap(value))  # type: ignore[arg-type]  # so that it is written back
        self._register(name, value, None)

    def _roles_in(self, name: str) -> Iterator[tuple[Place, Any, str]]:
        """Each place in an attribute that has a role, with what it holds and that role today."""
        for at, _, x in members(vars(self).get(name), (name,), name):
            if (declared := self._roles.get(at)) or is_tensor(x):
                yield at, x, role_of(x, declared)

    def _register(self, name: str, value: Any, role: str | None) -> None:
        """Without a `role`, a tensor takes that of the one it replaces."""
        roles = {at: kept for at, kept in self._roles.items() if at[0] != name}
        items = [*members(value, (name,), name)]
        before: dict[Place | int, str] = {}
        if name in vars(self) and any(is_tensor(item) for _, _, item in items):
            for at, old, kept in self._roles_in(name):
                if kept != BUFFER:  # by its id too, since it may only be moving in a list
                    before[at] = before[id(old)] = kept
        for at, _, item in items:
            if is_tensor(item):
                inherited = before.get(id(item)) or before.get(at) or self._roles.get(at)
                is_new = not (role or item._leaf or id(item) in before)
                if is_new and inherited == FROZEN and self._roles.get(at) == PARAMETER:
                    inherited = PARAMETER  # which programs rely on, to train a new head alone
                    if role_of(item, None) != PARAMETER:
                        warn(
                            f"{type(self).__name__}.{name} was frozen, but its new tensor will be "
                            "trained. To choose, assign x.detach().requires_grad_(True or False)."
                        )
                roles[at] = enrolled(item, role or inherited)
            elif callable(item) and not issubclass(type(item), Module) and _hides(self, item):
                warn(
                    f"{type(self).__name__}.{name} is a function that uses a module's parameters. "
                    "A function is static, so `grad` and functional updates miss them. Keep the "
                    "module itself as the attribute, and wrap it in `forward`."
                )
        object.__setattr__(self, name, value)
        object.__setattr__(self, "_roles", roles)
        self._edits[0] += 1

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            self._register(name, None, None)
        object.__delattr__(self, name)

    def register_parameter(self, name: str, tensor: ArrayLike) -> None:
        """Makes a floating-point tensor a parameter. This also works under a transform."""
        tensor = None if tensor is None else tensor_of(tensor)
        if tensor is not None and not is_float(tensor.dtype):
            raise TypeError(f"the parameter {name} must be floating-point, but is {tensor.type}")
        self._register(name, tensor, PARAMETER)

    def register_buffer(self, name: str, tensor: ArrayLike) -> None:
        """Makes a tensor part of the module's state, which optimizers leave alone."""
        if tensor is not None and (not is_tensor(tensor) or tensor.requires_grad):
            tensor = wrap(plain(unwrap(tensor)))
        self._register(name, tensor, BUFFER)

    def _members(self) -> Iterator[tuple[Any, str, Any]]:
        for name, value in list(vars(self).items()):
            yield from members(value, (name,), name)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The modules that this one holds itself, each once."""
        seen = set()
        for _, name, item in self._members():
            if issubclass(type(item), Module) and id(item) not in seen:
                seen.add(id(item))
                yield name, item

    def named_modules(self, prefix: str = "") -> Iterator[tuple[str, Module]]:
        """This module and all below it, each once, with dotted names."""
        seen, pending = set(), [(prefix, self)]
        while pending:
            path, module = pending.pop()
            if id(module) not in seen:
                seen.add(id(module))
                yield path, module
                below = [(f"{path}.{n}" if path else n, m) for n, m in module.named_children()]
                pending += reversed(below)

    def modules(self) -> Iterator[Module]:
        """This module and all below it, each once."""
        return (module for _, module in self.named_modules())

    def _named(self, prefix: str, *wanted: str) -> Iterator[tuple[str, Tensor]]:
        flat = flattened(self)
        roles = dict(zip(map(id, flat.leaves), flat.layout.leaf_roles))
        for path, module in self.named_modules(prefix):
            for _, name, item in module._members():
                if is_tensor(item) and roles.pop(id(item), None) in wanted:
                    yield f"{path}.{name}" if path else name, item

    def _mark(self) -> None:
        """Makes the parameters leaves. Those that a transform gave back are plain until then."""
        if scopes.innermost:
            return
        flat = flattened(self)
        for x, role in zip(flat.leaves, flat.layout.leaf_roles):
            if role == PARAMETER and is_tensor(x) and (own_leaf(x) or not leaf_of(x._value)):
                adopt(x)
        for module in self.modules():
            object.__setattr__(module, "_marked", True)

    def named_parameters(self, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
        """Every parameter once, frozen ones included, in the order of assignment."""
        self._mark()
        return self._named(prefix, PARAMETER, FROZEN)

    def parameters(self) -> Iterator[Tensor]:
        """Every parameter once, frozen ones included."""
        return (x for _, x in self.named_parameters())

    def trainable_parameters(self) -> Iterator[Tensor]:
        """The parameters that are not frozen."""
        self._mark()
        return (x for _, x in self._named("", PARAMETER))

    def named_buffers(self, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
        """Every buffer once, with its dotted name."""
        return self._named(prefix, BUFFER)

    def buffers(self) -> Iterator[Tensor]:
        """Every tensor that is not a parameter, once."""
        return (x for _, x in self.named_buffers())

    def requires_grad_(self: M, value: bool = True) -> M:
        """Unfreezes or freezes every parameter."""
        for x in list(self.parameters()):
            x.requires_grad = value
        return self

    def freeze(self: M) -> M:
        """Makes every parameter a constant: its gradient is zero, and optimizers skip it."""
        return self.requires_grad_(False)

    def unfreeze(self: M) -> M:
        """Undoes `freeze`."""
        return self.requires_grad_(True)

    def train(self: M, mode: bool = True) -> M:
        """Sets `training` here and in every module below."""
        for module in self.modules():
            module.training = bool(mode)
        return self

    def eval(self: M) -> M:
        """`train(False)`: dropout stops, and `BatchNorm` uses its running statistics."""
        return self.train(False)

    def zero_grad(self) -> None:
        """Sets each parameter's `.grad` to None."""
        for x in self.parameters():
            x.grad = None

    def backward(
        self,
        loss: Tensor,
        gradient: ArrayLike = None,
        retain_graph: bool = False,
        create_graph: bool = False,
        *,
        accumulate: bool = False,
    ) -> None:
        """The same as `loss.backward(...)`."""
        loss.backward(gradient, retain_graph, create_graph, accumulate=accumulate)

    def to(self: M, target: Any) -> M:
        """Moves every tensor to a device, or converts every float to a dtype, in place."""
        device, dtype = (as_device(target), None) if is_device(target) else (None, as_dtype(target))
        if dtype is not None and not is_float(dtype):
            raise TypeError(f"{type(self).__name__}.to: parameters must stay floats, not {dtype}")
        wide = {id(getattr(m, name, None)) for m in self.modules() for name in m._wide_buffers}
        for x in filter(is_tensor, flattened(self).leaves):
            if dtype is None:
                assign(x, place(plain(unwrap(x)), device))
            elif is_float(x.dtype):
                assign(
                    x, p.as_dtype(plain(unwrap(x)), accumulator(dtype) if id(x) in wide else dtype)
                )
            if leaf := leaf_of(x._value):
                leaf.grad = None
        return self

    def _state(self) -> dict[str, Tensor]:
        return dict([*self._named("", PARAMETER, FROZEN), *self._named("", BUFFER)])

    def state_dict(self) -> OrderedDict[str, Tensor]:
        """The present values of the parameters and then the buffers, by dotted name."""
        return OrderedDict((name, wrap(plain(unwrap(x)))) for name, x in self._state().items())

    def load_state_dict(
        self, state_dict: Mapping[str, ArrayLike], strict: bool = True
    ) -> Unmatched:
        """Takes these values in place, in this module's dtypes; on any mismatch, none of them.

        Without `strict`, names that only one side has are passed over, and are returned.
        """
        own, name = self._state(), f"{type(self).__name__}.load_state_dict"
        state_dict = under_own_names(name, self, own, state_dict)
        missing = [key for key in own if key not in state_dict]
        extra = [key for key in state_dict if key not in own]
        if strict and (missing or extra):
            raise ValueError(
                f"{name}: missing {sorted(missing)}, and unexpected {sorted(map(str, extra))}"
            )
        own = {key: x for key, x in own.items() if key in state_dict}
        values = [place(plain(unwrap(state_dict[k], x.dtype)), x.device) for k, x in own.items()]
        for (key, x), value in zip(own.items(), values):
            if value.shape != x._shape:
                raise ValueError(f"{name}: {key} has shape {x.shape}, but was given {value.shape}")
        for x, value in zip(own.values(), values):
            assign(x, value)
        return Unmatched(missing, extra)

    def __getstate__(self) -> tuple[dict[str, Any], dict[Any, str]]:
        return vars(self), {at: role for name in vars(self) for at, _, role in self._roles_in(name)}

    def __setstate__(self, state: tuple[dict[str, Any], dict[Any, str]]) -> None:
        vars(self).update(state[0])
        object.__setattr__(self, "_roles", state[1])
        for at, _, x in self._members():
            if is_tensor(x) and state[1].get(at) == FROZEN and x.is_leaf:
                x.requires_grad = False  # so that it stays frozen in any module that it is tied to
            elif is_tensor(x) and role_of(x, state[1].get(at, BUFFER)) == PARAMETER:
                make_leaf(x, parameter=True)
                note_parameters([x], [PARAMETER])

    def extra_repr(self) -> str:
        """The settings to show in `repr`."""
        return ""

    def __repr__(self) -> str:
        flattened(self)  # refuses a module that contains itself
        lines = [f"({name}): {child!r}" for name, child in self.named_children()]
        if not lines:
            return f"{type(self).__name__}({self.extra_repr()})"
        body = textwrap.indent("\n".join(filter(None, [self.extra_repr(), *lines])), "  ")
        return f"{type(self).__name__}(\n{body}\n)"


register_pytree_node(Module, flatten, Layout.build, lambda layout: layout.paths)
