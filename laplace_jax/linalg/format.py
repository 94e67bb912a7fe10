"""The interface through which all other packages reach a negative Hessian H.

H is block diagonal, with one block for each independent integral. The latents belong to the
*levels* of one or more *factors*: independent clusters are one factor, with a level in each block.
Values come in four shapes:

- per block: (blocks,);
- a vector: two axes, in the format's own layout;
- a Hessian: three axes, in the format's own layout;
- a padded vector: (dimension, blocks), in which smaller blocks have unused entries.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np

from laplace_jax.aliases import Array
from laplace_jax.linalg import lanes


class Factorization(Protocol):
    """H = L Lᵀ, as a pytree. Its values are arbitrary in a block where H is not definite."""

    @property
    def pivots(self) -> jax.Array:
        """The squared diagonal of L, as a vector."""

    @property
    def is_definite(self) -> jax.Array: ...

    def solve_system(self, right_hand_side: jax.Array) -> jax.Array:
        """H⁻¹ times a vector."""

    def solve_transposed_factor(self, noise: jax.Array) -> jax.Array:
        """L⁻ᵀ times a vector, which turns standard normal draws into ones with covariance H⁻¹.

        On padded vectors, L⁻ᵀ is the lower Cholesky factor of H⁻¹. To apply it in a loop, pass it
        through `hoist_invariants`.
        """

    def compute_log_determinant(self) -> jax.Array: ...

    def compute_selected_inverse(self) -> jax.Array:
        """The entries of H⁻¹ on the pattern of H, in the same layout. It is differentiable."""


class HessianFormat(ABC):
    """How H is stored and factorised. It is a pytree."""

    sizes: tuple[int, ...]
    """For each factor, the number of latents in one level."""

    @property
    @abstractmethod
    def dimension(self) -> int:
        """The length of a padded vector."""

    @property
    @abstractmethod
    def max_dense_size(self) -> int:
        """The order of the largest dense matrix that `factorize` forms."""

    @abstractmethod
    def factorize(self, hessian: jax.Array, diagonal: jax.Array | None = None) -> Factorization:
        """Factorise H, with its diagonal replaced by the vector `diagonal` if one is given."""

    @abstractmethod
    def count_levels(self, block_count: int) -> list[int]:
        """For each factor."""

    @abstractmethod
    def get_vector_shape(self, block_count: int) -> tuple[int, int]: ...

    @abstractmethod
    def create_zero_hessian(self, vector: jax.Array) -> jax.Array: ...

    @abstractmethod
    def get_diagonal_blocks(self, hessian: jax.Array) -> list[jax.Array]:
        """(size, size, levels) for each factor."""

    @abstractmethod
    def to_dense(self, hessian: jax.Array) -> jax.Array:
        """(dimension, dimension, blocks), which is zero in the padding."""

    @abstractmethod
    def compute_joint_covariances(self, hessian: Array, levels: Sequence[np.ndarray]) -> np.ndarray:
        """H⁻¹ among the latents of n combinations of one level for each factor, as (n, d, d)."""

    @abstractmethod
    def split_vector[A: (jax.Array, np.ndarray)](self, vector: A) -> list[A]:
        """(size, levels) for each factor."""

    @abstractmethod
    def join_vector(self, parts: Sequence[Array]) -> jax.Array:
        """The inverse of `split_vector`. Parts of shape (size, 1) apply to every level."""

    @abstractmethod
    def pad_vector(self, vector: jax.Array, fill: float = 0) -> jax.Array: ...

    @abstractmethod
    def unpad_vector(self, padded: jax.Array) -> jax.Array: ...

    @abstractmethod
    def sum_blocks(self, array: jax.Array) -> jax.Array:
        """Each block's sum over a vector or a Hessian."""

    @abstractmethod
    def max_blocks(self, vector: jax.Array) -> jax.Array:
        """Each block's maximum; of booleans, whether any is true."""

    @abstractmethod
    def broadcast_from_blocks(self, values: jax.Array, ndim: int = 2) -> jax.Array:
        """Per-block values, in a shape that broadcasts against a vector or a Hessian."""

    def resize_levels(self, sizes: Sequence[int]) -> Self:
        """The same format with other `sizes`. A subclass is a dataclass with that field."""
        return replace(self, sizes=tuple(sizes))  # type: ignore[type-var]

    def broadcast_to_levels(self, values: jax.Array) -> list[jax.Array]:
        """Per-block values as (levels,) for each factor."""
        return [part[0] for part in self.split_vector(self.broadcast_from_blocks(values))]

    def count_latents(self, vector: jax.Array) -> jax.Array | int:
        """In each block."""
        return self.sum_blocks(jnp.ones_like(vector))

    def get_diagonal(self, hessian: jax.Array) -> jax.Array:
        return self.join_vector(list(map(lanes.get_diagonal, self.get_diagonal_blocks(hessian))))

    def dot(self, left: jax.Array, right: jax.Array) -> jax.Array:
        return self.sum_blocks(left * right)

    def select[Tree](self, condition: jax.Array, on_true: Tree, on_false: Tree) -> Tree:
        """Choose between two pytrees of per-block values, vectors and Hessians, block by block."""

        def select_leaf(a: jax.Array, b: jax.Array) -> jax.Array:
            mask = condition if a.ndim == 1 else self.broadcast_from_blocks(condition, a.ndim)
            return jnp.where(mask, a, b)

        return jax.tree.map(select_leaf, on_true, on_false)


def is_valid_pivot(pivot: jax.Array, diagonal: jax.Array, dimension: int) -> jax.Array:
    # What cancellation leaves of a singular matrix can have either sign.
    rounding = (32 + dimension) * float(jnp.finfo(pivot.dtype).eps)
    return pivot > rounding * jnp.abs(diagonal)
