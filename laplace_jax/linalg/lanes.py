"""Algebra on small vectors and matrices whose last axis is the lane."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from laplace_jax.tracing.scalars import MAX_SCALARS

type _Operation = Callable[..., jax.Array]


def _reduce_rows(combine: _Operation, reduce: _Operation, array: jax.Array) -> jax.Array:
    # Unrolled, a short reduction fuses with its neighbours.
    if len(array) <= MAX_SCALARS:
        return functools.reduce(combine, list(array))
    return reduce(array, axis=0)


sum_rows = functools.partial(_reduce_rows, jnp.add, jnp.sum)
max_rows = functools.partial(_reduce_rows, jnp.maximum, jnp.max)


def multiply_vector(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    return multiply_matrices(matrix, vector[:, None])[:, 0]


def multiply_matrices(left: jax.Array, right: jax.Array) -> jax.Array:
    if len(right) <= MAX_SCALARS:
        return sum_rows(left.swapaxes(0, 1)[:, :, None] * right[:, None])
    return jnp.einsum("ijl,jkl->ikl", left, right, precision="highest")


def get_diagonal(matrix: jax.Array) -> jax.Array:
    if len(matrix) <= MAX_SCALARS:
        return jnp.stack([matrix[i, i] for i in range(len(matrix))])
    return jnp.diagonal(matrix).T


def set_diagonal(matrix: jax.Array, diagonal: jax.Array) -> jax.Array:
    return jnp.where(jnp.eye(len(matrix), dtype=bool)[..., None], diagonal[None], matrix)
