"""Map standard normal nodes into a box, by the separation of variables of Genz (1992).

Each coordinate in turn goes to the same quantile of its conditional normal, truncated to its
bounds. The integrand stays smooth in the new variables, so quadrature keeps its fast convergence,
which it loses if nodes outside the box are merely dropped.
"""

import math

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtr, ndtri

from laplace_jax.integrands.integrand import Box


def map_into_box(
    nodes: jax.Array, mode: jax.Array, factor: jax.Array, box: Box
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The points x = mode + factor z, their z, and the log of the mass kept by the truncation."""
    # Second derivatives of the quantile function divide by the square of a probability.
    min_probability = math.sqrt(jnp.finfo(mode.dtype).tiny)

    def map_coordinate(
        centre: jax.Array, coordinate: tuple[jax.Array, ...]
    ) -> tuple[jax.Array, tuple]:
        i, node, column, lower, upper = coordinate
        a, b = (_standardise(bound, centre[i], column[i]) for bound in (lower, upper))
        # Both tails are formed directly, since either can be lost in one minus the other.
        below = ndtr(a) * ndtr(-node) + ndtr(b) * ndtr(node)
        above = ndtr(-a) * ndtr(-node) + ndtr(-b) * ndtr(node)
        tail = ndtri(jnp.maximum(jnp.where(below < above, below, above), min_probability))
        z = jnp.where(below < above, tail, -tail)
        # Too far out for its probability to be formed, a node on an open side stays where it is.
        is_unbounded = jnp.isinf(jnp.where(node < 0, lower, upper))
        z = jnp.where(is_unbounded & (ndtr(-jnp.abs(node)) < min_probability), node, z)
        mass = jnp.where(a > 0, ndtr(-a) - ndtr(-b), ndtr(b) - ndtr(a))
        log_mass = jnp.where(
            mass > min_probability, jnp.log(jnp.maximum(mass, min_probability)), -jnp.inf
        )
        return centre + column * z[None], (z, log_mass)

    columns = jnp.arange(len(mode)), nodes, factor.swapaxes(0, 1), *box
    x, (z, log_mass) = jax.lax.scan(map_coordinate, mode, columns)
    inside = jnp.where(x < box.lower, box.lower, jnp.where(x > box.upper, box.upper, x))
    return inside, z, log_mass.sum(axis=0)


def _standardise(bound: jax.Array, centre: jax.Array, sd: jax.Array) -> jax.Array:
    # The normal tail underflows at 40, and an infinite bound would give NaN derivatives.
    is_remote = jnp.abs(bound - centre) > 40 * sd
    return jnp.where(
        is_remote, 40 * jnp.sign(bound - centre), (jnp.where(is_remote, 0, bound) - centre) / sd
    )
