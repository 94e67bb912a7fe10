"""Nested and crossed factors, against one dense integral over all the latents."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy.stats import norm
from numpy.testing import assert_allclose, assert_array_equal

import laplace_jax as lj

pytestmark = pytest.mark.compile_bound

PARAMS = {"beta": jnp.array([0.2, 0.4]), "sd": jnp.array([0.7, 0.5, 0.4])}


def log_lik(b, params, row):
    """Not linear in the latents, so that a row's Hessian has full rank."""
    eta = params["beta"][0] + params["beta"][1] * row["x"] + jnp.tanh(b["a"][1] * b["b"]) * row["x"]
    eta += b["a"][0] + b["b"] + b.get("c", 0.0)
    return row["y"] * eta - jnp.exp(eta)


def make_prior(k):
    return lambda b, params, level: norm.logpdf(b, 0, params["sd"][k]).sum()


def make_model(names):
    latent = {"a": np.zeros(2), "b": 0.0, "c": 0.0}
    priors = {name: make_prior(k) for k, name in enumerate(names)}
    return lj.Model.from_rows(log_lik, priors, {name: latent[name] for name in names})


def make_table(**levels):
    rng, row_count = np.random.default_rng(1), len(levels["a"])
    order = rng.permutation(row_count)
    columns = {name: np.asarray(codes)[order] for name, codes in levels.items()}
    return columns | {"x": rng.normal(size=row_count), "y": rng.poisson(1.5, row_count)}


def integrate_densely(table, params, method=lj.Laplace()):
    names = [name for name in "abc" if name in table]
    codes = {name: np.unique(table[name], return_inverse=True)[1] for name in names}
    start = {
        name: np.zeros((codes[name].max() + 1, *np.shape(latent)))
        for name, latent in make_model(names).latent.items()
    }

    def log_f(b, params):
        rows = jax.vmap(log_lik, (0, None, 0))({n: b[n][codes[n]] for n in names}, params, table)
        return rows.sum() + sum(make_prior(k)(b[n], params, {}) for k, n in enumerate(names))

    return lj.integrate(log_f, start, params, method=method)


RNG = np.random.default_rng(0)
CLASSES = np.repeat(np.arange(9), RNG.integers(1, 5, 9))
NESTED = make_table(a=CLASSES, b=np.array([2, 2, 2, 2, 0, 0, 1, 1, 3])[CLASSES])
DESIGNS = {
    "nested": NESTED,
    "two crossed blocks": make_table(
        a=np.r_[RNG.integers(7, size=30), 7, 7, 8, 8],
        b=np.r_[RNG.integers(4, size=30), 4, 5, 4, 5],
        c=np.r_[RNG.integers(3, size=30), 3, 3, 3, 3],
    ),
}


@pytest.mark.parametrize("name", DESIGNS)
def test_value_gradient_and_conditionals_equal_a_dense_integral(name):
    table = DESIGNS[name]
    names = [name for name in "abc" if name in table]

    @jax.jit
    def compute_gradients(params, data):
        def compute_multilevel(params):
            result = lj.marginal(make_model(names), params, data)
            return result.total, result

        def compute_dense(params):
            result = integrate_densely(table, params)
            return result.log_value, result

        return [jax.grad(f, has_aux=True)(params) for f in (compute_multilevel, compute_dense)]

    (gradient, result), (expected_gradient, expected) = compute_gradients(
        PARAMS, lj.group(table, names)
    )
    assert_allclose(result.total, expected.log_value, rtol=1e-11)
    jax.tree.map(lambda *x: assert_allclose(*x, atol=1e-9), gradient, expected_gradient)
    jax.tree.map(lambda *x: assert_allclose(*x, atol=1e-9), result.mode, expected.mode)
    variances = [np.diagonal(result.covariance[n], axis1=1, axis2=2).ravel() for n in names]
    assert_allclose(np.concatenate(variances), np.diag(expected.covariance), rtol=1e-8)
    assert len(result.log_value) == {"nested": 4, "two crossed blocks": 2}[name]


def test_finer_methods_work_on_small_blocks():
    model, data = make_model("ab"), lj.group(NESTED, ["a", "b"])
    corrected = lj.marginal(model, PARAMS, data, lj.Laplace(correction=True))
    expected = integrate_densely(NESTED, PARAMS, lj.Laplace(correction=True))
    assert_allclose(corrected.total, expected.log_value, rtol=1e-10)

    sampled = lj.marginal(model, PARAMS, data, lj.Importance(jax.random.key(0), 20_000))
    smallest = {name: column[NESTED["b"] == 3] for name, column in NESTED.items()}
    exact = integrate_densely(smallest, PARAMS, lj.Quadrature(25)).log_value
    assert abs(sampled.log_value[3] - exact) < 4 * sampled.standard_error[3] < 0.01


