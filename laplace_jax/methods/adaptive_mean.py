"""The mean of an observable with its error controlled: the default method of `expectation`.

A deterministic rule gives a candidate: ever finer quadrature in up to four dimensions, and the
corrected Laplace formula in more. Unless quadrature converged on a smooth observable, importance
sampling then confirms or replaces it. Tolerances are in posterior standard deviations of the
observable. The loops have no reverse mode, so derivatives repeat the rules that they chose.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from laplace_jax.integrands.integrand import IntegralBatch, LaneFunction
from laplace_jax.methods.correction import MAX_CORRECTION_DIMENSION
from laplace_jax.methods.importance import SAMPLING_RADIUS, Sample
from laplace_jax.methods.laplace import Laplace
from laplace_jax.methods.method import Method
from laplace_jax.methods.nodes import NodeEvaluator
from laplace_jax.methods.outcome import Outcome, apply_rule, mask_with_nan
from laplace_jax.methods.quadrature import Quadrature
from laplace_jax.methods.refinement import (
    DEFAULT_LEVEL_COUNT,
    has_grid_sequence,
    list_alternating_counts,
    select_grid,
)
from laplace_jax.methods.whitening import compute_log_gaussian_integral
from laplace_jax.solvers.implicit import GaussianApproximation
from laplace_jax.solvers.multistart import MODE_WIDTH, Modes
from laplace_jax.tracing.function import find_functions
from laplace_jax.tracing.latents import Coordinates, to_coordinates
from laplace_jax.tracing.rules import Tangents, attach_jvp_rule, compute_jvp, use_tracing_defaults

_GRID_TOLERANCE, _SAMPLING_TOLERANCE, _LOG_VALUE_TOLERANCE = 1e-4, 1e-2, 1e-3
_BATCH_PAIRS, _MIN_BATCHES, _MAX_BATCHES = 1024, 16, 512
# What another mode may add to the mean of a latent, in its standard deviations, and be ignored.
_NEGLIGIBLE_SHIFT = 1e-3
_COMPARISONS = {"lt", "le", "gt", "ge", "argmax", "argmin"}
_DISCONTINUOUS = _COMPARISONS | {"sign", "floor", "ceil", "round", "rem"}

type _LoopState = tuple[jax.Array, jax.Array, jax.Array, jax.Array]


def compute_adaptive_mean(batch: IntegralBatch, modes: Modes) -> Outcome:
    """The batch must have no box. A mean is NaN where its error cannot be controlled."""
    found, other = modes
    outcome, distance = apply_rule(Laplace(), batch, found), jnp.zeros_like(found.point.value)
    if other is not None:
        is_relevant = jnp.exp(other.log_ratio) * other.distance > _NEGLIGIBLE_SHIFT
        distance = jnp.where(is_relevant, other.distance, 0)
    inputs = batch, outcome.gaussian
    with use_tracing_defaults():
        mean, is_resolved, plan = _refine_mean(*jax.lax.stop_gradient(inputs), found.ok, distance)
    leaves, structure = jax.tree.flatten((*inputs, plan))
    mean = mask_with_nan(is_resolved, attach_jvp_rule(mean, leaves, _PlanDerivative(structure)))
    return outcome._replace(estimate=outcome.estimate._replace(mean=mean))


class _MeanPlan(NamedTuple):
    """The rules behind a mean."""

    grid_level: jax.Array
    batch_count: jax.Array
    uses_candidate: jax.Array


class _PosteriorMoments(NamedTuple):
    """Of the observable, with shape (outputs, lanes)."""

    mean: jax.Array
    sd: jax.Array

    def get_tolerance(self, fraction: float, nodes: NodeEvaluator) -> jax.Array:
        """That fraction of the standard deviation, plus rounding."""
        rounding = 4 * jnp.finfo(self.sd.dtype).eps
        relative = fraction + rounding * (1 + jnp.abs(nodes.gaussian.value))
        return relative[None] * self.sd + rounding * jnp.abs(self.mean)


@dataclass(frozen=True)
class _CentredPowers:
    """The observable less `centre`, and its square, whose mean then does not cancel."""

    observable: LaneFunction
    centre: jax.Array

    @property
    def max_array_size(self) -> int:
        return self.observable.max_array_size

    def __call__(self, x: Coordinates) -> jax.Array:
        deviation = self.observable(x) - self.centre
        return jnp.concatenate([deviation, deviation**2])

    def to_moments(self, means: jax.Array) -> _PosteriorMoments:
        first, second = jnp.split(means, 2)
        return _PosteriorMoments(self.centre + first, jnp.sqrt(jnp.maximum(second - first**2, 0)))


def _refine_mean(
    batch: IntegralBatch, gaussian: GaussianApproximation, is_active: jax.Array, distance: jax.Array
) -> tuple[jax.Array, jax.Array, _MeanPlan]:
    """The means, whether each is within tolerance, and how they were computed."""
    assert batch.observable is not None
    at_mode = batch.observable(to_coordinates(gaussian.mode))
    powers = _CentredPowers(batch.observable, jnp.where(jnp.isfinite(at_mode), at_mode, 0))
    nodes = NodeEvaluator(batch._replace(observable=powers), gaussian)
    if has_grid := has_grid_sequence(nodes.dimension):
        level, candidate, is_converged = _refine_grid(nodes, powers, is_active, distance)
    else:
        level, is_converged = jnp.array(0), jnp.zeros(at_mode.shape, bool)
        candidate = _compute_candidate(batch, gaussian, level)
    # Two grids can agree by chance on a step function.
    functions = find_functions(batch.observable)
    has_jumps = any(g.program.uses_primitive(_DISCONTINUOUS, g.latent_indices) for g in functions)
    is_final, is_covered = is_converged & (not has_jumps), distance <= SAMPLING_RADIUS - MODE_WIDTH
    count, sample, error = _draw_batches(nodes, powers, (is_active & is_covered)[None] & ~is_final)
    is_precise = is_covered[None] & (error <= sample.get_tolerance(_SAMPLING_TOLERANCE, nodes))
    margin = (2 if has_jumps else 4) * error + sample.get_tolerance(0, nodes)
    is_confirmed = (jnp.abs(candidate - sample.mean) <= margin) & (is_converged | (not has_grid))
    plan = _MeanPlan(level, count, is_final | is_confirmed)
    return jnp.where(plan.uses_candidate, candidate, sample.mean), is_final | is_precise, plan


def _refine_grid(
    nodes: NodeEvaluator, powers: _CentredPowers, is_active: jax.Array, distance: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The last level, the means there, and whether each had stopped changing."""
    rounding = 16 * jnp.finfo(distance.dtype).eps * jnp.abs(nodes.gaussian.value)

    def refine(state: _LoopState) -> _LoopState:
        level, last_mean, _, last_log_value = state
        grid = select_grid(nodes.dimension, level + 1)
        estimate = grid.sum_nodes(nodes)
        assert estimate.mean is not None
        moments = powers.to_moments(estimate.mean)
        is_covered = jnp.abs(estimate.log_value - last_log_value) <= _LOG_VALUE_TOLERANCE + rounding
        is_covered &= distance <= grid.rule[0].max().astype(distance.dtype) - MODE_WIDTH
        is_stable = jnp.abs(moments.mean - last_mean) <= moments.get_tolerance(
            _GRID_TOLERANCE, nodes
        )
        # What is constant at all nodes may vary between them.
        is_stable &= moments.sd > 0
        return level + 1, moments.mean, is_covered[None] & is_stable, estimate.log_value

    def is_unfinished(state: _LoopState) -> jax.Array:
        return (state[0] + 1 < DEFAULT_LEVEL_COUNT) & jnp.any(is_active[None] & ~state[2])

    unknown = jnp.full_like(powers.centre, jnp.nan)
    initial = jnp.array(-1), unknown, jnp.zeros(unknown.shape, bool), unknown[0]
    return jax.lax.while_loop(is_unfinished, refine, initial)[:3]


