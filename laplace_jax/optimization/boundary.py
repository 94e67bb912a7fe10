"""Distinguish an estimate on the boundary of its range from one that only started there.

On a log scale the likelihood is flat near the boundary whether or not the optimum is there, so
derivatives cannot distinguish the two. A scan towards the interior can.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from laplace_jax.optimization.markers import MAX_FISHER_Z, Covariance
from laplace_jax.optimization.objective import Iterate, Objective

NEGLIGIBLE_CHANGE = 1e-4
"""In the log-likelihood."""

_MIN_GAIN = 2e-6
_SCAN_STEP, _MAX_SCAN_STEPS = 2.0, 40
_MAX_BOUNDARY_CURVATURE = 1e-2
_FLAT_LOG_SD = 14.0
_SAFE_FISHER_Z = 9.0
_RIDGE_FISHER_Z = 3.0
# Near a regular boundary the log-likelihood falls as a power of the distance from it: 1 for a
# variance or an inverse dispersion, and at most 4 for an SD whose score vanishes.
_MAX_BOUNDARY_EXPONENT = 4.5


class BoundaryStatus(NamedTuple):
    side: np.ndarray
    """For each coordinate: -1 or 1 if it is at that end of its range, otherwise 0."""
    is_flat: np.ndarray
    """Whether the likelihood is constant over the coordinate's whole range."""
    is_irregular: np.ndarray
    """Whether the limit is no estimate, as under separation or past float64's resolution."""


def find_boundary_candidates(
    objective: Objective, point: Iterate, curvatures: np.ndarray
) -> np.ndarray:
    """A mask of the constrained coordinates along which the likelihood is nearly flat."""
    is_flat = np.abs(point.gradient) + np.abs(curvatures) < _MAX_BOUNDARY_CURVATURE
    return objective.parameters.is_constrained & is_flat


def check_boundaries(
    objective: Objective, point: Iterate, candidates: np.ndarray
) -> BoundaryStatus | Iterate:
    """The status of the `candidates`, or a higher point from which to resume the search."""
    side = np.zeros(len(candidates), int)
    status = BoundaryStatus(side, side != 0, side != 0)
    for index in np.flatnonzero(candidates).tolist():
        step = _SCAN_STEP * (np.arange(len(side)) == index)
        trials = [objective.evaluate_at(point, sign * step) for sign in (1, -1)]
        changes = np.array([_compute_change(objective, point, trial) for trial in trials])
        if changes.max() > _MIN_GAIN:
            return trials[int(changes[1] >= changes[0])]
        # Rounding can make the model fail further out, which is no sign of an interior optimum.
        if np.all(changes < -NEGLIGIBLE_CHANGE):
            continue
        forward, backward = np.where(np.isfinite(changes), np.abs(changes), 0)
        # If both changes are rounding error, the lower boundary is the likelier.
        for inwards in (-1, 1) if backward > forward else (1, -1):
            end = _scan_line(objective, point, inwards * step)
            change = _compute_change(objective, point, end)
            if change > _MIN_GAIN:
                return end
            if end.ok and change < -NEGLIGIBLE_CHANGE:
                side[index] = -inwards
                status.is_irregular[index] = not _is_regular(objective, point, end, index)
                break
        else:
            status.is_flat[index] = True
    return status


def _is_regular(objective: Objective, point: Iterate, interior: Iterate, index: int) -> bool:
    """Whether the limit in which coordinate `index` passes `point` is a regular model."""
    parameters, x = objective.parameters, point.coordinates[index]
    bijector = parameters.coordinate_bijectors[index]
    is_finite = np.isfinite(bijector.lower if interior.coordinates[index] > x else bijector.upper)
    if is_finite and not (parameters.is_correlation[index] and abs(x) >= MAX_FISHER_Z):
        return True
    if not is_finite and parameters.is_in_covariance[index]:
        return False
    # Bisect for a point at which the drop is measurable, and still follows its leading term.
    outer, inner, trial = point, interior, interior
    for _ in range(_MAX_SCAN_STEPS):
        drop = point.value - trial.value
        if NEGLIGIBLE_CHANGE < drop < 20 * NEGLIGIBLE_CHANGE:
            return bool(abs(trial.gradient[index]) < _MAX_BOUNDARY_EXPONENT * drop)
        outer, inner = (trial, inner) if drop <= NEGLIGIBLE_CHANGE else (outer, trial)
        trial = objective((outer.coordinates + inner.coordinates) / 2, trial)
    return False


