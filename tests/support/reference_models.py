"""The published fits in reference_fits.json, as `Model` instances.

The fits come from glmmTMB, TMB, lme4 and ordinal (each entry names its tool), and `exact_loglik`
from SciPy's adaptive quadrature at the reported parameters.
"""

import json
import os
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.special import gammaln
from jax.scipy.stats import multivariate_normal, norm

import laplace_jax as lj

ROOT = Path(__file__).parents[2]
ALL_FITS = {
    fit["id"]: fit
    for fit in json.loads(Path(__file__).with_name("reference_fits.json").read_text())
}
# The models below have one grouping factor, and no REML.
FITS = {
    name: fit
    for name, fit in ALL_FITS.items()
    if len(fit["random"]) == 1 and fit["method"] != "reml"
}


def read_table(fit):
    path = ROOT / "examples/data" / fit["data_file"]
    if path.name == "salamanders.csv":
        path = os.environ.get("SALAMANDERS_CSV") or pytest.skip("SALAMANDERS_CSV is not set")
    ordered = {name: pd.CategoricalDtype(levels) for name, levels in fit["level_order"].items()}
    return pd.read_csv(path, dtype=dict.fromkeys(fit["text_columns"], str) | ordered)


def load_grouped_data(fit):
    """Grouped data, with design matrices x (mean), w (zero inflation) and z (random effects)."""
    frame = read_table(fit)

    def build_design_matrix(expressions):
        columns = [
            eval(text, {}, dict(frame.items())) + np.zeros(len(frame)) for text in expressions
        ]
        return np.array(columns, float).reshape(-1, len(frame)).T

    (random,) = fit["random"]
    table = dict(frame.items()) | {
        "x": build_design_matrix(term["column"] for term in get_fixed_terms(fit, "mean")),
        "w": build_design_matrix(term["column"] for term in get_fixed_terms(fit, "zi")),
        "z": build_design_matrix(random["columns"] or []),
        "y": build_design_matrix([fit["response"]])[:, 0],
        "n": build_design_matrix([fit["trials"] or "1"])[:, 0],
    }
    return lj.group(table, random["group"])


def get_fixed_terms(fit, component):
    return [term for term in fit["fixed"] if term["component"] == component]


def get_reported_params(fit):
    (random,) = fit["random"]
    params = {
        component: np.array([term["estimate"] for term in get_fixed_terms(fit, component)])
        for component in {term["component"] for term in fit["fixed"]}
    }
    if fit["dispersion"]:
        params["dispersion"] = fit["dispersion"]["value"]
    return params | {
        "covariance_factor": np.diag(random["sd"]) @ np.linalg.cholesky(random["corr"])
    }


def log_density(fit, b, params, row):
    """The log density of one row, given its random effects on their natural scale."""
    y, family, size = row["y"], fit["family"], params.get("dispersion")
    if fit["link"] == "one_compartment_oral":
        ke, ka, clearance = jnp.exp(params["nonlinear"] + jnp.append(0.0, b))
        concentration_profile = jnp.exp(-ke * row["Time"]) - jnp.exp(-ka * row["Time"])
        return norm.logpdf(
            y, row["Dose"] * ke * ka / (clearance * (ka - ke)) * concentration_profile, size
        )
    eta = row["x"] @ params["mean"] + row["z"] @ b
    if family == "gaussian":
        return norm.logpdf(y, eta, size)
    if family == "binomial":
        log_binomial_coefficient = (
            gammaln(row["n"] + 1) - gammaln(y + 1) - gammaln(row["n"] - y + 1)
        )
        return log_binomial_coefficient + y * eta - row["n"] * jax.nn.softplus(eta)
    if family == "poisson":
        return y * eta - jnp.exp(eta) - gammaln(y + 1)
    if family == "ordinal":
        thresholds = jnp.concatenate([jnp.array([-100.0]), params["threshold"], jnp.array([100.0])])
        lower, upper = thresholds[y.astype(int) - 1] - eta, thresholds[y.astype(int)] - eta
        return (
            jax.nn.log_sigmoid(upper)
            + jax.nn.log_sigmoid(-lower)
            + jnp.log(-jnp.expm1(lower - upper))
        )
    log_odds = eta - jnp.log(size)
    log_binomial_coefficient = gammaln(y + size) - gammaln(size) - gammaln(y + 1)
    count = log_binomial_coefficient + y * log_odds - (y + size) * jax.nn.softplus(log_odds)
    if family == "nbinom2":
        return count
    zero = row["w"] @ params["zi"]
    return jnp.where(y == 0, jnp.logaddexp(zero, count), count) - jax.nn.softplus(zero)


def make_standardised_model(fit):
    """The latents are standard normal, which also covers a standard deviation of zero."""
    return lj.Model.from_rows(
        lambda u, params, row: log_density(fit, params["covariance_factor"] @ u, params, row),
        lambda u, *_: norm.logpdf(u).sum(),
        np.zeros(len(fit["random"][0]["sd"])),
    )


def make_natural_model(fit):
    """The latents are on their natural scale, with a normal prior."""

    def log_prior(b, params, _):
        if "omega" in params:
            return multivariate_normal.logpdf(b, jnp.zeros(len(b)), params["omega"])
        return norm.logpdf(b, 0, params["sd"]).sum()

    size = len(fit["random"][0]["sd"])
    return lj.Model.from_rows(partial(log_density, fit), log_prior, np.zeros(size))


def make_naive_start(fit):
    """Zero coefficients and unit variances. Thresholds must be ordered, and ka must exceed ke."""
    reported = get_reported_params(fit)
    size = len(reported.pop("covariance_factor"))
    start = {name: np.zeros_like(value) for name, value in reported.items()}
    overrides = {
        "threshold": np.arange(4.0),
        "nonlinear": np.array([-2.0, 0.0, -3.0]),
        "dispersion": lj.positive(1.0),
    }
    start |= {name: value for name, value in overrides.items() if name in start}
    if size > 1 and "nonlinear" not in start:
        return start | {"omega": lj.covariance(np.eye(size))}
    return start | {"sd": lj.positive(np.ones(size))}
