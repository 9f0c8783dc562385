"""Transformations made of others: in a row, on parts of the tree, or with settings in the state."""

from __future__ import annotations

import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..pytrees.flat import is_differentiable, is_numeric
from ..tensors.dtypes import DType, as_dtype
from ..tensors.handle import is_known, scalar_kind, tensor_of
from ..tensors.tensor import Tensor
from .leaves import Leaves, cast, widest
from .prefixes import is_function, spread
from .protocol import (
    GradientTransformationExtraArgs,
    new_count,
    require_state,
    safe_increment,
    transformation,
    with_extra_args_support,
)

Combined = GradientTransformationExtraArgs


def chain(*args: Any) -> Combined:
    """Each transformation in turn, on what the one before gave. The state is a tuple of theirs."""
    parts = [*map(with_extra_args_support, args)]

    def update(updates: Any, state: Any, params: Any, **extra_args: Any) -> tuple[Any, Any]:
        if len(state) != len(parts):
            raise ValueError(
                f"chain: the state is for {len(state)} transformations, not these {len(parts)}"
            )
        states = []
        for part, own in zip(parts, state):
            updates, own = part.update(updates, own, params, **extra_args)
            states.append(own)
        return updates, tuple(states)

    init = lambda params: tuple([part.init(params) for part in parts])
    return transformation("chain", tuple, init, update, Combined)


def named_chain(*args: tuple[str, Any]) -> Combined:
    """A `chain` of `(name, transformation)` pairs, whose state is a dict by those names."""
    names, whole = [name for name, _ in args], chain(*[part for _, part in args])
    if len(set(names)) < len(names):
        raise ValueError(f"named_chain: the names {names} must differ")

    def update(updates: Any, state: Any, params: Any, **extra_args: Any) -> tuple[Any, Any]:
        states = tuple([state[name] for name in names])
        updates, states = whole.update(updates, states, params, **extra_args)
        return updates, OrderedDict(zip(names, states))

    init = lambda params: OrderedDict(zip(names, whole.init(params)))
    return transformation("named_chain", OrderedDict, init, update, Combined)


class MaskedState(NamedTuple):
    """The inner state, which has None for each leaf outside the mask."""

    inner_state: Any


def _kept(leaves: Leaves, flags: list[bool], items: list[Any]) -> Any:
    return leaves.treedef.unflatten([x if flag else None for x, flag in zip(items, flags)])


def _init_part(inner: Combined, leaves: Leaves, flags: list[bool]) -> MaskedState:
    return MaskedState(inner.init(_kept(leaves, flags, leaves.all)))


def _update_part(
    inner: Combined, leaves: Leaves, flags: list[bool], state: Any, params: Any, extra_args: Any
) -> tuple[list[Any], MaskedState]:
    """All the leaves, of which `inner` has seen and changed those that are flagged."""
    require_state(leaves.name, state, MaskedState)
    if params is not None:
        params = _kept(leaves, flags, leaves.aligned(params, "params"))
    part = _kept(leaves, flags, leaves.all)
    part, own = inner.update(part, state.inner_state, params, **extra_args)
    return leaves.aligned(part, "the inner updates"), MaskedState(own)


def _flags(leaves: Leaves, mask: Any) -> list[bool]:
    entries = spread(leaves, mask, "the mask")
    for i in leaves.places:
        entry = entries[i]
        is_flag = getattr(entry, "dtype", None) == DType.bool and not entry.shape
        if not is_flag and scalar_kind(entry) not in (bool, int):
            raise TypeError(
                f"masked: the mask needs True or False for {leaves.path(i)}, but has {entry!r:.60}"
            )
    return [entry is not None and bool(entry) for entry in entries]


def masked(inner: Any, mask: Any) -> Combined:
    """Applies `inner` where `mask` is true. **The other updates pass through unchanged.**

    `mask` is a tree of bools like the parameters, a prefix of one, or a function from the tree to
    either. A prefix for a module is a dict by attribute, or by dotted name.
    """
    inner = with_extra_args_support(inner)

    def init(params: Any) -> MaskedState:
        leaves = Leaves("masked", params, "params")
        return _init_part(inner, leaves, _flags(leaves, mask))

    def update(updates: Any, state: Any, params: Any, **extra_args: Any) -> tuple[Any, Any]:
        flags = _flags(leaves := Leaves("masked", updates), mask)
        new, state = _update_part(inner, leaves, flags, state, params, extra_args)
        merged = [x if flag else old for x, old, flag in zip(new, leaves.all, flags)]
        return leaves.treedef.unflatten(merged), state

    return transformation("masked", MaskedState, init, update, Combined)


class PartitionState(NamedTuple):
    """A `MaskedState` for each label."""

    inner_states: dict[Any, MaskedState]


