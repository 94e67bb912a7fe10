"""The methods of a fitted formula. The fits share few shapes, and run with 64-bit types off."""

import json

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import laplace_jax as lj
from tests.support.reference_models import ALL_FITS, ROOT

PREDICTIONS = json.loads((ROOT / "tests/formulas/glmm_references.json").read_text())["predictions"]
SLEEP = pd.read_csv(ROOT / "examples/data/sleepstudy.csv")
REFERENCE = ALL_FITS["sleepstudy_ml"]


@pytest.fixture(autouse=True, scope="module")
def _without_x64():
    with jax.enable_x64(False):
        yield


def fit_random_slopes(table=SLEEP, formula="Reaction ~ Days + (Days | Subject)"):
    return lj.glmm(formula, table)


@pytest.fixture(scope="module")
def fit():
    return fit_random_slopes()


def test_results_are_numpy_in_float64(fit):
    results = fit.params, fit.stderr, fit.marginal.mode, fit.predict(), fit.simulate()
    for leaf in jax.tree.leaves((results, fit.delta(lambda params: params["sigma"] ** 2))):
        assert isinstance(leaf, np.ndarray | np.generic)
        assert leaf.dtype == np.float64
    assert_allclose(fit.log_likelihood, REFERENCE["loglik"], rtol=0, atol=1e-5)
    assert_allclose(fit.bic, 6 * np.log(180) - 2 * REFERENCE["loglik"], rtol=0, atol=1e-4)


def test_a_linear_model_needs_no_finer_rule(fit):
    assert (fit.method, fit.accuracy.ok, fit.accuracy.shift) == (lj.Laplace(), True, 0)


def test_profiles_are_of_sds_and_correlations(fit):
    # From lme4's confint(lmer(..., REML = FALSE), signames = FALSE).
    table = fit.profile_intervals(["cor_Days.(Intercept)|Subject", "sd_Days|Subject"])
    assert_allclose(table["lower"], [-0.4815007, 3.8011648], rtol=2e-3)
    assert_allclose(table["upper"], [0.6849860, 8.7533855], rtol=2e-3)


def test_other_tables_labels_and_values_compile_nothing(fit, compilations):
    relabelled = SLEEP.assign(Subject="s" + SLEEP.Subject.astype(str))
    for table in (pl.DataFrame(SLEEP.to_dict("list")), relabelled.to_dict("list")):
        assert_allclose(fit_random_slopes(table).params["beta"], fit.params["beta"], rtol=1e-9)
    scaled = fit_random_slopes(
        SLEEP.assign(Reaction=1e6 * SLEEP.Reaction + 1e9, Days=SLEEP.Days / 1e4)
    )
    assert_allclose(scaled.log_likelihood + 180 * np.log(1e6), REFERENCE["loglik"], atol=1e-5)
    assert not compilations


def test_a_random_slope_far_from_zero():
    fit, (random,) = fit_random_slopes(SLEEP.assign(Days=SLEEP.Days + 2000)), REFERENCE["random"]
    covariance_factor = (
        np.array([[1, -2000], [0, 1]]) * random["sd"] @ np.linalg.cholesky(random["corr"])
    )
    assert (fit.converged, fit.boundary) == (True, [])
    assert_allclose(fit.log_likelihood, REFERENCE["loglik"], rtol=0, atol=1e-5)
    assert_allclose(
        fit.params["random"]["Subject"]["sd"], np.linalg.norm(covariance_factor, axis=1), rtol=1e-3
    )


@pytest.mark.parametrize("size", [0, 1])
def test_singular_covariances_are_exact(size):
    """The noise is the same for all subjects, so their effects are known."""
    effect = size * np.repeat(np.linspace(-3, 3, 18), 10)
    y = effect * (2 + SLEEP.Days) + np.tile(np.sin(3.0 * np.arange(10)), 18)
    fit = fit_random_slopes(SLEEP.assign(Reaction=y))
    actual = fit.params["random"]["Subject"]
    assert fit.converged
    if size:
        assert (actual["corr"][1, 0], fit.boundary) == (1, ["cor_Days.(Intercept)|Subject"])
    else:
        assert fit.boundary == ["sd_(Intercept)|Subject", "sd_Days|Subject"]
        assert_array_equal([*actual["sd"], actual["corr"][1, 0]], [0, 0, np.nan])


