"""Writes an `ExportedProgram` down as the plain data that graph.py describes."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind, OutputKind

from ...ir.types import BY_NAME
from ...ops.creation import from_dlpack
from .graph import Graph
from .rules import bound, find
from .sizes import FUNCTIONS

# These say where and how a result is stored, and never what it holds.
_STORAGE = {"device", "pin_memory", "memory_format", "non_blocking", "copy"}


def dtype_name(dtype: Any) -> str:
    if (name := str(dtype).removeprefix("torch.")) not in BY_NAME or dtype.is_complex:
        raise NotImplementedError(f"from_torch: the dtype {name} is not supported")
    return name


def _name(op: Any) -> str:
    """As "aten.add.Tensor". Python's functions, which act on sizes and lists, are "python.add"."""
    if isinstance(op, torch._ops.OpOverload):
        return str(op)
    return f"{getattr(op, 'namespace', 'python')}.{op.__name__}"


def _has_rule(op: Any) -> bool:
    return find(_name(op)) is not None


def decomposed(program: Any) -> Any:
    """With no writes in place, and with PyTorch's decompositions of the ops that have no rule."""
    if all(_has_rule(node.target) for node in program.graph.nodes if node.op == "call_function"):
        return program  # no op that writes in place has one
    table = torch.export.default_decompositions()
    table.update(torch._decomp.get_decompositions([torch.ops.aten.grid_sampler_2d.default]))
    for op in filter(_has_rule, list(table.keys())):
        # Where PyTorch keeps this one whole, it gets the shape of `reduction="none"` wrong.
        if op is not torch.ops.aten.cross_entropy_loss.default:
            table.pop(op)
    return program.run_decompositions(table)


def fingerprint(program: Any, constants: list[np.ndarray]) -> str:
    """Equal for two traces of a module only if they compute the same, for the same sizes."""
    inputs = _inputs(program)
    guards = [guard.expr for x in inputs[:1] for guard in x.fake_mode.shape_env.guards]
    held = [_constant(x, constants) for x in program.constants.values() if torch.is_tensor(x)]
    targets = [spec.target for spec in program.graph_signature.input_specs]
    return str((program.graph_module.code, [x.shape for x in inputs], guards, held, targets))


def _line(node: Any) -> str:
    """The line that watching.py noted, or else the submodule."""
    if line := node.meta.get("custom", {}).get("line"):
        return line
    path, cls = [("", "module"), *node.meta.get("nn_module_stack", {}).values()][-1]
    return f"the {cls.rpartition('.')[2]} {path.removeprefix('module').lstrip('.')}".strip()


def _size(expr: Any, known: set[str] | None) -> Any:
    """As sizes.py has it, or None if it depends on more than the `known` symbols."""
    if isinstance(expr, torch.SymInt):
        expr = expr.node.expr
    if isinstance(expr, int):
        return expr
    if known is not None and not known.issuperset(map(str, expr.free_symbols)):
        return None
    if expr.is_Symbol:
        return str(expr)
    if not expr.args:
        return int(expr) if expr.is_Integer else bool(expr) if expr.is_Boolean else float(expr)
    if type(expr).__name__ not in FUNCTIONS:
        raise NotImplementedError(f"from_torch: cannot follow the arithmetic on sizes in {expr}")
    return [type(expr).__name__, *(_size(term, None) for term in expr.args)]


def _type(value: Any, known: set[str] | None) -> Any:
    if isinstance(value, (tuple, list)):
        return {"each": [_type(x, known) for x in value]}
    if isinstance(value, torch.Tensor):
        return [dtype_name(value.dtype), [_size(n, known) for n in value.shape]]
    return None


def _inputs(program: Any) -> list[Any]:
    specs = zip(program.graph_signature.input_specs, program.graph.nodes)
    return [node.meta["val"] for spec, node in specs if spec.kind == InputKind.USER_INPUT]


def _conditions(programs: list[Any], known: set[str]) -> list[Any]:
    """What the module's code, and PyTorch's, found out about the sizes while it was traced."""
    found = []
    for env in {x.fake_mode.shape_env for program in programs for x in _inputs(program)}:
        asserted = [item for items in env.deferred_runtime_asserts.values() for item in items]
        for fact in (*env.guards, *asserted):
            expr = env.replace(fact.expr)
            if any(map(env.is_unbacked_symint, expr.free_symbols)):
                continue  # it depends on values, and is one of the steps
            if (condition := _size(expr, known)) is None:
                raise NotImplementedError(f"from_torch: cannot check the condition {expr} on sizes")
            if condition is not True and condition not in found:
                found.append(condition)
    return found


