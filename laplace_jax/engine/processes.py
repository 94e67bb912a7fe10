"""Sums over the processes of a `jax.distributed` job, each of which holds its own clusters."""

from collections.abc import Iterable
from functools import reduce
from zlib import crc32

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.extend.core import Primitive
from jax.flatten_util import ravel_pytree
from jax.interpreters import ad, batching
from jax.sharding import Mesh

from laplace_jax.aliases import Array, PyTree
from laplace_jax.data.grouped import Grouped
from laplace_jax.engine.problem import Problem


def spans_processes(mesh: Mesh | None) -> bool:
    count = 1 if mesh is None else len({device.process_index for device in mesh.devices.flat})
    if count not in (1, jax.process_count()):
        raise ValueError(
            f"mesh covers {count} of {jax.process_count()} processes. It needs one or all."
        )
    return count > 1


def check_process_data(problem: Problem, data: PyTree) -> None:
    """Refuse data whose sum over the processes would be wrong."""
    if not problem.is_divisible:
        raise ValueError(
            "Processes must hold independent clusters, which several factors and REML lack. Use a "
            "mesh of one process's devices."
        )
    metadata = data.metadata if isinstance(data, Grouped) else None
    categories = {} if metadata is None else metadata.categories
    labels = [categories[name].tolist() for name in sorted(problem.columns) if name in categories]
    if _count_distinct([repr(labels).encode()]) > 1:
        raise ValueError(
            "The processes have different categories in a text column, so its codes disagree. "
            "Make it a categorical column with the same levels in each."
        )
    arrays = [np.asarray(x) for x in jax.tree.leaves(data) if not isinstance(x, jax.core.Tracer)]
    arrays += [] if metadata is None else [metadata.levels.astype(str)]
    # The first few entries nearly always differ.
    contents = ((x.flat[:length].tobytes() for x in arrays) for length in (1000, None))
    if arrays and all(_count_distinct(content) < jax.process_count() for content in contents):
        raise ValueError("Two processes hold the same clusters. Each must load only its own.")


def _count_distinct(content: Iterable[bytes]) -> int:
    digests = np.zeros(jax.process_count(), np.uint32)
    digests[jax.process_index()] = reduce(lambda digest, part: crc32(part, digest), content, 0)
    # Through the primitive, the exchange also works under `grad`.
    return len(np.unique(sum_over_processes(digests)))


def fold_in_process_index[Tree](method: Tree) -> Tree:
    """Clusters are numbered within each process, so one key would repeat the same draws."""
    return jax.tree.map(lambda key: jax.random.fold_in(key, jax.process_index()), method)


def all_reduce_sum(values: Array) -> np.ndarray:
    """Every process gets the same sum, to the bit, and so takes the same decisions."""
    return np.sum(process_allgather(np.asarray(values)), axis=0)


def sum_over_processes(value: Array) -> jax.Array:
    """`all_reduce_sum`, differentiable in what went through `mark_replicated`."""
    return _exchange_p.bind(value, is_sum=True)


def mark_replicated[Tree](tree: Tree) -> Tree:
    """For values that are equal in every process, so that their gradient is a sum over them all."""
    leaves, structure = jax.tree.flatten(tree)
    tracers = {
        i: leaf
        for i, leaf in enumerate(leaves)
        if isinstance(leaf, jax.core.Tracer) and jnp.issubdtype(leaf.dtype, jnp.floating)
    }
    # One exchange for all, even if some process's clusters read only a part.
    flat, unravel = ravel_pytree(tracers)
    marked = unravel(_exchange_p.bind(flat, is_sum=False))
    return jax.tree.unflatten(structure, (dict(enumerate(leaves)) | marked).values())


# The sum and the identity are each other's transposes.
_exchange_p = Primitive("laplace_jax_exchange")
_exchange_p.def_impl(lambda x, is_sum: jnp.asarray(all_reduce_sum(x)) if is_sum else x)
_exchange_p.def_abstract_eval(lambda x, is_sum: x)
ad.deflinear2(
    _exchange_p, lambda cotangent, _, is_sum: [_exchange_p.bind(cotangent, is_sum=not is_sum)]
)
batching.defvectorized(_exchange_p)
