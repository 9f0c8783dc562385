"""Random programs under random stacks of transforms, which run in Nabla and in JAX alike.

`random_program(seed)` gives one. Its `args` are float64 arrays, `function(NABLA)` is the function
to call on them, and its repr shows what it does. Values stay near 1 and away from kinks, so that
any difference beyond rounding is a fault.
"""

import functools
import random
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

import nabla as nb
import nabla.numpy

SHAPE = (2, 3)
OFFSETS = np.sqrt([[0.02, 0.3, 0.11], [0.5, 0.07, 0.23]])  # keep elements from being equal
MAX_STEPS = 3


def _custom_jvp(lib, f):
    """Like f, but with 1.5 times its slope, so that a rule that gets lost is noticed."""

    def rule(primals, tangents):
        return f(*primals), 1.5 * lib.core.jvp(f, primals, tangents)[1]

    g = lib.core.custom_jvp(lambda x, y: f(x, y))
    g.defjvp(rule)
    return g


def _custom_vjp(lib, f):
    g = nb.custom_vjp(lambda x, y: f(x, y))
    g.defvjp(lambda x, y: (f(x, y), (x, y)), lambda saved, ct: nb.vjp(f, *saved)[1](1.5 * ct))
    return g


NABLA = SimpleNamespace(
    core=nb,
    xp=nabla.numpy,
    flow=nb,
    nn=nb,
    custom_vjp=_custom_vjp,
    while_loop=nb.while_loop,
    compile=functools.partial(nb.compile, backend="numpy", fullgraph=True),
    guard=lambda taken, x: x,
    conv=lambda x, w: nb.conv1d(x, w, padding="SAME"),
)


@functools.cache
def jax_library():
    """The same in JAX, with `where` guarded, and custom_vjp, branches and while respelled."""
    import jax

    def switch(index, branches, *operands):
        """JAX cannot transpose its own, when it is batched and inside a custom rule."""
        results = [branch(*operands) for branch in branches]
        return jax.tree.map(lambda *xs: jax.numpy.stack(xs)[index], *results)

    def cond(taken, yes, no, *operands):
        return switch(taken.astype(int), [no, yes], *operands)

    def while_loop(test, body, carry, max_steps):
        step = lambda _, carry: cond(test(carry), body, lambda c: c, carry)
        return jax.lax.fori_loop(0, MAX_STEPS, step, carry)

    def conv(x, w):
        layouts = ("NWC", "WIO", "NWC")
        return jax.lax.conv_general_dilated(x[None], w, (1,), "SAME", None, None, layouts)[0]

    return SimpleNamespace(
        core=jax,
        xp=jax.numpy,
        flow=SimpleNamespace(
            cond=cond, switch=switch, scan=jax.lax.scan, stop_gradient=jax.lax.stop_gradient
        ),
        nn=jax.nn,
        custom_vjp=_custom_jvp,
        while_loop=while_loop,
        compile=lambda f: f,
        guard=lambda taken, x: jax.numpy.where(taken, x, 1.0),
        conv=conv,
    )


def _definite(xp, x):
    return x @ x.T + np.diag([1.0, 4.0])


def _partial_function(lib, xp, x, y):
    """The branch that is not taken is NaN."""
    safe = lib.guard(x > 0.17, x)
    return xp.where(x > 0.17, xp.sin(xp.sqrt(safe) * y + xp.log(safe)), y)


