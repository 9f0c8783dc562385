"""How a module comes apart into tensors and goes together again.

The whole graph of modules and containers is one pytree node, so that an object held in two places
is still one object afterwards. A compiled training step does this on every call, so a module keeps
its last flattening, which is good until an attribute is set or one of its containers changes.
And a rebuilt module that only goes on to the next step is never filled in.
"""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

from ..interpreters.record import Application, Leaf, Recorded, is_wanted
from ..pytrees.roles import BUFFER, PARAMETER, AnyModule, note_parameters, role_of
from ..pytrees.tree import KINDS, MAX_DEPTH, same_static
from ..tensors.handle import is_array, is_tensor, wrap
from ..tensors.scope import Clock

Place = tuple[Any, ...]  # an attribute's name, and then a position in each container on the way


class Tie(str):
    """The role of a tied weight: one object, in each of its places.

    Tensors show a tie by their identity. The None or the bool that a rebuilt module holds does not.
    """


class _Storage(AnyModule):
    __slots__ = ("__dict__", "__weakref__", "_born", "_edits", "_flat", "_marked", "_roles")
    _born: int
    _edits: list[int]  # how often its attributes were set, in a list that others can watch
    _flat: Flattened | None
    _marked: bool  # whether its parameters have been made leaves since it was built
    _roles: dict[Place, str]  # replaced, never changed: rebuilt modules share it


# The slots' own setters skip `Module.__setattr__`.
_born, _edits, _flat, _marked, _roles = (vars(_Storage)[x].__set__ for x in _Storage.__slots__[2:])
_attributes = vars(_Storage)["__dict__"].__get__
RESERVED = frozenset(_Storage.__slots__)
_filling = threading.RLock()


def _blank(cls: type, born: int, roles: dict[Place, str], flat: Flattened | None = None) -> Any:
    module: Any = object.__new__(cls)
    _born(module, born)
    _edits(module, [0])
    _flat(module, flat)
    _marked(module, False)
    _roles(module, roles)
    return module


class Rebuildable(_Storage):
    """What the layout needs of a module. A rebuilt one gets its attributes when first asked."""

    __slots__ = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return _blank(cls, Clock.now, {})

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        if self._flat and not self._flat.is_filled:
            self._flat.fill(self)
        return _attributes(self)

    def __getattr__(self, name: str) -> Any:
        if name not in RESERVED:
            vars(self)
        return object.__getattribute__(self, name)


class Part(NamedTuple):
    """One module or container. `items` index the leaves, the constants and the earlier parts."""

    cls: type
    static: Any  # a module's attribute names, or what a container's kind says
    items: tuple[int, ...]
    roles: dict[Place, str] | None  # None for a container


class Layout:
    """All of a module but its tensors: the static data of its pytree node."""

    # Parameters that the tape does not know as such: a list tells its module of no new item.
    newcomers: frozenset[Leaf] = frozenset()

    def __init__(
        self, paths: list[str], leaf_roles: list[str], constants: list[Any], parts: list[Part]
    ) -> None:
        self.paths, self.leaf_roles = paths, leaf_roles
        self.constants, self.parts = constants, parts
        self._token = object()  # shared by layouts that have been found equal

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Layout):
            return False
        if self._token is not other._token:
            if not same_static([self.parts, self.constants], [other.parts, other.constants]):
                return False
            self._token = other._token = min(self._token, other._token, key=id)
        return True

    def __hash__(self) -> int:
        return hash(tuple(self.paths))

    def difference(self, other: Layout) -> str:
        """Why two layouts are unequal, for an error message."""
        if lone := sorted(set(self.paths) ^ set(other.paths)):
            return f"only one of the modules has {lone[0]}"
        for path, a, b in zip(self.paths, self.leaf_roles, other.leaf_roles):
            if a != b:
                return f"{path} is {a} in one and {b} in the other"
        for mine, theirs in zip(self._settings(), other._settings()):
            if not same_static(mine, theirs):
                return "{} is {!r:.60} in one, and {} is {!r:.60} in the other".format(
                    *mine, *theirs
                )
        return "they hold different modules or containers"

    def _settings(self) -> Iterator[tuple[str, Any]]:
        for part in self.parts:
            for name, i in zip(part.static if part.roles is not None else (), part.items):
                if 0 <= (i := i - len(self.paths)) < len(self.constants):
                    yield f"{part.cls.__name__}.{name}", self.constants[i]

    @cached_property
    def _can_wait(self) -> bool:
        """Whether every way to read an attribute that is not there yet leads to `Rebuildable`."""
        cls, names, _, _ = self.parts[-1]
        definer = lambda name: next((base for base in cls.__mro__ if name in vars(base)), None)
        usual = {"__dict__": Rebuildable, "__getattr__": Rebuildable, "__getattribute__": object}
        return all(definer(name) is usual.get(name) for name in (*usual, *names))

    def build(self, leaves: Sequence[Any]) -> Any:
        """A module around these leaves. A history that nobody asked for stays behind."""
        leaves = list(leaves)
        for i, leaf in enumerate(leaves):
            if (
                type(x := getattr(leaf, "_value", None)) is Recorded
                and type(x.source) is Application
            ):
                leaves[i] = leaf if is_wanted(x, self.newcomers) else wrap(x.value)
        note_parameters(leaves, self.leaf_roles)
        root, flat = self.parts[-1], Flattened(leaves, self)
        module = _blank(root.cls, Clock.now, root.roles or {}, flat)
        if not self._can_wait:
            flat.fill(module)
        return module