def make_gaussian_model(names):
    def log_lik(b, params, row):
        return norm.logpdf(row["y"], params["beta"] * row["x"] + sum(b.values()), params["sigma"])

    priors = {n: lambda b, params, _, n=n: norm.logpdf(b, 0, params["sd"][n]) for n in names}
    return lj.Model.from_rows(log_lik, priors, dict.fromkeys(names, 0.0))


def build_indicator_matrices(table, names):
    return [(table[n][:, None] == np.unique(table[n])) * 1.0 for n in names]


def compute_marginal_covariance(table, params):
    z = zip(build_indicator_matrices(table, params["sd"]), params["sd"].values(), strict=True)
    return params["sigma"] ** 2 * np.eye(len(table["y"])) + sum(sd**2 * z @ z.T for z, sd in z)


def compute_gaussian_log_likelihood(table, params):
    mean, covariance = params["beta"] * table["x"], compute_marginal_covariance(table, params)
    return jax.scipy.stats.multivariate_normal.logpdf(table["y"], mean, covariance)


GAUSSIAN = {"beta": 0.3, "sigma": 0.8, "sd": {"a": 0.7, "b": 1.2}}


def test_hessian_of_crossed_factors_equals_the_closed_form():
    table = DESIGNS["two crossed blocks"]
    model, data = make_gaussian_model("ab"), lj.group(table, ["a", "b"])
    actual = jax.jit(jax.hessian(lambda p: lj.marginal(model, p, data).total))(GAUSSIAN)
    expected = jax.jit(jax.hessian(lambda p: compute_gaussian_log_likelihood(table, p)))(GAUSSIAN)
    assert_allclose(jax.tree.leaves(actual), jax.tree.leaves(expected), atol=1e-9)


def test_a_failed_block_is_reported_and_weight_zero_removes_it():
    table = NESTED | {"y": np.where(NESTED["b"] == 1, np.inf, NESTED["y"])}
    model, data = make_gaussian_model("ab"), lj.group(table, ["a", "b"])
    failed = lj.marginal(model, GAUSSIAN, data)
    assert_array_equal(failed.ok, [True, False, True, True])
    assert np.isnan(failed.total)
    assert "cluster b 1" in str(failed)

    def select_block(block):
        return {name: column[table["b"] == block] for name, column in table.items()}

    def compute_expected(p):
        return (
            2 * compute_gaussian_log_likelihood(select_block(0), p)
            + compute_gaussian_log_likelihood(select_block(2), p)
            + compute_gaussian_log_likelihood(select_block(3), p)
        )

    def compute_actual(p):
        return lj.marginal(model, p, data, weights=[2, 0, 1, 1]).total

    results = (
        jax.tree.leaves(jax.jit(jax.value_and_grad(f))(GAUSSIAN))
        for f in (compute_actual, compute_expected)
    )
    assert_allclose(*results, rtol=1e-9)


def simulate_crossed():
    rng = np.random.default_rng(3)
    a, b, x = rng.permutation(60) % 15, rng.integers(5, size=60), rng.normal(size=60)
    y = x + rng.normal(size=15)[a] + rng.normal(size=5)[b] + rng.normal(0, 0.5, 60)
    return {"a": a, "b": b, "x": x, "y": y}


def test_reml_and_predictions_follow_generalised_least_squares():
    table, one = simulate_crossed(), lj.positive(1.0)
    start = {"beta": lj.integrated(0.0), "sigma": one, "sd": {"a": one, "b": one}}
    fit = lj.fit(make_gaussian_model("ab"), start, lj.group(table, ["a", "b"]))
    x, y = table["x"], table["y"]

    def compute_restricted_likelihood(params):
        precision = jnp.linalg.inv(compute_marginal_covariance(table, params))
        information = x @ precision @ x
        beta = x @ precision @ y / information
        value = (
            compute_gaussian_log_likelihood(table, params | {"beta": beta})
            - jnp.log(information / 2 / np.pi) / 2
        )
        return value, (beta, information**-0.5)

    (value, (beta, error)), gradient = jax.jit(
        jax.value_and_grad(compute_restricted_likelihood, has_aux=True)
    )(fit.params)
    assert fit.converged
    assert fit.accuracy.exact
    assert_allclose([fit.log_likelihood, fit.params["beta"]], [value, beta], rtol=1e-9)
    assert_allclose(fit.stderr["beta"], error, rtol=1e-8)
    assert_allclose(jax.tree.leaves(gradient), 0, atol=1e-3)

    z = np.hstack(build_indicator_matrices(table, "ab"))
    precisions = np.repeat([fit.params["sd"]["a"], fit.params["sd"]["b"]], [15, 5]) ** -2
    conditional = np.linalg.inv(z.T @ z / fit.params["sigma"] ** 2 + np.diag(precisions))
    assert_allclose(fit.latents("b")["sd(b)"], np.sqrt(np.diag(conditional))[15:], rtol=1e-8)
    by_row = fit.delta(lambda b, params, row: b["a"] + b["b"], latents="row")
    by_all_latents = fit.delta(lambda b, _: b["a"][table["a"]] + b["b"][table["b"]], latents="all")
    assert_allclose(by_row, by_all_latents, rtol=1e-7)
    assert np.all(by_row.stderr**2 > np.diag(z @ conditional @ z.T))
    with pytest.raises(ValueError, match="integrated out"):
        fit.profile("beta")
    with pytest.raises(ValueError, match="independent clusters"):
        _ = fit.robust_stderr


