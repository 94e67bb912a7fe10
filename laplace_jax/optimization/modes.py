"""Run the multistart at a fit's estimates, for modes that are higher or that a rule would miss."""

from typing import NamedTuple

import numpy as np

from laplace_jax.aliases import Array
from laplace_jax.data.units import get_cluster_sizes
from laplace_jax.engine.problem import Problem
from laplace_jax.methods.method import Method
from laplace_jax.methods.refinement import DEFAULT_LEVEL_COUNT, get_method_sequence
from laplace_jax.optimization.objective import Iterate, Objective
from laplace_jax.solvers.multistart import MODE_WIDTH, SecondaryMode
from laplace_jax.solvers.starts import Multistart
from laplace_jax.tracing.function import is_reversible

# Up to this many rows, every cluster gets all the starts.
_SMALL_ROW_COUNT = 5000
_SCREENING_START_COUNT = 3
# A mode with this much mass, in a sample of clusters, may be the best in another cluster.
_COMPETITIVE_GAIN = np.exp(-10.0)
_MIN_LOG_RATIO = 1e-3
# Zero, the radius of the fit's method, and those of the refinement sequence.
_RADIUS_COUNT = 2 + DEFAULT_LEVEL_COUNT


class OtherModes(NamedTuple):
    gains: dict[float, float]
    """For a rule's radius, what the modes that it misses would add to the log-likelihood."""
    better: np.ndarray | None = None
    """Each cluster's best mode, as a warm start, if any is better than its current one."""

    def get_missed_mass(self, method: Method) -> float:
        return self.gains[method.radius] if self.gains and method.radius else 0.0


def plan_multistart(problem: Problem) -> Multistart:
    counts = (17, 24) if is_reversible(problem) else (9, 8)
    return Multistart(*counts, radii=np.zeros(_RADIUS_COUNT))


def find_other_modes(objective: Objective, point: Iterate, use_all_starts: bool) -> OtherModes:
    """Search every cluster from the model's `latent`, and a sample of them from more starts.

    If that finds a competitive mode, every cluster gets all the starts. Unless the search
    `use_all_starts`, the sample gets only a few.
    """
    likelihood, format = objective.likelihood, objective.problem.format
    if likelihood.multistart is None or not point.ok:
        return OtherModes({})
    start_count, weights = likelihood.multistart.start_count, likelihood.weights
    methods = [objective.method, *get_method_sequence(format.dimension)]
    radii = [0.0, *(method.radius or 0.0 for method in methods)]

    def search(limits: np.ndarray) -> tuple[SecondaryMode, np.ndarray]:
        distances = np.array(radii) - MODE_WIDTH
        results = likelihood.search_modes(
            point.coordinates, point.evaluation, limits * (weights > 0), distances
        )
        other = likelihood.gather_results([result.secondary for result in results])
        assert other is not None
        return other, np.asarray(other.gains)

    def reduce_any(condition: Array) -> bool:
        return bool(likelihood.all_reduce_sum(int(condition.any())))

    is_sampled, limit = np.ones(len(weights), bool), start_count
    if reduce_any(get_cluster_sizes(objective.data).sum() > _SMALL_ROW_COUNT):
        is_sampled = likelihood.sample_integrals(1 + use_all_starts)
        limit = start_count if use_all_starts else _SCREENING_START_COUNT
    other, gains = search(limits := np.where(is_sampled, limit, 1).astype(np.int32))
    if reduce_any(limits < start_count) & reduce_any(gains[0] > _COMPETITIVE_GAIN):
        (other, gains), is_sampled[:] = search(np.full_like(limits, start_count)), True
    missed = likelihood.all_reduce_sum(gains @ (weights * is_sampled) / is_sampled.mean())
    better, is_better = None, other.log_ratio > _MIN_LOG_RATIO
    if reduce_any(is_better):
        better = np.asarray(
            format.select(is_better, other.approximation.mode, point.evaluation.modes)
        )
    elif objective.get_unrestricted and objective.get_unrestricted()[0].problem.count > 1:
        # Integrated parameters join all clusters in one block. Given them, each can move alone.
        unrestricted, at_modes = objective.evaluate_unrestricted(point, objective.method)
        if (modes := find_other_modes(unrestricted, at_modes, use_all_starts).better) is not None:
            common = format.split_vector(point.evaluation.modes)[-1]
            better = np.asarray(
                format.join_vector([*unrestricted.problem.format.split_vector(modes), common])
            )
    return OtherModes(dict(zip(radii, missed.tolist(), strict=True)), better)
