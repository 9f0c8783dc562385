"""What a compiled call would hold in memory, and what the rewrites made of it."""

from __future__ import annotations

import linecache
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..backends.executable import build_engine
from ..backends.numpy.peak import bytes_of, peak_bytes
from ..derivatives.matrix import DENSE
from ..ir import CPU, ArrayType, Equation, Line, Program, sub_programs
from ..ir.specialize import substitute, symbol_places
from ..passes import optimize
from ..passes.cost import is_fallback
from ..passes.marks import Mark, marks_of, spread_marks, true_rank
from ..passes.notes import Note, Subject, listening
from ..passes.reorder.reasons import CHUNKS, FACTORED, RETURNED
from ..pytrees.tree import tree_flatten
from ..tensors.scope import scopes
from ..tracebacks import entry_point
from ..transforms.abstract import with_zeros
from ..transforms.boundary import label
from ..transforms.compile.function import CompiledFunction
from .markup import PAGE, faint, fold, in_bytes, line, text

MOST_ARRAYS, MOST_ROWS = 5, 6  # that are shown; the fields hold all
_SPARSE = "Its zeros are stored too.", "Use sparse_jacobian or sparse_hessian."
_UNSOUGHT = "No pattern is sought for under 32 passes, complex values or a dynamic size.", DENSE
_FUSED = " MAX computes them in a fused loop, and does not store them."
_EXACT = "exact=True forbids another order of summation.", "Leave that out."
_SMALL = (
    "It is no larger than the factors that it is made from, so building it is cheapest.",
    CHUNKS,
)


class Array(NamedTuple):
    """`count` arrays of one type that one line makes. `name` says what they are, if it is known."""

    name: str
    type: ArrayType
    line: Line | None
    count: int = 1  # type: ignore[assignment]

    @property
    def bytes(self) -> int:
        """Of one of them."""
        return self.type.size * self.type.dtype.itemsize

    def words(self) -> tuple[str, str]:
        """What it is, and the user's code."""
        file, number, derivative = self.line or Line("?", 0)
        place = f"{os.path.basename(file)}:{number}{' derivative' * derivative}"
        times = f"{self.count} × " * (self.count > 1)
        parts = f"{in_bytes(self.bytes):>8}", f"{times}{self.type}", self.name, place
        return "  ".join(filter(None, parts)), linecache.getline(file, number).strip()


class Finding(NamedTuple):
    """What holds for some arrays, and if they are still built, what to change."""

    arrays: list[Array]
    text: str
    advice: str = ""


@dataclass(repr=False)
class Explanation:
    """What `explain` returns. Print it, or end a notebook's cell with it."""

    name: str
    backend: str
    peak_bytes: int  # beside the arguments, and with the results
    argument_bytes: int
    arrays: list[Array]  # the largest first
    rewrites: list[Finding]
    still_built: list[Finding]

    def _headline(self) -> str:
        return (
            f"{self.name}, compiled for {self.backend}: a peak of about "
            f"{in_bytes(self.peak_bytes)}, beside {in_bytes(self.argument_bytes)} of arguments"
        )

    def _sections(self) -> Iterator[tuple[str, list[tuple[str, str]]]]:
        """Each heading, with its rows: some words, and a line of the user's code."""
        yield "Largest arrays", [array.words() for array in self.arrays[:MOST_ARRAYS]]
        for heading, findings in [
            ("Rewrites", self.rewrites),
            ("Per-example gradients and Jacobians that are still built", self.still_built),
        ]:
            rows = []
            for arrays, reason, advice in findings:
                rows += [array.words() for array in arrays[:MOST_ROWS]]
                if rest := arrays[MOST_ROWS:]:
                    size = in_bytes(sum(array.bytes * array.count for array in rest))
                    rows.append((f"{size:>8}  in {sum(array.count for array in rest)} more", ""))
                rows += [(" " * 10 + words, "") for words in (reason, advice) if words]
            yield heading, rows

    def __repr__(self) -> str:
        parts = [self._headline()]
        for heading, rows in self._sections():
            parts += ["", heading + ": none" * (not rows)]
            parts += [f"{words}  {code:.60}".rstrip() for words, code in rows]
        return "\n".join(parts)

    def _repr_html_(self) -> str:
        parts = [line(f"<b>{text(self._headline(), 400)}</b>")]
        for heading, rows in self._sections():
            body = "".join(
                line(f"{text(words, 1000)}  {faint(text(code))}") for words, code in rows
            )
            parts.append(fold(f"<b>{heading}</b>", body or faint("none"), is_open=True))
        return f'<div style="{PAGE};white-space:pre-wrap">{"".join(parts)}</div>'


def _running(program: Program) -> Iterator[Equation]:
    """The equations that make arrays, but for those that only a rare fallback runs."""
    for equation in program.equations:
        if not (equation.primitive.view or equation.primitive.separable or is_fallback(equation)):
            yield equation
            for body in sub_programs(equation.params):
                yield from _running(body)


def _named(marks: Iterable[Mark]) -> str:
    names = sorted({mark.name for mark in marks})
    return ", ".join(names[:2]) + ", …" * (len(names) > 2)


def _counted(subjects: Iterable[Subject]) -> list[Array]:
    """The largest first."""
    found = Counter((_named(marks_of(line)), type, line) for type, line in subjects)
    return sorted((Array(*key, count) for key, count in found.items()), key=lambda a: -a.bytes)


