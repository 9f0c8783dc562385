"""What an equation does besides giving its results.

No pass drops, merges or reorders effects, but for `fuse_collectives`, which merges and moves psums.
"""

from collections.abc import Hashable, Iterable
from enum import Enum
from typing import NamedTuple


class Local(Enum):
    """An effect that involves no other participant."""

    CHECK = "may raise"
    PRINT = "prints"


class Collective(NamedTuple):
    """Every participant in `over`, the name of an axis or a group of MPI ranks, must take part."""

    over: Hashable


Effect = Local | Collective


def has_collective(effects: Iterable[Effect]) -> bool:
    return any(type(effect) is Collective for effect in effects)


def axis_names(effects: Iterable[Effect]) -> frozenset[str]:
    """The named axes over which there is a collective."""
    return frozenset(e.over for e in effects if type(e) is Collective and isinstance(e.over, str))
