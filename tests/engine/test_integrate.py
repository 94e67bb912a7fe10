"""The forms of input that `integrate` takes, and properties that hold for any integrand."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import special, stats

import laplace_jax as lj
from tests.support.oracles import METHODS

pytestmark = pytest.mark.compile_bound

SEEDS = st.integers(0, 2**32 - 1)
CORRECTED = lj.Laplace(correction=True)


@pytest.mark.parametrize("size", [2, 6])
def test_pytree_latents_with_pytree_bounds(size):
    @jax.jit
    def log_f(x):
        return norm.logpdf(x["a"], 1, 2) + norm.logpdf(x["b"][0], -1, 0.5).sum()

    start = {"a": 0, "b": (np.zeros((1, size), int),)}
    result = lj.integrate(log_f, start, bounds=({"a": -50, "b": (None,)}, 60))
    assert_allclose(result.log_value, 0, atol=1e-12)
    assert_allclose(result.mode["a"], 1)
    assert_allclose(result.mode["b"][0], -np.ones((1, size)))
    assert_allclose(result.covariance, np.diag([4] + [0.25] * size), atol=1e-12)


def test_arguments_may_be_text_flags_and_functions():
    def log_f(x, density, options):
        return density(x, 0, options["sd"]) + (
            1.0 if options["name"] == "a" and options["on"] else 0
        )

    result = lj.integrate(log_f, 1, norm.logpdf, {"name": "a", "on": True, "sd": 2})
    assert_allclose(result.log_value, 1)


@pytest.mark.parametrize("method", [*METHODS[:2], lj.Quadrature(30)], ids=str)
def test_float32_works_to_float32_accuracy(method):
    def compute_value(a):
        result = lj.integrate(
            lambda x, a: a * x - jnp.exp(x), 0.0, a, method=method, bounds=(-50, None)
        )
        return result.log_value, result

    compute_values_and_gradients = jax.jit(
        jax.vmap(jax.value_and_grad(compute_value, has_aux=True))
    )
    a = np.geomspace(5, 1e4, 50)
    (values, result), gradients = compute_values_and_gradients(a.astype(np.float32))
    assert values.dtype == result.mode.dtype == result.covariance.dtype == np.float32
    truncation_error = 1 / (12 * a) if method == lj.Laplace() else 0 * a
    assert_allclose(values, special.gammaln(a) - truncation_error, rtol=1e-5)
    assert_allclose(gradients, special.digamma(a) + truncation_error / a, rtol=1e-3)


def test_import_changes_no_jax_configuration():
    script = """
import jax, numpy as np
before = dict(jax.config.values)
import laplace_jax as lj
assert all(jax.config.values[name] == value for name, value in before.items())
model = lj.Model.from_rows(lambda b, p, row: -(row["y"] - b) ** 2 / 2, lambda b, p, c: 0.0, 0.0)
total = lj.marginal(model, None, lj.group({"g": [10**12, 1], "y": [1.0, 2.0]}, "g")).total
assert total.dtype == np.float32 and abs(total - np.log(2 * np.pi)) < 1e-6
"""
    subprocess.run([sys.executable, "-W", "error", "-c", script], check=True)


def test_raise_for_status_under_jit_raises_type_error():
    with pytest.raises(TypeError, match="concrete"):
        jax.jit(lambda: lj.integrate(norm.logpdf, 0.0).raise_for_status())()


def test_a_looser_tolerance_takes_fewer_steps():
    tight, loose = (
        lj.integrate(lambda x: 3 * x - jnp.exp(x), 4.0, solver=lj.Newton(tolerance=tolerance))
        for tolerance in (None, 1e-2)
    )
    assert loose.steps < tight.steps
    assert abs(loose.mode - np.log(3)) * np.sqrt(3) < 1e-2


def log_logistic_posterior(x, design, counts):
    eta = design @ x
    return (counts * eta - 10 * jax.nn.softplus(eta)).sum() - x @ x / 2


def draw_posterior_data(rng, q):
    return rng.normal(size=(6, q)), rng.integers(0, 11, 6)


@pytest.mark.parametrize("q", [3, 5])
@given(seed=SEEDS)
def test_affine_maps_shift_the_value_and_preserve_the_correction(q, seed):
    rng = np.random.default_rng(seed)
    data = draw_posterior_data(rng, q)
    scales = np.exp(rng.uniform(-2, 2, q))
    matrix = (
        stats.ortho_group.rvs(q, random_state=rng) * scales @ np.diag(10 ** rng.uniform(-5, 5, q))
    )

    def integrate_affine_map(matrix, shift):
        return lj.integrate(
            lambda x: log_logistic_posterior(matrix @ x + shift, *data),
            np.zeros(q),
            method=CORRECTED,
        )

    baseline, transformed = (
        integrate_affine_map(np.eye(q), np.zeros(q)),
        integrate_affine_map(matrix, 3 * rng.normal(size=q)),
    )
    assert baseline.ok
    assert_allclose(
        transformed.log_value + np.linalg.slogdet(matrix)[1], baseline.log_value, atol=1e-8
    )
    assert_allclose(transformed.correction, baseline.correction, atol=1e-8)


@pytest.mark.parametrize("method", METHODS, ids=str)
@given(seed=SEEDS)
def test_independent_blocks_add(method, seed):
    rng = np.random.default_rng(seed)
    first, second = draw_posterior_data(rng, 1), draw_posterior_data(rng, 2)
    joint = lj.integrate(
        lambda x: log_logistic_posterior(x[0], *first) + log_logistic_posterior(x[1], *second),
        (np.zeros(1), np.zeros(2)),
        method=method,
    )
    parts = [
        lj.integrate(log_logistic_posterior, np.zeros(q), *data, method=method).log_value
        for q, data in [(1, first), (2, second)]
    ]
    assert joint.ok
    assert_allclose(joint.log_value, sum(parts), atol=1e-9)


@given(seed=SEEDS)
def test_any_gaussian_is_exact_from_any_start(seed):
    rng = np.random.default_rng(seed)
    units = 10 ** rng.uniform(-6, 6, 3)
    precision_factor = (np.tril(rng.normal(size=(3, 3)), -1) + np.eye(3)) / units
    mean, start = 100 * rng.normal(size=(2, 3)) * units
    result = lj.integrate(lambda x: -((precision_factor @ (x - mean)) ** 2).sum() / 2, start)
    assert_allclose(result.log_value, np.log(np.sqrt(2 * np.pi) * units).sum(), atol=1e-10)
