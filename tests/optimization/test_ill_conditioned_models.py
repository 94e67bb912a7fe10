"""Covariances near their boundary, several modes, and indexing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import multivariate_normal, norm
from numpy.testing import assert_allclose
from scipy import differentiate, optimize, special, stats

import laplace_jax as lj
from laplace_jax.optimization.markers import covariance

Z = np.column_stack([np.ones(6), np.linspace(0, 3, 6)])
RANDOM_SLOPES = lj.Model.from_rows(
    lambda b, p, row: norm.logpdf(row["y"], p["mean"] + row["z"] @ b, p["sigma"]),
    lambda b, p, _: multivariate_normal.logpdf(b, jnp.zeros(2), p["omega"]),
    np.zeros(2),
)


def fit_random_slopes(y):
    start = {"mean": 0.0, "sigma": lj.positive(1.0), "omega": lj.covariance(np.eye(2))}
    return lj.fit(RANDOM_SLOPES, start, {"y": y, "z": np.tile(Z, (len(y), 1, 1))}, lj.Laplace())


def compute_loss(t, y, cross_covariance=None):
    """Parametrised by a Cholesky factor. `cross_covariance`, if given, fixes omega[1,0]."""
    cholesky_factor = np.array(
        [[t[2], 0], [t[3] if cross_covariance is None else cross_covariance / t[2], t[4]]]
    )
    covariance = Z @ cholesky_factor @ cholesky_factor.T @ Z.T + t[1] ** 2 * np.eye(6)
    return -stats.multivariate_normal.logpdf(y - t[0], cov=covariance).sum()


def minimise_loss(y, cross_covariance=None):
    starts = [[0, 1, 0.5, sign, 0.5] for sign in (0.3, -0.3)]
    results = [optimize.minimize(compute_loss, start, (y, cross_covariance)) for start in starts]
    return min(results, key=lambda result: result.fun)


def compute_max_log_likelihood(y, cross_covariance=None):
    return -minimise_loss(y, cross_covariance).fun


def simulate_random_slopes(seed, sds):
    rng = np.random.default_rng(seed)
    return (rng.normal(size=(40, 2)) * sds) @ Z.T + rng.normal(size=(40, 6))


@pytest.mark.parametrize("sds", [(1, 1), (0, 1), (0, 0)], ids=str)
@pytest.mark.parametrize("scale", [1e-3, 30, 1e3])
def test_a_covariance_is_found_at_any_scale(sds, scale):
    for seed in range(3):
        y = simulate_random_slopes(seed, sds)
        fit = fit_random_slopes(scale * y)
        assert_allclose(
            fit.log_likelihood + y.size * np.log(scale),
            compute_max_log_likelihood(y),
            rtol=0,
            atol=2e-4,
        )


@pytest.mark.parametrize(
    ("seed", "sds", "is_singular"),
    [(0, (1, 1), False), (1, (0, 1), True), (2, (0, 0), True), (4, (0, 0), True)],
    ids=str,
)
def test_profile_of_a_cross_covariance(seed, sds, is_singular):
    y = simulate_random_slopes(seed, sds)
    fit = fit_random_slopes(y)
    for endpoint in fit.profile("omega[1,0]").interval:
        assert_allclose(
            2 * (fit.log_likelihood - compute_max_log_likelihood(y, endpoint)),
            stats.chi2.ppf(0.95, 1),
            atol=0.03,
        )
    assert bool(fit.boundary) == is_singular
    errors = [fit.stderr["omega"][1, 0], fit.delta(lambda p: p["omega"][1, 0]).stderr]
    assert np.isnan(errors).tolist() == [is_singular] * 2
    hessian = differentiate.hessian(
        lambda t: np.apply_along_axis(compute_loss, 0, t, y),
        minimise_loss(y).x,
        initial_step=0.01,
        maxiter=1,
    )
    expected = np.linalg.inv(hessian.ddf)[0, 0] ** 0.5
    assert_allclose(fit.delta(lambda p: p["mean"]).stderr, expected, rtol=1e-3)


@pytest.mark.parametrize("size", [1, 2, 5])
def test_covariance_coordinates_round_trip(size):
    matrix = np.atleast_2d(stats.wishart.rvs(size + 2, np.eye(size), random_state=0))
    marker = covariance(matrix)
    assert_allclose(jax.jit(marker.constrain)(marker.unconstrain()), matrix)


def make_bimodal_model(width):
    """A prior with two narrow modes at ±d, and the exact log-likelihood of the data."""
    rng = np.random.default_rng(0)
    y = 2.0 * rng.choice([-1, 1], 200) + rng.normal(size=200)

    def log_f(b, d, y):
        return norm.logpdf(y, b) + jnp.logaddexp(
            norm.logpdf(b, d, width), norm.logpdf(b, -d, width)
        )

    def compute_exact(d):
        return np.logaddexp(*stats.norm.logpdf(y, [[d], [-d]], np.hypot(1, width))).sum()

    return lj.Model(log_f, 0.0), y, compute_exact


def test_the_default_refines_until_it_covers_another_mode():
    model, y, compute_exact = make_bimodal_model(0.3)
    fit = lj.fit(model, 1.0, y)
    optimum = optimize.minimize_scalar(lambda d: -compute_exact(d), bounds=(1, 3))
    assert abs(fit.params - optimum.x) < 0.05 * fit.stderr
    assert_allclose(fit.log_likelihood, -optimum.fun, rtol=0, atol=0.01)


def test_the_default_warns_of_a_mode_outside_its_node_range():
    model, y, compute_exact = make_bimodal_model(0.08)
    with pytest.warns(lj.FitWarning, match="other modes"):
        fit = lj.fit(model, 1.0, y)
    assert_allclose(
        fit.accuracy.missed_mass, compute_exact(fit.params) - fit.log_likelihood, rtol=0.05
    )


def test_indexing_that_is_guarded_or_asked_to_clip_is_allowed():
    y = np.random.default_rng(0).normal(size=(30, 1))
    data = {"y": y, "k": np.arange(30)[:, None] % 3}

    def fit_means(mean):
        model = lj.Model(
            lambda b, p, c: (norm.logpdf(c["y"], mean(p, c["k"]) + b)).sum() + norm.logpdf(b), 0.0
        )
        return lj.fit(model, np.zeros(2), data, lj.Laplace()).params

    assert_allclose(
        fit_means(lambda p, k: jnp.where(k == 2, 0, p[k])),
        [y[::3].mean(), y[1::3].mean()],
        rtol=1e-5,
    )
    assert_allclose(
        fit_means(lambda p, k: p.at[k].get(mode="clip"))[1], y[data["k"] > 0].mean(), rtol=1e-5
    )
    for unguarded in (lambda p, k: p[k], lambda p, k: jax.lax.map(lambda i: p[i], k)):
        with pytest.raises(IndexError, match="count from 1"):
            fit_means(unguarded)


def test_parameters_that_pass_through_complex_numbers():
    y = np.random.default_rng(0).normal(0.4, 1.4, 400)
    model = lj.Model(
        lambda b, w, y: norm.logpdf(y, (jnp.exp(1j * w) * (1 + 0 * y)).real + b) + norm.logpdf(b),
        0.0,
    )
    assert_allclose(np.cos(lj.fit(model, 1.0, y, lj.Laplace()).params), y.mean(), rtol=1e-5)


def test_standard_errors_where_clusters_have_a_large_variance():
    rng = np.random.default_rng(0)
    y = 1e6 * rng.normal(size=(40, 1)) + rng.normal(size=(40, 6))
    model = lj.Model(lambda b, m, y: norm.logpdf(y, m + b).sum() + norm.logpdf(b, 0, 1e6), 0.0)
    assert_allclose(lj.fit(model, 0.0, y, lj.Laplace()).stderr, 1e6 / np.sqrt(40), rtol=1e-3)


def test_a_size_that_diverges_is_a_boundary():
    rng = np.random.default_rng(0)
    y = rng.binomial(8, special.expit(rng.normal(size=(60, 1))), size=(60, 6))
    model = lj.Model.from_rows(
        lambda b, p, row: lj.families.NegativeBinomial(p["mean"] + b, p["size"]).log_prob(row["y"]),
        lambda b, p, _: norm.logpdf(b, 0, p["sd"]),
        0.0,
    )
    start = {"mean": 0.0, "sd": lj.positive(1.0), "size": lj.positive(1.0)}
    fit = lj.fit(model, start, {"y": y}, lj.Laplace())
    poisson = lj.Model.from_rows(
        lambda b, p, row: lj.families.Poisson(p["mean"] + b).log_prob(row["y"]), model.log_f[1], 0.0
    )
    limit = lj.fit(poisson, {"mean": 0.0, "sd": lj.positive(1.0)}, {"y": y}, lj.Laplace())
    assert (fit.converged, fit.boundary) == (True, ["size"])
    assert_allclose(fit.log_likelihood, limit.log_likelihood, rtol=0, atol=1e-4)
    assert_allclose(fit.table()["stderr"], [*limit.table()["stderr"], np.nan], rtol=1e-3)
    assert fit.profile("size").interval[1] == np.inf
    assert_allclose(lj.compare(limit, fit)["chi_squared"][1], 0, atol=1e-3)
