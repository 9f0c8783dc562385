"""Complex values under the transforms, in files and in print."""

import json
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors import safe_open

import nabla as nb
import nabla.numpy as xp

Z = np.array([1 + 2j, -0.5 + 0.25j, 3j])


def test_a_gradient_follows_jax():
    assert_allclose(nb.grad(lambda z: (abs(z) ** 2).sum())(Z), 2 * Z.conj())
    assert nb.grad(lambda z: z.real + 3 * z.imag)(1j).item() == 1 - 3j
    assert nb.grad(abs)(0j).item() == 0
    slope = nb.grad(lambda x: xp.exp(1j * x).imag)(0.5)
    assert slope.dtype == xp.float32 and slope.item() == pytest.approx(np.cos(0.5))
    assert_allclose(nb.vjp(lambda z: z * 2j, Z)[1](Z)[0], Z * 2j)
    assert_allclose(nb.linear_transpose(xp.fft.fft, Z)(Z)[0], np.fft.fft(Z))


@pytest.mark.parametrize("wrap", [lambda f: f, nb.jit])
def test_holomorphic_derivatives(wrap):
    z = np.linspace(1j, 2, 40)  # long enough for `compile` to look for a sparse pattern
    total = lambda z: (z**3).sum()
    assert_allclose(wrap(nb.grad(total, holomorphic=True))(z), 3 * z**2)
    assert_allclose(wrap(nb.hessian(total, holomorphic=True))(z), np.diag(6 * z))
    for jacobian in (nb.jacfwd, nb.jacrev):
        assert_allclose(wrap(jacobian(xp.sin, holomorphic=True))(z), np.diag(np.cos(z)))
    x = z.real + 1
    assert_allclose(wrap(nb.jacfwd(lambda x: x**2 * 1j))(x), np.diag(2j * x))
    assert_allclose(wrap(nb.jacrev(xp.imag))(z), -1j * np.eye(40))
    power = lambda x: (abs(xp.fft.fft(x)) ** 2).sum()
    assert_allclose(wrap(nb.hessian(power))(x), 80 * np.eye(40), atol=1e-9)
    assert_allclose(wrap(nb.jacfwd(lambda x: (x * (2 + 3j)).imag))(x), 3 * np.eye(40))


def test_real_tools_see_through_complex_values():
    x, wave = np.array([0.3, 0.7]), lambda x: xp.exp(1j * x * x).prod() + x[0]
    for f in (wave, lambda x: abs(wave(x))):
        assert_allclose(nb.laplacian(f)(x), xp.trace(nb.jacfwd(nb.jacfwd(f))(x)))
    f = lambda x: xp.fft.irfft(xp.fft.rfft(x) * 1j, 3) + xp.exp(1j * x).imag
    assert_allclose(nb.sparse_jacobian(f)(Z.real) @ np.eye(3), nb.jacfwd(f)(Z.real))


def test_allow_int():
    assert nb.grad(lambda n: n * 2.0, allow_int=True)(3) is None
    for jacobian in (nb.jacfwd, nb.jacrev, nb.hessian):
        assert jacobian(lambda n: n * 2.0, allow_int=True)(3) is None


