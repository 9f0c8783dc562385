"""Reorders products, sums and contractions so that a large array of low rank is never built.

Take the squared norm of each example's gradient, for 300 by 200 weights that 64 examples each use
at 8 positions:

    def norms(w, xs):
        loss = lambda w, x: nb.sin(x @ w).sum()
        g = nb.vmap(nb.grad(loss), in_axes=(None, 0))(w, xs)
        return (g * g).sum((1, 2))

With b for the example, s and t for positions, and i and j for the weight's axes, its Program is

    y[b,t,j] = Σ_i x[b,t,i] w[i,j]          dot          f32[64,8,200]
    c[b,t,j] = cos y[b,t,j]                 cos          f32[64,8,200]
    g[b,i,j] = Σ_t x[b,t,i] c[b,t,j]        dot          f32[64,300,200]
    h[b,i,j] = g[b,i,j] g[b,i,j]            mul          f32[64,300,200]
    n[b]     = Σ_ij h[b,i,j]                reduce_sum   f32[64]

`sources` finds that g is larger than its operands, and leads through sums and products to nothing
but a reduction. That makes it a *source*. `rules` then carries it forward as a *term*: a product
that is written down and not computed.

    g[b,i,j] = Σ_t    x[b,t,i] c[b,t,j]
    h[b,i,j] = Σ_st   x[b,s,i] c[b,s,j] x[b,t,i] c[b,t,j]
    n[b]     = Σ_stij x[b,s,i] c[b,s,j] x[b,t,i] c[b,t,j]

The last is small, so it is built. `contract` seeks the cheapest order for its four factors, which
sums over i and j first and leaves two Gram matrices.

    X[b,s,t] = Σ_i x[b,s,i] x[b,t,i]        dot          f32[64,8,8]
    C[b,s,t] = Σ_j c[b,s,j] c[b,t,j]        dot          f32[64,8,8]
    n[b]     = Σ_st X[b,s,t] C[b,s,t]       dot          f32[64]

`rewriter` keeps these equations because they cost less than the old ones, which with 800 positions
they would not. No step knew that g is a gradient.

The new order can cancel or overflow where the old does not. So `guard` adds equations that check
the values, and `fallback` moves the old equations into a `cond`, for the examples that fail.

Below `rules` lie two algebras: `terms` for one product, and `factored` for a sum of them.
`forms` holds what is known of each variable on the way, and `written` the old equations.
`loops` is a pass of its own, which comes first and brings products out of a `scan`.

The pass expects a simplified Program. It may change rounding.
"""

from ...ir import Program, Var
from .rewriter import MARGIN, Rewriter
from .sources import find_sources

__all__ = ["reorder"]

ATTEMPTS = 3  # each leaves out what the one before could not factor


def reorder(program: Program, margin: float = MARGIN) -> Program:
    """The same Program object if there is nothing to gain."""
    program = program.map_equations(lambda e: e.map_programs(lambda body: reorder(body, margin)))
    opaque: set[Var] = set()
    result = program
    for _ in range(ATTEMPTS):
        avoidable, sources = find_sources(program, opaque)
        if not sources:
            return program
        with (rewriter := Rewriter(program, avoidable, sources)):
            result = rewriter.run(margin)
        if not rewriter.opaque:
            break
        opaque |= rewriter.opaque  # what feeds these has to be built, but the rest may still gain
    return result
