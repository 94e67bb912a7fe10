"""The multilevel format: block Cholesky by factor, with a dense remainder (Bates et al., 2015)."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from laplace_jax.linalg import lanes
from laplace_jax.linalg.dense import DenseFactorization, factorize_dense
from laplace_jax.linalg.format import is_valid_pivot
from laplace_jax.linalg.indexing import gather, segment_sum
from laplace_jax.linalg.pattern import FactorPair, Pattern
from laplace_jax.linalg.plan import EliminationPlan, check_remainder_size, plan_elimination
from laplace_jax.linalg.sparse import SparseFormat

type _Vectors = dict[int, jax.Array]
"""(size, levels) for each factor."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MultilevelFormat(SparseFormat):
    plan: EliminationPlan
    sizes: tuple[int, ...] = field(metadata={"static": True})

    @property
    def pattern(self) -> Pattern:
        return self.plan.pattern

    @property
    def padded_order(self) -> Sequence[int]:
        sparse_count = len(self.plan.updates)
        return [*range(sparse_count, len(self.sizes)), *reversed(range(sparse_count))]

    @property
    def max_dense_size(self) -> int:
        if self.plan.remainder is None:
            return max(self.sizes)
        dense = slice(len(self.plan.updates), None)
        names = self.pattern.names[dense]
        return check_remainder_size(self.plan.remainder.shapes, names, self.sizes[dense])

    def replace_pattern(self, pattern: Pattern[np.ndarray]) -> "MultilevelFormat":
        return MultilevelFormat(plan_elimination(pattern), self.sizes)

    def factorize(
        self, hessian: jax.Array, diagonal: jax.Array | None = None
    ) -> "_MultilevelCholesky":
        (pattern, updates, remainder), entries = self.plan, self.split_entries(hessian)
        for f, part in enumerate([] if diagonal is None else self.split_vector(diagonal)):
            entries[f, f] = lanes.set_diagonal(entries[f, f], part)
        hessian = self.join_entries(entries)
        factors, edges, pivots, dense = [], {}, {}, []
        for f, own_updates in enumerate(updates):
            by_level = factorize_dense(entries[f, f])
            factors.append(by_level.compute_covariance_factor())
            pivots[f] = by_level.pivots
            for g in range(f + 1, len(self.sizes)):
                factor = gather(factors[f], pattern.pairs[f, g].first)
                edges[f, g] = lanes.multiply_matrices(factor.swapaxes(0, 1), entries[f, g])
            packing = remainder if f == len(updates) - 1 else None
            for (g, h), update in own_updates.items():
                if packing is None:
                    schur = jnp.moveaxis(entries[g, h], -1, 0)
                else:
                    schur = packing.scatter_entries(pattern, (g, h), entries[g, h])
                schur = update.subtract_from(schur, edges[f, g], edges[f, h])
                entries[g, h] = schur if packing else jnp.moveaxis(schur, 0, -1)
        if remainder is not None:
            dense = list(map(factorize_dense, remainder.build_matrices(entries)))
            pivots |= remainder.unpack_vectors([part.pivots for part in dense], self.sizes)
        joined = self.join_vector(list(pivots.values()))
        return _MultilevelCholesky(self, hessian, joined, factors, edges, dense)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _MultilevelCholesky:
    format: MultilevelFormat
    hessian: jax.Array
    pivots: jax.Array
    covariance_factors: list[jax.Array]
    """For each factor that is eliminated level by level, the diagonal blocks of L⁻ᵀ."""
    edges: dict[FactorPair, jax.Array]
    """The off-diagonal blocks of Lᵀ."""
    remainders: list[DenseFactorization]
    """One for each size class."""

    @property
    def is_definite(self) -> jax.Array:
        diagonal, size = self.format.get_diagonal(self.hessian), max(self.format.sizes)
        return ~self.format.max_blocks(~is_valid_pivot(self.pivots, diagonal, size))

    def solve_system(self, right_hand_side: jax.Array) -> jax.Array:
        vectors = dict(enumerate(self.format.split_vector(right_hand_side)))
        for f, factor in enumerate(self.covariance_factors):
            vectors[f] = lanes.multiply_vector(factor.swapaxes(0, 1), vectors[f])
            for g in range(f + 1, len(vectors)):
                first, second, _ = self.format.pattern.pairs[f, g]
                edges = self.edges[f, g].swapaxes(0, 1)
                terms = lanes.multiply_vector(edges, gather(vectors[f], first))
                vectors[g] -= segment_sum(terms, second, vectors[g].shape[-1])
        return self._back_substitute(vectors, [part.solve_system for part in self.remainders])

    def solve_transposed_factor(self, noise: jax.Array) -> jax.Array:
        vectors = dict(enumerate(self.format.split_vector(noise)))
        solvers = [part.solve_transposed_factor for part in self.remainders]
        return self._back_substitute(vectors, solvers)

    def compute_log_determinant(self) -> jax.Array:
        return self.format.sum_blocks(jnp.log(self.pivots))

    def compute_selected_inverse(self) -> jax.Array:
        """The gradient of the log determinant, which equals Takahashi's recurrence."""
        format = self.format
        gradient = jax.grad(lambda h: format.factorize(h).compute_log_determinant().sum())
        entries = format.split_entries(gradient(self.hessian)).items()
        return format.join_entries(
            {(g, h): (x + x.swapaxes(0, 1) if g == h else x) / 2 for (g, h), x in entries}
        )

    def _back_substitute(
        self, vectors: _Vectors, solvers: Sequence[Callable[[jax.Array], jax.Array]]
    ) -> jax.Array:
        if (packing := self.format.plan.remainder) is not None:
            solved = list(map(operator.call, solvers, packing.pack_vectors(vectors)))
            vectors |= packing.unpack_vectors(solved, self.format.sizes)
        for f, factor in reversed(list(enumerate(self.covariance_factors))):
            for g in range(f + 1, len(vectors)):
                first, second, _ = self.format.pattern.pairs[f, g]
                terms = lanes.multiply_vector(self.edges[f, g], gather(vectors[g], second))
                vectors[f] -= segment_sum(terms, first, vectors[f].shape[-1])
            vectors[f] = lanes.multiply_vector(factor, vectors[f])
        return self.format.join_vector(list(vectors.values()))
