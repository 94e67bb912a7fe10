"""Boundary estimates count as converged. Separation and non-identifiability do not."""

import warnings

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import multivariate_normal, norm
from numpy.testing import assert_allclose
from scipy import special, stats

import laplace_jax as lj
from tests.support.reference_models import ALL_FITS, ROOT, read_table

SLEEP = pd.read_csv(ROOT / "examples/data/sleepstudy.csv")
RANDOM_SLOPES = lj.Model.from_rows(
    lambda b, p, row: norm.logpdf(
        row["Reaction"], (p["beta"] + b) @ jnp.array([1, row["Days"]]), p["sigma"]
    ),
    lambda b, p, _: multivariate_normal.logpdf(b, jnp.zeros(2), p["omega"]),
    np.zeros(2),
)


def fit_shifted_slopes(shift, variances):
    start = {
        "beta": np.array([250.0, 0]),
        "sigma": lj.positive(30.0),
        "omega": lj.covariance(np.diag(variances)),
    }
    return lj.fit(RANDOM_SLOPES, start, lj.group(SLEEP.assign(Days=SLEEP.Days + shift), "Subject"))


@pytest.mark.parametrize("shift", [300, 45_000])
@pytest.mark.parametrize("variances", [(600.0, 30.0), (1.0, 1.0)], ids=str)
def test_a_random_slope_on_a_covariate_far_from_zero(shift, variances):
    fit, reference = fit_shifted_slopes(shift, variances), ALL_FITS["sleepstudy_ml"]
    assert (fit.converged, fit.boundary) == (True, [])
    assert_allclose(fit.log_likelihood, reference["loglik"], rtol=0, atol=1e-4)
    assert_allclose(fit.stderr["beta"][1], 1.5022, rtol=1e-2)  # lme4's, on the unshifted Days


def test_a_correlation_beyond_float64_is_not_a_boundary():
    with pytest.warns(lj.FitWarning, match="Centre the covariates"):
        assert not fit_shifted_slopes(10**7, (600.0, 30.0)).converged


@pytest.mark.parametrize(("seed", "estimate"), [(3, -1), (8, 1)])
def test_the_profile_of_a_perfect_correlation_spans_its_range(seed, estimate):
    table = SLEEP.assign(x=np.random.default_rng(seed).normal(size=180))
    fit = lj.glmm("Reaction ~ Days + x + (x | Subject)", table)
    assert fit.params["random"]["Subject"]["corr"][1, 0] == estimate
    assert fit.profile("cor_x.(Intercept)|Subject").interval == (-1, 1)
    assert np.isfinite(fit.fixed_effects()["z"]).all()


def simulate_crossed(seed):
    """Every level of h holds the same values, so its variance is estimated at zero."""
    rng = np.random.default_rng(seed)
    g, h = np.divmod(np.arange(360), 6)
    counts = rng.poisson(np.exp(5 + rng.normal(size=60)))
    return {"g": g, "h": h, "y": counts[g] + (g + h) % 6}


@pytest.mark.parametrize("seed", range(3))
def test_a_zero_variance_beside_another_factor(seed):
    table = simulate_crossed(seed)
    fit = lj.glmm("y ~ (1 | g) + (1 | h)", table, "poisson", method=lj.Laplace())
    smaller = lj.glmm("y ~ (1 | g)", table, "poisson", method=lj.Laplace())
    assert (fit.converged, fit.boundary) == (True, ["sd_(Intercept)|h"])
    assert_allclose(fit.log_likelihood, smaller.log_likelihood, rtol=0, atol=1e-4)
    assert_allclose(fit.stderr["beta"], smaller.stderr["beta"], rtol=1e-3)


@pytest.mark.parametrize("link", ["logit", "cloglog"])
@pytest.mark.parametrize("random", ["(1 | g)", "(1 | g) + (1 | h)"])
def test_separation_is_never_converged_and_names_its_level(link, random):
    for seed, (level, outcome) in enumerate([("a", 0), ("a", 1), ("c", 0), ("c", 1)]):
        rng, g = np.random.default_rng(seed), np.arange(150) % 5
        f = rng.choice(list("abc"), 150, p=[0.1, 0.8, 0.1])
        y = np.where(f == level, outcome, rng.random(150) < special.expit(rng.normal(size=5))[g])
        table = {"y": y, "f": f, "x": rng.normal(size=150), "g": g, "h": np.arange(150) % 6}
        with pytest.warns(lj.FitWarning, match=f"all rows with f = '{level}'\\.$"):
            fit = lj.glmm(f"y ~ x + f + {random}", table, "binomial", link, lj.Laplace())
        assert not fit.converged
        # Only the slope and what excludes that level are identified.
        expected = [True, False, True, True] if level == "a" else [False, False, False, True]
        assert np.isnan(fit.stderr["beta"]).tolist() == expected


