"""`linear_map`: a linear function whose transpose is given, since it runs an unbounded loop.

Its operands are `consts` values and then those in which it is linear. Each Program takes them all.
`maps` holds three: the one that gives its results (the image, and then any auxiliary values), the
one to apply to tangents, and that one's transpose, which may be left out. The first two are the
same function, but only the first may gain from a guess at its result.

If it solves `A x = b`, then `inverse` holds the product with A, and its derivative is that of the
exact solution, `A⁻¹ (db - dA x)`. Otherwise the first Program is differentiated.
"""

from typing import Any

from ..errors import NotDifferentiableError
from ..interpreters.basics import instantiate
from ..interpreters.batch import Axis, batch_program
from ..interpreters.core import Op
from ..interpreters.cotangents import is_linear, not_linear
from ..interpreters.eval import eval_program
from ..interpreters.flags import Flags, cut
from ..interpreters.jvp import jvp
from ..interpreters.partial_eval import linearize
from ..interpreters.stage import stage_closed
from ..interpreters.transpose import pull_back
from ..ir import ArrayType, Program, Raw, kinds
from .elementwise import neg, sub
from .rules import filled
from .scan import require_types
from .shape import like

Programs = tuple[Program, ...]


def _type(*args: ArrayType, maps: Programs, **_: Any) -> list[ArrayType]:
    require_types("linear_map", args, maps[0].in_types)
    return maps[0].out_types


def _run(*args: Raw, maps: Programs, **_: Any) -> list[Raw]:
    return eval_program(maps[0], args)


def _jvp(primals: list[Raw], tangents: list[Raw], maps: Programs, **params: Any) -> Any:
    if not params["inverse"]:
        return jvp(lambda *xs: _run(*xs, maps=maps), primals, tangents)
    (product,), consts = params["inverse"], params["consts"]
    outs = linear_map(*primals, maps=maps, **params)
    (held, b), (dheld, db) = cut(primals, consts), cut(tangents, consts)
    if any(t is not None for t in dheld):
        _, changes = jvp(lambda *xs: eval_program(product, [*xs, *outs[: len(b)]]), held, dheld)
        db = [t if c is None else neg(c) if t is None else sub(t, c) for t, c in zip(db, changes)]
    if all(t is None for t in db):
        return outs, [None] * len(outs)
    douts = linear_map(*held, *filled(b, db), maps=(maps[1], *maps[1:]), **params)
    return outs, douts[: len(b)] + [None] * (len(outs) - len(b))


def _transposed(product: Program, consts: int) -> Program:
    def apply(*args: Raw) -> list[Raw]:
        held, ys = cut(args, consts)
        times = lambda *xs: eval_program(product, [*held, *xs])
        return pull_back(linearize(times, [like(y, 0) for y in ys]), ys)

    return stage_closed(apply, product.in_types)


def _transpose(
    cts: list[Raw], *args: Any, maps: Programs, inverse: Programs, consts: int, symmetric: bool
) -> list[Raw]:
    held, linear = cut(args, consts)
    if any(map(is_linear, held)):
        raise not_linear("the matrix of custom_linear_solve")
    if len(maps) < 3:
        raise NotDifferentiableError(
            "reverse mode through custom_linear_solve needs transpose_solve, or symmetric=True"
        )
    results = linear_map(
        *held,
        *map(instantiate, cts, maps[2].in_types[consts:]),
        maps=(maps[2], maps[2], maps[1]),
        inverse=inverse if symmetric else tuple(_transposed(x, consts) for x in inverse),
        consts=consts,
        symmetric=symmetric,
    )
    return [None] * consts + results[: len(linear)]


def _batch(
    axis: Axis, args: list[Raw], batched: Flags, maps: Programs, inverse: Programs, **params: Any
) -> Any:
    def flags(program: Program) -> list[bool]:
        return [*batched[: params["consts"]], *[True] * (len(program.inputs) - params["consts"])]

    new = {x: batch_program(x, axis, flags(x), [True] * len(x.outputs))[0] for x in maps + inverse}
    outs = linear_map(
        *axis.spread(args, batched, flags(maps[0])),
        maps=tuple(new[x] for x in maps),
        inverse=tuple(new[x] for x in inverse),
        **params,
    )
    return outs, [True] * len(outs)


_PROGRAMS = kinds.tuple_of(kinds.PROGRAM)
linear_map: Op = Op(
    "linear_map",
    _type,
    _run,
    jvp=_jvp,
    transpose=_transpose,
    batch=_batch,
    expand=_run,
    multiple_results=True,
    params={
        "maps": _PROGRAMS,
        "inverse": _PROGRAMS,
        "consts": kinds.COUNT,
        "symmetric": kinds.FLAG,
    },
)
