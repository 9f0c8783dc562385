"""Calls of `nabla.scipy`, written so that SciPy can run them too, and be the judge."""

import re
import types

import numpy as np
import scipy.fft
import scipy.integrate
import scipy.interpolate
import scipy.linalg
import scipy.ndimage
import scipy.optimize
import scipy.signal
import scipy.sparse.linalg
import scipy.special
import scipy.stats

import nabla.numpy
import nabla.scipy

rng = np.random.default_rng(0)
_square = rng.normal(size=(3, 3))
INPUTS = {
    "x": np.array([-2.3, -0.4, 0.6, 1.7]),
    "y": rng.normal(size=3),
    "a": np.array([0.3, 1.4, 2.5, 12.0]),
    "b": np.array([1.9, 0.7, 3.1, 1.2]),
    "u": np.array([0.08, 0.4, 0.55, 0.9]),
    "k": np.array([0, 1, 2, 5]),
    "A": _square,
    "P": _square / 2 + 2 * np.eye(3),
    "S": _square @ _square.T + np.eye(3),
    "B": rng.normal(size=(3, 2)),
    "I": rng.normal(size=(4, 5)),
}

SMOOTH = """
special.logit(u); special.xlog1py(x, u); special.entr(a); special.rel_entr(a, b)
special.kl_div(a, b); special.boxcox(a, x / 30); special.boxcox1p(a, x); special.ndtr(x)
special.log_ndtr(4 * x); special.ndtri(u); special.erfcx(3 * x); special.softmax(A)
special.log_softmax(A, axis=0); special.logsumexp(A, 1, P, return_sign=True)
special.gamma(x); special.factorial(a); special.betaln(a, b); special.beta(x, b)
special.comb(a + 6, k); special.comb(a + 1, k, repetition=True)
special.multigammaln(a + 1, 3)
special.polygamma(2, a); special.gammainc(a, b); special.gammaincc(b, a); special.poch(a, b)
special.betainc(1.5, 0.7, u); special.i0(x); special.i1(x); special.i0e(x); special.i1e(x)
special.expi(x); special.exp1(a); special.expn(k, b); special.spence(a); special.zeta(2.5, a)
special.hyp1f1(0.5, 1.5, x); special.hyp2f1(0.5, 1.5, 2.25, u)
linalg.cholesky(S + xp.tril(A, -1)); linalg.cholesky(S + xp.triu(A, 1), lower=True)
linalg.cho_solve(linalg.cho_factor(S), y); linalg.cho_solve(linalg.cho_factor(S, True), B)
linalg.solve(P, B); linalg.solve(S, y, assume_a="pos"); linalg.solve_triangular(P, y, 1, True)
linalg.lu(A); linalg.lu(A, permute_l=True); linalg.lu_factor(A[::-1])
linalg.lu_solve(linalg.lu_factor(I[:, :4]), x); linalg.lu_solve(linalg.lu_factor(I[:, :4]), I, 1)
linalg.expm(A / 9); linalg.expm(4 * A); linalg.expm_frechet(A, P); linalg.sqrtm(P)
linalg.det(A); linalg.inv(P); linalg.qr(B, mode="economic"); linalg.svd(B, compute_uv=False)
linalg.eigh(A + A.T, S, eigvals_only=True); abs(linalg.eigh(A + A.T, S)[1]); linalg.polar(B)
linalg.polar(A, "left"); linalg.block_diag(A, y, B); linalg.toeplitz(x, y); linalg.toeplitz(y)
linalg.hankel(x, y); linalg.circulant(x)
signal.convolve(x, y); signal.convolve(y, x, "same"); signal.convolve(B, I, "valid")
signal.correlate(I, B, "same"); signal.correlate(y, x, "valid"); signal.convolve2d(I, B, "same")
signal.correlate2d(I, B, "same"); signal.correlate2d(B, I); signal.fftconvolve(I, B, "same")
signal.fftconvolve(I, B[:1], axes=1); signal.convolve(I, B, "valid", method="fft")
fft.dct(I); fft.dct(I, n=3, axis=0, norm="ortho"); fft.idct(x, n=6); fft.idct(I, norm="forward")
fft.dctn(I, s=(3, 6)); fft.idctn(I, norm="ortho"); integrate.trapezoid(x, a)
ndimage.map_coordinates(I, [3 * x, b], order=1, mode="nearest")
ndimage.map_coordinates(I, [3 * x, a + 0.3], order=1, mode="mirror")
ndimage.map_coordinates(I, [3 * x, a + 0.3], order=1, mode="reflect")
interpolate.RegularGridInterpolator((a, xp.arange(5.0)), I)((b, 2 * u))
interpolate.RegularGridInterpolator((a,), I, "linear", False, None)(x)
sparse.linalg.cg(S, y, y, atol=1e-13, **tight)[0]; sparse.linalg.bicgstab(P, y, **tight)[0]
sparse.linalg.gmres(P, y, M=xp.diag(1 / xp.diag(P)), **tight)[0]
stats.norm.logpdf(x, u, b); stats.norm.logsf(x, scale=b); stats.norm.ppf(u, x, b)
stats.t.logpdf(x, a, u, b); stats.t.cdf(x, 2.5); stats.gamma.logpdf(b, a, scale=u)
stats.gamma.logcdf(b, a); stats.beta.pdf(u, a, b); stats.truncnorm.logpdf(u, -a, b)
stats.truncnorm.cdf(u, -a, xp.inf); stats.vonmises.logpdf(x, a); stats.gennorm.cdf(x, b)
stats.poisson.logpmf(k, a); stats.poisson.cdf(k, b); stats.binom.logpmf(k, 5, u)
stats.nbinom.pmf(k, a, u); stats.betabinom.logpmf(k, 6, a, b); stats.bernoulli.logpmf(k % 2, u)
stats.multivariate_normal.logpdf(B.T, y, S @ S.T); stats.multivariate_normal.pdf(x, 0.5, 2.0)
stats.dirichlet.logpdf(u / u.sum(), a); stats.dirichlet.pdf(u[:3] / 2, b)
stats.multinomial.logpmf(k, 8, u / u.sum()); stats.sem(I, 1)
stats.gaussian_kde(x)(y); stats.gaussian_kde(I.T[:2], "silverman", b).logpdf(B.T)
stats.gaussian_kde(x, 0.4).integrate_box_1d(0.1, 2.0)
stats.gaussian_kde(x).integrate_kde(stats.gaussian_kde(y))
stats.gaussian_kde(I[:2]).integrate_gaussian(y[:2], S[:2, :2] @ S[:2, :2].T)
"""
ROUGH = """
special.gammasgn(x); linalg.lu(I); linalg.lu(I.T); linalg.qr(B); linalg.qr(B, mode="r")
ndimage.map_coordinates(I, [x, b], order=0, mode="nearest")
interpolate.RegularGridInterpolator((a, xp.arange(5.0)), I, "nearest", False, 7.0)((b - 1, 2 * u))
stats.rankdata(xp.floor(I)); stats.rankdata(xp.floor(I), "dense", axis=0)
stats.rankdata(xp.floor(I), "ordinal", axis=1); stats.rankdata(k // 2, "min")
stats.rankdata(xp.where(x > 1, xp.nan, x), "max", nan_policy="omit")
"""
# Z stands for a complex matrix, and H for one that is Hermitian and positive definite.
COMPLEX = """
linalg.cho_solve(linalg.cho_factor(H), y); linalg.lu_solve(linalg.lu_factor(Z), y, 2)
linalg.expm(Z); linalg.sqrtm(Z); linalg.polar(Z)[1]; linalg.toeplitz(Z[0])
linalg.eigh(H, H + 3 * xp.eye(3), eigvals_only=True); signal.correlate2d(I, Z)
signal.correlate(y, Z[0], method="fft"); sparse.linalg.cg(H, Z[0], **tight)[0]
"""
SMOOTH, ROUGH, COMPLEX = (re.split(r"; |\n", text.strip()) for text in (SMOOTH, ROUGH, COMPLEX))
for case in COMPLEX:
    case = case.replace("H", "(S + S.T + 0.5j * (A - A.T))").replace("Z", "(P + 1j * A)")
    SMOOTH.append(f"(lambda out: (out.real, out.imag))({case})")
NABLA = types.SimpleNamespace(**vars(nabla.scipy), xp=nabla.numpy, tight={"tol": 1e-13})
SCIPY = types.SimpleNamespace(**vars(scipy), xp=np, tight={"rtol": 1e-13})


def function(case, library):
    """The names of the inputs that a case reads, and the case as a function of them."""
    names = sorted(INPUTS.keys() & re.findall(r"(?<![\w.\"])\w(?![\w\"])", case))
    return names, eval(f"lambda {', '.join(names)}: {case}", dict(vars(library)))
