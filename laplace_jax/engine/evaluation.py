"""The pure evaluation of a problem, one chunk at a time, so that memory is bounded."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from laplace_jax.aliases import Array, PyTree
from laplace_jax.engine.partition import Partition, exclude_unused_lanes
from laplace_jax.engine.problem import Problem
from laplace_jax.integrands.integrand import IntegralBatch
from laplace_jax.integrands.layouts import Chunks
from laplace_jax.methods.method import Estimate, Rule
from laplace_jax.methods.outcome import Outcome, apply_rule, mask_with_nan
from laplace_jax.methods.summation import SAVED_SUM
from laplace_jax.solvers.multistart import Modes
from laplace_jax.solvers.newton import ModeSearchResult
from laplace_jax.solvers.starts import Multistart
from laplace_jax.solvers.status import Status
from laplace_jax.tracing.function import map_functions
from laplace_jax.tracing.parameters import bind_parameters
from laplace_jax.tracing.schedule import evaluate_with_barriers


def map_integrals[Tree](
    problem: Problem,
    function: Callable[[IntegralBatch, Modes], Tree],
    multistart: Multistart | None = None,
) -> Tree:
    """Find the modes and apply `function`, differentiably. Results have a lane per integral."""
    chunks, results = zip(*map_partitions(problem, function, multistart), strict=True)
    return problem.restore_order(chunks, results)


def map_partitions[Tree](
    problem: Problem,
    function: Callable[[IntegralBatch, Modes], Tree],
    multistart: Multistart | None = None,
    weights: jax.Array | None = None,
) -> Iterator[tuple[Chunks, Tree]]:
    """The same for each partition, in its own order. An integral of weight zero may fail."""

    def evaluate_batch(
        batch: IntegralBatch, modes: Modes, has_zero_weight: jax.Array | None
    ) -> Tree:
        batch, found = exclude_unused_lanes(batch, modes.primary, has_zero_weight)
        return function(batch, Modes(found, modes.secondary))

    step: Callable[..., Tree] = evaluate_batch
    if problem.is_divisible:
        # Reverse mode stores the modes, and recomputes what it needs from the rows.
        policy = jax.checkpoint_policies.save_only_these_names(SAVED_SUM)
        step = jax.checkpoint(step, policy=policy, prevent_cse=False)
    warm_start = problem.warm_start
    warm_start = None if warm_start is None else problem.latents.flatten(problem.format, warm_start)
    inputs = warm_start, None if weights is None else weights == 0
    for partition in problem.make_partitions():
        warm_start, has_zero_weight = jax.tree.map(partition.chunks.gather_to_lanes, inputs)
        modes = partition.find_modes(warm_start, multistart)
        yield partition.chunks, partition.map_batches(step, modes, has_zero_weight)


def sum_estimates(estimate: Estimate, weights: jax.Array) -> jax.Array:
    """The weighted total, its variance and the failure count, in one reduction."""
    has_failed, weights = estimate.status != Status.OK, weights.astype(estimate.log_value.dtype)
    is_dropped = has_failed & (weights == 0)
    errors = 0 if estimate.standard_error is None else estimate.standard_error
    value, error = (weights * jnp.where(is_dropped, 0, x) for x in (estimate.log_value, errors))
    failures = (has_failed & ~is_dropped).astype(weights.dtype)
    terms = jnp.stack([value, jax.lax.stop_gradient(error) ** 2, failures])
    return terms.sum(axis=range(1, terms.ndim))


class WeightedPartition(NamedTuple):
    """Part of a problem whose functions are traced on one parameter vector."""

    partition: Partition
    weights: Array
    """(chunks, lanes), and zero in padding."""
    bucket: int
    """Partitions of one bucket have one shape."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class GradientOptions:
    has_scores: bool
    """Whether to compute the outer products of the integrals' scores."""
    has_zero_weights: bool = False


class PartitionResult(NamedTuple):
    sums: jax.Array
    """What `sum_estimates` gives, the gradient and the flattened second moments of the scores."""
    outcome: Outcome
    modes: jax.Array
    """NaN where none was found, which as a warm start means none."""


