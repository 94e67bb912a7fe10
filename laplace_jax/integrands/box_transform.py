"""Map latents in a box to an unbounded scale: the log of the distance to one bound, or the logit.

With the Jacobian, a density that is large or infinite on a bound has an interior mode there.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from laplace_jax.tracing.latents import describe_latents


@dataclass(frozen=True, eq=False)
class BoxTransform[Tree]:
    """Each field has the structure of the latents. An absent bound is infinite."""

    lower: Tree
    upper: Tree
    origin: Tree
    """Maps to 0, so that bounds far from it cost no precision."""

    @classmethod
    def from_bounds(cls, latent: Tree, bounds: object) -> Self:
        latents = describe_latents(latent, ())
        sides = latents.check_bounds(bounds)
        assert sides is not None
        lower, upper = (latents.structure.unflatten(side) for side in sides)
        return cls(lower, upper, latent)

    def constrain(self, unconstrained: Tree) -> Tree:
        """Leaves may have leading axes, here and in `unconstrain`."""
        return self._map_leaves(_constrain, self._map_leaves(_clamp, unconstrained))

    def unconstrain(self, latent: Tree) -> Tree:
        """A value on or beyond a bound maps to 0, and NaN stays NaN."""
        return self._map_leaves(_unconstrain, latent)

    def transform_log_density(
        self, function: Callable[..., jax.Array], has_jacobian: bool
    ) -> Callable[..., jax.Array]:
        """`function(latents, *args)` on the unbounded scale.

        Floats cannot come arbitrarily near a bound. Beyond the nearest usable point the log density
        is extrapolated linearly, which is exact for a power of the distance.
        """

        def evaluate(unconstrained: Tree, *args: object) -> jax.Array:
            clamped = self._map_leaves(_clamp, unconstrained)
            value, extrapolation = jax.jvp(
                lambda x: function(self._map_leaves(_constrain, x), *args) * 1.0,
                (clamped,),
                (jax.tree.map(jnp.subtract, unconstrained, clamped),),
            )
            if not has_jacobian:
                return value + extrapolation
            log_jacobians = jax.tree.leaves(self._map_leaves(_compute_log_jacobian, unconstrained))
            return value + extrapolation + sum(map(jnp.sum, log_jacobians))

        return evaluate

    def _map_leaves(self, function: Callable[..., jax.Array], tree: Tree) -> Tree:
        return jax.tree.map(function, tree, self.lower, self.upper, self.origin)


class _Interval(NamedTuple):
    """Where a bound is absent, it is 0 and the distance from the origin to it is 1."""

    has_lower: jax.Array
    has_upper: jax.Array
    lower: jax.Array
    upper: jax.Array
    origin: jax.Array
    lower_gap: jax.Array
    upper_gap: jax.Array

    @classmethod
    def broadcast(cls, value: ArrayLike, *limits: ArrayLike) -> tuple[jax.Array, "_Interval"]:
        """From the lower bound, the upper bound and the origin, in the dtype of `value`."""
        arrays = (jnp.asarray(x, jnp.result_type(float, value)) for x in (value, *limits))
        value, lower, upper, origin = jnp.broadcast_arrays(*arrays)
        has_lower, has_upper = jnp.isfinite(lower), jnp.isfinite(upper)
        margin = jnp.minimum((upper - lower) / 2, 1)
        origin = jnp.where(origin <= lower, lower + margin, origin)
        origin = jax.lax.stop_gradient(jnp.where(origin >= upper, upper - margin, origin))
        lower, upper = jnp.where(has_lower, lower, 0), jnp.where(has_upper, upper, 0)
        lower_gap = jnp.where(has_lower, origin - lower, 1)
        upper_gap = jnp.where(has_upper, upper - origin, 1)
        return value, cls(has_lower, has_upper, lower, upper, origin, lower_gap, upper_gap)

    @property
    def is_bounded(self) -> jax.Array:
        return self.has_lower | self.has_upper


@jax.jit
def _clamp(unconstrained: ArrayLike, *limits: ArrayLike) -> jax.Array:
    """Far enough from each bound for the distance to it to be resolved, and not to overflow."""
    unconstrained, box = _Interval.broadcast(unconstrained, *limits)
    info = jnp.finfo(unconstrained.dtype)

    def get_limit(exists: jax.Array, bound: jax.Array, distance: jax.Array) -> jax.Array:
        closest = jnp.maximum(info.eps**0.6 * jnp.abs(bound) / distance, info.tiny**0.2)
        return jax.lax.stop_gradient(jnp.where(exists, jnp.maximum(-jnp.log(closest), 1), jnp.inf))

    low = -get_limit(box.has_lower, box.lower, box.lower_gap)
    high = get_limit(box.has_upper, box.upper, box.upper_gap)
    return jnp.where(unconstrained < low, low, jnp.where(unconstrained > high, high, unconstrained))


@jax.jit
def _constrain(unconstrained: ArrayLike, *limits: ArrayLike) -> jax.Array:
    unconstrained, box = _Interval.broadcast(unconstrained, *limits)
    # The point is measured from the bound that it approaches or, while near, from the origin.
    is_from_lower = box.has_lower & (~box.has_upper | (unconstrained <= 0))
    sign, bound = jnp.where(is_from_lower, 1, -1), jnp.where(is_from_lower, box.lower, box.upper)
    distance = jnp.where(is_from_lower, box.lower_gap, box.upper_gap)
    other_distance = jnp.where(is_from_lower, box.upper_gap, box.lower_gap)
    odds = jnp.where(box.has_lower & box.has_upper, distance / other_distance, 0)
    exponent = jnp.where(box.is_bounded, sign * unconstrained, 0)
    scale = sign * distance / (1 + odds * jnp.exp(exponent))
    from_bound = bound + scale * (1 + odds) * jnp.exp(exponent)
    x = jnp.where(exponent < -0.5, from_bound, box.origin + scale * jnp.expm1(exponent))
    return jnp.where(box.is_bounded, x, unconstrained)


@jax.jit
def _unconstrain(x: ArrayLike, *limits: ArrayLike) -> jax.Array:
    x, box = _Interval.broadcast(x, *limits)
    lower_offset = jnp.where(box.has_lower, (x - box.origin) / box.lower_gap, 0)
    upper_offset = jnp.where(box.has_upper, (box.origin - x) / box.upper_gap, 0)
    is_outside = (lower_offset <= -1) | (upper_offset <= -1)
    unconstrained = jnp.where(is_outside, 0, jnp.log1p(lower_offset) - jnp.log1p(upper_offset))
    return jnp.where(box.is_bounded, unconstrained, x)


def _compute_log_jacobian(unconstrained: ArrayLike, *limits: ArrayLike) -> jax.Array:
    unconstrained, box = _Interval.broadcast(unconstrained, *limits)
    log_below, log_above = jnp.log(box.lower_gap), jnp.log(box.upper_gap)
    logit = unconstrained + log_below - log_above
    two_sided = jnp.log(box.lower_gap + box.upper_gap) + logit - 2 * jax.nn.softplus(logit)
    one_sided = jnp.where(box.has_lower, log_below + unconstrained, log_above - unconstrained)
    otherwise = jnp.where(box.is_bounded, one_sided, 0)
    return jnp.where(box.has_lower & box.has_upper, two_sided, otherwise)
