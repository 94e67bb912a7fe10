"""Arrange ragged clusters in a few fixed shapes.

A cluster's rows are cut into *tiles* of one width, so only its last tile is padded. Whole
clusters are packed into *chunks* that hold equally many tiles, and chunks of one shape form a
*bucket*, which is compiled once. Only clusters too large for a regular chunk need another bucket.
The shapes depend on the cluster sizes alone, not on their order or labels.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from laplace_jax.tracing import shapes
from laplace_jax.tracing.device import get_working_set_size
from laplace_jax.tracing.shapes import ceil_divide, enumerate_runs, round_up_size

_MAX_WIDTH = 64
_BUCKET_RATIO = 16
# The cost, in rows, to gather a tile's latents and add its sums to its cluster's.
_TILE_OVERHEAD = 1.5


class Tiling(NamedTuple):
    """One bucket. Padding repeats real rows, so that it cannot produce NaN of its own."""

    members: np.ndarray
    """(chunks, lanes): the cluster in each lane, or -1."""
    first_tile: np.ndarray
    """(chunks, lanes): the index of each lane's first tile."""
    rows: np.ndarray
    """(chunks, width, tiles): the row in each slot, among the rows sorted by cluster."""
    mask: np.ndarray
    """(chunks, width, tiles): whether the slot holds a row and not padding."""
    owner: np.ndarray | None
    """(chunks, tiles): the lane of each tile. None if tile i belongs to lane i."""


def plan_tilings(sizes: np.ndarray) -> Iterator[Tiling]:
    """The buckets for clusters of these sizes."""
    max_regular_size = 4 * get_working_set_size()
    size_classes = np.ceil(np.log(np.maximum(sizes / max_regular_size, 1)) / np.log(_BUCKET_RATIO))
    for size_class in np.unique(size_classes):
        clusters = np.flatnonzero(size_classes == size_class)
        class_sizes = sizes[clusters]
        width = choose_tile_width(class_sizes)
        tiles = ceil_divide(class_sizes, width)
        capacity = max(get_working_set_size() // width, 2 * int(tiles.max()))
        chunk_count = min(len(clusters), count_chunks(int(tiles.sum()), capacity))
        chunk = _assign_chunks(tiles, chunk_count)
        yield _build_tiling(sizes, clusters, chunk, width, None if tiles.max() == 1 else 0)


def plan_batch_tiling(sizes: np.ndarray, width: int, split: bool) -> Tiling:
    """One chunk, whose tile count is rounded up so that random batches share a few shapes."""
    min_tiles = shapes.next_power_of_two(int(ceil_divide(sizes, width).sum())) if split else None
    return _build_tiling(sizes, np.arange(len(sizes)), np.zeros(len(sizes), int), width, min_tiles)


def choose_tile_width(sizes: np.ndarray) -> int:
    """The tile width that balances padding against the overhead of many tiles."""
    distinct, counts = np.unique(sizes, return_counts=True)
    widths = np.arange(1, min(distinct[-1], _MAX_WIDTH) + 1)
    tiles = ceil_divide(distinct, widths[:, None]) @ counts
    return int(widths[np.argmin(tiles * (widths + _TILE_OVERHEAD * (widths < distinct[-1])))])


def count_chunks(units: int, capacity: int) -> int:
    """Enough chunks to hold the units, and equally many for each device of a mesh."""
    devices = jax.local_device_count()
    return devices * ceil_divide(units, capacity * devices)


def _assign_chunks(tiles: np.ndarray, chunks: int) -> np.ndarray:
    """A chunk for each cluster, such that chunks get about equal numbers of tiles and of lanes."""
    if tiles.max() == 1:
        return np.arange(len(tiles)) // round_up_size(ceil_divide(len(tiles), chunks))
    target_load = tiles.sum() / chunks
    descending = np.argsort(-tiles, kind="stable")
    large, small = np.split(descending, [max(chunks, int(np.sum(tiles > target_load / 64)))])
    chunk = np.empty(len(tiles), int)
    chunk[large] = np.arange(len(large)) % chunks
    # Small clusters fill the chunks to equal loads. A golden-ratio sequence mixes their sizes.
    small = small[np.argsort(np.arange(len(small)) * (np.sqrt(5) - 1) / 2 % 1)]
    free_capacity = np.maximum(target_load - np.bincount(chunk[large], tiles[large]), 0) + 1e-9
    ends = np.cumsum(free_capacity) * tiles[small].sum() / free_capacity.sum()
    chunk[small] = np.searchsorted(ends, np.cumsum(tiles[small]) - tiles[small] / 2)
    return chunk


def _build_tiling(
    sizes: np.ndarray, clusters: np.ndarray, chunk: np.ndarray, width: int, min_tiles: int | None
) -> Tiling:
    """`min_tiles` is None where every cluster fits in one tile."""
    order = np.argsort(chunk, kind="stable")
    clusters, chunk = clusters[order], chunk[order]
    lane = enumerate_runs(np.bincount(chunk))
    members = np.full((chunk[-1] + 1, round_up_size(lane.max() + 1)), -1, np.int32)
    members[chunk, lane] = clusters
    tiles = np.where(members >= 0, ceil_divide(sizes[members], width), 0)
    first_tile = np.cumsum(tiles, axis=1) - tiles

    counts = tiles[chunk, lane]
    used_tiles = tiles.sum(axis=1)
    tile_count = round_up_size(max(used_tiles.max(), min_tiles or 0))
    is_filled = np.arange(tile_count) < used_tiles[:, None]
    # Padding tiles belong to lane 0, and lie past the end of its rows.
    owner, offset = np.zeros(is_filled.shape, np.int32), np.full(is_filled.shape, sizes.max())
    owner[is_filled] = np.repeat(lane, counts)
    offset[is_filled] = width * enumerate_runs(counts)
    cluster = np.take_along_axis(members, owner, axis=1)[:, None]
    position, size = offset[:, None] + np.arange(width)[:, None], sizes[cluster]
    rows = (np.cumsum(sizes) - sizes)[cluster] + np.minimum(position, size - 1)
    is_row = position < size
    return Tiling(members, first_tile, rows, is_row, None if min_tiles is None else owner)
