"""FO, FOCE and the other methods on models given by their predictions."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, stats

import laplace_jax as lj
from tests.support.oracles import METHODS, compute_central_differences
from tests.support.reference_models import ROOT

pytestmark = pytest.mark.compile_bound

plt.switch_backend("agg")

WANG = lj.group(pd.read_csv(ROOT / "examples/data/wang2007.csv"), "ID")
LINEARISATIONS = [lj.FO(), lj.FOCE(interaction=False), lj.FOCE()]


def predict_decay(b, params, row):
    mean = 10 * jnp.exp(-params[0] * jnp.exp(b) * row["Time"])
    return mean, params[1] + params[2] * mean**2


DECAY = lj.Model.from_predictions(predict_decay, lambda params, _: params[3], 0.0, response="Y")


@pytest.mark.parametrize(
    ("method", "additive", "proportional"),
    list(
        zip(
            LINEARISATIONS,
            [0.02577, -2.05880, -2.05880],
            [39.21322, 39.20672, 39.45755],
            strict=True,
        )
    ),
    ids=str,
)
def test_nonmem_objectives_and_their_gradients(method, additive, proportional):
    @jax.jit
    @jax.value_and_grad
    def compute_objective(params):
        return -2 * lj.marginal(DECAY, params, WANG, method).total - 20 * np.log(2 * np.pi)

    assert_allclose(compute_objective(np.array([0.5, 0.1, 0, 0.04]))[0], additive, atol=5e-6)
    assert_allclose(compute_objective(np.array([0.5, 0, 0.1, 0.04]))[0], proportional, atol=5e-6)
    combined = np.array([0.5, 0.1, 0.05, 0.04])
    oracle = compute_central_differences(
        lambda params: compute_objective(params)[0], combined, 1e-6
    )
    assert_allclose(compute_objective(combined)[1], oracle, rtol=1e-6)


def test_a_linearisation_is_checked_against_the_model_itself():
    params = np.array([0.5, 0.1, 0, 0.04])
    exact = lj.marginal(DECAY, params, WANG, lj.Quadrature(40)).total
    first_order = -(0.02577 + 20 * np.log(2 * np.pi)) / 2
    assert_allclose(
        DECAY.diagnose(params, WANG, lj.FO()).total_error, first_order - exact, atol=1e-3
    )
    fit = lj.fit(DECAY, [0.5, lj.fixed(0.1), lj.fixed(0.0), lj.fixed(0.04)], WANG, lj.FO())
    exact = lj.marginal(DECAY, np.array(fit.params), WANG, lj.Quadrature(40)).total
    assert_allclose(fit.accuracy.log_likelihood_error, abs(exact - fit.log_likelihood), atol=1e-3)


# A linear Gaussian model in which doses accumulate, and have no response of their own.
_rng = np.random.default_rng(0)
G = _rng.permutation(np.repeat(np.arange(5), [3, 9, 4, 90, 6]))
DOSE = _rng.random(len(G)) < 0.3
AMOUNT = pd.Series(DOSE * 1.0).groupby(G).cumsum().to_numpy()
Y = _rng.integers(0, 9, len(G))
OMEGA = np.array([[1.0, 0.3], [0.3, 0.5]])
TABLE = {
    "g": G,
    "y": [None if dose else y for dose, y in zip(DOSE, Y, strict=True)],
    "observed": ~DOSE,
    "amount": AMOUNT,
    "scale": 1.0 + G,
}
DATA = lj.group(TABLE, "g", ["scale"])


def predict_linear(b, slope, amount, observed):
    return b[0] + (slope + b[1]) * amount, 2.0 * observed


def get_omega(_, cluster):
    return cluster["scale"] * OMEGA


FORMS = {
    "rows": lj.Model.from_predictions(
        lambda b, slope, row: predict_linear(b, slope, row["amount"], row["observed"]),
        get_omega,
        np.zeros(2),
        observed="observed",
    ),
    "whole": lj.Model.from_predictions(
        lambda b, slope, rows, mask: predict_linear(
            b, slope, jnp.cumsum(~rows["observed"]), rows["observed"]
        ),
        get_omega,
        np.zeros(2),
        observed="observed",
        whole_cluster=True,
    ),
}


def compute_cluster_moments(k, slope):
    rows = np.flatnonzero((k == G) & ~DOSE)
    z = np.column_stack([np.ones(len(rows)), AMOUNT[rows]])
    return (
        rows,
        z,
        Y[rows] - slope * AMOUNT[rows],
        (1 + k) * z @ OMEGA @ z.T + 2 * np.eye(len(rows)),
    )


@pytest.mark.parametrize(
    ("form", "method"),
    [*(("rows", m) for m in LINEARISATIONS + METHODS), ("whole", lj.FO()), ("whole", lj.FOCE())],
    ids=str,
)
def test_all_methods_agree_on_a_linear_gaussian_model(form, method):
    clusters = [compute_cluster_moments(k, 0.7) for k in range(5)]
    exact = [
        stats.multivariate_normal.logpdf(residuals, cov=cov) for *_, residuals, cov in clusters
    ]
    assert_allclose(lj.marginal(FORMS[form], 0.7, DATA, method).log_value, exact, rtol=1e-10)


@pytest.mark.parametrize("form", FORMS)
def test_predictions_residuals_and_shrinkage(form):
    fit = lj.fit(FORMS[form], 0.0, DATA, lj.FOCE())
    report = lj.goodness_of_fit(fit)
    cwres, ipred, modes = np.zeros(len(G)), np.zeros(len(G)), []
    for k in range(5):
        rows, z, residuals, covariance = compute_cluster_moments(k, fit.params)
        mode = (1 + k) * OMEGA @ z.T @ np.linalg.solve(covariance, residuals)
        cwres[rows] = np.linalg.solve(linalg.sqrtm(covariance), residuals)
        ipred[rows] = fit.params * AMOUNT[rows] + z @ mode
        modes.append(mode / np.sqrt((1 + k) * np.diag(OMEGA)))
    assert_array_equal(report.table["row"], np.flatnonzero(~DOSE))
    assert_allclose(report.table["pred"], fit.params * AMOUNT[~DOSE])
    assert_allclose(report.table["ipred"], ipred[~DOSE])
    assert_allclose(report.table["cwres"], cwres[~DOSE], atol=1e-8)
    assert_allclose(report.shrinkage, 1 - np.std(modes, axis=0, ddof=1))
    assert_allclose(report.residual_shrinkage, 1 - np.std((Y - ipred)[~DOSE] / 2**0.5, ddof=1))
    assert fit.rows == np.sum(~DOSE)
    figure = report.plot("amount")
    assert_allclose(
        figure.axes[3].lines[-1].get_xydata().T, [AMOUNT[~DOSE], cwres[~DOSE]], atol=1e-8
    )
    plt.close(figure)


def test_an_observed_row_needs_its_response():
    row = np.flatnonzero(~DOSE)[5]
    data = lj.group(
        TABLE | {"y": [None if i == row else y for i, y in enumerate(TABLE["y"])]}, "g", ["scale"]
    )
    with pytest.raises(ValueError, match=f"column 'y'.*row {row} "):
        lj.marginal(FORMS["rows"], 0.7, data)
    assert_array_equal(
        jax.jit(lambda d: lj.marginal(FORMS["rows"], 0.7, d).ok)(data), np.arange(5) != G[row]
    )


def test_invalid_arguments_are_reported():
    with pytest.raises(TypeError, match="from_predictions"):
        lj.marginal(lj.Model(lambda b, *_: -(b**2), 0.0), None, np.zeros(2), lj.FOCE())
    with pytest.raises(TypeError, match="from_predictions"):
        lj.integrate(lambda b: -(b**2), 0.0, method=lj.FO())
    with pytest.raises(TypeError, match="mean and the variance"):
        lj.marginal(
            lj.Model.from_predictions(lambda b, *_: b, lambda *_: 1.0, 0.0, "Y"), None, WANG
        )


def test_a_while_loop_is_differentiated_in_forward_mode():
    def compute_exp(x):
        """By the Taylor series, until a term is below 1e-20."""
        state = jax.lax.while_loop(
            lambda s: (jnp.abs(s[1]) > 1e-20) | (s[0] < 9),
            lambda s: (s[0] + 1, s[1] * x / s[0], s[2] + s[1]),
            (1.0, 1.0, 0.0),
        )
        return state[2]

    def compute_value(a):
        return lj.integrate(lambda x: a * x - compute_exp(x), 0.0).log_value

    derivatives = jax.jit(jax.value_and_grad(jax.grad(compute_value)))(3.0)
    assert_allclose(derivatives, [np.log(3) - 1 / 6, 1 / 3 + 1 / 18], rtol=1e-9)
