"""Primitives that are applied for what they do, not for what they return."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..interpreters.batch import Axis
from ..interpreters.core import Op
from ..ir import ArrayType, Raw, kinds
from ..ir.effects import Local
from .elementwise import BOOL
from .rules import require
from .shape import INDEX

ERRORS = {"IndexError": IndexError, "RuntimeError": RuntimeError, "ValueError": ValueError}
_TEXTS = kinds.tuple_of(kinds.TEXT)


def _check_type(ok: ArrayType, value: ArrayType, error: str, message: str) -> list[ArrayType]:
    fits = ok.dtype == BOOL and value.dtype == INDEX and ok.shape == value.shape
    require(fits and error in ERRORS and isinstance(message, str), "check", ok, value, error)
    return []


def _check_eval(ok: Raw, value: Raw, error: str, message: str) -> list[Raw]:
    if not ok.all():
        first = np.asarray(value)[np.logical_not(ok)].flat[0]
        raise ERRORS[error](message.replace("{}", str(first)))
    return []


# Raises unless all of `ok` holds. The first offending `value` takes the place of {} in the message.
check: Op = Op(
    "check",
    _check_type,
    _check_eval,
    batch=lambda axis, args, batched, **params: (check(*axis.spread(args, batched), **params), []),
    multiple_results=True,
    effect=lambda **_: Local.CHECK,
    params={"error": kinds.TEXT, "message": kinds.TEXT},
)


def _print_eval(*values: Raw, pieces: tuple[str, ...], specs: tuple[str, ...], lanes: int) -> list:
    for lane in np.ndindex(values[0].shape[:lanes] if values else ()):
        shown = (np.asarray(x)[lane] for x in values)
        texts = (_formatted(x, spec) for x, spec in zip(shown, specs))
        print("".join(piece + text for piece, text in zip(pieces, [*texts, ""])), flush=True)
    return []


def _formatted(x: Raw, spec: str) -> str:
    if not spec:
        return str(x)
    formatter: Any = {"all": lambda v: format(v.item(), spec)}
    return np.array2string(np.asarray(x), formatter=formatter)


def _print_batch(axis: Axis, args: Sequence[Raw], batched: list[bool], lanes: int, **p: Any) -> Any:
    return debug_print(*axis.spread(args, batched), lanes=lanes + 1, **p), []


# Prints pieces[0], the first value, pieces[1] and so on, once for each index of the `lanes`
# leading axes.
debug_print: Op = Op(
    "print",
    lambda *types, pieces, specs, lanes: [],
    _print_eval,
    jvp=lambda primals, _, **params: (debug_print(*primals, **params), []),
    batch=_print_batch,
    multiple_results=True,
    host=True,
    effect=lambda **_: Local.PRINT,
    params={"pieces": _TEXTS, "specs": _TEXTS, "lanes": kinds.COUNT},
)
