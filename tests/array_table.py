"""Expressions that mean the same with `xp` as NumPy (with SciPy) and as nabla.numpy."""

import types

import numpy as np
import scipy.special as sp


def inputs(seed, dtype="float64"):
    rng = np.random.default_rng(seed)
    shapes = {"a": (3, 4), "b": (3, 4), "v": 4, "w": 4, "m": (4, 4), "t": (2, 3, 4), "s": ()}
    floats = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    floats["u"] = rng.uniform(0.1, 0.9, (3, 4))
    floats["z"] = rng.normal(size=(3, 4)) * [1, 0, 1, 0]
    floats["n"] = rng.permutation([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.5, -2.5, 8.0])
    mask = rng.random((3, 4)) < 0.5
    mask[:, :2] = True
    return {name: np.asarray(x, dtype) for name, x in floats.items()} | {
        "i": rng.integers(-9, 9, (3, 4)),
        "j": rng.integers(1, 4, (3, 4)),
        "k": rng.integers(-3, 3, 3),
        "q": mask,
    }


def updated(x, key, values, op):
    if not isinstance(x, np.ndarray):
        return getattr(x.at[key], op)(values)
    x = x.copy()
    if op == "set":
        x[key] = values
    else:
        getattr(np, {"min": "minimum", "max": "maximum"}.get(op, op)).at(x, key, values)
    return x


def _segments(op, start):
    return lambda x, ids, n: updated(np.full((n, *x.shape[1:]), start, x.dtype), ids, x, op)


def _top_k(x, k):
    order = np.argsort(-x, -1, kind="stable")[..., :k]
    return np.take_along_axis(x, order, -1), order


REFERENCE = types.SimpleNamespace(**vars(np))
vars(REFERENCE).update(
    {name: getattr(sp, name) for name in "erf erfc erfinv digamma logsumexp xlogy".split()},
    lgamma=sp.gammaln,
    sigmoid=sp.expit,
    log_sigmoid=sp.log_expit,
    softmax=lambda x, axis=-1: sp.softmax(x, axis),
    log_softmax=lambda x, axis=-1: sp.log_softmax(x, axis),
    softplus=lambda x: np.logaddexp(x, 0),
    relu=lambda x: np.maximum(x, 0),
    rsqrt=lambda x: x**-0.5,
    silu=lambda x: x * sp.expit(x),
    gelu=lambda x: x * sp.ndtr(x),
    top_k=_top_k,
    one_hot=lambda x, n: np.eye(n)[x],
    segment_sum=_segments("add", 0),
    segment_max=_segments("max", -np.inf),
    segment_min=_segments("min", np.inf),
)


def _each(template, names):
    return [template.replace("@@", name) for name in names.split()]


def _listed(text):
    return [case.strip() for line in text.strip().splitlines() for case in line.split(";")]


