"""Traces a function, and writes down all that it takes to call it again.

The header's `inputs` say what fills each input of the Program: a "constant" array, a "leaf" of the
arguments, a "number", or the random stream's "key" or "position". Numbers are counted through the
leaves of the arguments and then the results of `steps`, the arithmetic among them.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from ...errors import FormatError
from ...interpreters.core import concrete
from ...interpreters.flags import merge, others
from ...ir.serial.storage import Unstorable
from ...ir.specialize import symbol_places
from ...pytrees.tree import tree_flatten
from ...tensors.handle import is_array, scalar_kind, unwrap
from ...tensors.number import Number
from ...tensors.scope import scopes
from ...tracebacks import entry_point
from ..boundary import label, parameter_names
from ..compile.static import StaticChoice
from ..compile.tracing import DynamicDims, Traced
from .contents import OPERATORS
from .exported import Exported
from .rules import RuleEncoder
from .trees import classes_of, encode_tree


@entry_point
def export(
    fun: Callable[..., Any], /, *args: Any, dynamic_dims: DynamicDims | None = None, **kwargs: Any
) -> Exported:
    """`fun` for arguments like these, as an object with a `save(path)` that `nb.load` undoes.

    Arrays keep their shapes and dtypes, but for the axes that `dynamic_dims` names as in `compile`.
    Python numbers stay inputs, unless `fun` needs their values. Captured tensors are saved as they
    are now.
    """
    name = label("export", fun)
    if scopes.innermost:
        raise RuntimeError(f"{name} cannot run under {scopes.innermost.name}; call it outside")
    values, arguments = tree_flatten((args, kwargs))
    traced, _ = StaticChoice(name, fun, (), (), dynamic_dims).trace(arguments, values, False)
    if isinstance(traced, Exception):
        raise traced
    if traced.writes:
        raise TypeError(f"{name}: it changes a tensor in place; return the new value instead")
    arrays = [x for x in values if is_array(x)]
    types = [leaf.value for leaf in traced.leaves if leaf.kind == "array"]
    sizes = {size: arrays[i].shape[axis] for size, (i, axis) in symbol_places(types).items()}
    if lost := {n for axes in (dynamic_dims or {}).values() for n in axes.values()} - set(sizes):
        raise ValueError(
            f"{name}: the size {min(lost)!r} cannot be dynamic, since the function needs its value "
            "in Python, or it is 0 in the example"
        )
    encoder = RuleEncoder()
    try:
        header = _describe(traced, encoder) | {"rules": encoder.rules(), "sizes": sizes}
    except Unstorable as error:
        raise TypeError(f"{name}: it cannot be saved, since it has {error}") from None
    header["name"] = getattr(fun, "__name__", type(fun).__name__)
    header["exact"] = traced.exact
    header["parameters"] = parameter_names(fun, len(args))
    tables, data = encoder.tables()
    classes = classes_of(traced.arguments) | classes_of(traced.results.treedef)
    try:
        return Exported(header | tables, data, classes)
    except FormatError as error:
        raise ValueError(f"export: the function is beyond the file's limits: {error}") from None


def _describe(traced: Traced, encoder: RuleEncoder) -> dict[str, Any]:
    slots = {id(leaf.value): i for i, leaf in enumerate(traced.leaves) if leaf.kind == "number"}
    slots |= {id(step.result): i for i, step in enumerate(traced.steps, len(traced.leaves))}
    names = {getattr(operator, name): name for name in OPERATORS}

    if any(step.function not in names for step in traced.steps):
        raise Unstorable(
            "a schedule that branches in Python; pass the learning rate as an argument"
        )

    def operand(x: Any) -> Any:
        return ["number", slots[id(x)]] if type(x) is Number else ["value", encoder.value(x)]

    def kind(number: Number) -> str:
        return getattr(scalar_kind(number), "__name__", "")

    def constant(x: Any) -> Any:
        return ["constant", encoder.array(concrete(x, "export"))]

    leaves = [
        ["array", encoder.type_number(value)]
        if sort == "array"
        else ["number", encoder.value(value.example)]
        if sort == "number"
        else ["static", encoder.value(value)]
        for sort, value in traced.leaves
    ]
    inputs = [constant(x) for x in traced.constants]
    inputs += [["leaf", i] for i, leaf in enumerate(traced.leaves) if leaf.kind == "array"]
    for sort, source, _ in traced.feeds:
        if sort == "handle":
            inputs.append(constant(unwrap(source)))
        else:
            inputs.append(operand(source) if sort == "number" else [sort, None])
    results = traced.results
    outputs = [["output", i] for i in range(len(results.values))]
    rest = [operand(x) for x in others(results.selected, results.leaves)]
    return {
        "program": encoder.program(traced.program),
        "arguments": encode_tree(traced.arguments, encoder),
        "leaves": leaves,
        "steps": [[names[f], kind(out), [*map(operand, xs)]] for out, f, xs in traced.steps],
        "inputs": inputs,
        "draws": traced.draws,
        "results": encode_tree(results.treedef, encoder),
        "outputs": merge(results.selected, outputs, rest),
    }
