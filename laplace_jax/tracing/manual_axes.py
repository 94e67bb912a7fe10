"""Inside `jax.shard_map`, an array's type lists the mesh axes over which it varies.

Loop carries and the branches of a `cond` must agree in these, and JAX does not cast them itself.
"""

from collections.abc import Callable

import jax


def get_varying_axes(tree: object) -> frozenset[str]:
    tracers = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.core.Tracer))
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in tracers))


def compute_if_any[Tree](
    mask: jax.Array, compute: Callable[[], Tree], otherwise: Callable[[], Tree]
) -> Tree:
    """`compute()`, or the cheaper `otherwise()` if no entry of `mask` is true. Then they are equal.

    Under `vmap`, a `cond` with a varying predicate would change the types of invariant operands.
    """
    return compute() if get_varying_axes(mask) else jax.lax.cond(mask.any(), compute, otherwise)


def cast_to_varying[Tree](tree: Tree, axes: frozenset[str]) -> Tree:
    """Make each leaf of the pytree vary over at least these axes."""

    def cast_leaf(leaf: jax.Array) -> jax.Array:
        missing_axes = tuple(sorted(axes - get_varying_axes(leaf)))
        return jax.lax.pcast(leaf, missing_axes, to="varying") if missing_axes else leaf

    return jax.tree.map(cast_leaf, tree) if axes else tree
