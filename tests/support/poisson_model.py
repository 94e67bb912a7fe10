"""One Poisson mixed model in each form that `Model` takes."""

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jax.scipy.stats import norm

import laplace_jax as lj
from tests.support.oracles import integrate_poisson_cluster

PARAMS = np.array([0.4, -0.3, 0.8])


def log_lik(b, params, row):
    eta = params[0] + params[1] * row["x"] + b
    return row["y"] * eta - jnp.exp(eta) - gammaln(row["y"] + 1)


def log_prior(b, params, _):
    return norm.logpdf(b, 0, params[2])


def log_f(b, params, rows, mask=True):
    return jnp.where(mask, log_lik(b, params, rows), 0).sum() + log_prior(b, params, None)


ROWS = lj.Model.from_rows(log_lik, log_prior, 0.0)
FORMS = {"rows": ROWS, "whole": lj.Model(log_f, 0.0), "masked": lj.Model(log_f, 0.0, masked=True)}


def simulate(sizes, seed=0):
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(len(sizes)), sizes)
    x = rng.normal(size=len(g))
    return {
        "g": g,
        "x": x,
        "y": rng.poisson(np.exp(0.5 - 0.3 * x + rng.normal(size=len(sizes))[g])),
    }


def compute_expected(table, params=PARAMS):
    """Laplace values, exact values and modes, by sorted label."""
    offset = params[0] + params[1] * table["x"]
    clusters = [table["g"] == label for label in np.unique(table["g"])]
    return np.array(
        [integrate_poisson_cluster(table["y"][c], offset[c], params[2]) for c in clusters]
    ).T