def partition(transforms: Mapping[Any, Any], param_labels: Any) -> Combined:
    """Gives each leaf to the transformation of its label. Labels take the forms of a mask."""
    parts = {label: with_extra_args_support(part) for label, part in transforms.items()}

    def groups(leaves: Leaves) -> dict[Any, list[bool]]:
        labels = spread(leaves, param_labels, "the labels")
        for i in leaves.places:
            if not any(labels[i] == label for label in parts):
                raise ValueError(
                    f"partition: {leaves.path(i)} has the label {labels[i]!r:.60}, but there are "
                    f"transformations only for {[*parts]}"
                )
        return {label: [own == label for own in labels] for label in parts}

    def init(params: Any) -> PartitionState:
        found = groups(leaves := Leaves("partition", params, "params"))
        return PartitionState({k: _init_part(parts[k], leaves, found[k]) for k in parts})

    def update(updates: Any, state: Any, params: Any, **extra_args: Any) -> tuple[Any, Any]:
        leaves, states = Leaves("partition", updates), {}
        merged = leaves.all
        for label, flags in groups(leaves).items():
            own = state.inner_states[label]
            new, states[label] = _update_part(parts[label], leaves, flags, own, params, extra_args)
            merged = [x if flag else old for x, old, flag in zip(new, merged, flags)]
        return leaves.treedef.unflatten(merged), PartitionState(states)

    return transformation("partition", PartitionState, init, update, Combined)


class InjectHyperparamsState(NamedTuple):
    """The count of steps, the settings by name, and the inner state."""

    count: Tensor  # type: ignore[assignment]
    hyperparams: dict[str, Any]
    inner_state: Any


def _setting(key: str, value: Any, dtype: np.dtype) -> Tensor:
    name = f"inject_hyperparams: {key}"
    if not is_numeric(value) or scalar_kind(value) is bool:
        raise TypeError(f"{name} gave {value!r:.60}; if it is no schedule, name it in static_args")
    if is_known(value) and value < 1 and dtype.type(value) == 1:
        raise ValueError(
            f"{name}={value} would round to 1 in {dtype}; name it in static_args, or pass "
            'hyperparam_dtype="float64"'
        )
    return cast(value, dtype) if is_differentiable(value) else tensor_of(value)


def inject_hyperparams(
    inner_factory: Callable[..., Any],
    static_args: str | Iterable[str] = (),
    hyperparam_dtype: Any = None,
) -> Callable[..., Combined]:
    """`inner_factory`, with its numeric settings kept in `state.hyperparams`, to read or to set.

    A function among them is a schedule, unless `static_args` names it. Masks that are functions,
    and integers that decide a shape, belong there.
    """
    static = {static_args} if isinstance(static_args, str) else set(static_args)
    signature = inspect.signature(inner_factory)
    if unknown := static - signature.parameters.keys():
        raise ValueError(
            f"inject_hyperparams: static_args names {sorted(unknown)}, but the function takes "
            f"{[*signature.parameters]}"
        )

    @functools.wraps(inner_factory)
    def factory(*args: Any, **kwargs: Any) -> Combined:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        fixed, numbers, schedules = dict(bound.arguments), {}, {}
        for key in bound.arguments:
            if signature.parameters[key].kind is inspect.Parameter.VAR_KEYWORD:
                fixed |= fixed.pop(key)
        for key, value in [*fixed.items()]:
            if key not in static and is_function(value) and not isinstance(value, type):
                schedules[key] = fixed.pop(key)
            elif key not in static and is_numeric(value) and scalar_kind(value) is not bool:
                numbers[key] = fixed.pop(key)

        def built(values: dict[str, Any], count: Tensor, tree: Any) -> tuple[Combined, Any]:
            own = widest(Leaves("inject_hyperparams", tree).values)
            dtype = own if hyperparam_dtype is None else as_dtype(hyperparam_dtype)
            values = values | {key: schedule(count) for key, schedule in schedules.items()}
            values = {key: _setting(key, x, dtype) for key, x in values.items()}
            return with_extra_args_support(inner_factory(**fixed, **values)), values

        def init(params: Any) -> InjectHyperparamsState:
            inner, values = built(numbers, count := new_count(), params)
            return InjectHyperparamsState(count, values, inner.init(params))

        def update(updates: Any, state: Any, params: Any, **extra_args: Any) -> tuple[Any, Any]:
            inner, values = built(state.hyperparams, state.count, updates)
            updates, own = inner.update(updates, state.inner_state, params, **extra_args)
            return updates, InjectHyperparamsState(safe_increment(state.count), values, own)

        return transformation("inject_hyperparams", InjectHyperparamsState, init, update, Combined)

    return factory
