"""REML: the integrated parameters are latents during the search, and estimates after it."""

from typing import NamedTuple

import jax
import numpy as np

from laplace_jax.engine.factors import COMMON_FACTOR
from laplace_jax.inference.conditional import Conditional
from laplace_jax.optimization.maximise import Optimum
from laplace_jax.optimization.objective import Objective


class Estimates(NamedTuple):
    """An `Optimum` over all parameters, without the evaluation behind it."""

    coordinates: np.ndarray
    covariance_factor: np.ndarray
    boundary_side: np.ndarray
    is_fixed: np.ndarray
    is_unidentified: np.ndarray


def extract_estimates(objective: Objective, optimum: Optimum, mask: np.ndarray) -> Estimates:
    """The integrated coordinates, which `mask` marks, are at their modes.

    Their covariance is conditional on the other parameters, as in generalised least squares.
    """
    point, factor, side, is_fixed, is_unidentified, *_ = optimum
    if not mask.any():
        factor = factor * objective.scale**0.5
        return Estimates(point.coordinates, factor, side, is_fixed, is_unidentified)
    marginal = Conditional(objective, point).marginal
    mode, covariance = jax.device_get(
        (marginal.mode[COMMON_FACTOR], marginal.covariance[COMMON_FACTOR])
    )

    def merge_rows(searched: np.ndarray, integrated: object) -> np.ndarray:
        merged = np.empty((len(mask), *searched.shape[1:]), searched.dtype)
        merged[~mask], merged[mask] = searched, integrated
        return merged

    x, factor = merge_rows(point.coordinates, mode[0]), merge_rows(factor, 0)
    # Along a null direction the likelihood, and so the distribution of the data, does not change.
    is_stationary = optimum.problem is None or optimum.null_directions.size > 0
    if is_stationary:
        columns = np.zeros((len(mask), len(covariance[0])))
        columns[mask] = np.linalg.cholesky(covariance[0])
        factor = np.c_[factor, columns]
    is_unidentified = merge_rows(is_unidentified, not is_stationary)
    return Estimates(x, factor, merge_rows(side, 0), merge_rows(is_fixed, False), is_unidentified)
