"""Keep the noise of a rule out of the standard errors.

A rule's nodes depend on the mode and the Hessian. Where a few nodes dominate, or the Hessian is
nearly singular, the approximation oscillates, and its curvature at a maximum is spurious. With the
nodes fixed, it is the rule's estimate of the observed information by Louis's formula (Louis, 1982).
"""

from dataclasses import dataclass, replace
from typing import cast

import jax
import numpy as np

from laplace_jax.integrands.integrand import IntegralBatch
from laplace_jax.methods.importance import Importance
from laplace_jax.methods.method import Estimate, Method, Rule
from laplace_jax.optimization.information import compute_observed_information
from laplace_jax.optimization.maximise import Optimum
from laplace_jax.optimization.objective import Objective
from laplace_jax.solvers.implicit import GaussianApproximation

_MIN_EFFECTIVE_FRACTION, _MIN_EFFECTIVE_DRAWS = 0.1, 100


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _FixedNodes(Method):
    """A method whose nodes do not move with the parameters."""

    method: Method

    def count_points(self, dimension: int) -> int:
        return self.method.count_points(dimension)

    def to_dynamic_rule(self) -> Rule:
        return _FixedNodes(cast(Method, self.method.to_dynamic_rule()))

    def estimate_integral(self, batch: IntegralBatch, gaussian: GaussianApproximation) -> Estimate:
        return self.method.estimate_integral(batch, jax.lax.stop_gradient(gaussian))


def has_few_effective_draws(objective: Objective, optimum: Optimum) -> bool:
    """Whether a few draws of importance sampling dominate some cluster's integral."""
    method, likelihood = objective.method, objective.likelihood
    if not isinstance(method, Importance) or optimum.problem is not None:
        return False
    effective = optimum.point.evaluation.gather_outcome(
        lambda outcome: outcome.estimate.effective_draws
    )
    limit = min(_MIN_EFFECTIVE_FRACTION * method.draws, _MIN_EFFECTIVE_DRAWS)
    return bool(likelihood.all_reduce_sum(np.sum(effective[likelihood.weights > 0] < limit)))


def use_louis_information(objective: Objective, optimum: Optimum) -> Optimum:
    """`optimum` with the covariance at fixed nodes, or a failure if that is indefinite."""
    point, likelihood, method = optimum.point, objective.likelihood, objective.method
    modes = [
        result.primary for result in likelihood.search_modes(point.coordinates, point.evaluation)
    ]
    fixed = replace(objective, method=_FixedNodes(method), fixed_modes=modes, last_information=[])
    centre, mask = fixed.evaluate_at(point), ~optimum.is_fixed
    information = compute_observed_information(fixed, centre, mask) if centre.ok else None
    if information is None or information.positive.shape[1] < mask.sum():
        message = f"The maximum by {method} is an artefact of integration error. Use a finer rule."
        return Optimum.from_failure(point, message)
    point = point._replace(score_outer_product=centre.score_outer_product)
    return optimum._replace(point=point, covariance_factor=information.positive)
