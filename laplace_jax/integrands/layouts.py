"""Traced functions with the data that they read, and the division of that data into chunks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from laplace_jax.aliases import Array, ArrayModule, PyTree
from laplace_jax.data.grouped import Bucket, compute_slot_indices, concatenate_slots
from laplace_jax.data.tiling import count_chunks
from laplace_jax.integrands.dense import MappedFunction
from laplace_jax.integrands.integrand import Integrand
from laplace_jax.integrands.row_sum import RowSum
from laplace_jax.tracing.device import get_working_set_size
from laplace_jax.tracing.function import TracedFunction
from laplace_jax.tracing.shapes import ceil_divide, round_up_size


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Chunks:
    """Chunks of one shape, which are evaluated in turn."""

    members: Array
    """(chunks, lanes): the integral in each lane, or -1. Lane 0 is never empty."""
    data: PyTree
    """Its leaves have a leading axis for the chunk."""
    make_integrand: Callable[[PyTree], Integrand]
    """A `Partial` that takes one chunk's part of `data`."""
    is_divisible: bool = field(default=True, metadata={"static": True})
    """If false, there is one chunk, which holds all the integrals in order."""

    def select(self, index: slice | Array) -> Self:
        members, data = jax.tree.map(lambda leaf: leaf[index], (self.members, self.data))
        return replace(self, members=members, data=data)

    def gather_to_lanes(self, values: Array, xp: ArrayModule = jnp) -> Array:
        """From the whole problem's per-block values or vector to (chunks, ..., lanes)."""
        if not self.is_divisible:
            return values[None]
        return xp.moveaxis(values[..., fill_empty_lanes(self.members, xp)], -2, 0)

    def gather_weights(self, weights: Array, xp: ArrayModule = jnp) -> jax.Array:
        return xp.where(self.members >= 0, self.gather_to_lanes(weights, xp), 0)


class Layout(ABC):
    """A pytree, so that it can be an argument of a jitted function."""

    is_divisible: ClassVar[bool] = True

    @abstractmethod
    def make_chunks(self, xp: ArrayModule = jnp) -> list[Chunks]: ...


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SingleChunk(Layout):
    """An integrand that already covers all the integrals."""

    integrand: Integrand
    count: int = field(metadata={"static": True})
    is_divisible: ClassVar[bool] = False

    def make_chunks(self, xp: ArrayModule = jnp) -> list[Chunks]:
        make_integrand = Partial(_get_integrand, self.integrand)
        return [Chunks(xp.arange(self.count)[None], None, make_integrand, is_divisible=False)]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GroupedRows(Layout):
    """A row model on grouped data, which is already in chunks."""

    log_lik: TracedFunction
    log_prior: TracedFunction
    buckets: list[Bucket]
    cluster_columns: list[jax.Array]

    def make_chunks(self, xp: ArrayModule = jnp) -> list[Chunks]:
        make_integrand, result = Partial(_sum_tiled_rows, self.log_lik, self.log_prior), []
        for bucket in self.buckets:
            columns = [x[fill_empty_lanes(bucket.members, xp)] for x in self.cluster_columns]
            result.append(Chunks(bucket.members, (bucket, columns), make_integrand))
        return result


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StackedRows(Layout):
    """A row model on arrays of shape (clusters, rows, ...)."""

    log_lik: TracedFunction
    log_prior: TracedFunction
    rows: list[jax.Array]
    cluster_columns: list[jax.Array]
    shape: tuple[int, int] = field(metadata={"static": True})

    def make_chunks(self, xp: ArrayModule = jnp) -> list[Chunks]:
        count, row_count = self.shape
        members = _assign_lanes(xp.arange(count), self.log_lik, xp, row_count)
        rows, columns = _split_stacked((self.rows, self.cluster_columns), members, xp)
        data = Bucket(members, rows, None, None, (row_count, members.shape[1])), columns
        return [Chunks(members, data, Partial(_sum_stacked_rows, self.log_lik, self.log_prior))]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StackedClusters(Layout):
    """A whole-cluster function on arrays whose leading axis is the cluster."""

    log_f: TracedFunction
    data: list[jax.Array]
    count: int = field(metadata={"static": True})

    def make_chunks(self, xp: ArrayModule = jnp) -> list[Chunks]:
        members = _assign_lanes(xp.arange(self.count), self.log_f, xp)
        data = _split_stacked(self.data, members, xp)
        return [Chunks(members, data, Partial(MappedFunction, self.log_f))]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GroupedClusters(Layout):
    """A whole-cluster function on grouped data, traced once for each length of its columns."""

    functions: list[TracedFunction]
    buckets: tuple[Bucket, ...]
    cluster_columns: dict[str, jax.Array]
    sizes: jax.Array
    addresses: jax.Array
    length_counts: tuple[tuple[int, int], ...] = field(metadata={"static": True})

    def make_chunks(self, xp: ArrayModule = jnp) -> list[Chunks]:
        by_size, offset, result = xp.argsort(self.sizes, stable=True), 0, []
        slots = {name: concatenate_slots(self.buckets, name, xp) for name in self.buckets[0].rows}
        for log_f, (length, count) in zip(self.functions, self.length_counts, strict=True):
            members = _assign_lanes(by_size[offset : offset + count], log_f, xp)
            offset += count
            clusters = fill_empty_lanes(members, xp)
            row, size = xp.arange(length)[None, None], self.sizes[clusters][..., None]
            index = compute_slot_indices(
                self.addresses[:, clusters, None], xp.minimum(row, size - 1)
            )
            columns = {name: values[index] for name, values in slots.items()}
            columns |= {name: values[clusters] for name, values in self.cluster_columns.items()}
            data = log_f.select_inputs((columns, row < size))
            result.append(Chunks(members, data, Partial(MappedFunction, log_f)))
        return result


