"""Coordinates in which the Gaussian approximation is standard normal, for any Hessian format."""

import math

import jax
import jax.numpy as jnp

from laplace_jax.integrands.integrand import IntegralBatch
from laplace_jax.solvers.implicit import GaussianApproximation
from laplace_jax.tracing.replay import hoist_invariants


class Whitening:
    """Whitened points are padded vectors, or (dimension, 1) for one point in every lane."""

    def __init__(self, batch: IntegralBatch, gaussian: GaussianApproximation) -> None:
        self.format, self.mode = batch.format, gaussian.mode
        self.shape = self.format.dimension, len(gaussian.value)
        factorization = self.format.factorize(gaussian.negative_hessian)
        self._solve = hoist_invariants(factorization.solve_transposed_factor, self.mode)

    def unpad_point(self, point: jax.Array) -> jax.Array:
        return self.format.unpad_vector(jnp.broadcast_to(point, self.shape).astype(self.mode.dtype))

    def unwhiten_point(self, point: jax.Array) -> jax.Array:
        """The step from the mode."""
        return self._solve(self.unpad_point(point))

    def whiten_gradient(self, gradient: jax.Array) -> jax.Array:
        return self.format.pad_vector(jax.linear_transpose(self._solve, gradient)(gradient)[0])

    def compute_covariance_factor(self) -> jax.Array:
        """`unwhiten_point` as lower triangular matrices, which are the identity in the padding."""
        format, units = self.format, jnp.eye(self.shape[0], dtype=self.mode.dtype)[..., None]
        columns = jax.vmap(lambda u: format.pad_vector(self.unwhiten_point(u)), out_axes=1)(units)
        return columns + units * format.pad_vector(jnp.zeros_like(self.mode), fill=1)[None]


def compute_log_gaussian_integral(
    batch: IntegralBatch, gaussian: GaussianApproximation
) -> jax.Array:
    """Laplace's formula, to which every method adds its own term."""
    format, counts = batch.format, batch.multiplicity
    factorization = format.factorize(gaussian.negative_hessian)
    if counts is not None:
        # With the unweighted latents held fixed, each copy of a block adds its own pivots.
        diagonal = format.get_diagonal(gaussian.negative_hessian)
        pivots = format.factorize(
            gaussian.negative_hessian, jnp.where(counts == 1, 1e30, 1) * diagonal
        ).pivots
        terms = counts * jnp.log(2 * math.pi * jnp.where(counts > 0, counts, 1)) + (
            1 - counts
        ) * jnp.log(pivots)
        return (
            gaussian.value
            + (format.sum_blocks(terms) - factorization.compute_log_determinant()) / 2
        )
    constant = format.count_latents(gaussian.mode) * math.log(2 * math.pi)
    return gaussian.value + (constant - factorization.compute_log_determinant()) / 2
