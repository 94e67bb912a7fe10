"""Newton's method with a backtracking line search (Nocedal and Wright, 2006), for all lanes.

Each pass of one loop evaluates a trial point per lane, which that lane accepts or rejects. The
user's function is therefore compiled once, and the line search needs no loop of its own. Every
test is on the log integrand or on distances in standard deviations, so none depends on units.
"""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

import jax
import jax.numpy as jnp

from laplace_jax.integrands.integrand import Box, IntegralBatch, TaylorExpansion
from laplace_jax.linalg.format import HessianFormat
from laplace_jax.solvers.direction import Direction, Tolerances, choose_direction
from laplace_jax.solvers.implicit import GaussianApproximation
from laplace_jax.solvers.status import Status
from laplace_jax.tracing.manual_axes import cast_to_varying, get_varying_axes

_RUNNING = -1
_MAX_PIVOT_CHANGE = 0.05
_DIVERGENCE_THRESHOLD, _DIVERGENCE_MIN_STEPS = 1e18, 20


@jax.tree_util.register_static
@dataclass(frozen=True)
class Newton:
    """The search for the mode.

    Args:
        max_steps: The most steps to take. Shortening a step does not count as another.
        tolerance: The distance from the mode, in standard deviations, at which to stop. The
            default is 4e-11 in float64 and 2e-5 in float32.
        restarts: Further searches, from 2.5 to 100 standard deviations away. The mode that holds
            the most mass is kept, and the integral still covers that mode alone.
    """

    max_steps: int = 100
    tolerance: float | None = None
    restarts: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.max_steps, Integral) or self.max_steps < 1:
            raise ValueError(f"max_steps must be a positive integer, not {self.max_steps!r}.")
        if not isinstance(self.restarts, Integral) or self.restarts < 0:
            raise ValueError(f"restarts must be an integer from 0, not {self.restarts!r}.")
        if self.tolerance is not None and not 0 < self.tolerance < 1:
            raise ValueError(f"tolerance must lie between 0 and 1, not {self.tolerance!r}.")


class ModeSearchResult(NamedTuple):
    point: TaylorExpansion
    status: jax.Array
    steps: jax.Array
    start_value: jax.Array
    pivots: jax.Array
    """Of the factorisation at `point`."""

    @property
    def ok(self) -> jax.Array:
        return self.status == int(Status.OK)

    @property
    def approximation(self) -> GaussianApproximation:
        return GaussianApproximation(self.point.x, self.point.value, self.point.negative_hessian)

    def compute_log_mass(self, batch: IntegralBatch) -> jax.Array:
        """Laplace's value less its constant, which ranks the modes of one integrand."""
        counts = 1 if batch.multiplicity is None else batch.multiplicity
        return self.point.value - batch.format.sum_blocks(counts * jnp.log(self.pivots)) / 2


class _NewtonState(NamedTuple):
    point: TaylorExpansion
    status: jax.Array
    steps: jax.Array
    start_value: jax.Array
    direction: Direction
    length: jax.Array
    """The step length of the next trial point."""


def run_newton(
    format: HessianFormat,
    expand: Callable[[jax.Array], TaylorExpansion],
    start: jax.Array,
    box: Box | None,
    is_active: jax.Array,
    solver: Newton,
) -> ModeSearchResult:
    """Search for a mode in the active lanes. The others get the status `MAX_STEPS`."""
    tolerances = Tolerances.from_dtype(start.dtype)
    max_distance = _DIVERGENCE_THRESHOLD * (1 + format.max_blocks(jnp.abs(start)))

    def advance(state: _NewtonState) -> _NewtonState:
        old, status, steps, start_value = state[:4]
        is_running, is_first = status == _RUNNING, steps < 0
        trial = old.x + format.broadcast_from_blocks(state.length) * state.direction.step
        new = expand(trial if box is None else jnp.clip(trial, *box))
        is_accepted, length = _update_line_search(format, state, new, tolerances)
        is_accepted &= is_running
        point, steps = format.select(is_accepted, new, old), steps + is_accepted
        direction = choose_direction(format, point, box, state.direction, is_accepted)
        can_extend = ~direction.is_at_saddle & (~direction.is_definite | (direction.slope > 100))
        length = jnp.where(is_accepted & ~can_extend, 1, length)
        is_converged, is_flat = _test_convergence(format, state, direction, solver, tolerances)
        is_exhausted = jnp.where(
            direction.is_at_saddle,
            jnp.abs(length) < tolerances.fine,
            length * direction.slope < tolerances.eps,
        )
        is_far = format.max_blocks(jnp.abs(point.x)) > max_distance
        is_far |= point.value > _DIVERGENCE_THRESHOLD
        is_last = steps >= solver.max_steps
        # The first condition that holds decides.
        conditions = {
            Status.NONFINITE_START: is_first & ~is_accepted,
            Status.OK: is_accepted & is_converged,
            Status.NO_MAXIMUM: is_far & (steps >= _DIVERGENCE_MIN_STEPS),
            Status.FLAT: is_accepted & is_flat | direction.is_at_saddle & (is_exhausted | is_last),
            Status.STALLED: ~is_accepted & (is_exhausted | ~jnp.isfinite(direction.slope)),
            Status.MAX_STEPS: is_last,
        }
        for code, condition in reversed(conditions.items()):
            status = jnp.where(is_running & condition, int(code), status)
        start_value = jnp.where(is_first, new.value, start_value)
        return _NewtonState(point, status, steps, start_value, direction, length)

    # The start is the first trial point, at the end of a step of length zero.
    point, status, steps, start_value, _ = create_empty_result(format, start, len(is_active))
    zero, false = jnp.zeros_like(start_value), jnp.zeros_like(is_active)
    direction = Direction(jnp.zeros_like(start), zero, false, jnp.ones_like(start), false, zero + 1)
    status = jnp.where(is_active, _RUNNING, status)
    initial = _NewtonState(point, status, steps - 1, start_value, direction, zero)
    initial = cast_to_varying(initial, get_varying_axes(start))
    end = jax.lax.while_loop(lambda state: jnp.any(state.status == _RUNNING), advance, initial)
    steps = jnp.maximum(end.steps, 0)
    return ModeSearchResult(end.point, end.status, steps, end.start_value, end.direction.pivots)


