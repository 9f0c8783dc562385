"""`special`: the values of SciPy's special functions, computed on the host in float64.

It has no slopes. `nabla.scipy.special` attaches them, since they are built from whole ops.
"""

from typing import Any

import numpy as np

from ..interpreters.core import Op
from ..ir import ArrayType, Raw, is_float, kinds
from .rules import require

ARITIES = dict.fromkeys("erfcx exp1 expi i0e i1e ndtri spence".split(), 1)
ARITIES |= dict.fromkeys("expn gammainc gammaincc poch zeta".split(), 2)
ARITIES |= {"betainc": 3, "hyp1f1": 3, "hyp2f1": 4}


def _type(*xs: ArrayType, name: str) -> ArrayType:
    alike = all(x.shape == xs[0].shape and x.dtype == xs[0].dtype for x in xs)
    require(len(xs) == ARITIES[name] and alike and is_float(xs[0].dtype), name, *xs)
    return xs[0]


def _eval(*xs: Raw, name: str) -> Raw:
    import scipy.special  # takes longer than the rest of `import nabla`

    out: Any = getattr(scipy.special, name)(*(x.astype(np.float64) for x in xs))
    return out.astype(xs[0].dtype)


special: Op = Op(
    "special",
    _type,
    _eval,
    jvp=lambda *_, name: None,
    batch=lambda axis, xs, batched, name: special(*axis.spread(xs, batched), name=name),
    params={"name": kinds.one_of(*ARITIES)},
    elementwise=True,
    stops_gradient=True,
    host=True,
)
