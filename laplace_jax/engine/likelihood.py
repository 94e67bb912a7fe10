"""The marginal likelihood as a function on the host: a problem, partitioned for an executor."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from laplace_jax.aliases import Array, PyTree
from laplace_jax.engine.evaluation import (
    GradientOptions,
    PartitionResult,
    WeightedPartition,
    differentiate_partition,
    evaluate_likelihood,
    get_variant,
    search_partition,
)
from laplace_jax.engine.executors import select_executor
from laplace_jax.engine.problem import Problem
from laplace_jax.integrands.layouts import Chunks
from laplace_jax.methods.method import Method, Rule
from laplace_jax.methods.outcome import Outcome
from laplace_jax.solvers.multistart import Modes
from laplace_jax.solvers.newton import ModeSearchResult
from laplace_jax.solvers.starts import Multistart
from laplace_jax.tracing.compilation import SMALL_WORK
from laplace_jax.tracing.device import get_thread_count, is_cpu
from laplace_jax.tracing.function import find_functions

# Enough to hide the cost of a call, and few enough to stay in a CPU's cache between the stages.
_MAX_CHUNKS = 32
# From this order on, most of the time goes to LAPACK, which has threads of its own.
_LARGE_MATRIX_SIZE = 800


class LikelihoodEvaluation(NamedTuple):
    likelihood: "Likelihood"
    total: float
    """NaN if an integral with weight failed."""
    gradient: np.ndarray
    score_outer_product: np.ndarray | None
    """The weighted sum of the outer products of the centred scores."""
    sums: np.ndarray
    """What `sum_estimates` gives, over all processes."""
    results: list[PartitionResult]

    def gather_outcome(self, select: Callable[[Outcome], PyTree]) -> PyTree:
        """Part of the outcome, on the host, with one lane for each integral."""
        return self.likelihood.gather_results([select(result.outcome) for result in self.results])

    @property
    def modes(self) -> np.ndarray:
        """A vector of the problem's format, which is NaN where no mode was found."""
        return np.asarray(self.likelihood.gather_results([result.modes for result in self.results]))