# Each takes a library, its array functions, and two arrays of SHAPE, and gives a third.
OPERATIONS = {
    "add": lambda lib, xp, x, y: (x + y) / 2,
    "subtract": lambda lib, xp, x, y: 0.3 - x + y[0],
    "multiply": lambda lib, xp, x, y: xp.tanh(x * y),
    "divide": lambda lib, xp, x, y: x / (1 + y * y),
    "power": lambda lib, xp, x, y: (1.5 + xp.sin(x)) ** xp.cos(y),
    "cube": lambda lib, xp, x, y: xp.sin(x) ** 3 - y,
    "exp": lambda lib, xp, x, y: xp.exp(-x * x) + xp.log1p(y * y),
    "atan2": lambda lib, xp, x, y: xp.atan2(x, 2 + xp.sin(y)),
    "logaddexp": lambda lib, xp, x, y: xp.logaddexp(x, y) - 1,
    "constant": lambda lib, xp, x, y: xp.zeros_like(x) + OFFSETS,
    "stop_gradient": lambda lib, xp, x, y: xp.sin(x * lib.flow.stop_gradient(y)),
    "maximum": lambda lib, xp, x, y: xp.maximum(x, y + OFFSETS),
    "abs": lambda lib, xp, x, y: xp.abs(x - OFFSETS / 3) - lib.nn.relu(y + OFFSETS / 7),
    "clip": lambda lib, xp, x, y: xp.clip(x, -0.41, 0.63) * y,
    "where": lambda lib, xp, x, y: xp.where(x > 0.17, xp.sqrt(1 + y * y), x),
    "where with NaN": _partial_function,
    "softmax": lambda lib, xp, x, y: lib.nn.softmax(x, axis=0) * lib.nn.sigmoid(y),
    "logsumexp": lambda lib, xp, x, y: lib.nn.logsumexp(x, axis=1, keepdims=True) - y,
    "sum": lambda lib, xp, x, y: xp.sin(x.sum(0) + y.mean()) * y,
    "max": lambda lib, xp, x, y: xp.max(x + OFFSETS, axis=1, keepdims=True) - y,
    "prod": lambda lib, xp, x, y: xp.prod(xp.sin(x), axis=0) + y,
    "var": lambda lib, xp, x, y: x / xp.sqrt(1 + xp.var(y, axis=1, keepdims=True)),
    "cumsum": lambda lib, xp, x, y: xp.cumsum(x, axis=1) / 2 + xp.cumprod(xp.cos(y), axis=1),
    "sort": lambda lib, xp, x, y: xp.sort(x + OFFSETS, axis=1),
    "matmul": lambda lib, xp, x, y: xp.tanh(x @ y.T) @ x / 2,
    "einsum": lambda lib, xp, x, y: xp.sin(xp.einsum("ij,ik,lj->lk", x, y, y) / 4),
    "outer": lambda lib, xp, x, y: xp.sin(xp.outer(x[:, 1], y[-1])),
    "reshape": lambda lib, xp, x, y: x.T.reshape(SHAPE) - y[::-1, ::-1],
    "concatenate": lambda lib, xp, x, y: xp.concatenate([x, y], axis=1)[:, 1::2],
    "stack": lambda lib, xp, x, y: xp.stack([x[1], xp.roll(y[0], 1)]),
    "pad": lambda lib, xp, x, y: xp.pad(x[:, :2], ((0, 0), (1, 0)), mode="edge") * xp.cos(y),
    "tril": lambda lib, xp, x, y: xp.tril(x) + xp.triu(y, 1),
    "take": lambda lib, xp, x, y: x[:, np.array([2, 2, 0])] + y[np.array([1, 0]), :1],
    "argmax": lambda lib, xp, x, y: x[xp.argmax(y + OFFSETS, axis=0), np.arange(3)] - y,
    "at set": lambda lib, xp, x, y: x.at[:, xp.argmin(y[0] + OFFSETS[0])].set(y[:, 0]),
    "at add": lambda lib, xp, x, y: x.at[np.array([1, 1])].add(y / 2),
    "conv": lambda lib, xp, x, y: xp.tanh(lib.conv(x.T, xp.stack([y[:, :2], y[:, 1:]])).T),
    "norm": lambda lib, xp, x, y: x / xp.linalg.norm(y * y + OFFSETS + 0.5, axis=0),
    "solve": lambda lib, xp, x, y: xp.linalg.solve(_definite(xp, x), y),
    "cholesky": lambda lib, xp, x, y: xp.tanh(xp.linalg.cholesky(_definite(xp, x)) @ y),
    "slogdet": lambda lib, xp, x, y: y / xp.linalg.slogdet(_definite(xp, x))[1],
}


def _cond(lib, f, x, y, reverse):
    return lib.flow.cond(x[0, 1] > y[1, 2] + 0.13, f, lambda x, y: y, x, y)


def _switch(lib, f, x, y, reverse):
    branches = [f, lambda a, b: f(b, x), lambda a, b: lib.xp.ones_like(a)]
    return lib.flow.switch(lib.xp.argmax(y[0] + OFFSETS[0]), branches, x, y)


def _scan(lib, f, x, y, reverse, backwards=False):
    step = lambda carry, row: ((carry[1], f(carry[0], carry[1] * row)), carry[0][0] + row)
    start = x, lib.xp.ones_like(x)
    (a, b), rows = lib.flow.scan(step, start, lib.xp.sin(y), reverse=backwards)
    return (a + b + rows) / 3


