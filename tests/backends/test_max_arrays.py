"""Layout, reduction, indexing and contraction, at shapes that reach each path of the kernels."""

import numpy as np
import pytest
from max_cases import BF16, F16, F32, F64, Cases, edges, normal, rng, whole

from nabla import primitives as p
from nabla.interpreters.stage import stage_closed
from nabla.ir import type_of

pytestmark = pytest.mark.max
cases = Cases()
add = cases.add
I32, I64 = np.dtype("int32"), np.dtype("int64")


def einsum(spec):
    labels = tuple(tuple(map(ord, part)) for part in spec.replace("->", ",").split(","))
    return lambda x, y: p.dot(x, y, labels=labels)


def flipped(x):
    return p.transpose(x, axes=tuple(reversed(range(len(x.shape)))))


x = normal(3, 5, 37)
add("identity", lambda x: [x, x, np.float32(2), np.arange(3)], x)
add("transpose", lambda x: p.neg(p.transpose(x, axes=(2, 0, 1))), x)
add("transpose-bool", flipped, normal(19, 21) > 0)
add("rank-9", flipped, normal(*[2] * 9))
add("reshape-view", lambda x: p.reshape(flipped(x), shape=(37, 1, 5, 3)), x)
add("reshape-copy", lambda x: p.reshape(p.abs(flipped(x)), shape=(15, 37)), x)
add("broadcast", lambda x: p.broadcast(p.neg(x), shape=(2, 3, 5, 4, 37), axes=(1, 2, 4)), x)
add("slice", lambda x: p.slice(p.neg(x), start=(1, 0, 2), shape=(2, 3, 12), step=(1, 2, 3)), x)
add("pad", lambda x: p.pad(x, start=(1, 0, 2), shape=(5, 5, 80), step=(1, 1, 2)), x)
add("flip", lambda x: p.flip(x, axes=(0, 2)), x)
add("concatenate", lambda x, y: p.concatenate(x, y, p.neg(x), axis=1), x, normal(3, 0, 37))
add("iota", lambda: p.flip(p.slice_axis(p.iota(size=50), 0, 3, 20, 2), axes=(0,)))
for axis, stride, dilation in ((1, 1, 1), (2, 2, 3)):
    steps = {"axis": axis, "stride": stride, "dilation": dilation}

    def there_and_back(x, steps=steps):
        taps = p.windows(x, size=3, **steps)
        return taps, p.overlap_add(taps, length=x.shape[steps["axis"]], **steps)

    add(f"windows-{axis}", there_and_back, whole(3, 5, 37))
tiles = lambda x: p.overlap_add(x, axis=1, length=12, stride=3, dilation=1)
add("overlap-tiles", tiles, -whole(2, 4, 3, 5))
add("overlap-long", lambda x: p.overlap_add(x, axis=0, length=40_002, stride=1, dilation=1),
    whole(40_000, 3))  # fmt: skip


def shared(x, y):
    """One value that is read in place, transposed, reduced and returned."""
    z = p.mul(p.add(x, y), p.sub(x, y))
    return z, p.add(z, flipped(z)), p.reduce_sum(p.mul(z, x), axes=(0,)), p.mul(z, z)


add("shared", shared, whole(33, 33), whole(33, 33))


def chain(x):
    for _ in range(400):
        x = p.abs(p.sub(x, p.like(x, 1)))
    return x


add("long-chain", chain, normal(5))

for shape, axes in [
    ((3, 5, 37), (2,)), ((3, 5, 37), (0,)), ((3, 5, 37), (0, 2)), ((3, 5, 37), (0, 1, 2)),
    ((20_000, 3), (0,)), ((1000, 2), (1,)), ((300, 700), (0,)), ((100_003,), (0,)),
    ((2, 70_000), (1,)), ((4, 0), (1,)), ((0, 4), (1,)), ((4, 1), (1,)), ((4,), ()),
]:  # fmt: skip
    add(f"sum-{shape}-{axes}", lambda x, a=axes: p.reduce_sum(x, axes=a), whole(*shape),
        zero_signs=False)  # fmt: skip
