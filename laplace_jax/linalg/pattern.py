"""The sparsity pattern of a Hessian over several factors.

A *cell* is one combination of levels. H has entries between any two levels that share a cell, and
the connected components of that graph are its blocks.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, combinations_with_replacement
from typing import NamedTuple

import jax
import numpy as np

from laplace_jax.aliases import Array
from laplace_jax.tracing.shapes import rank_within_groups, round_up_size

type FactorPair = tuple[int, int]


class LevelPairs[Index: Array](NamedTuple):
    """The pairs of levels of two factors that share a cell, in sorted order."""

    first: Index
    second: Index
    pair_of_cell: Index


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pattern[Index: Array]:
    """Factors are numbered in the order of `names`. Cells and pairs may be padded by repeats."""

    levels: tuple[Index, ...]
    """For each factor, the level of each cell."""
    blocks: tuple[Index, ...]
    """For each factor, the block of each level."""
    ranks: tuple[Index, ...]
    """For each factor, each level's index among those of its block."""
    pairs: dict[FactorPair, LevelPairs[Index]]
    names: tuple[str, ...] = field(metadata={"static": True})
    block_count: int = field(metadata={"static": True})
    max_levels: tuple[int, ...] = field(metadata={"static": True})
    """For each factor, the most levels in one block."""

    def get_entry_levels(self, pair: FactorPair) -> tuple[Array, Array]:
        """The two levels of each stored entry between these factors."""
        if pair[0] != pair[1]:
            return self.pairs[pair][:2]
        return (jax.numpy.arange(len(self.blocks[pair[0]])),) * 2

    @property
    def entry_counts(self) -> dict[FactorPair, int]:
        return {
            (g, h): len(self.blocks[g] if g == h else self.pairs[g, h].first)
            for g, h in combinations_with_replacement(range(len(self.names)), 2)
        }


def build_pattern(levels_by_name: Mapping[str, np.ndarray]) -> Pattern[np.ndarray]:
    """From the level of each cell in each factor, as codes that leave none unused."""
    names = tuple(levels_by_name)
    levels = tuple(np.asarray(levels_by_name[name], np.int64) for name in names)
    pairs = {
        (g, h): _find_pairs(levels[g], levels[h]) for g, h in combinations(range(len(names)), 2)
    }
    blocks = _find_blocks(levels, pairs)
    max_levels = tuple(int(np.bincount(of_level).max()) for of_level in blocks)
    ranks = tuple(map(rank_within_groups, blocks))
    return Pattern(levels, blocks, ranks, pairs, names, int(blocks[0].max()) + 1, max_levels)


def pad_pattern(pattern: Pattern[np.ndarray]) -> Pattern[np.ndarray]:
    """Round the lengths up, so that similar data shares a compiled program."""

    def pad(array: np.ndarray) -> np.ndarray:
        return np.pad(array, (0, round_up_size(len(array)) - len(array)), mode="edge")

    pairs = {}
    for (g, h), (first, second, pair_of_cell) in pattern.pairs.items():
        if len(first) > len(pattern.blocks[g]):
            first, second = pad(first), pad(second)
        pairs[g, h] = LevelPairs(first, second, pad(pair_of_cell))
    return replace(pattern, levels=tuple(map(pad, pattern.levels)), pairs=pairs)


def _find_pairs(first: np.ndarray, second: np.ndarray) -> LevelPairs[np.ndarray]:
    stride = second.max() + 1
    keys, pair_of_cell = np.unique(first * stride + second, return_inverse=True)
    return LevelPairs(keys // stride, keys % stride, pair_of_cell)


def _find_blocks(
    levels: Sequence[np.ndarray], pairs: Mapping[FactorPair, LevelPairs[np.ndarray]]
) -> tuple[np.ndarray, ...]:
    """Blocks are numbered in the order of their first levels of the last factor."""
    from scipy.sparse import coo_array, csgraph

    counts = [int(codes.max()) + 1 for codes in levels]
    offsets, size = np.cumsum(counts) - counts, sum(counts)
    edges = [(own.first, own.second + offsets[h]) for (g, h), own in pairs.items() if g == 0]
    rows, columns = np.concatenate([np.zeros((2, 1), int), *edges], axis=1)
    graph = coo_array((np.ones(len(rows), bool), (rows, columns)), shape=(size, size))
    blocks = np.split(csgraph.connected_components(graph, directed=False)[1], offsets[1:])
    renumbered = np.argsort(np.argsort(np.unique(blocks[-1], return_index=True)[1]))
    return tuple(renumbered[of_level] for of_level in blocks)
