import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import beta, norm
from numpy.testing import assert_allclose
from scipy import special, stats

import laplace_jax as lj


def log_gamma(x, a):
    """The log of a Gamma(a) variable, whose cumulants are the polygamma functions."""
    return (a * x - jnp.exp(x)).sum()


@pytest.mark.parametrize(
    ("method", "tolerance"),
    [
        (lj.Laplace(correction=True), 3e-3),
        (lj.Quadrature(30), 1e-9),
        (lj.Importance(jax.random.key(0), 200_000), 5e-3),
    ],
    ids=["corrected", "quadrature", "importance"],
)
def test_signed_pytree_means(method, tolerance):
    a = np.array([20.0, 12.0])

    def g(x, a):
        centred = x - jnp.log(a)
        return {"mean": -centred, "second": (jnp.outer(centred, centred),), "one": 1}

    means = lj.expectation(g, log_gamma, np.zeros(2), a, method=method)
    shift = special.digamma(a) - np.log(a)
    second = np.diag(special.polygamma(1, a)) + np.outer(shift, shift)
    assert_allclose(means["mean"], -shift, atol=tolerance)
    assert_allclose(means["second"][0], second, atol=2 * tolerance)
    assert_allclose(means["one"], 1)


@pytest.mark.parametrize("q", [1, 5])
def test_error_orders(q):
    mixing, sizes = np.eye(q) + 0.2, np.array([20.0, 40, 80, 160])

    def log_f(x, n):
        return n * log_gamma(mixing @ x, 1.0)

    exact = special.digamma(sizes) - np.log(sizes)
    for method, slope in [(lj.Laplace(), -1), (lj.Laplace(correction=True), -2)]:
        means = [
            lj.expectation(lambda x, n: mixing[0] @ x, log_f, np.ones(q), n, method=method)
            for n in sizes
        ]
        assert_allclose(
            np.polyfit(np.log(sizes), np.log(abs(np.array(means) - exact)), 1)[0], slope, atol=0.02
        )


@pytest.mark.compile_bound
def test_derivatives():
    def compute_mean(a):
        return lj.expectation(lambda x, a: a * x, log_gamma, 0.0, a, method=lj.Quadrature(60))

    derivatives = jax.jit(jax.value_and_grad(jax.grad(compute_mean)))(6.0)
    psi = special.polygamma([0, 1, 2], 6.0)
    assert_allclose(derivatives, [psi[0] + 6 * psi[1], 2 * psi[1] + 6 * psi[2]], rtol=1e-8)


def test_bounds_and_failures():
    def compute_mean(lower):
        return lj.expectation(
            lambda x: x, norm.logpdf, 1.0, bounds=(lower, None), method=lj.Quadrature(41)
        )

    assert_allclose(compute_mean(-0.5), stats.truncnorm.mean(-0.5, np.inf), atol=1e-8)
    assert np.isnan(compute_mean(0.5))


def test_posterior_means_and_variances_by_cluster():
    rng = np.random.default_rng(0)
    g = rng.permutation(np.repeat(np.arange(4), [1, 80, 3, 7]))
    table = {"g": g, "y": rng.poisson(3, len(g)), "unit": 10.0**g}
    # Poisson counts with a Gamma(shape, 1) rate, which is conjugate.
    model = lj.Model.from_rows(
        lambda b, _, row: row["y"] * b - jnp.exp(b), lambda b, shape, _: log_gamma(b, shape), 0.0
    )
    mean, square = model.expectation(
        lambda b, _, cluster: (cluster["unit"] * jnp.exp(b), jnp.exp(2 * b)),
        2.0,
        lj.group(table, "g", ["unit"]),
        method=lj.Quadrature(60),
    )
    shape, rate, unit = 2 + np.bincount(g, table["y"]), 1 + np.bincount(g), 10.0 ** np.arange(4)
    assert_allclose(mean, unit * shape / rate, rtol=1e-7)
    assert_allclose(square - (mean / unit) ** 2, shape / rate**2, rtol=1e-6)


def test_stacked_clusters_with_one_failure():
    model = lj.Model(lambda b, _, a: log_gamma(b, a), 0.0)
    means = model.expectation(lambda b, _, a: jnp.exp(b) / a, None, np.array([5.0, np.nan, 9.0]))
    assert_allclose(means, [1, np.nan, 1])


