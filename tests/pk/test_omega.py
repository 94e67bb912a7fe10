"""The forms of `omega`, and variances of zero, in a model given by its predictions."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import laplace_jax as lj
from tests.support.oracles import METHODS

T = np.array([0.0, 1.0, 2.0, 4.0])
_rng = np.random.default_rng(0)
Y = 1 + _rng.normal(size=(6, 1)) + _rng.normal(size=(6, 4))
DATA = lj.group({"g": np.repeat(list("abcdef"), 4), "t": np.tile(T, 6), "y": Y.ravel()}, "g")


def compute_exact(intercept_variance, slope_variance, mean=1.0):
    covariance = intercept_variance + slope_variance * np.outer(T, T) + np.eye(4)
    return stats.multivariate_normal.logpdf(Y - mean, cov=covariance)


def make_keyed_model(omega, latent):
    def predict(b, mean, row):
        return mean + b["level"] + b["drift"] * row["t"], 1.0

    return lj.Model.from_predictions(predict, lambda *_: omega, latent)


@pytest.mark.parametrize(
    ("omega", "latent"),
    [
        ({"level": 2.0, "drift": 0.1}, {"level": 0.0, "drift": 0.0}),
        ([0.1, 2.0], {"drift": 0.0, "level": 0.0}),
    ],
)
def test_variances_are_matched_to_latents_by_key(omega, latent):
    result = lj.marginal(make_keyed_model(omega, latent), 1.0, DATA)
    assert_allclose(result.log_value, compute_exact(2.0, 0.1))


def test_omega_with_other_keys_is_rejected():
    with pytest.raises(ValueError, match="pytree like latent"):
        lj.marginal(make_keyed_model({"level": 2.0}, {"level": 0.0, "drift": 0.0}), 1.0, DATA)


def predict_curved(b, params, row):
    """Linear in b[0], and 1 + b[0] where b[1] is zero."""
    return params["mean"] * jnp.exp(b[1] * row["t"]) + b[0], 1.0


CURVED = lj.Model.from_predictions(predict_curved, lambda p, _: p["omega"], np.array([0.0, 0.3]))


@pytest.mark.parametrize("method", [lj.FO(), lj.FOCE(), *METHODS], ids=str)
def test_a_variance_of_zero_removes_its_latent(method):
    for variances in ([2.0, 0.0], [0.0, 0.0]):
        result = lj.marginal(CURVED, {"mean": 1.0, "omega": np.diag(variances)}, DATA, method)
        assert_allclose(result.log_value, compute_exact(*variances), rtol=1e-10)
        assert_allclose(result.mode[:, 1], 0, atol=1e-14)
        assert_allclose(result.covariance[:, 1, 1], 0, atol=1e-28)


@pytest.mark.parametrize("method", ["auto", lj.FOCE()], ids=str)
def test_a_fit_with_a_variance_fixed_at_zero(method):
    fit = lj.fit(CURVED, {"mean": 0.5, "omega": lj.fixed(np.array([2.0, 0.0]))}, DATA, method)
    assert fit.converged
    assert_allclose(fit.params["mean"], Y.mean(), rtol=1e-6)
    assert_allclose(fit.stderr["mean"], np.sqrt((2 + 1 / 4) / 6), rtol=1e-5)
    assert_allclose(fit.log_likelihood, compute_exact(2.0, 0.0, Y.mean()).sum())
    report, modes = lj.goodness_of_fit(fit), (Y.mean(axis=1) - Y.mean()) * 8 / 9
    assert_allclose(report.table["ipred"], np.repeat(Y.mean() + modes, 4), rtol=1e-6)
    assert_allclose(report.shrinkage, [1 - modes.std(ddof=1) / 2**0.5, np.nan], rtol=1e-6)
    assert np.isfinite(report.table["cwres"]).all()


def make_proportional_model(whole_cluster):
    def predict(b, slope, rows, *_):
        mean = slope * jnp.exp(b) * (rows["t"] - 2)
        return mean, 0.1 * mean**2

    return lj.Model.from_predictions(predict, lambda *_: 1.0, 0.0, whole_cluster=whole_cluster)


ZERO_VARIANCE_MESSAGE = r"row 2 .*cluster a.*residual variance 0 .*5 more rows"


@pytest.mark.parametrize("whole_cluster", [False, True])
def test_a_residual_variance_of_zero_is_located(whole_cluster):
    with pytest.raises(lj.IntegrationError, match=ZERO_VARIANCE_MESSAGE):
        lj.marginal(make_proportional_model(whole_cluster), 1.0, DATA).raise_for_status()


def test_a_fit_locates_a_residual_variance_of_zero():
    with pytest.warns(lj.FitWarning, match=ZERO_VARIANCE_MESSAGE):
        lj.fit(make_proportional_model(False), 1.0, DATA, lj.FOCE())


@pytest.mark.parametrize("omega", [[2.0, 0.1], np.diag([2.0, 0.1])])
def test_an_array_for_unsorted_keys_is_rejected(omega):
    with pytest.raises(ValueError, match="order is ambiguous"):
        lj.marginal(make_keyed_model(omega, {"level": 0.0, "drift": 0.0}), 1.0, DATA)
