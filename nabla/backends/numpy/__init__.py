"""The NumPy backend: a Program as straight-line Python, ready in milliseconds."""

import functools
from collections.abc import Callable

from ...interpreters.core import QUIET
from ...ir import Program, Raw
from ...ir.specialize import substitute, symbol_places
from .codegen import Hook, generate

__all__ = ["lower"]


def lower(program: Program, hook: Hook | None = None) -> Callable[..., list[Raw]]:
    """A function of the Program's inputs. It writes to none of them, nor to an earlier result."""
    if places := symbol_places(program.in_types):

        @functools.lru_cache(maxsize=32)
        def sized(*sizes: int) -> Callable[..., list[Raw]]:
            return lower(substitute(program, dict(zip(places, sizes))), hook)

        return lambda *args: sized(*[args[i].shape[a] for i, a in places.values()])(*args)
    function, quiet = generate(program, hook), QUIET.copy
    return lambda *args: quiet().run(function, *args)