add("sum-of-broadcast", lambda x: p.reduce_sum(p.repeat(x, 7), axes=(1,)), whole(20))
add("sum-accuracy", lambda x: p.reduce_sum(x, axes=(0,)), np.full(3_000_000, 0.1, F32), ulps=32)
add("sum-float16", lambda x: p.reduce_sum(x, axes=(0,)), np.ones(4096, F16))
add("sum-wraps", lambda x: p.reduce_sum(x, axes=(0,)), np.full(100, 100, np.int8))
add("prod", lambda x: p.reduce_prod(x, axes=(1,)), whole(6, 5, dtype=F64))
holes = normal(6, 37)
holes[1, 36] = holes[2, 0] = holes[2, 5] = np.nan
holes[3], holes[4, 7:9] = -np.inf, 9
for name, x in {"nan": holes, "int": whole(6, 37, dtype=I64) - 9, "bool": holes > 2}.items():
    for axis in (0, 1):
        extrema = lambda x, a=axis: [op(x, axes=(a,)) for op in (p.reduce_max, p.reduce_min)]
        add(f"extrema-{name}-{axis}", extrema, x)
        orders = lambda x, a=axis: [op(x, axis=a) for op in (p.argmax, p.argmin, p.argsort)]
        add(f"orders-{name}-{axis}", orders, x)
add("argsort-edges", lambda x: p.argsort(x, axis=0), rng.permutation(np.tile(edges(BF16), 3)))
for axis, reverse in ((0, False), (1, True)):
    sums = lambda x, a=axis, r=reverse: p.cumsum(x, axis=a, reverse=r)
    add(f"cumsum-{axis}", sums, np.round(holes * 64))

index = rng.integers(0, 5, (3, 11))
add("gather-rows", p.gather, normal(3, 5, 37), index)
add("gather-scalars", p.gather, normal(3, 5, dtype=BF16), index)
add("gather-many", p.gather, normal(4, 50, 9), rng.integers(0, 50, (4, 9000)))
add("gather-nothing", p.gather, normal(0, 2), np.zeros(0, I64))
for op in ("set", "add", "mul", "min", "max"):
    scatter = lambda x, i, u, op=op: [p.scatter(x, i, u, op=op), x]
    updates = whole(3, 11, 37)
    updates[0, 0, 0] = np.nan
    add(f"scatter-{op}", scatter, whole(3, 5, 37), index, updates, zero_signs=False)
    add(f"scatter-{op}-int", scatter, whole(3, 5, dtype=I32), index, whole(3, 11, dtype=I32))
add("scatter-nothing", scatter, normal(4), np.zeros(0, I64), normal(0))


def updating(step):
    """A scan that changes the rows of its carry, and stacks whatever else `step` returns."""

    def loop(x, indices):
        body = stage_closed(step, [type_of(x), type_of(np.zeros(1, I64))])
        return [*p.scan(x, indices, body=body, consts=0, carries=1, length=6, reverse=False), x]

    return loop


def bumped(x, i):
    return p.scatter(x, i, p.abs(p.gather(x, p.sub(p.like(i, 4), i))), op="add")


for name, step in {
    "once": lambda x, i: [bumped(x, i)],
    "twice": lambda x, i: [bumped(bumped(x, i), i), p.gather(x, i)],
    "reshaped": lambda x, i: [p.reshape(bumped(p.reshape(x, shape=(15,)), i), shape=(5, 3))],
    "passes-through": lambda x, i: [x, bumped(x, i)],
    "read-before": lambda x, i: (lambda old: [bumped(x, i), old])(p.neg(x)),
    "read-after": lambda x, i: [bumped(x, i), p.gather(x, i)],
    "old-returned": lambda x, i: [bumped(x, i), x],
    "new-returned": lambda x, i: (lambda new: [new, p.neg(new), bumped(new, i)])(bumped(x, i)),
    "own-updates": lambda x, i: [p.scatter(x, p.flip(p.iota(size=5), axes=(0,)), x, op="set")],
}.items():
    add(f"carry-{name}", updating(step), whole(5, 3), rng.integers(0, 5, (6, 1)))

