"""Special functions. They broadcast, and keep their digits in the tails."""

# ruff: noqa: I001

from .elementary import (
    boxcox, boxcox1p, entr, erf, erfc, erfinv, expit, kl_div, log_ndtr, log_softmax, logit,
    logsumexp, ndtr, rel_entr, softmax, xlog1py, xlogy,
)  # fmt: skip
from .gammas import (
    beta, betaln, comb, digamma, factorial, gamma, gammaln, gammasgn, multigammaln, polygamma,
)  # fmt: skip
from .hosted import (
    betainc, erfcx, exp1, expi, expn, gammainc, gammaincc, hyp1f1, hyp2f1, i0, i0e, i1, i1e, ndtri,
    poch, spence, zeta,
)  # fmt: skip

__all__ = [
    "beta", "betainc", "betaln", "boxcox", "boxcox1p", "comb", "digamma", "entr", "erf", "erfc",
    "erfcx", "erfinv", "exp1", "expi", "expit", "expn", "factorial", "gamma", "gammainc",
    "gammaincc", "gammaln", "gammasgn", "hyp1f1", "hyp2f1", "i0", "i0e", "i1", "i1e", "kl_div",
    "log_ndtr", "log_softmax", "logit", "logsumexp", "multigammaln", "ndtr", "ndtri", "poch",
    "polygamma", "rel_entr", "softmax", "spence", "xlog1py", "xlogy", "zeta",
]  # fmt: skip
