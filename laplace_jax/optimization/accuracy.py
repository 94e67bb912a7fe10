"""How far a finer rule would move a fit's estimates and standard errors."""

from dataclasses import dataclass, replace

import numpy as np

from laplace_jax.data.units import get_cluster_sizes
from laplace_jax.engine.problem import MAX_PADDED_SIZE
from laplace_jax.methods.importance import Importance
from laplace_jax.methods.method import Method
from laplace_jax.methods.refinement import get_method_sequence
from laplace_jax.optimization.information import compute_hessian_products
from laplace_jax.optimization.maximise import Optimum
from laplace_jax.optimization.modes import find_other_modes
from laplace_jax.optimization.objective import Iterate, Objective

MAX_SHIFT = 0.05
MAX_STDERR_ERROR = 0.05
MAX_LOG_LIKELIHOOD_ERROR = 0.01
BUDGET = 2e9
"""The maximum number of row evaluations in one evaluation of the likelihood."""
SMALL_BUDGET = 1e8
"""The same for a rule that could only improve the log-likelihood."""
# Past this many latents in a block of several factors, a few weights dominate a sample.
_MAX_SAMPLED_DIMENSION = 100
# Rules that agree this closely in every cluster's log integral have the same information.
_NEGLIGIBLE_DIFFERENCE = 1e-5


@dataclass(frozen=True, repr=False)
class Accuracy:
    """The error that approximating the integrals leaves in a fit.

    Attributes:
        shift: The most that any estimate would move under the finest rule, in standard errors.
        stderr_error: The largest relative change in a standard error under that rule.
        log_likelihood_error: The estimated size of the error in `fit.log_likelihood`.
        checked_with: The finest rule used, or None if there was none and the figures are NaN.
        missed_mass: What other modes, beyond that rule's reach, would add to the log-likelihood.
        exact: Whether the integrand is Gaussian in the latents, so that there is no error.
    """

    shift: float = np.nan
    log_likelihood_error: float = np.nan
    checked_with: Method | None = None
    missed_mass: float = 0.0
    exact: bool = False
    stderr_error: float = np.nan

    @property
    def ok(self) -> bool:
        """Whether `shift` and `stderr_error` are below 0.05, and `missed_mass` is at most 0.01."""
        is_within_tolerance = self.shift < MAX_SHIFT and self.stderr_error < MAX_STDERR_ERROR
        return is_within_tolerance and self.missed_mass <= MAX_LOG_LIKELIHOOD_ERROR

    def __repr__(self) -> str:
        if self.exact:
            return "The integrals are exact, since the model is Gaussian in its latents."
        if self.checked_with is None:
            return "The accuracy is unchecked: no finer rule could be evaluated at reasonable cost."
        if self.missed_mass > MAX_LOG_LIKELIHOOD_ERROR:
            return (
                f"Some clusters have other modes, beyond the reach of {self.checked_with}, that "
                f"would add about {self.missed_mass:.2g} to the log-likelihood. See model.diagnose."
            )
        errors = f", the standard errors by {self.stderr_error:.1%},"
        return (
            f"By {self.checked_with}, the estimates are off by about {self.shift:.2g} standard "
            f"errors at most{errors if np.isfinite(self.stderr_error) else ','} and the "
            f"log-likelihood by about {self.log_likelihood_error:.2g}."
        )


def estimate_cost(objective: Objective, method: Method) -> float:
    dimension, sizes = objective.problem.format.dimension, get_cluster_sizes(objective.data)
    # A random number takes about as long as four rows.
    sampling = 4 * dimension * len(sizes) * isinstance(method, Importance)
    return method.count_points(dimension) * float(
        objective.likelihood.all_reduce_sum(sizes.sum() + sampling)
    )


def list_finer_methods(objective: Objective) -> list[Method]:
    """Those of the refinement sequence that the problem allows, within `BUDGET`."""
    problem, dimension = objective.problem, objective.problem.format.dimension
    is_small = (
        dimension <= _MAX_SAMPLED_DIMENSION and dimension**2 * problem.count <= MAX_PADDED_SIZE
    )
    if not (problem.is_divisible or is_small) or problem.multiplicity is not None:
        return []
    methods = get_method_sequence(dimension)
    finer = [
        m for m in methods if m.count_points(dimension) > objective.method.count_points(dimension)
    ]
    return [method for method in finer if estimate_cost(objective, method) <= BUDGET]


