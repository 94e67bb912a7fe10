"""Other tools' fits to real data, reproduced from naive starting values."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import laplace_jax as lj
from tests.support.reference_models import (
    FITS,
    ROOT,
    get_fixed_terms,
    load_grouped_data,
    make_naive_start,
    make_natural_model,
)


def fit_reference_model(name, method):
    return lj.fit(
        make_natural_model(FITS[name]),
        make_naive_start(FITS[name]),
        load_grouped_data(FITS[name]),
        method,
    )


def extract_sds_and_correlations(params):
    if "sd" in params:
        return params["sd"], np.eye(len(params["sd"]))
    sds = np.sqrt(np.diag(params["omega"]))
    return sds, params["omega"] / np.outer(sds, sds)


# test_glmm_references.py refits the others, from their formulas.
@pytest.mark.parametrize(
    "name", ["sleepstudy_ml", "dyestuff2_ml", "theoph_laplace", "theoph_agq31"]
)
def test_fit_matches_the_reference(name):
    reference = FITS[name]
    fit = fit_reference_model(
        name, lj.Quadrature(reference["nodes"] or 1) if reference["nodes"] else lj.Laplace()
    )
    assert fit.converged
    assert bool(fit.boundary) == reference["singular"]
    assert len(fit.names) == reference["n_parameters"]
    assert_allclose(fit.log_likelihood, reference["loglik"], rtol=0, atol=1e-5)
    for component in {term["component"] for term in reference["fixed"]}:
        estimates, errors = np.transpose(
            [(t["estimate"], t["se"]) for t in get_fixed_terms(reference, component)]
        )
        assert_allclose((fit.params[component] - estimates) / errors, 0, atol=1e-3)
        assert_allclose(fit.stderr[component], errors, rtol=1e-3)
    (random,) = reference["random"]
    sds, correlations = extract_sds_and_correlations(fit.params)
    assert_allclose(sds, random["sd"], rtol=1e-3, atol=0.01 * reference["singular"])
    assert_allclose(correlations, random["corr"], atol=1e-3)
    if reference["dispersion"]:
        assert_allclose(fit.params["dispersion"], reference["dispersion"]["value"], rtol=1e-3)


@pytest.mark.parametrize("name", ["cbpp_agq25", "theoph_agq31"])
def test_the_default_reaches_the_exact_fit(name):
    fit, reference = fit_reference_model(name, "auto"), FITS[name]
    assert fit.accuracy.ok
    assert_allclose(fit.log_likelihood, reference["loglik"], rtol=0, atol=0.01)
    assert_allclose(
        (fit.params["sd"] - reference["random"][0]["sd"]) / fit.stderr["sd"], 0, atol=0.05
    )


def test_toenail_example_gives_the_exact_fit_and_not_laplaces():
    command = [sys.executable, "-W", "error", ROOT / "examples/toenail.py"]
    process = subprocess.run(command, check=True, capture_output=True, text=True)
    assert process.stderr == ""
    lines = process.stdout.partition("Converged.")[0].splitlines()
    rows = {line.split()[0]: line.split()[1:] for line in lines if line}
    reference = FITS["toenail_agq100"]
    assert_allclose(float(rows["log-likelihood"][0]), reference["loglik"], rtol=0, atol=0.01)
    exact = [term["estimate"] for term in reference["fixed"]] + reference["random"][0]["sd"]
    names = ["intercept", "terbinafine", "months", "terbinafine:months", "sd"]
    estimates, errors = np.array([rows[name][:2] for name in names], float).T
    assert_allclose((estimates - exact) / errors, 0, atol=0.05)


def test_accuracy_of_an_explicit_laplace_fit_is_computed_on_request():
    fit = fit_reference_model("toenail_laplace", lj.Laplace())
    assert fit.method == lj.Laplace()
    assert "read fit.accuracy" in str(fit.summary())
    sd_error = fit.params["sd"] - FITS["toenail_agq100"]["random"][0]["sd"]
    assert not fit.accuracy.ok
    assert fit.accuracy.shift > sd_error / fit.stderr["sd"] / 2
    exact = FITS["toenail_laplace"]["exact_loglik"]
    assert_allclose(fit.accuracy.log_likelihood_error, abs(exact - fit.log_likelihood), atol=0.01)


@pytest.mark.filterwarnings("ignore::laplace_jax.FitWarning")
@pytest.mark.parametrize("sd", [1.0, 12.0])
def test_the_correction_never_converges_at_a_diverging_variance(sd):
    reference = FITS["toenail_laplace"]
    start = make_naive_start(reference) | {"sd": lj.positive([sd])}
    fit = lj.fit(
        make_natural_model(reference),
        start,
        load_grouped_data(reference),
        lj.Laplace(correction=True),
    )
    assert fit.params["sd"] < 5 if fit.converged else "CORRECTION_TOO_LARGE" in fit.problem
