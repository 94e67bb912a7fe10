"""Weibull survival times with a Gamma frailty shared within families, against its closed form."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize
from scipy.special import gammaln

import laplace_jax as lj

jax.config.update("jax_enable_x64", True)

rng = np.random.default_rng(0)
family = np.repeat(np.arange(300), rng.integers(1, 7, 300))
treated = rng.integers(0, 2, len(family))
rate = rng.gamma(2, 1 / 2, 300)[family] * np.exp(-1 - 0.7 * treated)
lifetime, follow_up = (rng.exponential(1 / rate)) ** (1 / 1.5), rng.uniform(1, 5, len(family))
time, died = np.minimum(lifetime, follow_up), lifetime < follow_up
data = lj.group({"family": family, "treated": treated, "time": time, "died": died}, by="family")


def log_lik(log_frailty: jax.Array, p: dict, row: dict) -> jax.Array:
    log_cumulative = (
        p["intercept"] + p["effect"] * row["treated"] + p["shape"] * jnp.log(row["time"])
    )
    log_hazard = log_cumulative + jnp.log(p["shape"] / row["time"])
    return row["died"] * (log_hazard + log_frailty) - jnp.exp(log_cumulative + log_frailty)


def log_prior(log_frailty: jax.Array, p: dict, _: dict) -> jax.Array:
    return lj.families.Gamma(0.0, p["precision"]).log_prob(jnp.exp(log_frailty)) + log_frailty


start = {"effect": 0, "intercept": 0, "precision": lj.positive(1), "shape": lj.positive(1)}
fit = lj.fit(lj.Model.from_rows(log_lik, log_prior, latent=0.0), start, data)
print(fit.summary())


def exact_loss(theta: np.ndarray) -> float:
    effect, intercept, k, shape = theta
    cumulative = np.exp(intercept + effect * treated) * time**shape
    deaths, exposure = np.bincount(family, died), np.bincount(family, cumulative)
    frailty = k * np.log(k) - gammaln(k) + gammaln(k + deaths) - (k + deaths) * np.log(k + exposure)
    return -(frailty.sum() + died @ np.log(shape * cumulative / time))


exact, table = minimize(exact_loss, [-0.7, -1, 2, 1.5]), fit.table()
np.testing.assert_allclose((table["estimate"] - exact.x) / table["stderr"], 0, atol=0.05)
np.testing.assert_allclose(fit.log_likelihood, -exact.fun, rtol=0, atol=0.01)
