"""Chunks of one shape, with all that it takes to integrate them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from laplace_jax.aliases import PyTree
from laplace_jax.data.sharding import map_chunks
from laplace_jax.integrands.dense import copy_points
from laplace_jax.integrands.integrand import Box, IntegralBatch
from laplace_jax.integrands.latent_space import LatentSpace
from laplace_jax.integrands.layouts import Chunks, fill_empty_lanes
from laplace_jax.solvers.multistart import Modes, find_modes
from laplace_jax.solvers.newton import ModeSearchResult, Newton
from laplace_jax.solvers.starts import Multistart


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Partition:
    """Its methods take and return arrays of shape (chunks, ..., lanes).

    It holds no count of the integrals, so that problems of similar sizes share a program.
    """

    chunks: Chunks
    latents: LatentSpace
    solver: Newton
    input_status: jax.Array | None
    multiplicity: jax.Array | None
    mesh: Mesh | None = field(metadata={"static": True})

    def map_batches[Tree](self, function: Callable[..., Tree], *arrays: PyTree) -> Tree:
        """`function(batch, *arrays)` for each chunk."""
        chunks = self.chunks

        def evaluate_chunk(shared: PyTree, chunk: PyTree) -> Tree:
            (make_integrand, latents), (members, data, *own) = shared, chunk
            integrand, is_empty = make_integrand(data), members < 0 if chunks.is_divisible else None
            box, ids = latents.flatten_bounds(integrand.format), fill_empty_lanes(members)
            if box is not None and self.multiplicity is not None:
                # Latents of weight zero are placeholders, whose mode is at zero.
                box = Box(*map(jnp.where, [self.multiplicity > 0] * 2, box, (-jnp.inf, jnp.inf)))
            batch = IntegralBatch(integrand, ids, box, is_empty, multiplicity=self.multiplicity)
            return function(batch, *own)

        shared = chunks.make_integrand, self.latents
        return map_chunks(evaluate_chunk, shared, (chunks.members, chunks.data, *arrays), self.mesh)

    def find_modes(
        self, warm_start: jax.Array | None, multistart: Multistart | None = None
    ) -> Modes:
        partition, warm_start = jax.lax.stop_gradient((self, warm_start))

        def search(
            batch: IntegralBatch, warm_start: jax.Array | None, limits: jax.Array | None
        ) -> Modes:
            initial = partition.latents.flatten_initial(batch.format)
            starts = multistart and replace(multistart, limits=limits)
            found, secondary = find_modes(batch, partition.solver, initial, warm_start, starts)
            if partition.input_status is not None:
                status = partition.input_status[batch.ids]
                found = found._replace(status=jnp.where(status > 0, status, found.status))
            return Modes(found, secondary)

        return partition.map_batches(search, warm_start, multistart and multistart.limits)


def exclude_unused_lanes(
    batch: IntegralBatch, found: ModeSearchResult, has_zero_weight: jax.Array | None
) -> tuple[IntegralBatch, ModeSearchResult]:
    """Keep empty lanes, and failed ones of weight zero, from making a shared gradient NaN."""
    if has_zero_weight is None:
        if batch.is_empty is None:
            return batch, found
        # The data in an empty lane is valid at the mode of lane 0.
        return batch, found._replace(point=copy_points(found.point, 0, batch.is_empty))
    is_excluded = has_zero_weight & ~found.ok
    is_excluded |= False if batch.is_empty is None else batch.is_empty
    box = jax.tree.map(lambda side: jnp.broadcast_to(side, found.point.x.shape), batch.box)
    integrand, (point, box) = batch.integrand.exclude_lanes(is_excluded, (found.point, box))
    batch = batch._replace(integrand=integrand, box=box, is_empty=is_excluded)
    return batch, found._replace(point=point)
