"""A primitive: one operation of the IR, its rule for each interpreter, and its traits."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from .effects import Effect
from .types import CPU, ArrayType, Axes, Shape

Rule = Callable[..., Any]
Kind = Callable[[Any], bool]
Labels = Sequence[Sequence[Hashable]]


@dataclass(eq=False, repr=False)
class Primitive:
    """Operands are positional; parameters are hashable keywords, which every rule also receives.

    With `multiple_results`, each result and cotangent below is a list, and two rules differ:
    `jvp(primals, tangents)` gives `(results, tangents)`, and `batch` gives `(results, batched)`.
    """

    name: str
    type_rule: Rule  # (*types) -> type
    eval: Rule  # (*arrays) -> array, which may be a view of an operand
    _: KW_ONLY
    jvp: Any = None  # (result, primals, tangents) -> tangent; None stands for zero
    batch: Any = None  # (axis, operands, batched) -> result; a batch axis is always the first
    transpose: Any = None  # (cotangent, *operands) -> cotangents; a linear operand is a `Linear`
    partial_eval: Any = None  # (trace, operands) -> results; splits a sub-Program
    expand: Any = None  # (*operands) -> result in other primitives, for backends that lack it
    labels: Any = None  # (*shapes, the result's last) -> names for their axes: see `label`
    masking: str | None = None  # how a cotangent's mask crosses it: see `interpreters.transpose`

    params: Mapping[str, Kind] | None = None  # see `kinds`; with None, no file may hold it
    effect: Callable[..., Effect] | None = None  # (**params) -> effect
    multiple_results: bool = False

    # Traits. Each allows a pass or a backend something, so leaving one out is safe.
    elementwise: bool = False
    view: bool = False  # the result is its operand's memory, read in another order
    moves: bool = False  # each element of the result is one of an operand's, or zero
    picks: bool = False  # it may leave out elements of its first operand, as indexing does
    along: str | None = None  # the parameter with the axes it works along; the rest are a batch
    reduces: bool = False  # those axes are gone from the result
    sums: bool = False  # it adds up its operands' product over the labels that its result lacks
    extremum: bool = False  # it gives the largest of some elements, or the smallest
    rises: bool = False  # but for rounding, a larger real operand never gives a smaller result
    linear: bool = False  # in all of its operands at once: f(a + b, c + d) = f(a, c) + f(b, d)
    addends: int = 0  # so many first operands are just added in: f(a + b, c) = a + f(b, c)
    scales: Axes = ()  # with any one of these operands held fixed, it is linear in the other
    separable: bool = False  # result i depends on operand i alone
    inlines: bool = False  # it runs its one sub-Program once, on its operands
    allocates: bool = False  # `eval` gives a new array, and never a view
    takes_buffers: bool = False  # `eval` accepts DeviceArrays

    # These change how it is run, and so must be given where they hold.
    control_flow: bool = False  # it chooses among its sub-Programs, or repeats them
    stops_gradient: bool = False  # its result has no slope, whatever its operands
    host: bool = False  # it runs through `eval` on the host, whatever the backend
    user_kernel: bool = False  # it calls the user's Mojo code, so only MAX can run it

    registry: ClassVar[dict[str, Primitive]] = {}

    def __post_init__(self) -> None:
        assert self.name not in self.registry, f"two primitives are called {self.name}"
        self.registry[self.name] = self
        self.moves |= self.view

    def axes(self, params: dict[str, Any]) -> Axes:
        """The axes that it works `along`."""
        value = params[self.along] if self.along else ()
        return value if type(value) is tuple else (value,)

    def label(self, shapes: Sequence[Shape], params: dict[str, Any]) -> Labels:
        """Names the axes of the operands and of the one result, as einsum does.

        Cut every axis of one name into as many parts, and each part is computed without the
        others. None is an axis that stays whole, so a sort along axis 1 is [0, None], [0, None].
        """
        if self.labels:
            return self.labels(*shapes, **params)
        axes, along = range(len(shapes[0])), self.axes(params)
        if self.reduces:
            return axes, [a for a in axes if a not in along]
        free = len(axes) if self.along or self.elementwise else 0
        if len(shapes[-1]) != len(axes):  # the later axes have moved
            free = min(along, default=0)
        return [[None if a in along or a >= free else a for a in range(len(s))] for s in shapes]

    def infer(self, types: Sequence[ArrayType], params: dict[str, Any]) -> list[ArrayType]:
        """The result types. Results live on the operands' accelerator, if they have one."""
        out = self.type_rule(*types, **params)
        results = list(out) if self.multiple_results else [out]
        devices = {t.device for t in types if t.device.kind != "cpu"}
        if not devices or "device" in params:
            return results
        if len(devices) > 1:
            raise ValueError(
                f"{self.name}: operands are on {sorted(devices)}; move them with .to(device)"
            )
        (device,) = devices
        return [t._replace(device=device) if t.device == CPU else t for t in results]

    def __reduce__(self) -> tuple[Any, ...]:
        return _registered, (self.name,)

    def __repr__(self) -> str:
        return self.name


def _registered(name: str) -> Primitive:
    return Primitive.registry[name]