def _arguments(node: Any) -> tuple[list[Any], int, dict[str, Any]]:
    """All positional arguments, how many of them matter, and the keywords that do."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return list(node.args), len(node.args), dict(node.kwargs)
    args, needed, kwargs = [], 0, {}
    for i, formal in enumerate(node.target._schema.arguments):
        default = formal.default_value
        value = node.args[i] if i < len(node.args) else node.kwargs.get(formal.name, default)
        if value is torch.strided or (formal.name in _STORAGE and node.target.namespace == "aten"):
            continue
        matters = not formal.has_default_value() or value != default
        if not formal.kwarg_only:
            args.append(value)
            needed = len(args) if matters else needed
        elif matters:
            kwargs[formal.name] = value
    return args, needed, kwargs


def _constant(x: Any, constants: list[np.ndarray]) -> int:
    dtype_name(x.dtype)
    array = from_dlpack(x.detach(), device="cpu").to_numpy()
    for i, old in enumerate(constants):
        if (old.dtype, old.shape, old.tobytes()) == (array.dtype, array.shape, array.tobytes()):
            return i
    constants.append(array)
    return len(constants) - 1


def translate(kind: str, programs: list[Any], constants: list[np.ndarray]) -> Graph:
    """The last of the programs, each of which was made from the one before."""
    program = programs[-1]
    numbers: dict[Any, int] = {}
    signature, nodes = program.graph_signature, list(program.graph.nodes)
    inputs = [_type(x, None) for x in _inputs(program)]
    known = {n for _, sizes in inputs for n in sizes if type(n) is str}

    def argument(x: Any) -> Any:
        if isinstance(x, torch.fx.Node):
            return {"value": numbers.get(x)}
        if isinstance(x, (tuple, list)):
            return [argument(item) for item in x]
        if isinstance(x, torch.dtype):
            return {"dtype": dtype_name(x)}
        if x is None or isinstance(x, (bool, int, float, str)):
            return x
        raise NotImplementedError(f"Nabla has nothing like its argument {x!r}")

    sources: list[Any] = []
    for spec, node in zip(signature.input_specs, nodes):
        numbers[node] = len(numbers)
        if spec.kind == InputKind.USER_INPUT:
            sources.append(["input", sum(source[0] == "input" for source in sources)])
        elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
            sources.append(["state", spec.target.removeprefix("module.")])
        elif spec.kind == InputKind.CONSTANT_TENSOR:
            sources.append(["constant", _constant(program.constants[spec.target], constants)])
        else:
            raise NotImplementedError(
                f"from_torch: {kind} uses {spec.target or 'an op with side effects'}, "
                "which only PyTorch can run"
            )
    steps, problems = [], {}  # type: ignore[var-annotated]
    for node in nodes:
        if node.op == "call_function":
            numbers[node] = len(numbers)
            op, (args, needed, kwargs) = _name(node.target), _arguments(node)
            try:
                if type(rule := bound(op, len(args), needed, tuple(kwargs))) is str:
                    schema = getattr(node.target, "_schema", None)
                    raise NotImplementedError(f"{rule}: {schema}" if schema else rule)
                options = {name: argument(x) for name, x in kwargs.items()}
                type_ = _type(node.meta.get("val"), known)
                steps.append([op, argument(args), needed, options, type_, _line(node)])
            except NotImplementedError as error:
                problem = (
                    str(error)
                    if op in str(error)
                    else f"{op}: {str(error).removeprefix('from_torch: ')}"
                )
                problems.setdefault(problem, {})[_line(node)] = None
    if problems:
        listed = "".join(
            f"\n  {problem}" + "".join(f"\n    at {line}" for line in lines)
            for problem, lines in problems.items()
        )
        raise NotImplementedError(
            f"from_torch: {kind} uses ops that Nabla cannot run.{listed}\n"
            'Add a rule with `@nb.torch_rule("aten.name")`, over a function of the op\'s arguments.'
        )
    results, writes = [], []
    for spec, x in zip(signature.output_specs, argument(nodes[-1].args[0])):
        if spec.kind == OutputKind.USER_OUTPUT:
            results.append(x)
        elif spec.kind == OutputKind.BUFFER_MUTATION:
            writes.append([spec.target.removeprefix("module."), x])
        else:
            raise NotImplementedError(
                f"from_torch: {kind} changes {str(spec.target).removeprefix('module.')} as it "
                "runs, but a converted module can change only its buffers"
            )
    return {
        "inputs": inputs,
        "conditions": _conditions(programs, known),
        "sources": sources,
        "steps": steps,
        "results": results,
        "writes": writes,
    }