def test_reml_takes_a_whole_cluster_function_whose_prior_reads_the_mean():
    """For a balanced one-way layout, REML gives the analysis-of-variance estimates."""
    rng = np.random.default_rng(0)
    y = 3 + rng.normal(size=(12, 1)) + rng.normal(0, 0.5, (12, 4))

    def log_f(b, params, y):
        return norm.logpdf(y, b, params["sigma"]).sum() + norm.logpdf(b, params["mu"], params["sd"])

    start = {"mu": lj.integrated(0.0), "sd": lj.positive(1.0), "sigma": lj.positive(1.0)}
    fit = lj.fit(lj.Model(log_f, 0.0), start, y)
    within, between = y.var(axis=1, ddof=1).mean(), y.mean(axis=1).var(ddof=1)
    expected = [y.mean(), np.sqrt(between - within / 4), np.sqrt(within)]
    assert_allclose(jax.tree.leaves(fit.params), expected, rtol=1e-5)
    assert_allclose(fit.stderr["mu"], np.sqrt(between / 12), rtol=1e-5)
    with pytest.raises(ValueError, match="integrated parameters connect them all"):
        lj.fit(lj.Model(log_f, 0.0), start, y, optimizer=object(), batch_size=4)


@given(st.lists(st.tuples(st.integers(0, 9), st.sampled_from("pqrstu")), min_size=1, max_size=14))
def test_blocks_are_the_connected_components_of_levels(pairs):
    a, b = map(list, zip(*pairs, strict=True))
    data = lj.group({"a": a, "b": b}, ["a", "b"])
    components = []
    for pair in map(set, pairs):
        intersecting = [component for component in components if component & pair]
        components = [component for component in components if not component & pair] + [
            pair.union(*intersecting)
        ]
    actual = [
        {x for n in "ab" for x in data.levels[n][np.asarray(data.blocks[n]) == k].tolist()}
        for k in range(len(data))
    ]
    assert set(map(frozenset, actual)) == set(map(frozenset, components))


def test_repeated_labels_nest_as_pairs_and_leave_no_dense_remainder():
    rows = np.arange(60_000)
    table = pd.DataFrame({"school": rows // 30_000, "class": rows // 2 % 15_000, "pupil": rows})
    data = lj.group(table, ["school", ("school", "class"), "pupil"], cluster_columns="class")
    assert len(data) == 2
    assert data.format.plan.remainder is None
    assert data.levels["school:class"][[0, 2, -1]].tolist() == ["0:0", "0:2", "1:14999"]
    assert {name for name, component in data.level_columns.items() if component} == {
        "school:class",
        "pupil",
    }


def test_size_limits_and_invalid_arguments_are_reported():
    rng = np.random.default_rng(0)
    wide = {"a": rng.integers(12_000, size=80_000), "b": rng.integers(9000, size=80_000)}
    with pytest.raises(ValueError, match=r"b would leave dense matrices.*8,000"):
        lj.group(wide, ["a", "b"])
    large = lj.group(make_table(a=np.arange(800) // 2, b=np.arange(800) % 2), ["a", "b"])
    with pytest.raises(ValueError, match="limit is q = 300"):
        lj.marginal(make_model("ab"), PARAMS, large, lj.Laplace(correction=True))
    with pytest.raises(ValueError, match=r"log_prior has the keys \['a', 'b', 'c'\]"):
        lj.marginal(make_model("abc"), PARAMS, large)
    with pytest.raises(ValueError, match="with a list of those factors"):
        lj.marginal(make_model("ab"), PARAMS, lj.group(NESTED, "a"))
    with pytest.raises(ValueError, match="'x' is not constant in a"):
        lj.group(NESTED, ["a", "b"], cluster_columns="x")
    table_with_nan = NESTED | {"x": np.where(np.arange(len(CLASSES)) == 5, np.nan, NESTED["x"])}
    with pytest.raises(ValueError, match="'x', which has a missing value in row 5"):
        lj.marginal(make_model("ab"), PARAMS, lj.group(table_with_nan, ["a", "b"]))
