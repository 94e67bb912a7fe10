"""A term made constant by a zero in the data has zero derivatives. Others are unchanged."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import laplace_jax as lj
from laplace_jax.tracing.capture import trace_function
from laplace_jax.tracing.latents import describe_latents

pytestmark = pytest.mark.compile_bound

CURVES = {
    "hill": lambda b, h, dose: 1 - 1 / (1 + (dose / jnp.exp(b)) ** h),
    "hill with separate powers": lambda b, h, dose: dose**h / (jnp.exp(b) ** h + dose**h),
    "hill with the inverse ratio": lambda b, h, dose: 1 / (1 + (jnp.exp(b) / dose) ** h),
    "hill by logarithms": lambda b, h, dose: jnp.exp(h * jnp.log(dose / jnp.exp(b))),
    "log-logistic": lambda b, h, dose: jax.nn.sigmoid(h * (jnp.log(dose) - b)),
    "weibull": lambda b, h, time: -jnp.expm1(-((time * jnp.exp(b)) ** h)),
    "weibull with a lag": lambda b, h, time: jnp.maximum(time - jnp.exp(b), 0) ** h,
    "lag by relu": lambda b, h, time: jax.nn.relu(time - jnp.exp(b)) ** h,
    "lag by where": lambda b, h, time: jnp.where(time > jnp.exp(b), time - jnp.exp(b), 0) ** h,
    "roots": lambda b, h, dose: jnp.sqrt(dose * jnp.exp(b)) + jnp.cbrt(h * b * jnp.log(1 + dose)),
    "norm": lambda b, h, dose: jnp.linalg.norm(dose * jnp.stack([b, h])),
}


def trace_curve(curve):
    return trace_function(curve, "log_f", describe_latents(0.0, ()), 1.0, np.float64(0))


def compute_derivatives(function, point):
    """Through the third order, by both modes."""
    gradient = jax.grad(function)
    results = function(point), gradient(point), jax.jacfwd(function)(point)
    results += jax.jacfwd(gradient)(point), jax.jacrev(jax.jacfwd(gradient))(point)
    return jnp.concatenate([result.ravel() for result in results])


@pytest.mark.parametrize("name", CURVES)
def test_derivatives_vanish_at_zero_and_match_jax_elsewhere(name):
    traced = trace_curve(CURVES[name])

    def compute_both(h, dose):
        def evaluate_traced(point):
            return replace(traced, shared=[point[1]])((point[0],), [dose])

        point = jnp.array([0.3, h])
        expected = compute_derivatives(lambda point: CURVES[name](*point, dose), point)
        return compute_derivatives(evaluate_traced, point), expected

    exponents, doses = np.array([0.6, 1.0, 1.5, 2.0, 1.5]), np.array([0, 0, 0, 0, 2.0])
    actual, expected = jax.jit(jax.vmap(compute_both))(exponents, doses)
    assert_allclose(actual[:-1], 0, atol=0)
    assert_allclose(actual[-1], expected[-1], rtol=1e-11, atol=1e-14)


def test_derivatives_in_the_zero_factor_are_kept():
    traced = trace_curve(lambda b, h, dose: (dose * jnp.exp(b)) ** h)

    def evaluate(b, h, dose):
        return replace(traced, shared=[h])((b,), [dose])

    for differentiate in (jax.jacfwd, jax.jacrev):
        assert_allclose(differentiate(evaluate, 2)(0.3, 1.0, 0.0), np.exp(0.3))
        assert differentiate(evaluate, 2)(0.3, 0.5, 0.0) == np.inf
        # The mask on the derivative in b must not hide its dependence on dose.
        assert differentiate(jax.grad(evaluate), 2)(0.3, 1.0, 0.0) != 0


def test_a_true_singularity_still_fails():
    result = lj.integrate(lambda x, scale: -jnp.sqrt(scale * x**2) - x**2, 0.0, 1.0)
    assert result.status == lj.Status.NONFINITE_START


def test_zero_in_a_closed_over_array():
    doses = np.array([0.0, 2.0, 5.0])

    def integrate(doses):
        return lj.integrate(lambda b: -((doses / jnp.exp(b)) ** 0.7).sum() - b**2, 0.0).log_value

    assert_allclose(integrate(doses), integrate(doses[1:]), rtol=1e-12)


def test_fit_with_placebo_rows_equals_the_fit_without_them():
    rng = np.random.default_rng(0)
    dose, group = np.tile([0.0, 1.0, 3.0, 9.0], 12), np.repeat(np.arange(12), 4)
    ratio = (dose / np.exp(1 + rng.normal(0, 0.5, 12)[group])) ** 0.8
    table = {"dose": dose, "g": group, "y": ratio / (1 + ratio) + rng.normal(0, 0.05, 48)}

    def fit_curve(curve):
        def log_lik(b, p, row):
            return -200 * (row["y"] - curve(p[0] + b, p[1], row["dose"])) ** 2

        model = lj.Model.from_rows(log_lik, lambda b, *_: -2 * b**2, 0.0)
        return lj.fit(model, np.ones(2), lj.group(table, "g"), lj.Laplace())

    actual = fit_curve(CURVES["hill"])
    expected = fit_curve(
        lambda b, h, dose: (dose > 0) * CURVES["log-logistic"](b, h, dose + (dose == 0))
    )
    assert actual.converged
    assert_allclose([actual.params, actual.stderr], [expected.params, expected.stderr], rtol=1e-6)