# These are differentiated as well.
SMOOTH = [
    *_each("xp.@@(a)", "abs negative positive square exp exp2 expm1 sin cos atan sinh cosh tanh"),
    *_each("xp.@@(a)", "asinh deg2rad rad2deg sigmoid erf erfc relu softplus log_sigmoid silu"),
    *_each("xp.@@(a)", "gelu softmax log_softmax logsumexp sinc ravel flip fliplr flipud sort"),
    *_each("xp.@@(a)", "diff tril triu diag trace median cov corrcoef cumsum cumprod trapezoid"),
    *_each("xp.@@(u)", "sqrt rsqrt reciprocal log log1p log2 log10 tan asin acos atanh erfinv"),
    *_each("xp.@@(u)", "lgamma digamma"),
    *_each("xp.@@(a, v)", "add subtract multiply maximum minimum logaddexp atan2 hypot copysign"),
    *_each("xp.@@(a, v)", "fmax fmin dot inner outer vecdot kron matmul append"),
    *_each("xp.@@(a, u)", "divide remainder fmod xlogy vdot"),
    *_each("xp.@@(t, (0, 2), keepdims=True)", "sum prod mean var std max min ptp median"),
    *_each("xp.@@(a, 1, where=q)", "sum prod mean var std"),
    *_each("xp.@@([a, b, a])", "stack concatenate hstack vstack dstack column_stack"),
    *_each("xp.@@([v, w])", "hstack vstack dstack column_stack"),
    *_each("xp.@@(v)", "atleast_1d atleast_2d atleast_3d diag cumulative_sum"),
    *_each("xp.pad(a, ((1, 2), (2, 0)), '@@')", "constant edge reflect symmetric wrap mean"),
    *_each("xp.pad(a, (2, 1), '@@')", "maximum minimum median linear_ramp"),
    *_each("xp.pad(v, (9, 4), '@@')", "reflect symmetric wrap"),
    *_each("xp.convolve(a[0, :2], v, '@@') + xp.correlate(a[0, :2], v, '@@')", "full same valid"),
    *_each("xp.quantile(a, 0.4, 1, method='@@')", "lower higher nearest midpoint"),
    *_each("updated(a, S[k, 1:], b[:, 1:], '@@')", "set add subtract multiply divide min max"),
    *_each("updated(a, S[::-2, 1], v[:2], '@@')", "set add multiply min max"),
    *_each("updated(a, q, s, '@@')", "set add multiply max"),
    *_each("xp.@@(a, j[:, 0], 4)[j[:, 0]]", "segment_sum segment_max segment_min"),
    *_listed("""
        u ** a; a ** 3; u ** -2; u ** 0.5; 2.0 ** a; u ** 1.7; xp.acosh(u + 1); xp.cbrt(-u)
        2 - a / 3 * b; xp.where(q, a, v); xp.where(a > 0, a, 0); xp.clip(a, -0.5, u); xp.sinc(z)
        xp.select([q, a > 0], [a, b], 2); xp.nan_to_num(a); xp.softmax(t, (0, 1)); xp.prod(z, 1)
        xp.logsumexp(a, 1, u, True); xp.cumprod(z, 1); xp.cumsum(t, -2); xp.var(a, 0, ddof=1)
        xp.std(a, correction=1); xp.max(a, 1, where=q, initial=-1); xp.sum(a[:0], 0); a.sum(())
        xp.cumulative_prod(a, axis=1, include_initial=True); xp.diff(a, 2, 0, prepend=s)
        xp.average(a, 1, u[0]); xp.polyval(v, a); xp.trapezoid(a, v); xp.cov(a, b, rowvar=False)
        xp.quantile(t, [0.1, 0.75], 1, keepdims=True); xp.percentile(a, q=30); xp.top_k(a, 2)
        xp.sort(t, 1); xp.sort(a, None); xp.interp(a, xp.cumsum(u[0]) - 1, v)
        xp.interp(a, u[0], v, period=2.0); xp.interp(a, xp.sort(w), v, -1.0, s)
        xp.linspace(s, v, 5, axis=1); xp.linspace(s, 2, 4, endpoint=False); xp.logspace(s, 1, 3)
        xp.reshape(t, (4, -1)); xp.transpose(t); xp.permute_dims(t, (1, 2, 0)); t.mT; a.T
        xp.swapaxes(t, 0, -1); xp.moveaxis(t, (0, 1), (-1, 0)); xp.expand_dims(a, (0, -1))
        xp.squeeze(t[:1, :, :1]); xp.broadcast_to(a[:, :1], (2, 3, 5)); xp.broadcast_arrays(a, v)
        xp.meshgrid(v, a[:, 0]); xp.block([[a, b], [m, m]]); xp.concat([a, v], axis=None)
        xp.split(a, 2, 1); xp.split(v, [1, 3]); xp.array_split(v, 3); xp.unstack(t, axis=1)
        xp.tile(a, reps=(2, 1, 2)); xp.repeat(a, 2, 1); xp.repeat(v, [1, 0, 2, 3]); xp.roll(a, 5)
        xp.roll(t, (1, -6), (1, 2)); xp.roll(v, k[0]); xp.pad(a, 1, constant_values=(2, 3))
        xp.diag(v, -2); xp.diagonal(t, 1, 2, 1); xp.trace(m, -1); xp.triu(t, 1); xp.full((2, 4), v)
        xp.asarray([v, w]); xp.delete(a, [0, 2], 1); t @ m; v @ w; t @ t.mT; xp.dot(t, m)
        xp.tensordot(t, a); xp.tensordot(t, m, ([2], [1])); xp.cross(a[:, :3], v[1:])
        xp.einsum('ij,kj->ki', a, b); xp.einsum('ii', m); xp.einsum('...j,jk,k', t, m, v)
        xp.einsum('ii,i,ai->ia', m, v, a); xp.einsum(a, [0, 1], v, [1], [1, 0])
        a[1]; a[::-1, 1::2]; t[None, ..., -1]; a[k]; a[:, k]; t[1, :, k]; t[:, k[:, None], j]
        a[k[0]]; a[[0, 0, 2], [1, 1, 3]]; v[np.array([True, False, True, True])]; a[2:2]
        xp.take(a, indices=j, axis=1); xp.take(a, i, mode='wrap'); xp.take(v, i, mode='clip')
        xp.take_along_axis(a, j[:, :2], 1); xp.take_along_axis(a, k[None, :1], 0)
        updated(t, S[k[:2] % 2, :, 1], a[:2, :3], 'add'); updated(t, S[:, q], v[:2, None], 'set')
        xp.real(a); xp.imag(a); xp.conj(a); a.conj() + a.real + a.imag; xp.angle(a, True)
        xp.gradient(a); xp.gradient(a, xp.cumsum(u[0]), axis=1, edge_order=2); xp.r_[v, 0:2, s]
        xp.polyfit(v, a.T, 2); xp.polyfit(v, w, 1, w=u[0], cov=True); xp.add.reduce(t)
        xp.multiply.outer(v, a); xp.maximum.accumulate(a, 1); xp.add.accumulate(a)
        updated(u, S[k], b[0], 'power'); xp.piecewise(a, [q, a > 0], [xp.sin, 2, xp.exp])
        xp.vectorize(xp.dot, signature='(m,n),(n)->(m)')(t[:, None], a)
        xp.vectorize(lambda x, y: (x * y, x))(a[:, :1], v); xp.linalg.multi_dot([v, m, a.T, b])
        xp.linalg.cond(a); xp.linalg.cond(m, 1); xp.histogram(u, 3, (0, 1), weights=a)[0]
        xp.fft.irfft(a, 5, 0); xp.fft.hfft(a, norm='ortho'); xp.fft.irfft2(t); xp.fft.fftshift(t)
        xp.fft.irfftn(t, (3, 2), (2, 0), 'forward'); xp.fft.ifftshift(a, 0)
    """),
]

