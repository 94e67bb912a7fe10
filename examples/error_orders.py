"""The error falls as 1/N with a cluster's size, or 1/N² corrected. More clusters do not help."""

import jax
import numpy as np
from jax.scipy.stats import norm

import laplace_jax as lj

jax.config.update("jax_enable_x64", True)


def log_f(b: jax.Array, _: None, cluster: dict) -> jax.Array:
    """Successes out of n trials, with a standard normal effect on the probit scale."""
    failures = cluster["n"] - cluster["successes"]
    return cluster["successes"] * norm.logcdf(b) + failures * norm.logcdf(-b) + norm.logpdf(b)


def errors(data: dict) -> list[np.ndarray]:
    """Of Laplace and corrected Laplace in each cluster, against fine quadrature."""
    methods = [lj.Quadrature(60), lj.Laplace(), lj.Laplace(correction=True)]
    model = lj.Model(log_f, latent=0.0)
    exact, *values = (lj.marginal(model, None, data, method=m).log_value for m in methods)
    return [np.asarray(value - exact) for value in values]


sizes = np.array([50.0, 100, 200, 400, 800, 1600])
laplace, corrected = errors({"n": sizes, "successes": 0.5 * sizes})
print(f"{'N':>6}{'Laplace':>12}{'corrected':>12}")
for row in zip(sizes, laplace, corrected, strict=True):
    print("{:6.0f}{:12.2e}{:12.2e}".format(*row))
slopes = [np.polyfit(np.log(sizes), np.log(np.abs(e)), 1)[0] for e in (laplace, corrected)]
print(" slope{:12.2f}{:12.2f}".format(*slopes))

rng = np.random.default_rng(0)
successes = rng.binomial(5, norm.cdf(rng.normal(size=10_000)))
laplace, _ = errors({"n": np.full(10_000, 5), "successes": successes})
print(f"\n{'clusters of 5':>13}{'error in total':>16}{'per cluster':>13}")
for count in (100, 1000, 10_000):
    print(f"{count:13}{laplace[:count].sum():16.3f}{laplace[:count].mean():13.5f}")
