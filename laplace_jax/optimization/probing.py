"""Evaluate the objective along the directions in which a stationary point may be no maximum."""

import numpy as np

from laplace_jax.optimization.boundary import NEGLIGIBLE_CHANGE
from laplace_jax.optimization.information import Information
from laplace_jax.optimization.objective import FEW_PARAMETERS, Iterate, Objective
from laplace_jax.optimization.search import TOLERANCE

# One standard error from a proper maximum, the log-likelihood is lower by about a half.
_MAX_DROP = 50.0
# In standard errors: far beyond the distance left to a proper maximum, yet where the curvature
# around one has hardly changed.
_PROBE_RADIUS = 50 * TOLERANCE
_LARGE_LOG_ERROR, _PLATEAU_DISTANCE = 0.2, 3.0
# Two standard errors from the maximum of a quadratic, the drop is 2.
_SHALLOW_DROP = 1.25
_MAX_BASINS, _MAX_DOUBLINGS = 4, 5
_SADDLE_STEP_LENGTHS = [sign * 4.0**-k for k in range(7) for sign in (1, -1)]


def probe_directions(
    objective: Objective, point: Iterate, information: Information
) -> Information | Iterate:
    """The information with every direction that has no maximum moved to `singular`, or else a
    higher point from which to resume the search."""
    for direction in information.negative.T:
        for length in _SADDLE_STEP_LENGTHS:
            trial = objective.evaluate_at(point, length * direction)
            if trial.value > point.value + NEGLIGIBLE_CHANGE:
                return trial
    singular = np.c_[information.negative, information.singular]
    factor, is_maximum = _rotate_to_scores(point, information.positive)
    if point.score_outer_product is None and factor.size:
        # One direction without a maximum would change the drop along the sum of all.
        step = factor.sum(axis=1) / np.sqrt(factor.shape[1])
        trials = objective.evaluate_steps(point, step, -step)
        is_maximum |= all(0.3 < point.value - trial.value < 0.8 for trial in trials)
    if not is_maximum.all():
        factor, asymptotes = _split_off_asymptotes(objective, point, factor, ~is_maximum)
        factor, is_maximum = _rotate_to_scores(point, factor)
        singular = np.c_[singular, asymptotes]
    for index in np.flatnonzero(~is_maximum).tolist():
        trials = objective.evaluate_steps(point, factor[:, index], -factor[:, index])
        best = max(trials, key=lambda trial: trial.value)
        if (drop := point.value - best.value) < -NEGLIGIBLE_CHANGE:
            return best
        is_maximum[index] = drop > NEGLIGIBLE_CHANGE and (
            drop < _MAX_DROP or _is_quadratic(objective, point, factor, index)
        )
    positive, singular = factor[:, is_maximum], np.c_[singular, factor[:, ~is_maximum]]
    return information._replace(positive=positive, negative=factor[:, :0], singular=singular)


def find_other_basins(objective: Objective, point: Iterate, factor: np.ndarray) -> list[Iterate]:
    """Points near a maximum that are higher than its covariance `factor` predicts.

    With few clusters there can be a second maximum nearby. A poorly determined variance indicates
    few clusters, and fits without one skip the search.
    """
    errors, is_constrained = np.linalg.norm(factor, axis=1), objective.parameters.is_constrained
    if not np.any(errors[is_constrained] > _LARGE_LOG_ERROR) or len(errors) > FEW_PARAMETERS:
        return []
    # Each coordinate moves alone, by twice its standard error given the others.
    inverse = np.linalg.pinv(factor[errors > 0] / errors[errors > 0, None])
    steps = np.diag(2 * errors)[errors > 0] / np.linalg.norm(inverse, axis=0)[:, None]
    steps = steps[np.abs(steps[:, is_constrained]).max(axis=1) < _PLATEAU_DISTANCE]
    trials = objective.evaluate_steps(point, *steps, *-steps)
    shallow = [trial for trial in trials if point.value - trial.value < _SHALLOW_DROP]

    def extend_step(trial: Iterate) -> Iterate:
        """Double the step for as long as the drop is less than `_SHALLOW_DROP`."""
        for _ in range(_MAX_DOUBLINGS):
            step = 2 * (trial.coordinates - point.coordinates)
            if np.abs(step[is_constrained]).max() > _PLATEAU_DISTANCE:
                break
            extended = objective(point.coordinates + step, trial)
            if point.value - extended.value >= _SHALLOW_DROP:
                break
            trial = extended
        return trial

    return [*map(extend_step, sorted(shallow, key=lambda trial: -trial.value)[:_MAX_BASINS])]


def _is_quadratic(objective: Objective, point: Iterate, factor: np.ndarray, index: int) -> bool:
    """Whether column `index` of `factor`, which soon leaves a curved ridge, has a maximum.

    Along a level ridge, the curvature is an artefact of the distance left to the ridge. At 15
    times that distance, the drop is then over 50 times what the curvature predicts.
    """
    radius = max(15 * float(np.linalg.norm(factor.T @ point.gradient)), 3 * TOLERANCE)
    trials = objective.evaluate_steps(point, radius * factor[:, index], -radius * factor[:, index])
    return bool(0.5 < sum(point.value - trial.value for trial in trials) / radius**2 < 10)


def _rotate_to_scores(point: Iterate, factor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`factor` rotated to diagonalise the scores' outer product, and the columns that it confirms.

    The outer product equals the information at a proper maximum, and is far smaller along a curved
    ridge or an asymptote.
    """
    if point.score_outer_product is None:
        return factor, np.zeros(factor.shape[1], bool)
    ratios, rotation = np.linalg.eigh(factor.T @ point.score_outer_product @ factor)
    return factor @ rotation, ratios > 1e-3


def _split_off_asymptotes(
    objective: Objective, point: Iterate, factor: np.ndarray, is_unconfirmed: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`factor` without the directions in which the likelihood has an asymptote, and those.

    Under separation the gradient and the curvature vanish together, so the point looks like a
    maximum. But the slope never turns negative beyond it. Each coordinate is tested along its own
    column of the covariance, which such a direction dominates if it moves the coordinate at all.
    Constrained coordinates stay fixed, since they have an asymptote at any boundary.
    """
    is_constrained = objective.parameters.is_constrained
    subspace, found = _compute_null_space(factor[is_constrained]), np.zeros((factor.shape[1], 0))
    for row in factor[~is_constrained]:
        whitened = subspace @ (subspace.T @ row)
        whitened -= found @ (found.T @ whitened)
        if np.linalg.norm(whitened[is_unconfirmed]) <= np.linalg.norm(whitened) / 2:
            continue
        whitened /= np.linalg.norm(whitened)
        step = _PROBE_RADIUS * factor @ whitened
        trials = objective.evaluate_steps(point, step, -step)
        curvatures = [
            sign * (point.gradient - trial.gradient) @ step / _PROBE_RADIUS**2
            for sign, trial in zip((1, -1), trials, strict=True)
            if trial.ok
        ]
        if min(curvatures, default=1) < 0.25:
            found = np.c_[found, whitened]
    return factor @ _compute_null_space(found.T), factor @ found


def _compute_null_space(rows: np.ndarray) -> np.ndarray:
    """Orthonormal columns that are orthogonal to the nonzero `rows`, taken as independent."""
    rows = rows[rows.any(axis=1)]
    return np.linalg.qr(rows.T, mode="complete").Q[:, len(rows) :]
