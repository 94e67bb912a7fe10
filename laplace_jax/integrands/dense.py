"""Integrands with a dense Hessian in each lane, found by Hessian-vector products.

Lanes are independent, so one reverse pass over their sum gives all the gradients, and one
forward pass over that gives a column of every Hessian.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp

from laplace_jax.integrands.integrand import Integrand, TaylorExpansion
from laplace_jax.linalg.dense import DenseFormat
from laplace_jax.tracing.device import get_working_set_size
from laplace_jax.tracing.function import (
    TracedFunction,
    find_functions,
    is_reversible,
    map_functions,
)
from laplace_jax.tracing.latents import Coordinates, to_coordinates
from laplace_jax.tracing.manual_axes import cast_to_varying, get_varying_axes
from laplace_jax.tracing.parameters import compute_offsets
from laplace_jax.tracing.rules import use_tracing_defaults


class DenseIntegrand(Integrand):
    @abstractmethod
    def _copy_lane(self, source: jax.Array, is_target: jax.Array) -> Self:
        """Give the target lanes data on which the point of lane `source` is valid."""

    @property
    def format(self) -> DenseFormat:
        return DenseFormat((find_functions(self)[0].latents.dimension,))

    @use_tracing_defaults()
    def compute_value_and_gradient(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        if not is_reversible(self):
            stacked = self._differentiate_forward(x, order=1)
            return stacked[0], stacked[1:]
        value, gradient = self._differentiate_reverse(to_coordinates(x))
        return value, jnp.asarray(gradient)

    @use_tracing_defaults()
    def compute_taylor_expansion(self, x: jax.Array) -> TaylorExpansion:
        size, point = len(x), to_coordinates(x)
        if not is_reversible(self):
            value, gradient, hessian = jnp.split(self._differentiate_forward(x, 2), [1, 1 + size])
            return TaylorExpansion(x, value[0], gradient, -hessian.reshape(size, size, -1))
        if isinstance(point, tuple):
            return TaylorExpansion(x, *self._expand_scalars(point))
        (value, gradient), multiply = jax.linearize(self._differentiate_reverse, x)

        def compute_column(unit: jax.Array) -> jax.Array:
            direction = jnp.broadcast_to(unit[:, None], x.shape)
            return multiply(cast_to_varying(direction, get_varying_axes(x)))[1]

        capacity = max(1, 512 * get_working_set_size() // max(self.max_array_size, x.size))
        # A remainder would be compiled separately.
        batch_size = max(n for n in range(1, min(capacity, size) + 1) if size % n == 0)
        hessian = jax.lax.map(compute_column, jnp.eye(size, dtype=x.dtype), batch_size=batch_size)
        return TaylorExpansion(x, value, gradient, -hessian)

    def compute_information(self, x: jax.Array) -> jax.Array:
        if len(find_functions(self)[0].program.outputs) == 1:
            return self.compute_taylor_expansion(x).negative_hessian
        information = map_functions(self, lambda f: replace(f, output_index=1))
        return information(to_coordinates(x)).reshape(len(x), *x.shape)

    def exclude_lanes[Tree](self, is_excluded: jax.Array, points: Tree) -> tuple[Self, Tree]:
        """They become copies of another lane, since a zero weight times NaN is still NaN."""

        def stop_if_all_excluded(leaf: jax.Array) -> jax.Array:
            if not jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
                return leaf
            return jnp.where(is_excluded.all(), jax.lax.stop_gradient(leaf), leaf)

        source = jnp.argmin(is_excluded)
        copies = self._copy_lane(source, is_excluded), copy_points(points, source, is_excluded)
        return jax.tree.map(stop_if_all_excluded, copies)

    def _differentiate_forward(self, x: jax.Array, order: int) -> jax.Array:
        """In one pass, since each pass through an ODE solver is one more to compile."""
        return map_functions(self, lambda f: replace(f, derivative_order=order))(to_coordinates(x))

    def _differentiate_reverse[X: Coordinates](self, x: X) -> tuple[jax.Array, X]:
        value, pull_back = jax.vjp(self, x)
        return value, pull_back(jnp.ones_like(value))[0]

    def _expand_scalars(self, x: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array, jax.Array]:
        # Perturbing one coordinate at a time lets JAX leave out the terms that are zero.
        size, columns = len(x), []
        for i in range(size):
            primal, (_, column) = jax.jvp(
                lambda x_i, i=i: self._differentiate_reverse((*x[:i], x_i, *x[i + 1 :])),
                (x[i],),
                (jnp.ones_like(x[i]),),
            )
            columns.append(column)
        entries = [-columns[min(i, j)][max(i, j)] for i in range(size) for j in range(size)]
        return primal[0], jnp.stack(primal[1]), jnp.stack(entries).reshape(size, size, -1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MappedFunction(DenseIntegrand):
    """One function, mapped over the leading axis of its data."""

    function: TracedFunction
    data: list[jax.Array]
    perturbation: jax.Array | None = None

    def __call__(self, x: Coordinates) -> jax.Array:
        offsets = compute_offsets(self.function, self.perturbation)
        return jax.vmap(self.function, in_axes=(-1, 0, -1), out_axes=-1)(x, self.data, offsets)

    @property
    def max_array_size(self) -> int:
        return self.function.max_array_size * (len(self.data[0]) if self.data else 1)

    def perturb_parameters(self, perturbation: jax.Array) -> Self:
        return replace(self, perturbation=perturbation)

    def _copy_lane(self, source: jax.Array, is_target: jax.Array) -> Self:
        index = jnp.where(is_target, source, jnp.arange(len(is_target)))
        return replace(self, data=[leaf[index] for leaf in self.data])


def copy_points[Tree](points: Tree, source: int | jax.Array, is_target: jax.Array) -> Tree:
    return jax.tree.map(lambda leaf: jnp.where(is_target, leaf[..., source, None], leaf), points)
