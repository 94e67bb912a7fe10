"""The log integrands of one chunk of a row model."""

from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp

from laplace_jax.data.grouped import Bucket
from laplace_jax.integrands.dense import DenseIntegrand, MappedFunction
from laplace_jax.tracing.device import is_cpu
from laplace_jax.tracing.function import TracedFunction
from laplace_jax.tracing.latents import Coordinates
from laplace_jax.tracing.parameters import compute_offsets
from laplace_jax.tracing.rules import attach_derivatives_of


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RowSum(DenseIntegrand):
    """Each lane's prior plus the sum over its rows."""

    log_lik: TracedFunction
    prior: MappedFunction
    tiles: Bucket
    """One chunk, whose `rows` are the inputs of `log_lik`."""

    def __call__(self, x: Coordinates) -> jax.Array:
        tiles = self.tiles
        by_tile, perturbation = jax.tree.map(self._gather_to_tiles, (x, self.prior.perturbation))
        map_tiles = jax.vmap(self.log_lik, in_axes=(-1, 0, -1), out_axes=-1)
        map_rows = jax.vmap(map_tiles, (None, 0, None), axis_size=tiles.shape[0])
        terms = map_rows(by_tile, tiles.rows, compute_offsets(self.log_lik, perturbation))
        if tiles.mask is not None:
            terms = jnp.where(jnp.expand_dims(tiles.mask, range(1, terms.ndim - 1)), terms, 0)
        prior, sums = self.prior(x), _sum_rows(terms)
        if tiles.owner is None:
            return prior + sums
        by_tile = prior.at[..., tiles.owner]
        return by_tile.add(sums, mode="promise_in_bounds", wrap_negative_indices=False)

    @property
    def max_array_size(self) -> int:
        return self.log_lik.max_array_size * self.tiles.shape[0] * self.tiles.shape[1]

    def perturb_parameters(self, perturbation: jax.Array) -> Self:
        return replace(self, prior=self.prior.perturb_parameters(perturbation))

    def _gather_to_tiles(self, values: jax.Array) -> jax.Array:
        if self.tiles.owner is None:
            return values
        by_tile = values.at[..., self.tiles.owner]
        return by_tile.get(mode="promise_in_bounds", wrap_negative_indices=False)

    def _copy_lane(self, source: jax.Array, is_target: jax.Array) -> Self:
        owner, is_replaced = self.tiles.owner, self._gather_to_tiles(is_target)
        tile = source if owner is None else jnp.argmax(owner == source)

        def copy_tile(column: jax.Array) -> jax.Array:
            mask = is_replaced.reshape(1, -1, *[1] * (column.ndim - 2))
            return jnp.where(mask, column[:, tile][:, None], column)

        tiles = replace(self.tiles, rows=list(map(copy_tile, self.tiles.rows)))
        return replace(self, prior=self.prior._copy_lane(source, is_target), tiles=tiles)


def _sum_rows(terms: jax.Array) -> jax.Array:
    """On a CPU, costly terms are vectorised only if they have a loop and a buffer of their own.

    A product keeps them out of the sum's loop, and a padding row out of their operands' buffers.
    """
    if not is_cpu():
        return terms.sum(axis=0)
    padded = jnp.pad(terms, [(0, 1)] + [(0, 0)] * (terms.ndim - 1))
    sums = jnp.tensordot(jnp.ones(len(padded), terms.dtype), padded, 1, precision="highest")
    return attach_derivatives_of(sums, terms.sum(axis=0))
