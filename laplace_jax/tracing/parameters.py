"""Bind traced functions of one parameter vector to its value, and perturb it in each lane."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from laplace_jax.tracing.function import Offsets, TracedFunction, map_functions
from laplace_jax.tracing.replay import replay_tuned
from laplace_jax.tracing.rules import attach_derivatives_of
from laplace_jax.tracing.scalars import MAX_CONCATENATED


def bind_parameters[Tree](tree: Tree, parameters: jax.Array, with_jacobian: bool = False) -> Tree:
    """Partially evaluate each function in the pytree: compute all that needs only `parameters`.

    With the Jacobian of those values, giving each lane its own parameters costs a matrix product,
    and not a copy of work such as factorising a covariance.
    """

    def bind(function: TracedFunction) -> TracedFunction:
        head, tail = function.program.split_at_argument(len(function.latent_indices))

        def evaluate_head(parameters: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
            shared = replay_tuned(head, [parameters], function.constants)
            flat = [value.ravel() for value in _select_floats(shared).values()]
            return jnp.concatenate([parameters[:0], *flat]), shared

        if not with_jacobian:
            return replace(function, shared=evaluate_head(parameters)[1], program=tail)
        jacobian, shared = jax.jacfwd(evaluate_head, has_aux=True)(parameters)
        return replace(function, shared=shared, program=tail, shared_jacobian=jacobian)

    return map_functions(tree, bind)


def compute_offsets(function: TracedFunction, perturbation: jax.Array | None) -> Offsets | None:
    """Zero offsets that carry the derivatives in a zero `perturbation` (parameters, lanes).

    Small arrays get separate scalars, whose derivatives are then plain sums over the rows.
    """
    jacobian = function.shared_jacobian
    if perturbation is None or jacobian is None or not len(jacobian):
        return None
    floats, change = _select_floats(function.shared), jacobian @ perturbation
    zeros = attach_derivatives_of(jnp.zeros_like(change), change)
    parts = jax.lax.split(zeros, [value.size for value in floats.values()])
    max_scalars = MAX_CONCATENATED if function.program.is_reversible else 0
    return {
        index: list(part) if 0 < len(part) <= max_scalars else part
        for index, part in zip(floats, parts, strict=True)
    }


def _select_floats(values: list[jax.Array]) -> dict[int, jax.Array]:
    return {i: x for i, x in enumerate(values) if jnp.issubdtype(x.dtype, jnp.inexact)}