# These have no slope, or meet values at which there is none.
ROUGH = [
    *_each("xp.@@(n)", "isnan isinf isfinite isposinf isneginf sign floor ceil trunc rint round"),
    *_each("xp.@@(n)", "nan_to_num sort logical_not abs log2 nanmax nanmin max argmax cbrt"),
    *_each("xp.@@(n[:, None], n)", "equal not_equal less less_equal greater greater_equal isclose"),
    *_each("xp.@@(n[:, None], n)", "hypot fmax fmin heaviside logical_and logical_or logical_xor"),
    *_each("xp.@@(xp.where(q, a, np.nan), 1)", "nansum nanmean nanvar nanstd"),
    *_each("xp.@@(i, j)", "bitwise_and bitwise_or bitwise_xor left_shift right_shift floor_divide"),
    *_each("xp.@@(i, j)", "remainder fmod power divide divmod isin array_equal allclose maximum"),
    *_each("xp.@@(i, 1)", "sum prod mean var max argmax argmin any all count_nonzero cumsum"),
    *_each("xp.@@(q)", "sum any all invert cumsum diff max zeros_like ones_like argmin"),
    *_listed("""
        xp.signbit(xp.nan_to_num(n)); xp.round(a * 10, 1); xp.round(i * 7, -1); i ** 3; 2 ** j
        q + q; q @ q.T; i @ j.T; xp.einsum('ij,kj', q, q); xp.nextafter(a, b); a // u
        xp.argsort(i, stable=True); xp.top_k(i, 3); xp.one_hot(j, 4); xp.unravel_index(j, (2, 3))
        xp.searchsorted(xp.sort(n), n); xp.searchsorted(xp.sort(n), n, 'right'); xp.cumprod(j, 0)
        xp.digitize(a, xp.sort(v)); xp.digitize(a, xp.sort(v)[::-1], True); xp.pad(i, 2, 'mean')
        xp.argmax(t, 1, keepdims=True); xp.astype(a * 5, xp.int32); updated(q, S[k], True, 'set')
        updated(i, S[k, k], 2, 'multiply'); xp.full_like(i, 3); xp.clip(i, 0, 3); xp.median(n)
        xp.arange(5); xp.arange(7, -3, -4); xp.arange(0.5, 2, 0.25); xp.arange(3, 1); xp.ones(2)
        xp.linspace(0, 1, 7); xp.eye(3, 4, k=1); xp.identity(2); xp.tri(3, k=-1); xp.zeros((0, 2))
        xp.bitwise_count(i * 999); xp.array_equiv(a[:1], a[0]); xp.array_equiv(a, a.T); xp.isreal(a)
        xp.lexsort([i, j]); xp.lexsort((a, j), 0); xp.nanargmax(n); xp.nanargmin(n); xp.iscomplex(a)
        xp.ravel_multi_index((j, j[0]), (4, 5)); xp.ravel_multi_index((i, i), (4, 5), 'wrap', 'F')
        xp.histogram(a, 4); xp.histogram(a, xp.sort(v * 3), density=True); xp.mgrid[:2, 1:7:2]
        xp.mgrid[0:1:3j, -1:1]; xp.ogrid[:2, :3]; xp.fft.fftfreq(5, 0.1); xp.fft.rfftfreq(6)
        xp.fft.fftfreq(4); xp.logical_or.reduce(q, 1); xp.minimum.accumulate(n)
        xp.indices((2, 3)); xp.tril_indices(3); xp.triu_indices(3, 1); xp.diag_indices(2)
    """),
]

