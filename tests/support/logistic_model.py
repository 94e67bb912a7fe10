"""A logistic mixed model, with its exact likelihood by the trapezoid rule in NumPy."""

import jax
import numpy as np
from jax.scipy.stats import norm
from scipy import optimize, special, stats

import laplace_jax as lj

MODEL = lj.Model.from_rows(
    lambda b, p, row: jax.nn.log_sigmoid((2 * row["y"] - 1) * (row["x"] @ p["beta"] + b)),
    lambda b, p, _: norm.logpdf(b, 0, p["sd"]),
    0.0,
)


def simulate(cluster_count, cluster_size, sd, seed=0):
    """Arrays of shape (cluster_count, cluster_size, ...), with an intercept and 2 covariates."""
    rng = np.random.default_rng(seed)
    x = np.dstack(
        [np.ones((cluster_count, cluster_size)), rng.normal(size=(cluster_count, cluster_size, 2))]
    )
    eta = x @ [-0.5, 1.0, 0.3] + sd * rng.normal(size=(cluster_count, 1))
    return {"x": x, "y": rng.binomial(1, special.expit(eta))}


def make_start(beta=(0, 0, 0), sd=1.0):
    return {"beta": np.array(beta, float), "sd": lj.positive(sd)}


def compute_exact_fit(data):
    """The maximum-likelihood coefficients and SD, and the log-likelihood at them."""
    u = np.linspace(-7, 7, 71)

    def compute_loss(theta):
        eta = (data["x"] @ theta[:3])[..., None] + theta[3] * u
        rows = special.log_expit((2 * data["y"][..., None] - 1) * eta).sum(axis=1)
        return -special.logsumexp(rows + stats.norm.logpdf(u), b=u[1] - u[0], axis=1).sum()

    optimum = optimize.minimize(compute_loss, [0, 0, 0, 1.0])
    return optimum.x[:3], abs(optimum.x[3]), -optimum.fun
