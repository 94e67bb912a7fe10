"""Laplace values, corrections and integrals known from closed forms and 30-digit quadrature."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import binom, norm
from numpy.testing import assert_allclose
from scipy import special, stats

import laplace_jax as lj

CORRECTED = lj.Laplace(correction=True)


def log_skewed(x, a):
    return -(x**2) / 2 + a * (jnp.sin(x) - x)


def log_quartic_2d(x):
    return -2 - 0.5 * x @ jnp.array([[4.0, 1], [1, 3]]) @ x - 0.1 * (x**4).sum()


BOX = {"bounds": (-1, 1)}
# log_f, start, options, Laplace's value, the correction, the integral
KNOWN = {
    "sine": (lambda x: 20 * log_skewed(x, 0.6), 0.3, BOX, 0.56049912164, 0.00375, 0.562564674405),
    "amplitude": (
        lambda x: 20 * log_skewed(x, 0.6), 0.3, BOX | {"amplitude": lambda x: 2 + x + x**2},
        1.12099824328, 0.02125, 1.14537541011,
    ),
    "two sines": (
        lambda x: 20 * (log_skewed(x[0], 0.6) + log_skewed(x[1], 0.3)), np.array([0.3, -0.2]), BOX,
        2 * np.pi / 20, 0.09375 / 20, 0.315600309355,
    ),
    "binomial": (
        lambda b: binom.logpmf(20, 40, jax.nn.sigmoid(b)) + norm.logpdf(b), 1.0, {},
        0.0378006845948, 5 / 968, 0.0379958808865,
    ),
    "quartic": (
        lambda x: -1 - 4.5 * (x - 0.2) ** 2 - 0.2 * (x - 0.2) ** 4, 0.0, {},
        0.307379002965, -1 / 135, 0.305193324659,
    ),
    "banana": (
        lambda x: -np.log(np.pi) - x**2 / 2 - 2 * (x + 0.2 * x**2) ** 2, 0.5, {},
        0.356824823231, 0.0288, 0.36918882599,
    ),
    "quartic 2d": (log_quartic_2d, np.ones(2), {}, 0.256386150658, -7.5 / 121, 0.243059067603),
}  # fmt: skip


@pytest.mark.parametrize("name", KNOWN)
def test_known_values(name):
    log_f, x0, options, laplace, c, exact = KNOWN[name]
    uncorrected = lj.integrate(log_f, x0, **options)
    assert uncorrected.correction is None
    assert_allclose(np.exp(uncorrected.log_value), laplace, rtol=1e-10)
    corrected = lj.integrate(log_f, x0, method=CORRECTED, **options)
    assert_allclose(corrected.correction, c, rtol=1e-9)
    assert_allclose(corrected.log_value, np.log(laplace) + c, atol=1e-10)
    quadrature = lj.integrate(log_f, x0, method=lj.Quadrature(201), **options)
    assert_allclose(np.exp(quadrature.log_value), exact, rtol=1e-8)


@pytest.mark.parametrize("n", [1.0, 10.0, 1000.0])
def test_correction_of_a_quartic_falls_with_n(n):
    result = lj.integrate(lambda x: n * (-(x**2) - x**4 / 6), 0.4, method=CORRECTED)
    assert_allclose(result.correction, -0.125 / n, rtol=1e-9)


@pytest.mark.parametrize(
    ("q", "method"),
    [
        (1, lj.Quadrature(4)),
        (3, lj.Laplace()),
        (4, CORRECTED),
        (5, lj.Quadrature(3)),
        (30, CORRECTED),
    ],
)
def test_gaussians_are_exact(q, method):
    rng = np.random.default_rng(q)
    matrix_factor, mean = rng.normal(size=(q, q)), rng.normal(size=q)
    precision = matrix_factor @ matrix_factor.T + np.eye(q)
    result = lj.integrate(
        lambda x: -0.5 * (x - mean) @ precision @ (x - mean), np.zeros(q), method=method
    )
    assert_allclose(
        result.log_value, -0.5 * np.linalg.slogdet(precision / (2 * np.pi))[1], atol=1e-11
    )
    assert_allclose(result.mode, mean, atol=1e-11)
    assert_allclose(result.covariance, np.linalg.inv(precision), atol=1e-11)


def test_one_node_is_laplace():
    result = lj.integrate(log_quartic_2d, np.ones(2), method=lj.Quadrature(1))
    assert_allclose(np.exp(result.log_value), 0.256386150658, rtol=1e-10)


def log_dirichlet(x, alpha):
    """The integrand of the multivariate beta function in log-ratio coordinates: not separable."""
    return alpha @ jax.nn.log_softmax(jnp.append(x, 0.0))


@pytest.mark.parametrize("q", [1, 3, 6])
def test_errors_fall_as_1_over_n_and_its_square(q):
    sizes = np.array([20.0, 40, 80, 160])
    alphas = sizes[:, None] * np.linspace(0.5, 2, q + 1)
    exact = special.gammaln(alphas).sum(axis=1) - special.gammaln(alphas.sum(axis=1))
    for method, slope in [(lj.Laplace(), -1), (CORRECTED, -3)]:
        results = [lj.integrate(log_dirichlet, np.zeros(q), a, method=method) for a in alphas]
        errors = np.abs([result.log_value for result in results] - exact)
        # Stirling's series for log Γ has only odd powers, so here the correction gains two orders.
        assert_allclose(np.polyfit(np.log(sizes), np.log(errors), 1)[0], slope, atol=0.02)


@pytest.mark.parametrize("q", [1, 3])
def test_error_orders_where_no_term_vanishes(q):
    def log_f(x, n):
        return -n * (x @ x / 2 + jnp.logaddexp(0, x.sum() + 0.5) + 0.1 * (x[0] * x[-1]) ** 2)

    def compute_exact(n):
        # The trapezoid rule converges geometrically for a smooth, decaying integrand.
        axis = np.linspace(-9, 9, 61) / np.sqrt(n) - (0.5 if q == 1 else 0.35)
        x = np.stack(np.meshgrid(*[axis] * q))
        h = -n * ((x**2).sum(0) / 2 + np.logaddexp(0, x.sum(0) + 0.5) + 0.1 * (x[0] * x[-1]) ** 2)
        return special.logsumexp(h) + q * np.log(axis[1] - axis[0])

    sizes = [40.0, 80.0, 160.0, 320.0]
    for method, slope in [(lj.Laplace(), -1), (CORRECTED, -2)]:
        errors = [
            lj.integrate(log_f, np.zeros(q), n, method=method).log_value - compute_exact(n)
            for n in sizes
        ]
        assert_allclose(np.polyfit(np.log(sizes), np.log(np.abs(errors)), 1)[0], slope, atol=0.05)


def test_amplitude_terms_match_the_full_tensors():
    def log_f(x):
        return -5 * (x @ x / 2 + jnp.exp(x[0] - x[1] / 2) + jnp.exp(x[1] * x[2] / 3 + x[2]))

    def amplitude(x):
        return 3 + jnp.sin(x[0] + 2 * x[1]) + x[2] ** 2

    result = lj.integrate(log_f, np.zeros(3), method=CORRECTED, amplitude=amplitude)
    matrix_factor = np.linalg.cholesky(np.linalg.inv(-jax.jit(jax.hessian(log_f))(result.mode)))

    def compute_derivative_tensor(function, order):
        def derivative(z):
            return function(result.mode + matrix_factor @ z)

        for _ in range(order):
            derivative = jax.jacfwd(derivative)
        return np.asarray(jax.jit(derivative)(np.zeros(3)))

    third, skew = (
        compute_derivative_tensor(log_f, 3),
        np.einsum("iik->k", compute_derivative_tensor(log_f, 3)),
    )
    c = (
        np.einsum("iijj", compute_derivative_tensor(log_f, 4)) / 8
        + skew @ skew / 8
        + (third**2).sum() / 12
    )
    c += (
        np.trace(compute_derivative_tensor(amplitude, 2))
        + compute_derivative_tensor(amplitude, 1) @ skew
    ) / (2 * compute_derivative_tensor(amplitude, 0))
    assert_allclose(result.correction, c, rtol=1e-9)


def test_quadrature_over_a_box_with_correlation_and_open_sides():
    covariance = np.array([[1.0, 0.6], [0.6, 2.0]])
    result = lj.integrate(
        lambda x: -0.5 * x @ np.linalg.inv(covariance) @ x,
        np.zeros(2),
        bounds=([-0.5, -np.inf], [np.inf, 1.0]),
        method=lj.Quadrature(41),
    )
    # P(X > -0.5, Y < 1), by conditioning on X.
    mass = stats.norm.expect(lambda x: stats.norm.cdf(1, 0.6 * x, np.sqrt(1.64)), lb=-0.5)
    assert_allclose(result.log_value, np.log(2 * np.pi * np.sqrt(1.64) * mass), atol=1e-8)


def test_signed_amplitude_under_quadrature():
    def integrate_with_amplitude(amplitude):
        return lj.integrate(norm.logpdf, 0.0, amplitude=amplitude, method=lj.Quadrature())

    assert_allclose(
        integrate_with_amplitude(lambda x: x**2 - 0.5).log_value, np.log(0.5), atol=1e-12
    )
    assert integrate_with_amplitude(lambda x: x**2 - 1.5).status == lj.Status.NONPOSITIVE_AMPLITUDE
    laplace = lj.integrate(norm.logpdf, 0.0, amplitude=lambda x: x**2 - 0.5)
    assert laplace.status == lj.Status.NONPOSITIVE_AMPLITUDE
