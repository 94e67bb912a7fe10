import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import laplace_jax as lj
from tests.support.oracles import compute_central_differences
from tests.support.poisson_model import (
    FORMS,
    PARAMS,
    ROWS,
    compute_expected,
    log_lik,
    log_prior,
    simulate,
)

pytestmark = pytest.mark.compile_bound


@pytest.mark.parametrize("form", FORMS)
def test_every_form_matches_the_per_cluster_oracle(form):
    table = simulate([3, 1, 9000, 3, 50])
    laplace, exact, modes = compute_expected(table)
    result = lj.marginal(FORMS[form], PARAMS, lj.group(table, "g"))
    assert_allclose(result.log_value, laplace, rtol=1e-10)
    assert_allclose(result.total, laplace.sum(), rtol=1e-12)
    assert_allclose(result.mode, modes, atol=1e-9)
    assert result.covariance.shape == (5, 1, 1)
    if form == "rows":
        quadrature = lj.marginal(ROWS, PARAMS, lj.group(table, "g"), method=lj.Quadrature(40))
        assert_allclose(quadrature.log_value, exact, rtol=1e-8)


@pytest.mark.parametrize("form", FORMS)
def test_stacked_arrays_in_several_chunks(form):
    table = simulate([40] * 251)
    stacked = {name: column.reshape(251, 40) for name, column in table.items()}
    assert_allclose(
        lj.marginal(FORMS[form], PARAMS, stacked).log_value, compute_expected(table)[0], rtol=1e-10
    )


@pytest.mark.parametrize("masked", [False, True])
def test_padding_never_reaches_a_likelihood_that_is_nan_at_zero(masked):
    def log_normal(b, mean, row):
        return norm.logpdf(jnp.log(row["y"]), mean + b) - jnp.log(row["y"])

    def log_cluster(b, mean, rows, mask):
        return (mask * log_normal(b, mean, rows)).sum() + norm.logpdf(b)

    by_rows = lj.Model.from_rows(log_normal, lambda b, *_: norm.logpdf(b), 0.0)
    model = lj.Model(log_cluster, 0.0, masked=True) if masked else by_rows
    sizes = np.array([1, 3, 50, 5000])
    g = np.repeat(np.arange(4), sizes)
    z = np.random.default_rng(0).normal(size=len(g))
    data = lj.group({"g": g, "y": np.exp(z)}, "g")
    total, gradient = jax.jit(
        jax.value_and_grad(lambda mean: lj.marginal(model, mean, data).total)
    )(0.0)
    sums = np.bincount(g, z)
    quadratic = z @ z - (sums**2 / (1 + sizes)).sum()
    exact = -(len(g) * np.log(2 * np.pi) + np.log1p(sizes).sum() + quadratic) / 2 - z.sum()
    assert_allclose([total, gradient], [exact, (sums / (1 + sizes)).sum()], rtol=1e-10)


def test_whole_cluster_functions_see_rows_in_order_and_padding_last():
    rng = np.random.default_rng(1)
    g = rng.permutation(np.repeat([0, 1, 2], [2, 70, 5]))
    table = {"g": g, "x": rng.normal(size=len(g)), "dose": 10.0 * g}

    def log_f(b, _, rows, mask=True):
        ranks = jnp.arange(len(rows["x"]))
        return norm.logpdf(b, jnp.where(mask, ranks * rows["x"], 0).sum() + rows["dose"])

    means = [np.arange((g == k).sum()) @ table["x"][g == k] + 10 * k for k in range(3)]
    for masked in (False, True):
        result = lj.marginal(
            lj.Model(log_f, 0.0, masked=masked), None, lj.group(table, "g", ["dose"])
        )
        assert_allclose(result.mode, means, atol=1e-10)


