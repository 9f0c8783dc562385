"""Solves the Korteweg-de Vries-Burgers equation by FFT, and recovers its coefficients.

    u_t + u u_x = viscosity u_xx - dispersion u_xxx    on a circle

This is a JAX program with `jax` respelled in its two imports.

python examples/spectral_pde.py
"""

import nabla as jax
import nabla.numpy as jnp

POINTS, STEPS, DT = 64, 50, 0.02


def solve(coefficients, u):
    """Fourth-order Runge-Kutta in Fourier space, with the linear terms integrated exactly."""
    viscosity, dispersion = coefficients
    k = jnp.fft.rfftfreq(POINTS, 1 / POINTS)
    half = jnp.exp((1j * dispersion * k**3 - viscosity * k**2) * DT / 2)
    slope = jnp.where(k < POINTS / 3, -0.5j * DT * k, 0)  # the upper third would alias

    def advection(v):
        return slope * jnp.fft.rfft(jnp.fft.irfft(v, POINTS) ** 2)

    def step(_, v):
        a = advection(v)
        b = advection(half * (v + a / 2))
        c = advection(half * v + b / 2)
        d = advection(half * (half * v + c))
        return half * (half * (v + a / 6) + (b + c) / 3) + d / 6

    return jnp.fft.irfft(jax.lax.fori_loop(0, STEPS, step, jnp.fft.rfft(u)), POINTS)


@jax.jit
def gauss_newton_step(coefficients, starts, observed):
    def misfit(coefficients):
        return (jax.vmap(solve, (None, 0))(coefficients, starts) - observed).ravel()

    jacobian = jax.jacfwd(misfit)(coefficients)
    change = jnp.linalg.solve(jacobian.T @ jacobian, jacobian.T @ misfit(coefficients))
    return coefficients - change


def main():
    x = jnp.linspace(0, 2 * jnp.pi, POINTS, endpoint=False)
    starts = jnp.stack([jnp.sin(x), jnp.exp(jnp.cos(x)) / 2])
    truth, guess = jnp.array([0.05, 0.02]), jnp.array([0.1, 0.01])
    observed = jax.vmap(solve, (None, 0))(truth, starts)
    sensitivity = jax.grad(lambda u: jnp.mean(solve(truth, u) ** 2))(starts[0])
    for step in range(5):
        guess = gauss_newton_step(guess, starts, observed)
        print(f"step {step}  viscosity {guess[0]:.5f}  dispersion {guess[1]:.5f}")
    return observed, sensitivity, guess


if __name__ == "__main__":
    main()