def test_the_summary_counts_what_was_dropped_and_escapes_it(fit):
    table = pd.concat([SLEEP[:2].assign(Days=np.nan), SLEEP]).assign(
        **{"<b>": lambda t: 2 * t.Days}
    )
    collinear_fit = fit_random_slopes(table, "Reaction ~ Days + `<b>` + (Days | Subject)")
    assert_allclose(collinear_fit.params["beta"], fit.params["beta"], rtol=1e-9)
    assert_array_equal(collinear_fit.used_rows, np.arange(2, 182))
    assert "2 rows dropped for missing values\nColumns dropped as collinear: `<b>`" in str(
        collinear_fit
    )
    assert "<b>" not in collinear_fit._repr_html_()


def test_predictions_match_glmmtmb(fit):
    new = PREDICTIONS["table"]
    for actual, expected in [
        (fit.predict(new, stderr=True), PREDICTIONS["conditional"]),
        (fit.predict({"Days": new["Days"]}, random=False, stderr=True), PREDICTIONS["population"]),
    ]:
        assert_allclose(actual.estimate, expected["fit"], rtol=1e-5)
        assert_allclose(actual.stderr, expected["se.fit"], rtol=1e-3)
    incomplete_predictions = fit.predict({"Days": [0, None, 0], "Subject": ["308", "308", None]})
    assert_allclose(
        incomplete_predictions, [PREDICTIONS["conditional"]["fit"][0], np.nan, np.nan], rtol=1e-5
    )
    assert_allclose(fit.predict(), fit.predict(SLEEP))
    with pytest.raises(ValueError, match="grouping factors"):
        fit.predict(random="Days")


def test_simulations_have_the_models_moments(fit):
    (random,), sigma = REFERENCE["random"], REFERENCE["dispersion"]["value"]
    z = np.c_[np.ones(10), np.arange(10)]
    loadings = z * random["sd"] @ np.linalg.cholesky(random["corr"])
    covariance_factor = np.linalg.cholesky(loadings @ loadings.T + sigma**2 * np.eye(10))
    mean = z @ [term["estimate"] for term in REFERENCE["fixed"]]
    whitened = np.linalg.solve(covariance_factor, (fit.simulate(500).reshape(-1, 10) - mean).T)
    # 9,000 subjects give standard errors of 0.011 to 0.015.
    assert_allclose(whitened.mean(axis=1), 0, atol=0.05)
    assert_allclose(np.cov(whitened), np.eye(10), atol=0.06)
    noise = fit.simulate(200, conditional=True) - fit.predict()
    assert_allclose(noise.std(), sigma, rtol=0.02)


def test_the_bootstrap_refits_the_simulations_without_compiling(fit, compilations):
    simulated = fit.simulate(4, seed=3)
    compilations.clear()
    result = fit.bootstrap(4, seed=3)
    assert not compilations
    # In a balanced design, the estimates are those of least squares.
    expected = np.polyfit(SLEEP.Days, simulated.T, 1)[::-1].T
    assert_allclose(result.draws[:, :2], expected, rtol=1e-4)
    assert_allclose(result.table(0.5)["upper"][:2], np.quantile(expected, 0.75, axis=0), rtol=1e-4)
    slope = fit.bootstrap(1, seed=3, statistic=lambda refit: refit.params["beta"][1])
    assert_allclose(slope.draws, expected[:1, 1:], rtol=1e-4)


def test_compare_takes_different_designs(fit):
    table = lj.compare(fit, fit_random_slopes(formula="Reaction ~ 1 + (Days | Subject)"))
    # From lme4's anova() of the two fits.
    assert_allclose(table["chi_squared"][1], 23.537, atol=1e-3)


def test_a_text_response_is_predicted_and_simulated_as_labels():
    table = pd.read_csv(ROOT / "examples/data/wine.csv")
    table["bitter"] = np.where(table.rating > 2, "yes", "no")
    fit = lj.glmm("bitter ~ temp + (1 | judge)", table, "binomial", method=lj.Laplace())
    assert "a success is 'yes'" in str(fit)
    assert set(fit.simulate().flat) == {"no", "yes"}
    probability = expit(fit.params["beta"].sum())
    variance = fit.covariance[:2, :2].sum() + fit.params["random"]["judge"]["sd"] ** 2
    actual = fit.predict({"temp": ["warm"], "judge": [99]}, stderr=True)
    assert_allclose(
        actual, [[probability], probability * (1 - probability) * variance**0.5], rtol=1e-6
    )
    with pytest.raises(ValueError, match=r"temp must be one of .* but is hot in row 0"):
        fit.predict({"temp": ["hot"], "judge": [1]})

    # Complete separation, in the shapes that are compiled already.
    table["bitter"] = table.temp
    with pytest.warns(lj.FitWarning, match="tempwarm") as caught:
        fit = lj.glmm("bitter ~ temp + (1 | judge)", table, "binomial", method=lj.Laplace())
    assert [warning.filename for warning in caught] == [__file__]
    assert "NOT CONVERGED" in str(fit)
