"""Likelihood-ratio comparison of nested models."""

import jax
import numpy as np
import scipy

from laplace_jax.api.result import Fit
from laplace_jax.data.factored import Factored
from laplace_jax.data.grouped import Grouped
from laplace_jax.data.units import get_cluster_labels
from laplace_jax.inference.table import Table
from laplace_jax.methods.method import Method
from laplace_jax.optimization.context import enter_fit_context
from laplace_jax.optimization.refinement import maximise_at_best_modes


def compare(first: Fit, second: Fit) -> Table:
    """Test the fit with fewer parameters against the other, in which it must be nested.

    Both are put on one method, refitting where needed, so that the test does not mistake the gap
    between two approximations for evidence. It is the finer method of the two, or that of the model
    with more latents. Where the null sets a variance to zero, the p-value is conservative.
    """
    (_, small), (_, large) = named = sorted(
        [("first", first), ("second", second)], key=lambda item: len(item[1].names)
    )
    _check_comparable(small, large)
    with enter_fit_context():
        method = max(small, large, key=_rank_method)._finest_method
    values = np.array([_maximise_by(fit, method) for fit in (small, large)])
    sizes = np.array([len(small.names), len(large.names)])
    statistic = 2 * (values[1] - values[0])
    if statistic < -0.01:
        raise ValueError(
            f"The larger model's log-likelihood is lower by {-statistic / 2:.3g}, so they are "
            "not nested, or it ended at a local maximum. Compare their AIC instead."
        )
    return Table(
        {
            "fit": [name for name, _ in named],
            "method": [str(method)] * 2,
            "parameters": sizes,
            "log_likelihood": values,
            "aic": 2 * sizes - 2 * values,
            "bic": np.log(small.rows) * sizes - 2 * values,
            "chi_squared": [np.nan, max(statistic, 0)],
            "p": [np.nan, scipy.special.chdtrc(sizes[1] - sizes[0], max(statistic, 0))],
        }
    )


def _check_comparable(small: Fit, large: Fit) -> None:
    for fit in (small, large):
        if not fit.converged:
            raise ValueError(f"Both fits must have converged. {fit.problem}")
        if fit._spec.log_prior:
            raise ValueError("A likelihood-ratio test needs fits without a log_prior.")
    if (count := len(small.names)) == len(large.names):
        raise ValueError(f"The fits have equally many parameters, {count}. Compare their AIC.")
    integrated = [np.array(f.names)[f._parameters.is_integrated].tolist() for f in (small, large)]
    if integrated[0] != integrated[1]:
        raise ValueError(
            "REML likelihoods are comparable only with the same integrated parameters, not "
            f"{integrated[0]} and {integrated[1]}. Refit both without REML."
        )
    is_factored = isinstance(small.data, Factored) or isinstance(large.data, Factored)
    layouts = (_describe_layout(fit, is_factored) for fit in (small, large))
    if not all(map(np.array_equal, *layouts)):
        raise ValueError("The fits must be to the same clusters, rows and weights.")
    columns = _get_columns(small), _get_columns(large)
    for name in columns[0].keys() & columns[1].keys():
        # Sorted, as the rows may come in another order. Design matrices may differ in shape.
        a, b = (np.sort(np.ravel(table[name])) for table in columns)
        if a.size == b.size and not np.array_equal(a, b, equal_nan=True):
            raise ValueError(f"The fits must be to the same data, but data{name} differs.")


def _get_columns(fit: Fit) -> dict[str, np.ndarray]:
    table = fit.data.table()[0] if isinstance(fit.data, Grouped | Factored) else fit.data
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(table)}


def _describe_layout(fit: Fit, is_factored: bool) -> tuple[np.ndarray, ...]:
    """What two fits must share. Another factor regroups the rows, so blocks are not compared."""
    if is_factored:
        return (np.sort(np.repeat(fit._weights, fit._sizes)),)
    return get_cluster_labels(fit.data), np.nan_to_num(fit._sizes), fit._weights


def _rank_method(fit: Fit) -> tuple[int, int]:
    dimension = fit._solution.objective.problem.format.dimension
    return dimension, fit._finest_method.count_points(dimension)


def _maximise_by(fit: Fit, method: Method) -> float:
    with enter_fit_context(fit._device):
        objective, optimum = fit._solution[:2]
        if method != fit.method:
            objective, point = objective.replace_method(method), optimum.point
            optimum = maximise_at_best_modes(objective, objective.evaluate_at(point))[0]
    if optimum.problem is not None:
        raise ValueError(f"The refit by {method} did not converge. {optimum.problem}")
    return optimum.point.evaluation.total