class Likelihood:
    """Of a problem whose functions are traced on one parameter vector.

    Attributes:
        total_weight: The sum of the weights, over all processes.
        weighted_count: Likewise, the number of integrals with a positive weight.
        multistart: The starts that `search_modes` can try. Evaluations try none of them.
    """

    def __init__(
        self,
        problem: Problem,
        weights: np.ndarray,
        is_distributed: bool,
        multistart: Multistart | None = None,
    ) -> None:
        self.problem, self.weights, self.multistart = problem, weights, multistart
        self.executor = select_executor(problem, is_distributed)
        self.total_weight, self.weighted_count = self.all_reduce_sum(
            [weights.sum(), np.count_nonzero(weights)]
        )
        # On a CPU, NumPy slices the data without a copy or a compilation.
        partitions = (
            jax.device_get(problem).make_partitions(np)
            if is_cpu()
            else problem.make_partitions(jnp)
        )
        self._host_chunks: list[Chunks] = []
        self._partitions: list[WeightedPartition] = []
        for bucket, partition in enumerate(partitions):
            for chunks, is_counted in self._split_chunks(partition.chunks):
                self._host_chunks.append(
                    host := replace(chunks, members=np.asarray(chunks.members))
                )
                own = is_counted * host.gather_weights(weights, np)
                on_device = self.executor.put_partition(replace(partition, chunks=chunks))
                self._partitions.append(
                    WeightedPartition(on_device, self.executor.put_arrays(own), bucket)
                )
        self._work, self._has_zero_weights = problem.estimate_work(1), not weights.all()
        self._cold_starts = self.scatter_values(
            np.full(problem.format.get_vector_shape(problem.count), np.nan)
        )
        self._no_restarts = self._limit_starts(np.zeros(problem.count, np.int32))
        self._get_rule = cache(
            lambda method: self.executor.localize_method(method).to_dynamic_rule()
        )

    def evaluate(
        self,
        parameters: np.ndarray,
        method: Method,
        has_scores: bool,
        warm_starts: Sequence[Array] | None = None,
        fixed_modes: Sequence[ModeSearchResult] | None = None,
    ) -> LikelihoodEvaluation:
        starts = list(zip(warm_starts or self._cold_starts, self._no_restarts, strict=True))
        rule, options = self.prepare(parameters, method, has_scores)
        with np.errstate(all="ignore"):
            reduced, results = evaluate_likelihood(
                self._partitions, parameters, rule, options, fixed_modes or starts, self.executor
            )
            sums, gradient, moments = np.split(np.asarray(reduced), [3, 3 + len(parameters)])
            outer_product = None
            if has_scores:
                mean_product = np.outer(gradient, gradient) / self.total_weight
                outer_product = moments.reshape(mean_product.shape) - mean_product
        total = np.nan if sums[2] else float(sums[0])
        return LikelihoodEvaluation(self, total, gradient, outer_product, sums, results)

    def prepare(
        self, parameters: np.ndarray, method: Method, has_scores: bool
    ) -> tuple[Rule, GradientOptions]:
        """Start to compile, in the background, whatever this method still needs."""
        rule, dimension = self._get_rule(method), self.problem.format.dimension
        options = GradientOptions(has_scores, self._has_zero_weights and not has_scores)
        # A rule counts as one of a typical size, since all sizes are to share its program.
        work = self._work * (
            min(9 ** min(dimension, 3), 512) if method.count_points(dimension) > 2 else 1
        )
        compile_stage, variant = self.executor.compile_stage, get_variant(rule, options)
        for (partition, weights, bucket), *starts in zip(
            self._partitions, self._cold_starts, self._no_restarts, strict=True
        ):
            modes = compile_stage(
                search_partition, bucket, self._work, partition, parameters, *starts
            )
            inputs = partition, parameters, modes.primary, rule, weights, options
            compile_stage(differentiate_partition, (bucket, variant), work, *inputs)
        return rule, options

    def search_modes(
        self,
        parameters: np.ndarray,
        evaluation: LikelihoodEvaluation,
        limits: np.ndarray | None = None,
        radii: np.ndarray | None = None,
    ) -> list[Modes]:
        """The first stage alone, with `limits` starts of the multistart for each integral."""
        multistarts = self._no_restarts if limits is None else self._limit_starts(limits, radii)

        def search(job: tuple[WeightedPartition, Array, Multistart | None]) -> Modes:
            (partition, _, bucket), *starts = job
            return self.executor.run_stage(search_partition, bucket, partition, parameters, *starts)

        jobs = zip(self._partitions, self.get_warm_starts(evaluation), multistarts, strict=True)
        return self.executor.map_jobs(search, jobs)

    def sample_integrals(self, chunk_count: int) -> np.ndarray:
        """A mask of the integrals in this many evenly spaced chunks of each bucket."""
        by_bucket: dict[int, list[Array]] = {}
        for chunks, partition in zip(self._host_chunks, self._partitions, strict=True):
            by_bucket.setdefault(partition.bucket, []).extend(chunks.members)
        is_sampled = np.zeros(self.problem.count + 1, bool)
        for members in by_bucket.values():
            is_sampled[np.concatenate(members[:: -(-len(members) // chunk_count)])] = True
        return is_sampled[:-1]

    @property
    def max_concurrent_evaluations(self) -> int:
        """Above 1 where one evaluation leaves cores idle. Each needs memory of its own."""
        is_parallel = len(self._partitions) > 1 or self.problem.mesh is not None
        is_parallel |= self.problem.format.max_dense_size > _LARGE_MATRIX_SIZE
        return 1 if is_parallel or self._work <= SMALL_WORK else min(get_thread_count(), 4)

    def get_warm_starts(self, evaluation: LikelihoodEvaluation) -> list[Array]:
        """From an evaluation of this or another version of the model."""
        if evaluation.likelihood is self:
            return [result.modes for result in evaluation.results]
        return self.scatter_values(evaluation.modes)

    def scatter_values(self, values: np.ndarray) -> list[Array]:
        """A vector, or one value for each integral, as each partition's lanes."""
        return [
            self.executor.put_arrays(chunks.gather_to_lanes(values, np))
            for chunks in self._host_chunks
        ]

    def gather_results[Tree](self, results: Sequence[Tree]) -> Tree:
        """The inverse of `scatter_values`, for pytrees."""
        return self.problem.restore_order(self._host_chunks, jax.device_get(results), np)

    def all_reduce_sum(self, values: ArrayLike | Sequence[ArrayLike]) -> np.ndarray:
        """The sum over the processes."""
        return self.executor.all_reduce_sum([np.asarray(values)])

    def _limit_starts(
        self, limits: np.ndarray, radii: np.ndarray | None = None
    ) -> list[Multistart | None]:
        if (starts := self.multistart) is None:
            return [None] * len(self._partitions)
        starts = starts if radii is None else replace(starts, radii=radii)
        return [replace(starts, limits=part) for part in self.scatter_values(limits)]

    def _split_chunks(self, chunks: Chunks) -> Iterator[tuple[Chunks, np.ndarray]]:
        """Equal parts, and which of their chunks count: the last part is padded with repeats."""
        count = size = len(chunks.members)
        if chunks.is_divisible:
            # Each lane keeps a score for each parameter until its partition is done.
            parameter_count = find_functions(self.problem)[0].shared[0].size
            max_size = int(np.clip(2048 // parameter_count, 1, _MAX_CHUNKS))
            size = self.executor.choose_partition_size(count, max_size)
        for start in range(0, count, size):
            index = np.arange(start, start + size)
            selection = (
                slice(start, start + size) if index[-1] < count else np.minimum(index, count - 1)
            )
            yield chunks if size == count else chunks.select(selection), (index < count)[:, None]
