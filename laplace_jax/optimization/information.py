"""The information matrix: approximated by the scores, or by differences of the exact gradient."""

from typing import NamedTuple

import numpy as np

from laplace_jax.optimization.objective import Iterate, Objective

DIFFERENCE_STEP = 1e-4
"""In standard errors, where neither rounding nor the third derivative matters."""

_MIN_EIGENVALUE = 1e-6
# A standard error this many times the one with all other parameters known means collinearity.
_SINGULAR_INFLATION = 1e7


class Information(NamedTuple):
    """Directions, as columns, that diagonalise the information, by the sign of their curvature."""

    positive: np.ndarray
    """Each is one standard error long."""
    negative: np.ndarray
    singular: np.ndarray
    scale: np.ndarray
    """Multiplies a direction to make its coordinates comparable."""
    diagonal: np.ndarray
    """The curvature along each coordinate, or infinity where it was not computed."""


def approximate_information(objective: Objective, point: Iterate) -> np.ndarray:
    """The BHHH matrix (Berndt, Hall, Hall and Hausman, 1974), made positive definite."""
    size, outer_product = len(point.coordinates), point.score_outer_product
    from_penalties = point.penalty_factor @ point.penalty_factor.T
    # Scores vanish near a boundary. Damping limits steps on a log scale to about 2, and ends them
    # once the gain is negligible, before rounding error dominates the model.
    damping = objective.parameters.is_constrained * (np.abs(point.gradient) / 2 + 1e-6)
    if outer_product is None:
        last = objective.last_information
        return from_penalties + (last[0] + np.diag(damping) if last else np.eye(size))
    # With few clusters the outer product has low rank, and the ridge term dominates.
    moments = np.diag(outer_product) + point.gradient**2 / objective.total_weight
    ridge = np.clip((size / objective.likelihood.weighted_count) ** 2, 1e-9, 1) * moments + damping
    # Scores at the level of rounding error give no scale.
    default = 1 / (1 + np.abs(point.coordinates)) ** 2
    ridge = np.where(moments + damping > 1e-18 * default, ridge, default)
    return outer_product + from_penalties + np.diag(ridge)


def compute_whitening_basis(matrix: np.ndarray) -> np.ndarray:
    """A basis in which the positive definite `matrix` is the identity."""
    scale = np.diag(matrix) ** -0.5
    values, vectors = np.linalg.eigh(matrix * scale * scale[:, None])
    return scale[:, None] * vectors / np.sqrt(np.maximum(values, 1e-14))


def compute_observed_information(
    objective: Objective, point: Iterate, mask: np.ndarray, max_passes: int = 4
) -> Information | None:
    """Over the coordinates in `mask`. None if an evaluation next to `point` fails."""
    initial = approximate_information(objective, point)
    basis = np.eye(len(mask))[:, mask] @ compute_whitening_basis(initial[np.ix_(mask, mask)])
    scale, singular, diagonal = np.sqrt(np.diag(initial)), basis[:, :0], np.full(len(mask), np.inf)
    # Where all scores vanish, the basis vectors are far too long.
    excess = 100 * DIFFERENCE_STEP * np.abs(basis) / (1 + np.abs(point.coordinates[:, None]))
    basis /= np.maximum(1, excess.max(axis=0))

    # Differences are accurate only in a basis that whitens the information. Each pass refines it.
    values = np.ones(basis.shape[1])
    for index in range(max_passes):
        products = compute_hessian_products(objective, point, basis, is_central=index > 0)
        # A direction without curvature grows in each pass, until a step along it can overflow.
        is_null = (np.abs(values) < _MIN_EIGENVALUE) & ~np.isfinite(products).all(axis=1)
        singular, basis = np.c_[singular, basis[:, is_null]], basis[:, ~is_null]
        whitened = products[~is_null] @ basis
        if not np.isfinite(whitened).all():
            return None
        values, vectors = np.linalg.eigh(-(whitened + whitened.T) / 2)
        basis, magnitudes = basis @ vectors, np.abs(values)
        floored = np.maximum(magnitudes, _MIN_EIGENVALUE)
        if index == 0:
            inverse = np.linalg.inv(basis[mask])
            diagonal[mask] = inverse.T**2 @ values
            scale[mask] = np.maximum(scale[mask], np.sqrt(np.abs(diagonal[mask])))
            if mask.all():
                objective.last_information[:] = [inverse.T * floored @ inverse]
        inflation = np.linalg.norm(scale[:, None] * basis, axis=0)
        basis, is_resolved = basis / np.sqrt(floored), (magnitudes > 1e-2) & (magnitudes < 1e2)
        is_singular = inflation > _SINGULAR_INFLATION * np.sqrt(magnitudes)
        if index == max_passes - 1 > 0:
            is_singular |= ~is_resolved
        singular = np.c_[singular, basis[:, is_singular]]
        basis, values = basis[:, ~is_singular], values[~is_singular]
        if is_resolved[~is_singular].all():
            break
    return Information(basis[:, values > 0], basis[:, values < 0], singular, scale, diagonal)


def compute_hessian_products(
    objective: Objective, point: Iterate, basis: np.ndarray, is_central: bool = False
) -> np.ndarray:
    """One row for each column of `basis`, by finite differences, which need no compilation."""

    def compute_gradients(step: float) -> np.ndarray:
        trials = objective.evaluate_steps(point, *(step * basis.T))
        gradients = [trial.gradient if trial.ok else np.nan * trial.gradient for trial in trials]
        return np.reshape(gradients, basis.T.shape)

    backward = compute_gradients(-DIFFERENCE_STEP) if is_central else point.gradient
    return (compute_gradients(DIFFERENCE_STEP) - backward) / (DIFFERENCE_STEP * (1 + is_central))