@pytest.mark.parametrize("q", [2, 6])
def test_pytree_latents_design_matrices_and_cluster_columns(q):
    rng = np.random.default_rng(q)
    g = np.repeat(np.arange(5), [1, 4, 90, 2, 11])
    table = {"g": g, "z": rng.normal(size=(len(g), q)), "y": rng.normal(size=len(g)), "sd": 1.0 + g}
    model = lj.Model.from_rows(
        lambda b, _, row: norm.logpdf(row["y"], row["z"] @ b["slopes"] + b["level"]),
        lambda b, _, cluster: (
            norm.logpdf(b["slopes"]).sum() + norm.logpdf(b["level"], 0, cluster["sd"])
        ),
        {"level": 0.0, "slopes": np.zeros(q)},
    )
    result = lj.marginal(model, None, lj.group(table, "g", cluster_columns=["sd"]))
    assert result.mode["slopes"].shape == (5, q)
    for k in range(5):
        z, y = table["z"][g == k], table["y"][g == k]
        covariance = z @ z.T + (1 + k) ** 2 + np.eye(len(y))
        assert_allclose(result.log_value[k], stats.multivariate_normal.logpdf(y, cov=covariance))


def test_bounds_apply_to_every_cluster():
    model = lj.Model(lambda b, _, mean: norm.logpdf(b, mean), 1.0, bounds=(0, None))
    result = lj.marginal(model, None, np.array([0.1, 4.0, -1.0]), method=lj.Quadrature())
    assert_allclose(result.log_value, [*stats.norm.logcdf([0.1, 4.0]), np.nan], atol=1e-12)
    assert result.status[2] == lj.Status.MODE_ON_BOUND


def make_model_with_failing_cluster(kind):
    """A table of 100 clusters, a model that fails in cluster 37, and the oracle for the others."""
    table = simulate([4] * 100 if kind == "whole" else np.arange(100) % 30 + 1)
    is_valid = table["g"] != 37

    def log_failing_prior(b, params, cluster):
        return log_prior(b, params, cluster) * cluster["is_valid"] + b * (1 - cluster["is_valid"])

    def log_failing_row(b, params, row):
        if kind == "nan rows":
            return log_lik(b, params, row) + jnp.log(
                params[2] * (2 * row["is_valid"] - 1) / params[2]
            )
        return log_lik(b * row["is_valid"], params, row) * row["is_valid"]

    model = lj.Model.from_rows(log_failing_row, log_failing_prior, 0.0)
    if kind == "whole":
        model = lj.Model(
            lambda b, p, c: log_failing_row(b, p, c).sum() + log_failing_prior(b, p, c), 0.0
        )
    labels = np.array([f"herd {k:02}" for k in table["g"]])
    data = lj.group(table | {"g": labels, "is_valid": is_valid * 1.0}, "g", ["is_valid"])
    return model, data, {name: column[is_valid] for name, column in table.items()}


def test_a_failed_cluster_is_reported_and_does_not_affect_the_others():
    model, data, valid_table = make_model_with_failing_cluster("rows")
    result = lj.marginal(model, PARAMS, data)
    assert_array_equal(np.flatnonzero(~result.ok), [37])
    assert_allclose(
        result.log_value, np.insert(compute_expected(valid_table)[0], 37, np.nan), rtol=1e-9
    )
    assert np.isnan(result.total)
    assert "NO_MAXIMUM in cluster herd 37" in repr(result)
    with pytest.raises(lj.IntegrationError, match="herd 37"):
        result.raise_for_status()
    for derivative in (jax.grad, jax.jacfwd):
        assert np.isnan(
            jax.jit(derivative(lambda p: lj.marginal(model, p, data).total))(PARAMS)
        ).all()


