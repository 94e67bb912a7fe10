"""Weights, precision, devices, missing values and row counts of the data of a `Model`."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import stats

import laplace_jax as lj

Y = np.random.default_rng(0).normal(size=(4, 3))
TABLE = {"g": np.repeat(list("abcd"), 3), "y": Y.ravel()}
DATA = lj.group(TABLE, "g")
MODEL = lj.Model.from_rows(
    lambda b, mean, row: norm.logpdf(row["y"], mean + b), lambda b, *_: norm.logpdf(b), 0.0
)
EXACT = stats.multivariate_normal.logpdf(Y - 0.1, cov=np.eye(3) + 1)
WEIGHTS = np.array([1.0, 2.0, 3.0, 4.0])


@pytest.mark.parametrize(
    "weights", [pd.Series(WEIGHTS, list("abcd")).iloc[[2, 0, 3, 1]], pd.Series(WEIGHTS)]
)
def test_a_series_of_weights_is_aligned(weights):
    assert_allclose(lj.marginal(MODEL, 0.1, DATA, weights=weights).total, WEIGHTS @ EXACT)


@pytest.mark.parametrize(
    ("index", "data"),
    [([3, 2, 1, 0], DATA), (list("abcx"), DATA), (list("abca"), DATA), ([3, 2, 1, 0], {"y": Y})],
)
def test_a_series_that_cannot_be_aligned_is_rejected(index, data):
    with pytest.raises(ValueError, match="cannot be aligned"):
        lj.marginal(MODEL, 0.1, data, weights=pd.Series(WEIGHTS, index))


def test_data_grouped_without_x64_is_rejected_in_float64():
    with jax.enable_x64(False):
        data = lj.group(TABLE, "g")
    for call in (lj.fit, lj.marginal, lambda m, p, d: jax.jit(lambda d: lj.marginal(m, p, d))(d)):
        with pytest.raises(ValueError, match=r"grouped while x64 was off.*\['y'\]"):
            call(MODEL, 0.1, data)


def test_float64_data_keeps_its_precision_while_x64_is_off():
    with jax.enable_x64(False):
        result = lj.marginal(MODEL, np.float64(0.1), DATA)
        diagnosis = MODEL.diagnose(np.float64(0.1), DATA)
        assert not jax.enable_x64.value
    assert_allclose(result.log_value, EXACT, rtol=1e-13)
    assert_allclose(diagnosis.log_value, EXACT, rtol=1e-13)


def test_the_device_of_the_data_is_the_default_while_the_model_is_traced():
    device, default_devices = jax.devices("cpu")[-1], []

    def log_f(b, *_):
        default_devices.append(jax.default_device.value)
        return norm.logpdf(b)

    data = jax.device_put(Y, device)
    assert lj.marginal(lj.Model(log_f, 0.0), None, data).total.devices() == {device}
    assert default_devices == [device]


def log_masked(b, mean, cluster):
    terms = norm.logpdf(cluster["y"], mean + b)
    return jnp.where(jnp.isnan(cluster["y"]), 0, terms).sum() + norm.logpdf(b)


DATA_WITH_NAN = {
    "y": np.where(np.arange(12).reshape(4, 3) % 6 == 5, np.nan, Y),
    "unused": Y * np.nan,
}
MISSING_VALUE_MESSAGE = r"missing values \(NaN\): 2 in data\['y'\], first at index \[1, 2\]\. "


def test_masked_missing_values_in_stacked_arrays_are_located():
    with pytest.raises(lj.IntegrationError, match=MISSING_VALUE_MESSAGE):
        lj.marginal(lj.Model(log_masked, 0.0), 0.1, DATA_WITH_NAN).raise_for_status()


def fit_stacked(mean, data):
    def log_f(b, slope, cluster):
        return norm.logpdf(cluster["y"], slope * mean(cluster["x"]) + b).sum() + norm.logpdf(b)

    return lj.fit(lj.Model(log_f, 0.0), 0.0, data, lj.Laplace())


def test_the_row_count_is_nan_where_a_second_axis_may_hold_covariates():
    fit = fit_stacked(jnp.mean, {"y": Y[:, 0], "x": np.tile(Y, 2)})
    assert np.isnan([fit.rows, fit.bic]).all()


def test_the_row_count_ignores_covariates():
    assert fit_stacked(jnp.mean, {"y": Y, "x": np.tile(Y, 2)}).rows == 12
    assert fit_stacked(jnp.exp, {"y": Y, "x": Y[:, 0]}).rows == 12


def test_a_fit_aligns_a_series_of_weights():
    fit = lj.fit(MODEL, 0.0, DATA, lj.Laplace(), weights=pd.Series(WEIGHTS, list("abcd"))[::-1])
    assert_allclose(fit.params, np.average(Y.mean(axis=1), weights=WEIGHTS), rtol=1e-6)


def test_a_fit_locates_masked_missing_values():
    with pytest.warns(lj.FitWarning, match=MISSING_VALUE_MESSAGE):
        lj.fit(lj.Model(log_masked, 0.0), 0.1, DATA_WITH_NAN)


def test_expectation_on_float64_data_while_x64_is_off():
    with jax.enable_x64(False):
        mean = MODEL.expectation(lambda b, *_: b, np.float64(0.1), DATA)
    assert_allclose(mean, (Y - 0.1).sum(axis=1) / 4, rtol=1e-10)
