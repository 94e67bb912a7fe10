"""Maximise the objective by L-BFGS (Liu and Nocedal, 1989), preconditioned by the BHHH matrix.

SciPy's L-BFGS-B wakes the BLAS thread pool in every iteration, which then spins on the cores that
the likelihood needs, and its line search cannot backtrack from a failed evaluation.
"""

from collections import deque

import numpy as np

from laplace_jax.optimization.information import (
    approximate_information,
    compute_observed_information,
    compute_whitening_basis,
)
from laplace_jax.optimization.objective import FEW_PARAMETERS, Iterate, Objective

TOLERANCE = 1e-3
"""The distance from the optimum, in standard errors, at which a search may stop."""

_MAX_ROUNDS, _MIN_BHHH_ROUNDS = 100, 5
# The factor by which a preconditioner may be wrong before it is rescaled or replaced.
_MAX_SCALE_ERROR = 4.0
# A variance that overshoots its optimum by far reaches a plateau, where the gradient vanishes.
_MAX_LOG_STEP = 2.5
# This many standard errors from the optimum, an overshoot also costs many steps of Newton's method.
_FAR_DISTANCE, _MAX_FIRST_LOG_STEP = 10.0, 0.7
_MAX_LOG_ERROR = 3e-5
_NEGLIGIBLE_SLOPE = 1e-7
_HISTORY_LENGTH = 30
_MAX_LINE_SEARCH_STEPS = 30
_ARMIJO_FRACTION, _WOLFE_FRACTION = 1e-4, 0.9

type _History = deque[tuple[np.ndarray, np.ndarray]]
"""Pairs of a step and the decrease in the gradient over it."""


