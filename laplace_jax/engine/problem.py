"""`Problem`: a model at its parameters, on its data."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from laplace_jax.aliases import Array, ArrayModule, PyTree
from laplace_jax.engine.partition import Partition
from laplace_jax.integrands.latent_space import LatentSpace
from laplace_jax.integrands.layouts import Chunks, Layout
from laplace_jax.linalg.format import HessianFormat
from laplace_jax.methods.method import Method, check_method
from laplace_jax.methods.outcome import mask_with_nan
from laplace_jax.solvers.newton import Newton
from laplace_jax.solvers.status import Status, select_first_failure
from laplace_jax.tracing.function import find_functions
from laplace_jax.tracing.latents import LatentSpec

MAX_PADDED_SIZE = 10**8


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    """`count` independent integrals: one, a cluster each, or a block of several factors each.

    It is a pytree, whose leaves are the parameters, the data and all that the model closes over.
    """

    layout: Layout
    """The integrand, which decides how the Hessian's entries are found."""
    format: HessianFormat
    """How the Hessian is stored and factorised."""
    latents: LatentSpace
    solver: Newton
    count: int = field(metadata={"static": True})
    columns: frozenset[str] = field(default=frozenset(), metadata={"static": True})
    """What the model reads: the names of a table's columns, or the paths of stacked arrays."""
    mesh: Mesh | None = field(default=None, metadata={"static": True})
    warm_start: PyTree = None
    input_status: jax.Array | None = None
    """For each integral, a `Status` for a fault in its data that could not be raised."""
    multiplicity: jax.Array | None = None
    """See `IntegralBatch`."""

    @property
    def is_divisible(self) -> bool:
        """Whether the integrals can be evaluated in separate chunks."""
        return self.layout.is_divisible

    @property
    def is_quadratic(self) -> bool:
        return all(function.is_quadratic for function in find_functions(self))

    def get_mode_shapes(self) -> PyTree:
        counts = self.format.count_levels(self.count)
        return self.latents.wrap_factors(
            list(map(LatentSpec.make_abstract, self.latents.specs, counts))
        )

    def check_method(self, method: Method) -> None:
        dimension = self.format.dimension
        check_method(method).check_dimension(dimension)
        if method.count_points(dimension) <= 1 and method.radius is None:
            return
        if self.multiplicity is not None:
            raise ValueError(
                f"With both weights and integrated parameters, method={method} is not available, "
                "since it would place the same points in all copies of a cluster. Use Laplace()."
            )
        self.check_padded_size(str(method), 2 if self.latents.bounds else 1)

    def check_padded_size(self, operation: str, ndim: int) -> None:
        """For an operation that forms a padded vector or matrix for all the integrals at once."""
        size = self.format.dimension**ndim * self.count
        if size > MAX_PADDED_SIZE and not self.is_divisible:
            raise ValueError(
                f"{operation} pads each of {self.count:,} blocks to {self.format.dimension:,} "
                f"latent variables, which takes {size:,} numbers. The limit is {MAX_PADDED_SIZE:,}."
            )

    def estimate_work(self, point_count: int) -> float:
        """Roughly the array elements that an evaluation at this many points in each lane takes."""
        functions, data_size = find_functions(self), max(map(np.size, jax.tree.leaves(self)))
        size = max(data_size, self.count * max(function.work for function in functions))
        return size * max(point_count, *(function.latents.dimension for function in functions))

    def make_partitions(self, xp: ArrayModule = jnp) -> list[Partition]:
        """One for each shape of chunk."""
        settings = self.latents, self.solver, self.input_status, self.multiplicity
        mesh = self.mesh if self.is_divisible else None
        return [Partition(chunks, *settings, mesh) for chunks in self.layout.make_chunks(xp)]

    def restore_order[Tree](
        self, chunks: Sequence[Chunks], results: Sequence[Tree], xp: ArrayModule = jnp
    ) -> Tree:
        """Join the results of these chunks, with a lane for each integral."""
        if not self.is_divisible:
            return jax.tree.map(lambda leaf: leaf[0], results[0])
        # Empty lanes are -1, which is the extra last entry.
        ids = xp.concatenate([part.members.ravel() for part in chunks])
        lanes = xp.zeros(self.count + 1, int)
        if xp is np:
            lanes[ids] = np.arange(len(ids))
        else:
            lanes = lanes.at[ids].set(jnp.arange(len(ids)))

        def join(*parts: Array) -> Array:
            flat = [xp.moveaxis(part, 0, -2).reshape(*part.shape[1:-1], -1) for part in parts]
            return xp.concatenate(flat, axis=-1)[..., lanes[:-1]]

        return jax.tree.map(join, *results)

    def unflatten_modes(self, vector: jax.Array, is_valid: jax.Array) -> PyTree:
        masked = mask_with_nan(self.format.broadcast_from_blocks(is_valid), vector)
        return self.latents.unflatten(self.format, masked)

    def compute_covariances(self, hessian: jax.Array, is_valid: jax.Array) -> PyTree:
        """Each level's part of H⁻¹, with the level first."""
        format = self.format
        blocks = format.get_diagonal_blocks(format.factorize(hessian).compute_selected_inverse())
        masked = map(mask_with_nan, format.broadcast_to_levels(is_valid), blocks)
        return self.latents.wrap_factors([jnp.moveaxis(block, -1, 0) for block in masked])

    def mark_invalid(self, is_invalid: jax.Array, status: Status) -> Self:
        """A status that is already set takes precedence."""
        previous = (
            jnp.zeros(self.count, jnp.int32) if self.input_status is None else self.input_status
        )
        return replace(self, input_status=select_first_failure(previous, (is_invalid, status)))
