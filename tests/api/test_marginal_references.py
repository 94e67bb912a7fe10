"""Real data: other tools' log-likelihoods, at the parameters that they report."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import laplace_jax as lj
from tests.support.reference_models import (
    FITS,
    ROOT,
    get_reported_params,
    load_grouped_data,
    make_standardised_model,
)


@pytest.mark.parametrize("name", FITS)
def test_reference_value_and_modes(name):
    fit = FITS[name]
    data, params = load_grouped_data(fit), get_reported_params(fit)
    method = lj.Quadrature(fit["nodes"]) if fit["method"] == "agq" else lj.Laplace()
    result = lj.marginal(make_standardised_model(fit), params, data, method=method)
    assert_allclose(result.total, fit["loglik"], rtol=0, atol=1e-6)
    covariance_factor = params["covariance_factor"]
    for level in fit["random"][0]["modes"]:
        k = list(data.levels).index(level["level"])
        assert_allclose(covariance_factor @ result.mode[k], level["mode"], atol=1e-6)
        assert_allclose(
            np.sqrt(np.diag(covariance_factor @ result.covariance[k] @ covariance_factor.T)),
            level["sd"],
            atol=1e-6,
        )


@pytest.mark.parametrize(("name", "nodes"), [("toenail_agq100", 5), ("theoph_agq31", 3)])
def test_coarse_quadrature_matches_the_reference(name, nodes):
    fit = FITS[name]
    result = lj.marginal(
        make_standardised_model(fit),
        get_reported_params(fit),
        load_grouped_data(fit),
        lj.Quadrature(nodes),
    )
    assert_allclose(result.total, fit["loglik_by_nodes"][str(nodes)], rtol=0, atol=1e-6)


def test_cbpp_example():
    command = [sys.executable, ROOT / "examples/cbpp.py"]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    laplace, corrected, quadrature = (np.array(line.split()[-6:], float) for line in lines[1:])
    fit = FITS["cbpp_laplace"]
    assert_allclose(laplace, [fit["loglik"], 0, 0, 0, 0, 0], atol=1e-5)
    assert_allclose(quadrature[0], fit["exact_loglik"], rtol=0, atol=1e-6)
    assert np.abs(corrected - quadrature).max() < np.abs(laplace - quadrature).max() / 4
