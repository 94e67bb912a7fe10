"""Draw the README's picture: Laplace's Gaussian, and each method's error against a closed form."""

from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from scipy.special import gammaln

import laplace_jax as lj

jax.config.update("jax_enable_x64", True)


def log_f(x: jax.Array, n: float) -> jax.Array:
    """Its integral is Γ(n)."""
    return n * x - jnp.exp(x)


figure, (left, right) = plt.subplots(1, 2, figsize=(8.4, 3), layout="constrained")
x, result = np.linspace(-3.5, 3, 400), lj.integrate(log_f, 0.0, 2.0)
gaussian = log_f(result.mode, 2.0) - (x - result.mode) ** 2 / (2 * result.covariance[0, 0])
left.fill_between(x, np.exp(log_f(x, 2.0)), color="0.85", label="exp(Nx − eˣ), N = 2")
left.plot(x, np.exp(gaussian), label="Laplace's Gaussian")
left.set(xlabel="latent variable x", ylabel="integrand", ylim=(0, 0.72))

sizes = np.geomspace(1, 100, 30)
methods = {"Laplace": lj.Laplace(), "corrected": lj.Laplace(True), "15 nodes": lj.Quadrature(15)}
for name, method in methods.items():
    values = [lj.integrate(log_f, 0.0, n, method=method).log_value for n in sizes]
    right.loglog(sizes, np.abs(np.array(values) - gammaln(sizes)), label=name)
right.set(xlabel="information N", ylabel="error in the log integral")
for axes in (left, right):
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
figure.savefig(Path(__file__).with_name("picture.png"), dpi=120)