@pytest.mark.parametrize(
    ("kind", "method", "column"),
    [("rows", lj.Laplace(), 0), ("nan rows", lj.Quadrature(40), 1), ("whole", lj.Laplace(), 0)],
)
def test_weight_zero_removes_a_failed_cluster(kind, method, column):
    model, data, valid_table = make_model_with_failing_cluster(kind)

    @jax.jit
    @jax.value_and_grad
    def compute_total(params, weights):
        return lj.marginal(model, params, data, method=method, weights=weights).total

    def compute_oracle(params):
        return compute_expected(valid_table, params)[column].sum()

    value, gradient = compute_total(PARAMS, 1.0 * (np.arange(100) != 37))
    assert_allclose(value, compute_oracle(PARAMS), rtol=1e-9)
    assert_allclose(gradient, compute_central_differences(compute_oracle, PARAMS), rtol=1e-6)
    assert np.isnan(np.append(*compute_total(PARAMS, np.ones(100)))).all()
    assert_array_equal(np.append(*compute_total(PARAMS * np.nan, np.zeros(100))), 0)


def test_weight_two_equals_a_duplicated_cluster():
    table = simulate([3, 1, 40, 7])
    laplace = compute_expected(table)[0]
    result = lj.marginal(ROWS, PARAMS, lj.group(table, "g"), weights=[1, 2, 0, 0.5])
    assert_allclose(result.total, laplace[0] + laplace[1] + laplace[1] + laplace[3] / 2, rtol=1e-10)
    assert_allclose(result.log_value, laplace, rtol=1e-10)


def test_warm_starts_save_steps_and_recover_from_extreme_parameters():
    table = simulate(np.arange(1, 30))
    data = lj.group(table, "g")

    def compute_total(params, start):
        result = lj.marginal(ROWS, params, data, start=start)
        return result.total, result

    evaluate = jax.jit(jax.value_and_grad(compute_total, has_aux=True))
    (value, cold), gradient = evaluate(PARAMS, np.zeros(29))
    assert_allclose(value, compute_expected(table)[0].sum(), rtol=1e-10)
    assert evaluate(PARAMS, cold.mode)[0][1].steps.max() < cold.steps.min()
    extreme_params = [[-800, 0, 1e4], [500, 0, 1], [0, 0, np.nan], [0, 900, 1e-9]]
    for start in [evaluate(np.array(p, float), cold.mode)[0][1].mode for p in extreme_params]:
        (repeated, _), gradient_again = evaluate(PARAMS, start)
        assert_allclose(np.append(repeated, gradient_again), np.append(value, gradient), rtol=1e-9)


def test_a_stale_warm_start_is_discarded_when_the_default_start_is_higher():
    def log_f(b, _, mean):
        return jnp.logaddexp(norm.logpdf(b, mean), norm.logpdf(b, 30.0) - 20)

    result = lj.marginal(lj.Model(log_f, 0.0), None, np.ones(2), start=np.array([80.0, 30.5]))
    assert_allclose(result.mode, [1, 30], atol=1e-9)


def test_500_data_sets_of_one_shape_compile_once(compilations):
    sizes = np.array([1, 2, 3, 5, 8, 13, 90])

    @jax.jit
    @chex.assert_max_traces(n=1)
    def compute_total(data):
        return lj.marginal(ROWS, PARAMS, data).total

    for seed in range(500):
        table = simulate(np.random.default_rng(seed).permutation(sizes), seed)
        data = lj.group(table | {"g": [f"{seed}-{k}" for k in table["g"]]}, "g")
        value = compute_total(data)
        if seed % 50 == 0:
            assert_allclose(
                [value, lj.marginal(ROWS, PARAMS, data).total], compute_expected(table)[0].sum()
            )
        if seed == 0:
            compilations.clear()
        if seed == 10:
            live_array_count = len(jax.live_arrays())
    assert not compilations
    assert len(jax.live_arrays()) <= live_array_count


