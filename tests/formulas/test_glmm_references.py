"""Fits by lme4, glmmTMB and ordinal, reproduced from their formulas."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import laplace_jax as lj
from tests.support.reference_models import ALL_FITS, ROOT, read_table

ADDITIONAL_FITS = json.loads((ROOT / "tests/formulas/glmm_references.json").read_text())["fits"]


@pytest.mark.parametrize("name", [name for name in ALL_FITS if not name.startswith("theoph")])
def test_published_fit(name):
    reference = ALL_FITS[name]
    fit = lj.glmm(
        reference["formula"],
        # These labels look like numbers, so they must be declared as categories.
        read_table(reference).astype(dict.fromkeys(reference["text_columns"], "category")),
        reference["family"].removeprefix("zi_"),
        method=lj.Quadrature(reference["nodes"]) if reference["nodes"] else lj.Laplace(),
        reml=reference["method"] == "reml",
        zero_inflation=reference["zi_formula"],
    )
    assert fit.converged
    assert fit.link == reference["link"]
    assert bool(fit.boundary) == reference["singular"]
    assert len(fit.names) == reference["n_parameters"]
    assert_allclose(fit.log_likelihood, reference["loglik"], rtol=0, atol=1e-5)

    table, fixed = fit.fixed_effects(), reference["fixed"]
    assert list(table["parameter"]) == ["zi~" * (t["component"] == "zi") + t["name"] for t in fixed]
    estimates, errors = np.transpose([(term["estimate"], term["se"]) for term in fixed])
    assert_allclose((table["estimate"] - estimates) / errors, 0, atol=1e-3)
    assert_allclose(table["stderr"], errors, rtol=1e-3)
    if dispersion := reference["dispersion"]:
        assert_allclose(fit.params[dispersion["name"]], dispersion["value"], rtol=1e-3)

    for random in reference["random"]:
        actual, effects = fit.params["random"][random["group"]], fit.latents(random["group"])
        # With no absolute tolerance, a zero must be exact.
        assert_allclose(actual["sd"], random["sd"], rtol=1e-3)
        assert_allclose(actual["corr"], random["corr"], atol=1e-3)
        labels = list(effects[random["group"]])
        assert len(labels) == random["n_levels"]
        for level in random["modes"]:
            k, sds = labels.index(level["level"]), np.array(level["sd"])
            modes = np.array([effects[term][k] for term in random["terms"]])
            assert np.all(np.abs(modes - level["mode"]) <= 1e-3 * sds)
            assert_allclose([effects[f"sd({t})"][k] for t in random["terms"]], sds, rtol=1e-3)
    assert reference["formula"] in str(fit)


@pytest.mark.parametrize("name", ADDITIONAL_FITS)
def test_other_families_weights_and_terms(name):
    reference = ADDITIONAL_FITS[name]
    fit = lj.glmm(
        reference["formula"],
        pd.read_csv(ROOT / "examples/data" / reference["data_file"]),
        reference["family"],
        reference.get("link"),
        lj.Laplace(),
        weights=reference["weights"],
    )
    assert fit.converged
    assert_allclose(fit.log_likelihood, reference["loglik"], rtol=0, atol=1e-5)
    assert_allclose(fit.bic, reference["bic"], rtol=0, atol=1e-4)
    assert_allclose((fit.params["beta"] - reference["beta"]) / fit.stderr["beta"], 0, atol=1e-3)
    # lme4 sorts the terms by their numbers of levels.
    sds = np.concatenate([term["sd"] for term in fit.params["random"].values()])
    assert_allclose(np.sort(sds), np.sort(reference["sd"]), rtol=1e-3)
    for dispersion in {"sigma", "shape", "precision"} & set(fit.params):
        assert_allclose(fit.params[dispersion], reference["dispersion"], rtol=1e-3)


def test_crossed_predictions_are_those_of_the_mixed_model_equations(compilations):
    reference = ALL_FITS["penicillin_reml"]
    table = read_table(reference)
    fit = lj.glmm(reference["formula"], table, reml=True)
    (plate,), (sample,) = (random["sd"] for random in reference["random"])
    c = np.c_[np.ones(144), pd.get_dummies(table[["plate", "sample"]])]
    prior = np.diag([0] + [plate**-2] * 24 + [sample**-2] * 6)
    sigma = reference["dispersion"]["value"]
    covariance = np.linalg.inv(c.T @ c / sigma**2 + prior)
    effects = covariance @ c.T @ table.diameter / sigma**2
    assert_allclose(fit.predict(), c @ effects, rtol=1e-5)
    assert_allclose(fit.predict(random="sample"), c[:, 25:] @ effects[25:] + effects[0], rtol=1e-5)
    actual = fit.predict({"plate": ["a", "new"], "sample": ["A", "A"]}, stderr=True)
    rows = np.array([c[0], c[0] * (np.arange(31) != 1)])
    variances = np.diag(rows @ covariance @ rows.T) + np.array([0, plate**2])
    assert_allclose(actual.estimate, rows @ effects, rtol=1e-5)
    # The uncertainty of the SDs, which the equations leave out, adds a little.
    assert np.all(actual.stderr**2 >= variances * (1 - 1e-3))
    assert_allclose(actual.stderr, variances**0.5, rtol=0.01)
    assert list(fit.data.levels["sample"]) == list("ABCDEF")
    fit.simulate()
    compilations.clear()
    assert fit.bootstrap(2).failed == 0
    assert not compilations
