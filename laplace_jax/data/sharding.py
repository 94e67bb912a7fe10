"""Shard chunks over the devices of a mesh."""

import operator
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from laplace_jax.aliases import PyTree


def get_local_mesh(mesh: object) -> Mesh | None:
    """This process's part of the mesh, with its sharding left out of the arrays' types."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must come from jax.make_mesh, but it is {mesh!r}.")
    local = mesh.local_mesh
    return Mesh(local.devices, local.axis_names, (AxisType.Auto,) * len(local.axis_names))


def use_mesh(mesh: Mesh | None) -> AbstractContextManager[object]:
    """Override a caller's `jax.set_mesh`, whose axes may be explicit."""
    return nullcontext() if mesh is None else jax.sharding.use_abstract_mesh(mesh.abstract_mesh)


def remove_sharding_types[Tree](tree: Tree, mesh: Mesh | None) -> Tree:
    """Arrays stay on their devices, but lose the sharding in their types."""
    if mesh is None:
        return tree

    def convert(leaf: object) -> object:
        if not isinstance(leaf, jax.Array) or not jax.typeof(leaf).sharding.mesh.explicit_axes:
            return leaf
        if isinstance(leaf, jax.core.Tracer):
            return jax.sharding.reshard(leaf, NamedSharding(mesh.abstract_mesh, PartitionSpec()))
        return jax.device_put(leaf, NamedSharding(mesh, jax.typeof(leaf).sharding.spec))

    # Grouped data would lose its labels in a copy.
    leaves, structure = jax.tree.flatten(tree)
    converted = list(map(convert, leaves))
    return (
        tree
        if all(map(operator.is_, leaves, converted))
        else jax.tree.unflatten(structure, converted)
    )


def restore_sharding_types[Tree](tree: Tree, mesh: Mesh | None) -> Tree:
    """Results with the types that the caller's `jax.set_mesh`, if there is one, requires."""
    if mesh is None or not jax.sharding.get_abstract_mesh().explicit_axes:
        return tree
    return jax.sharding.reshard(tree, PartitionSpec())


def map_chunks[Shared, Tree](
    function: Callable[[Shared, PyTree], Tree], shared: Shared, chunks: PyTree, mesh: Mesh | None
) -> Tree:
    """`function(shared, chunk)` for each chunk. Each device runs a loop of its own.

    All that is differentiated must be an argument, or its type could name the wrong mesh.
    """
    count = len(jax.tree.leaves(chunks)[0])

    def run_loop(shared: Shared, chunks: PyTree) -> Tree:
        return jax.lax.map(partial(function, shared), chunks)

    if mesh is None and count == 1:
        # Tracing and differentiating a loop takes a large part of a small job's first call.
        result = function(shared, jax.tree.map(lambda leaf: leaf[0], chunks))
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], result)
    if mesh is None:
        return run_loop(shared, chunks)
    spec, padding = PartitionSpec(mesh.axis_names), -count % mesh.size
    padded = jax.tree.map(lambda leaf: jnp.concatenate([leaf, *[leaf[-1:]] * padding]), chunks)
    specs = PartitionSpec(), spec
    mapped = jax.shard_map(run_loop, mesh=mesh, in_specs=specs, out_specs=spec, check_vma=False)
    return jax.tree.map(lambda leaf: leaf[:count], mapped(shared, padded))
