"""Seeded random reductions of large arrays of low rank, on values that are hard to compute with.

A program is written once over a namespace, so NumPy can run it in a wider dtype as the judge.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np

B, T, M, N = 12, 4, 192, 160
WIDER = {"float64": np.longdouble}


def rows(v):
    return v[:, None, None]


# Each gives a B by M by N array. The `twin` of x and of c may be close to it, or equal.
ARRAYS = {
    "outer": lambda xp, a: a["x"][:, 0, :, None] * a["c"][:, 0, None, :],
    "sequence": lambda xp, a: xp.swapaxes(a["x"], 1, 2) @ a["c"],
    "two uses": lambda xp, a: (
        ARRAYS["outer"](xp, a) + a["x twin"][:, 0, :, None] * -a["c twin"][:, 0, None, :]
    ),
    "two sequences": lambda xp, a: (
        xp.swapaxes(xp.concatenate([a["x"], a["x twin"]], axis=1), 1, 2)
        @ xp.concatenate([a["c"], -a["c twin"]], axis=1)
    ),
    "difference": lambda xp, a: (
        ARRAYS["sequence"](xp, a) - xp.swapaxes(a["x twin"], 1, 2) @ a["c twin"]
    ),
    "from the first": lambda xp, a: (
        ARRAYS["outer"](xp, a) - a["x twin"][0, 0, :, None] * a["c twin"][0, 0, None, :]
    ),
}
STEPS = {
    "nothing": lambda xp, a, g: g,
    "scaled": lambda xp, a, g: g * rows(a["s"]),
    "divided": lambda xp, a, g: g / rows(a["s"]),
    "transposed": lambda xp, a, g: xp.swapaxes(g, 1, 2),
    "sliced": lambda xp, a, g: g[:, 8:, :-16],
    "joined": lambda xp, a, g: xp.concatenate([g, ARRAYS["outer"](xp, a)], axis=1),
}
REDUCTIONS = {
    "squares": lambda xp, g: (g * g).sum((1, 2)),
    "squares, spelled apart": lambda xp, g: (g * -g).sum((1, 2)),
    "all squares": lambda xp, g: g.reshape(-1) @ g.reshape(-1),
    "second moment": lambda xp, g: (g * g).sum(0),
    "sum": lambda xp, g: g.sum(0),
    "row sums": lambda xp, g: g.sum(2),
    "variance": lambda xp, g: g.var(0),
    "kernel": lambda xp, g: g.reshape(B, -1) @ g.reshape(B, -1).T,
    "normalised": lambda xp, g: (g / rows(xp.sqrt((g * g).sum((1, 2))))).sum(0),
}
BY_ELEMENT = ("squares", "squares, spelled apart")  # the others are judged by their largest error


class HardProgram(NamedTuple):
    array: str
    step: str
    reduction: str
    masked: bool
    values: str
    arguments: dict

    def __repr__(self):
        return repr((*self[:-1], str(self.arguments["x"].dtype)))

    def function(self, xp):
        def run(a):
            g = STEPS[self.step](xp, a, ARRAYS[self.array](xp, a))
            g = xp.where(rows(a["mask"]), g, 0) if self.masked else g
            return REDUCTIONS[self.reduction](xp, g)

        return run

    def judged(self, nudge=None):
        """The result in a wider dtype; with `nudge`, of arguments that are off by a rounding."""
        dtype = self.arguments["x"].dtype

        def widened(x):
            if x.dtype == bool:
                return x
            x = x.astype(WIDER.get(dtype.name, np.float64))
            eps = float(ml_dtypes.finfo(dtype).eps)
            return x + x * eps * nudge.uniform(-1, 1, x.shape) if nudge else x

        with np.errstate(all="ignore"):
            return self.function(np)({k: widened(x) for k, x in self.arguments.items()})


def hard_program(seed, dtype):
    rng, info = np.random.default_rng(seed), ml_dtypes.finfo(dtype)
    pick = lambda items: list(items)[rng.integers(len(items))]
    a = {"x": rng.normal(size=(B, T, M)), "c": rng.normal(size=(B, T, N))}
    a["s"] = rng.uniform(0.5, 2, B)
    some = pick([slice(None), slice(0, 1), slice(5, 8)])  # the examples that are hard
    values = pick(["near", "near", "tied", "alike", "huge and tiny", "tiny divisor", "infinite"])
    gap = float(info.eps) ** rng.uniform(0.1, 0.8)
    if values == "alike":  # the examples are close to each other
        a |= {k: a[k][:1] + gap * a[k] for k in "xc"}
    for k in "xc":
        a[f"{k} twin"] = rng.normal(size=a[k].shape)
        if values in ("near", "tied", "alike"):
            a[f"{k} twin"][some] = a[k][some] + (values != "tied") * gap * a[f"{k} twin"][some]
    large = float(info.max) ** rng.uniform(0.4, 0.8)
    if values == "huge and tiny":
        for k, scale in zip(pick(["xc", "cx"]), [large ** rng.uniform(0.6, 1), 1 / large]):
            a[k][some] *= scale
            a[f"{k} twin"][some] *= scale
    if values == "tiny divisor":
        small = float(info.tiny) / 8
        a |= {k: x * (small if k == "s" else 8 * small**0.5) for k, x in a.items()}
    if values == "infinite":
        a[pick("xcs")].flat[0] = pick([np.inf, np.nan, 0])
    masked, mask = rng.random() < 0.3, np.arange(B) % 5 != 4
    if masked:
        a["x"][~mask] = np.nan
    arguments = {k: x.astype(dtype) for k, x in a.items()} | {"mask": mask}
    array, step = pick(ARRAYS), pick(STEPS)
    if values == "tiny divisor":  # with no matrix product, where MAX takes subnormals as zero
        array, step = pick(["outer", "two uses", "from the first"]), "divided"
    return HardProgram(array, step, pick(REDUCTIONS), masked, values, arguments)
