"""Adaptive Gauss-Hermite quadrature (Liu and Pierce, 1994)."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from laplace_jax.aliases import Array
from laplace_jax.integrands.integrand import IntegralBatch
from laplace_jax.methods.method import Estimate, Method, Rule
from laplace_jax.methods.nodes import NodeEvaluator, NodeSums
from laplace_jax.methods.summation import sum_in_batches
from laplace_jax.solvers.implicit import GaussianApproximation

_MAX_NODES = 1000
_MAX_GRID_SIZE = 10_000_000


@jax.tree_util.register_static
@dataclass(frozen=True)
class Quadrature(Method):
    """Gauss-Hermite quadrature, centred on the mode and scaled by the Hessian there.

    One node gives Laplace's value. With bounds, the nodes are mapped into the box.

    Args:
        nodes: Nodes in each dimension, so the grid has `nodes ** q` points.
    """

    nodes: int = 15

    def __post_init__(self) -> None:
        if not isinstance(self.nodes, Integral) or not 1 <= self.nodes <= _MAX_NODES:
            raise ValueError(
                f"nodes must be an integer from 1 to {_MAX_NODES}, not {self.nodes!r}."
            )

    def check_dimension(self, dimension: int) -> None:
        if self.count_points(dimension) > _MAX_GRID_SIZE:
            raise ValueError(
                f"A grid of {self.nodes}^{dimension} points is past the limit of "
                f"{_MAX_GRID_SIZE:,}. Use fewer nodes, Importance(key) or Laplace(correction=True)."
            )

    def count_points(self, dimension: int) -> int:
        return int(self.nodes) ** dimension

    @property
    def radius(self) -> float:
        return float(build_hermite_grid(self.nodes).rule[0].max())

    def to_dynamic_rule(self) -> Rule:
        rule, size = build_hermite_grid(self.nodes)
        return Grid(np.pad(rule, ((0, 0), (0, _MAX_NODES - int(size)))), np.asarray(size, np.int32))

    def estimate_integral(self, batch: IntegralBatch, gaussian: GaussianApproximation) -> Estimate:
        return build_hermite_grid(self.nodes).estimate_integral(batch, gaussian)


class Grid(NamedTuple):
    """The product of a one-dimensional rule with itself, which is never stored."""

    rule: Array
    """The points and log weights for the standard normal, as two rows."""
    size: int | Array
    """How many columns of `rule` are in use."""

    def estimate_integral(self, batch: IntegralBatch, gaussian: GaussianApproximation) -> Estimate:
        return self.sum_nodes(NodeEvaluator(batch, gaussian))

    def sum_nodes(self, nodes: NodeEvaluator) -> Estimate:
        dimension, rule = nodes.dimension, jnp.asarray(self.rule, nodes.gaussian.mode.dtype)

        def compute_term(index: jax.Array) -> NodeSums:
            points, log_weights = rule[:, index // self.size ** jnp.arange(dimension) % self.size]
            return nodes.evaluate_point(points[:, None], log_weights.sum())

        count, typical_count = self.size**dimension, min(max(16, 5**dimension), 1024)
        zero, size = nodes.create_zero_sums(), nodes.max_array_size
        return nodes.build_estimate(sum_in_batches(compute_term, zero, count, size, typical_count))


def build_hermite_grid(node_count: int) -> Grid:
    points, weights = scipy.special.roots_hermitenorm(node_count)
    # The outermost weights of a large rule underflow.
    points, weights = points[weights > 0], weights[weights > 0]
    return Grid(np.stack([points, np.log(weights) - math.log(2 * math.pi) / 2]), len(points))