def _draw_batches(
    nodes: NodeEvaluator, powers: _CentredPowers, is_required: jax.Array
) -> tuple[jax.Array, _PosteriorMoments, jax.Array]:
    """Draw batches until the required means are precise. Returns their number, the pooled moments,
    and the standard errors of the means by the method of batch means."""

    def pool_batches(state: _LoopState) -> tuple[_PosteriorMoments, jax.Array]:
        count, weight, weighted, squares = state
        shift = jnp.split(weighted / weight, 2)[0]
        variance = squares[2] - 2 * shift * squares[1] + shift**2 * squares[0]
        error = jnp.sqrt(jnp.maximum(variance, 0) * count / (count - 1)) / weight
        # Where a few batches have all the weight, their spread says nothing.
        is_degenerate = weight**2 < _MIN_BATCHES / 2 * squares[0]
        return powers.to_moments(weighted / weight), jnp.where(is_degenerate, jnp.inf, error)

    def add_batch(state: _LoopState) -> _LoopState:
        weight, means = _draw_batch(nodes, state[0].astype(jnp.int32))
        squares = jnp.stack([weight**2 * jnp.split(means, 2)[0] ** k for k in range(3)])
        return state[0] + 1, state[1] + weight, state[2] + weight * means, state[3] + squares

    def is_unfinished(state: _LoopState) -> jax.Array:
        (moments, error), count = pool_batches(state), state[0]
        is_imprecise = error > moments.get_tolerance(_SAMPLING_TOLERANCE, nodes)
        return jnp.any(is_required & (is_imprecise | (count < _MIN_BATCHES))) & (
            count < _MAX_BATCHES
        )

    zero = jnp.zeros_like(powers.centre)
    initial = (
        jnp.zeros((), zero.dtype),
        zero[:1],
        jnp.concatenate([zero] * 2),
        jnp.stack([zero] * 3),
    )
    end = jax.lax.while_loop(is_unfinished, add_batch, initial)
    return end[0], *pool_batches(end)


