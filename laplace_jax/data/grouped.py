"""A long-format table, arranged by cluster."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import NamedTuple

import jax
import numpy as np

from laplace_jax.aliases import Array, ArrayModule, PyTree
from laplace_jax.data.codings import Coding, are_same_labels, describe_codings, hide_cluster_labels
from laplace_jax.data.tiling import Tiling, choose_tile_width, plan_batch_tiling
from laplace_jax.tracing.shapes import ceil_divide, enumerate_runs, next_power_of_two


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bucket:
    """The data of one `Tiling`; `mask` is None where nothing is padded."""

    members: jax.Array
    rows: PyTree
    """A dict of all columns, or a list of those that the model reads."""
    mask: jax.Array | None
    owner: jax.Array | None
    shape: tuple[int, int] = field(metadata={"static": True})
    """The width and the number of the tiles in a chunk."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DeviceArrays:
    """The part of `Grouped` that passes through `jit`."""

    buckets: tuple[Bucket, ...]
    cluster_columns: dict[str, jax.Array]
    sizes: jax.Array
    addresses: jax.Array
    """(3, clusters): each cluster's first slot, and its bucket's tile width and tile count."""
    incomplete: dict[str, jax.Array]
    """For each column with missing values, the clusters that have one."""
    size_counts: tuple[tuple[int, int], ...] = field(metadata={"static": True})
    """Pairs of a size and the number of clusters of that size, in ascending order."""
    exact_sizes: bool = field(metadata={"static": True})
    """If false, `size_counts` gives upper bounds."""
    codings: tuple[Coding, ...] = field(metadata={"static": True})
    """For the columns of codes, without the cluster labels."""
    narrowed_columns: frozenset[str] = field(metadata={"static": True})
    """The columns that have 32 bits only because x64 was off when they were grouped."""


class HostMetadata(NamedTuple):
    """The part of `Grouped` that stays on the host, so that new labels cause no new compilation."""

    levels: np.ndarray
    categories: dict[str, np.ndarray]
    unusable: dict[str, str]
    """For each omitted column, the reason why it has no numeric form."""
    missing_rows: dict[str, np.ndarray]
    """For each column with missing values, each cluster's first such row in the table, or -1."""
    order: np.ndarray | None
    """The table's rows sorted by cluster, or None if they are already sorted."""
    codings: dict[str, Coding] | None = None
    """For the columns of codes. `build_grouped` fills it in."""


class Batch[Data](NamedTuple):
    """Some of the clusters, their positions in the whole data, and their weights."""

    data: Data
    indices: np.ndarray
    weights: np.ndarray