def _while_loop(lib, f, x, y, reverse):
    steps = 1 + lib.xp.argmax(y[1] + OFFSETS[1])
    body = lambda carry: (carry[0] + 1, f(carry[1], y))
    return lib.while_loop(
        lambda carry: carry[0] < steps,
        body,
        (0 * steps, x),
        max_steps=MAX_STEPS if reverse else None,
    )[1]


# Each also takes a function of two arrays, and whether reverse mode will pass through.
CONSTRUCTS = {
    "cond": _cond,
    "switch": _switch,
    "scan": _scan,
    "scan backwards": functools.partial(_scan, backwards=True),
    "while_loop": _while_loop,
    "checkpoint": lambda lib, f, x, y, _: lib.core.checkpoint(f)(x, y),
    "compile": lambda lib, f, x, y, _: lib.compile(f)(x, y),
    "custom_jvp": lambda lib, f, x, y, _: _custom_jvp(lib, f)(x, y),
    "custom_vjp": lambda lib, f, x, y, _: lib.custom_vjp(lib, f)(x, y),
}


def _random_steps(rng, count, known, depth):
    """Steps (name, two earlier values counted from the latest, body); a body sees outer values."""
    steps = []
    for _ in range(count):
        picks = 1 if steps else rng.choice([1, 2]), rng.randint(1, known)
        name, body = rng.choice(list(OPERATIONS)), ()
        if depth and rng.random() < 0.4:
            name = rng.choice(list(CONSTRUCTS))
            visible = 2 if name.startswith("custom") else known + 2
            body = _random_steps(rng, rng.randint(1, 2), visible, depth - 1)
        steps.append((name, *rng.sample(picks, 2), body))
        known += 1
    return tuple(steps)


def _run(lib, steps, reverse, *values):
    for name, i, j, body in steps:
        x, y = values[-i], values[-j]
        if body:
            inner = reverse or name == "custom_vjp"
            f = functools.partial(_run, lib, body, inner, *values)
            values += (CONSTRUCTS[name](lib, f, x, y, reverse),)
        else:
            values += (OPERATIONS[name](lib, lib.xp, x, y),)
    return values[-1]


def _transformed(lib, f, name, option):
    """Another function of two arrays that gives one."""
    if name == "compile":
        return lib.compile(f)
    if name == "vmap":
        return lib.core.vmap(f, *option)
    if name == "jvp":
        return lambda x, y: lib.core.jvp(f, (x, y), (lib.xp.cos(x), lib.xp.sin(y)))[1]
    if name == "grad":
        return lib.core.grad(lambda x, y: lib.xp.sin(f(x, y)).sum(), option)
    return getattr(lib.core, name)(f, option)


class RandomProgram(NamedTuple):
    seed: int
    steps: tuple
    transforms: tuple  # from the inside out
    shapes: tuple

    @property
    def args(self):
        rng = np.random.default_rng(self.seed)
        return [rng.uniform(-1, 1, shape) for shape in self.shapes]

    def function(self, lib):
        reverse = any(name in ("grad", "jacrev") for name, _ in self.transforms)
        f = lambda x, y: _run(lib, self.steps, reverse, x, y)
        for name, option in self.transforms:
            f = _transformed(lib, f, name, option)
        return lambda x, y: f(lib.xp.asarray(x), lib.xp.asarray(y))


def random_program(seed):
    rng = random.Random(seed)
    steps, shapes, transforms = _random_steps(rng, rng.randint(2, 4), 2, 2), [SHAPE, SHAPE], []
    names = rng.sample(["grad", "grad", "jvp", "jacfwd", "jacrev"], rng.choice([0, 1, 1, 2, 2]))
    names += rng.sample(["vmap", "vmap", "compile"], rng.randint(0, 2))
    rng.shuffle(names)
    for name in names:
        option = rng.randrange(2)
        if name == "vmap":
            axes = [rng.randint(0, len(shape)) for shape in shapes]
            axes[option] = rng.choice([axes[option], None])
            shapes = [s if a is None else (*s[:a], 2, *s[a:]) for s, a in zip(shapes, axes)]
            option = tuple(axes), rng.choice([0, -1])
        transforms.append((name, option))
    return RandomProgram(seed, steps, tuple(transforms), tuple(shapes))
