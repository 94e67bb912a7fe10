"""The starting points of a multistart."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from laplace_jax.aliases import Array
from laplace_jax.integrands.integrand import IntegralBatch
from laplace_jax.solvers.newton import ModeSearchResult
from laplace_jax.tracing.device import get_working_set_size
from laplace_jax.tracing.function import is_reversible
from laplace_jax.tracing.latents import to_coordinates
from laplace_jax.tracing.replay import hoist_invariants

_MIN_DISTANCE, _MAX_DISTANCE = 2.5, 100.0
_POINTS_PER_SPHERE = 2048

type _Candidate = tuple[jax.Array, jax.Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Multistart:
    """The starts from which to look for secondary modes, in the order of these fields."""

    population_count: int = field(default=0, metadata={"static": True})
    """The model's `latent`, and then pairs around it that are spread like the lanes' modes."""
    distant_count: int = field(default=0, metadata={"static": True})
    """Pairs from 2.5 to 100 standard deviations from the mode."""
    sphere_count: int = field(default=0, metadata={"static": True})
    """The highest of many random points on each of this many spheres around the mode."""
    is_exhaustive: bool = field(default=False, metadata={"static": True})
    """If false, a model with a while loop gets no start that is far beyond the latents' scale."""
    radii: Array | None = None
    """Distances, in standard deviations, beyond which to measure the mass of secondary modes."""
    limits: Array | None = None
    """For each lane, how many of the starts to try. The default is all."""

    @property
    def start_count(self) -> int:
        return self.population_count + self.distant_count + self.sphere_count