REFUSED = {
    "nb.grad(xp.sin)(1j)": "holomorphic=True",
    "nb.grad(abs, holomorphic=True)(1j)": "each output must be complex",
    "nb.grad(lambda x: x * 1j, holomorphic=True)(1.0)": "each input must be complex",
    "nb.jacfwd(xp.sin)(z)": "an input is complex128",
    "nb.jacrev(xp.sin)(z)": "an output is complex128",
    "nb.jacfwd(abs, holomorphic=True)(z)": "each output must be complex",
    "nb.hessian(lambda z: abs(z).sum())(z)": "an input is complex128",
    "nb.jvp(xp.sin, (1.0,), (1j,))": "should be f32",
    "nb.laplacian(xp.sum)(z)": "does not take complex128",
    "nb.sparse_jacobian(lambda x: x * 1j)(z.real)": "does not take complex128",
    "nb.hessian_diagonal(lambda z: abs(z).sum())(z)": "does not take complex128",
    "nb.hessian_operator(lambda z: abs(z).sum())(z)": "does not take complex128",
    "nb.gauss_newton_operator(lambda x: x * 1j)(z.real)": "does not take complex128",
    "nb.conjugate_gradient(lambda v: v, z)": "does not take complex128",
    "nb.conjugate_gradient(xp.diag(z), z.real)": "c128|complex128",
    "nb.lanczos(lambda v: v, z, 2)": "does not take complex128",
    "nb.nn.optim.adamw_init({'z': z})": "is complex128",
    "nb.optax.sgd(0.1).update(z, nb.optax.sgd(0.1).init(z.real))": "is complex128",
    "nb.optax.l2_loss(z)": "must be floats",
    "nb.nn.functional.mse_loss(z, z)": "complex128",
    "(z.copy().requires_grad_().sum()).backward()": "needs a gradient",
    "z.real.at[0].set(1j)": "no imaginary part",
    "z.real.at[0].set(np.complex64(1j))": "no imaginary part",
    "nb.jit(lambda c: xp.full(2, c, xp.float32))(1j)": "no imaginary part",
    "xp.asarray(Z, xp.float32)": "no imaginary part",
    "xp.sum(z, dtype=float)": "no imaginary part",
    "float(z[0])": "does not take complex128",
    "xp.arange(2j)": "does not take complex",
    "xp.fft.rfft(z)": "rfft does not take complex128",
    "nb.random.uniform(nb.random.key(0), dtype=complex)": "must be a float",
    "nb.randn_like(z)": "draws real numbers",
    "nb.max_pool1d(z[:, None], kernel_size=2)": "complex128",
    "z.at[0].set(1, unique=True)": "no keyword 'unique'",
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_assumes_real_values_refuses(case):
    with pytest.raises(TypeError, match=REFUSED[case]):
        eval(case, globals() | {"z": nb.asarray(Z)})


def test_promotion():
    f32, f64 = xp.ones(2), xp.ones(2, "float64")
    narrow = [f32 * 1j, f32.astype("bfloat16") + 1j, xp.arange(2) * 1j, xp.asarray([1, 2j])]
    assert {x.dtype for x in [*narrow, xp.fft.fft(xp.arange(2))]} == {nb.DType.complex64}
    with nb.default_dtype("float64"):
        wide = [f64 * 1j, f64 * narrow[0], xp.asarray(1j), xp.zeros(2, complex)]
    assert {x.dtype for x in wide} == {nb.DType.complex128}
    assert xp.isdtype(xp.complex64, "complex floating") and xp.finfo(xp.complex64).bits == 32


def test_a_python_complex_is_a_run_time_argument():
    f = nb.compile(lambda x, c: x * (c * 2 + 1j), fullgraph=True)
    for c in (1j, 2 - 1j):
        assert_allclose(f(Z.real, c), Z.real * (c * 2 + 1j))
    assert f.stats.misses == 1
    root = nb.compile(lambda c: xp.sqrt(c), static_argnums=0)
    assert [root(complex(-4, zero)).item() for zero in (0.0, -0.0)] == [2j, -2j]


def test_control_flow_custom_rules_and_checkpoint():
    @nb.custom_vjp
    def square(z):
        return z * z

    square.defvjp(lambda z: (z * z, z), lambda z, ct: (2 * z * ct,))

    @nb.custom_jvp
    def cube(z):
        return z**3

    cube.defjvp(lambda zs, dzs: (cube(*zs), 3 * zs[0] ** 2 * dzs[0]))

    def f(z):
        total, _ = nb.scan(lambda c, x: (c / 2 + cube(x).conj(), None), 0.0, z)
        total = nb.while_loop(lambda w: abs(w) > 2, lambda w: w * z[1], total, max_steps=8)
        return nb.cond(z[0].real > 0, nb.checkpoint(square), xp.exp, total)

    nb.testing.check_grads(f, [Z], order=1, modes=["rev"])
    nb.testing.check_grads(lambda z: abs(cube(z)), [Z])
    cube.defjvp(lambda zs, dzs: (cube(*zs), 3 * zs[0] ** 2 * dzs[0].conj()))
    with pytest.raises(AssertionError):
        nb.testing.check_grads(cube, [Z], order=1)


def test_the_tape_and_clipping():
    z = nb.asarray(Z).requires_grad_()
    (abs(xp.fft.fft(z)) ** 2).sum().backward()
    assert_allclose(z.grad, 6 * Z.conj())
    clipped = nb.clipped_grad(lambda w, x: (w * x).real.sum(), 1.0)(Z, Z[None])
    assert_allclose(clipped, Z / np.linalg.norm(Z))
    vector, undo = nb.flatten_util.ravel_pytree([Z.real, Z])
    assert [x.dtype.kind for x in undo(vector)] == ["f", "c"]


def test_a_large_batch_is_summed_in_blocks():
    z = np.full((1 << 15, 32), 0.1 + 0.3j, np.complex64)
    found = nb.jit(lambda z: (xp.exp(z) * z + z).sum(0))(z)
    assert_allclose(found, len(z) * (np.exp(z[0]) * z[0] + z[0]), 1e-5)
    assert_allclose(xp.cumsum(z[:, 0])[-1], len(z) * z[0, 0], 1e-6)


def test_files(tmp_path):
    path = tmp_path / "file"
    f = lambda z, c: xp.linalg.eigvals(xp.diag(xp.fft.fft(z))) * (c + 1j)
    nb.export(f, Z, 1j).save(path)
    assert_allclose(nb.load(path)(Z * 2, 3 - 1j), f(Z * 2, 3 - 1j))
    assert_allclose(nb.load(path)(Z, 2), f(Z, 2))

    tree = {"a": nb.asarray(Z), "b": Z.astype("complex64")[::2], "c": 0.1 - 2j, "d": Z[0]}
    nb.save_checkpoint(path, tree)
    for loaded in nb.load_checkpoint(path), nb.load_checkpoint(path, tree):
        for key, x in tree.items():
            assert type(loaded[key]) is type(x)
            assert_array_equal(loaded[key], x, strict=True)
    for leaf, version in (Z, 2), (Z.real, 1):
        nb.save_checkpoint(path, [leaf])
        with safe_open(path, "numpy") as file:
            entry = json.loads(file.metadata()["nabla.checkpoint"])
        assert (entry["version"], "complex" in entry["contents"]) == (version, version == 2)
    assert_array_equal(pickle.loads(pickle.dumps(tree["a"])), Z, strict=True)


@pytest.mark.filterwarnings("error")
def test_printing():
    z = xp.asarray([1 / 3 + 2j])
    assert repr(z) == "Tensor([0.3333+2.j] : c64[1])" and complex(z[0]).imag == 2
    with xp.printoptions(precision=1):
        assert repr(z) == "Tensor([0.3+2.j] : c64[1])" and str(np.array([1 / 3])) == "[0.3]"
    assert "0.3333" in repr(z) and "0.33333" in str(np.array([1 / 3]))
    page = nb.show({"many": Z, "one": z[0]})._repr_html_()
    assert "imaginary part" in page and "0.3333+2j" in page
