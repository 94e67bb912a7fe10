"""Densities and samplers at counts and shapes in the millions, in both precisions."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from laplace_jax import families


def compute_sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def compute_log_binomial(eta, n, y):
    log_binomial_coefficient = mp.loggamma(n + 1) - mp.loggamma(y + 1) - mp.loggamma(n - y + 1)
    return (
        log_binomial_coefficient
        + y * mp.log(compute_sigmoid(eta))
        + (n - y) * mp.log(compute_sigmoid(-eta))
    )


def compute_log_negative_binomial(eta, size, y):
    log_binomial_coefficient = mp.loggamma(y + size) - mp.loggamma(size) - mp.loggamma(y + 1)
    return (
        log_binomial_coefficient
        + y * eta
        + size * mp.log(size)
        - (y + size) * mp.log(size + mp.exp(eta))
    )


def compute_log_gamma(eta, shape, y):
    rate = shape / mp.exp(eta)
    return shape * mp.log(rate * y) - mp.log(y) - rate * y - mp.loggamma(shape)


def compute_log_beta(eta, precision, y):
    a, b = precision * compute_sigmoid(eta), precision * compute_sigmoid(-eta)
    constant = mp.loggamma(precision) - mp.loggamma(a) - mp.loggamma(b)
    return constant + (a - 1) * mp.log(y) + (b - 1) * mp.log1p(-y)


def compute_log_student(mean, df, y):
    constant = mp.loggamma((df + 1) / 2) - mp.loggamma(df / 2) - mp.log(mp.pi * df) / 2
    return constant - (df + 1) / 2 * mp.log1p((y - mean) ** 2 / df)


def draw_negative_binomial(rng, n):
    size, mean = n[::-1], rng.permutation(n)
    return np.log(mean), size, rng.poisson(rng.gamma(size, mean / size))


def draw_binomial(rng, n):
    eta = rng.uniform(-15, 15, n.size) * rng.choice([0.1, 1], n.size)
    return eta, n, rng.binomial(n.astype(int), special.expit(eta))


def draw_beta(rng, n):
    eta = rng.uniform(-3, 3, n.size)
    y = rng.beta(n * special.expit(eta), n * special.expit(-eta))
    return eta, n, np.clip(y, 1e-6, 1 - 1e-6)


# The family of (eta, parameter), its exact log density, and a generator of typical arguments.
CASES = {
    "poisson": (
        lambda eta, _: families.Poisson(eta),
        lambda eta, _, y: y * eta - mp.exp(eta) - mp.loggamma(y + 1),
        lambda rng, n: (np.log(n), n, rng.poisson(n)),
    ),
    "binomial": (families.Binomial, compute_log_binomial, draw_binomial),
    "nbinom": (families.NegativeBinomial, compute_log_negative_binomial, draw_negative_binomial),
    "gamma": (
        families.Gamma,
        compute_log_gamma,
        lambda rng, n: (n * 0 + 1, n, rng.gamma(n, np.e / n)),
    ),
    "beta": (families.Beta, compute_log_beta, draw_beta),
    "student": (
        lambda mean, df: families.StudentT(mean, 1.0, df),
        compute_log_student,
        lambda rng, n: (n * 0, n, rng.standard_t(n)),
    ),
}


# Rounding eta alone changes a value by about eps · |eta| · √n, which is 0.005 in float32.
@pytest.mark.parametrize(
    ("dtype", "max_size", "tolerance"), [(np.float32, 1e7, 0.01), (np.float64, 1e12, 2e-8)]
)
@pytest.mark.parametrize("name", CASES)
def test_values_and_derivatives(name, dtype, max_size, tolerance):
    create_family, compute_exact, draw_arguments = CASES[name]
    sizes = np.round(np.geomspace(1, max_size, 60))
    arguments = [x.astype(dtype) for x in draw_arguments(np.random.default_rng(0), sizes)]

    def evaluate(eta, parameter, y):
        return create_family(eta, parameter).log_prob(y)

    with jax.enable_x64(dtype is np.float64):
        values, slopes = jax.jit(jax.vmap(jax.value_and_grad(evaluate, (0, 1, 2))))(*arguments)
    with mp.workdps(60):
        points = [[mp.mpf(float(x)) for x in point] for point in zip(*arguments, strict=True)]
        expected = np.array([compute_exact(*point) for point in points], float)
        expected_slopes = np.array(
            [
                [mp.diff(compute_exact, x, tuple(unit)) for x in points]
                for unit in np.eye(3, dtype=int).tolist()
            ],
            float,
        )
    assert values.dtype == dtype
    assert_allclose(values, expected, rtol=0, atol=tolerance)
    # The slope in eta is of order √n, and so is the reciprocal of eta's standard error.
    scale = np.sqrt(max_size)
    assert_allclose(slopes[0] / scale, expected_slopes[0] / scale, rtol=0, atol=tolerance)
    assert_allclose(slopes[1], expected_slopes[1], rtol=tolerance, atol=tolerance / 100)
    if name in {"poisson", "binomial", "nbinom"}:
        assert_allclose(slopes[2], expected_slopes[2], rtol=0, atol=tolerance / 100)


def test_few_failures_in_more_trials_than_float32_holds():
    with jax.enable_x64(False):
        value = families.Binomial(19.5, 10**9).log_prob(10**9 - 3)
    assert_allclose(value, stats.binom.logpmf(3, 10**9, special.expit(-19.5)), atol=1e-4)


@pytest.mark.compile_bound
def test_negative_binomial_as_the_size_grows_without_bound():
    grid = np.meshgrid([-3.0, 1.0, 6.0], np.log([1e-3, 9, 11, 1e4, 1e9, 1e15]), [0.0, 1, 7, 400])
    eta, log_size, y = (axis.ravel() for axis in grid)

    def evaluate(eta, log_size, y):
        return families.NegativeBinomial(eta, jnp.exp(log_size)).log_prob(y)

    def compute_exact(eta, log_size, y):
        return compute_log_negative_binomial(eta, mp.exp(log_size), y)

    # Laplace's gradient in log(size) includes that of the second derivative in eta.
    for orders in [(0, 0), (0, 1), (0, 2), (1, 1), (2, 1)]:
        derivative = evaluate
        for index in [0] * orders[0] + [1] * orders[1]:
            derivative = jax.grad(derivative, index)
        with mp.workdps(80):
            points = [list(map(mp.mpf, point)) for point in zip(eta, log_size, y, strict=True)]
            expected = [mp.diff(compute_exact, point, (*orders, 0)) for point in points]
        actual = jax.jit(jax.vmap(derivative))(eta, log_size, y)
        assert_allclose(actual, np.array(expected, float), rtol=1e-9)


def create_binomial_pair(eta, trials):
    return lambda zero: families.Binomial(zero + eta, trials), stats.binom(
        trials, special.expit(eta)
    )


SAMPLERS = {
    "poisson 120": (lambda zero: families.Poisson(zero + 4.75), stats.poisson(np.exp(4.75))),
    "poisson 1e7": (lambda zero: families.Poisson(zero + 16), stats.poisson(np.exp(16))),
    "poisson 1e9": (lambda zero: families.Poisson(zero + 20.5), stats.poisson(np.exp(20.5))),
    "binomial": create_binomial_pair(0.5, 10**8),
    "binomial with few successes": create_binomial_pair(-14.0, 5 * 10**7),
    "binomial with few failures": create_binomial_pair(18.0, 10**9),
    "nbinom": (
        lambda zero: families.NegativeBinomial(zero + 16, 1e7),
        stats.nbinom(1e7, 1e7 / (1e7 + np.exp(16))),
    ),
    "gamma": (lambda zero: families.Gamma(zero, 1e8), stats.gamma(1e8, scale=1e-8)),
    "beta": (lambda zero: families.Beta(zero, 1e8), stats.beta(5e7, 5e7)),
    "student": (lambda zero: families.StudentT(zero, 1.0, 1e8), stats.t(1e8)),
}


@pytest.mark.parametrize("has_x64", [False, True])
@pytest.mark.parametrize("name", SAMPLERS)
def test_samples_follow_the_distribution(name, has_x64):
    (create_family, expected), draw_count = SAMPLERS[name], 100_000
    with jax.enable_x64(has_x64):
        sample = jax.jit(lambda key: create_family(jnp.zeros(draw_count)).sample(key))
        draws = np.asarray(sample(jax.random.key(0)), float)
    # Five standard errors. A float32 mean of 1e9 is itself only within 0.002 SD.
    assert abs(draws.var() / expected.var() - 1) < 5 * np.sqrt(2.3 / draw_count)
    points = np.quantile(draws, np.linspace(0.01, 0.99, 25), method="lower")
    distance = np.abs((draws[:, None] <= points).mean(axis=0) - expected.cdf(points)).max()
    assert distance < 1.95 / np.sqrt(draw_count)