# The shapes of these depend on values.
CONCRETE = [
    *_each("xp.@@(i)", "nonzero flatnonzero argwhere where unique"),
    *_listed("""
        a[q]; t[:, q]; xp.unique(j, True, True, True, axis=1); xp.bincount(j[0], v); xp.unique(n)
        xp.repeat(a, j[0], 1); xp.unique_counts(j)[1].max(); xp.bincount(j[0])
        xp.unique_all(i).values[xp.unique_all(i).inverse_indices]
    """),
]


# These give complex results, also for real inputs, or are worth a second look on complex ones.
COMPLEX = [
    *_each("xp.fft.@@(t)", "fft ifft fft2 ifft2 fftn ifftn"),
    *_each("xp.fft.@@(t.real)", "rfft ihfft rfft2 rfftn"),
    *_each("xp.fft.@@(a.real, 5, 0, 'ortho')", "fft ifft rfft ihfft"),
    *_each("xp.fft.@@(t.real, (3, 4), (2, 0), 'forward')", "fftn ifftn rfftn"),
    *_each("xp.linalg.@@(m)", "inv det slogdet eig eigvals qr svdvals pinv norm"),
    *_each("xp.linalg.@@(a)", "qr pinv"),
    *_each("xp.linalg.@@(a.T)", "qr pinv"),
    *_each("xp.linalg.norm(a, @@)", "1 -2 np.inf 'nuc'"),
    *_each("xp.linalg.norm(v, @@)", "1 3 -np.inf"),
    *_each("xp.@@(-a)", "sqrt log log1p asin acos atanh acosh sign"),
    *_listed("""
        a * 1j + 2; 1j ** a.real; xp.exp(1j * a.real); xp.asarray([s, 1j]); xp.linspace(s, 1j, 3)
        xp.linalg.solve(m, a.T); xp.linalg.lstsq(a.T, v)[:2]; xp.linalg.matrix_power(m, -2)
        xp.linalg.cholesky(a @ a.conj().T, upper=True); xp.linalg.eigvalsh(m + m.conj().T)
        xp.linalg.eigvalsh(m, 'U'); projected(*xp.linalg.eigh(m + m.conj().T)[::-1], v)
        xp.linalg.eig(m.real); polar(*xp.linalg.svd(a, False)); polar(*xp.linalg.svd(a.T, False))
        xp.linalg.det(xp.concatenate([a, a[:1] * 2]) + 1e-4 * m); xp.correlate(v[:2], w, 'full')
    """),
]


def function(case, xp):
    """The names of the inputs that a case uses, and it as a function of them that gives a list."""
    names = [name for name in compile(case, case, "eval").co_names if name in _NAMES]
    scope = {"xp": xp, "np": np, "S": np.s_, "updated": updated}
    # The phases of eigenvectors and singular vectors are arbitrary, and cancel in these.
    scope["projected"] = lambda vectors, _, weights: (vectors * weights) @ vectors.conj().T
    scope["polar"] = lambda u, s, vh: (u * s**2) @ vh
    plain = eval(f"lambda {', '.join(names)}: {case}", scope)

    def listed(*args):
        out = plain(*args)
        return list(out) if isinstance(out, (list, tuple)) else [out]

    return names, listed


_NAMES = set(inputs(0))
