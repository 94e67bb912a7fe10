"""The search direction: Newton's, or a modified one where the Hessian is not definite.

The modification inflates the diagonal, as in Marquardt (1963).
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from laplace_jax.integrands.integrand import Box, TaylorExpansion
from laplace_jax.linalg.format import Factorization, HessianFormat
from laplace_jax.tracing.manual_axes import compute_if_any

_POWER_ITERATIONS = 30


class Tolerances(NamedTuple):
    """Machine epsilon, its square root and its fourth root."""

    eps: float
    fine: float
    coarse: float

    @classmethod
    def from_dtype(cls, dtype: np.dtype) -> Self:
        eps = float(jnp.finfo(dtype).eps)
        return cls(eps, eps**0.5, eps**0.25)


class Direction(NamedTuple):
    step: jax.Array
    slope: jax.Array
    """The gradient times the step: for a Newton step, the squared Newton decrement."""
    is_definite: jax.Array
    pivots: jax.Array
    is_at_saddle: jax.Array
    """Whether the gradient is zero, so that the step is a direction of negative curvature."""
    damping: jax.Array


def choose_direction(
    format: HessianFormat,
    point: TaylorExpansion,
    box: Box | None,
    previous: Direction,
    has_moved: jax.Array,
) -> Direction:
    """A new direction in the lanes that have moved, and the previous one in the others."""
    diagonal = None
    if box is not None:
        # A coordinate whose bound is active stays there while the others move.
        gradient, diagonal = point.gradient, format.get_diagonal(point.negative_hessian)
        is_fixed = jnp.where(gradient < 0, point.x <= box.lower, point.x >= box.upper)
        is_fixed &= gradient != 0
        stiff = _compute_scale(point, diagonal) / Tolerances.from_dtype(gradient.dtype).eps
        diagonal = jnp.where(is_fixed, stiff, diagonal)
        point = point._replace(gradient=jnp.where(is_fixed, 0, gradient))
    factorization = format.factorize(point.negative_hessian, diagonal)
    step = factorization.solve_system(point.gradient)
    slope = format.dot(point.gradient, step)
    is_definite = factorization.is_definite & jnp.isfinite(slope)
    newton = Direction(
        step, slope, is_definite, factorization.pivots, jnp.zeros_like(has_moved), previous.damping
    )
    chosen, is_indefinite = format.select(has_moved, newton, previous), has_moved & ~is_definite
    unmodified = chosen.step, chosen.slope, chosen.is_at_saddle, chosen.damping

    def modify() -> tuple[jax.Array, ...]:
        own = format.get_diagonal(point.negative_hessian) if diagonal is None else diagonal
        modified = _compute_modified_step(format, point, own, chosen.damping, is_indefinite)
        return format.select(is_indefinite, modified, unmodified)

    step, slope, is_at_saddle, damping = compute_if_any(is_indefinite, modify, lambda: unmodified)
    return chosen._replace(step=step, slope=slope, is_at_saddle=is_at_saddle, damping=damping)


def _compute_scale(point: TaylorExpansion, diagonal: jax.Array) -> jax.Array:
    """A positive substitute for each diagonal entry, in the units of that entry."""
    length, slope = 1 + jnp.abs(point.x), jnp.abs(point.gradient)
    # Without curvature, the step is as long as the distance from the origin.
    fallback = jnp.where(slope > 0, slope, 1 / length) / length
    return jnp.where(jnp.isfinite(slope**2 / diagonal), jnp.abs(diagonal), fallback)


def _compute_modified_step(
    format: HessianFormat,
    point: TaylorExpansion,
    diagonal: jax.Array,
    damping: jax.Array,
    is_active: jax.Array,
) -> tuple[jax.Array, ...]:
    """Make the diagonal positive, and inflate it until the matrix is safely definite."""
    scale, tolerance = _compute_scale(point, diagonal), Tolerances.from_dtype(diagonal.dtype).fine

    def inflate(damping: jax.Array) -> jax.Array:
        return scale * (1 + format.broadcast_from_blocks(damping))

    def increase_damping(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        damping = jnp.where(state[1], 4 * state[0], state[0])
        is_definite = format.factorize(point.negative_hessian, inflate(damping / 2)).is_definite
        return damping, state[1] & ~is_definite & jnp.isfinite(damping)

    initial = jnp.clip(damping / 32, tolerance, 1), is_active
    damping, _ = jax.lax.while_loop(lambda state: jnp.any(state[1]), increase_damping, initial)
    factorization = format.factorize(point.negative_hessian, inflate(damping))
    step = factorization.solve_system(point.gradient)
    slope = format.dot(point.gradient, step)
    is_at_saddle = is_active & (slope <= tolerance)

    def leave_saddle() -> jax.Array:
        added = inflate(damping) - diagonal
        vector = _find_negative_curvature_direction(format, factorization, added, is_at_saddle)
        uphill = format.select(format.dot(point.gradient, vector) < 0, -vector, vector)
        return format.select(is_at_saddle, uphill, step)

    return compute_if_any(is_at_saddle, leave_saddle, lambda: step), slope, is_at_saddle, damping


def _find_negative_curvature_direction(
    format: HessianFormat, modified: Factorization, added: jax.Array, is_active: jax.Array
) -> jax.Array:
    """The direction of most negative curvature, of unit length in the modified metric.

    With M = H + A, an eigenvector of M⁻¹A with eigenvalue μ has curvature (1 - μ) times that
    under M. So power iteration finds it with nothing but solves.
    """

    def iterate(_: jax.Array, vector: jax.Array) -> jax.Array:
        product = added * vector
        solved = modified.solve_system(product)
        return solved * format.broadcast_from_blocks(jax.lax.rsqrt(format.dot(product, solved)))

    # No symmetry of the problem can make this start orthogonal to the answer.
    irregular = np.cos(1 + np.arange(len(added)) ** 2).astype(added.dtype)[:, None]
    # Under a user's vmap both branches of a cond run, but this loop still makes no pass.
    count = jnp.where(jnp.any(is_active), _POWER_ITERATIONS, 0)
    return jax.lax.fori_loop(0, count, iterate, irregular * jax.lax.rsqrt(added))