class Executor:
    """Runs the stages of `evaluate_likelihood` in place, so that JAX can transform the whole."""

    def map_jobs[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> list[Result]:
        return list(map(function, items))

    def run_stage[Result](
        self, stage: Callable[..., Result], key: Hashable, *inputs: PyTree
    ) -> Result:
        """Calls of a `stage` with equal `key` have inputs of equal types."""
        return stage(*inputs)

    def all_reduce_sum(self, parts: Sequence[Array]) -> Array:
        return sum(parts[1:], parts[0])


def evaluate_likelihood(
    partitions: Sequence[WeightedPartition],
    parameters: Array,
    rule: Rule,
    options: GradientOptions,
    starts: Sequence[tuple[Array, Multistart | None] | ModeSearchResult],
    executor: Executor,
) -> tuple[Array, list[PartitionResult]]:
    """The summed `PartitionResult.sums`, and each partition's result with its new modes.

    An entry of `starts` is a warm start with the multistart's settings, or else modes to reuse.
    """
    variant = get_variant(rule, options)

    def evaluate_partition(index: int) -> PartitionResult:
        (partition, weights, bucket), found = partitions[index], starts[index]
        if not isinstance(found, ModeSearchResult):
            found = executor.run_stage(
                search_partition, bucket, partition, parameters, *found
            ).primary
        inputs = partition, parameters, found, rule, weights, options
        return executor.run_stage(differentiate_partition, (bucket, variant), *inputs)

    results = executor.map_jobs(evaluate_partition, range(len(partitions)))
    return executor.all_reduce_sum([result.sums for result in results]), results


def get_variant(rule: Rule, options: GradientOptions) -> Hashable:
    """Equal for arguments that share a program."""
    leaves, structure = jax.tree.flatten((rule, options))
    return structure, tuple(leaf.dtype for leaf in leaves)


def search_partition(
    partition: Partition,
    parameters: jax.Array,
    warm_start: jax.Array,
    multistart: Multistart | None,
) -> Modes:
    """The first stage, which every method shares."""
    return bind_parameters(partition, parameters).find_modes(warm_start, multistart)


def differentiate_partition(
    partition: Partition,
    parameters: jax.Array,
    found: ModeSearchResult,
    rule: Rule,
    weights: jax.Array,
    options: GradientOptions,
) -> PartitionResult:
    """The second stage: one reverse pass in each chunk, in a zero perturbation of the parameters.

    For scores, each lane has a perturbation of its own. Otherwise all lanes share one.
    """

    def differentiate_batch(
        batch: IntegralBatch, found: ModeSearchResult, weights: jax.Array
    ) -> PyTree:
        def compute_total(perturbation: jax.Array) -> tuple[jax.Array, Outcome]:
            if options.has_scores:
                own = (
                    batch._replace(integrand=batch.integrand.perturb_parameters(perturbation)),
                    found,
                )
            else:
                moved = [parameters + perturbation[:, 0]]
                shared = map_functions(batch, lambda function: replace(function, shared=moved))
                own = exclude_unused_lanes(
                    shared, found, weights == 0 if options.has_zero_weights else None
                )
            outcome = apply_rule(rule, *own)
            return (weights * outcome.estimate.log_value).sum(), outcome

        zeros = jnp.zeros((len(parameters), len(weights) if options.has_scores else 1))
        gradients, outcome = evaluate_with_barriers(jax.grad(compute_total, has_aux=True), zeros)
        modes = mask_with_nan(batch.format.broadcast_from_blocks(found.ok), found.point.x)
        return gradients, outcome, modes

    if options.has_scores:
        partition = bind_parameters(partition, parameters, with_jacobian=True)
    gradients, outcome, modes = partition.map_batches(differentiate_batch, found, weights)
    gradients, moments = jnp.moveaxis(gradients, 1, 0).reshape(len(parameters), -1), []
    if options.has_scores:
        flat = weights.reshape(1, -1)
        gradients = jnp.where(flat > 0, gradients, 0)
        moments = [((gradients / jnp.where(flat > 0, flat, 1)) @ gradients.T).ravel()]
    sums = [sum_estimates(outcome.estimate, weights), gradients.sum(axis=1), *moments]
    return PartitionResult(jnp.concatenate(sums), outcome, modes)
