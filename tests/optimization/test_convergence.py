"""A fit converges to the optimum from poor starting values, or reports why it failed."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.scipy.stats import multivariate_normal, norm
from numpy.testing import assert_allclose
from scipy import optimize, stats

import laplace_jax as lj
from laplace_jax.optimization import accuracy
from tests.support import poisson_model
from tests.support.logistic_model import MODEL, compute_exact_fit, make_start, simulate

DATA = simulate(120, 6, 1.2)
QUADRATURE = lj.Quadrature(25)


@pytest.fixture(scope="module")
def exact():
    return compute_exact_fit(DATA)


def assert_matches_exact_fit(fit, exact, units=1.0):
    assert fit.converged
    assert not fit.boundary
    assert_allclose(fit.params["beta"] * units, exact[0], atol=1e-4)
    assert_allclose([fit.params["sd"], fit.log_likelihood], exact[1:], rtol=0, atol=1e-4)


def assert_fit_fails(*arguments, match, **options):
    with pytest.warns(lj.FitWarning, match=match) as caught:
        fit = lj.fit(*arguments, **options)
    assert len(caught) == 1
    assert not fit.converged
    assert "NOT CONVERGED" in str(fit.summary())
    return fit


def test_few_evaluations_and_no_compilation_for_a_second_fit(exact, compilations):
    lj.fit(MODEL, make_start(), simulate(120, 6, 0.8, seed=5), QUADRATURE)
    compilations.clear()
    fit = lj.fit(MODEL, make_start(sd=0.7), DATA, QUADRATURE)
    assert_matches_exact_fit(fit, exact)
    assert fit.evaluations <= 20
    assert not compilations


@pytest.mark.parametrize(
    ("beta", "sd"),
    [
        ((0, 0, 0), 1e-6),
        ((0, 0, 0), 1e-12),
        ((0, 0, 0), 300.0),
        ((0, 1000, 0), 1.0),
        ((50, 0, -300), 1e-3),
    ],
)
def test_poor_starts(exact, beta, sd):
    assert_matches_exact_fit(lj.fit(MODEL, make_start(beta, sd), DATA, QUADRATURE), exact)


@settings(max_examples=10)
@given(st.integers(0, 2**32 - 1))
def test_units_of_covariates_do_not_change_the_fit(exact, seed):
    units = 10.0 ** np.random.default_rng(seed).integers(-6, 7, 3)
    assert_matches_exact_fit(
        lj.fit(MODEL, make_start(), DATA | {"x": DATA["x"] * units}, QUADRATURE), exact, units
    )


def test_an_uncentred_covariate(exact):
    fit = lj.fit(MODEL, make_start(), DATA | {"x": DATA["x"] + np.array([0, 2000, 0])}, QUADRATURE)
    baseline = lj.fit(MODEL, make_start(), DATA, QUADRATURE)
    assert_allclose(fit.params["beta"][1:], exact[0][1:], atol=1e-4)
    assert_allclose(fit.stderr["beta"][1:], baseline.stderr["beta"][1:], rtol=1e-3)


def test_the_default_removes_laplaces_bias_on_binary_pairs():
    data = simulate(2000, 2, 2.0)
    beta, sd, log_likelihood = compute_exact_fit(data)
    fit = lj.fit(MODEL, make_start(), data)
    assert isinstance(fit.method, lj.Quadrature)
    assert fit.accuracy.ok
    assert abs(fit.params["sd"] - sd) < 0.05 * fit.stderr["sd"]
    assert np.all(np.abs(fit.params["beta"] - beta) < 0.05 * fit.stderr["beta"])
    assert_allclose(fit.log_likelihood, log_likelihood, rtol=0, atol=0.01)
    assert sd - lj.fit(MODEL, make_start(), data, lj.Laplace()).params["sd"] > 2 * fit.stderr["sd"]


def test_the_default_samples_where_a_grid_is_too_large():
    counts = np.random.default_rng(0).negative_binomial(2, 0.6, (150, 5))

    def log_f(b, shape, y):
        """Poisson counts with Gamma rates, which are negative binomial."""
        return (
            (y + shape) * b - 2.5 * jnp.exp(b) + shape * np.log(1.5) - jax.lax.lgamma(shape)
        ).sum()

    fit = lj.fit(lj.Model(log_f, np.zeros(5)), lj.positive(1.0), counts)
    optimum = optimize.minimize_scalar(
        lambda a: -stats.nbinom.logpmf(counts, a, 0.6).sum(), bounds=(1, 4)
    )
    assert isinstance(fit.method, lj.Importance)
    assert abs(fit.params - optimum.x) < 0.05 * fit.stderr


def test_a_warning_where_the_tolerance_exceeds_the_cost_limit(monkeypatch):
    monkeypatch.setattr(accuracy, "BUDGET", 4000 * 9)
    with pytest.warns(lj.FitWarning, match="was not reduced"):
        fit = lj.fit(MODEL, make_start(), simulate(2000, 2, 2.0))
    assert fit.converged
    assert not fit.accuracy.ok


def test_collinear_columns_are_reported():
    x = DATA["x"].copy()
    x[..., 2] = 0.37 * x[..., 1]
    fit = assert_fit_fails(
        MODEL, make_start(), DATA | {"x": x}, QUADRATURE, match=r"determine beta\[1\], beta\[2\]:"
    )
    assert np.isnan(fit.stderr["beta"]).tolist() == [False, True, True]


def test_separation_is_reported():
    x = DATA["x"].copy()
    x[..., 2] = DATA["y"] * (x[..., 2] > 1)
    assert_fit_fails(
        MODEL, make_start(), DATA | {"x": x}, QUADRATURE, match=r"determine beta\[2\]:"
    )
    complete = DATA | {"y": 1 * (DATA["x"][..., 1] > 0)}
    assert_fit_fails(MODEL, make_start(), complete, QUADRATURE, match=r"determine.*beta\[1\]")


def test_failure_at_the_start_is_explained():
    x = DATA["x"].copy()
    x[7, 0, 1] = np.nan
    assert_fit_fails(
        MODEL, make_start(), DATA | {"x": x}, QUADRATURE, match="starting values.*position 7"
    )
    assert lj.fit(
        MODEL, make_start(), DATA | {"x": x}, QUADRATURE, weights=np.arange(120) != 7
    ).converged


def make_gaussian_model(mean):
    """y = mean(params) + b + e with unit variances, so that the estimated mean is the average."""
    return lj.Model(lambda b, p, y: norm.logpdf(y, mean(p) + b) + norm.logpdf(b), 0.0)


Y = np.random.default_rng(0).normal(3, 1.4, 40)


def test_a_stationary_start_that_is_not_a_maximum():
    fit = lj.fit(make_gaussian_model(lambda a: a**2), 0.0, Y, lj.Laplace())
    assert_allclose(fit.params**2, Y.mean(), rtol=1e-6)
    inflection = lj.fit(make_gaussian_model(lambda a: a**3), 0.0, Y, lj.Laplace())
    assert_allclose(inflection.params**3, Y.mean(), rtol=1e-6)


def test_a_curved_ridge_and_an_unused_parameter_are_reported():
    model = make_gaussian_model(lambda p: p["a"] * p["b"])
    for initial in (0.0, 0.5):
        fit = assert_fit_fails(
            model, {"a": initial, "b": 2 * initial}, Y, lj.Laplace(), match="determine a, b:"
        )
        assert_allclose(fit.params["a"] * fit.params["b"], Y.mean(), rtol=1e-4)
    start_with_unused = {"a": 1.0, "b": lj.fixed(1.0), "c": lj.positive(1.0)}
    fit = assert_fit_fails(model, start_with_unused, Y, lj.Laplace(), match="determine c:")
    assert_allclose(fit.stderr["a"], np.sqrt(2 / 40), rtol=1e-4)


def test_trial_points_that_fail_cause_backtracking():
    fit = lj.fit(make_gaussian_model(lambda a: -jnp.log(a)), 1.0, Y, lj.Laplace())
    assert_allclose(fit.params, np.exp(-Y.mean()), rtol=1e-6)


def test_markers_keep_estimates_in_range():
    model = make_gaussian_model(lambda p: p["a"] + p["known"][0])
    for lower, upper in [(0, 10), (-np.inf, 5), (0.5, np.inf)]:
        fit = lj.fit(
            model, {"a": lj.interval(1.0, lower, upper), "known": lj.fixed([0.5])}, Y, lj.Laplace()
        )
        assert_allclose(
            [fit.params["a"], fit.stderr["a"]], [Y.mean() - 0.5, np.sqrt(2 / 40)], rtol=1e-4
        )
        assert (fit.params["known"], fit.stderr["known"], fit.names) == ([0.5], [0], ["a"])
    capped = lj.fit(model, {"a": lj.interval(1.0, 0, 2), "known": lj.fixed([0.0])}, Y, lj.Laplace())
    assert capped.converged
    assert capped.boundary == ["a"]
    assert 2 - 1e-5 < capped.params["a"] <= 2


def test_a_perfect_correlation_is_a_boundary():
    rng = np.random.default_rng(0)
    z = np.column_stack([np.ones(6), np.linspace(-1, 1, 6)])
    noise = rng.normal(size=(30, 6))
    # With no noise along z, the clusters' own lines vary in one direction only.
    y = 2 + rng.normal(size=(30, 1)) * (z @ [1.0, 0.8]) + noise - noise @ z @ np.linalg.pinv(z)
    model = lj.Model.from_rows(
        lambda b, p, row: norm.logpdf(row["y"], p["mean"] + row["z"] @ b, p["sigma"]),
        lambda b, p, _: multivariate_normal.logpdf(b, jnp.zeros(2), p["omega"]),
        np.zeros(2),
    )
    params = {"mean": 0.0, "sigma": lj.positive(1.0), "omega": lj.covariance(np.eye(2))}
    fit = lj.fit(model, params, {"y": y, "z": np.tile(z, (30, 1, 1))}, lj.Laplace())

    def compute_loss(t):
        covariance = np.outer(z @ t[2:], z @ t[2:]) + t[1] ** 2 * np.eye(6)
        return -stats.multivariate_normal.logpdf(y - t[0], cov=covariance).sum()

    optimum = optimize.minimize(compute_loss, [2, 1, 1, 1])
    assert fit.converged
    assert fit.boundary == ["omega[1,0]"]
    assert_allclose(fit.log_likelihood, -optimum.fun, rtol=0, atol=1e-5)
    assert_allclose(fit.params["omega"], np.outer(optimum.x[2:], optimum.x[2:]), rtol=1e-3)
    assert np.isfinite([fit.stderr["mean"], fit.stderr["sigma"]]).all()
    assert "On the boundary: omega[1,0]" in str(fit.summary())


@pytest.mark.parametrize(("cluster_count", "parameter_count"), [(1, 4), (3, 8), (40, 80)])
def test_more_parameters_than_clusters(cluster_count, parameter_count):
    rng = np.random.default_rng(0)
    x, y = (
        rng.normal(size=(cluster_count, 30, parameter_count))
        * np.geomspace(0.1, 10, parameter_count),
        rng.normal(size=(cluster_count, 30)),
    )
    model = lj.Model.from_rows(
        lambda b, beta, row: norm.logpdf(row["y"], row["x"] @ beta + b),
        lambda b, *_: norm.logpdf(b),
        0.0,
    )
    fit = lj.fit(model, np.zeros(parameter_count), {"x": x, "y": y}, lj.Laplace())
    weighted = np.linalg.inv(np.eye(30) + 1) @ x
    covariance = np.linalg.inv(np.einsum("cij,cik->jk", weighted, x))
    errors = np.sqrt(np.diag(covariance))
    assert_allclose(
        (fit.params - covariance @ np.einsum("cij,ci->j", weighted, y)) / errors, 0, atol=1e-4
    )
    assert_allclose(fit.stderr, errors, rtol=1e-4)


@pytest.mark.parametrize("form", ["rows", "whole"])
def test_ragged_data_with_weights(form):
    table = poisson_model.simulate([3, 1, 80, 3, 1, 3, 80, 1])
    weights = np.array([1, 2, 1, 0, 1, 3, 1, 1])
    base = poisson_model.FORMS[form]
    fit = lj.fit(
        base, [0.0, 0.0, lj.positive(1.0)], lj.group(table, "g"), lj.Laplace(), weights=weights
    )
    optimum = optimize.minimize(
        lambda p: -weights @ poisson_model.compute_expected(table, p)[0], poisson_model.PARAMS
    )
    assert_allclose(fit.params, optimum.x, atol=1e-4)


def test_a_prior_moves_the_estimate_and_not_the_log_likelihood():
    fit = lj.fit(
        make_gaussian_model(lambda a: a),
        0.0,
        Y,
        lj.Laplace(),
        log_prior=lambda a: norm.logpdf(a, 0, 0.1),
    )
    assert_allclose([fit.params, fit.stderr], [20 * Y.mean() / 120, 120**-0.5], rtol=1e-5)
    assert_allclose(fit.log_likelihood, stats.norm.logpdf(Y, fit.params, np.sqrt(2)).sum())


def test_labels_counted_from_one_raise_index_error():
    model = lj.Model.from_rows(
        lambda b, means, row: norm.logpdf(row["y"], means[row["arm"]] + b),
        lambda b, *_: norm.logpdf(b),
        0.0,
    )
    table = {"g": np.arange(40), "y": Y, "arm": np.arange(40) % 2}
    with pytest.raises(IndexError, match="count from 1"):
        lj.fit(model, np.zeros(2), lj.group(table | {"arm": table["arm"] + 1}, "g"), lj.Laplace())
    fit = lj.fit(model, np.zeros(2), lj.group(table, "g"), lj.Laplace())
    assert_allclose(fit.params, [Y[::2].mean(), Y[1::2].mean()], rtol=1e-6)


@pytest.mark.parametrize("grouped", [False, True])
def test_optax_on_minibatches_of_a_large_model(grouped):
    rng = np.random.default_rng(0)
    x, truth = rng.normal(size=(600, 250)), rng.normal(size=250)
    table = {"g": np.arange(600) // 3, "x": x, "y": x @ truth}
    data = (
        lj.group(table, "g")
        if grouped
        else {k: v.reshape(200, 3, *v.shape[1:]) for k, v in table.items()}
    )
    model = lj.Model.from_rows(
        lambda b, beta, row: norm.logpdf(row["y"], row["x"] @ beta + b),
        lambda b, *_: norm.logpdf(b),
        0.0,
    )
    options = {"optimizer": optax.sgd(0.05), "steps": 800, "batch_size": 50}
    fit = assert_fit_fails(model, np.zeros(250), data, match="unchecked", **options)
    assert_allclose(fit.params, truth, atol=1e-3)


def test_a_small_optax_fit_is_finished_and_checked():
    fit = lj.fit(
        make_gaussian_model(lambda a: a), 0.0, Y, lj.Laplace(), optimizer=optax.adam(0.1), steps=20
    )
    assert fit.converged
    assert_allclose(fit.params, Y.mean(), rtol=1e-6)


def test_progress_is_shown_only_when_requested(capsys):
    lj.fit(make_gaussian_model(lambda a: a), 0.0, Y, lj.Laplace())
    assert capsys.readouterr() == ("", "")
    lj.fit(make_gaussian_model(lambda a: a), 0.0, Y, lj.Laplace(), progress=True)
    assert (
        f"evaluation 1: {stats.norm.logpdf(Y, 0, np.sqrt(2)).sum():.4f}" in capsys.readouterr().err
    )


def test_invalid_arguments_are_reported():
    model = make_gaussian_model(lambda a: a)
    with jax.enable_x64(False), pytest.raises(RuntimeError, match="jax_enable_x64"):
        lj.fit(model, 0.0, Y)
    with pytest.raises(ValueError, match='"auto"'):
        lj.fit(model, 0.0, Y, "laplace")
    with pytest.raises(ValueError, match="No parameter is free"):
        lj.fit(model, lj.fixed(0.0), Y)
    with pytest.raises(ValueError, match="limit of 2000"):
        lj.fit(model, np.zeros(5000), Y)
    with pytest.raises(ValueError, match="strictly between 0"):
        lj.positive(0.0)
    with pytest.raises(ValueError, match="positive definite"):
        lj.covariance(np.ones((2, 2)) - np.eye(2))
