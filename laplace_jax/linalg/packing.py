"""The dense remainder of a multilevel Hessian: one matrix for each block, padded to a few sizes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations_with_replacement

import jax
import jax.numpy as jnp
import numpy as np

from laplace_jax.aliases import Array
from laplace_jax.linalg.indexing import gather, segment_sum
from laplace_jax.linalg.pattern import FactorPair, Pattern
from laplace_jax.tracing.shapes import rank_within_groups

type ClassShapes = tuple[tuple[int, tuple[int, ...]], ...]
"""For each size class, its block count and their maximum level count in each factor."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packing:
    """Level i of factor g and level j of h meet at `rows[g, h][i] + pattern.ranks[h][j]`."""

    slots: dict[int, Array]
    """For each factor, each level's index among the padded levels of all blocks."""
    rows: dict[FactorPair, Array]
    shapes: ClassShapes = field(metadata={"static": True})

    def scatter_entries(self, pattern: Pattern, pair: FactorPair, entries: jax.Array) -> jax.Array:
        """From the pattern's entries (a, b, n) between two factors to packed ones (m, a, b)."""
        first, second = pattern.get_entry_levels(pair)
        address = gather(self.rows[pair], first) + gather(pattern.ranks[pair[1]], second)
        return jnp.moveaxis(segment_sum(entries, address, sum(self._count_slots(*pair))), -1, 0)

    def build_matrices(self, packed: Mapping[FactorPair, jax.Array]) -> list[jax.Array]:
        """(m, m, blocks) for each class. Within one factor, only the lower triangle is read."""
        parts = {pair: jax.lax.split(packed[pair], self._count_slots(*pair)) for pair in self.rows}
        ones = {g: jnp.ones((packed[g, g].shape[1], len(x)), int) for g, x in self.slots.items()}

        def get_submatrix(size_class: int, g: int, h: int) -> jax.Array:
            if g > h:
                return get_submatrix(size_class, h, g).swapaxes(0, 1)
            count, levels = self.shapes[size_class][0], self._get_max_levels(size_class)
            shape = count, levels[g], levels[h], *packed[g, h].shape[1:]
            tiles = parts[g, h][size_class].reshape(shape).transpose(1, 3, 2, 4, 0)
            return tiles.reshape(levels[g] * shape[3], -1, count)

        matrices, factors = [], sorted(self.slots)
        for c, is_used in enumerate(self.pack_vectors(ones)):
            rows = [jnp.concatenate([get_submatrix(c, g, h) for h in factors], 1) for g in factors]
            matrix = jnp.concatenate(rows)
            i, j = (jax.lax.broadcasted_iota(int, matrix.shape, axis) for axis in (0, 1))
            matrix = jnp.where(i >= j, matrix, matrix.swapaxes(0, 1))
            matrices.append(jnp.where((i == j) & (is_used[None] == 0), 1.0, matrix))
        return matrices

    def pack_vectors(self, vectors: Mapping[int, jax.Array]) -> list[jax.Array]:
        """From (q, levels) for each factor to (m, blocks) for each class, padded with zeros."""
        parts = []
        for g in sorted(self.slots):
            counts = self._count_slots(g)
            parts.append(
                jax.lax.split(segment_sum(vectors[g], self.slots[g], sum(counts)).T, counts)
            )
        return [
            jnp.concatenate([of_factor[c].reshape(count, -1).T for of_factor in parts])
            for c, (count, _) in enumerate(self.shapes)
        ]

    def unpack_vectors(
        self, packed: Sequence[jax.Array], sizes: Sequence[int]
    ) -> dict[int, jax.Array]:
        """The inverse of `pack_vectors`, given the latents per level of every factor."""
        parts = [
            jax.lax.split(
                vector, [count * sizes[g] for g, count in self._get_max_levels(c).items()]
            )
            for c, vector in enumerate(packed)
        ]
        return {
            g: gather(jnp.concatenate([p[k].T.reshape(-1, sizes[g]) for p in parts]).T, slots)
            for k, (g, slots) in enumerate(sorted(self.slots.items()))
        }

    def _get_max_levels(self, size_class: int) -> dict[int, int]:
        return dict(zip(sorted(self.slots), self.shapes[size_class][1], strict=True))

    def _count_slots(self, *factors: int) -> list[int]:
        return [
            count * math.prod(self._get_max_levels(c)[g] for g in factors)
            for c, (count, _) in enumerate(self.shapes)
        ]


def classify_blocks(blocks: Sequence[np.ndarray]) -> tuple[np.ndarray, ClassShapes]:
    """A size class for each block, such that padding about quadruples the entries at most."""
    level_counts = np.array([np.bincount(of_level) for of_level in blocks])
    sizes, inverse, counts = np.unique(level_counts.sum(0), return_inverse=True, return_counts=True)
    classes = np.zeros(len(sizes), int)
    current, max_size, block_count, entry_count = 0, sizes[-1], 0, 0
    for k in reversed(range(len(sizes))):
        block_count += int(counts[k])
        entry_count += int(counts[k] * sizes[k] ** 2)
        if block_count * max_size**2 > 4 * entry_count + 10_000:
            current, max_size = current + 1, sizes[k]
            block_count, entry_count = int(counts[k]), int(counts[k] * sizes[k] ** 2)
        classes[k] = current
    members = (level_counts[:, classes[inverse] == c] for c in range(current + 1))
    return classes[inverse], tuple((x.shape[1], tuple(x.max(axis=1).tolist())) for x in members)


def pack_levels(
    pattern: Pattern[np.ndarray], factors: Sequence[int], classes: np.ndarray, shapes: ClassShapes
) -> Packing:
    counts, block_ranks = np.array([count for count, _ in shapes]), rank_within_groups(classes)
    max_levels = dict(zip(factors, np.array([levels for _, levels in shapes]).T, strict=True))

    def compute_addresses(g: int, stride: np.ndarray) -> np.ndarray:
        lengths, c = counts * max_levels[g] * stride, classes[pattern.blocks[g]]
        offsets = (block_ranks[pattern.blocks[g]] * max_levels[g][c] + pattern.ranks[g]) * stride[c]
        return (np.cumsum(lengths) - lengths)[c] + offsets

    pairs = combinations_with_replacement(factors, 2)
    return Packing(
        {g: compute_addresses(g, np.ones_like(counts)) for g in factors},
        {(g, h): compute_addresses(g, max_levels[h]) for g, h in pairs},
        shapes,
    )
