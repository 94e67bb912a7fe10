"""Run the search, and verify that it ended at a proper maximum."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from laplace_jax.data.units import get_cluster_labels
from laplace_jax.optimization import boundary
from laplace_jax.optimization.boundary import NEGLIGIBLE_CHANGE, BoundaryStatus
from laplace_jax.optimization.information import Information, compute_observed_information
from laplace_jax.optimization.markers import MAX_FISHER_Z
from laplace_jax.optimization.objective import Iterate, Objective
from laplace_jax.optimization.probing import find_other_basins, probe_directions
from laplace_jax.optimization.search import TOLERANCE, run_lbfgs, run_preconditioned_lbfgs

_MAX_PASSES, _MAX_RESTARTS = 20, 2
_BASE_EVALUATIONS, _EVALUATIONS_PER_PARAMETER = 1500, 50
# A cluster's Hessian determinant has collapsed if it fell this much more than the median one.
_DETERMINANT_COLLAPSE = 1e3
_UNRESOLVED_CORRELATION = (
    "A covariance needs a correlation closer to ±1 than float64 can resolve. Centre the covariates "
    "that have random slopes."
)


class Optimum(NamedTuple):
    point: Iterate
    covariance_factor: np.ndarray
    """Columns one standard error long. Its product with its transpose is the covariance."""
    boundary_side: np.ndarray
    """-1 or 1 for a coordinate on that boundary of its range, otherwise 0."""
    is_fixed: np.ndarray
    """Whether a coordinate is on a boundary, or is redundant because another is."""
    is_unidentified: np.ndarray
    """Whether a coordinate has no standard error because of the `problem`."""
    null_directions: np.ndarray
    """The directions in which the likelihood has no maximum, as columns."""
    problem: str | None = None

    @classmethod
    def from_failure(cls, point: Iterate, problem: str) -> "Optimum":
        side, empty = np.zeros(len(point.coordinates), int), np.zeros((len(point.coordinates), 0))
        return cls(point, empty, side, side != 0, side == 0, empty, problem)


class _SearchAbortedError(Exception):
    """Its argument is the last iterate."""


def maximise_objective(
    objective: Objective, start: Iterate, should_abort: Callable[[Iterate], bool]
) -> Optimum:
    """Search from `start`, and restart where a singular covariance or another basin requires."""
    if not start.ok:
        problem = f"The likelihood fails at the starting values. {objective.describe_failure()}"
        return Optimum.from_failure(start, problem)
    parameters, progress = objective.parameters, objective.progress
    max_evaluations = _BASE_EVALUATIONS + _EVALUATIONS_PER_PARAMETER * len(parameters)

    def search_from(point: Iterate) -> Optimum:
        limit = progress.evaluation_count + max_evaluations

        def check_iterate(iterate: Iterate) -> None:
            if progress.evaluation_count > limit or should_abort(iterate):
                raise _SearchAbortedError(iterate)

        try:
            end = _search_and_verify(replace(objective, callback=check_iterate), point)
        except _SearchAbortedError as error:
            end = error.args[0]
        if isinstance(end, Optimum):
            return end
        return Optimum.from_failure(end, _describe_nonconvergence(objective, start, end))

    def is_singular(optimum: Optimum, block: slice) -> bool:
        has_no_stderr = optimum.is_fixed | optimum.is_unidentified
        return any(has_no_stderr[block]) and not should_abort(optimum.point)

    def restart_from(point: Iterate, best: Optimum) -> Optimum:
        other = search_from(point) if point.ok else best
        min_gain = NEGLIGIBLE_CHANGE * (-1 if best.problem and not other.problem else 1)
        return other if other.point.value > best.point.value + min_gain else best

    optimum = search_from(start)
    for marker, block in parameters.correlated_blocks:
        if is_singular(optimum, block):
            x = boundary.estimate_covariance_from_modes(objective, optimum.point, marker, block)
            if x is not None:
                if not np.all(np.abs(x[parameters.is_correlation]) < MAX_FISHER_Z):
                    return Optimum.from_failure(optimum.point, _UNRESOLVED_CORRELATION)
                optimum = restart_from(objective(x, optimum.point), optimum)
        for _ in range(_MAX_RESTARTS):
            if not is_singular(optimum, block):
                break
            point = boundary.reset_covariance(objective, optimum.point, block)
            if (other := restart_from(point, optimum)) is optimum:
                break
            optimum = other
    # A finer rule starts from the maximum that the first one found.
    if (
        optimum.problem is None
        and objective.method.count_points(objective.problem.format.dimension) <= 2
    ):
        for point in find_other_basins(objective, optimum.point, optimum.covariance_factor):
            end = run_preconditioned_lbfgs(objective, point)
            if end.value > optimum.point.value + NEGLIGIBLE_CHANGE:
                other = restart_from(end, optimum)
                optimum = other if other.problem is None else optimum
    return optimum


def _search_and_verify(objective: Objective, point: Iterate) -> Optimum | Iterate:
    """A classified stationary point, or else the last iterate."""
    parameters, point = objective.parameters, run_preconditioned_lbfgs(objective, point)
    candidates = np.zeros(len(parameters), bool)
    for _ in range(_MAX_PASSES):
        if (product := point.score_outer_product) is not None:
            candidates |= boundary.find_boundary_candidates(objective, point, np.diag(product))
        status = boundary.check_boundaries(objective, point, candidates)
        if isinstance(status, Iterate):
            point = run_preconditioned_lbfgs(objective, status)
            continue
        is_fixed = status.side != 0
        for _, block in parameters.correlated_blocks:
            if is_fixed[block].any():
                is_fixed[block] |= (status.is_flat & parameters.is_correlation)[block]
        point = boundary.limit_correlations(objective, point, is_fixed)
        information = compute_observed_information(objective, point, ~is_fixed)
        if information is None:
            break
        is_flat = boundary.find_boundary_candidates(objective, point, information.diagonal)
        if (is_flat & ~candidates).any():
            candidates |= is_flat
            continue
        factor = information.positive
        if (distance := np.linalg.norm(factor.T @ point.gradient)) > 3 * TOLERANCE:
            previous, point = point, run_lbfgs(objective, point, factor)
            if point is previous:
                break
            # The information still holds if the move in a typical direction was negligible.
            is_converged = np.linalg.norm(factor.T @ point.gradient) <= 3 * TOLERANCE
            if not is_converged or distance > TOLERANCE * np.sqrt(factor.shape[1]):
                continue
        probed = probe_directions(objective, point, information)
        if isinstance(probed, Information):
            return _classify_optimum(objective, point, probed, status, is_fixed)
        point = run_preconditioned_lbfgs(objective, probed)
    return point


def _classify_optimum(
    objective: Objective,
    point: Iterate,
    information: Information,
    status: BoundaryStatus,
    is_fixed: np.ndarray,
) -> Optimum:
    parameters, factor, singular = objective.parameters, information.positive, information.singular
    # The last Newton step is accepted by its gradient, as its gain is below the rounding error.
    trial = objective.evaluate_at(point, factor @ (factor.T @ point.gradient))
    distances = [np.linalg.norm(factor.T @ iterate.gradient) for iterate in (trial, point)]
    if trial.ok and distances[0] < distances[1]:
        point = trial

    loadings = np.abs(singular * information.scale[:, None])
    loadings = (loadings / loadings.max(axis=0)).max(axis=1, initial=0)
    is_null, side = loadings > 0.1, status.side * ~status.is_irregular
    # A probability at 0 or 1 leaves the coefficients of its logit without a maximum, and a singular
    # covariance has more coordinates than it needs.
    side = np.where(is_null & parameters.is_log_odds, np.where(point.coordinates > 0, 1, -1), side)
    is_redundant = parameters.is_log_odds.copy()
    for _, block in parameters.correlated_blocks:
        is_redundant[block] = side[block].any()
    is_fixed = is_fixed | (is_null & is_redundant)
    is_unidentified = (is_null & ~is_redundant) | status.is_irregular
    if not is_unidentified.any():
        return Optimum(point, factor, side, is_fixed, is_unidentified, singular)
    if (status.is_irregular & parameters.is_correlation).any():
        return Optimum.from_failure(point, _UNRESOLVED_CORRELATION)
    problem = (
        f"The data do not determine {', '.join(np.array(parameters.names)[is_unidentified])}: the "
        "likelihood is flat, or has an asymptote and no maximum. Look for collinear columns, "
        "unused parameters or complete separation, and remove, fix or penalise those parameters."
    )
    # A standard error below the one with all other parameters known has lost a direction.
    is_too_small = np.linalg.norm(factor, axis=1) * information.scale < 1e-2
    is_unidentified |= ((loadings > 0.01) | is_too_small) & ~is_fixed
    return Optimum(point, factor, side, is_fixed, is_unidentified, singular, problem)


def _describe_nonconvergence(objective: Objective, start: Iterate, end: Iterate) -> str:
    # Minus half of each cluster's log determinant, up to a constant.
    outcomes = [point.evaluation.gather_outcome(lambda outcome: outcome) for point in (start, end)]
    initial, final = (np.subtract(o.estimate.log_value, o.gaussian.value) for o in outcomes)
    growth = np.nan_to_num(final - initial)
    collapsed = np.flatnonzero(2 * (growth - np.median(growth)) > np.log(_DETERMINANT_COLLAPSE))
    if 0 < len(collapsed) <= 3:
        labels = ", ".join(map(str, get_cluster_labels(objective.data)[collapsed]))
        return (
            f"The approximation by {objective.method} grows without bound, because the determinant "
            f"of the Hessian at the mode of cluster {labels} tends to zero. The likelihood itself "
            'has no such singularity. Use method="auto", or a finer rule.'
        )
    cause = "The likelihood may be unbounded or not smooth. Try other starting values."
    if objective.last_failure:
        cause = f"The likelihood fails at some trial points. {objective.describe_failure()}"
    return (
        f"The optimiser found no maximum in {objective.progress.evaluation_count:,} evaluations: "
        f"the last gradient norm was {np.linalg.norm(end.gradient):.3g}. {cause}"
    )
