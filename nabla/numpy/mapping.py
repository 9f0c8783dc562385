"""Functions that apply other functions: `vectorize` and `piecewise`."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from ..ops.elementwise import where
from ..ops.shaping import broadcast_to
from ..tensors.handle import ArrayLike, broadcast_shapes, same_size, tensor_of
from ..tensors.tensor import Tensor
from ..transforms.vmap import vmap

_CORE = r"\((?:\w+(?:,\w+)*)?\)"
_SIGNATURE = rf"{_CORE}(?:,{_CORE})*->{_CORE}(?:,{_CORE})*"


def _bind(what: str, shape: Sequence[Any], core: Sequence[str], sizes: dict[str, Any]) -> None:
    fits = len(shape) == len(core)
    if not (fits and all(same_size(sizes.setdefault(k, n), n) for k, n in zip(core, shape))):
        raise ValueError(
            f"vectorize: {what} has the core shape {tuple(shape)}, but the signature says "
            f"({','.join(core)}), where {sizes}"
        )


def vectorize(
    pyfunc: Callable[..., Any], *, excluded: Collection[Any] = (), signature: str | None = None
) -> Callable[..., Any]:
    """`pyfunc` with NumPy's broadcasting, by `vmap`.

    It takes and gives scalars, or the core shapes of a `signature` such as "(m,n),(n)->(m)". The
    arguments whose positions or keywords are `excluded` reach it as they are.
    """
    inputs = outputs = None
    if signature is not None:
        if not re.fullmatch(_SIGNATURE, text := "".join(signature.split())):
            raise ValueError(f"vectorize: {signature!r} is not a signature like '(m,n),(n)->(m)'")
        inputs, outputs = (
            [re.findall(r"\w+", core) for core in re.findall(_CORE, side)]
            for side in text.split("->")
        )

    @functools.wraps(pyfunc, updated=())
    def vectorized(*args: Any, **kwargs: Any) -> Any:
        if stray := [key for key in kwargs if key not in excluded]:
            raise TypeError(f"vectorize: pass {stray[0]} by position, or list it in `excluded`")
        places = [i for i, x in enumerate(args) if i not in excluded and x is not None]
        xs, cores = [tensor_of(args[i]) for i in places], inputs or [[]] * len(places)
        if len(cores) != len(xs):
            raise TypeError(f"vectorize: {signature!r} takes {len(cores)} arrays, not {len(xs)}")
        sizes: dict[str, Any] = {}
        leads = [x._shape[: max(x.ndim - len(core), 0)] for x, core in zip(xs, cores)]
        for i, x, core, lead in zip(places, xs, cores, leads):
            _bind(f"argument {i}", x._shape[len(lead) :], core, sizes)
        batch = broadcast_shapes("vectorize", *leads)

        def one(*values: Tensor) -> Any:
            given = dict(zip(places, values))
            out = pyfunc(*(given.get(i, x) for i, x in enumerate(args)), **kwargs)
            outs = tuple(map(tensor_of, out if isinstance(out, tuple) else [out]))
            if outputs and len(outputs) != len(outs):
                raise TypeError(f"vectorize: {signature!r} does not give {len(outs)} results")
            for y, core in zip(outs, outputs or [[]] * len(outs)):
                _bind("a result", y._shape, core, sizes)
            return outs if isinstance(out, tuple) else outs[0]

        # An argument is mapped only over the axes that it has, so nothing is copied.
        mapped: Callable[..., Any] = one
        spans = [[m == n for m, n in zip(lead[::-1], batch[::-1])] for lead in leads]
        for k in range(len(batch)):
            mapped = vmap(mapped, tuple(0 if k < len(own) and own[k] else None for own in spans))
        kept = [[n for n, s in zip(lead, own[::-1]) if s] for lead, own in zip(leads, spans)]
        return mapped(*(x.reshape((*k, *x._shape[len(n) :])) for x, k, n in zip(xs, kept, leads)))

    return vectorized


def piecewise(
    x: ArrayLike, condlist: Any, funclist: Sequence[Any], *args: Any, **kw: Any
) -> Tensor:
    """Each element through the function, or constant, of the last condition that holds for it.

    A further function serves where none holds; otherwise that is 0. The result has x's dtype.
    """
    x = tensor_of(x)
    is_one = not isinstance(condlist, (list, tuple)) and tensor_of(condlist).ndim <= x.ndim
    conditions = [condlist] if is_one else list(condlist)
    if len(funclist) - len(conditions) not in (0, 1):
        raise ValueError(
            f"piecewise: {len(conditions)} conditions need as many functions or one more, but got "
            f"{len(funclist)}"
        )

    def piece(f: Any) -> Tensor:
        value = vectorize(lambda v: f(v, *args, **kw))(x) if callable(f) else f
        return broadcast_to(tensor_of(value) if callable(f) else Tensor(f, x.dtype), x._shape)

    out = piece(funclist[-1] if len(funclist) > len(conditions) else 0)
    for condition, f in zip(conditions, funclist):
        out = where(condition, piece(f), out)
    return out.astype(x.dtype)
