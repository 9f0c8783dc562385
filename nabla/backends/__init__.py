"""Backends turn a Program into something that runs."""

from collections.abc import Callable, Sequence

from ..ir import Raw

Run = Callable[..., Sequence[Raw]]