def fill_empty_lanes(members: Array, xp: ArrayModule = jnp) -> jax.Array:
    """The integral whose data each lane holds: an empty lane repeats lane 0."""
    return xp.where(members >= 0, members, members[..., :1])


def _get_integrand(integrand: Integrand, _: None) -> Integrand:
    return integrand


type _RowChunk = tuple[Bucket, list[jax.Array]]


def _sum_tiled_rows(log_lik: TracedFunction, log_prior: TracedFunction, data: _RowChunk) -> RowSum:
    return RowSum(log_lik, MappedFunction(log_prior, data[1]), data[0])


def _sum_stacked_rows(log_lik: TracedFunction, prior: TracedFunction, data: _RowChunk) -> RowSum:
    tiles = replace(data[0], rows=[column.swapaxes(0, 1) for column in data[0].rows])
    return _sum_tiled_rows(log_lik, prior, (tiles, data[1]))


def _assign_lanes(
    clusters: Array, function: TracedFunction, xp: ArrayModule, row_count: int = 1
) -> jax.Array:
    """The members of equal chunks whose size suits the device."""
    count = len(clusters)
    size = max(function.max_array_size * row_count, function.latents.dimension**2 // 16, 4)
    lane_count = ceil_divide(count, count_chunks(count, max(1, get_working_set_size() // size)))
    # Rounding would force a copy of arrays that already divide evenly.
    lane_count = round_up_size(lane_count) if count % lane_count else lane_count
    return xp.pad(clusters, (0, -count % lane_count), constant_values=-1).reshape(-1, lane_count)


def _split_stacked[Tree](data: Tree, members: Array, xp: ArrayModule) -> Tree:
    def split_leaf(leaf: Array) -> Array:
        if len(leaf) == members.size:
            return leaf.reshape(*members.shape, *leaf.shape[1:])
        return leaf[fill_empty_lanes(members, xp)]

    return jax.tree.map(split_leaf, data)
