"""The storage that formats for a `Pattern` share. A subclass adds the factorisation."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from laplace_jax.aliases import Array
from laplace_jax.linalg.dense import invert_hessian
from laplace_jax.linalg.format import HessianFormat
from laplace_jax.linalg.indexing import gather, segment_sum
from laplace_jax.linalg.pattern import FactorPair, Pattern, build_pattern


class SparseFormat(HessianFormat):
    """All blocks are concatenated: a vector is (n, 1), and the entries of H are (k, 1, 1)."""

    @property
    @abstractmethod
    def pattern(self) -> Pattern: ...

    @property
    @abstractmethod
    def padded_order(self) -> Sequence[int]:
        """The order of the factors in a padded vector, in which L⁻ᵀ must be lower triangular."""

    @abstractmethod
    def replace_pattern(self, pattern: Pattern[np.ndarray]) -> "SparseFormat": ...

    @property
    def dimension(self) -> int:
        return int(np.dot(self.pattern.max_levels, self.sizes))

    def split_entries[A: (jax.Array, np.ndarray)](self, hessian: A) -> dict[FactorPair, A]:
        """For factors g ≤ h, the entries (size_g, size_h, n) at `pattern.get_entry_levels`."""
        shapes = self._entry_shapes
        return dict(zip(shapes, _split_flat(hessian, list(shapes.values())), strict=True))

    def join_entries(self, entries: Mapping[FactorPair, jax.Array]) -> jax.Array:
        return jnp.concatenate([entries[pair].ravel() for pair in sorted(entries)])[:, None, None]

    def count_levels(self, block_count: int) -> list[int]:
        return list(map(len, self.pattern.blocks))

    def get_vector_shape(self, block_count: int) -> tuple[int, int]:
        return sum(map(math.prod, self._vector_shapes)), 1

    def create_zero_hessian(self, vector: jax.Array) -> jax.Array:
        return jnp.zeros((sum(map(math.prod, self._entry_shapes.values())), 1, 1), vector.dtype)

    def get_diagonal_blocks(self, hessian: jax.Array) -> list[jax.Array]:
        return [entries for (g, h), entries in self.split_entries(hessian).items() if g == h]

    def to_dense(self, hessian: jax.Array) -> jax.Array:
        pattern, indices = self.pattern, self._get_padded_indices()
        dense = jnp.zeros((self.dimension, self.dimension, pattern.block_count), hessian.dtype)
        for (g, h), entries in self.split_entries(hessian).items():
            first, second = pattern.get_entry_levels((g, h))
            rows, columns = indices[g][:, None, first], indices[h][None, :, second]
            blocks = pattern.blocks[g][first][None, None]
            dense = dense.at[rows, columns, blocks].add(entries / 2 if g == h else entries)
        return dense + dense.swapaxes(0, 1)

    def compute_joint_covariances(self, hessian: Array, levels: Sequence[np.ndarray]) -> np.ndarray:
        # H⁻¹ is cheap only on the pattern, so the combinations join it as cells with zero entries.
        old = jax.device_get(self.pattern)
        cell_count, cells = len(old.levels[0]), zip(old.names, old.levels, levels, strict=True)
        format = self.replace_pattern(build_pattern({name: np.r_[a, b] for name, a, b in cells}))
        new = jax.device_get(format.pattern)
        entries = self.split_entries(np.asarray(hessian))
        for pair, (_, _, source) in old.pairs.items():
            extended = np.zeros((*entries[pair].shape[:2], new.entry_counts[pair]))
            extended[..., new.pairs[pair].pair_of_cell[:cell_count]] = entries[pair][..., source]
            entries[pair] = extended
        flat = np.concatenate([part.ravel() for part in entries.values()])[:, None, None]
        inverse = format.split_entries(np.asarray(invert_hessian(flat.size, format, flat)))

        def get_covariances(g: int, h: int) -> np.ndarray:
            if g > h:
                return get_covariances(h, g).swapaxes(1, 2)
            index = levels[g] if g == h else new.pairs[g, h].pair_of_cell[cell_count:]
            return np.moveaxis(inverse[g, h], -1, 0)[index[: len(levels[g])]]

        factors = range(len(levels))
        return np.block([[get_covariances(g, h) for h in factors] for g in factors])

    def split_vector[A: (jax.Array, np.ndarray)](self, vector: A) -> list[A]:
        return _split_flat(vector, self._vector_shapes)

    def join_vector(self, parts: Sequence[Array]) -> jax.Array:
        full = map(jnp.broadcast_to, parts, self._vector_shapes)
        return jnp.concatenate([part.ravel() for part in full])[:, None]

    def pad_vector(self, vector: jax.Array, fill: float = 0) -> jax.Array:
        padded = jnp.full((self.dimension, self.pattern.block_count), fill, vector.dtype)
        return padded.at[self._locate_in_padded()].set(vector, unique_indices=True)

    def unpad_vector(self, padded: jax.Array) -> jax.Array:
        return padded.at[self._locate_in_padded()].get(mode="promise_in_bounds")

    def sum_blocks(self, array: jax.Array) -> jax.Array:
        return segment_sum(array.ravel(), self._get_blocks(array.ndim), self.pattern.block_count)

    def max_blocks(self, vector: jax.Array) -> jax.Array:
        if self.pattern.block_count == 1:
            return vector.max(axis=0)
        return jax.ops.segment_max(vector.ravel(), self._get_blocks(2), self.pattern.block_count)

    def broadcast_from_blocks(self, values: jax.Array, ndim: int = 2) -> jax.Array:
        return jnp.expand_dims(gather(values, self._get_blocks(ndim)), range(1, ndim))

    @property
    def _vector_shapes(self) -> list[tuple[int, ...]]:
        return list(zip(self.sizes, map(len, self.pattern.blocks), strict=True))

    @property
    def _entry_shapes(self) -> dict[FactorPair, tuple[int, ...]]:
        counts = self.pattern.entry_counts.items()
        return {(g, h): (self.sizes[g], self.sizes[h], count) for (g, h), count in counts}

    def _get_blocks(self, ndim: int) -> jax.Array:
        """The block of each entry of a vector or a Hessian."""
        pattern = self.pattern
        if ndim == 2:
            return self.join_vector(pattern.blocks)[:, 0]
        blocks = {
            pair: jnp.broadcast_to(
                gather(pattern.blocks[pair[0]], pattern.get_entry_levels(pair)[0]), shape
            )
            for pair, shape in self._entry_shapes.items()
        }
        return self.join_entries(blocks).ravel()

    def _get_padded_indices(self) -> list[jax.Array]:
        """For each factor, the index in a padded vector of each latent, as (size, levels)."""
        indices, offset = {}, 0
        for f in self.padded_order:
            size = self.sizes[f]
            indices[f] = offset + size * self.pattern.ranks[f][None] + jnp.arange(size)[:, None]
            offset += size * self.pattern.max_levels[f]
        return [indices[f] for f in sorted(indices)]

    def _locate_in_padded(self) -> tuple[jax.Array, jax.Array]:
        return self.join_vector(self._get_padded_indices()), self._get_blocks(2)[:, None]


def _split_flat[A: (jax.Array, np.ndarray)](array: A, shapes: Sequence[tuple[int, ...]]) -> list[A]:
    ends = np.cumsum(list(map(math.prod, shapes)))[:-1].tolist()
    parts = (np if isinstance(array, np.ndarray) else jnp).split(array.ravel(), ends)
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
