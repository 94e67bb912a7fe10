"""Fits of clusters that have several modes, or a Hessian that becomes singular."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import special, stats

import laplace_jax as lj
from laplace_jax.optimization import accuracy

START = {"noise": lj.positive(0.5), "sd": lj.positive(2.0)}


def log_squared(b, p, row):
    return norm.logpdf(row["y"], b**2, p["noise"])


def log_squared_in_loop(b, p, row):
    square = jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] * b), (0, 1.0))[1]
    return norm.logpdf(row["y"], square, p["noise"])


def log_prior(b, p, _):
    return norm.logpdf(b, 0.3, p["sd"])


def simulate_squares(cluster_count):
    """Each cluster has modes near ±2, of which the positive one is a little higher."""
    rng, g = np.random.default_rng(0), np.arange(5 * cluster_count) // 5
    effects = rng.uniform(1.8, 2.6, cluster_count)
    return {"g": g, "y": effects[g] ** 2 + 0.2 * rng.normal(size=len(g))}


def build_squared_model(form, latent):
    if form == "factors":
        model = lj.Model.from_rows(
            lambda b, p, row: log_squared(b["g"], p, row), {"g": log_prior}, {"g": latent}
        )
        return model, ["g"]
    log_lik = log_squared_in_loop if form == "loop" else log_squared
    return lj.Model.from_rows(log_lik, log_prior, latent), "g"


@pytest.mark.parametrize("form", ["clusters", "factors", "loop"])
def test_every_form_of_model_is_searched_for_secondary_modes(form):
    (model, by), table = build_squared_model(form, 1.0), simulate_squares(20)
    with pytest.warns(lj.FitWarning, match="other modes"):
        fit = lj.fit(model, START, lj.group(table, by))
    grid, y = np.linspace(-4, 4, 4001), table["y"].reshape(20, 5, 1)
    joint = stats.norm.logpdf(y, grid**2, fit.params["noise"]).sum(axis=1)
    joint += stats.norm.logpdf(grid, 0.3, fit.params["sd"])
    exact = special.logsumexp(joint, b=grid[1] - grid[0], axis=1).sum()
    assert not fit.accuracy.ok
    assert_allclose(fit.accuracy.missed_mass, exact - fit.log_likelihood, rtol=0.01)


@pytest.mark.parametrize(
    ("form", "cluster_count"), [("clusters", 20), ("factors", 20), ("clusters", 3000)]
)
def test_each_cluster_ends_at_its_highest_mode(form, cluster_count):
    table, fits = simulate_squares(cluster_count), []
    for latent in (1.0, -1.0):
        model, by = build_squared_model(form, latent)
        fits.append(lj.fit(model, START, lj.group(table, by), lj.Laplace()))
    fit = fits[1]
    assert np.all(jax.tree.leaves(fit.marginal.mode)[0] > 0)
    assert_allclose(fit.log_likelihood, fits[0].log_likelihood, rtol=0, atol=1e-6)
    repeated = lj.marginal(model, fit.params, fit.data, start=fit.marginal.mode)
    assert_allclose(repeated.total, fit.log_likelihood, rtol=0, atol=1e-8)


def test_laplace_names_the_cluster_whose_determinant_vanishes():
    """Cluster 0 has a singular Hessian at a = 1, close to the other clusters' estimate of 0.9."""
    y = np.r_[0, np.random.default_rng(0).normal(size=30)]
    y[1:] += 0.9 - y[1:].mean()

    def log_f(b, a, cluster):
        singular = (a - 1) * b**2 / 2 - b**4
        return jnp.where(cluster["y"] == 0, singular, norm.logpdf(cluster["y"], a) - b**2 / 2)

    model = lj.Model(log_f, 0.1)
    with pytest.warns(lj.FitWarning, match="determinant of the Hessian at the mode of cluster 0 "):
        lj.fit(model, 0.0, {"y": y}, lj.Laplace())


def read_doses(name):
    directory = os.environ.get("PK_DIRECTORY") or pytest.skip("PK_DIRECTORY is not set")
    table = pd.read_csv(Path(directory, name), na_values=".")
    return table.assign(dose=table.groupby("ID").AMT.transform("max")).query("EVID == 0")