class Flattened:
    """A module's leaves and layout, and the means to tell whether they are still right."""

    is_filled = False

    def __init__(self, leaves: list[Any], layout: Layout) -> None:
        self.leaves, self.layout = leaves, layout

    def fill(self, module: Rebuildable) -> None:
        """Makes the children and containers of a module that so far has only its leaves."""
        with _filling:
            if not self.is_filled:
                objects, last = self.leaves + self.layout.constants, self.layout.parts[-1]
                for part in self.layout.parts:
                    items = [objects[i] for i in part.items]
                    if part.roles is None:
                        built = KINDS[part.cls].unflatten(part.static, items)  # type: ignore[union-attr]
                    else:
                        built = (
                            module if part is last else _blank(part.cls, module._born, part.roles)
                        )
                        _attributes(built).update(zip(part.static, items))
                    objects.append(built)
                self.watch(objects)

    def watch(self, objects: list[Any]) -> None:
        built = objects[-len(self.layout.parts) :]
        modules = [x for x in built if isinstance(x, Rebuildable)]
        self.same_attributes = _watcher(map(_attributes, modules))
        self.same_items = _watcher(x for x in built if not isinstance(x, Rebuildable))
        self.edits, self.checked = [x._edits for x in modules], [[-1]]
        self.is_filled = True

    def holds(self) -> bool:
        """Also finds the `newcomers` of the moment, since this looks at each leaf anyway."""
        newcomers = []
        for x, role in zip(self.leaves, self.layout.leaf_roles):
            if leaf := getattr(x, "_leaf", None):
                if leaf.frozen == (role == PARAMETER):
                    return False
                if not (leaf.parameter or leaf.frozen):
                    newcomers.append(leaf)
        self.newcomers = newcomers
        if self.is_filled and self.edits != self.checked:
            counts = [*map(list, self.edits)]
            if not self.same_attributes():
                return False
            self.checked = counts
        return not self.is_filled or self.same_items()


def _watcher(containers: Iterable[Any]) -> Callable[[], bool]:
    """A check that these hold the same objects as now. An `object()` marks the end of each."""
    views: list[Any] = []
    for x in containers:
        if type(x) is list:
            views += x, [object()]
        elif isinstance(held := x if isinstance(x, dict) else getattr(x, "__dict__", None), dict):
            views += held, held.values(), [object()]
    contents = [*chain(*views)]
    return lambda: not views or all(map(is_, chain(*views), contents))


def opened(value: Any, depth: int) -> tuple[list[Any], Any, list[str]] | None:
    """The children of a container that is no module, its static data, and their spellings."""
    if (
        value is None
        or issubclass(type(value), Rebuildable)
        or (kind := KINDS[type(value)]) is None
    ):
        return None
    if depth > MAX_DEPTH:
        raise ValueError(f"a module is nested more than {MAX_DEPTH} deep, or contains itself")
    found, static = kind.flatten(value)
    children = list(found)
    names = kind.names(static) if kind.names else [f"[{i}]" for i in range(len(children))]
    return children, static, list(names)


def members(value: Any, place: Place, name: str) -> Iterator[tuple[Place, str, Any]]:
    """What an attribute holds, through any containers, each with its place and dotted name."""
    if (container := opened(value, len(place))) is None:
        yield place, name, value
    else:
        for i, (child, spelling) in enumerate(zip(container[0], container[2])):
            word = spelling[1:] if spelling[0] == "." else spelling[1:-1].strip('"')
            yield from members(child, (*place, i), f"{name}.{word}")


