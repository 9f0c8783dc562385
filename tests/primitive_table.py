"""At least one row for each primitive: operands, parameters, and the same thing in NumPy."""

import math
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.special

from nabla import primitives as p
from nabla.backends.executable import Executable
from nabla.interpreters.stage import stage_closed
from nabla.ir import CPU, Primitive, type_of
from nabla.primitives.custom import LazyRule

# Primitives that mean nothing on their own, by the module that defines them, and their tests.
ELSEWHERE = {
    "callback": "transforms/test_custom_rules.py",
    "collectives": "parallel/test_collectives.py",
    "mojo": "backends/test_max_programs.py",
    "mpi": "parallel/test_mpi.py",
}


class Row(NamedTuple):
    primitive: Primitive
    reference: Any
    operands: tuple
    params: dict
    modes: tuple  # of differentiation


ROWS = {}
rng = np.random.default_rng(0)


def row(name, reference, /, *operands, modes=("forward", "reverse"), **params):
    number = sum(r.primitive.name == name for r in ROWS.values())
    ROWS[f"{name}-{number}"] = Row(Primitive.registry[name], reference, operands, params, modes)


def real(*shape):
    return np.asarray(rng.normal(size=shape))


def within(low, high):
    return rng.uniform(low, high, (2, 3))


def whole(low, high, dtype="int32", shape=(2, 3)):
    return rng.integers(low, high, shape, dtype)


def each(function):
    return np.vectorize(function)


X, Y, CUBE, NOTHING = real(2, 3), real(2, 3), real(2, 3, 4), real(2, 0)
POSITIVE, SMALL, MASK = within(0.5, 3), within(-0.8, 0.8), whole(0, 2) > 0
I, J = whole(-9, 9), np.array([[2, -3, 5], [-1, 4, 7]], np.int32)

for name, reference in {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "floor_div": lambda x, y: x // y,
    "rem": lambda x, y: x % y,
    "maximum": max,
    "minimum": min,
    "eq": lambda x, y: x == y,
    "ne": lambda x, y: x != y,
    "lt": lambda x, y: x < y,
    "le": lambda x, y: x <= y,
}.items():
    row(name, each(reference), X, Y)
    row(name, each(reference), np.where(MASK, I, J), J)
for name, reference in {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}.items():
    row(name, reference, I, J)
    row(name, reference, MASK, I > 0)