def run_preconditioned_lbfgs(objective: Objective, point: Iterate) -> Iterate:
    """Restart with new preconditioners until within `TOLERANCE`, or until nothing improves."""
    if not point.ok:
        return point
    size, has_scores = len(point.coordinates), point.score_outer_product is not None
    mask, is_small = np.ones(size, bool), size <= FEW_PARAMETERS
    # The observed information takes an evaluation for each parameter, and a round takes a few.
    max_bhhh_rounds = max(_MIN_BHHH_ROUNDS, size // 20)
    for index in range(_MAX_ROUNDS):
        # Without scores it is the preconditioner. If it is large, the first round may not need it.
        if not has_scores and (index or (is_small and not objective.last_information)):
            compute_observed_information(objective, point, mask, max_passes=1)
        previous, basis = point, compute_whitening_basis(approximate_information(objective, point))
        max_iterations = 2000 if has_scores else 10 + 2 * size
        point = run_lbfgs(objective, point, basis, max_iterations, is_bhhh=has_scores)
        basis = compute_whitening_basis(approximate_information(objective, point))
        if np.linalg.norm(basis.T @ point.gradient) <= TOLERANCE:
            break
        # The BHHH matrix matches the Hessian only where the model fits the data.
        if has_scores and (index >= max_bhhh_rounds or point is previous):
            observed = compute_observed_information(objective, point, mask, max_passes=1)
            if observed is not None:
                basis = np.c_[observed.positive, observed.negative]
                point = run_lbfgs(objective, point, basis, max_iterations=size + 2)
        if point.value - previous.value <= 100 * objective.estimate_rounding_error(point):
            break
    return point


def run_lbfgs(
    objective: Objective,
    point: Iterate,
    basis: np.ndarray,
    max_iterations: int = 2000,
    is_bhhh: bool = False,
) -> Iterate:
    """L-BFGS in the span of a `basis` that approximately whitens the information.

    If the basis `is_bhhh`, the run ends once it no longer whitens the current BHHH matrix.
    """
    history: _History = deque(maxlen=_HISTORY_LENGTH)
    gradient = basis.T @ point.gradient
    distance = np.linalg.norm(gradient)
    for _ in range(max_iterations):
        step = _apply_inverse_hessian(history, gradient)
        log_steps = objective.parameters.is_constrained * np.abs(basis @ step)
        # On a log scale, the standard errors change by as much as the estimate does.
        needs_precision = np.any((log_steps > _MAX_LOG_ERROR) & (log_steps < 0.01))
        if distance <= TOLERANCE / (10 if needs_precision else 1):
            break
        is_on_plateau = (log_steps > 0.5) & (np.abs(point.gradient) < _NEGLIGIBLE_SLOPE)
        if is_on_plateau.any():
            # Such a coordinate gains nothing, and its long steps would limit those of the others.
            basis = np.where(is_on_plateau[:, None], 0, basis)
            step = gradient = basis.T @ point.gradient
            history.clear()
        if is_bhhh and not history:
            # Far from the optimum the scores' mean exceeds their SD, and a unit step is too long.
            step = step / np.sqrt(1 + gradient @ gradient / objective.total_weight)
        if not history and distance > _FAR_DISTANCE:
            log_step = np.abs(basis @ step)[objective.parameters.is_constrained].max(initial=0)
            step = step / max(1, log_step / _MAX_FIRST_LOG_STEP)
        previous, (point, length) = point, _search_line(objective, point, basis @ step)
        objective.callback(point)
        if point.value - previous.value <= objective.estimate_rounding_error(point):
            break
        gradient, change = basis.T @ point.gradient, basis.T @ (previous.gradient - point.gradient)
        if step @ change > 1e-3 * step @ (gradient + change):
            history.append((length * step, change))
        distance = np.linalg.norm(gradient)
        if is_bhhh:
            whitened = basis.T @ approximate_information(objective, point) @ basis
            values, vectors = np.linalg.eigh(whitened)
            if not 1 / _MAX_SCALE_ERROR < values[0] <= values[-1] < _MAX_SCALE_ERROR:
                break
            distance = np.linalg.norm(gradient @ vectors / np.sqrt(values))
    return point


def _apply_inverse_hessian(history: _History, gradient: np.ndarray) -> np.ndarray:
    """The two-loop recursion (Nocedal, 1980)."""
    result, coefficients = gradient.copy(), []
    for step, change in reversed(history):
        coefficients.append(step @ result / (step @ change))
        result -= coefficients[-1] * change
    if history:
        step, change = history[-1]
        scale = step @ change / (change @ change)
        # The initial matrix is the preconditioner. One pair's scale is noisy, so it is applied
        # only where it shows that the preconditioner is far off.
        if not 1 / 2 < scale < 2:
            result *= scale
    for step, change in history:
        result += (coefficients.pop() - change @ result / (step @ change)) * step
    return result


def _search_line(
    objective: Objective, start: Iterate, direction: np.ndarray
) -> tuple[Iterate, float]:
    """A point that satisfies the Armijo condition, and its step length; or else `start` and 0.

    The step grows until it also satisfies Wolfe's curvature condition, or stops improving.
    """
    slope, noise = start.gradient @ direction, objective.estimate_rounding_error(start)
    log_step = np.abs(direction[objective.parameters.is_constrained]).max(initial=1e-300)
    max_length = _MAX_LOG_STEP / log_step
    best, best_length, length, has_overshot = start, 0.0, min(1.0, max_length), False
    for _ in range(_MAX_LINE_SEARCH_STEPS):
        trial = objective(start.coordinates + length * direction, best)
        gain, end_slope = trial.value - start.value, trial.gradient @ direction
        # A step to where the rounding error is larger must gain more than the difference.
        gain -= max(0, objective.estimate_rounding_error(trial) - noise)
        # A gain below the rounding error is still detectable in the slope.
        is_flatter = gain > -noise and length * slope < 100 * noise and abs(end_slope) < slope / 2
        if is_flatter or (trial.value > best.value and gain >= _ARMIJO_FRACTION * length * slope):
            best, best_length = trial, length
            if end_slope <= _WOLFE_FRACTION * slope or has_overshot or length >= max_length:
                break
            length = min(4 * length, max_length)
        elif best is not start or length * slope <= noise:
            break
        else:
            length *= _interpolate_maximum(slope, gain / length, end_slope)
            has_overshot = True
    return best, best_length


def _interpolate_maximum(slope: float, mean_slope: float, end_slope: float) -> float:
    """The maximum of the cubic interpolant of a rejected step, as a fraction from 0.1 to 0.5."""
    a, b = 3 * mean_slope - 2 * slope - end_slope, slope + end_slope - 2 * mean_slope
    fraction = slope / (np.sqrt(np.maximum(a**2 - 3 * b * slope, 0)) - a)
    # The fraction is NaN if the evaluation failed.
    return float(min(np.fmax(fraction, 0.1), 0.5))