@jax.tree_util.register_pytree_node_class
class Grouped:
    """What `group` returns: a pytree that can be passed to a jitted function."""

    def __init__(self, arrays: DeviceArrays, metadata: HostMetadata | None) -> None:
        self.arrays = arrays
        self.metadata = metadata

    def tree_flatten(self) -> tuple[tuple[DeviceArrays], None]:
        return (self.arrays,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[DeviceArrays]) -> "Grouped":
        return cls(*children, None)

    @property
    def levels(self) -> np.ndarray:
        """The sorted cluster labels, which give the order of all per-cluster results."""
        return self._get_metadata().levels

    @property
    def categories(self) -> dict[str, np.ndarray]:
        """For each text or categorical column, the labels that its codes stand for."""
        return self._get_metadata().categories

    @property
    def _codings(self) -> dict[str, Coding]:
        if self.metadata is None or self.metadata.codings is None:
            return {coding.column: coding for coding in self.arrays.codings}
        return self.metadata.codings

    def _with_label_columns(self, names: Collection[str]) -> "Grouped":
        """The same data, where other labels in these columns cause no new compilation."""
        codings = hide_cluster_labels(self._codings, names)
        return Grouped(replace(self.arrays, codings=codings), self.metadata)

    @property
    def sizes(self) -> jax.Array:
        """The number of rows in each cluster."""
        return self.arrays.sizes

    def __len__(self) -> int:
        return len(self.sizes)

    def __repr__(self) -> str:
        columns = list(self.arrays.buckets[0].rows)
        return f"Grouped({sum(n for _, n in self.arrays.size_counts)} clusters, columns={columns})"

    def table(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The numeric columns in the table's own row order, and the cluster of each row."""
        host, order = jax.device_get(self.arrays), self._get_metadata().order
        table_order = slice(None) if order is None else np.argsort(order)
        positions = _compute_row_slots(host.addresses, np.asarray(host.sizes))[table_order]
        columns = {name: x[positions] for name, x in _concatenate_columns(host.buckets).items()}
        return columns, np.repeat(np.arange(len(self)), host.sizes)[table_order]

    def batches(self, size: int, key: jax.Array) -> Iterator[Batch]:
        """One pass over the clusters, in random batches of nearly equal size, at most `size`.

        With its weights, a batch's total is an unbiased estimate of the whole total, and the mean
        over a pass equals it.
        """
        return self._iterate_batches(split_randomly(len(self), size, key))

    def _iterate_batches(self, parts: list[np.ndarray]) -> Iterator[Batch]:
        metadata, host = self._get_metadata(), jax.device_get(self.arrays)
        slots = _concatenate_columns(host.buckets)
        width, has_equal_sizes = choose_tile_width(host.sizes), host.sizes.min() == host.sizes.max()
        for indices in parts:
            sizes = host.sizes[indices]
            positions = _compute_row_slots(host.addresses[:, indices], sizes)
            # Rounded, so that batches share shapes.
            max_size = min(next_power_of_two(int(sizes.max())), int(host.sizes.max()))
            missing_rows = {name: rows[indices] for name, rows in metadata.missing_rows.items()}
            levels = metadata.levels[indices]
            data = build_grouped(
                {name: values[positions] for name, values in slots.items()},
                {name: values[indices] for name, values in host.cluster_columns.items()},
                sizes,
                [plan_batch_tiling(sizes, width, split=width < host.sizes.max())],
                metadata._replace(levels=levels, order=None, missing_rows=missing_rows),
                size_bound=None if has_equal_sizes else max_size,
            )
            data.arrays = replace(
                data.arrays, codings=host.codings, narrowed_columns=host.narrowed_columns
            )
            yield Batch(data, indices, np.full(len(indices), float(len(parts))))

    def _get_metadata(self) -> HostMetadata:
        if self.metadata is None:
            raise create_labels_error()
        return self.metadata


def create_labels_error() -> AttributeError:
    return AttributeError(
        "Labels do not pass through jit or other JAX transformations. "
        "Use the object that group() returned."
    )


def split_randomly(count: int, size: int, key: jax.Array) -> list[np.ndarray]:
    """Split the clusters at random into parts of nearly equal size, at most `size`."""
    if not isinstance(size, Integral) or size < 1:
        raise ValueError(f"The batch size must be a positive integer, not {size!r}.")
    generator = np.random.default_rng(np.asarray(jax.random.bits(key, (4,), np.uint32)))
    parts = np.array_split(generator.permutation(count), ceil_divide(count, size))
    # In random order, the slightly larger parts favour no position.
    return [np.sort(parts[i]) for i in generator.permutation(len(parts))]


def build_grouped(
    columns: dict[str, np.ndarray],
    cluster_columns: dict[str, np.ndarray],
    sizes: np.ndarray,
    tilings: Iterable[Tiling],
    metadata: HostMetadata,
    size_bound: int | None = None,
) -> Grouped:
    """Gather `columns` into the slots of `tilings`, and transfer them to the device."""
    buckets, slot_count = [], 0
    addresses = np.empty((3, len(sizes)), np.int32)
    for members, first_tile, rows, mask, owner in tilings:
        _, width, tiles = rows.shape
        chunk, lane = np.nonzero(members >= 0)
        origins = slot_count + chunk * width * tiles + first_tile[chunk, lane]
        addresses[:, members[chunk, lane]] = np.broadcast_arrays(origins, width, tiles)
        slot_count += rows.size
        source = rows if metadata.order is None else metadata.order[rows]
        tiled = {name: jax.device_put(values[source]) for name, values in columns.items()}
        # The sum of an empty lane is never read, so it needs no mask.
        is_valid = mask if owner is not None else mask | (members < 0)[:, None]
        is_padded = size_bound is not None or not is_valid.all()
        lanes, device_mask, owners = jax.device_put((members, mask if is_padded else None, owner))
        buckets.append(Bucket(lanes, tiled, device_mask, owners, (width, tiles)))

    if (codings := metadata.codings) is None:
        codings = describe_codings(metadata.categories, columns)
    label_columns = [x for x in codings if are_same_labels(metadata.categories[x], metadata.levels)]
    is_wide = {name: x.dtype.kind == "i" or x.dtype == np.float64 for name, x in columns.items()}
    narrowed_columns = frozenset(() if jax.enable_x64.value else filter(is_wide.get, columns))
    static_sizes = sizes if size_bound is None else np.full(len(sizes), size_bound)
    distinct, counts = np.unique(static_sizes, return_counts=True)
    arrays = DeviceArrays(
        tuple(buckets),
        jax.device_put(cluster_columns),
        jax.device_put(sizes.astype(np.int32)),
        jax.device_put(addresses),
        jax.device_put({name: rows >= 0 for name, rows in metadata.missing_rows.items()}),
        tuple(zip(distinct.tolist(), counts.tolist(), strict=True)),
        exact_sizes=size_bound is None,
        codings=hide_cluster_labels(codings, label_columns),
        narrowed_columns=narrowed_columns,
    )
    return Grouped(arrays, metadata._replace(codings=codings))


def concatenate_slots(buckets: Iterable[Bucket], column: str, numpy: ArrayModule) -> Array:
    """One column's slots from all buckets, as one array."""
    tiled = [bucket.rows[column] for bucket in buckets]
    flat = [values.reshape(math.prod(values.shape[:3]), *values.shape[3:]) for values in tiled]
    return numpy.concatenate(flat)


def _concatenate_columns(buckets: tuple[Bucket, ...]) -> dict[str, np.ndarray]:
    return {name: np.asarray(concatenate_slots(buckets, name, np)) for name in buckets[0].rows}


def _compute_row_slots(addresses: Array, sizes: np.ndarray) -> np.ndarray:
    """The indices in `concatenate_slots` of all rows of these clusters, in cluster order."""
    return compute_slot_indices(np.repeat(addresses, sizes, axis=1), enumerate_runs(sizes))


def compute_slot_indices[Index: (jax.Array, np.ndarray)](addresses: Index, row: Index) -> Index:
    """The index in `concatenate_slots` of a cluster's row number `row`."""
    origin, width, tiles = addresses
    return origin + row % width * tiles + row // width
