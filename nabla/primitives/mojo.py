"""`mojo`: a call to a user's Mojo kernel, which only the MAX backend can make."""

from typing import Any, NoReturn

from ..errors import BackendError, NotDifferentiableError
from ..interpreters.core import Op
from ..ir import ArrayType
from .cond import lane_by_lane
from .rules import require


def _type(
    *args: ArrayType,
    package: str,
    name: str,
    results: tuple[ArrayType, ...],
    parameters: tuple[tuple[str, Any], ...],
) -> tuple[ArrayType, ...]:
    require(results and isinstance(package, str) and isinstance(name, str), "mojo", name, results)
    return results


def _eval(*args: Any, name: str, **_: Any) -> NoReturn:
    raise BackendError(f"the Mojo kernel {name!r} runs only on MAX, inside a compiled function")


def _jvp(primals: Any, tangents: Any, name: str, **_: Any) -> NoReturn:
    raise NotDifferentiableError(
        f"the Mojo kernel {name!r} has no derivative; give it one with custom_jvp or custom_vjp"
    )


# `package` is the folder of a Mojo package that registers the kernel `name`, and `results` are the
# types of its outputs. `parameters` are (name, value) pairs that it receives at compile time:
# bools, ints, floats, strings or dtypes. Under `vmap` it runs once for each example.
mojo: Op = Op(
    "mojo",
    _type,
    _eval,
    jvp=_jvp,
    batch=lambda axis, args, batched, **params: lane_by_lane(mojo, axis, args, batched, **params),
    multiple_results=True,
    user_kernel=True,
)