def create_empty_result(format: HessianFormat, start: jax.Array, count: int) -> ModeSearchResult:
    lowest, zero = jnp.full(count, -jnp.inf, start.dtype), jnp.zeros_like(start)
    point = TaylorExpansion(start, lowest, zero, format.create_zero_hessian(start))
    status = jnp.full(count, int(Status.MAX_STEPS), jnp.int32)
    return ModeSearchResult(point, status, jnp.zeros(count, jnp.int32), lowest, zero)


def _update_line_search(
    format: HessianFormat, state: _NewtonState, new: TaylorExpansion, tolerances: Tolerances
) -> tuple[jax.Array, jax.Array]:
    """Whether to accept the trial point, and the next step length."""
    old, direction, length = state.point, state.direction, state.length
    step, gain = new.x - old.x, new.value - old.value
    start_slope, end_slope = format.dot(old.gradient, step), format.dot(new.gradient, step)
    rounding = 16 * tolerances.eps * jnp.abs(old.value)
    satisfies_armijo = (start_slope > 0) & (gain >= 1e-4 * start_slope)
    # Near the mode the gain is lost in rounding, but the slope still shows progress.
    satisfies_wolfe = jnp.abs(end_slope) < 0.9 * start_slope
    satisfies_wolfe &= gain > -rounding - 100 * tolerances.fine
    is_near_mode = direction.is_definite & (direction.slope <= tolerances.coarse**2)
    is_better = satisfies_armijo | satisfies_wolfe | is_near_mode
    is_better = jnp.where(direction.is_at_saddle, gain > rounding + tolerances.fine, is_better)
    checksum = new.value + format.sum_blocks(new.gradient) + format.sum_blocks(new.negative_hessian)
    is_accepted = jnp.isfinite(checksum) & (is_better | (state.steps < 0))

    # On an exponential, Newton's steps have a fixed length, so they are extended.
    is_steep = (length >= 1) & (end_slope > jnp.where(length > 1, 0, 0.3 * start_slope))
    longer = jnp.where(is_steep & ~direction.is_at_saddle, 2 * length, 1)
    interpolated = 0.5 * start_slope / (start_slope - gain)
    factor = jnp.where(interpolated > 0.1, jnp.minimum(interpolated, 0.5), 0.1)
    # From a saddle, the ascent may be on either side.
    shorter = length * jnp.where(direction.is_at_saddle, -0.5, factor)
    return is_accepted, jnp.where(is_accepted, longer, shorter)


def _test_convergence(
    format: HessianFormat,
    state: _NewtonState,
    direction: Direction,
    solver: Newton,
    tolerances: Tolerances,
) -> tuple[jax.Array, jax.Array]:
    """After an accepted step: whether it reached a mode, and whether it found a flat maximum.

    A small Newton decrement alone would also accept -x⁴ and -exp(-x). They differ from a
    mode in that their pivots keep changing, however short the step.
    """
    previous = state.direction
    is_full_step = previous.is_definite & direction.is_definite & (state.length == 1)
    last_decrement, decrement = jnp.sqrt(previous.slope), jnp.sqrt(direction.slope)
    change = format.max_blocks(jnp.abs(direction.pivots / previous.pivots - 1))
    is_stable = change <= _MAX_PIVOT_CHANGE
    tolerance = solver.tolerance or tolerances.eps ** (2 / 3)
    is_close = (decrement <= tolerance) & (decrement * change <= tolerance * last_decrement)
    if solver.tolerance is not None:
        is_close &= is_stable
    is_rounding = (last_decrement <= tolerances.coarse) & (decrement >= last_decrement / 2)
    is_flat = (last_decrement <= tolerances.fine) & ~is_stable
    return is_full_step & (is_close | is_rounding & is_stable), is_full_step & is_flat