@pytest.mark.parametrize("method", [lj.Laplace(), lj.Quadrature(50)], ids=str)
def test_memory_of_a_gradient_scales_with_the_cluster_count(method):
    def measure_temporary_bytes(rows_per_cluster):
        data = lj.group(simulate([rows_per_cluster] * 1000 + [5000]), "g")
        gradient = jax.grad(lambda p, data: lj.marginal(ROWS, p, data, method=method).total)
        return jax.jit(gradient).lower(PARAMS, data).compile().memory_analysis().temp_size_in_bytes

    # Keeping one float for each row would take 8 MB.
    with jax.default_device(jax.devices("cpu")[0]):
        assert measure_temporary_bytes(1000) < 2e6


@pytest.mark.parametrize("form", ["rows", "masked"])
def test_minibatches_cover_the_data_in_few_shapes(form):
    table = simulate(np.random.default_rng(0).integers(1, 40, 50))
    laplace, data = compute_expected(table)[0], lj.group(table, "g")
    shapes = set()
    for seed in range(20):
        batches = list(data.batches(16, jax.random.key(seed)))
        assert_array_equal(np.sort(np.concatenate([batch.indices for batch in batches])), range(50))
        for batch, *_ in batches:
            shapes.add((jax.tree.structure(batch), *map(np.shape, jax.tree.leaves(batch))))
    assert len(shapes) <= 8
    totals = []
    for batch, indices, weights in batches:
        result = lj.marginal(FORMS[form], PARAMS, batch, weights=weights)
        assert_array_equal(batch.levels, indices)
        assert_allclose(result.log_value, laplace[indices], rtol=1e-9)
        totals.append(result.total)
    assert_allclose(np.mean(totals), laplace.sum(), rtol=1e-10)


def test_invalid_arguments_are_reported():
    table = simulate([3, 1, 40])
    data = lj.group(table, "g")
    with pytest.raises(TypeError, match="model, params, data"):
        lj.marginal(ROWS, data, PARAMS)
    with pytest.raises(ValueError, match=r"group\(table"):
        lj.marginal(ROWS, PARAMS, table)
    with pytest.raises(ValueError, match="3 clusters"):
        lj.marginal(ROWS, PARAMS, data, weights=np.ones(44))
    with pytest.raises(ValueError, match="weight 1 is -1"):
        lj.marginal(ROWS, PARAMS, data, weights=[1, -1, 1])
    with pytest.raises(ValueError, match="start must be"):
        lj.marginal(ROWS, PARAMS, data, start=np.zeros(2))
    with pytest.raises(KeyError, match="cluster_columns"):
        lj.marginal(
            lj.Model.from_rows(log_lik, lambda b, p, cluster: cluster["x"], 0.0), PARAMS, data
        )
    with pytest.raises(ValueError, match="masked=True"):
        lj.marginal(FORMS["whole"], PARAMS, next(data.batches(2, jax.random.key(0))).data)
    with pytest.raises(TypeError, match="functions first"):
        lj.Model(0.0, log_lik)


def test_many_clusters_with_twenty_latents():
    """Large enough for LAPACK's batched calls to use several threads, which can deadlock."""
    rng = np.random.default_rng(0)
    z, y = rng.normal(size=(400, 8, 20)), rng.normal(size=(400, 8))
    model = lj.Model.from_rows(
        lambda b, _, row: norm.logpdf(row["y"], row["z"] @ b),
        lambda b, sd, _: norm.logpdf(b, 0, sd).sum(),
        np.zeros(20),
    )
    data = lj.group({"g": np.arange(3200) // 8, "z": z.reshape(-1, 20), "y": y.ravel()}, "g")

    def compute_exact(sd):
        covariances = sd**2 * z @ z.swapaxes(1, 2) + np.eye(8)
        squares = np.sum(y * np.linalg.solve(covariances, y[..., None])[..., 0])
        return -(np.linalg.slogdet(2 * np.pi * covariances)[1].sum() + squares) / 2

    actual = jax.jit(jax.value_and_grad(lambda sd: lj.marginal(model, sd, data).total))(0.7)
    assert_allclose(
        actual,
        [compute_exact(0.7), *compute_central_differences(compute_exact, np.array([0.7]))],
        rtol=1e-8,
    )
