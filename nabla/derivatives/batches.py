"""A data set that comes in batches, and passes over it in the memory of one."""

from __future__ import annotations

import operator
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from .. import primitives as p
from ..interpreters.core import EVAL, Tracer, concrete, state
from ..interpreters.flags import chosen, merge, others
from ..interpreters.stage import FlatFunction
from ..ir import ArrayType, Raw, Size
from ..ops.elementwise import add
from ..primitives.callback import callback
from ..primitives.threefry import fold_in
from ..pytrees.flat import Flat
from ..pytrees.roles import unrecorded
from ..pytrees.tree import tree_leaves, tree_map
from ..tensors.handle import as_size, is_array, scalar_kind, unwrap, wrap
from ..tensors.stream import Stream, next_key
from ..tracebacks import entry_point
from ..transforms.boundary import called
from ..transforms.compile.function import compile
from .deferred import rewritten

Step = Callable[..., Any]


class Batch(NamedTuple):
    args: tuple[Any, ...]
    start: Any  # how many examples came before it
    key: Any  # of the whole computation

    @property
    def size(self) -> Size:
        return Flat(self.args, is_array).values[0].shape[0]

    def numbers(self) -> Raw:
        """Each example's place in the data set."""
        return p.add(p.iota(size=self.size), p.repeat(unwrap(self.start), self.size))


class Numbered(Stream):
    """The keyless draws of one example, which are the same in every pass and every batching."""

    def __init__(self, key: Any, number: Any) -> None:
        self.words, self.number = unwrap(key), unwrap(number)

    def key(self) -> Raw:
        return fold_in(self.words, self.number)


def as_count(name: str, what: str, value: Any) -> int:
    if (count := int(as_size(name, value))) < 1:
        raise ValueError(f"{name}: {what} must be at least 1, but is {count}")
    return count


def refuse_lists(name: str, args: Sequence[Any]) -> None:
    """What is no array is shared, so each example would silently get a whole list of labels."""
    for x in tree_leaves(tuple(args), lambda x: type(x) is list):
        if type(x) is list and any(scalar_kind(n) and not is_array(n) for n in tree_leaves(x)):
            raise TypeError(
                f"{name}: the batch has a list of numbers. Make it an array if it has one for "
                "each example, or a tuple if they all share it."
            )


def _examples(name: str, args: Sequence[Any]) -> tuple[Any, ...]:
    """The arguments with tensors for their arrays, which must agree on the number of examples."""
    flat = Flat(tuple(args), is_array)
    if not flat.values or any(isinstance(x, (Batches, Iterator)) for x in flat.leaves):
        found = ", ".join(type(x).__name__ for x in args) or "nothing"
        raise TypeError(
            f"{name}: the examples must be arrays, or one nb.Batches(source) in place of them "
            f"all, but got {found}"
        )
    refuse_lists(name, args)
    if len({x.shape[:1] for x in flat.values}) > 1 or not flat.values[0].shape:
        shapes = ", ".join(str(x.shape) for x in flat.values)
        raise ValueError(
            f"{name}: each array of a batch must have the examples along axis 0, but the shapes "
            f"are {shapes}"
        )
    return flat.rebuild(flat.values)


class Batches:
    """A data set for the curvature tools, which take it in place of one batch's arguments.

    `source` is an iterable, such as a list or a data loader, or a function that returns one. Each
    item is a tuple or list of arguments, or one argument, with the examples along axis 0. Batches
    may differ in size. A generator gives one pass; for more, pass the function that makes it.
    With `progress`, each pass shows a bar.
    """

    def __init__(
        self, source: Iterable[Any] | Callable[[], Iterable[Any]], *, progress: bool = True
    ) -> None:
        is_iterable = isinstance(source, Iterable) or hasattr(source, "__getitem__")
        is_data = is_array(source) or isinstance(source, (str, dict))
        is_data |= type(source) is tuple and any(map(is_array, source))  # surely (x, y)
        if is_data or not (is_iterable or callable(source)):
            raise TypeError(
                f"Batches needs an iterable of batches, but got {type(source).__name__}; to cut "
                "arrays into batches use Batches.split(x, y, size=...)"
            )
        self._source: Any = source
        self._is_function, self._progress, self._passes = not is_iterable, progress, 0

    @classmethod
    @entry_point
    def split(cls, *arrays: Any, size: int, progress: bool = True) -> Batches:
        """Arrays, or pytrees of them, `size` rows at a time. A memory map is read as it is used."""
        size = as_count("Batches.split", "size", size)
        shapes = [x.shape if is_array(x) else () for x in tree_leaves(arrays)]
        if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
            raise ValueError(
                f"Batches.split needs arrays of one length, but their shapes are {shapes}"
            )
        return cls(_Slices(arrays, range(0, shapes[0][0], size)), progress=progress)

    def _read(self, name: str, progress: bool = True) -> Iterator[tuple[Any, ...]]:
        from tqdm import tqdm

        if self._passes:
            self._require_passes(name)
        self._passes += 1
        items = self._source() if self._is_function else self._source
        title, hidden = f"{name}, pass {self._passes}", not (progress and self._progress)
        with tqdm(items, title, leave=False, disable=hidden, unit="batch") as bar:
            for item in bar:
                yield _examples(name, item if type(item) in (tuple, list) else [item])

    def _require_passes(self, name: str) -> None:
        if isinstance(self._source, Iterator):
            raise TypeError(
                f"{name} needs more than one pass over the batches, but a "
                f"{type(self._source).__name__} gives only one. Give Batches a list, a data "
                "loader, or the function that makes the generator."
            )


