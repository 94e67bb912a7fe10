"""Apply a rule at the modes that the solver found."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from laplace_jax.integrands.integrand import IntegralBatch
from laplace_jax.methods.method import Estimate, Rule
from laplace_jax.solvers.implicit import GaussianApproximation, attach_implicit_derivatives
from laplace_jax.solvers.newton import ModeSearchResult
from laplace_jax.solvers.status import Status, select_first_failure
from laplace_jax.tracing.rules import use_tracing_defaults


class Outcome(NamedTuple):
    """Results by lane, in which failures are not yet NaN."""

    estimate: Estimate
    gaussian: GaussianApproximation
    has_mode: jax.Array
    steps: jax.Array


@use_tracing_defaults()
def apply_rule(rule: Rule, batch: IntegralBatch, found: ModeSearchResult) -> Outcome:
    gaussian = attach_implicit_derivatives(
        batch.integrand, found.approximation, found.point.gradient
    )
    estimate = rule.estimate_integral(batch, gaussian)
    status = select_first_failure(
        jnp.where(found.ok, estimate.status, found.status),
        (~jnp.isfinite(estimate.log_value), Status.NONFINITE_VALUE),
    )
    return Outcome(estimate._replace(status=status), gaussian, found.ok, found.steps)


def mask_with_nan(is_valid: jax.Array, value: jax.Array) -> jax.Array:
    # A product, because selecting NaN would leave the derivatives finite.
    factor = jnp.where(is_valid, 1, jnp.nan).astype(value.dtype)
    return value * jnp.broadcast_to(factor, value.shape)
