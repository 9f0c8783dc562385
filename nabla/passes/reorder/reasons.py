"""Puts into words why an array of low rank was built after all, or that it was not."""

from ... import primitives as p
from ...ir import Equation, Primitive
from ..notes import note

FACTORED = "It is never built: its reductions are computed from its factors."
RETURNED = "It is returned."
CHUNKS = (
    "If it is too large, take fewer examples at a time, as with the chunk_size of clipped_grad."
)
_SPELLINGS: dict[Primitive, str] = {p.select: "where", p.convert: "cast"}


def _note(source: Equation, text: str, advice: str = "") -> None:
    note(source, text, advice, key=source.outputs[0])


def note_needed(source: Equation, reader: Equation | None, is_opaque: bool) -> None:
    """`reader` needs the elements of the source, or of what follows from it. None is the caller."""
    if reader is None:
        return _note(source, RETURNED, "Return only sums, norms or products of it.")
    place = f" at {reader.line}" if reader.line else ""
    if is_opaque:
        text = f"Its factors are lost in the {reader.primitive}{place}."
        advice = "Reduce it before that, in the shape that it has, and not as a sum of many parts."
    elif reader.primitive.control_flow:
        text = f"It goes whole into the {reader.primitive}{place}."
        advice = "Reduce it before that, or make it in there."
    else:
        name = _SPELLINGS.get(reader.primitive, reader.primitive.name)
        text = f"The {name}{place} needs each of its elements."
        advice = (
            "Keep to sums, products, squares and 2-norms of it, and to masks of whole examples."
        )
    _note(source, text, advice)


def note_outcome(source: Equation, is_taken: bool) -> None:
    if is_taken:
        _note(source, FACTORED)
    else:
        text = "Working on its factors would not be clearly cheaper, as for a long sequence."
        _note(source, text, CHUNKS)