def test_warfarin_with_a_lag_time_reaches_one_optimum_from_any_start():
    def predict(b, p, row):
        ka, clearance, volume, lag = p["typical"] * jnp.exp(b)
        ke, t = clearance / volume, jnp.maximum(row["TIME"] - lag, 0)
        mean = row["dose"] * ka / (volume * (ka - ke)) * (jnp.exp(-ke * t) - jnp.exp(-ka * t))
        return mean, p["errors"] @ jnp.array([1, mean**2])

    table = read_doses("warfarin_nonmem.csv").query("DVID == 1")
    model = lj.Model.from_predictions(predict, lambda p, _: p["omega"], np.zeros(4), "DV")
    for typical in ([1, 0.13, 8, 0.8], [0.5, 0.1, 10, 0.4], [2, 0.2, 6, 1.2]):
        start = {"typical": typical, "omega": [0.2] * 4, "errors": [0.1, 0.01]}
        start = {name: lj.positive(values) for name, values in start.items()}
        fit = lj.fit(model, start, lj.group(table, "ID"), lj.FOCE())
        assert_allclose(-2 * fit.log_likelihood - len(table) * np.log(2 * np.pi), 222.59, atol=0.01)
    repeated = lj.marginal(model, fit.params, fit.data, lj.FOCE(), start=fit.marginal.mode)
    assert_allclose(repeated.total, fit.log_likelihood, rtol=1e-9)


def test_the_default_avoids_laplaces_singularity_on_censored_two_compartment_data(monkeypatch):
    def log_lik(b, p, row):
        clearance, central, intercompartmental_clearance, peripheral = jnp.exp(p["typical"] + b)
        return_rate, total = (
            intercompartmental_clearance / peripheral,
            (clearance + intercompartmental_clearance) / central
            + intercompartmental_clearance / peripheral,
        )
        rate_difference = jnp.sqrt(total**2 - 4 * return_rate * clearance / central)
        fast, slow = (total + rate_difference) / 2, (total - rate_difference) / 2
        shape = (fast - return_rate) * jnp.exp(-fast * row["TIME"])
        shape += (return_rate - slow) * jnp.exp(-slow * row["TIME"])
        mean = jnp.log(row["dose"] * shape / (central * rate_difference))
        return lj.families.CensoredGaussian(mean, p["sd"], -3.5).log_prob(row["LOGC"])

    table = read_doses("bauer_ad3tr4.csv")
    model = lj.Model.from_rows(
        log_lik, lambda b, p, _: lj.families.MultivariateNormal(p["omega"]).log_prob(b), np.zeros(4)
    )
    omega = lj.covariance(0.14 * np.eye(4) + 0.01)
    start = {"typical": np.full(4, 2.0), "sd": lj.positive(0.2), "omega": omega}
    # The rules beyond 8 nodes take minutes, and move the objective by under 0.2.
    monkeypatch.setattr(accuracy, "BUDGET", len(table) * 8**4)
    with pytest.warns(lj.FitWarning, match="was not reduced"):
        fit = lj.fit(model, start, lj.group(table, "ID"))
    constant = (table.LOGC > -3.5).sum() * np.log(2 * np.pi)
    assert fit.converged
    assert fit.evaluations < 300
    # NONMEM's, by importance sampling.
    assert_allclose(-2 * fit.log_likelihood - constant, -125.34, atol=0.5)
    assert_allclose(fit.params["typical"], [1.67521, 1.60802, 0.737699, 2.37246], atol=0.01)


def test_a_saturated_cluster_gives_laplace_two_maxima():
    """Nothing bounds the first cluster's effect above. Expected values are from a grid search."""
    successes, trials = np.array([50_000, 21, 29_872, 7130, 42_502]), 50_000
    table = {"g": np.arange(5), "y": successes, "n": trials - successes}
    fit = lj.glmm("cbind(y, n) ~ (1 | g)", table, "binomial", "cloglog", lj.Laplace())

    def compute_total(mean, sd):
        params = {"beta": mean[None], "random": {"g": {"root": sd[None, None]}}}
        return lj.marginal(fit.model, params, fit.data).total

    means, sds = np.meshgrid(np.linspace(-4, 7, 111), np.geomspace(1, 12, 40))
    totals = jax.vmap(compute_total)(means.ravel(), sds.ravel())
    assert_allclose(fit.log_likelihood, totals.max() + 0.005, atol=0.005)
