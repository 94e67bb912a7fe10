"""A fit's result is independent of its partitioning, threading and program reuse."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar
from scipy.special import digamma, logsumexp

import laplace_jax as lj
from tests.support.logistic_model import MODEL, make_start, simulate
from tests.support.poisson_model import PARAMS, ROWS
from tests.support.poisson_model import simulate as simulate_counts


@pytest.mark.parametrize("method", [lj.Laplace(), lj.Quadrature(7)], ids=str)
def test_a_fit_over_many_partitions_is_the_maximum_of_the_marginal(method):
    rng = np.random.default_rng(0)
    table = simulate_counts([*rng.integers(1, 12, 5000), 30_000])
    data, weights = lj.group(table, "g"), rng.integers(0, 3, 5001) + (np.arange(5001) == 5000)
    fit = lj.fit(ROWS, [0.0, 0.0, lj.positive(1.0)], data, method, weights=weights)

    def compute_total(params):
        result = lj.marginal(ROWS, params, data, method, weights=weights)
        return result.total, result

    gradient, result = jax.grad(compute_total, has_aux=True)(np.array(fit.params))
    assert_allclose(gradient * np.array(fit.stderr), 0, atol=1e-4)
    assert_allclose(fit.log_likelihood, result.total, rtol=1e-12)
    assert_allclose(fit.marginal.mode, result.mode, atol=1e-8)


def test_similar_data_and_other_rules_reuse_the_programs(compilations):
    lj.fit(MODEL, make_start(), simulate(120, 6, 1.0), lj.Quadrature(9))
    compilations.clear()
    assert lj.fit(MODEL, make_start(), simulate(120, 6, 1.0, seed=1), lj.Quadrature(31)).converged
    assert not compilations
    counts = [0.0, 0.0, lj.positive(1.0)]
    lj.fit(ROWS, counts, lj.group(simulate_counts([4] * 203), "g"), lj.Laplace())
    compilations.clear()
    assert lj.fit(ROWS, counts, lj.group(simulate_counts([4] * 197), "g"), lj.Laplace()).converged
    assert not compilations


def test_padding_lanes_beside_large_clusters_leave_the_gradient_finite():
    data = lj.group(simulate_counts([900] * 17), "g")
    gradient = jax.grad(lambda p, method: lj.marginal(ROWS, p, data, method).total)
    assert_allclose(gradient(PARAMS, lj.Quadrature(5)), gradient(PARAMS, lj.Laplace()), atol=0.05)


def test_padding_lanes_tolerate_nodes_outside_the_domain():
    model = lj.Model.from_rows(lambda b, *_: -b, lambda b, a, _: a * jnp.log(b), 30.0)
    data = lj.group({"g": np.arange(17)}, "g")
    gradient = jax.grad(lambda a: lj.marginal(model, a, data, lj.Quadrature(60)).total)(30.0)
    assert_allclose(gradient, 17 * digamma(31), rtol=1e-6)


def test_a_fit_whose_prior_solves_for_each_cluster():
    y = np.random.default_rng(0).normal(size=(3000, 8)) * 2
    model = lj.Model(
        lambda b, v, y: (
            lj.families.Gaussian(b, 1.0).log_prob(y).sum()
            + lj.families.MultivariateNormal(v * jnp.eye(8)).log_prob(b)
        ),
        np.zeros(8),
    )
    fit = lj.fit(model, lj.positive(1.0), y)
    assert_allclose(fit.params, (y**2).mean() - 1, rtol=1e-6)


def test_threads_that_each_factor_a_matrix_for_every_cluster():
    """Overlapping batched LAPACK calls once deadlocked jaxlib's thread pool."""
    rng = np.random.default_rng(0)
    scales = rng.uniform(0.5, 2, (2000, 1))
    data = {"y": 2 * scales * rng.normal(size=(2000, 6)), "scale": scales[:, 0]}

    def log_f(b, v, cluster):
        unit = cluster["scale"]
        prior = lj.families.MultivariateNormal(v * unit**2 * jnp.eye(6)).log_prob(b)
        return lj.families.Gaussian(b, unit).log_prob(cluster["y"]).sum() + prior

    def fit_variance(start):
        return lj.fit(lj.Model(log_f, np.zeros(6)), lj.positive(start), data).params

    estimates = [fit_variance(1.0)]
    with ThreadPoolExecutor(4) as pool:
        estimates += pool.map(fit_variance, np.linspace(0.5, 9, 8), timeout=600)
    assert_allclose(estimates, ((data["y"] / scales) ** 2).mean() - 1, rtol=1e-6)


def test_a_raw_key_is_checked_by_a_typed_one():
    counts = np.random.default_rng(0).poisson(0.3, (100, 5))
    model = lj.Model(lambda b, a, y: (y * (a + b) - jnp.exp(a + b) - b**2 / 8).sum(), np.zeros(5))
    fit = lj.fit(model, 0.0, counts, lj.Importance(jax.random.PRNGKey(0), 16))
    grid = np.linspace(-14, 14, 281)

    def compute_loss(a):
        terms = counts[..., None] * (a + grid) - np.exp(a + grid) - grid**2 / 8
        return -logsumexp(terms, axis=-1).sum()

    expected_shift = abs(fit.params - minimize_scalar(compute_loss).x) / fit.stderr
    assert expected_shift > 0.05
    assert_allclose(fit.accuracy.shift, expected_shift, atol=0.03)
