"""Derivatives are exact, including the mode's implicit dependence on the parameters."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import special, stats

import laplace_jax as lj
from tests.support import poisson_model
from tests.support.oracles import METHODS, compute_central_differences

pytestmark = pytest.mark.compile_bound


def integrate_log_gamma(a, method):
    """Γ(a) = ∫ exp(a x - eˣ) dx, whose Laplace expansion is Stirling's series."""
    return lj.integrate(lambda x: a * x - jnp.exp(x), 0.0, method=method).log_value


@jax.custom_jvp
def opaque_exp(x):
    return jax.lax.stop_gradient(jnp.exp(x))


opaque_exp.defjvp(lambda x, dx: (opaque_exp(*x), opaque_exp(*x) * dx[0]))


def compute_stirling_series(a, term_count):
    return (a - 0.5) * jnp.log(a) - a + np.log(2 * np.pi) / 2 + term_count / (12 * a)


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_value_and_gradient_of_a_closed_over_value(self):
        value, slope = self.variant(
            jax.value_and_grad(lambda a: integrate_log_gamma(a, lj.Laplace()))
        )(6.0)
        assert_allclose(
            [value, slope], jax.value_and_grad(compute_stirling_series)(6.0, 0), rtol=1e-10
        )

    @chex.variants(with_jit=True, without_jit=True)
    def test_vmap_isolates_failures(self):
        values = self.variant(jax.vmap(lambda a: integrate_log_gamma(a, lj.Laplace())))(
            jnp.array([2.0, -1, 90])
        )
        assert_allclose(values, compute_stirling_series(np.array([2.0, np.nan, 90]), 0), rtol=1e-10)

    @chex.variants(with_jit=True, without_jit=True)
    def test_marginal_gradient(self):
        table = poisson_model.simulate([3, 1, 40, 7])

        def compute_total(params, data):
            return lj.marginal(poisson_model.ROWS, params, data).total

        gradient = self.variant(jax.grad(compute_total))(poisson_model.PARAMS, lj.group(table, "g"))
        oracle = compute_central_differences(
            lambda params: poisson_model.compute_expected(table, params)[0].sum(),
            poisson_model.PARAMS,
        )
        assert_allclose(gradient, oracle, rtol=1e-7)


@pytest.mark.parametrize(
    "orders",
    [(jax.jacfwd, jax.jacfwd), (jax.grad, jax.grad), (jax.grad, jax.jacfwd, jax.grad)],
    ids=["forward", "reverse", "third"],
)
@pytest.mark.parametrize(
    ("method", "closed_form"),
    [
        (lj.Laplace(), lambda a: compute_stirling_series(a, 0)),
        (lj.Laplace(correction=True), lambda a: compute_stirling_series(a, 1)),
        (lj.Quadrature(100), jax.scipy.special.gammaln),
    ],
    ids=["laplace", "corrected", "quadrature"],
)
def test_higher_derivatives_match_closed_forms(method, closed_form, orders):
    def approximation(a):
        return integrate_log_gamma(a, method)

    for derivative in orders:
        approximation, closed_form = derivative(approximation), derivative(closed_form)
    assert_allclose(jax.jit(approximation)(6.0), jax.jit(closed_form)(6.0), rtol=1e-8)


def test_mode_and_covariance_are_differentiable_in_the_parameter():
    def compute_mode_and_variance(a):
        result = lj.integrate(lambda x: a * x - jnp.exp(x), 0.0)
        return jnp.array([result.mode, result.covariance[0, 0]])

    assert_allclose(
        jax.jit(jax.hessian(compute_mode_and_variance))(3.0), [-1 / 9, 2 / 27], rtol=1e-9
    )


@pytest.mark.parametrize(
    ("q", "method"),
    [*((2, method) for method in METHODS), (5, METHODS[0]), (5, METHODS[1])],
    ids=str,
)
def test_several_dimensions_against_finite_differences(q, method):
    def log_f(x, theta):
        return -theta[0] * x @ x - jnp.exp(theta[1] * x[0] + x[-1]) + theta[1] * x.sum()

    def compute_value(theta):
        return lj.integrate(
            log_f, np.zeros(q), theta, method=method, amplitude=lambda x, t: 2 + t[0] * x[0] ** 2
        ).log_value

    def gradient(theta):
        log_value, gradient = jax.value_and_grad(compute_value)(theta)
        return jnp.append(log_value, gradient), gradient

    compute_derivatives = jax.jit(lambda theta: jax.jvp(gradient, (theta,), (direction,)))
    theta, direction = np.array([2.0, 0.6]), np.array([1.0, -0.7])
    (_, first), (_, second) = compute_derivatives(theta)
    oracle = compute_central_differences(lambda theta: compute_derivatives(theta)[0][0], theta)
    assert_allclose(first, oracle[0], rtol=1e-7)
    assert_allclose(second, oracle[1:] @ direction, rtol=1e-6)


