"""Find each lane's mode from a sequence of starts, and the secondary modes that they lead to.

All starts share one loop, so that Newton's method is compiled once.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from laplace_jax.integrands.integrand import IntegralBatch
from laplace_jax.linalg import lanes
from laplace_jax.linalg.format import HessianFormat
from laplace_jax.solvers.implicit import GaussianApproximation
from laplace_jax.solvers.mode import build_mode_search
from laplace_jax.solvers.newton import ModeSearchResult, Newton, create_empty_result
from laplace_jax.solvers.starts import Multistart, generate_start
from laplace_jax.solvers.status import Status
from laplace_jax.tracing.manual_axes import cast_to_varying, compute_if_any, get_varying_axes
from laplace_jax.tracing.rules import use_tracing_defaults

MODE_WIDTH = 2.0
"""A rule covers a mode if its points extend this many standard deviations beyond it."""
_SAME_MODE_DISTANCE = 0.1
# A warm start this far below its mode (ten standard deviations, for every ten latents) is stale.
_STALE_GAIN = 50.0
_WARM, _COLD = -2, -1


class SecondaryMode(NamedTuple):
    """The other mode with the most mass. Where there is none, `log_ratio` is minus infinity."""

    approximation: GaussianApproximation
    log_ratio: jax.Array
    """Of its mass to that of the primary mode."""
    distance: jax.Array
    """In the primary mode's standard deviations; with several factors, of the farthest level."""
    failed_height: jax.Array
    """The highest log integrand, less the mode's, at which a search ended away from any mode."""
    gains: jax.Array | None
    """For each of `Multistart.radii`, the most that one mode beyond it adds to the log integral."""

    @property
    def exists(self) -> jax.Array:
        return self.log_ratio > -jnp.inf


class Modes(NamedTuple):
    primary: ModeSearchResult
    secondary: SecondaryMode | None = None


@use_tracing_defaults()
def find_modes(
    batch: IntegralBatch,
    solver: Newton,
    initial: jax.Array,
    warm_start: jax.Array | None = None,
    multistart: Multistart | None = None,
) -> Modes:
    """Nothing here is differentiated: see `attach_implicit_derivatives`.

    Where the warm start fails or is stale, `initial` is tried too. The solver's restarts follow,
    and the mode with the most mass becomes the primary one. The starts of `multistart` come last.
    """
    batch, initial, warm_start = jax.lax.stop_gradient((batch, initial, warm_start))
    format, axes = batch.format, get_varying_axes((batch, initial, warm_start))
    is_active = jnp.ones(len(batch.ids), bool) if batch.is_empty is None else ~batch.is_empty
    initial = jnp.broadcast_to(initial, format.get_vector_shape(len(is_active)))
    initial, is_active = cast_to_varying((initial, is_active), axes)
    search, starts = build_mode_search(batch, solver, initial), multistart or Multistart()
    if warm_start is None and not solver.restarts and multistart is None:
        return Modes(search(initial, is_active))
    limits = solver.restarts + (starts.start_count if starts.limits is None else starts.limits)

    def try_start(state: tuple[jax.Array, Modes, jax.Array]) -> tuple[jax.Array, Modes, jax.Array]:
        index, (best, secondary), is_pending = state
        start = initial
        if warm_start is not None:
            start = jnp.where((index == _WARM) & jnp.isfinite(warm_start), warm_start, initial)
        if solver.restarts or multistart is not None:
            arguments, direct = (batch, best, initial, solver.restarts, starts, index), start
            start = compute_if_any(
                is_pending & (index >= 0),
                lambda: jnp.where(index >= 0, generate_start(*arguments), direct),
                lambda: direct,
            )
        found, is_primary = search(start, is_pending), is_pending & (index < solver.restarts)
        if (previous := secondary) is not None:
            is_other = is_pending & ~is_primary
            secondary = compute_if_any(
                is_other,
                lambda: _update_secondary(batch, starts, Modes(best, previous), found, is_other),
                lambda: previous,
            )
        has_more_mass = ~best.ok | (found.compute_log_mass(batch) > best.compute_log_mass(batch))
        # If all starts fail, the status is that of the search from `initial`.
        is_better = is_primary & jnp.where(found.ok, has_more_mass, ~best.ok & (index < 0))
        steps = best.steps + jnp.where(is_primary, found.steps, 0)
        primary = format.select(is_better, found, best)._replace(steps=steps)

        max_gain = _STALE_GAIN * jnp.maximum(1, format.count_latents(start) / 10)
        is_stale = ~found.ok | (found.point.value - found.start_value > max_gain)
        needs_cold = (index == _WARM) & is_active & is_stale & format.max_blocks(start != initial)
        index = jnp.where(needs_cold.any(), _COLD, jnp.maximum(index + 1, 0))
        is_next = is_active & (index < limits) & ((index < solver.restarts) | primary.ok)
        return index, Modes(primary, secondary), jnp.where(index == _COLD, needs_cold, is_next)

    modes = Modes(create_empty_result(format, initial, len(is_active)))
    if multistart is not None:
        lowest = modes.primary.start_value
        zero = jnp.zeros_like(lowest)
        gains = None if starts.radii is None else jnp.tile(zero[None], (len(starts.radii), 1))
        modes = Modes(modes[0], SecondaryMode(modes[0].approximation, lowest, zero, lowest, gains))
    state = cast_to_varying(
        (jnp.array(_COLD if warm_start is None else _WARM), modes, is_active), axes
    )
    return jax.lax.while_loop(lambda state: state[2].any(), try_start, state)[1]