def _draw_batch(nodes: NodeEvaluator, index: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A batch's weight, of shape (1, lanes), and its means."""
    estimate = Sample(jax.random.key(index), _BATCH_PAIRS).sum_nodes(nodes)
    assert estimate.mean is not None
    laplace = compute_log_gaussian_integral(nodes.batch, nodes.gaussian)
    return jnp.exp(estimate.log_value - laplace)[None], estimate.mean


def _compute_candidate(
    batch: IntegralBatch, gaussian: GaussianApproximation, level: jax.Array
) -> jax.Array:
    def compute_mean(method: Method) -> jax.Array:
        mean = method.estimate_integral(batch, gaussian).mean
        assert mean is not None
        return mean

    if not has_grid_sequence(dimension := batch.format.dimension):
        return compute_mean(Laplace(correction=dimension <= MAX_CORRECTION_DIMENSION))
    counts = list_alternating_counts(dimension)[:DEFAULT_LEVEL_COUNT]
    return jax.lax.switch(level, [partial(compute_mean, Quadrature(count)) for count in counts])


def _replay_plan(
    batch: IntegralBatch, gaussian: GaussianApproximation, plan: _MeanPlan
) -> jax.Array:
    """The means again, in loops of fixed length."""
    candidate = _compute_candidate(batch, gaussian, plan.grid_level)
    nodes, zero = NodeEvaluator(batch, gaussian), jnp.zeros_like(candidate)

    @partial(jax.checkpoint, prevent_cse=False)
    def weigh_batch(index: jax.Array) -> tuple[jax.Array, jax.Array]:
        weight, means = jax.lax.cond(
            index < plan.batch_count, lambda: _draw_batch(nodes, index), lambda: (zero[:1], zero)
        )
        return weight, weight * means

    def add_batch(index: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        return tuple(map(jnp.add, sums, weigh_batch(jnp.int32(index))))

    def select_sample() -> jax.Array:
        weight, weighted = jax.lax.fori_loop(0, _MAX_BATCHES, add_batch, (zero[:1], zero))
        return jnp.where(
            plan.uses_candidate, candidate, weighted / jnp.where(weight > 0, weight, 1)
        )

    return jax.lax.cond(plan.batch_count > 0, select_sample, lambda: candidate)


@dataclass(frozen=True)
class _PlanDerivative:
    """The JVP rule of a mean, whose inputs are the flattened arguments of `_replay_plan`."""

    structure: "jax.tree_util.PyTreeDef"

    def __call__(self, _: jax.Array, inputs: Sequence[jax.Array], tangents: Tangents) -> jax.Array:
        return compute_jvp(lambda *x: _replay_plan(*self.structure.unflatten(x)), inputs, tangents)
