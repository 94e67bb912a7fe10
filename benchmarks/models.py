"""The workloads' log densities, as a user would write them, at plausible parameters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jax.scipy.stats import multivariate_normal, norm

import laplace_jax as lj

Params = dict[str, Any]
Row = dict[str, jax.Array]


class Density(NamedTuple):
    log_lik: Callable[[jax.Array, Params, Row], jax.Array]
    log_prior: Callable[[jax.Array, Params, Row], jax.Array]
    latent: Any
    params: Params
    tmb_family: str


def _compute_fixed_predictor(params: Params, row: Row) -> jax.Array:
    return jnp.array([1.0, row["x1"], row["x2"], row["x3"], row["x4"]]) @ params["beta"]


def _log_bernoulli(b: jax.Array, params: Params, row: Row) -> jax.Array:
    eta = _compute_fixed_predictor(params, row) + b
    return row["y"] * eta - jax.nn.softplus(eta)


def _log_poisson(b: jax.Array, params: Params, row: Row) -> jax.Array:
    eta = _compute_fixed_predictor(params, row) + b @ jnp.array([1.0, row["x1"], row["x2"]])
    return row["y"] * eta - jnp.exp(eta) - gammaln(row["y"] + 1)


def _log_one_compartment(b: jax.Array, params: Params, row: Row) -> jax.Array:
    ka, clearance, volume = jnp.exp(params["beta"] + b)
    ke, t = clearance / volume, row["t"]
    mean = 320 * ka / (volume * (ka - ke)) * (jnp.exp(-ke * t) - jnp.exp(-ka * t))
    return norm.logpdf(row["y"], mean, jnp.exp(params["extra"][0]))


def _log_independent_prior(b: jax.Array, params: Params, _: Row) -> jax.Array:
    return norm.logpdf(b, 0, jnp.exp(params["log_sd"])).sum()


def _log_correlated_prior(b: jax.Array, params: Params, _: Row) -> jax.Array:
    """Each effect is regressed on the earlier ones, with coefficients `extra`."""
    residuals = jnp.eye(3).at[np.tril_indices(3, -1)].set(-params["extra"])
    covariance_factor = jnp.linalg.inv(residuals) * jnp.exp(params["log_sd"])
    return multivariate_normal.logpdf(b, jnp.zeros(3), covariance_factor @ covariance_factor.T)


def _make_params(beta: list[float], sd: list[float], extra: list[float]) -> Params:
    return {"beta": np.array(beta), "log_sd": np.log(sd), "extra": np.array(extra, float)}


_BETA = [0.3, 0.5, -0.3, 0.2, 0.0]
_LOGIT = Density(
    _log_bernoulli, _log_independent_prior, 0.0, _make_params(_BETA, [1.0], []), "bernoulli"
)

DENSITIES = {
    "logit": _LOGIT,
    "skewed": _LOGIT,
    "slopes": Density(
        _log_poisson,
        _log_correlated_prior,
        np.zeros(3),
        _make_params(_BETA, [0.6, 0.3, 0.24], [0.1] * 3),
        "poisson",
    ),
    "pk": Density(
        _log_one_compartment,
        _log_independent_prior,
        np.zeros(3),
        _make_params([0.45, 1.0, 3.45], [0.5, 0.25, 0.2], [np.log(0.5)]),
        "pk",
    ),
}

FACTORS = {"crossed": ["g", "item"], "nested": ["g", "school"]}


def make_model_and_start(name: str) -> tuple[lj.Model, Params]:
    """Zero coefficients and unit SDs, except that pk needs ka > ke."""
    if name in FACTORS:
        model = lj.Model.from_rows(
            lambda b, params, row: _log_bernoulli(sum(b.values()), params, row),
            {k: lambda b, params, _, k=k: norm.logpdf(b, 0, params[k]) for k in FACTORS[name]},
            dict.fromkeys(FACTORS[name], 0.0),
        )
        return model, {"beta": np.zeros(5)} | dict.fromkeys(FACTORS[name], lj.positive(1.0))
    density = DENSITIES[name]
    start = jax.tree.map(np.zeros_like, density.params)
    if name == "pk":
        start |= {"beta": np.array([0, 0.7, 3]), "log_sd": -np.ones(3)}
    return lj.Model.from_rows(density.log_lik, density.log_prior, density.latent), start
