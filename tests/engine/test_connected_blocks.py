"""What independent clusters offer, on several factors and under REML."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import optimize

import laplace_jax as lj

# Two blocks, of 2 and 3 latents.
SMALL = {
    "class": np.array([0, 0, 1, 1, 2]),
    "school": np.array([0, 0, 1, 1, 1]),
    "y": np.array([0.0, 1.0, 4.0, 2.0, 0.0]),
}


def build_nested_model(log_lik, initial=0.0):
    priors = dict.fromkeys(["class", "school"], lambda b, p, _: norm.logpdf(b, 0, p["sd"]))
    return lj.Model.from_rows(log_lik, priors, dict.fromkeys(priors, initial))


def compute_poisson_term(b, p, row):
    eta = p["mean"] + b["class"] + b["school"]
    return row["y"] * eta - jnp.exp(eta)


POISSON, PARAMS = build_nested_model(compute_poisson_term), {"mean": 0.2, "sd": 0.8}


def integrate_on_grid():
    """Each block's log integral, and each class's posterior mean of exp(b)."""
    grid = np.arange(-6, 6, 0.04)
    prior = 0.04 * np.exp(-(grid**2) / (2 * 0.8**2)) / (0.8 * np.sqrt(2 * np.pi))
    eta = 0.2 + grid[:, None] + grid
    terms = [
        np.exp(sum(y * eta - np.exp(eta) for y in SMALL["y"][SMALL["class"] == k]))
        for k in range(3)
    ]
    given_school, weighted = np.array(terms) @ prior, np.array(terms) @ (prior * np.exp(grid))
    joint = np.array([given_school[0], given_school[1] * given_school[2]])
    integrals, block = joint @ prior, [0, 1, 1]
    return np.log(integrals), (joint[block] * weighted / given_school) @ prior / integrals[block]


def test_diagnose_measures_each_blocks_error():
    data = lj.group(SMALL, ["class", "school"])
    report = POISSON.diagnose(PARAMS, data, tolerance=1e-4)
    assert_allclose(report.reference, integrate_on_grid()[0], atol=2e-5)
    assert not report.reliable.any()
    assert np.isnan(report.eigenvalues).sum(axis=1).tolist() == [1, 0]
    assert report.mode["class"].shape == (3,)
    assert "school 1" in repr(report)


def test_expectation_takes_a_function_for_each_factor():
    data = lj.group(SMALL, ["class", "school"])
    means = POISSON.expectation({"class": lambda b, p, level: jnp.exp(b)}, PARAMS, data)
    assert list(means) == ["class"]
    assert_allclose(means["class"], integrate_on_grid()[1], rtol=1e-4)
    with pytest.raises(TypeError, match="g must be a dict from some of"):
        POISSON.expectation(lambda b, p, level: b, PARAMS, data)


def test_quadrature_in_a_box_equals_that_of_one_dense_integral():
    model = lj.Model.from_rows(*POISSON.log_f, POISSON.latent, bounds=(-1.0, 1.5))
    actual = lj.marginal(model, PARAMS, lj.group(SMALL, ["class", "school"]), lj.Quadrature(40))
    nodes, weights = np.polynomial.legendre.leggauss(40)
    grid = 0.25 + 1.25 * nodes
    prior, eta = 1.25 * weights * np.exp(norm.logpdf(grid, 0, 0.8)), 0.2 + grid[:, None] + grid
    assert_allclose(
        actual.log_value[0], np.log(prior @ np.exp(eta - 2 * np.exp(eta)) @ prior), 1e-6
    )


def test_restarts_find_the_heavier_mode_of_each_block():
    def log_lik(b, p, row):
        return (
            jnp.logaddexp(-8 * b["class"] ** 2, 20 - 8 * (b["class"] - 4) ** 2) - b["school"] ** 2
        )

    data, model = lj.group(SMALL, ["class", "school"]), build_nested_model(log_lik)
    result = lj.marginal(model, {"sd": 3.0}, data, solver=lj.Newton(restarts=8))
    precision = 16 * np.bincount(SMALL["class"])
    assert_allclose(result.mode["class"], 4 * precision / (precision + 1 / 9))


@pytest.fixture(scope="module")
def nested_fit():
    rng, rows = np.random.default_rng(1), np.arange(72)
    effects = rng.normal(0, 0.7, 24)[rows // 3] + rng.normal(0, 0.7, 12)[rows // 6]
    table = {"class": rows // 3, "school": rows // 6, "y": 1.0 * rng.poisson(np.exp(1 + effects))}
    start = {"mean": 0.0, "sd": lj.positive(1.0)}
    return start, lj.fit(POISSON, start, lj.group(table, ["class", "school"]), lj.Laplace())


def test_delta_by_level_equals_delta_with_all_latents(nested_fit):
    fit = nested_fit[1]
    actual = fit.delta({"school": lambda b, p, level: jnp.exp(p["mean"] + b)}, "cluster")
    expected = fit.delta(lambda b, p: {"school": jnp.exp(p["mean"] + b["school"])}, "all")
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-9), actual, expected)


def test_minibatches_of_blocks_cover_the_data_and_train_a_fit(nested_fit):
    start, fit = nested_fit
    batches = list(fit.data.batches(4, jax.random.key(0)))
    for batch in batches:
        result = lj.marginal(POISSON, fit.params, batch.data)
        assert_allclose(result.log_value, fit.marginal.log_value[batch.indices], rtol=1e-9)
    assert sorted(np.hstack([batch.indices for batch in batches])) == list(range(12))
    options = {"optimizer": optax.adam(0.1), "steps": 30, "batch_size": 4}
    trained = lj.fit(POISSON, start, fit.data, lj.Laplace(), **options)
    assert_allclose(trained.log_likelihood, fit.log_likelihood, atol=1e-6)
    assert trained.evaluations - 30 <= fit.evaluations


Y = np.random.default_rng(2).normal(size=(12, 1)) + np.random.default_rng(3).normal(size=(12, 3))
START = {"mean": lj.integrated(0.0), "sd": lj.positive(1.0)}
LINEAR = lj.Model.from_predictions(
    lambda b, p, row: (p["mean"] + b, 1.0), lambda p, _: p["sd"] ** 2, 0.0
)


def maximise_restricted(weights, prior_precision=0.0):
    """The SD, mean, its variance and the log-likelihood, for a prior N(0, 1 / prior_precision)."""
    means, within = Y.mean(axis=1), 3 * Y.var(axis=1)

    def evaluate(sd):
        variance = sd**2 + 1 / 3
        precision = weights.sum() / variance + prior_precision
        mean = weights @ means / variance / precision
        terms = (
            3 * np.log(2 * np.pi) + np.log(3 * variance) + within + (means - mean) ** 2 / variance
        )
        deviance = weights @ terms + prior_precision * mean**2 + np.log(precision / (2 * np.pi))
        return sd, mean, 1 / precision, -deviance / 2

    best = optimize.minimize_scalar(
        lambda sd: -evaluate(sd)[3], bounds=(0.1, 5), options={"xatol": 1e-9}
    )
    return evaluate(best.x)


def summarise_fit(fit):
    return fit.params["sd"], fit.params["mean"], fit.stderr["mean"] ** 2, fit.log_likelihood


@pytest.mark.parametrize("method", [lj.FO(), lj.FOCE()])
def test_a_linearisation_under_reml_is_exact_for_a_linear_model(method):
    fit = lj.fit(LINEAR, START, {"y": Y}, method)
    assert_allclose(summarise_fit(fit), maximise_restricted(np.ones(12)), rtol=1e-5)


@pytest.mark.parametrize("method", ["auto", lj.FOCE()], ids=str)
def test_weights_under_reml_count_copies_of_a_cluster(method):
    weights, y = np.array([2, 0.5, 0, 3, *[1] * 8]), Y.copy()
    y[2] = np.nan
    fit = lj.fit(LINEAR, START, {"y": y}, method, weights=weights)
    assert_allclose(summarise_fit(fit), maximise_restricted(weights), rtol=1e-5)
    assert fit.rows == 3 * weights.sum()
    with pytest.raises(ValueError, match="both weights and integrated parameters"):
        lj.fit(LINEAR, START, {"y": y}, lj.Quadrature(1), weights=weights)


def test_weights_under_reml_equal_copies_of_crossed_blocks():
    rows, model = np.arange(36), build_nested_model(compute_poisson_term)
    model = lj.Model.from_rows(*model.log_f, model.latent, bounds=(-9.0, 9.0))
    y = 1.0 * np.random.default_rng(0).poisson(1 + 3 * (rows // 2 % 3) + rows % 2)
    table = {"class": rows // 2, "school": rows % 2 + 2 * (rows // 12), "y": y}
    copies = {name: np.r_[x[:24], x[:12] + 100 * (name != "y")] for name, x in table.items()}
    actual, expected = (
        lj.fit(model, START, lj.group(own, ["class", "school"]), lj.Laplace(), weights=weights)
        for own, weights in [(table, [2, 1, 0]), (copies, None)]
    )
    assert_allclose(summarise_fit(actual), summarise_fit(expected), rtol=1e-5)


def test_reml_reports_the_modes_that_the_search_found():
    rng = np.random.default_rng(0)
    b, x = rng.normal(2, 0.3, (10, 1)), rng.normal(size=(10, 3))
    data = {"x": x, "y": b**2 + x + 0.3 * rng.normal(size=x.shape)}
    model = lj.Model.from_rows(
        lambda b, p, row: norm.logpdf(row["y"], b**2 + p["mean"] * row["x"], p["sd"]),
        lambda b, p, _: norm.logpdf(b, 2),
        -1.0,
    )
    assert_allclose(lj.fit(model, START, data, lj.Laplace()).marginal.mode, b[:, 0], atol=0.2)


def test_a_batch_keeps_its_blocks_in_order_whichever_factor_has_more_levels():
    a, b = np.r_[0, 0, 0, 1, 1, 2:9], np.r_[2, 3, 4, 0, 1, [5] * 7]
    data = lj.group({"a": a, "b": b}, ["a", "b"])
    for size in (1, 2):
        for batch in data.batches(size, jax.random.key(0)):
            assert batch.data.sizes.tolist() == data.sizes[batch.indices].tolist()
            assert list(batch.data.blocks) == list(data.blocks)


def test_a_prior_on_an_integrated_parameter_is_part_of_the_integral():
    fit = lj.fit(LINEAR, START, {"y": Y}, log_prior=lambda p: -2 * p["mean"] ** 2)
    assert_allclose(summarise_fit(fit), maximise_restricted(np.ones(12), 4.0), rtol=1e-5)


def test_robust_errors_under_reml_are_the_sandwich_of_the_cluster_means():
    fit = lj.fit(LINEAR, START, {"y": Y})
    assert_allclose(fit.robust_stderr["mean"], Y.mean(axis=1).std() / 12**0.5, rtol=1e-6)