def reset_covariance(objective: Objective, point: Iterate, block: slice) -> Iterate:
    """A new start for the covariance in `block`: no correlations, and no negligible variance.

    A correlation of the wrong sign drives a variance to zero, where the correlation has no effect
    and so cannot change sign. No step in a single coordinate improves on that point.
    """
    is_correlation, x = objective.parameters.is_correlation, point.coordinates.copy()
    floored = np.maximum(x, objective.parameters.start - _FLAT_LOG_SD)
    x[block] = np.where(is_correlation, 0, floored)[block]
    point = objective(x, point)
    for index in range(block.start, block.stop):
        if not is_correlation[index] and point.ok and abs(point.gradient[index]) < 0.01:
            step = _SCAN_STEP / 2 * (np.arange(len(x)) == index)
            point = _scan_line(objective, point, step, -0.05, 0.05)
    return point


def limit_correlations(objective: Objective, point: Iterate, is_fixed: np.ndarray) -> Iterate:
    """Move correlations at ±1 inwards, to where rounding does not corrupt the information."""
    x, parameters = point.coordinates, objective.parameters
    limited = np.where(
        is_fixed & parameters.is_correlation, np.clip(x, -_SAFE_FISHER_Z, _SAFE_FISHER_Z), x
    )
    if parameters.estimate_condition_number(limited) == parameters.estimate_condition_number(x):
        return point
    inner, slack = objective(limited, point), objective.estimate_rounding_error(point)
    return inner if inner.value > point.value - slack - NEGLIGIBLE_CHANGE else point


def estimate_covariance_from_modes(
    objective: Objective, point: Iterate, marker: Covariance, block: slice
) -> np.ndarray | None:
    """The coordinates after one EM step from a flat prior for the latents' covariance in `block`.

    A random slope on a covariate far from zero puts the optimum at the end of a narrow, curved
    ridge, which the unshrunk modes locate. None if they indicate no such ridge.
    """
    parameters, problem = objective.parameters, objective.problem
    is_latent_covariance = (
        type(marker) is Covariance and (len(marker.start),) == problem.format.sizes
    )
    if (
        not is_latent_covariance
        or problem.latents.names
        or objective.likelihood.executor.is_distributed
    ):
        return None
    x, is_correlation = point.coordinates.copy(), parameters.is_correlation[block]
    x[block] = np.where(is_correlation, 0, np.maximum(x, parameters.start)[block] + _FLAT_LOG_SD)
    # A failure of this evaluation must not be reported as one of the search.
    unshrunk = replace(objective, last_failure=[])(x, point)
    if not unshrunk.ok:
        return None
    gaussian = unshrunk.evaluation.gather_outcome(lambda outcome: outcome.gaussian)
    has_weight, x = objective.likelihood.weights > 0, point.coordinates.copy()
    modes, precisions = gaussian.mode.T[has_weight], gaussian.negative_hessian.T[has_weight]
    modes -= modes.mean(axis=0)
    covariance = modes.T @ modes / len(modes) + np.linalg.inv(precisions.mean(axis=0))
    try:
        x[block] = replace(marker, start=covariance).unconstrain()
    except np.linalg.LinAlgError:
        x[block][is_correlation] = np.inf
    return x if np.abs(x[block][is_correlation]).max() > _RIDGE_FISHER_Z else None


def _scan_line(
    objective: Objective,
    start: Iterate,
    step: np.ndarray,
    min_change: float = -NEGLIGIBLE_CHANGE,
    max_change: float = _MIN_GAIN,
) -> Iterate:
    """Repeat `step` until the change in the objective leaves the given range."""
    point = start
    for _ in range(_MAX_SCAN_STEPS):
        point = objective.evaluate_at(point, step)
        if not min_change < _compute_change(objective, start, point) < max_change:
            break
    return point


def _compute_change(objective: Objective, start: Iterate, end: Iterate) -> float:
    """The change in the objective, or 0 if it is within the rounding error."""
    change = end.value - start.value
    return change if abs(change) > max(map(objective.estimate_rounding_error, (start, end))) else 0
