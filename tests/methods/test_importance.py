import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import special, stats

import laplace_jax as lj
from tests.support.oracles import compute_central_differences
from tests.support.poisson_model import FORMS, PARAMS, compute_expected, simulate

KEY = jax.random.key(0)


def log_gamma(x, a):
    return (a * x - jnp.exp(x)).sum()


@pytest.mark.parametrize(
    ("log_f", "q", "exact", "bounds"),
    [
        (lambda x: log_gamma(x, 4.0), 12, 12 * special.gammaln(4), None),
        (lambda x: -2 * jnp.log1p(x @ x / 3), 1, -stats.t.logpdf(0, 3), None),
        (lambda x: (2 * jnp.log(x) - x).sum(), 2, 2 * np.log(2), (0, None)),
    ],
    ids=["skewed", "heavy", "bounded"],
)
def test_standard_errors_match_the_empirical_sd_over_keys(log_f, q, exact, bounds):
    def integrate(key):
        return lj.integrate(log_f, np.ones(q), method=lj.Importance(key, 8000), bounds=bounds)

    results = jax.jit(jax.vmap(integrate))(jax.random.split(KEY, 200))
    empirical_sd = results.log_value.std()
    assert abs(results.log_value.mean() - exact) < 4 * empirical_sd / np.sqrt(200)
    assert_allclose(np.sqrt(np.mean(results.standard_error**2)), empirical_sd, rtol=0.2)
    assert empirical_sd < 0.02
    assert np.all((results.effective_draws > 800) & (results.effective_draws < 8000))


def test_gaussians_are_exact():
    result = lj.integrate(
        lambda x: norm.logpdf(x, 1, 3).sum(), np.zeros(40), method=lj.Importance(KEY)
    )
    assert abs(result.log_value) < result.standard_error < 1e-11


def test_few_effective_draws_reveal_a_poor_proposal():
    result = lj.integrate(log_gamma, np.zeros(40), 0.3, method=lj.Importance(KEY))
    assert result.effective_draws < 50


@pytest.mark.compile_bound
def test_derivatives_for_a_fixed_key():
    def compute_value(a):
        method = lj.Importance(jax.random.PRNGKey(1), 20_000)
        return lj.integrate(log_gamma, np.zeros(2), a, method=method).log_value

    a = np.array([3.0, 7.0])
    compute_value_and_gradient = jax.jit(
        lambda a: jnp.append(*jax.value_and_grad(compute_value)(a))
    )
    oracle = compute_central_differences(compute_value_and_gradient, a)
    assert_allclose(compute_value_and_gradient(a)[1:], oracle[0], rtol=1e-7)
    assert_allclose(compute_value_and_gradient(a)[1:], special.digamma(a), atol=2e-3)
    assert_allclose(jax.jit(jax.hessian(compute_value))(a), oracle[1:], atol=1e-8)


def test_clusters_draw_independently_whatever_their_layout():
    table = simulate([2] * 300 + [90])
    data, method = lj.group(table, "g"), lj.Importance(KEY, 500)
    rows, whole = (
        lj.marginal(FORMS[form], PARAMS, data, method=method) for form in ("rows", "whole")
    )
    assert_allclose(rows.log_value, whole.log_value, rtol=1e-9)
    z_scores = (rows.log_value - compute_expected(table)[1]) / rows.standard_error
    assert abs(z_scores.mean()) < 0.25
    assert 0.8 < z_scores.std() < 1.25
    assert_allclose(rows.total_standard_error, np.linalg.norm(rows.standard_error))


def test_invalid_settings_are_reported():
    with pytest.raises(TypeError, match="needs a key"):
        lj.integrate(norm.logpdf, 0.0, method=lj.Importance(1000))
    with pytest.raises(ValueError, match="draws"):
        lj.Importance(KEY, draws=1)