def _grouped(items: Iterable[tuple[Array, str, str]]) -> list[Finding]:
    """One finding for each reason, the largest arrays first."""
    groups: dict[tuple[str, str], list[Array]] = defaultdict(list)
    for array, reason, advice in sorted(dict.fromkeys(items), key=lambda item: -item[0].bytes):
        groups[reason, advice].append(array)
    return [Finding(arrays, *words) for words, arrays in groups.items()]


def _rewrites(notes: Sequence[Note]) -> Iterator[tuple[Array, str, str]]:
    for words, topic in dict.fromkeys((n.text, n.topic) for n in notes if not n.advice):
        for array in _counted(n.subject for n in notes if (n.text, n.topic) == (words, topic)):
            yield array._replace(name=topic or array.name), words, ""


def _reasons(mark: Mark, notes: Sequence[Note], exact: bool) -> list[tuple[str, str]]:
    """Why an array is built, from the notes about it; nothing if only its factors are."""
    notes_on = [n for n in notes if mark in marks_of(n.subject.line)]
    is_vector = lambda n: mark.is_gradient and true_rank(n.subject.type) < 3  # as for a bias
    declined = [n for n in notes_on if n.advice and not is_vector(n)]
    if not declined and any(n.text == FACTORED for n in notes_on):
        return []
    found = [(n.text, n.advice) for n in declined if n.text != RETURNED]
    for n in () if found else declined:
        if loop := getattr(n.subject.line, "within", None):
            advice = "Reduce it in there, or use the weight outside it."
            found.append((f"It leaves the {loop.primitive} at {loop.line} whole.", advice))
        elif mark.is_gradient:
            found.append((n.text, n.advice))
    if mark.is_gradient:
        return found or [_EXACT if exact else _SMALL]
    own = [n for n in notes if (n.topic, n.subject.line) == (mark.name, mark.line)]
    passes = [(n.text, n.advice) if n.advice else _SPARSE for n in own] or [_UNSOUGHT]
    return passes + found


def _still_built(
    made: Sequence[Subject], notes: Sequence[Note], exact: bool
) -> Iterator[tuple[Array, str, str]]:
    largest: dict[Mark, Array] = {}
    for type, place in made:
        for mark in marks_of(place):
            shaped = mark.own if mark.own.size == type.size and not mark.is_gradient else type
            array = Array(mark.name, shaped, place if mark.is_gradient else mark.line)
            if mark not in largest or array.bytes > largest[mark].bytes:
                largest[mark] = array
    for mark, array in sorted(largest.items(), key=lambda item: item[0].name):
        yield from ((array, *reason) for reason in _reasons(mark, notes, exact))


def _on_max(program: Program, exact: bool, made: list[Subject]) -> tuple[int, list[Subject]]:
    """The peak, and the arrays that fusion leaves."""
    from ..backends.max import prepare

    if (plan := prepare(program, exact=exact)).lacks_engine():
        build_engine()
    workspace, origins = plan.memory()
    stored = {(id(origin.line), origin.bytes) for origin in origins}
    kept = [x for x in made if (id(x.line), x.type.size * x.type.dtype.itemsize) in stored]
    return workspace + bytes_of(program.outputs), kept


@entry_point
def explain(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """What `compile(fun)` would do for these arguments, which may be `ShapeDtypeStruct`s.

    It gives the peak of memory, the largest arrays with their lines, the rewrites that fired, and
    for each per-example gradient or Jacobian that is still built, why and what to change. `fun` is
    traced and not run. A compiled function keeps its options, and is described for MAX if it runs
    there; any other is described for NumPy, where nothing is fused.
    """
    name = label("explain", fun)
    if scopes.innermost:
        raise RuntimeError(f"{name} cannot run under {scopes.innermost.name}; call it outside")
    compiled = fun if isinstance(fun, CompiledFunction) else CompiledFunction(fun)
    values, arguments = tree_flatten(with_zeros((args, kwargs)))
    with listening() as heard:
        traced, leaves = compiled._static.trace(arguments, values, compiled._exact)
        if isinstance(traced, Exception):
            raise traced
        program = optimize(spread_marks(traced.program), traced.exact)
    given = [(leaf.value, x) for leaf, x in zip(leaves, values) if leaf.kind == "array"]
    places = symbol_places([type for type, _ in given])
    sizes = {size: given[i][1].shape[axis] for size, (i, axis) in places.items()}
    fixed = lambda type: substitute(type, defaultdict(lambda: 1, sizes))
    notes = [
        n._replace(subject=n.subject._replace(type=fixed(n.subject.type))) for n in heard.values()
    ]
    program = substitute(program, sizes)
    made = [Subject(v.type, e.line) for e in _running(program) for v in e.outputs]
    built = [*_still_built(made, notes, traced.exact)]
    if any(t.device != CPU for t in (*program.in_types, *(x.type for x in made))):
        backend, peak = "a GPU, as if nothing were fused", peak_bytes(program)
    elif "max" in (compiled.backend, compiled._backend):
        backend, (peak, made) = "MAX", _on_max(program, traced.exact, made)
        most = max((Array("", *x).bytes for x in made), default=0)
        built = [(x, why + _FUSED * (x.bytes > most), advice) for x, why, advice in built]
    else:
        backend, peak = "NumPy", peak_bytes(program)
    title = getattr(fun, "__name__", type(fun).__name__)
    held, rewrites = bytes_of(program.inputs), _grouped(_rewrites(notes))
    return Explanation(title, backend, peak, held, _counted(made), rewrites, _grouped(built))
