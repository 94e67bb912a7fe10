"""The Schur complement update of the Hessian between two factors, from eliminating a third.

Each eliminated level, or *node*, subtracts the outer product of its edges to the two factors.
Nodes are grouped in panels, and a panel's edges are cut into tiles, so that one small product
serves every pair of tiles. Panels of one node touch only the entries that change. Deep panels
waste work on zeros but run at the speed of a matrix product, which suits densely crossed factors.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from laplace_jax.aliases import Array
from laplace_jax.tracing import shapes
from laplace_jax.tracing.device import get_working_set_size
from laplace_jax.tracing.shapes import ceil_divide, enumerate_runs

_MAX_DEPTH, _MAX_WIDTH = 128, 256
# Costs in units of one scattered addition, as measured on a CPU.
_MULTIPLY_COST, _GATHER_COST = 0.007, 0.5
_OUT_OF_BOUNDS = 2**30 - 1
"""An index past any array's end, even when two are added."""


class Edges(NamedTuple):
    node: np.ndarray
    address: np.ndarray
    """A product is stored at the sum of its two edges' addresses."""


class Tiles(NamedTuple):
    edges: Array
    """(pairs, depth, width): the edge in each slot."""
    addresses: Array
    """(pairs, width)."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SchurUpdate:
    left: Tiles
    right: Tiles

    def subtract_from(self, entries: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
        """`entries` is (entries, a, b), and the edges are (q, a, edges) and (q, b, edges)."""
        pairs, depth, width = self.left.edges.shape
        work = width * self.right.edges.shape[2] * math.prod(entries.shape[1:])
        min_count = ceil_divide(pairs * work, 8 * get_working_set_size())
        batch_count = next((n for n in range(min_count, pairs) if pairs % n == 0), pairs)

        def gather_operands(tiles: Tiles, values: jax.Array) -> list[Array]:
            indexed = jnp.moveaxis(values, -1, 0).at[tiles.edges]
            filled = indexed.get(mode="fill", fill_value=0, wrap_negative_indices=False)
            return [x.reshape(batch_count, -1, *x.shape[1:]) for x in (filled, tiles.addresses)]

        def subtract(entries: jax.Array, batch: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
            a, rows, b, columns = batch
            if depth == 1:
                products = sum(
                    a[:, 0, :, None, k, :, None] * b[:, 0, None, :, k, None, :]
                    for k in range(len(left))
                )
            else:
                products = jnp.einsum("pdvki,pdwkj->pvwij", a, b, precision="highest")
            at = entries.at[rows[:, :, None] + columns[:, None]]
            return at.add(-products, mode="drop", wrap_negative_indices=False), None

        sides = *gather_operands(self.left, left), *gather_operands(self.right, right)
        return jax.lax.scan(jax.checkpoint(subtract, prevent_cse=False), entries, sides)[0]


def plan_schur_update(
    left: Edges, right: Edges, blocks: np.ndarray, lower_only: bool
) -> SchurUpdate:
    """`blocks` is each node's block index. `lower_only` may omit products above the diagonal."""
    max_depth = min(_MAX_DEPTH, int(np.bincount(blocks).max()))
    plans = [_PanelPlan(left, right, blocks, lower_only, depth) for depth in sorted({1, max_depth})]
    return min(plans, key=_PanelPlan.estimate_cost).build_update()


class _PanelTiling:
    """The distinct addresses of each panel, cut into tiles."""

    def __init__(self, edges: Edges, panel: np.ndarray, depth: int) -> None:
        address_count = int(edges.address.max()) + 1
        edge_keys = panel[edges.node] * address_count + edges.address
        keys, self.column = np.unique(edge_keys, return_inverse=True)
        self.node, self.addresses = edges.node, keys % address_count
        self.counts = np.bincount(keys // address_count)
        max_count = int(self.counts.max())
        if depth == 1:
            # An edge is stored once for each tile of its panel, so those are kept few.
            typical_count = int(self.counts @ self.counts) // len(keys)
            self.width = min(max_count, max(4, typical_count // 8))
        else:
            self.width = ceil_divide(max_count, ceil_divide(max_count, _MAX_WIDTH))
        self.tiles = ceil_divide(self.counts, self.width)
        self.first_tile = np.cumsum(self.tiles) - self.tiles

    def gather(self, tile_indices: np.ndarray, slot: np.ndarray, depth: int) -> Tiles:
        """The tiles at `tile_indices`, padded with empty tiles to a rounded count."""
        offsets = np.repeat(self.first_tile * self.width, self.counts)
        tile, position = np.divmod(offsets + enumerate_runs(self.counts), self.width)
        empty_tile = int(self.tiles.sum())
        edges = np.full((empty_tile + 1, depth, self.width), _OUT_OF_BOUNDS, np.int32)
        edges[tile[self.column], slot[self.node], position[self.column]] = np.arange(len(self.node))
        addresses = np.full((empty_tile + 1, self.width), _OUT_OF_BOUNDS, np.int32)
        addresses[tile, position] = self.addresses
        padding = shapes.round_up_size(len(tile_indices)) - len(tile_indices)
        tile_indices = np.pad(tile_indices, (0, padding), constant_values=empty_tile)
        return Tiles(edges[tile_indices], addresses[tile_indices])


class _PanelPlan:
    def __init__(
        self, left: Edges, right: Edges, blocks: np.ndarray, lower_only: bool, depth: int
    ) -> None:
        # A panel stays within one block, so that a failed block cannot propagate NaN to another.
        panels = ceil_divide(np.bincount(blocks), depth)
        panel_in_block, self.slot = np.divmod(shapes.rank_within_groups(blocks), depth)
        panel = (np.cumsum(panels) - panels)[blocks] + panel_in_block
        self.depth, self.lower_only = depth, lower_only
        self.left, self.right = _PanelTiling(left, panel, depth), _PanelTiling(right, panel, depth)

    def estimate_cost(self) -> float:
        a, b = self.left, self.right
        pairs = a.tiles @ (b.tiles + 1) / 2 if self.lower_only else a.tiles @ b.tiles
        product_cost = a.width * b.width * (1 + self.depth * _MULTIPLY_COST)
        return float(pairs * (product_cost + self.depth * (a.width + b.width) * _GATHER_COST))

    def build_update(self) -> SchurUpdate:
        a, b = self.left, self.right
        partners = enumerate_runs(a.tiles) + 1 if self.lower_only else np.repeat(b.tiles, a.tiles)
        first = np.repeat(np.arange(len(partners)), partners)
        second = np.repeat(b.first_tile, a.tiles)[first] + enumerate_runs(partners)
        left_tiles = a.gather(first, self.slot, self.depth)
        return SchurUpdate(left_tiles, b.gather(second, self.slot, self.depth))
