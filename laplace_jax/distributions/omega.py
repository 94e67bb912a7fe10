"""Convert the return value of a model's `omega` to the covariance matrix of the flat latents."""

from collections import OrderedDict
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from jax.typing import ArrayLike, DTypeLike


def has_unsorted_keys(latent: object) -> bool:
    """Whether JAX, which sorts the keys of a dict, flattens `latent` in another order."""

    def is_unsorted(node: object) -> bool:
        keys = list(node) if isinstance(node, dict) and not isinstance(node, OrderedDict) else []
        return keys != sorted(keys)

    return any(map(is_unsorted, jax.tree.leaves(latent, is_leaf=is_unsorted)))


def get_zero_variance(dtype: DTypeLike) -> float:
    """The variance that replaces zero: its effect on the likelihood is below rounding."""
    return float(jnp.finfo(dtype).eps) ** 2


def build_covariance(omega: object, latent: object, is_reordered: bool) -> jax.Array:
    """The covariance of `latent`'s entries, in the order of `jax.tree.leaves`.

    Args:
        omega: One variance, a vector of them, a matrix, or a pytree like `latent` with one of
            those for each leaf.
        latent: A value of the latents.
        is_reordered: Whether the user wrote their keys in another order than the sorted one.
    """
    leaves = jax.tree.leaves(latent)
    if (parts := _split_by_leaf(omega, latent)) is not None:
        matrix = block_diag(*map(_to_matrix, parts, map(np.shape, leaves)))
    else:
        variances = jnp.asarray(omega)
        matrix = _to_matrix(variances, (sum(map(np.size, leaves)),))
        if is_reordered and variances.ndim:
            raise ValueError(
                f"omega returns an array of shape {variances.shape}, whose order is ambiguous: JAX "
                "sorts the keys of latent, and they were written in another order. Return a dict "
                "of variances with the same keys, or write latent and omega in sorted order."
            )
    # A latent with zero variance has no density. With a negligible one, every method integrates
    # it out exactly, and its mode and conditional variance are zero to within rounding.
    is_zero = jnp.eye(len(matrix), dtype=bool) & (matrix == 0)
    return jnp.where(is_zero, get_zero_variance(matrix.dtype), matrix)


def _split_by_leaf(omega: object, latent: object) -> list[ArrayLike] | None:
    """The part of `omega` for each leaf of `latent`, or None if `omega` is one array."""
    structure = jax.tree.structure(latent)
    if isinstance(omega, jax.Array | np.ndarray | np.number | float | int):
        return [omega] if jax.tree_util.treedef_is_leaf(structure) else None
    # A list or tuple of numbers or of rows is an array, unless it mirrors the latents.
    nodes = jax.tree.leaves(omega, is_leaf=lambda node: isinstance(node, Mapping))
    is_array_like = type(omega) in (list, tuple) and not any(isinstance(x, Mapping) for x in nodes)
    try:
        parts = [jnp.asarray(part) for part in structure.flatten_up_to(omega)]  # type: ignore[attr-defined]
    except (TypeError, ValueError) as error:
        if is_array_like:
            return None
        raise ValueError(
            f"omega must return an array or a pytree like latent, {structure}, but it returned "
            f"{jax.tree.structure(omega)}."
        ) from error
    shapes = zip(parts, map(np.shape, jax.tree.leaves(latent)), strict=True)
    is_compatible = all(part.shape in _get_allowed_shapes(shape) for part, shape in shapes)
    return list(parts) if is_compatible or not is_array_like else None


def _get_allowed_shapes(latent_shape: tuple[int, ...]) -> set[tuple[int, ...]]:
    size = int(np.prod(latent_shape))
    return {(), (size,), (size, size), latent_shape}


def _to_matrix(omega: ArrayLike, latent_shape: tuple[int, ...]) -> jax.Array:
    values, size = jnp.asarray(omega) * 1.0, int(np.prod(latent_shape))
    if values.shape not in _get_allowed_shapes(latent_shape):
        raise ValueError(
            f"omega must return the covariance of {size} latents, not shape {values.shape}."
        )
    if values.shape == (size, size):
        return values
    return jnp.diag(jnp.broadcast_to(values.ravel(), (size,)))
