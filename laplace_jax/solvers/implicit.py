"""Exact derivatives of the mode, and of the value and Hessian there.

By the implicit function theorem, the mode moves by H⁻¹ times the change in the gradient. Newton's
iterations are never differentiated.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax

from laplace_jax.integrands.integrand import Integrand
from laplace_jax.tracing.rules import Tangents, attach_jvp_rule, compute_jvp


class GaussianApproximation(NamedTuple):
    """The mode, with the log integrand and its negative Hessian there."""

    mode: jax.Array
    value: jax.Array
    negative_hessian: jax.Array


def attach_implicit_derivatives(
    integrand: Integrand, found: GaussianApproximation, residual: jax.Array
) -> GaussianApproximation:
    """The approximation that the solver `found`, as a differentiable function of `integrand`.

    `residual` is the gradient that rounding left there. Including it keeps the error in the mode
    out of the value's derivative, to first order.
    """
    leaves, structure = jax.tree.flatten(integrand)

    def differentiate(
        known: GaussianApproximation, inputs: Sequence[jax.Array], tangents: Tangents
    ) -> GaussianApproximation:
        *leaves, residual = inputs

        def compute_at_fixed_mode(*leaves: jax.Array) -> tuple[jax.Array, jax.Array]:
            return jax.tree.unflatten(structure, leaves).compute_value_and_gradient(known.mode)

        def compute_hessian(*inputs: jax.Array) -> jax.Array:
            expansion = jax.tree.unflatten(structure, inputs[:-1]).compute_taylor_expansion(
                inputs[-1]
            )
            return expansion.negative_hessian

        d_value, d_gradient = compute_jvp(compute_at_fixed_mode, leaves, tangents)
        format = jax.tree.unflatten(structure, leaves).format
        d_mode = format.factorize(known.negative_hessian).solve_system(d_gradient)
        tangents = tangents | {len(leaves): d_mode}
        d_hessian = compute_jvp(compute_hessian, [*leaves, known.mode], tangents)
        return GaussianApproximation(d_mode, d_value + format.dot(residual, d_mode), d_hessian)

    return attach_jvp_rule(found, [*leaves, jax.lax.stop_gradient(residual)], differentiate)
