"""Gathers and sums along the last axis, by indices that are known to be in range."""

import jax
import jax.numpy as jnp

from laplace_jax.aliases import Array


def gather(values: Array, index: Array) -> jax.Array:
    if values.shape[-1] == 1:
        column = jnp.expand_dims(values[..., 0], range(-index.ndim, 0))
        return jnp.broadcast_to(column, values.shape[:-1] + index.shape)
    selected = jnp.asarray(values).at[..., index]
    return selected.get(mode="promise_in_bounds", wrap_negative_indices=False)


def segment_sum(values: jax.Array, index: Array, count: int) -> jax.Array:
    """The sums over the entries that have each index below `count`."""
    if count == 1:
        return values.sum(axis=range(-index.ndim, 0))[..., None]
    zero = jnp.zeros((*values.shape[: -index.ndim], count), values.dtype)
    return zero.at[..., index].add(values, mode="promise_in_bounds", wrap_negative_indices=False)
