"""One search for each lane's mode, with the checks that it is a proper one."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from laplace_jax.integrands.integrand import Box, IntegralBatch
from laplace_jax.solvers.direction import Tolerances
from laplace_jax.solvers.newton import ModeSearchResult, Newton, run_newton
from laplace_jax.solvers.status import Status, select_first_failure
from laplace_jax.tracing.latents import to_coordinates
from laplace_jax.tracing.manual_axes import compute_if_any
from laplace_jax.tracing.replay import hoist_invariants

_PROBE_DISTANCE = 1e-3
# Over the few steps of a search, these are faster to fuse and repeat than to store and read.
_CHEAP_PRIMITIVES = {"add", "add_any", "sub", "neg", "mul", "div", "squeeze", "slice"}


def build_mode_search(
    batch: IntegralBatch, solver: Newton, example: jax.Array
) -> Callable[[jax.Array, jax.Array], ModeSearchResult]:
    """A function of the start, which is shaped like `example`, and of the active lanes."""
    expand = hoist_invariants(batch.integrand.compute_taylor_expansion, example, _CHEAP_PRIMITIVES)

    def search(start: jax.Array, is_active: jax.Array) -> ModeSearchResult:
        start = start if batch.box is None else _move_into_interior(start, batch.box)
        found = run_newton(batch.format, expand, start, batch.box, is_active, solver)
        return found._replace(status=_verify_mode(batch, start, found))

    return search


def _move_into_interior(x: jax.Array, box: Box) -> jax.Array:
    """Densities are often infinite on their bounds."""
    margin = jnp.minimum((box.upper - box.lower) / 2, 1)
    x = jnp.where(x <= box.lower, box.lower + margin, x)
    return jnp.where(x >= box.upper, box.upper - margin, x)


def _verify_mode(batch: IntegralBatch, start: jax.Array, found: ModeSearchResult) -> jax.Array:
    point, status, box, format = found.point, found.status, batch.box, batch.format
    eps = Tolerances.from_dtype(start.dtype).eps
    if box is not None:
        margin = jnp.minimum(point.x - box.lower, box.upper - point.x)
        is_near = margin**2 * format.get_diagonal(point.negative_hessian) <= eps
        is_on_bound = (margin <= 0) | is_near & format.broadcast_from_blocks(status == Status.OK)
        status = jnp.where(format.max_blocks(is_on_bound), int(Status.MODE_ON_BOUND), status)

    # A search that starts on a flat maximum never sees the pivots change, and rounding can leave
    # them just positive. The standard deviation is then so large that a small part of it is far.
    needs_check = format.max_blocks((point.x - start) ** 2 * found.pivots < eps)
    needs_check &= status == Status.OK

    def test_drop() -> jax.Array:
        offset = jnp.full_like(start, _PROBE_DISTANCE)
        probe = point.x + format.factorize(point.negative_hessian).solve_transposed_factor(offset)
        if box is not None:
            probe = jnp.clip(probe, (point.x + box.lower) / 2, (point.x + box.upper) / 2)
        drop = point.value - batch.integrand(to_coordinates(probe))
        expected = format.count_latents(start) * _PROBE_DISTANCE**2 / 2
        return needs_check & ~(drop < expected + 0.1 + 16 * eps * jnp.abs(point.value))

    is_flat = compute_if_any(needs_check, test_drop, lambda: needs_check)
    return select_first_failure(status, (is_flat, Status.FLAT))
