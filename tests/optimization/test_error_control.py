"""The default fit equals maximum likelihood, in its standard errors too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import beta, binom, norm
from numpy.testing import assert_allclose
from scipy import differentiate, optimize, special, stats

import laplace_jax as lj
from tests.support.logistic_model import MODEL, make_start, simulate

BETA_BINOMIAL = lj.Model(
    lambda x, shapes, c: beta.logpdf(x, *shapes) + binom.logpmf(c["y"], c["trials"], x),
    0.3,
    bounds=(0, 1),
)


def maximise_exactly(compute_loss, initial):
    """The estimates and their standard errors, by SciPy."""
    optimum = optimize.minimize(compute_loss, initial, method="Nelder-Mead", tol=1e-9).x
    hessian = differentiate.hessian(
        lambda x: np.apply_along_axis(compute_loss, 0, x), optimum, initial_step=0.02, maxiter=2
    )
    return optimum, np.sqrt(np.diag(np.linalg.inv(hessian.ddf)))


def simulate_proportions(seed, shapes):
    rng = np.random.default_rng(seed)
    trials = rng.integers(3, 25, 60)
    data = {"trials": trials, "y": rng.binomial(trials, rng.beta(*shapes, 60))}
    return data, maximise_exactly(
        lambda s: -stats.betabinom.logpmf(data["y"], trials, *s).sum(), shapes
    )


@pytest.mark.parametrize(
    ("seed", "shapes"), [(9, (1.2, 4)), (3, (1.2, 4)), (0, (0.5, 0.6)), (1, (0.3, 0.2))]
)
def test_a_bounded_latent_matches_the_beta_binomial(seed, shapes):
    data, (expected, errors) = simulate_proportions(seed, shapes)
    fit = lj.fit(BETA_BINOMIAL, lj.positive([3.0, 8.0]), data)
    assert fit.accuracy.ok
    assert_allclose((fit.params - expected) / errors, 0, atol=0.06)
    assert_allclose(fit.stderr, errors, rtol=0.05)
    # On the logit scale, the mode of a Beta posterior is at its mean.
    total = fit.params.sum() + data["trials"]
    mean = (fit.params[0] + data["y"]) / total
    assert_allclose(fit.latents()["b"], mean, rtol=1e-8)
    assert_allclose(fit.latents()["sd(b)"], np.sqrt(mean * (1 - mean) / total), rtol=1e-8)
    assert_allclose(fit.delta(lambda b, *_: b, "cluster").estimate, mean, rtol=1e-8)


def test_the_accuracy_check_measures_the_error_in_the_standard_errors():
    data, (_, errors) = simulate_proportions(9, (1.2, 4))
    fit = lj.fit(BETA_BINOMIAL, lj.positive([3.0, 8.0]), data, lj.Quadrature(25))
    assert np.abs(fit.stderr / errors - 1).max() > 0.1
    assert fit.accuracy.stderr_error > 0.05
    assert not fit.accuracy.ok


@pytest.mark.parametrize("factor", [1e-3, 1e-12])
def test_small_weights_loosen_no_tolerance(factor):
    data, weights = simulate(400, 3, 1.5), np.random.default_rng(0).uniform(0.5, 1.5, 400)
    weights /= weights.mean()
    baseline = lj.fit(MODEL, make_start(), data, weights=weights)
    fit = lj.fit(MODEL, make_start(), data, weights=factor * weights)
    assert isinstance(baseline.method, lj.Quadrature)
    assert_allclose(fit.table()["estimate"], baseline.table()["estimate"], atol=1e-5)
    assert_allclose(fit.log_likelihood, factor * baseline.log_likelihood, rtol=1e-8)
    assert_allclose(fit.covariance * factor, baseline.covariance, rtol=1e-3)
    assert_allclose(fit.robust_covariance, baseline.robust_covariance, rtol=1e-3)


def test_a_profile_under_small_weights_is_of_the_weighted_likelihood():
    y = np.random.default_rng(0).normal(size=40)
    model = lj.Model(lambda b, mean, y: norm.logpdf(y, mean + b) + norm.logpdf(b), 0.0)
    fit = lj.fit(model, 0.0, y, weights=np.full(40, 1 / 40))
    expected = stats.norm.interval(0.95, y.mean(), 2**0.5)
    assert_allclose(fit.profile("params").interval, expected, rtol=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_item_response_where_laplace_diverges(seed):
    rng = np.random.default_rng(seed)
    truth = np.array([[1.5, 0.7, 1.6, 0.4, 2.0], [0.9, 1.2, 1.8, 0.7, 0.8]])
    y = rng.binomial(1, special.expit(truth[0] + truth[1] * rng.normal(size=(800, 1))))
    model = lj.Model(
        lambda b, p, y: lj.families.Bernoulli(p[0] + p[1] * b).log_prob(y).sum() + norm.logpdf(b),
        0.0,
    )
    fit = lj.fit(model, np.array([np.zeros(5), np.ones(5)]), y)
    (patterns, counts), grid = np.unique(y, axis=0, return_counts=True), np.linspace(-7, 7, 141)

    def compute_loss(p):
        eta = p[:5, None] + p[5:, None] * grid
        joint = special.log_expit((2 * patterns[..., None] - 1) * eta).sum(axis=1)
        return -counts @ special.logsumexp(joint + stats.norm.logpdf(grid), b=0.1, axis=1)

    optimum = optimize.minimize(compute_loss, truth.ravel())
    assert_allclose(fit.log_likelihood, -optimum.fun, rtol=0, atol=0.02)
    assert fit.evaluations < 300


def test_sampling_noise_does_not_bias_the_standard_errors():
    rng = np.random.default_rng(2)
    y = 3 * rng.normal(size=(60, 1)) + 0.2 * rng.standard_t(1.5, (60, 2))
    model = lj.Model.from_rows(
        lambda b, p, row: lj.families.StudentT(p["mean"] + b, p["scale"], 1.5).log_prob(row["y"]),
        lambda b, p, _: norm.logpdf(b, 0, p["sd"]),
        0.0,
    )
    initial = {"mean": lj.integrated(0.0), "scale": lj.positive(0.3), "sd": lj.positive(2.0)}
    with pytest.warns(lj.FitWarning, match="other modes, beyond the reach of Importance"):
        fit = lj.fit(model, initial, {"y": y})
    grid = np.arange(-25, 25, 0.02)

    def compute_loss(p):
        rows = stats.t.pdf(y[..., None], 1.5, grid, p[0]).prod(axis=1)
        return -np.log(rows @ stats.norm.pdf(grid, fit.params["mean"], fit.params["sd"])).sum()

    _, error = maximise_exactly(compute_loss, [0.2])
    assert_allclose(fit.stderr["scale"], error, rtol=0.25)
    # With few draws, the key decides whether the information at fixed nodes is definite.
    with pytest.warns(lj.FitWarning, match="A few draws dominate|artefact of integration error"):
        fit = lj.fit(model, initial, {"y": y}, lj.Importance(jax.random.key(0), 1024))
    assert_allclose(fit.stderr["scale"], error if fit.converged else np.nan, rtol=0.25)


def test_a_term_with_an_infinite_slope_and_no_derivative_leaves_the_scores_finite():
    counts = np.random.default_rng(0).poisson(1.0, (30, 3))

    def log_lik(b, rate, row):
        ignored = jnp.where(b > jnp.log(rate * row["y"]), 0.0, 0.0)
        return row["y"] * jnp.log(rate) - rate - b**2 + ignored

    model = lj.Model.from_rows(log_lik, lambda *_: 0.0, 0.0)
    fit = lj.fit(model, lj.positive(2.0), {"y": counts}, lj.Quadrature(5))
    assert_allclose(fit.params, counts.mean(), rtol=1e-5)
