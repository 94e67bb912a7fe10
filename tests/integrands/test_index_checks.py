"""An index out of range is an IndexError, or a failed status under jit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.stats import norm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import laplace_jax as lj
from laplace_jax.integrands.checks.index_masks import has_invalid_index

pytestmark = pytest.mark.compile_bound

Y = np.random.default_rng(0).normal(size=8)
TABLE = {"g": np.repeat(np.arange(4), 2), "h": np.arange(8), "k": [0, 1, 1, 0, 0, 2, 1, 1], "y": Y}
DATA = lj.group(TABLE, "g")
VALUES = np.array([0.3, 0.7])
IS_INVALID = np.array([False, False, True, False])


def make_model(mean):
    return lj.Model.from_rows(
        lambda b, p, row: norm.logpdf(row["y"], mean(p, row["k"]) + b),
        lambda b, *_: norm.logpdf(b),
        0.0,
    )


INDEXED = make_model(lambda p, k: p[k])


def find_invalid_indices(function, indices):
    def check(k):
        return has_invalid_index(jax.make_jaxpr(function)(k, VALUES), [k], [jnp.asarray(VALUES)])

    return jax.jit(jax.vmap(check))(np.asarray(indices))


def read_in_while(k, p):
    return lax.while_loop(lambda total: total < 1, lambda total: total + p[k], 0.0)


UNGUARDED = {
    "float": lambda k, p: p[k],
    "integer": lambda k, p: p[jnp.array([1, 0])[k]],
    "boolean": lambda k, p: jnp.where(jnp.array([True, False])[k], 1.0, 0.0),
    "comparison": lambda k, p: p[k] > 0,
    "take": lambda k, p: jnp.take(jnp.arange(2), k),
    "matrix": lambda k, p: jnp.outer(p, p)[:, k] @ p,
    "gather": lambda k, p: jnp.outer(p, p)[jnp.stack([0, k])].sum(),
    "times zero": lambda k, p: 0.0 * jax.nn.softplus(p[k]),
    "add": lambda k, p: p.at[k].add(1.0)[0],
    "scan": lambda k, p: lax.scan(lambda s, i: (p[i], s), 0.0, jnp.stack([k, 0]))[1][1],
    "cond": lambda k, p: lax.cond(k > 0, lambda: p[k], lambda: 0.0),
    "while": read_in_while,
    "vmap": lambda k, p: jax.vmap(lambda i: p[i])(jnp.stack([0, k])),
    "checkpoint": jax.checkpoint(lambda k, p: p[k]),
}
GUARDED = {
    "where": lambda k, p: jnp.where(k < 2, jax.nn.softplus(p[k]), 0),
    "vector": lambda k, p: jnp.where(
        jnp.stack([0, k]) < 2, jnp.outer(p, p)[jnp.stack([0, k])] @ p, 0
    ),
    "and": lambda k, p: (k < 2) & (p[k] > 0),
    "cond": lambda k, p: lax.cond(k < 2, lambda: p[k], lambda: 0.0),
    "scan": lambda k, p: lax.scan(lambda s, i: (p[i], s), 0.0, jnp.stack([0, k]))[1],
    "clip": lambda k, p: jnp.take(p, k, mode="clip") + p[jnp.clip(k, 0, 1)],
    "fill": lambda k, p: p.at[k].get(mode="fill", fill_value=0.0),
    "wrap": lambda k, p: jnp.take(p, k, mode="wrap") + p[-1],
    "add zero": lambda k, p: p.at[k].add(jnp.where(k < 2, 1.0, 0.0)),
    "interp": lambda k, p: jnp.interp(k, p, p) + jnp.searchsorted(p, k),
    "median": lambda k, p: jnp.median(p * k) + jnp.sort(p * k)[0],
}


@pytest.mark.parametrize("name", UNGUARDED)
def test_a_read_or_write_past_the_end_is_found(name):
    assert_array_equal(
        find_invalid_indices(UNGUARDED[name], [0, 1, 2, 7]), [False, False, True, True]
    )


@pytest.mark.parametrize("name", GUARDED)
def test_a_discarded_or_explicitly_handled_index_is_accepted(name):
    assert not find_invalid_indices(GUARDED[name], [0, 1, 2, 7]).any()


def test_the_check_agrees_with_numpy_on_random_indices():
    indices = np.random.default_rng(1).integers(-4, 4, (200, 2))

    def raises_in_numpy(k):
        try:
            np.outer(VALUES, [1, 2, 3])[k[0], k[1]]
        except IndexError:
            return True
        return False

    actual = find_invalid_indices(lambda k, p: jnp.outer(p, jnp.arange(3))[k[0], k[1]], indices)
    assert_array_equal(actual, list(map(raises_in_numpy, indices)))


def test_marginal_raises_or_fails_the_cluster():
    for call in (
        lambda: lj.marginal(INDEXED, VALUES, DATA),
        lambda: jax.grad(lambda p: lj.marginal(INDEXED, p, DATA).total)(VALUES),
        lambda: INDEXED.diagnose(VALUES, DATA),
    ):
        with pytest.raises(IndexError, match="count from 1"):
            call()
    result = jax.jit(lambda data: lj.marginal(INDEXED, VALUES, data))(DATA)
    assert_array_equal(result.status, IS_INVALID * lj.Status.INDEX_OUT_OF_RANGE)
    assert np.isnan(result.total)


def test_a_cluster_without_weight_may_index_past_the_end():
    residuals = (Y - VALUES.take(TABLE["k"], mode="clip")).reshape(4, 2)[~IS_INVALID]
    expected = stats.multivariate_normal.logpdf(residuals, cov=np.eye(2) + 1).sum()
    result = lj.marginal(INDEXED, VALUES, DATA, weights=~IS_INVALID)
    assert_allclose(result.total, expected)
    assert_array_equal(result.ok, ~IS_INVALID)


def test_several_factors():
    model = lj.Model.from_rows(
        lambda b, p, row: norm.logpdf(row["y"], p[row["k"]] + b["g"] + b["h"]),
        dict.fromkeys("gh", lambda b, *_: norm.logpdf(b)),
        {"g": 0.0, "h": 0.0},
    )
    data = lj.group(TABLE, ["g", "h"])
    for call in (lj.marginal, lj.fit):
        with pytest.raises(IndexError):
            call(model, VALUES, data)
    assert_array_equal(jax.jit(lambda p: lj.marginal(model, p, data).ok)(VALUES), ~IS_INVALID)


def test_fit_checks_an_index_into_integers():
    with pytest.raises(IndexError):
        lj.fit(make_model(lambda p, k: p[jnp.array([1, 0])[k]]), VALUES, DATA)


def test_delta_checks_its_function():
    fit = lj.fit(make_model(lambda p, k: p[k % 2]), VALUES, DATA, lj.Laplace())
    for g, latents in [
        (lambda p: p[2], None),
        (lambda b, p, row: p[row["k"]] + b, "row"),
        (lambda b, p: b[4] - b[0], "all"),
    ]:
        with pytest.raises(IndexError):
            fit.delta(g, latents)
    guarded = fit.delta(lambda b, p, row: jnp.where(row["k"] < 2, p[row["k"]], 0), "row")
    assert_allclose(guarded.estimate, np.r_[fit.params, 0][TABLE["k"]])


def test_expectation_checks_its_function_and_the_model():
    data = lj.group(TABLE, "g", ["g"])

    def compute_mean(data):
        model = make_model(lambda *_: 0.0)
        return model.expectation(lambda b, p, c: p[c["g"]], VALUES, data, lj.Laplace())

    with pytest.raises(IndexError):
        compute_mean(data)
    with pytest.raises(IndexError):
        INDEXED.expectation(lambda b, *_: b, VALUES, data)
    assert_allclose(jax.jit(compute_mean)(data), [*VALUES, np.nan, np.nan])


def test_a_branch_without_outputs_may_index():
    def log_joint(b, means, cluster):
        index = cluster["index"]
        jax.lax.cond(index > 0, lambda: jax.debug.callback(np.asarray, means[index]), lambda: None)
        return norm.logpdf(cluster["y"], means[index] + b) + norm.logpdf(b)

    means, data = np.array([0.5, -1.0]), {"index": np.array([0, 1, 1]), "y": np.arange(3.0)}
    result = lj.marginal(lj.Model(log_joint, 0.0), means, data)
    expected = stats.norm.logpdf(data["y"], means[data["index"]], np.sqrt(2)).sum()
    assert_allclose(result.total, expected, rtol=1e-10)
