"""A long-format table, arranged by several factors."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np

from laplace_jax.aliases import PyTree
from laplace_jax.data.grouped import Batch, Grouped, create_labels_error, split_randomly
from laplace_jax.linalg.pattern import build_pattern
from laplace_jax.linalg.sparse import SparseFormat
from laplace_jax.tracing.shapes import make_member_lookup


class Labels(NamedTuple):
    levels: dict[str, np.ndarray]
    blocks: np.ndarray
    """A name for each block."""


@jax.tree_util.register_pytree_node_class
class Factored:
    """What `group` returns for a list of factors. Its length is the number of blocks."""

    def __init__(
        self,
        cells: Grouped,
        format: SparseFormat,
        level_columns: Mapping[str, dict[str, jax.Array]],
        labels: Labels | None,
    ) -> None:
        if labels is not None:
            cells = cells._with_label_columns(
                {
                    column
                    for factor in format.pattern.names
                    for column in (factor, *factor.split(":"))
                }
            )
        self.cells, self.format, self.level_columns = cells, format, level_columns
        self.labels = labels

    def tree_flatten(self) -> tuple[PyTree, None]:
        return (self.cells, self.format, self.level_columns), None

    @classmethod
    def tree_unflatten(
        cls, _: None, children: tuple[Grouped, SparseFormat, Mapping[str, dict[str, jax.Array]]]
    ) -> "Factored":
        return cls(*children, None)

    @property
    def levels(self) -> dict[str, np.ndarray]:
        """For each factor, its sorted labels, which give the order of its modes."""
        if self.labels is None:
            raise create_labels_error()
        return self.labels.levels

    @property
    def blocks(self) -> dict[str, jax.Array]:
        """For each factor, the block of each level."""
        return dict(zip(self.format.pattern.names, self.format.pattern.blocks, strict=True))

    @property
    def categories(self) -> dict[str, np.ndarray]:
        """For each text or categorical column, the labels that its codes stand for."""
        return self.cells.categories

    @property
    def sizes(self) -> np.ndarray:
        """The number of rows in each block."""
        return np.bincount(self._get_cell_blocks(), np.asarray(self.cells.sizes)).astype(int)

    def cell_levels(self) -> dict[str, np.ndarray]:
        """For each factor, the level of each cell."""
        levels = (np.asarray(padded)[: len(self.cells)] for padded in self.format.pattern.levels)
        return dict(zip(self.format.pattern.names, levels, strict=True))

    def table(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The numeric columns in the table's own row order, and the block of each row."""
        columns, cell = self.cells.table()
        return columns, self._get_cell_blocks()[cell]

    def batches(self, size: int, key: jax.Array) -> Iterator[Batch]:
        """As for `Grouped`, with blocks for clusters. `key` decides only the order of the batches.

        Blocks differ in shape, so each batch may need a compilation. Later passes reuse them.
        """
        if len(self) == 1:
            raise ValueError("Minibatches need several blocks, but the factors connect all rows.")
        parts = split_randomly(len(self), size, jax.random.key(0))
        parts = [parts[i] for i in jax.random.permutation(key, len(parts)).tolist()]
        cells = list(map(make_member_lookup(self._get_cell_blocks()), parts))
        batches = zip(self.cells._iterate_batches(cells), parts, strict=True)
        return (
            Batch(self._select(own, i), i, np.full(len(i), float(len(parts)))) for own, i in batches
        )

    def _select(self, cells: Batch, blocks: np.ndarray) -> "Factored":
        assert self.labels is not None
        codes, levels, columns = {}, {}, {}
        for name, own in self.cell_levels().items():
            kept, codes[name] = np.unique(own[cells.indices], return_inverse=True)
            levels[name] = self.levels[name][kept]
            columns[name] = {k: np.asarray(v)[kept] for k, v in self.level_columns[name].items()}
        labels = Labels(levels, self.labels.blocks[blocks])
        format = self.format.replace_pattern(build_pattern(codes))
        return Factored(cells.data, format, jax.device_put(columns), labels)

    def __len__(self) -> int:
        return self.format.pattern.block_count

    def __repr__(self) -> str:
        levels = {name: len(blocks) for name, blocks in self.blocks.items()}
        return f"Factored(levels={levels}, blocks={len(self)})"

    def _get_cell_blocks(self) -> np.ndarray:
        return np.asarray(self.format.pattern.blocks[0])[
            self.cell_levels()[self.format.pattern.names[0]]
        ]