def generate_restart_offsets(dimension: int, count: int) -> np.ndarray:
    """(count, dimension): offsets in standard deviations, in opposite pairs.

    Any prefix spreads over the distances, by the golden ratio; the first pair is at 20.
    Coordinate axes alternate with random directions, since modes often differ in one coordinate.
    """
    pair = np.arange(-(-count // 2))
    fraction = (0.57 + pair * (np.sqrt(5) - 1) / 2) % 1
    directions = np.random.default_rng(0).normal(size=(len(pair), dimension))
    directions[1::2] = pair[1::2, None] // 2 % dimension == np.arange(dimension)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    offsets = _MIN_DISTANCE * (_MAX_DISTANCE / _MIN_DISTANCE) ** fraction[:, None] * directions
    return np.stack([offsets, -offsets], axis=1).reshape(-1, dimension)[:count]


def generate_start(
    batch: IntegralBatch,
    found: ModeSearchResult,
    initial: jax.Array,
    restart_count: int,
    multistart: Multistart,
    index: jax.Array,
) -> jax.Array:
    """Start number `index`, where the solver's restarts precede those of `multistart`."""
    format, mode, dtype = batch.format, found.point.x, initial.dtype
    multistart_index = index - restart_count
    distant_index = jnp.where(
        multistart_index < 0, index, multistart_index - multistart.population_count
    )
    count = max(restart_count, multistart.distant_count)
    tables = [jnp.asarray(generate_restart_offsets(size, count), dtype) for size in format.sizes]
    offset = format.join_vector([table[distant_index, :, None] for table in tables])
    factorization = format.factorize(found.point.negative_hessian)
    step = factorization.solve_transposed_factor(jnp.broadcast_to(offset, mode.shape))
    if multistart.start_count:
        spread = _estimate_spread(batch, found, initial)
        if not (multistart.is_exhaustive or is_reversible(batch.integrand)):
            # From an extreme start, an adaptive ODE solver runs to its step limit in every solve.
            limited = step / jnp.hypot(1, step / (3 * jnp.hypot(spread, mode)))
            step = jnp.where(multistart_index < 0, step, limited)
        if multistart.population_count:
            target = initial + spread * _draw_population_offset(
                batch, mode, multistart, multistart_index
            )
            step = jnp.where((multistart_index >= 0) & (distant_index < 0), target - mode, step)
    # A lane without a mode is restarted in units of the size of its initial value.
    step = format.select(found.ok, step, (1 + jnp.abs(initial)) * offset / 10)
    start = _take_bounded_step(batch, format.select(found.ok, mode, initial), step)
    if multistart.population_count:
        start = jnp.where(multistart_index == 0, initial, start)
    if not multistart.sphere_count:
        return start
    sphere = distant_index - multistart.distant_count
    radii = jnp.geomspace(_MIN_DISTANCE, _MAX_DISTANCE, multistart.sphere_count, dtype=dtype)
    radius = radii[sphere]
    key = jax.random.fold_in(jax.random.key(1), jnp.abs(sphere))
    is_sphere = (multistart_index >= 0) & (sphere >= 0)
    return jax.lax.cond(is_sphere, lambda: _search_sphere(batch, found, radius, key), lambda: start)


def _take_bounded_step(batch: IntegralBatch, x: jax.Array, step: jax.Array) -> jax.Array:
    """Compressed and not clipped, so that the starts stay distinct and off the bounds."""
    if batch.box is None:
        return x + step
    margin = jnp.where(step > 0, batch.box.upper - x, x - batch.box.lower)
    return x + step / jnp.hypot(1, step / jnp.maximum(margin, jnp.finfo(x.dtype).tiny))


def _estimate_spread(
    batch: IntegralBatch, found: ModeSearchResult, initial: jax.Array
) -> jax.Array:
    """The root mean square distance of each factor's latents from their initial value."""
    format = batch.format
    squares = (found.point.x - initial) ** 2 + 1 / found.pivots
    parts = zip(format.split_vector(squares), format.broadcast_to_levels(found.ok), strict=True)
    return format.join_vector([x.mean(axis=1, where=ok[None])[:, None] ** 0.5 for x, ok in parts])


def _draw_population_offset(
    batch: IntegralBatch, mode: jax.Array, multistart: Multistart, index: jax.Array
) -> jax.Array:
    """In units of the spread, with a direction of its own in each level."""
    pair_count = multistart.population_count // 2
    radii = np.repeat([1.5, *np.linspace(2.25, 0.7, pair_count - 1)], 2) * np.tile(
        [1, -1], pair_count
    )
    # A multiplicative hash, since a random number generator takes long to compile.
    entries = jnp.arange(len(mode))[:, None] + len(mode) * batch.format.broadcast_from_blocks(
        batch.ids
    )
    bits = (entries * pair_count + (index + 1) // 2).astype(jnp.uint32) * np.uint32(0x9E3779B9)
    bits = (bits ^ bits >> 15) * np.uint32(0x85EBCA6B)
    parts = batch.format.split_vector(bits.astype(mode.dtype) / 2.0**31 - 1)
    directions = [x * jax.lax.rsqrt(jnp.mean(x**2, axis=0, keepdims=True)) for x in parts]
    return jnp.asarray([0, *radii], mode.dtype)[index] * batch.format.join_vector(directions)


def _search_sphere(
    batch: IntegralBatch, found: ModeSearchResult, radius: jax.Array, key: jax.Array
) -> jax.Array:
    """In many dimensions a narrow mode's basin fills a tiny angle, which a few hundred searches
    miss. A value costs far less than a search."""
    format, mode = batch.format, found.point.x
    unwhiten = hoist_invariants(
        format.factorize(found.point.negative_hessian).solve_transposed_factor, mode
    )
    evaluate = hoist_invariants(lambda x: batch.integrand(to_coordinates(x)), mode)
    size = get_working_set_size() // max(batch.integrand.max_array_size, mode.size)
    size = max(1, min(size, _POINTS_PER_SPHERE))

    def draw_point(key: jax.Array) -> _Candidate:
        noise = jnp.broadcast_to(jax.random.normal(key, (len(mode), 1), mode.dtype), mode.shape)
        scale = format.broadcast_from_blocks(radius * jax.lax.rsqrt(format.dot(noise, noise)))
        x = _take_bounded_step(batch, mode, unwhiten(scale * noise))
        return jnp.nan_to_num(evaluate(x), nan=-jnp.inf), x

    def keep_highest(best: _Candidate, keys: jax.Array) -> tuple[_Candidate, None]:
        values, points = jax.vmap(draw_point)(keys)
        index = format.broadcast_from_blocks(values.argmax(axis=0))[None]
        highest = values.max(axis=0), jnp.take_along_axis(points, index, axis=0)[0]
        return format.select(highest[0] > best[0], highest, best), None

    keys = jax.random.split(key, (_POINTS_PER_SPHERE // size, size))
    lowest = jnp.full_like(found.point.value, -jnp.inf)
    return jax.lax.scan(keep_highest, (lowest, mode), keys)[0][1]
