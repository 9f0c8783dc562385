"""What Nabla itself costs: import, eager ops, eager gradients, compiled calls and long Programs.

Run `python -m benchmarks.overhead`.
"""

import subprocess
import sys
import time
import timeit
import tracemalloc

import numpy as np

import nabla as nb


def best(*calls, number=2000, rounds=15):
    """The least microseconds for each call, over alternating rounds."""
    times = [[timeit.timeit(call, number=number) for call in calls] for _ in range(rounds)]
    return np.min(times, axis=0) / number * 1e6


def importing():
    code = "import time; t = time.perf_counter(); import {}; print(time.perf_counter() - t)"
    ours, numpy = (
        min(
            float(subprocess.check_output([sys.executable, "-c", code.format(m)])) for _ in range(5)
        )
        for m in ("nabla", "numpy")
    )
    yield "`import nabla`", f"{ours:.2f} s", f"`import numpy`: {numpy:.2f} s"


def eager_ops():
    a = np.ones((4, 4), np.float32)
    x = nb.asarray(a)
    for text in ["x + x", "x * 2.0", "lib.sin(x)", "x @ x", "x.sum()", "x.reshape(16)", "x[1:]"]:
        calls = (eval(f"lambda: {text}", {"x": v, "lib": lib}) for v, lib in [(x, nb), (a, np)])
        ours, numpy = best(*calls)
        yield (
            f"eager `{text.removeprefix('lib.')}`, 4 by 4",
            f"{ours:.1f} µs",
            f"NumPy: {numpy:.1f} µs",
        )


def eager_gradient():
    import jax

    rng = np.random.default_rng(0)
    sizes = [(4, 16), (16, 16), (16, 1)]
    data = (
        [(rng.normal(size=s), np.zeros(s[1])) for s in sizes],
        rng.normal(size=(8, 4)),
        np.ones((8, 1)),
    )

    def contender(lib, xp):
        def loss(params, x, y):
            for w, b in params[:-1]:
                x = xp.tanh(x @ w + b)
            return xp.mean((x @ params[-1][0] + params[-1][1] - y) ** 2)

        args, step = (
            nb.tree_map(lambda v: xp.asarray(v.astype("f")), data),
            lib.value_and_grad(loss),
        )
        return lambda: float(step(*args)[0])

    ours, theirs = best(contender(nb, nb), contender(jax, jax.numpy), number=20)
    yield (
        "eager `value_and_grad`, MLP 4-16-16-1",
        f"{ours:.0f} µs",
        f"JAX: {theirs / ours:.1f} times as long",
    )


def compiled_calls():
    def beyond_backend(leaves):
        f, xs = (
            nb.compile(lambda xs: xs, backend="numpy"),
            [nb.asarray(np.ones(2)) for _ in range(leaves)],
        )
        f(xs)
        run, raw = f._entries[0].executable.run, [np.asarray(x) for x in xs]
        whole, backend = best(lambda: f(xs), lambda: run(*raw), number=500)
        return whole - backend

    one, many = beyond_backend(1), beyond_backend(101)
    yield "compiled call, beyond the backend", f"{one:.1f} µs", ""
    yield "each further leaf, in and out", f"{(many - one) / 100:.2f} µs", ""

    step, x = nb.compile(lambda x, i: x * 0.5 + 1 / (i + 1), backend="numpy"), nb.ones(4)
    blocks = []
    for calls in (1000, 1_000_000):
        for i in range(calls):
            x = step(x, i)
        blocks.append(sys.getallocatedblocks())
    yield (
        "objects gained over a million calls",
        f"{blocks[1] - blocks[0]}",
        f"traces: {step.stats.misses}",
    )


def long_programs():
    def first_call(equations):
        def chain(x):
            for _ in range(equations // 3):
                x = nb.sin(x)
            return x

        start = time.perf_counter()
        nb.compile(nb.grad(chain), backend="numpy")(1.0)
        return time.perf_counter() - start

    short, long = first_call(10_000), first_call(100_000)
    yield "first call, 100,000 equations", f"{long:.1f} s", f"10,000 equations: {short:.2f} s"


def checkpointing():
    def block(x):
        for _ in range(16):
            x = nb.sin(x)
        return x

    def loss(x, block):
        for _ in range(16):
            x = block(x)
        return x.sum()

    x, peaks = nb.asarray(np.ones(250_000, np.float32)), []
    for body in (block, nb.checkpoint(block)):
        tracemalloc.start()
        nb.compile(nb.grad(loss), backend="numpy")(x, body)
        peaks.append(tracemalloc.get_traced_memory()[1] / 1e6)
        tracemalloc.stop()
    yield (
        "peak memory with `checkpoint`, 16 blocks of 16 layers",
        f"{peaks[1]:.0f} MB",
        f"without: {peaks[0]:.0f} MB",
    )


if __name__ == "__main__":
    print("| What | Nabla | Beside it |\n|---|---|---|")
    for measure in (
        importing,
        eager_ops,
        compiled_calls,
        long_programs,
        checkpointing,
        eager_gradient,
    ):
        for row in measure():
            print(f"| {' | '.join(row)} |", flush=True)
