"""Chooses what joins a compiled function's signature: what the user names, and what Python needs.

Tracing starts with every number and every dynamic size as a stand-in, and starts again each time
that the function asks for the value of one.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ...errors import ConcretizationError
from ...ir import Specialize
from ...ir.specialize import symbol_places
from ...pytrees.tree import PyTreeDef
from ...tensors.handle import is_array, is_tensor
from ...tensors.tape import own_leaf
from ..boundary import argument_paths, parameter_names
from .dynamic import by_position, check_dynamic_dims
from .tracing import Argument, DynamicDims, Traced, classify, trace_function


class StaticChoice:
    """One function's choice. Within a call, it is a set of leaf positions and names of symbols."""

    def __init__(
        self,
        name: str,
        fun: Callable[..., Any],
        argnums: int | Iterable[int],
        argnames: str | Iterable[str],
        dynamic_dims: DynamicDims | None,
    ) -> None:
        self.name, self.fun, self.dynamic_dims = name, fun, dynamic_dims
        self.argnums = [argnums] if isinstance(argnums, int) else list(argnums)
        self.argnames = [argnames] if isinstance(argnames, str) else list(argnames)
        self.needed: set[str] = set()  # the paths of arguments, and the symbols, that tracing read
        check_dynamic_dims(name, dynamic_dims or {})
        self._name_argnums()

    def _name_argnums(self) -> None:
        """Turns positions into names where the signature allows, so that keywords count too."""
        try:
            parameters = inspect.signature(self.fun).parameters
        except (TypeError, ValueError):
            return
        if all(q.kind not in (q.VAR_POSITIONAL, q.VAR_KEYWORD) for q in parameters.values()):
            wrong: list[Any] = [n for n in self.argnames if n not in parameters]
            wrong += [i for i in self.argnums if not -len(parameters) <= i < len(parameters)]
            if wrong:
                raise ValueError(f"{self.name} has no argument {wrong[0]!r} to make static")
            self.argnames += [list(parameters)[i] for i in self.argnums]
            self.argnums = []

    def _declared(
        self, arguments: PyTreeDef, values: Sequence[Any], paths: Sequence[str]
    ) -> set[Any]:
        positional, keywords = arguments.children
        count = len(positional.children)
        names = parameter_names(self.fun, count) + list(keywords.static)
        chosen = {*self.argnames, *(names[i % count] for i in self.argnums if -count <= i < count)}
        children = zip(names, [*positional.children, *keywords.children])
        owners = [name for name, child in children for _ in range(child.num_leaves)]
        for owner, leaf, path in zip(owners, values, paths):
            if is_array(leaf) and owner in chosen:
                raise TypeError(f"{self.name}: {path} is an array, so it cannot be static")
            if issubclass(type(leaf), Iterator):  # tracing may need to run the function again
                raise TypeError(
                    f"{self.name}: {path} is an iterator, which can be read only once; pass a list"
                )
            if not is_array(leaf) and type(leaf).__hash__ is None:
                raise TypeError(
                    f"{self.name}: {path} is a {type(leaf).__name__}, which is neither an array, a "
                    "pytree nor hashable. Use a dict or a dataclass, or nb.register_pytree_node."
                )
        return {i for i, owner in enumerate(owners) if owner in chosen}

    def trace(
        self, arguments: PyTreeDef, values: Sequence[Any], exact: bool
    ) -> tuple[Traced | ConcretizationError, list[Argument]]:
        """Traces with as little as possible static, adding what the function turns out to need."""
        paths = argument_paths(self.fun, *arguments.children)
        spelled = lambda key: key if isinstance(key, str) else f"argument {paths[key]}"
        static = self._declared(arguments, values, paths) | self.needed
        static |= {i for i, x in enumerate(values) if spelled(i) in self.needed and not is_array(x)}
        while True:
            dims = by_position(self.name, self.fun, self.dynamic_dims or {}, paths, values, static)
            leaves = classify(values, static, dims, self.name)
            try:
                traced = trace_function(self.fun, arguments, leaves, self.name, exact)
            except Specialize as request:
                if request.names <= static:
                    raise RuntimeError(
                        f"{self.name}: a symbolic size escaped from another trace"
                    ) from None
                static |= request.names
                self.needed.update(map(spelled, request.names))
                continue
            except ConcretizationError as error:
                return error, leaves
            except Exception:
                # It may be the stand-ins that it tripped on; if not, it now fails with real values.
                if not (varying := _stand_ins(leaves)):
                    raise
                static |= varying
                continue
            # `w -= step` changes only a tensor that is a leaf, which a stand-in cannot show.
            handles = {i for i in traced.updated if is_tensor(values[i]) and own_leaf(values[i])}
            if not (captured := (handles | _aliased(traced, values)) - static):
                return traced, leaves
            static |= captured


def _stand_ins(leaves: Sequence[Argument]) -> set[Any]:
    numbers = {i for i, leaf in enumerate(leaves) if leaf.kind == "number"}
    return {*numbers, *symbol_places([leaf.value for leaf in leaves if leaf.kind == "array"])}


def _aliased(traced: Traced, values: Sequence[Any]) -> set[int]:
    """The arguments that are a written handle under a second name, and so are to be captured."""
    written = {id(values[t] if type(t) is int else t) for t in traced.writes}
    outer = {id(feed.source) for feed in traced.feeds} | {id(t) for t in traced.writes}
    ids = [id(x) for x in values]
    return {
        i
        for i, key in enumerate(ids)
        if key in written and is_tensor(values[i]) and (key in outer or ids.count(key) > 1)
    }
