"""The map between a user's latent pytree and a flat vector, and their bounds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from laplace_jax.aliases import PyTree
from laplace_jax.tracing.manual_axes import get_varying_axes
from laplace_jax.tracing.scalars import MAX_SCALARS, make_unpacked

MAX_LATENT_COUNT = 10_000
"""For one dense Hessian, which then takes 800 MB. The solver holds several."""

type Bounds = tuple[list[ArrayLike], list[ArrayLike]]
"""Lower and upper bounds, each with one entry for each leaf of the latents."""
type Coordinates = tuple[jax.Array, ...] | jax.Array
"""A flat latent vector: separate scalars when it is short, otherwise one array."""


def to_coordinates(x: jax.Array) -> Coordinates:
    return tuple(x) if len(x) <= MAX_SCALARS else x


@dataclass(frozen=True)
class LatentSpec:
    """The structure, shapes and working dtype of the latent variables of one integral."""

    structure: "jax.tree_util.PyTreeDef"
    shapes: tuple[tuple[int, ...], ...]
    dtype: np.dtype
    varying_axes: frozenset[str] = frozenset()
    """The axes of the caller's `jax.shard_map` over which the integral varies."""

    @property
    def dimension(self) -> int:
        return sum(map(math.prod, self.shapes))

    def make_abstract(self, *leading: int) -> PyTree:
        leaves = [jax.ShapeDtypeStruct((*leading, *shape), self.dtype) for shape in self.shapes]
        return jax.tree.unflatten(self.structure, leaves)

    def flatten(self, tree: PyTree) -> jax.Array:
        """The flat vector of a pytree whose leaves broadcast to the latents' shapes."""
        leaves = zip(jax.tree.leaves(tree), self.shapes, strict=True)
        return jnp.concatenate(
            [
                jnp.broadcast_to(jnp.asarray(leaf, self.dtype), shape).ravel()
                for leaf, shape in leaves
            ]
        )

    def unflatten(self, x: jax.Array) -> PyTree:
        return jax.tree.unflatten(self.structure, self.split_leaves(x))

    def split_leaves(self, x: Coordinates) -> list[PyTree]:
        """The leaves as `replay_tuned` takes them, unpacked if the coordinates are."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes])
        leaves: list[PyTree] = []
        for shape, end in zip(self.shapes, ends, strict=True):
            part = x[end - math.prod(shape) : end]
            if not isinstance(part, tuple):
                leaves.append(part.reshape(shape))
            else:
                leaves.append(make_unpacked(part, shape) if part else jnp.zeros(shape, self.dtype))
        return leaves

    def check_bounds(self, bounds: object) -> Bounds | None:
        if bounds is None:
            return None
        if not isinstance(bounds, Sequence) or len(bounds) != 2:
            raise ValueError(f"bounds must be a pair (lower, upper), not {bounds!r}.")
        lower, upper = self._expand_bound(bounds[0], -np.inf), self._expand_bound(bounds[1], np.inf)
        for low, high in zip(lower, upper, strict=True):
            is_concrete = not any(isinstance(side, jax.core.Tracer) for side in (low, high))
            if is_concrete and not np.all(np.asarray(low) < np.asarray(high)):
                raise ValueError(
                    f"A lower bound must be below its upper bound, but they are {low} and {high}."
                )
        return lower, upper

    def _expand_bound(self, side: PyTree, unbounded: float) -> list[ArrayLike]:
        given: list[PyTree]
        if side is None or isinstance(side, int | float | np.generic | np.ndarray | jax.Array):
            given = [side] * len(self.shapes)
        else:
            try:
                given = self.structure.flatten_up_to(side)
            except (TypeError, ValueError) as error:
                raise ValueError(
                    "A bound must be one number, None, or a pytree with the structure of the "
                    f"latent variables, {self.structure}."
                ) from error
        leaves = [unbounded if leaf is None else leaf for leaf in given]
        leaves = [np.asarray(leaf) if isinstance(leaf, Sequence) else leaf for leaf in leaves]
        for leaf, shape in zip(leaves, self.shapes, strict=True):
            if np.shape(leaf) not in {(), shape}:
                raise ValueError(
                    f"A bound of shape {np.shape(leaf)} does not fit latents of shape {shape}."
                )
        return leaves


def is_numeric(leaf: object) -> bool:
    """Whether JAX can take this leaf as an argument."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, int | float | complex | jax.Array | jax.ShapeDtypeStruct)


def describe_latents(start: PyTree, inputs: PyTree) -> LatentSpec:
    """The working dtype is the widest float among the start and the other inputs."""
    leaves, structure = jax.tree.flatten(start)
    for leaf in leaves:
        if not is_numeric(leaf) or np.iscomplexobj(leaf):
            raise TypeError(
                "The starting value of the latent variables must be a real number, an array or a "
                f"pytree of them, but it holds a {type(leaf).__name__}."
            )
    floats = [
        leaf
        for leaf in leaves + jax.tree.leaves(inputs)
        if is_numeric(leaf) and hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)
    ]
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.promote_types(jnp.result_type(float, *floats), jnp.float32)
    axes = get_varying_axes((start, inputs))
    latents = LatentSpec(structure, tuple(map(np.shape, leaves)), np.dtype(dtype), axes)
    if latents.dimension == 0:
        raise ValueError("There is nothing to integrate over: the starting value is empty.")
    if latents.dimension > MAX_LATENT_COUNT:
        raise ValueError(
            f"One integral has {latents.dimension:,} latent variables, and the limit for its dense "
            f"Hessian is {MAX_LATENT_COUNT:,}. Split them into independent clusters, or into "
            "factors with group(table, by=[...])."
        )
    return latents
