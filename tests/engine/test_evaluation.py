"""The pure evaluation function, and the independence of its callers from the Hessian's format."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import stats

import laplace_jax as lj
from laplace_jax.engine.build import build_problem
from laplace_jax.engine.evaluation import (
    Executor,
    GradientOptions,
    WeightedPartition,
    evaluate_likelihood,
)
from tests.support.padded_format import PaddedFormat, select_padded_format


@pytest.mark.parametrize("has_scores", [True, False])
def test_value_gradient_scores_and_modes_pass_through_jit_and_vmap(has_scores):
    y, weights = np.array([0.5, -1.0, 2.0, 0.3]), np.array([1.0, 2.0, 0.0, 0.5])
    model = lj.Model(lambda b, p, y: norm.logpdf(y, p[0] + b) + norm.logpdf(b, 0, p[1]), 0.0)
    problem = build_problem(model, np.ones(2), jnp.asarray(y), lj.Laplace(), lj.Newton())

    def evaluate(parameters):
        (partition,) = problem.make_partitions()
        weighted = WeightedPartition(
            partition, partition.chunks.gather_to_lanes(jnp.asarray(weights)), 0
        )
        starts = [(jnp.full((1, 1, 4), jnp.nan), None)]
        options = GradientOptions(has_scores, not has_scores)
        sums, (result,) = evaluate_likelihood(
            [weighted], parameters, lj.Laplace(), options, starts, Executor()
        )
        return sums, result.modes.ravel()

    points = np.array([[0.2, 0.7], [-1.0, 1.5]])
    for (mean, sd), sums, modes in zip(points, *jax.jit(jax.vmap(evaluate))(points), strict=True):
        variance, residual = 1 + sd**2, y - mean
        scores = np.array([residual / variance, sd * (residual**2 / variance - 1) / variance])
        total = weights @ stats.norm.logpdf(y, mean, variance**0.5)
        moments = ((scores * weights) @ scores.T).ravel() if has_scores else []
        assert_allclose(sums, [total, 0, 0, *scores @ weights, *moments], atol=1e-12)
        assert_allclose(modes, residual * sd**2 / variance)


def test_a_new_format_serves_the_solver_and_a_method_unchanged():
    rng, cells = np.random.default_rng(0), np.arange(12)
    table = {"a": cells // 2, "b": cells % 2 + 2 * (cells >= 8), "y": rng.poisson(2.0, 12)}
    model = lj.Model.from_rows(
        lambda b, sd, row: row["y"] * (b["a"] + b["b"]) - jnp.exp(b["a"] + b["b"]),
        dict.fromkeys("ab", lambda b, sd, _: norm.logpdf(b, 0, sd)),
        dict.fromkeys("ab", 0.0),
    )
    data = lj.group(table, ["a", "b"])
    padded = lj.Factored(
        data.cells, select_padded_format(data.cell_levels()), data.level_columns, None
    )
    actual, expected = (
        lj.marginal(model, 0.8, own, lj.Laplace(correction=True)) for own in (padded, data)
    )
    assert isinstance(padded.format, PaddedFormat)
    assert expected.ok.all()
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-11), actual, expected)
