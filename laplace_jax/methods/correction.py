"""The O(1/N) term of Laplace's expansion (Shun and McCullagh, 1995).

In whitened coordinates, with h the log integrand, g the amplitude and t_k = Σ_i h_iik,

    c = Σ h_iijj / 8 + |t|² / 8 + Σ h_ijk² / 12  +  Σ g_ii / 2g + Σ g_k t_k / 2g.

Neither tensor is built. Along a direction u, let F = Σ h_ijkl u_i u_j u_k u_l and
G_k = Σ h_ijk u_i u_j. For standard normal u, E F = 3 Σ h_iijj and E |G|² = |t|² + 2 Σ h_ijk².
Both are quartic forms, and the mean of such a form p follows exactly from q² directions:

    E p = (4 - q) Σ_i p(e_i) + Σ_{i<j} (p(e_i + e_j) + p(e_i - e_j)) / 2.

One small program therefore serves every direction, and memory grows only as q².
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from laplace_jax.integrands.integrand import Integrand, LaneFunction
from laplace_jax.linalg.lanes import sum_rows
from laplace_jax.methods.summation import sum_in_batches
from laplace_jax.methods.whitening import Whitening
from laplace_jax.tracing.latents import to_coordinates

MAX_CORRECTION_DIMENSION = 300


class Contractions(NamedTuple):
    """The sums over the whitened third and fourth derivatives that the expansion needs."""

    skew: jax.Array
    """t_k = Σ_i h_iik."""
    third_squared: jax.Array
    """Σ h_ijk²."""
    fourth: jax.Array
    """Σ h_iijj."""

    @property
    def correction(self) -> jax.Array:
        return (self.fourth + sum_rows(self.skew**2)) / 8 + self.third_squared / 12


def contract_derivatives(integrand: Integrand, whitening: Whitening) -> Contractions:
    size, mode = whitening.shape[0], whitening.mode

    def compute_term(index: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        (i, j), axes = jnp.divmod(index, size), jnp.arange(size)[:, None]
        direction = whitening.unwhiten_point((axes == i) + jnp.sign(j - i) * (axes == j))

        def compute_gradient(distance: jax.Array) -> jax.Array:
            return integrand.compute_value_and_gradient(mode + distance * direction)[1]

        def contract_third(distance: jax.Array) -> tuple[jax.Array, jax.Array]:
            third = jax.jacfwd(jax.jacfwd(compute_gradient))(distance)
            return integrand.format.dot(third, direction), third

        fourth, third = jax.jacfwd(contract_third, has_aux=True)(jnp.zeros((), mode.dtype))
        third = whitening.whiten_gradient(third)
        weight = jnp.where(i == j, 4 - size, 0.5).astype(mode.dtype)
        return jnp.where(i == j, third, 0), weight * sum_rows(third**2), weight * fourth

    zero = integrand.format.pad_vector(jnp.zeros_like(mode))
    array_size = max(integrand.max_array_size, zero.size)
    skew, squares, quartic = sum_in_batches(
        compute_term, (zero, zero[0], zero[0]), size**2, array_size
    )
    return Contractions(skew, (squares - sum_rows(skew**2)) / 2, quartic / 3)


def compute_mean_shift(g: LaneFunction, whitening: Whitening, skew: jax.Array) -> jax.Array:
    """The mean of g less its value at the mode, to O(1/N): Σ_k (g_kk + g_k t_k) / 2."""
    mode = whitening.mode

    def compute_term(k: jax.Array) -> jax.Array:
        direction = whitening.unwhiten_point(jnp.arange(len(skew))[:, None] == k)

        def compute_slope(distance: jax.Array) -> tuple[jax.Array, jax.Array]:
            return (jax.jacfwd(lambda s: g(to_coordinates(mode + s * direction)))(distance),) * 2

        second, first = jax.jacfwd(compute_slope, has_aux=True)(jnp.zeros((), mode.dtype))
        return (second + first * jnp.broadcast_to(skew[k], first.shape)) / 2

    zero = jnp.zeros_like(g(to_coordinates(mode)))
    return sum_in_batches(compute_term, zero, len(skew), max(g.max_array_size, skew.size))
