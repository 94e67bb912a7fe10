"""A reference value of the integral, refined until it converges, to measure the error against."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from laplace_jax.integrands.integrand import IntegralBatch
from laplace_jax.linalg.format import HessianFormat
from laplace_jax.methods.importance import Sample
from laplace_jax.methods.nodes import NodeEvaluator
from laplace_jax.methods.refinement import (
    DRAW_COUNTS,
    has_grid_sequence,
    list_alternating_counts,
    select_grid,
)
from laplace_jax.methods.whitening import compute_log_gaussian_integral
from laplace_jax.solvers.implicit import GaussianApproximation
from laplace_jax.solvers.multistart import SecondaryMode, compute_squared_distances
from laplace_jax.solvers.newton import ModeSearchResult
from laplace_jax.tracing.latents import Coordinates

_MIN_EFFECTIVE_DRAWS = 200


class Reference(NamedTuple):
    log_value: jax.Array
    uncertainty: jax.Array
    """The last change under refinement, or two standard errors."""
    has_converged: jax.Array
    point_count: jax.Array
    """Of the finest rule used."""


def compute_reference(
    batch: IntegralBatch, found: ModeSearchResult, other: SecondaryMode
) -> tuple[Reference, jax.Array]:
    """The integral around both modes, and the secondary one's share of it."""
    first, exists = found.approximation, other.exists
    second = batch.format.select(exists, other.approximation, first)

    def integrate_mode(
        inputs: tuple[GaussianApproximation, GaussianApproximation, jax.Array],
    ) -> Reference:
        weight = _PartitionOfUnity(batch.format, inputs[0], inputs[1], exists)
        return _refine_reference(
            NodeEvaluator(batch._replace(amplitude=weight), inputs[0]), inputs[2]
        )

    inputs = jax.tree.map(
        lambda *pair: jnp.stack(pair), (first, second, found.ok), (second, first, exists)
    )
    parts = jax.lax.map(integrate_mode, inputs)
    other_value = jnp.where(exists, parts.log_value[1], -jnp.inf)
    total = jnp.logaddexp(parts.log_value[0], other_value)
    share = jnp.exp(other_value - total)
    uncertainty = (1 - share) * parts.uncertainty[0] + jnp.where(
        exists, share * parts.uncertainty[1], 0
    )
    return Reference(total, uncertainty, parts.has_converged[0], parts.point_count[0]), share


@dataclass(frozen=True)
class _PartitionOfUnity:
    """One mode's weight at each point, by the two Gaussians, so that no mass is counted twice."""

    format: HessianFormat
    own: GaussianApproximation
    other: GaussianApproximation
    has_other: jax.Array

    @property
    def max_array_size(self) -> int:
        return self.own.negative_hessian.size

    def __call__(self, x: Coordinates) -> jax.Array:
        def compute_log_density(gaussian: GaussianApproximation) -> jax.Array:
            terms = compute_squared_distances(self.format, gaussian, jnp.asarray(x))
            return gaussian.value - self.format.sum_blocks(self.format.join_vector(terms)) / 2

        weight = jax.nn.sigmoid(compute_log_density(self.own) - compute_log_density(self.other))
        return jnp.where(self.has_other, weight, 1)


def _refine_reference(nodes: NodeEvaluator, is_active: jax.Array) -> Reference:
    laplace, dimension = compute_log_gaussian_integral(nodes.batch, nodes.gaussian), nodes.dimension
    rounding = 64 * jnp.finfo(laplace.dtype).eps * (1 + jnp.abs(nodes.gaussian.value))
    # The smallest sample too often misses a heavy tail.
    has_grid, draw_counts = has_grid_sequence(dimension), DRAW_COUNTS[1:]
    level_count = len(list_alternating_counts(dimension) if has_grid else draw_counts)
    negligible = 1e-6 if has_grid else 5e-4

    type State = tuple[jax.Array, Reference, jax.Array]

    def refine(state: State) -> State:
        level, last, is_pending = state
        if has_grid:
            grid = select_grid(dimension, level)
            value, count = grid.sum_nodes(nodes).log_value, grid.size**dimension
            uncertainty, is_usable = jnp.abs(value - last.log_value), jnp.array(True)
        else:
            count = jnp.array(draw_counts)[level]
            sample = Sample(jax.random.key(0), count // 2).sum_nodes(nodes)
            assert sample.effective_draws is not None
            assert sample.standard_error is not None
            value, uncertainty = sample.log_value, 2 * sample.standard_error
            is_usable = sample.effective_draws >= _MIN_EFFECTIVE_DRAWS

        # Relative to the error so far, so that a slow steady drift does not pass as small.
        def is_within(fraction: float, floor: float) -> jax.Array:
            return is_usable & (
                uncertainty <= fraction * jnp.abs(value - laplace) + floor + rounding
            )

        new = Reference(
            value,
            uncertainty,
            is_within(0.1, 10 * negligible),
            jnp.full_like(last.point_count, count),
        )
        return (
            level + 1,
            nodes.batch.format.select(is_pending, new, last),
            is_pending & ~is_within(0.01, negligible),
        )

    unknown, zero = jnp.full_like(laplace, jnp.nan), jnp.zeros(len(is_active), jnp.int32)
    initial = jnp.array(0), Reference(unknown, unknown, jnp.zeros_like(is_active), zero), is_active
    return jax.lax.while_loop(lambda x: (x[0] < level_count) & x[2].any(), refine, initial)[1]
