"""How much memory a Program needs on NumPy, worked out without running it."""

from collections.abc import Iterable

from ... import primitives as p
from ...ir import Atom, Equation, Program, sub_programs
from ...ir.types import accumulator
from ...passes.cost import is_fallback
from ...passes.marks import true_rank
from .codegen import routines
from .memory import plan


def bytes_of(atoms: Iterable[Atom]) -> int:
    return sum(a.type.size * a.type.dtype.itemsize for a in atoms)


def peak_bytes(program: Program) -> int:
    """The most that a call holds beside its arguments, if no result has to be computed again."""
    return sum(_needs(program))


def _needs(program: Program) -> tuple[int, int]:
    """The scratch memory, which is kept, and the most in new arrays at one time."""
    program, steps = routines(program, lambda body: list)  # no body is run, so none needs code
    targets, scratch = plan(program, steps)
    blocks: dict[Atom, Atom] = {}  # for each live variable, the one whose new array it reads
    readers: dict[Atom, int] = {}
    scattered: set[Atom] = set()  # views that NumPy has to copy before it can reshape them
    live = peak = shared = 0  # loops and branches take turns with one scratch
    for equation, target, dying in zip(program.equations, targets, program.last_uses):
        primitive, inputs, outputs, _, _ = equation
        is_view = primitive.view and not _is_copied(equation, scattered)
        if is_view and (inputs[0] in scattered or _scatters(equation)):
            scattered.update(outputs)
        for i, v in enumerate(outputs):
            if is_view or primitive.separable:
                source = inputs[i]
            else:  # a target is scratch memory or an operand, and None is a new array
                source = inputs[1] if is_fallback(equation) else target
            if source is None:
                blocks[v], live = v, live + bytes_of([v])
            elif source in blocks:
                blocks[v] = blocks[source]
            if v in blocks:
                readers[blocks[v]] = readers.get(blocks[v], 0) + 1
        kept, passing = _inside(equation, scattered)
        shared, peak = max(shared, kept), max(peak, live + passing)
        for block in (blocks.pop(v) for v in dying if v in blocks):
            readers[block] -= 1
            live -= 0 if readers[block] else bytes_of([block])
    return scratch + shared, peak


def _scatters(equation: Equation) -> bool:
    """Whether a view of a contiguous array is not contiguous."""
    if equation.primitive is p.slice:
        return equation.inputs[0].type.shape[1:] != equation.outputs[0].type.shape[1:]
    return equation.primitive is not p.reshape


def _is_copied(equation: Equation, scattered: set[Atom]) -> bool:
    if equation.primitive is not p.reshape or equation.inputs[0] not in scattered:
        return False
    return true_rank(equation.outputs[0].type) < true_rank(equation.inputs[0].type)


def _inside(equation: Equation, scattered: set[Atom]) -> tuple[int, int]:
    """The scratch memory of one step, and what it holds for a moment beside its results."""
    primitive, inputs, outputs, params, _ = equation
    if primitive.control_flow and not is_fallback(equation):
        kept, most = zip(*map(_needs, sub_programs(params)))
        # A branch's results are the equation's own. A loop holds the last step's too.
        return max(kept), max(max(most) - bytes_of(outputs) * (primitive is p.cond), 0)
    if primitive is p.dot:
        if (wide := accumulator(outputs[0].type.dtype)) != outputs[0].type.dtype:
            result, *operands = (a.type.size * wide.itemsize for a in (*outputs, *inputs))
            return 0, result + max(sum(operands) - bytes_of(outputs), 0)
        return 0, bytes_of(a for a in inputs if _is_rearranged(equation, a, scattered))
    return 0, 0


def _is_rearranged(equation: Equation, operand: Atom, scattered: set[Atom]) -> bool:
    """Whether an operand of a product is copied, since its axes do not merge into matrices."""
    left, right, out = equation.params["labels"]
    own = left if operand is equation.inputs[0] else right
    kinds = [(k in left and k in right, k in out) for k, n in zip(own, operand.type.shape) if n > 1]
    runs = 1 + sum(a != b for a, b in zip(kinds, kinds[1:]))
    return runs > len(set(kinds)) or (operand in scattered and len(kinds) > len(set(kinds)))