def test_derivatives_in_a_bound():
    def log_tail(lower):
        return lj.integrate(
            norm.logpdf, 0.0, bounds=(lower, None), method=lj.Quadrature()
        ).log_value

    hazard = stats.norm.pdf(-0.7) / special.ndtr(0.7)
    first, second = jax.jit(jax.value_and_grad(jax.grad(log_tail)))(-0.7)
    assert_allclose([first, second], [-hazard, -hazard * (hazard + 0.7)], rtol=1e-9)


def test_closed_over_batched_integer():
    counts = jnp.array([2.0, 5.0])

    def compute_derivative(i):
        def compute_value(scale):
            return lj.integrate(lambda x: scale * counts[i] * x - jnp.exp(x), 0.0).log_value

        return jax.grad(compute_value)(1.0)

    assert_allclose(
        jax.jit(jax.vmap(compute_derivative))(jnp.arange(2)),
        counts * np.log(counts) - 0.5,
        rtol=1e-9,
    )


@pytest.mark.parametrize("method", METHODS, ids=str)
def test_hessian_of_a_marginal(method):
    data = lj.group(poisson_model.simulate([3, 1, 40, 7, 2]), "g")

    def compute_total(params):
        return lj.marginal(
            poisson_model.ROWS, params, data, method=method, weights=[1, 2, 1, 0, 1]
        ).total

    compute_value_and_gradient = jax.jit(
        lambda params: jnp.append(*jax.value_and_grad(compute_total)(params))
    )
    oracle = compute_central_differences(compute_value_and_gradient, poisson_model.PARAMS)
    assert_allclose(compute_value_and_gradient(poisson_model.PARAMS)[1:], oracle[0], rtol=1e-7)
    assert_allclose(
        jax.jit(jax.hessian(compute_total))(poisson_model.PARAMS), oracle[1:], rtol=1e-6
    )


def test_scores_by_cluster_and_vmap_over_parameters():
    table = poisson_model.simulate([3, 1, 40, 7])
    data = lj.group(table, "g")
    compute_scores = jax.jacfwd(
        lambda params: lj.marginal(poisson_model.ROWS, params, data).log_value
    )
    points = np.stack([poisson_model.PARAMS, [2.0, 0.5, 0.2]])
    for point, actual in zip(points, jax.jit(jax.vmap(compute_scores))(points), strict=True):
        oracle = compute_central_differences(
            lambda params: poisson_model.compute_expected(table, params)[0], point
        )
        assert_allclose(actual, oracle, rtol=1e-6, atol=1e-8)


def test_gradient_in_data_and_weights():
    model = lj.Model(lambda b, _, y: norm.logpdf(y, b) + norm.logpdf(b), 0.0)
    y, weights = np.array([0.5, -2.0, 1.0]), np.array([1.0, 3.0, 0.0])
    compute_total = jax.grad(
        lambda y, w: lj.marginal(model, None, y, weights=w).total, argnums=(0, 1)
    )
    data_gradient, weight_gradient = jax.jit(compute_total)(y, weights)
    assert_allclose(data_gradient, -weights * y / 2, atol=1e-12)
    assert_allclose(weight_gradient, stats.norm.logpdf(y, 0, np.sqrt(2)), atol=1e-12)


def test_hessian_inside_the_callers_scan():
    scales = np.array([1.0, 3.0])

    def compute_total(a):
        return jax.lax.map(
            lambda scale: integrate_log_gamma(a * scale, lj.Laplace()), scales
        ).prod()

    closed_form = jax.hessian(lambda a: compute_stirling_series(a * scales, 0).prod())(4.0)
    assert_allclose(jax.jit(jax.hessian(compute_total))(4.0), closed_form, rtol=1e-9)


@pytest.mark.parametrize("method", METHODS[1:], ids=str)
def test_a_users_derivative_rule_holds_at_every_order(method):
    model = lj.Model(lambda b, a, scale: a * scale * b - opaque_exp(b), 0.0)

    def compute_total(a):
        return lj.marginal(model, a, np.array([1.0, 3.0]), method=method).total

    compute_derivative = jax.jit(jax.grad(compute_total))
    oracle = (compute_derivative(6.0001) - compute_derivative(5.9999)) / 0.0002
    assert_allclose(jax.jit(jax.hessian(compute_total))(6.0), oracle, rtol=1e-7)


# JAX before 0.12 drops a `custom_jvp` rule inside a `scan`, and the next two tests then fail.
def test_a_users_derivative_rule_holds_in_the_users_loop():
    def log_f(x):
        return 6 * x - jax.lax.map(lambda shift: opaque_exp(x + shift), np.log([0.25, 0.75])).sum()

    assert_allclose(lj.integrate(log_f, 0.0).log_value, compute_stirling_series(6.0, 0), rtol=1e-10)


def test_a_users_derivative_rule_holds_in_the_callers_loop():
    def integrate(a):
        return lj.integrate(lambda x: a * x - opaque_exp(x), 0.0).log_value

    scales = np.array([1.0, 3.0])
    actual = jax.jit(jax.hessian(lambda a: jax.lax.map(integrate, a * scales).prod()))(4.0)
    assert_allclose(
        actual, jax.hessian(lambda a: compute_stirling_series(a * scales, 0).prod())(4.0), rtol=1e-9
    )