row("not", np.logical_not, MASK)
row("not", lambda x: -1 - x, I)
row("shift_left", lambda x, n: x * 2**n, I, abs(J))
row("shift_right", lambda x, n: x // 2**n, I, abs(J))
row("div", lambda x, y: x / y, X, POSITIVE)
row("pow", each(math.pow), POSITIVE, Y)
row("atan2", each(math.atan2), X, Y)
row("logaddexp", lambda x, y: np.log(np.exp(x) + np.exp(y)), X, Y)
row("logaddexp", lambda x, y: x + math.log(2), X, X.copy())
row("nextafter", np.nextafter, X, Y)
row("select", each(lambda c, x, y: x if c else y), MASK, X, Y)

for name, reference in {
    "neg": lambda x: -x,
    "abs": abs,
    "sign": lambda x: (x > 0) * 1 - (x < 0),
    "relu": lambda x: x * (x > 0),
}.items():
    row(name, reference, X)
    row(name, reference, I)
for names, operand in {
    "exp expm1 sin cos sinh cosh tanh asinh erf erfc floor ceil": X,
    "sqrt log log1p lgamma": POSITIVE,
    "tan asin acos atanh": SMALL,
    "acosh": POSITIVE + 1,
}.items():
    for name in names.split():
        row(name, each(getattr(math, name)), operand)
row("round", each(round), 3 * X)
row("round", lambda x: [0, 2, 2, -0.0], np.array([0.5, 1.5, 2.5, -0.5]), modes=())
row("logistic", scipy.special.expit, X)
row("ndtr", lambda x: scipy.special.erfc(-x / math.sqrt(2)) / 2, X)
row("erf_inv", lambda x: scipy.special.ndtri((x + 1) / 2) / math.sqrt(2), SMALL)
row("polygamma", scipy.special.digamma, POSITIVE, n=0)
row("polygamma", lambda x: scipy.special.zeta(2, x), POSITIVE, n=1)
for n in (-3, 0, 1, 2, 5):
    row("integer_pow", lambda x, n=n: x ** float(n), -POSITIVE, n=n)
row("integer_pow", lambda x: x * x * x, I, n=3)
row("special", scipy.special.gammainc, POSITIVE, POSITIVE + 1, modes=(), name="gammainc")
row("root", np.sqrt, POSITIVE, order=2.0)
row("root", np.cbrt, POSITIVE, order=3.0)
row("convert", np.trunc, 3 * X, dtype=np.dtype("int16"))
row("convert", lambda x: x, X, dtype=np.dtype("float64"))
row("convert", lambda x: x != 0, I * MASK, dtype=np.dtype("bool"))
row("bitcast", lambda x: x.astype(np.int64) % 2**32, I, dtype=np.dtype("uint32"))
row("fragile", lambda x: x, X)
row("stop_gradient", lambda x: x, X, modes=())

row("broadcast", lambda x: np.stack([x] * 4, 1), X, shape=(2, 4, 3), axes=(0, 2))
row("broadcast", lambda x: np.full(3, x), real(), shape=(3,), axes=())
row("reshape", lambda x: x.reshape(4, 6), CUBE, shape=(4, 6))
row("reshape", lambda x: x[0], real(1), shape=())
row("transpose", lambda x: np.einsum("ijk->kij", x), CUBE, axes=(2, 0, 1))
row("slice", lambda x: x[1:, ::2, 1::2], CUBE, start=(1, 0, 1), shape=(1, 2, 2), step=(1, 2, 2))
row("slice", lambda x: x[:, 3:], X, start=(0, 3), shape=(2, 0), step=(1, 3))
row("pad", lambda x: np.array([0, x[0], 0, x[1], 0]), real(2), start=(1,), shape=(5,), step=(2,))
row("flip", lambda x: x[::-1, :, ::-1], CUBE, axes=(0, 2))
row("concatenate", lambda *xs: np.hstack(xs), X, NOTHING, real(2, 1), axis=1)
WINDOWS, SLIDE = np.array([[0, 2, 4], [2, 4, 6]]), {"axis": 0, "stride": 2, "dilation": 2}
row("windows", lambda x: x[WINDOWS], real(8, 2), size=3, **SLIDE)
row("overlap_add", lambda x: np.bincount(WINDOWS.ravel(), x.ravel(), 8), X, length=8, **SLIDE)
row("iota", lambda: np.array([0, 1, 2]), size=3)
row("dim_value", lambda: 3, size=3)
row("transfer", lambda x: x, X, device=CPU)

for name, reference in {"sum": np.sum, "prod": np.prod, "max": np.max, "min": np.min}.items():
    for axes in [(0, 2), (1,), ()]:
        row(f"reduce_{name}", lambda x, f=reference, axes=axes: f(x, axes), CUBE, axes=axes)
    row(f"reduce_{name}", lambda x, f=reference: f(x, 1), J, axes=(1,))
row("reduce_sum", lambda x: np.zeros(2), NOTHING, axes=(1,))
row("reduce_prod", lambda x: np.ones(2), NOTHING, axes=(1,))
row("reduce_prod", lambda x: x.prod(1), X * MASK, axes=(1,))
row("reduce_max", lambda x: x.any(0), MASK, axes=(0,))
row("argmax", lambda x: x.argmax(1), CUBE, axis=1)
row("argmin", lambda x: x.argmin(0), MASK, axis=0)
row("argsort", lambda x: x.argsort(1), CUBE, axis=1)
row("argsort", lambda x: np.array([1, 3, 0, 2]), np.array([7, 5, 7, 5]), axis=0)
row("cumsum", lambda x: np.tri(3) @ x, CUBE, axis=1, reverse=False)
row("cumsum", lambda x: x @ np.tri(3), X, axis=1, reverse=True)

for formula in ["ab,bc->ac", "ab,cb->ca", "a,a->", "a,b->ba", "ab,ab->a", "bac,dcb->adb", ",a->a"]:
    labels = tuple(tuple(map("abcd".index, k)) for k in formula.replace("->", ",").split(","))
    operands = [real(*(k + 2 for k in names)) for names in labels[:2]]
    row("dot", lambda x, y, f=formula: np.einsum(f, x, y), *operands, labels=labels)
row("dot", lambda x, y: x @ y.T, I, J, labels=((0, 1), (2, 1), (0, 2)))
row("dot", lambda x, y: np.zeros((2, 2)), NOTHING, real(2, 0), labels=((0, 1), (2, 1), (0, 2)))


def scatter_loop(combine):
    def reference(x, index, updates):
        out = x.copy()
        for at in np.ndindex(index.shape):
            target = (*at[:-1], index[at])
            out[target] = combine(out[target], updates[at])
        return out

    return reference


INDEX = np.array([[2, 0, 2, 2, 1], [1, 1, 0, 0, 1]])
row("gather", lambda x, i: x[i], real(3, 2), INDEX[0])
row("gather", lambda x, i: np.take_along_axis(x, i[..., None], 1), CUBE, INDEX)
COMBINE = {"set": lambda _, new: new, "add": np.add, "mul": np.multiply}
for op, combine in (COMBINE | {"min": np.minimum, "max": np.maximum}).items():
    row("scatter", scatter_loop(combine), CUBE, INDEX, real(2, 5, 4), op=op)
    row("scatter", scatter_loop(combine), real(4), INDEX[0], real(5), op=op)

# A known answer from the authors' Random123 library.
WORDS = [np.array([word], np.uint32) for word in (0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3)]
row("threefry", lambda *_: ([0xC4923A9C], [0x483DF7A0]), *WORDS)
row("threefry", lambda *_: ([0xC4923A9C] * 5, [0x483DF7A0] * 5), *np.repeat(WORDS, 5, axis=1))

SQUARE, TALL, B = real(2, 3, 3) + 3 * np.eye(3), real(4, 2), real(2, 3, 2)
SYMMETRIC = SQUARE @ SQUARE.mT
for part, read in {"all": np.array, "lower": np.tril, "upper": np.triu}.items():
    row("solve", lambda a, b, read=read: np.linalg.inv(read(a)) @ b, SQUARE, B, part=part)
row("cholesky", lambda a: scipy.linalg.cholesky(a).T, SYMMETRIC[0])
ROOT = np.linalg.cholesky(SYMMETRIC[0])
CHANGE = np.tril(SQUARE[1]) @ ROOT.T
row("cholesky_tangent", lambda *_: np.tril(SQUARE[1]), CHANGE + CHANGE.T, ROOT)
row("eigh", np.linalg.eigh, SYMMETRIC, vectors=True)
row("eigh", lambda a: np.sort(np.linalg.eigvals(a).real), SYMMETRIC, vectors=False)
for matrix in (SQUARE, TALL, TALL.T):
    row("qr", np.linalg.qr, matrix, full=False)
    row("svd", lambda a: np.linalg.svd(a, False), matrix, vectors="thin")
    row("pinv", np.linalg.pinv, matrix, rtol=1e-6)
row("qr", lambda a: scipy.linalg.qr(a), TALL, full=True, modes=())
row("svd", lambda a: scipy.linalg.svd(a), TALL, vectors="full", modes=())
row("svd", lambda a: np.linalg.eigvalsh(a.T @ a)[::-1] ** 0.5, TALL, vectors="none")
row("slogdet", lambda a: ([-1, -1], np.log(-np.linalg.det(a))), -SYMMETRIC)
row("det", lambda a: np.vecdot(np.cross(a[:, 0], a[:, 1]), a[:, 2]), SQUARE)
for matrix in (SQUARE[0], np.array([[1.0, 2, 3], [2, 4, 6], [0, 1, 5]])):
    row("cofactors", lambda a: np.cross(a[[1, 2, 0]], a[[2, 0, 1]]), matrix)

Z, W = X + 1j * Y, real(2, 3, 3) + 1j * real(2, 3, 3)
row("complex", lambda x, y: x + 1j * y, X, Y)
row("real", lambda z: X, Z)
row("imag", lambda z: Y, Z)
row("conj", lambda z: X - 1j * Y, Z)
row("magnitude", lambda z: np.hypot(X, Y), Z)
row("convert", lambda x: x + 0j, X, dtype=np.dtype("complex128"))
row("fft", lambda z: np.fft.fft2(z, axes=(2, 1)), W, axes=(2, 1), halves=0, inverse=False)
row("fft", lambda z: np.fft.ifft(z, axis=0, norm="ortho"), Z, axes=(0,), halves=1, inverse=True)
for n in (4, 5):
    row("rfft", lambda x: np.fft.rfft2(x, norm="forward"), real(2, 3, n), axes=(1, 2), halves=2)
    row("irfft", lambda z, n=n: np.fft.irfft(z, n), Z, axes=(1,), halves=2, length=n)
row("eig", np.linalg.eig, W, vectors=True)
row("eig", np.linalg.eigvals, SQUARE, vectors=False)

row("check", lambda *_: (), np.ones(2, bool), INDEX[:, 0], error="ValueError", message="{}")
row("print", lambda _: (), real(), pieces=("", ""), specs=("",), lanes=0)


def program(function, *examples):
    return stage_closed(function, [type_of(x) for x in examples])


def both(x, y):
    return np.sin(x) * y, np.exp(x)


U, V, STEPS = real(2), real(2), real(3, 2)
BOTH = program(lambda x, y: [p.mul(p.sin(x), y), p.exp(x)], U, V)
SWAP = program(lambda x, y: [y, p.like(x, 2)], U, V)
row("call", both, U, V, callee=Executable(BOTH, "numpy", "both"))
row("checkpoint", both, U, V, body=BOTH, again=False)
row("random_word", lambda *_: [0xC4923A9C ^ 0x483DF7A0], *WORDS)
row("barrier", lambda x, y: (x, y), U, V, rare=False)
row("cond", lambda _, x, y: both(x, y), np.array(0), U, V, branches=(BOTH, SWAP))
row("cond", lambda _, x, y: (y, [2, 2]), np.array(1), U, V, branches=(BOTH, SWAP))


def scan_loop(order):
    def reference(w, a, b, xs):
        ys = np.empty_like(xs)
        for i in order:
            a, b, ys[i] = np.sin(w * b), a + xs[i], a * xs[i]
        return a, b, ys

    return reference


STEP = program(lambda w, a, b, x: [p.sin(p.mul(w, b)), p.add(a, x), p.mul(a, x)], U, U, U, U)
for order in ([0, 1, 2], [2, 1, 0]):
    loop = {"consts": 1, "carries": 2, "length": 3, "reverse": order[0] > 0}
    row("scan", scan_loop(order), real(2), U, V, STEPS, body=STEP, **loop)

LOOP = U, np.array(0), V
TEST = program(lambda w, i, x: [p.lt(i, p.like(i, 2))], *LOOP)
BODY = program(lambda w, i, x: [p.add(i, p.like(i, 1)), p.mul(w, p.sin(x))], *LOOP)
twice = lambda w, _, x: (2, w * np.sin(w * np.sin(x)))
row("while", twice, *LOOP, test=TEST, body=BODY, consts=1, modes=("forward",))

SCALED_SINE = program(lambda w, x: [p.mul(w, p.sin(x))], U, V)
SINE_RULE = program(lambda w, x, dx: [p.mul(w, p.sin(x)), p.mul(p.mul(w, p.cos(x)), dx)], U, V, V)
RULE = LazyRule("sine", "sine", lambda: SINE_RULE)
row("custom_jvp", lambda w, x: w * np.sin(x), U, V, body=SCALED_SINE, rule=RULE, consts=1)
BACKWARD = program(lambda r, ct: [p.flip(p.mul(p.sin(r), ct), axes=(0,))], U, V)
LINEAR = {"backward": BACKWARD, "residuals": 1, "name": "flipped"}
ROWS["custom_linear-0"] = Row(
    p.custom_linear, lambda r, t: np.sin(r) * t[::-1], (U, V), LINEAR, ("forward", "reverse")
)

DIVIDE = program(lambda w, b: [p.flip(p.div(b, p.exp(w)), axes=(0,))], U, V)
DIVIDE_T = program(lambda w, b: [p.div(p.flip(b, axes=(0,)), p.exp(w))], U, V)
TIMES = program(lambda w, x: [p.mul(p.flip(x, axes=(0,)), p.exp(w))], U, V)
for inverse in ((), (TIMES,)):
    MAPS = {"maps": (DIVIDE, DIVIDE, DIVIDE_T), "inverse": inverse, "consts": 1, "symmetric": False}
    row("linear_map", lambda w, b: (b / np.exp(w))[::-1], U, V, **MAPS)

for matrix in (real(3, 3), TALL):
    ORDER = np.argsort(scipy.linalg.lu(matrix, p_indices=True)[0])
    MODES = ("forward", "reverse") if len(matrix) == 3 else ()
    row("lu", lambda a, order=ORDER: (*scipy.linalg.lu_factor(a), order), matrix, modes=MODES)
row("sqrtm", lambda a: scipy.linalg.fractional_matrix_power(a, 0.5).real, SQUARE[0])
BOTH_SIDES = lambda a: np.kron(a, np.eye(3)) + np.kron(np.eye(3), a.T)
row("sylvester", lambda a, c: np.linalg.solve(BOTH_SIDES(a), c.ravel()).reshape(3, 3), *SQUARE)
