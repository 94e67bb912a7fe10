"""Symbolic analysis for the multilevel format: the elimination order and its Schur updates.

A factor that is nested in all later ones is eliminated with no fill-in. The first that is not is
still eliminated level by level, and the others remain as a dense Schur complement in each block.
"""

from collections.abc import Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

import jax
import numpy as np

from laplace_jax.linalg.packing import ClassShapes, Packing, classify_blocks, pack_levels
from laplace_jax.linalg.pattern import FactorPair, Pattern, pad_pattern
from laplace_jax.linalg.schur import Edges, SchurUpdate, plan_schur_update

MAX_REMAINDER_SIZE = 8000
"""The dense remainders together may hold as many entries as one matrix of this order."""


class EliminationPlan(NamedTuple):
    pattern: Pattern
    updates: tuple[dict[FactorPair, SchurUpdate], ...]
    """For each factor that is eliminated level by level, its updates to the later ones."""
    remainder: Packing | None


def plan_elimination(pattern: Pattern[np.ndarray]) -> EliminationPlan:
    """The plan and the padded pattern, on the device."""
    factor_count, remainder = len(pattern.names), None
    crossed = (
        g for (g, _), pairs in pattern.pairs.items() if len(pairs.first) > len(pattern.blocks[g])
    )
    sparse_count = min(crossed, default=factor_count - 1) + 1
    if sparse_count < factor_count:
        factors = range(sparse_count, factor_count)
        classes, shapes = classify_blocks([pattern.blocks[f] for f in factors])
        check_remainder_size(shapes, pattern.names[sparse_count:], [1] * len(factors))
        remainder = pack_levels(pattern, factors, classes, shapes)
    updates = tuple(
        _plan_updates(pattern, f, remainder if f == sparse_count - 1 else None)
        for f in range(sparse_count)
    )
    plan = EliminationPlan(pad_pattern(pattern), updates, remainder)
    return jax.device_put(jax.tree.map(lambda array: array.astype(np.int32, copy=False), plan))


def check_remainder_size(shapes: ClassShapes, names: Sequence[str], sizes: Sequence[int]) -> int:
    """The order of the largest remainder, for factors with `sizes` latents in each level."""
    orders = [int(np.dot(max_levels, sizes)) for _, max_levels in shapes]
    entry_count = sum(count * order**2 for (count, _), order in zip(shapes, orders, strict=True))
    if entry_count > MAX_REMAINDER_SIZE**2:
        raise ValueError(
            f"After the largest crossed factor is eliminated, {', '.join(names)} would leave dense "
            f"matrices of up to {max(orders):,} latent variables, with {entry_count:,} entries in "
            f"all. The limit is the {MAX_REMAINDER_SIZE**2:,} entries of one matrix of "
            f"{MAX_REMAINDER_SIZE:,}. Drop or coarsen a factor. If it is nested, group by the "
            'pair, as in ("school", "class").'
        )
    return max(orders)


def _plan_updates(
    pattern: Pattern[np.ndarray], f: int, remainder: Packing | None
) -> dict[FactorPair, SchurUpdate]:
    updates, levels, blocks = {}, pattern.levels, pattern.blocks[f]
    for g, h in combinations_with_replacement(range(f + 1, len(levels)), 2):
        to_g, to_h = pattern.pairs[f, g], pattern.pairs[f, h]
        if remainder is not None:
            rows, columns = remainder.rows[g, h][to_g.second], pattern.ranks[h][to_h.second]
        else:
            # A nested level has one edge to each factor, and any of its cells links those two.
            rows, columns = np.empty(len(blocks), int), np.zeros(len(blocks), int)
            rows[levels[f]] = levels[g] if g == h else pattern.pairs[g, h].pair_of_cell
        left, right = Edges(to_g.first, np.asarray(rows)), Edges(to_h.first, columns)
        updates[g, h] = plan_schur_update(left, right, blocks, g == h and remainder is not None)
    return updates
