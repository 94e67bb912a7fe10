"""Importance sampling around the mode, from a defensive mixture (Hesterberg, 1995)."""

import math
from dataclasses import dataclass, field
from numbers import Integral
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from laplace_jax.aliases import Array
from laplace_jax.integrands.integrand import IntegralBatch
from laplace_jax.linalg.lanes import sum_rows
from laplace_jax.methods.method import Estimate, Method, Rule
from laplace_jax.methods.nodes import NodeEvaluator, NodeSums
from laplace_jax.methods.summation import sum_in_batches
from laplace_jax.solvers.implicit import GaussianApproximation

_MIN_DRAWS, _MAX_DRAWS = 16, 10**9
SAMPLING_RADIUS = 8.0
"""How many standard deviations from the mode the draws cover densely."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Importance(Method):
    """Importance sampling: the accurate method where a grid would be too large.

    Half of the proposal is Laplace's Gaussian, and half a Student-t with two degrees of freedom
    and the same scale. Draws come in opposite pairs, which cancels skewness, and the estimate is
    relative to the same draws' estimate for the Gaussian, so a Gaussian integrand is exact.
    For a fixed key the value is a smooth function of the parameters.

    Args:
        key: A JAX random key. Each cluster derives its own draws from it.
        draws: Evaluations of the integrand, for each integral.
    """

    key: jax.Array
    draws: int = field(default=2048, metadata={"static": True})

    def __post_init__(self) -> None:
        if not isinstance(self.draws, Integral) or not _MIN_DRAWS <= self.draws <= _MAX_DRAWS:
            raise ValueError(
                f"draws must be an integer from {_MIN_DRAWS} to {_MAX_DRAWS:,}, not {self.draws!r}."
            )

    def __repr__(self) -> str:
        return f"Importance(draws={self.draws})"

    def check_dimension(self, dimension: int) -> None:
        dtype = getattr(self.key, "dtype", None)
        if dtype is None or not (jnp.issubdtype(dtype, jax.dtypes.prng_key) or dtype == "uint32"):
            raise TypeError(f"Importance needs a key such as jax.random.key(0), not {self.key!r}.")

    def count_points(self, dimension: int) -> int:
        return int(self.draws)

    @property
    def radius(self) -> float:
        return SAMPLING_RADIUS

    def to_dynamic_rule(self) -> Rule:
        return Sample(self.key, np.asarray((self.draws + 1) // 2, np.int32))

    def estimate_integral(self, batch: IntegralBatch, gaussian: GaussianApproximation) -> Estimate:
        return Sample(self.key, (int(self.draws) + 1) // 2).estimate_integral(batch, gaussian)


class Sample(NamedTuple):
    key: jax.Array
    pair_count: int | Array
    """The number of antithetic pairs."""

    def estimate_integral(self, batch: IntegralBatch, gaussian: GaussianApproximation) -> Estimate:
        return self.sum_nodes(NodeEvaluator(batch, gaussian))

    def sum_nodes(self, nodes: NodeEvaluator) -> Estimate:
        mode_value = jax.lax.stop_gradient(nodes.gaussian.value)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(self.key, nodes.batch.ids)

        def draw_point(key: jax.Array, index: jax.Array) -> jax.Array:
            shape = (nodes.dimension + 2,)
            normals = jax.random.normal(jax.random.fold_in(key, index), shape, mode_value.dtype)
            chi_squared = normals[-2] ** 2 + normals[-1] ** 2
            return normals[:-2] * jnp.where(index % 2, jax.lax.rsqrt(chi_squared / 2), 1)

        def compute_term(index: jax.Array) -> tuple[NodeSums, jax.Array, list[jax.Array]]:
            z = jax.vmap(draw_point, (0, None), -1)(keys, index)
            log_weight = _compute_log_weight(z)
            both = jax.vmap(nodes.evaluate_point, (0, None))(jnp.stack([z, -z]), log_weight)
            pair, weight = jax.tree.map(lambda x: x[0] + x[1], both), 2 * jnp.exp(log_weight)
            # The excess over the Gaussian, as squares of the ratio itself would cancel to rounding.
            ratios, excess = jax.lax.stop_gradient((both.ratio, pair.ratio - weight))
            return pair, weight, [excess**2, excess * weight, weight**2, sum_rows(ratios**2)]

        zero = (
            nodes.create_zero_sums(),
            jnp.zeros_like(mode_value),
            [jnp.zeros_like(mode_value)] * 4,
        )
        sums, weight, (excess_squares, products, weight_squares, ratio_squares) = sum_in_batches(
            compute_term, zero, self.pair_count, 2 * nodes.max_array_size, typical_count=256
        )
        means = jax.tree.map(lambda x: x / jnp.broadcast_to(weight, x.shape), sums)
        total = jax.lax.stop_gradient(sums.ratio)
        shift = total / weight - 1
        variance = jnp.maximum(excess_squares - 2 * shift * products + shift**2 * weight_squares, 0)
        rounding = 8 * jnp.finfo(mode_value.dtype).eps * (1 + jnp.abs(mode_value))
        return nodes.build_estimate(means)._replace(
            standard_error=jnp.sqrt(variance) / jnp.abs(total) + rounding,
            effective_draws=total**2 / ratio_squares,
        )


def _compute_log_weight(z: jax.Array) -> jax.Array:
    """The log of the standard normal density over the proposal's."""
    half, energy = len(z) / 2, sum_rows(z**2) / 2
    log_t_over_normal = math.lgamma(half + 1) - (half + 1) * jnp.log1p(energy) + energy
    return math.log(2) - jnp.logaddexp(0, log_t_over_normal)
