"""A sum of terms that each read one level of some factors.

Each term is differentiated in its own few latents, and the results are scattered by index.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import accumulate, combinations_with_replacement
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from laplace_jax.aliases import Array, PyTree
from laplace_jax.data.sharding import map_chunks
from laplace_jax.integrands.integrand import Integrand, TaylorExpansion
from laplace_jax.integrands.layouts import Chunks, Layout, fill_empty_lanes
from laplace_jax.linalg.indexing import gather, segment_sum
from laplace_jax.linalg.pattern import FactorPair
from laplace_jax.linalg.sparse import SparseFormat
from laplace_jax.tracing.latents import Coordinates, to_coordinates

type _Derivatives = Callable[[Integrand, jax.Array], dict[int, jax.Array]]
"""Evaluates one chunk of terms, and keys the results by the order of the derivative."""
type _Sums = dict[tuple[int, ...], jax.Array]
"""Derivatives, keyed by the factors in whose latents they are taken."""


class Terms(NamedTuple):
    """The cells' likelihoods, or one factor's priors, laid out as if each were a cluster."""

    layout: Layout
    """Its latent is a tuple with one level's latents for each factor in `levels`."""
    levels: dict[int, Array]
    """For each factor that the terms read, the level of each term."""
    pairs: dict[FactorPair, Array]
    """For each pair of those factors, the index of each term's entry in the pattern."""
    weights: Array | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ScatteredIntegrand(Integrand):
    terms: list[Terms]
    sparse_format: SparseFormat
    mesh: Mesh | None = field(metadata={"static": True})
    """Shards the terms. Vectors and Hessians are replicated."""
    perturbation: jax.Array | None = None
    is_excluded: jax.Array | None = None

    def __call__(self, x: Coordinates) -> jax.Array:
        return self._sum_terms(jnp.asarray(x), lambda f, x: {0: f(to_coordinates(x))})[()]

    @property
    def format(self) -> SparseFormat:
        return self.sparse_format

    @property
    def max_array_size(self) -> int:
        return len(self.format.pattern.levels[0])

    def compute_value_and_gradient(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        sums = self._sum_terms(x, lambda f, x: dict(enumerate(f.compute_value_and_gradient(x))))
        return sums[()], self._join_gradient(sums)

    def compute_taylor_expansion(self, x: jax.Array) -> TaylorExpansion:
        sums = self._sum_terms(x, lambda f, x: dict(enumerate(f.compute_taylor_expansion(x)[1:])))
        return TaylorExpansion(x, sums[()], self._join_gradient(sums), self._join_hessian(sums))

    def compute_information(self, x: jax.Array) -> jax.Array:
        return self._join_hessian(self._sum_terms(x, lambda f, x: {2: f.compute_information(x)}))

    def exclude_lanes[Tree](self, is_excluded: jax.Array, points: Tree) -> tuple[Self, Tree]:
        return replace(self, is_excluded=is_excluded), points

    def perturb_parameters(self, perturbation: jax.Array) -> Self:
        return replace(self, perturbation=perturbation)

    def _join_gradient(self, sums: _Sums) -> jax.Array:
        return self.format.join_vector([sums[f,] for f in range(len(self.format.sizes))])

    def _join_hessian(self, sums: _Sums) -> jax.Array:
        return self.format.join_entries(
            {pair: sums[pair] for pair in self.format.pattern.entry_counts}
        )

    def _sum_terms(self, x: jax.Array, differentiate: _Derivatives) -> _Sums:
        sums: _Sums = {}
        for terms in self.terms:
            for chunks in terms.layout.make_chunks():
                for key, part in self._sum_chunks(terms, chunks, x, differentiate).items():
                    sums[key] = sums[key] + part if key in sums else part
        return sums

    def _sum_chunks(
        self, terms: Terms, chunks: Chunks, x: jax.Array, differentiate: _Derivatives
    ) -> _Sums:
        pattern, ids = self.format.pattern, fill_empty_lanes(chunks.members)
        factors, vectors = sorted(terms.levels), self.format.split_vector(x)
        levels = {f: gather(terms.levels[f], ids) for f in factors}
        blocks = gather(pattern.blocks[factors[0]], levels[factors[0]])
        ends = accumulate(self.format.sizes[f] for f in factors)
        spans = {f: slice(end - len(vectors[f]), end) for f, end in zip(factors, ends, strict=True)}
        targets: dict[tuple[int, ...], tuple[jax.Array, int]] = {(): (blocks, pattern.block_count)}
        targets |= {(f,): (levels[f], vectors[f].shape[-1]) for f in factors}
        for g, h in combinations_with_replacement(factors, 2):
            index = levels[g] if g == h else gather(terms.pairs[g, h], ids)
            targets[g, h] = index, pattern.entry_counts[g, h]

        def evaluate_chunk(make_integrand: Callable[[PyTree], Integrand], chunk: PyTree) -> _Sums:
            data, point, is_counted, weights, perturbation = chunk
            integrand = make_integrand(data)
            if perturbation is not None:
                integrand = integrand.perturb_parameters(perturbation)
            if self.is_excluded is not None or weights is not None:
                integrand, point = integrand.exclude_lanes(~is_counted, point)
            by_order, parts = differentiate(integrand, point), {}
            for key in (key for key in targets if len(key) in by_order):
                part = by_order[len(key)][tuple(spans[f] for f in key)]
                if weights is not None:
                    part *= jnp.broadcast_to(weights, part.shape)
                part = jnp.where(is_counted, part, 0)
                # What all terms share is summed at once, so that no term keeps a copy.
                parts[key] = part.sum(axis=-1, keepdims=True) if targets[key][1] == 1 else part
            return parts

        is_counted = chunks.members >= 0
        if self.is_excluded is not None:
            is_counted &= ~gather(self.is_excluded, blocks)
        weights = None if terms.weights is None else gather(terms.weights, ids)
        inputs = (
            chunks.data,
            jnp.concatenate([gather(vectors[f], levels[f]) for f in factors]).swapaxes(0, 1),
            is_counted if weights is None else is_counted & (weights > 0),
            weights,
            jax.tree.map(lambda zeros: gather(zeros, blocks).swapaxes(0, 1), self.perturbation),
        )
        step = jax.checkpoint(evaluate_chunk, prevent_cse=False)
        parts = map_chunks(step, chunks.make_integrand, inputs, self.mesh)
        return {key: segment_sum(jnp.moveaxis(x, 0, -2), *targets[key]) for key, x in parts.items()}