for spec, sizes, dtype in [
    ("ik,kj->ij", (13, 7, 70), F32), ("ik,kj->ij", (300, 600, 530), F32),
    ("ki,kj->ij", (270, 301, 200), F32), ("ik,jk->ij", (4, 300, 129), F32),
    ("ki,jk->ji", (33, 17, 10), F32), ("ki,kj->ij", (20_001, 9, 32), F32),
    ("ik,kj->ij", (50, 33, 37), F64), ("ki,jk->ij", (300, 140, 131), F64),
    ("ik,k->i", (50, 37), F32), ("k,kj->j", (50, 37), F32), ("k,k->", (99,), F32),
    ("bi,bj->bij", (5, 6, 20), F32), ("bik,bkj->bij", (40, 2, 3, 2), F32),
    ("bthd,bshd->bhts", (2, 9, 3, 16, 9), F32), ("bhts,bshd->bthd", (2, 3, 9, 9, 16), F32),
    ("acbik,bcakj->abcij", (2, 2, 3, 5, 6, 7), F32), ("kil,ljk->ij", (5, 9, 6, 20), F32),
    ("ik,kj->ij", (3, 0, 4), F32), ("ik,kj->ij", (0, 3, 4), F32), (",->", (), F32),
    *(("ik,kj->ij", (5, 6, n), dtype) for n in (3, 7, 16, 24, 47, 64, 83) for dtype in (F32, F64)),
    ("bki,bjk->bji", (900, 5, 7, 3), F32), ("ibk,bkj->ibj", (6, 3, 4, 19), F32),
    ("ik,kj->ij", (9, 20, 11), I32), ("ik,kj->ij", (9, 3000, 11), BF16),
]:  # fmt: skip
    operands = spec.split("->")[0].split(",")
    size = dict(zip(dict.fromkeys("".join(operands)), sizes, strict=True))
    args = [np.asarray(whole(*map(size.get, names), dtype=dtype)) for names in operands]
    add(f"dot-{spec}-{sizes}-{dtype}", einsum(spec), *args, zero_signs=False)

matmul = einsum("ik,kj->ij")
every_other = lambda x: p.slice(x, start=(0, 1), shape=(20, 20), step=(2, 2))
add("dot-strided", lambda x: matmul(p.flip(every_other(x), axes=(0,)), every_other(x)),
    whole(40, 40), zero_signs=False)  # fmt: skip
add("dot-broadcast", lambda x: matmul(p.repeat(x, 9), flipped(p.repeat(x, 30))), whole(20))
add("dot-nan", matmul, holes, np.ones((37, 20), F32), ulps=16, floor=10)

# A contraction may flush subnormals, but the work that follows it may not.
add("dot-then-subnormal", lambda x, y: p.mul(matmul(x, x), y), whole(20, 20),
    np.full((20, 20), 1e-42, F32), zero_signs=False)  # fmt: skip


def recurrence(w, h):
    """Each step multiplies by the transposes of a constant and of the carry."""
    times = einsum("ik,jk->ij")
    step = lambda w, h: [p.sign(times(h, w)), times(h, h)]
    body = stage_closed(step, [type_of(w), type_of(h)])
    return p.scan(p.neg(w), h, body=body, consts=1, carries=1, length=3, reverse=False)


add("dot-in-loop", recurrence, whole(20, 20), whole(9, 20), zero_signs=False)


def distances(x):
    """Its loops want `x` transposed, and the last sums a value that repeats along a kept axis."""
    n, shape = len(x.shape), (x.shape[0], *x.shape)
    gaps = p.sub(*(p.broadcast(x, shape=shape, axes=(i, n)) for i in range(2)))
    squares = p.reduce_sum(p.mul(gaps, gaps), axes=(n,))
    return [squares, p.reduce_sum(p.broadcast(squares, shape=shape, axes=(0, 1)), axes=(0,))]


def both_ways(w, v):
    """One hoisted copy of the matrix serves both products."""
    step = lambda w, v: [p.sign(einsum("ik,i->k")(w, p.sign(einsum("ik,k->i")(w, v))))]
    body = stage_closed(step, [type_of(w), type_of(v)])
    return p.scan(w, v, body=body, consts=1, carries=1, length=3, reverse=False)


add("laid-out-anew", distances, whole(70, 3), zero_signs=False)
add("laid-out-before-a-loop", both_ways, whole(200, 9), whole(9), zero_signs=False)


def convolve(x, w):
    taps = p.windows(x, axis=2, size=3, stride=1, dilation=1)
    taps = p.windows(taps, axis=1, size=3, stride=2, dilation=1)
    return einsum("bhuwvc,uvco->bhwo")(taps, w)


add("convolution", convolve, whole(2, 9, 8, 5), whole(3, 3, 5, 7), zero_signs=False)


@pytest.mark.parametrize("name", cases)
def test_agrees_with_eval(name):
    cases.check(name)