def test_separation_by_a_positive_slope_is_no_boundary():
    x = np.random.default_rng(0).choice([-1.0, 0, 0, 1], (40, 6))
    y = np.where(x == 0, np.random.default_rng(1).integers(0, 2, x.shape), x > 0)
    model = lj.Model.from_rows(
        lambda b, slope, row: lj.families.Bernoulli(slope * row["x"] + b).log_prob(row["y"]),
        lambda b, *_: norm.logpdf(b),
        0.0,
    )
    with pytest.warns(lj.FitWarning, match="do not determine"):
        fit = lj.fit(model, lj.positive(1.0), {"x": x, "y": y}, lj.Laplace())
    assert (fit.converged, fit.boundary) == (False, [])


@pytest.mark.parametrize("zero_formula", ["~ 1", "~ f"])
def test_a_zero_inflation_of_zero_is_a_boundary(zero_formula):
    rng, g = np.random.default_rng(0), np.arange(120) // 8
    y = 1 + rng.poisson(np.exp(1 + 0.5 * rng.normal(size=15))[g])
    table = {"y": y, "g": g, "f": np.where(np.arange(120) % 2, "a", "b")}
    fit = lj.glmm("y ~ (1 | g)", table, "poisson", zero_inflation=zero_formula)
    baseline = lj.glmm("y ~ (1 | g)", table, "poisson")
    assert fit.converged
    assert "zi~(Intercept)" in fit.boundary
    assert_allclose(fit.predict(stderr=True), baseline.predict(stderr=True), rtol=2e-3)
    assert_allclose(lj.compare(baseline, fit)["chi_squared"][1], 0, atol=1e-3)
    assert fit.bootstrap(2).failed == 0
    if zero_formula == "~ 1":
        # With no zeros, a probability p costs 120 log(1 - p).
        upper = special.logit(-np.expm1(-stats.chi2.ppf(0.95, 1) / 240))
        assert_allclose(fit.profile("zi~(Intercept)").interval, [-np.inf, upper], rtol=1e-2)


def test_salamanders_with_a_zero_inflation_of_zero():
    formula, table = (
        "count ~ spp + mined + (1 | site)",
        read_table({"data_file": "salamanders.csv", "level_order": {}, "text_columns": []}),
    )
    fit = lj.glmm(formula, table, "nbinom2", method=lj.Laplace(), zero_inflation=True)
    assert (fit.converged, fit.boundary) == (True, ["zi~(Intercept)"])
    # From glmmTMB's predict(type = "response", se.fit = TRUE).
    assert_allclose(fit.predict(stderr=True).stderr[[0, 199]], [0.07634, 0.07662], rtol=2e-3)


def test_bootstrap_refits_on_a_boundary_count():
    rng, g = np.random.default_rng(0), np.arange(120) // 8
    table = {"g": g, "y": rng.binomial(6, special.expit(rng.normal(size=15))[g])}
    fit = lj.glmm("y ~ (1 | g)", table, "nbinom2", method=lj.Laplace())
    result = fit.bootstrap(12)
    assert (fit.boundary, result.failed) == (["theta"], 0)
    # Poisson draws are underdispersed about half of the time.
    assert 3 <= np.sum(result.draws[:, -1] > 1e4) <= 11


def test_a_redundant_variance_preserves_the_identified_standard_errors():
    rng = np.random.default_rng(0)
    g, k = np.arange(240) // 12, np.arange(240) % 3
    y = k + rng.normal(size=20)[g] + rng.normal(size=(20, 3))[g, k] + rng.normal(size=240)
    # The fit has converged if it ends where the redundant variance is zero.
    with warnings.catch_warnings(action="ignore", category=lj.FitWarning):
        fit = lj.glmm(
            "y ~ f + (f || g)", {"y": y, "f": np.array(list("abc"))[k], "g": g}, reml=True
        )
    # With an unrestricted covariance and balanced data, these are one-sample t errors.
    means = pd.Series(y).groupby([g, k]).mean().to_numpy().reshape(20, 3)
    contrasts = np.c_[means[:, 0], means[:, 1:] - means[:, :1]]
    assert_allclose(fit.stderr["beta"], stats.sem(contrasts), rtol=1e-3)


def test_a_diverging_optimisation_stops_early_without_standard_errors():
    """A network with redundant units has directions in which the likelihood is constant."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (60, 4))
    y = np.sin(2 * x) + rng.normal(size=(60, 1)) + 0.5 * rng.normal(size=x.shape)
    model = lj.Model.from_rows(
        lambda b, p, row: norm.logpdf(
            row["y"], p["w"][0] @ jnp.tanh(p["w"][1] * row["x"] + p["w"][2]) + b, 0.5
        ),
        lambda b, p, _: norm.logpdf(b, 0, jnp.exp(p["log_sd"])),
        0.0,
    )
    with pytest.warns(lj.FitWarning, match="did not converge"):
        fit = lj.fit(model, {"w": rng.normal(size=(3, 8)), "log_sd": 0.0}, {"x": x, "y": y})
    assert fit.evaluations < 4000
    assert not np.any(fit.table()["stderr"] == 0)
    assert np.isnan(fit.stderr["log_sd"]) or abs(fit.stderr["log_sd"] * 120**0.5 - 1) < 0.15
