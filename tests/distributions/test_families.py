"""Values against SciPy, derivatives in the tails against mpmath, and samplers against densities."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import special, stats

import laplace_jax as lj
from laplace_jax import families

pytestmark = pytest.mark.compile_bound

THRESHOLDS = np.array([-1.0, 0.5, 2.0])
INVERSE_LINKS = {
    "logit": special.expit,
    "probit": special.ndtr,
    "cloglog": lambda e: -np.expm1(-np.exp(e)),
}


def make_discrete_distribution(values, probabilities):
    return stats.rv_discrete(values=(values, probabilities / np.sum(probabilities)))


def make_zero_inflated_poisson(eta):
    k = np.arange(80)
    return make_discrete_distribution(
        k, special.expit(0.3) * stats.poisson.pmf(k, np.exp(eta)) + special.expit(-0.3) * (k == 0)
    )


# The family and the equivalent SciPy distribution, as functions of eta.
PAIRS = {
    "gaussian": (lambda e: families.Gaussian(e, 1.7), lambda e: stats.norm(e, 1.7)),
    "student": (lambda e: families.StudentT(e, 1.7, 4.5), lambda e: stats.t(4.5, e, 1.7)),
    "poisson": (families.Poisson, lambda e: stats.poisson(np.exp(e))),
    "nbinom": (
        lambda e: families.NegativeBinomial(e, 2.5),
        lambda e: stats.nbinom(2.5, 2.5 / (2.5 + np.exp(e))),
    ),
    "gamma": (lambda e: families.Gamma(e, 2.5), lambda e: stats.gamma(2.5, scale=np.exp(e) / 2.5)),
    "beta": (
        lambda e: families.Beta(e, 6),
        lambda e: stats.beta(6 * special.expit(e), 6 * special.expit(-e)),
    ),
    "ordinal": (
        lambda e: families.Ordinal(e, THRESHOLDS),
        lambda e: make_discrete_distribution(
            range(4), np.diff(special.expit(THRESHOLDS - e), prepend=0, append=1)
        ),
    ),
    "inflated": (
        lambda e: families.ZeroInflated(families.Poisson(e), -0.3),
        make_zero_inflated_poisson,
    ),
}
for _link, _inverse_link in INVERSE_LINKS.items():
    PAIRS[f"bernoulli {_link}"] = (
        lambda e, link=_link: families.Bernoulli(e, link),
        lambda e, inverse_link=_inverse_link: stats.bernoulli(inverse_link(e)),
    )
    PAIRS[f"binomial {_link}"] = (
        lambda e, link=_link: families.Binomial(e, 7, link),
        lambda e, inverse_link=_inverse_link: stats.binom(7, inverse_link(e)),
    )


@pytest.mark.parametrize("name", PAIRS)
def test_values_and_support(name):
    function, create_reference = PAIRS[name]
    y = np.array([-1, 0, 0.3, 0.9, 1, 2, 3, 7, 8, np.nan])
    evaluate = jax.jit(lambda eta: function(eta).log_prob(y))
    for eta in (-0.9, 0.0, 1.2):
        oracle = create_reference(eta)
        with np.errstate(divide="ignore"):
            exact = oracle.logpmf(y) if hasattr(oracle, "logpmf") else oracle.logpdf(y)
        exact[-1] = np.nan
        assert_allclose(evaluate(eta), exact, rtol=1e-10)


@pytest.mark.parametrize("name", PAIRS)
def test_samples_follow_the_distribution(name):
    function, create_reference = PAIRS[name]
    draws = np.asarray(
        jax.jit(lambda key: function(jnp.full(20_000, 0.4)).sample(key))(jax.random.key(0))
    )
    points = np.quantile(draws, np.linspace(0.02, 0.98, 25), method="lower")
    # The 0.1% point of the Kolmogorov distance.
    assert (
        np.abs((draws[:, None] <= points).mean(axis=0) - create_reference(0.4).cdf(points)).max()
        < 1.95 / 20_000**0.5
    )


def compute_sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def log_beta_density(e):
    a, b = 6 * compute_sigmoid(e), 6 * compute_sigmoid(-e)
    return (a - 1) * mp.log(0.25) + (b - 1) * mp.log(0.75) - mp.log(mp.beta(a, b))


TAILS = {
    "logit": (lambda e: families.Bernoulli(e).log_prob(1), lambda e: mp.log(compute_sigmoid(e))),
    "probit": (lambda e: families.Bernoulli(e, "probit").log_prob(1), lambda e: mp.log(mp.ncdf(e))),
    "cloglog": (
        lambda e: families.Bernoulli(e, "cloglog").log_prob(1),
        lambda e: mp.log1p(-mp.exp(-mp.exp(e))),
    ),
    "censored": (
        lambda e: families.CensoredGaussian(e, 1, upper=0).log_prob(3),
        lambda e: mp.log(mp.ncdf(e)),
    ),
    "binomial": (
        lambda e: families.Binomial(e, 3).log_prob(1),
        lambda e: mp.log(3 * compute_sigmoid(e) * compute_sigmoid(-e) ** 2),
    ),
    "nbinom": (
        lambda e: families.NegativeBinomial(e, 1).log_prob(2),
        lambda e: mp.log(compute_sigmoid(e) ** 2 * compute_sigmoid(-e)),
    ),
    "ordinal": (
        lambda e: families.Ordinal(e, THRESHOLDS).log_prob(2),
        lambda e: mp.log(compute_sigmoid(2 - e) - compute_sigmoid(0.5 - e)),
    ),
    "student": (
        lambda e: families.StudentT(e, 1, 1).log_prob(0),
        lambda e: -mp.log(mp.pi * (1 + e**2)),
    ),
    "beta": (lambda e: families.Beta(e, 6).log_prob(0.25), log_beta_density),
    "inflated": (
        lambda e: families.ZeroInflated(families.Poisson(1.0), e).log_prob(0),
        lambda e: mp.log(compute_sigmoid(e) + compute_sigmoid(-e) * mp.exp(-mp.e)),
    ),
}


@pytest.mark.parametrize("name", TAILS)
def test_six_derivatives_in_the_tails(name):
    function, exact = TAILS[name]
    points = np.array([-40, -12, -4.01, -3.99, -1.5, -0.01, 0.01, 2, 4, 10])
    derivatives = [function]
    for _ in range(6):
        derivatives.append(lambda x, f=derivatives[-1]: jax.jvp(f, (x,), (jnp.ones_like(x),))[1])
    with mp.workdps(120):
        oracle = np.array([list(mp.diffs(exact, mp.mpf(point), 6)) for point in points], float)
    assert_allclose(
        jax.jit(lambda x: [f(x) for f in derivatives])(points), oracle.T, rtol=1e-7, atol=1e-300
    )


def test_censored_values_and_samples():
    family = families.CensoredGaussian(np.full(20_000, 0.4), 2.0, lower=-1, upper=3)
    oracle, draws = stats.norm(0.4, 2), family.sample(jax.random.key(0))
    values = families.CensoredGaussian(0.4, 2.0, lower=-1, upper=3).log_prob(
        np.array([-5, -1, 0, 3, 9])
    )
    assert_allclose(values, [*oracle.logcdf([-1, -1]), oracle.logpdf(0), *oracle.logsf([3, 3])])
    assert_allclose(
        [np.mean(draws == -1), np.mean(draws == 3)], [oracle.cdf(-1), oracle.sf(3)], atol=0.01
    )


def test_multivariate_normal():
    covariance, mean = np.array([[2.0, 0.6], [0.6, 0.5]]), np.array([1.0, -1.0])
    family = families.MultivariateNormal(covariance, mean)
    assert_allclose(
        family.log_prob(np.ones(2)), stats.multivariate_normal.logpdf([1, 1], mean, covariance)
    )
    draws = jax.vmap(family.sample)(jax.random.split(jax.random.key(0), 40_000))
    assert_allclose(draws.mean(axis=0), mean, atol=0.03)
    assert_allclose(np.cov(draws.T), covariance, atol=0.05)


def test_probit_clusters_far_into_the_tail(compilations):
    model = lj.Model(
        lambda b, z, _: families.Bernoulli(z + 0.3 * b, "probit").log_prob(1) + norm.logpdf(b), 0.0
    )

    def compute_total(z):
        return lj.marginal(model, z, np.zeros(1), lj.Laplace(correction=True)).total

    for z in (-40.0, -8.0, 0.0, 10.0):
        value, slope = jax.value_and_grad(compute_total)(z)
        # The integral is Φ(z/s), with s² = 1 + 0.3².
        u = z / 1.09**0.5
        exact = special.log_ndtr(u), np.exp(stats.norm.logpdf(u) - special.log_ndtr(u)) / 1.09**0.5
        assert_allclose([value, slope], exact, rtol=0, atol=2e-5)
        if z == -40:
            compilations.clear()
    assert not compilations
