"""The dense format: a vector is (q, lanes), a Hessian is (q, q, lanes), and each lane is a block.

The last coordinate is eliminated first, so that L⁻ᵀ is the lower Cholesky factor of H⁻¹.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax.linalg import cholesky, triangular_solve

from laplace_jax.aliases import Array
from laplace_jax.linalg import lanes
from laplace_jax.linalg.format import HessianFormat, is_valid_pivot
from laplace_jax.tracing.compilation import TunedJit
from laplace_jax.tracing.scalars import MAX_SCALARS

_MAX_VECTORIZED_SIZE = 16


@jax.tree_util.register_static
@dataclass(frozen=True)
class DenseFormat(HessianFormat):
    sizes: tuple[int]

    @property
    def dimension(self) -> int:
        return self.sizes[0]

    max_dense_size = dimension

    def factorize(
        self, hessian: jax.Array, diagonal: jax.Array | None = None
    ) -> "DenseFactorization":
        return factorize_dense(hessian, diagonal)

    def count_levels(self, block_count: int) -> list[int]:
        return [block_count]

    def get_vector_shape(self, block_count: int) -> tuple[int, int]:
        return self.dimension, block_count

    def create_zero_hessian(self, vector: jax.Array) -> jax.Array:
        return jnp.zeros((len(vector), *vector.shape), vector.dtype)

    def get_diagonal_blocks(self, hessian: jax.Array) -> list[jax.Array]:
        return [hessian]

    def to_dense(self, hessian: jax.Array) -> jax.Array:
        return hessian

    def compute_joint_covariances(self, hessian: Array, levels: Sequence[np.ndarray]) -> np.ndarray:
        return np.moveaxis(np.asarray(invert_hessian(hessian.size, self, hessian)), -1, 0)[*levels]

    def split_vector[A: (jax.Array, np.ndarray)](self, vector: A) -> list[A]:
        return [vector]

    def join_vector(self, parts: Sequence[Array]) -> jax.Array:
        return jnp.asarray(parts[0])

    def pad_vector(self, vector: jax.Array, fill: float = 0) -> jax.Array:
        return vector

    def unpad_vector(self, padded: jax.Array) -> jax.Array:
        return padded

    def sum_blocks(self, array: jax.Array) -> jax.Array:
        return lanes.sum_rows(array if array.ndim == 2 else lanes.sum_rows(array))

    def max_blocks(self, vector: jax.Array) -> jax.Array:
        return lanes.max_rows(vector)

    def broadcast_from_blocks(self, values: jax.Array, ndim: int = 2) -> jax.Array:
        return jnp.expand_dims(values, range(ndim - 1))

    def count_latents(self, vector: jax.Array) -> int:
        return len(vector)


@TunedJit
def invert_hessian(format: HessianFormat, hessian: jax.Array) -> jax.Array:
    return format.factorize(hessian).compute_selected_inverse()


def factorize_dense(matrix: jax.Array, diagonal: jax.Array | None = None) -> "DenseFactorization":
    size = len(matrix)
    if size <= MAX_SCALARS:
        return _UnrolledLdl.compute(matrix, diagonal)
    matrix = (matrix if diagonal is None else lanes.set_diagonal(matrix, diagonal))[::-1, ::-1]
    kind: type[_VectorizedCholesky | _LapackCholesky] = _LapackCholesky
    if size <= _MAX_VECTORIZED_SIZE and matrix.shape[-1] >= 2 * size:
        kind = _VectorizedCholesky
    factor, pivots = kind.compute_factor(matrix)
    is_definite = is_valid_pivot(pivots, lanes.get_diagonal(matrix), size).all(axis=0)
    return kind(pivots[::-1], is_definite, factor)


@dataclass(frozen=True)
class DenseFactorization(ABC):
    pivots: jax.Array
    is_definite: jax.Array

    @abstractmethod
    def solve_system(self, right_hand_side: jax.Array) -> jax.Array: ...

    @abstractmethod
    def _back_substitute(self, vector: jax.Array) -> jax.Array:
        """L⁻ᵀ vector."""

    def solve_transposed_factor(self, noise: jax.Array) -> jax.Array:
        return self._back_substitute(noise)

    def compute_covariance_factor(self) -> jax.Array:
        """L⁻ᵀ as a matrix."""
        size, dtype = len(self.pivots), self.pivots.dtype
        units = jnp.broadcast_to(jnp.eye(size, dtype=dtype)[..., None], (size, *self.pivots.shape))
        return jax.vmap(self._back_substitute, in_axes=1, out_axes=1)(units)

    def compute_log_determinant(self) -> jax.Array:
        return lanes.sum_rows(jnp.log(self.pivots))

    def compute_selected_inverse(self) -> jax.Array:
        factor = self.compute_covariance_factor()
        return lanes.multiply_matrices(factor, factor.swapaxes(0, 1))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _UnrolledLdl(DenseFactorization):
    """LDLᵀ in scalar arithmetic, where a LAPACK call costs more than the algebra."""

    multipliers: dict[tuple[int, int], jax.Array]
    """Entry (i, k), for i < k, is the multiple of row k that was subtracted from row i."""
    reciprocals: list[jax.Array]

    @classmethod
    def compute(cls, matrix: jax.Array, diagonal: jax.Array | None) -> "_UnrolledLdl":
        size, multipliers, reciprocals = len(matrix), {}, []
        original = {(i, j): matrix[j, i] for j in range(size) for i in range(j + 1)}
        if diagonal is not None:
            original |= {(i, i): diagonal[i] for i in range(size)}
        schur, is_definite = dict(original), jnp.ones(matrix.shape[-1], bool)
        for k in reversed(range(size)):
            is_definite &= is_valid_pivot(schur[k, k], original[k, k], size)
            reciprocals.append(1 / schur[k, k])
            for i in range(k):
                multipliers[i, k] = schur[i, k] * reciprocals[-1]
                for j in range(i, k):
                    schur[i, j] -= multipliers[i, k] * schur[j, k]
        pivots = jnp.stack([schur[k, k] for k in range(size)])
        return cls(pivots, is_definite, multipliers, reciprocals[::-1])

    def solve_system(self, right_hand_side: jax.Array) -> jax.Array:
        entries = list(right_hand_side)
        for i, k in sorted(self.multipliers, reverse=True):
            entries[i] -= self.multipliers[i, k] * entries[k]
        return self._solve_unit(list(map(jnp.multiply, entries, self.reciprocals)))

    def _back_substitute(self, vector: jax.Array) -> jax.Array:
        return self._solve_unit(list(vector * jax.lax.rsqrt(self.pivots)))

    def _solve_unit(self, entries: list[jax.Array]) -> jax.Array:
        for i, k in sorted(self.multipliers):
            entries[k] -= self.multipliers[i, k] * entries[i]
        return jnp.stack(entries)


@dataclass(frozen=True)
class _Cholesky(DenseFactorization):
    factor: jax.Array
    """The Cholesky factor of the matrix with its coordinates reversed."""

    @abstractmethod
    def _substitute(self, vector: jax.Array, transpose: bool) -> jax.Array: ...

    def solve_system(self, right_hand_side: jax.Array) -> jax.Array:
        return self._substitute(self._substitute(right_hand_side[::-1], False), True)[::-1]

    def _back_substitute(self, vector: jax.Array) -> jax.Array:
        return self._substitute(vector[::-1], True)[::-1]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _VectorizedCholesky(_Cholesky):
    """One column at a time in all lanes at once, where LAPACK would take one lane at a time."""

    @staticmethod
    def compute_factor(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows = jnp.arange(len(matrix))

        def eliminate(schur: jax.Array, k: jax.Array) -> tuple[jax.Array, jax.Array]:
            column = jnp.where(rows[:, None] >= k, schur[k], 0) * jax.lax.rsqrt(schur[k, k])[None]
            return schur - column[:, None] * column[None], column

        columns = jax.lax.scan(eliminate, (matrix + matrix.swapaxes(0, 1)) / 2, rows)[1]
        return columns, lanes.get_diagonal(columns) ** 2

    def solve_transposed_factor(self, noise: jax.Array) -> jax.Array:
        # Once the matrix is hoisted out of a loop, a product is faster than a substitution.
        return lanes.multiply_vector(self.compute_covariance_factor(), noise)

    def _substitute(self, vector: jax.Array, transpose: bool) -> jax.Array:
        def eliminate(residual: jax.Array, row: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
            k, column, diagonal = row
            entry = residual[k] / diagonal
            return residual - column * entry[None], entry

        columns = self.factor.swapaxes(0, 1) if transpose else self.factor
        rows = jnp.arange(len(vector)), columns, lanes.get_diagonal(self.factor)
        vector = jnp.broadcast_to(vector, self.pivots.shape)
        return jax.lax.scan(eliminate, vector, rows, reverse=transpose)[1]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _LapackCholesky(_Cholesky):
    @staticmethod
    def compute_factor(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
        lower = cholesky(jnp.moveaxis(matrix, -1, 0))
        return lower, jnp.diagonal(lower, axis1=1, axis2=2).T ** 2

    def _substitute(self, vector: jax.Array, transpose: bool) -> jax.Array:
        solve = partial(triangular_solve, left_side=True, lower=True, transpose_a=transpose)
        return solve(self.factor, jnp.broadcast_to(vector, self.pivots.shape).T[..., None])[
            ..., 0
        ].T
