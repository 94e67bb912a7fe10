"""Inference on a balanced one-way Gaussian model, where every result has a closed form."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from jax.scipy.stats import multivariate_normal, norm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import laplace_jax as lj
from tests.support import logistic_model
from tests.support.oracles import compute_central_differences
from tests.support.reference_models import (
    FITS,
    load_grouped_data,
    make_naive_start,
    make_natural_model,
)

plt.switch_backend("agg")

CLUSTER_COUNT, CLUSTER_SIZE = 12, 5
_rng = np.random.default_rng(1)
Y = (
    10
    + 2 * _rng.normal(size=(CLUSTER_COUNT, 1))
    + _rng.standard_t(5, size=(CLUSTER_COUNT, CLUSTER_SIZE))
)
LABELS = np.array([f"<b>$_{k:02}^$" for k in range(CLUSTER_COUNT)])
ORDER = _rng.permutation(Y.size)
TABLE = {"g": np.repeat(LABELS, CLUSTER_SIZE)[ORDER], "y": Y.ravel()[ORDER]}
MODEL = lj.Model.from_rows(
    lambda b, p, row: norm.logpdf(row["y"], p["mean"] + b, p["sigma"]),
    lambda b, p, _: norm.logpdf(b, 0, p["tau"]),
    0.0,
)
START = {"mean": 0.0, "sigma": lj.positive(1.0), "tau": lj.positive(1.0)}

WITHIN = Y.var(axis=1, ddof=1).mean()
MLE = np.array([Y.mean(), np.sqrt(WITHIN), np.sqrt(Y.mean(axis=1).var() - WITHIN / CLUSTER_SIZE)])


def compute_cluster_log_likelihoods(theta, y=Y):
    return stats.multivariate_normal.logpdf(
        y - theta[0], cov=theta[1] ** 2 * np.eye(y.shape[1]) + theta[2] ** 2
    )


def compute_scores(theta):
    return compute_central_differences(compute_cluster_log_likelihoods, theta, 1e-4)


COVARIANCE = np.linalg.inv(
    -compute_central_differences(lambda theta: compute_scores(theta).sum(axis=0), MLE, 1e-4)
)


def compute_modes(theta):
    return (
        (Y.mean(axis=1) - theta[0]) * theta[2] ** 2 / (theta[2] ** 2 + theta[1] ** 2 / CLUSTER_SIZE)
    )


CONDITIONAL_VARIANCE = 1 / (CLUSTER_SIZE / MLE[1] ** 2 + 1 / MLE[2] ** 2)


@pytest.fixture(scope="module")
def fit():
    return lj.fit(MODEL, START, lj.group(TABLE, "g"), lj.Laplace())


def test_covariance_sandwich_and_criteria(fit):
    assert fit.names == ["mean", "sigma", "tau"]
    assert_allclose(list(fit.params.values()), MLE, rtol=1e-6)
    assert_allclose(fit.covariance, COVARIANCE, rtol=1e-3, atol=1e-4)
    sandwich = COVARIANCE @ compute_scores(MLE).T @ compute_scores(MLE) @ COVARIANCE
    assert_allclose(fit.robust_covariance, sandwich, rtol=1e-3, atol=1e-4)
    assert_allclose(list(fit.robust_stderr.values()), np.sqrt(np.diag(sandwich)), rtol=1e-3)
    deviance = -2 * compute_cluster_log_likelihoods(MLE).sum()
    assert_allclose([fit.aic, fit.bic], [deviance + 6, deviance + 3 * np.log(60)])


def test_wald_intervals_respect_the_range(fit):
    table, half_width = fit.table(level=0.9), stats.norm.ppf(0.95) * np.sqrt(np.diag(COVARIANCE))
    assert_allclose(
        table["lower"], [MLE[0] - half_width[0], *(MLE * np.exp(-half_width / MLE))[1:]], rtol=1e-3
    )
    assert_allclose(
        table["upper"], [MLE[0] + half_width[0], *(MLE * np.exp(half_width / MLE))[1:]], rtol=1e-3
    )
    assert_allclose(table["z"], [MLE[0] / np.sqrt(COVARIANCE[0, 0]), np.nan, np.nan], rtol=1e-3)


def compute_profile_deviance(index, value, y=Y, start_values=MLE):
    def compute_deviance(free_parameters):
        return (
            -2 * compute_cluster_log_likelihoods(np.insert(free_parameters, index, value), y).sum()
        )

    return optimize.minimize(compute_deviance, np.delete(start_values, index)).fun


def test_profile_intervals(fit):
    table = fit.profile_intervals()
    assert np.all((table["lower"] < MLE) & (table["upper"] > MLE))
    for index in range(3):
        for endpoint in ("lower", "upper"):
            deviance_increase = (
                compute_profile_deviance(index, table[endpoint][index])
                + 2 * compute_cluster_log_likelihoods(MLE).sum()
            )
            assert_allclose(deviance_increase, stats.chi2.ppf(0.95, 1), atol=5e-3)


def test_profile_of_a_covariance_entry(fit):
    model = lj.Model.from_rows(
        lambda b, p, row: norm.logpdf(row["y"], p["mean"] + b[0], p["sigma"]),
        lambda b, p, _: multivariate_normal.logpdf(b, jnp.zeros(1), p["omega"]),
        np.zeros(1),
    )
    start = {
        "mean": 0.0,
        "sigma": lj.positive(1.0),
        "omega": lj.covariance(np.eye(1), diagonal=True),
    }
    for endpoint in lj.fit(model, start, {"y": Y}, lj.Laplace()).profile("omega[0,0]").interval:
        deviance_increase = (
            compute_profile_deviance(2, np.sqrt(endpoint))
            + 2 * compute_cluster_log_likelihoods(MLE).sum()
        )
        assert_allclose(deviance_increase, stats.chi2.ppf(0.95, 1), atol=5e-3)


def test_a_zero_variance_has_a_profile_interval_from_zero():
    reference = FITS["dyestuff2_ml"]
    data = load_grouped_data(reference)
    fit = lj.fit(make_natural_model(reference), make_naive_start(reference), data, lj.Laplace())
    assert fit.boundary == ["sd[0]"]
    assert np.isnan(fit.stderr["sd"])
    lower, upper = fit.profile("sd[0]").interval
    y = fit.delta(lambda b, p, row: row["y"], "row").estimate.reshape(6, 5)
    deviance_increase = compute_profile_deviance(2, upper, y, [5, 3, 0]) + 2 * reference["loglik"]
    assert lower == 0
    assert_allclose(deviance_increase, stats.chi2.ppf(0.95, 1), atol=5e-3)


def compute_standard_errors(function, conditional=0.0):
    jacobian = compute_central_differences(function, MLE)
    return np.sqrt(np.einsum("...i,ij,...j", jacobian, COVARIANCE, jacobian) + conditional)


def test_delta_method(fit):
    icc = fit.delta(lambda p: {"icc": p["tau"] ** 2 / (p["tau"] ** 2 + p["sigma"] ** 2)})
    assert_allclose(icc.estimate["icc"], MLE[2] ** 2 / (MLE[1:] ** 2).sum(), rtol=1e-6)
    assert_allclose(
        icc.stderr["icc"],
        compute_standard_errors(lambda t: t[2] ** 2 / (t[1:] ** 2).sum()),
        rtol=1e-3,
    )

    errors = compute_standard_errors(
        lambda theta: theta[0] + compute_modes(theta), CONDITIONAL_VARIANCE
    )
    clusters = fit.delta(lambda b, p, _: p["mean"] + b, latents="cluster")
    assert_allclose(clusters.estimate, MLE[0] + compute_modes(MLE), rtol=1e-6)
    assert_allclose(clusters.stderr, errors, rtol=1e-4)
    residuals = fit.delta(lambda b, p, row: row["y"] - p["mean"] - b, latents="row")
    assert_allclose(
        residuals.estimate, (Y - MLE[0] - compute_modes(MLE)[:, None]).ravel()[ORDER], atol=1e-5
    )
    assert_allclose(residuals.stderr, np.repeat(errors, CLUSTER_SIZE)[ORDER], rtol=1e-4)
    contrast = fit.delta(lambda b, p: b[:2] - b[2], latents="all")
    exact = compute_standard_errors(
        lambda theta: compute_modes(theta)[:2] - compute_modes(theta)[2], 2 * CONDITIONAL_VARIANCE
    )
    assert_allclose(contrast.stderr, exact, rtol=1e-4)


def test_standard_errors_of_250_000_predictions():
    y = np.random.default_rng(0).normal(size=(50_000, 5)) + np.random.default_rng(1).normal(
        size=(50_000, 1)
    )
    start = {"mean": 0.0, "sigma": lj.fixed(1.0), "tau": lj.fixed(1.0)}
    fit = lj.fit(MODEL, start, {"y": y}, lj.Laplace())
    errors = fit.delta(lambda b, p, row: p["mean"] + b, latents="row").stderr
    assert errors.shape == (250_000,)
    assert_allclose(errors, np.sqrt(1 / 6 + 1.2 / 50_000 / 36), rtol=1e-9)


def test_latents_by_label_as_frames(fit):
    for frame in (fit.latents().to_pandas(), fit.latents().to_polars()):
        assert_array_equal(frame["cluster"], LABELS)
        assert_allclose(frame["b"], compute_modes(MLE), atol=1e-5)
        assert_allclose(frame["sd(b)"], np.sqrt(CONDITIONAL_VARIANCE), rtol=1e-6)


def test_names_and_labels_are_escaped_in_html(fit):
    assert "<b>" not in fit.latents()._repr_html_()
    assert "&lt;b&gt;" in fit.latents()._repr_html_()
    model = lj.Model(lambda b, p, y: norm.logpdf(y, p["<i>"] + b) + norm.logpdf(b), 0.0)
    with pytest.warns(lj.FitWarning):
        html = lj.fit(model, {"<i>": 0.0, "<u>": 0.0}, Y[:, 0], lj.Laplace())._repr_html_()
    assert "<i>" not in html
    assert "<u>" not in html
    assert "determine &lt;u&gt;" in html


def test_plots(fit):
    caterpillar, profile = fit.plot_latents(), fit.profile("tau").plot()
    caterpillar.canvas.draw()
    axes = caterpillar.axes[0]
    assert_allclose(axes.lines[0].get_xdata(), np.sort(compute_modes(MLE)), atol=1e-5)
    assert [label.get_text() for label in axes.get_yticklabels()] == list(
        LABELS[np.argsort(compute_modes(MLE))]
    )
    for value, z in profile.axes[0].lines[0].get_xydata()[::4]:
        assert_allclose(
            z**2,
            compute_profile_deviance(2, value) + 2 * compute_cluster_log_likelihoods(MLE).sum(),
            atol=1e-4,
        )
    plt.close("all")


def test_comparison_evaluates_both_fits_by_one_method():
    data, make_start = logistic_model.simulate(150, 3, 2.0), logistic_model.make_start
    reduced = data | {"x": data["x"][..., :2]}
    large = lj.fit(logistic_model.MODEL, make_start(), data, lj.Quadrature(30))
    small = lj.fit(logistic_model.MODEL, make_start((0, 0)), reduced, lj.Laplace())
    table = lj.compare(large, small)
    exact = [
        logistic_model.compute_exact_fit(d)[2] for d in (data | {"x": data["x"] * [1, 1, 0]}, data)
    ]
    assert list(table["fit"]) == ["second", "first"]
    assert_allclose(table["log_likelihood"], exact, rtol=0, atol=1e-3)
    assert_allclose(table["p"][1], stats.chi2.sf(2 * (exact[1] - exact[0]), 1), rtol=1e-3)
    with pytest.raises(ValueError, match="equally many"):
        lj.compare(large, large)
    weighted = lj.fit(
        logistic_model.MODEL, make_start((0, 0)), reduced, lj.Laplace(), weights=np.full(150, 2)
    )
    with pytest.raises(ValueError, match="same clusters"):
        lj.compare(large, weighted)