def get_exact_accuracy(objective: Objective) -> Accuracy | None:
    """Every method but a linearisation is exact for a Gaussian integrand."""
    problem, method = objective.problem, objective.method
    if problem.is_quadratic and not (problem.latents.bounds or method.transforms_model):
        return Accuracy(0.0, 0.0, method, exact=True, stderr_error=0.0)
    return None


def check_accuracy(objective: Objective, optimum: Optimum) -> Accuracy:
    """The accuracy of a fit whose method the user chose."""
    if optimum.problem is not None:
        return Accuracy()
    if exact := get_exact_accuracy(objective):
        return exact
    last, others, result = optimum.point, None, None
    for method in list_finer_methods(objective):
        if result and estimate_cost(objective, method) > SMALL_BUDGET:
            break
        objective = objective.replace_method(method)
        finer = objective.evaluate_at(last)
        if not finer.ok:
            break
        error = abs(finer.value - optimum.point.value)
        others = others or find_other_modes(objective, finer, use_all_starts=True)
        missed = objective.scale * others.get_missed_mass(method)
        result = objective, optimum, finer, error
        if max(abs(finer.value - last.value), missed) <= max(MAX_LOG_LIKELIHOOD_ERROR, error / 20):
            break
        last = finer
    return replace(compare_rules(*result), missed_mass=missed) if result else Accuracy()


def compare_rules(
    objective: Objective, optimum: Optimum, finer: Iterate, error: float, is_final: bool = True
) -> Accuracy:
    """`finer` is the finer `objective` at the optimum, and `error` that of the log-likelihood.

    Unless the result `is_final`, standard errors are compared only if the shift is small.
    """
    coarse, factor = optimum.point, optimum.covariance_factor
    rows = objective.parameters.push_forward(coarse.coordinates, factor)[1]
    errors = np.linalg.norm(rows, axis=1)
    rows = rows[errors > 0] / errors[errors > 0, None]
    # The covariance times the change in the gradient, over the standard errors.
    shift = np.abs(rows @ (factor.T @ (finer.gradient - coarse.gradient))).max(initial=0)
    outward_slopes = optimum.boundary_side * coarse.gradient, optimum.boundary_side * finer.gradient
    if np.any((outward_slopes[0] > 1e-9) & (outward_slopes[1] < -0.1 * outward_slopes[0])):
        # An estimate would leave its boundary, where it has no standard error to be measured in.
        shift = max(shift, MAX_SHIFT)
    stderr_error = np.nan
    if is_final or shift < MAX_SHIFT:
        stderr_error = _compare_information(objective, optimum, finer, rows, shift < MAX_SHIFT)
    return Accuracy(float(shift), error, objective.method, stderr_error=stderr_error)


def _compare_information(
    objective: Objective, optimum: Optimum, finer: Iterate, rows: np.ndarray, is_decisive: bool
) -> float:
    """The largest relative change in a standard error. Each is a unit vector in `rows`.

    A rule's error can be small and still oscillate, which changes the curvature. One product with
    the finer information bounds the change. Only if that bound is too loose, and the result
    `is_decisive`, is the whole matrix computed.
    """
    factor, likelihood = optimum.covariance_factor, objective.likelihood
    coarse_values, finer_values = (
        point.evaluation.gather_outcome(lambda outcome: outcome.estimate.log_value)
        for point in (optimum.point, finer)
    )
    differences = np.abs(coarse_values - finer_values)[likelihood.weights > 0]
    mean_difference = (
        float(likelihood.all_reduce_sum(differences.sum())) / likelihood.weighted_count
    )
    if mean_difference < _NEGLIGIBLE_DIFFERENCE or not (rank := factor.shape[1]):
        return mean_difference
    probe = np.random.default_rng(0).choice([-1, 1], rank) * np.linspace(1, 1.5, rank)
    product = compute_hessian_products(objective, finer, factor @ probe[:, None])[0] @ factor
    bound = float(np.linalg.norm(product + probe)) / 2
    if bound < MAX_STDERR_ERROR / 3 or not is_decisive:
        return bound
    information = -compute_hessian_products(objective, finer, factor) @ factor
    if not np.isfinite(information).all():
        return np.inf
    values, vectors = np.linalg.eigh((information + information.T) / 2)
    if values[0] <= 0:
        return np.inf
    return float(np.abs(np.linalg.norm(rows @ vectors / values**0.5, axis=1) - 1).max(initial=0))