def log_wide_gaussian(x, sd):
    return norm.logpdf(x, 0, sd)


def integrate_on_grid(g, sd):
    grid = np.linspace(-10, 10, 20_001)
    return np.average(g(sd * grid), weights=stats.norm.pdf(grid))


def test_the_default_controls_its_error_under_jit_vmap_and_grad():
    def compute_mean(sd):
        return lj.expectation(lambda x, _: jax.nn.sigmoid(x - 1.6), log_wide_gaussian, 0.0, sd)

    sds = np.random.default_rng(0).uniform(0.1, 8, 6)
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(compute_mean)))(sds)
    expected = np.array(
        [
            [integrate_on_grid(lambda x: special.expit(x - 1.6), sd + step) for sd in sds]
            for step in (0, -1e-4, 1e-4)
        ]
    )
    assert_allclose(values, expected[0], atol=1e-4)
    assert_allclose(gradients, (expected[2] - expected[1]) / 2e-4, atol=1e-3)


def test_the_default_gives_probabilities():
    limits = np.array([0.05, 0.4, 1.0, 2.0])

    def g(x, _):
        return x > limits, (x > 0.1) & (x < 0.3)

    tails, interval = lj.expectation(g, log_wide_gaussian, 0.0, 1.0)
    assert_allclose(tails, stats.norm.sf(limits), atol=0.01)
    assert_allclose(interval, np.diff(stats.norm.cdf([0.1, 0.3])), atol=0.006)


def test_the_default_resolves_a_steep_or_narrow_function():
    def g(x, _):
        return jax.nn.sigmoid(100 * (x - 0.2)), 1 + jnp.exp(-((x / 0.03) ** 2) / 2)

    step, bump = lj.expectation(g, log_wide_gaussian, 0.0, 1.0)
    assert_allclose(step, stats.norm.sf(0.2), atol=0.015)
    assert_allclose(bump, 1 + 0.03 / np.hypot(1, 0.03), atol=0.004)


def test_distant_bounds_cost_no_precision_in_float32():
    with jax.enable_x64(False):
        for bounds in [(-1e6, np.inf), (-1e10, 1e10), (-np.inf, 1e7)]:
            mean = lj.expectation(lambda x: x, lambda x: norm.logpdf(x, 0.3), 0.0, bounds=bounds)
            assert_allclose(mean, 0.3, atol=1e-4)


def test_the_default_in_many_dimensions():
    """Each coordinate is log-gamma distributed. The correction is accurate only for large `a`."""

    def compute_mean(a):
        return lj.expectation(lambda x, _: x[0], log_gamma, np.zeros(5), a)

    assert_allclose(compute_mean(400.0), special.digamma(400), atol=1e-5)
    assert_allclose(
        compute_mean(1.0), special.digamma(1), atol=0.03 * special.polygamma(1, 1) ** 0.5
    )


def test_the_default_is_nan_where_it_cannot_be_accurate():
    def log_two_modes(x, distance):
        return jnp.logaddexp(norm.logpdf(x), norm.logpdf(x, distance) - 1)

    near, far = (lj.expectation(lambda x, _: x, log_two_modes, 0.0, d) for d in (7.0, 35.0))
    assert_allclose(near, 7 * special.expit(-1), atol=1e-3)
    assert np.isnan(far)
    assert np.isnan(lj.expectation(lambda x: x**2, lambda x: -jnp.log1p(x**2), 0.3))


def test_the_default_with_bounds_on_which_the_density_is_infinite():
    shapes = np.array([[0.5, 0.7], [3.0, 9.0], [0.8, 20.0], [0.3, 0.15]])
    model = lj.Model(lambda x, _, s: beta.logpdf(x, *s), 0.5, bounds=(0, 1))
    expected = shapes[:, 0] / shapes.sum(axis=1)
    assert_allclose(model.expectation(lambda x, *_: x, None, shapes), expected, rtol=1e-4)
    mean = lj.expectation(lambda x: x, norm.logpdf, 1.0, bounds=(0.5, None))
    assert_allclose(mean, stats.truncnorm.mean(0.5, np.inf), rtol=1e-4)