def compute_squared_distances(
    format: HessianFormat, approximation: GaussianApproximation, x: jax.Array
) -> list[jax.Array]:
    """For each factor, the terms (size, levels) of each level's squared Mahalanobis distance."""
    steps = format.split_vector(x - approximation.mode)
    blocks = format.get_diagonal_blocks(approximation.negative_hessian)
    return [step * lanes.multiply_vector(h, step) for h, step in zip(blocks, steps, strict=True)]


def _update_secondary(
    batch: IntegralBatch,
    multistart: Multistart,
    modes: Modes,
    found: ModeSearchResult,
    is_active: jax.Array,
) -> SecondaryMode:
    (primary, secondary), format = modes, batch.format
    assert secondary is not None
    terms = compute_squared_distances(format, primary.approximation, found.point.x)
    by_level = [jnp.sqrt(jnp.broadcast_to(x.sum(axis=0, keepdims=True), x.shape)) for x in terms]
    distance = format.max_blocks(format.join_vector(by_level))
    is_distinct = is_active & (distance > _SAME_MODE_DISTANCE)
    log_ratio = found.compute_log_mass(batch) - primary.compute_log_mass(batch)
    log_ratio = jnp.where(is_distinct & found.ok, log_ratio, -jnp.inf)
    height = found.point.value - primary.point.value
    height = jnp.where(found.status == Status.NO_MAXIMUM, jnp.inf, height)
    failed_height = jnp.fmax(
        secondary.failed_height, jnp.where(is_distinct & ~found.ok, height, -jnp.inf)
    )
    gains = secondary.gains
    if gains is not None and multistart.radii is not None:
        # Levels that changed modes together could each have done so alone.
        moved = format.join_vector([(x > 1).astype(x.dtype) / len(x) for x in by_level])
        moved_count = jnp.maximum(format.sum_blocks(moved), 1)
        gain = moved_count * jnp.logaddexp(0, log_ratio / moved_count)
        gains = jnp.fmax(
            gains, jnp.where(distance[None] > multistart.radii[:, None], gain[None], 0)
        )
    candidate = found.approximation, log_ratio, distance
    largest = format.select(log_ratio > secondary.log_ratio, candidate, secondary[:3])
    return SecondaryMode(*largest, failed_height, gains)