class _Slices:
    def __init__(self, arrays: Any, starts: range) -> None:
        self.arrays, self.starts = arrays, starts

    def __len__(self) -> int:
        return len(self.starts)

    def __iter__(self) -> Iterator[Any]:
        for start in self.starts:
            rows = slice(start, start + self.starts.step)
            yield tree_map(operator.itemgetter(rows), self.arrays)


def _checksum(args: Any, running: int) -> int:
    for x in Flat(args, is_array).values:
        running = zlib.crc32(wrap(x).to_numpy().tobytes(), running)
    return running


class Data:
    """The examples of one computation: a `Batches`, or the arguments of a single batch.

    With `repeats` it will be read several times, and with `ordered` always in one order.
    """

    def __init__(
        self, name: str, args: Sequence[Any], repeats: bool = False, ordered: bool = False
    ) -> None:
        self.name, self.ordered = name, ordered
        self.batches = args[0] if len(args) == 1 and isinstance(args[0], Batches) else None
        self.args = () if self.batches else _examples(name, args)
        if self.batches and repeats:
            self.batches._require_passes(name)
        self.key = next_key()
        self.count: int | None = None
        self.checksum: int | None = None

    def read(self, progress: bool = True, key: Raw = None) -> Iterator[Batch]:
        key = wrap(self.key if key is None else key)
        if not self.batches:
            yield Batch(self.args, 0, key)
            return
        if state.dynamic is not EVAL:
            raise TypeError(
                f"{self.name}: a pass over Batches cannot be traced, as compile and loops do, "
                "since the Program would hold every batch. Call it outside: it compiles its "
                "work on a batch by itself."
            )
        count = checksum = 0
        for args in self.batches._read(self.name, progress):
            if size := (batch := Batch(args, count, key)).size:
                yield batch
                count += int(size)
                checksum = _checksum(args, checksum) if self.ordered else 0
        if self.count not in (None, count):
            raise ValueError(
                f"{self.name}: one pass over the batches gave {self.count} examples, and a later "
                f"one {count}; every pass must give the same examples"
            )
        if not count:
            raise ValueError(f"{self.name}: the batches hold no example")
        if self.checksum not in (None, checksum):
            raise ValueError(
                f"{self.name}: two passes over the batches differ, so rows would not match "
                "columns; turn off shuffling and augmentation"
            )
        self.count, self.checksum = count, checksum


def untraced(fun: FlatFunction, args: Sequence[Raw], types: Sequence[ArrayType]) -> Sequence[Raw]:
    """`fun(*args)`, as a callback if a Program is being staged, which must not hold the batches."""
    if state.dynamic is EVAL:
        return fun(*args)
    traced = [isinstance(x, Tracer) for x in args]
    constants = others(traced, args)

    def function(*values: Raw, results: Any) -> list[Raw]:
        return [concrete(x, "Batches") for x in fun(*merge(traced, values, constants))]

    return callback(*chosen(traced, args), function=function, results=tuple(types), method=None)


class Work:
    """What is done to each batch, as `step(shared, *batches)`.

    A single batch just gets the rewrites. For a data set, which repeats it, it is compiled, and
    not recorded: a history would keep every batch alive.
    """

    def __init__(self, name: str, step: Step) -> None:
        self.name, self.step = name, step
        self.compiled = compile(called(name)(step), fullgraph=True)

    def run(self, is_repeated: bool, shared: Any, *batches: Batch) -> Any:
        if is_repeated:
            return unrecorded(self.compiled, shared, *batches)

        def step(*args: Any) -> Any:
            return self.step(shared, *(b._replace(args=own) for b, own in zip(batches, args)))

        return rewritten(step, *(b.args for b in batches), name=self.name)

    def each(self, data: Data, shared: Any, key: Raw = None) -> Iterator[Any]:
        return (self.run(bool(data.batches), shared, batch) for batch in data.read(key=key))

    def total(self, data: Data, shared: Any, key: Raw = None) -> dict[Any, Any]:
        """The sum of the results, which are dicts. A key that a batch lacks counts as zero."""
        sums: dict[Any, Any] = {}
        for result in self.each(data, shared, key):
            for item in [*result]:
                term = result.pop(item)
                sums[item] = tree_map(add, sums[item], term) if item in sums else term
        return sums
