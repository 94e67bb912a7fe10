"""Functions of each level's latents, whose posterior means are requested."""

from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp

from laplace_jax.aliases import PyTree
from laplace_jax.integrands.dense import MappedFunction
from laplace_jax.integrands.integrand import IntegralBatch
from laplace_jax.integrands.latent_space import LatentSpace
from laplace_jax.linalg.format import HessianFormat
from laplace_jax.tracing.latents import Coordinates, to_coordinates


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Observable:
    """Its values are padded vectors of a format with the same levels as the latents'."""

    functions: list[MappedFunction]
    """One for each factor."""
    outputs: LatentSpace
    """The shapes of their values."""
    format: HessianFormat

    def __call__(self, x: Coordinates) -> jax.Array:
        format, parts = self._output_format, self.format.split_vector(jnp.asarray(x))
        values = [
            jnp.atleast_2d(g(to_coordinates(part)))
            for g, part in zip(self.functions, parts, strict=True)
        ]
        vector = format.join_vector(values)
        padded, is_padding = format.pad_vector(vector), format.pad_vector(jnp.zeros_like(vector), 1)
        # A copy of a real entry converges with it, whereas a constant would look unresolved.
        return jnp.where(is_padding, padded[:1], padded)

    @property
    def max_array_size(self) -> int:
        return max(function.max_array_size for function in self.functions)

    def select(self, batch: IntegralBatch) -> Self:
        """The functions on the data of a chunk's lanes."""
        if batch.is_empty is None:
            return self
        return replace(
            self,
            functions=[replace(g, data=[x[batch.ids] for x in g.data]) for g in self.functions],
        )

    def unflatten_means(self, means: jax.Array) -> PyTree:
        return self.outputs.unflatten(self._output_format, self._output_format.unpad_vector(means))

    @property
    def _output_format(self) -> HessianFormat:
        return self.format.resize_levels([spec.dimension for spec in self.outputs.specs])