class _Walk:
    """One flattening. A reference is (0, leaf), (1, constant) or (2, part), by number."""

    def __init__(self, before: Flattened | None) -> None:
        # A list does not tell its module that items have moved, so roles go by the last flattening.
        self.known = dict(zip(map(id, before.leaves), before.layout.leaf_roles)) if before else {}
        self.leaves: list[Any] = []
        self.paths: list[str] = []
        self.roles: list[str] = []
        self.constants: list[Any] = []
        self.parts: list[tuple[Any, ...]] = []
        self.built: list[Any] = []  # the object behind each part
        self.seen: dict[int, tuple[Any, tuple[int, int]]] = {}
        self.firsts: dict[Any, tuple[int, dict[Place, str], Place]] = {}  # where each leaf was met

    def module(self, module: Rebuildable, path: str, depth: int) -> tuple[int, int]:
        if depth > MAX_DEPTH:
            raise ValueError(
                f"a module is nested more than {MAX_DEPTH} deep, or contains itself: {path:.80}..."
            )
        attributes, roles = vars(module), {}  # type: ignore[var-annotated]

        def group(name: str) -> tuple[int, str]:
            declared = module._roles.get((name,))
            if declared or is_tensor(attributes[name]):
                return int(role_of(attributes[name], declared) == BUFFER), name
            return 2, name

        found = {
            name: self.visit(attributes[name], module, (name,), roles, f"{path}.{name}", depth)
            for name in sorted(attributes, key=group)
        }
        self.built.append(module)
        self.parts.append((type(module), tuple(attributes), [*map(found.get, attributes)], roles))
        return 2, len(self.parts) - 1

    def visit(
        self,
        value: Any,
        owner: Rebuildable,
        place: Place,
        roles: dict[Place, str],
        path: str,
        depth: int,
    ) -> tuple[int, int]:
        declared = owner._roles.get(place)
        if len(place) > 1 and is_tensor(value) and self.known.get(id(value), declared) != declared:
            declared = self.known[id(value)]
            _roles(owner, owner._roles | {place: declared})
        if issubclass(type(value), Rebuildable):
            if id(value) not in self.seen:
                self.seen[id(value)] = value, self.module(value, path, depth + 1)
            return self.seen[id(value)][1]
        if declared or is_tensor(value):
            key = id(value), None if is_array(value) else id(declared)
            if key in self.firsts and (is_array(value) or type(declared) is Tie):
                number, holder, at = self.firsts[key]
                tie = holder[at] if type(holder[at]) is Tie else Tie(holder[at])
                roles[place] = holder[at] = tie
                return 0, number
            self.firsts[key] = len(self.leaves), roles, place
            roles[place] = str(role_of(value, declared))
            self.leaves.append(value)
            self.paths.append(path)
            self.roles.append(roles[place])
            return 0, len(self.leaves) - 1
        if (container := opened(value, depth)) is None:
            self.constants.append(value)
            return 1, len(self.constants) - 1
        items = [
            self.visit(child, owner, (*place, i), roles, path + spelling, depth + 1)
            for i, (child, spelling) in enumerate(zip(container[0], container[2]))
        ]
        if type(value) is tuple and all(group == 1 for group, _ in items):
            self.constants[len(self.constants) - len(items) :] = [value]
            return 1, len(self.constants) - 1
        self.built.append(value)
        self.parts.append((type(value), container[1], items, None))
        return 2, len(self.parts) - 1

    def finish(self) -> Flattened:
        starts = 0, len(self.leaves), len(self.leaves) + len(self.constants)
        parts = [
            Part(cls, static, tuple([starts[group] + i for group, i in items]), roles)
            for cls, static, items, roles in self.parts
        ]
        flat = Flattened(self.leaves, Layout(self.paths, self.roles, self.constants, parts))
        flat.watch(self.leaves + self.constants + self.built)
        return flat


def flattened(module: Rebuildable) -> Flattened:
    flat = module._flat
    if flat is None or not flat.holds():
        walk = _Walk(flat)
        walk.module(module, "", 0)
        _flat(module, flat := walk.finish())
        flat.holds()
    return flat


def flatten(module: Rebuildable) -> tuple[Any, Any]:
    flat = flattened(module)
    if not flat.newcomers:
        return flat.leaves, flat.layout
    layout = copy.copy(flat.layout)
    layout.newcomers = frozenset(flat.newcomers)
    return flat.leaves, layout
