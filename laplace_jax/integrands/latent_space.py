"""The map between the latents as users see them and the vectors of a Hessian format."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import jax

from laplace_jax.aliases import PyTree
from laplace_jax.integrands.integrand import Box
from laplace_jax.linalg.format import HessianFormat
from laplace_jax.tracing.latents import Bounds, LatentSpec


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LatentSpace:
    """Each field has one entry for each factor, which describes one of its levels."""

    specs: tuple[LatentSpec, ...] = field(metadata={"static": True})
    names: tuple[str, ...] | None = field(default=None, metadata={"static": True})
    """The keys of users' dicts, or None if there is one factor and no dict."""
    initial: Sequence[PyTree] = ()
    bounds: Sequence[Bounds] | None = None

    def wrap_factors(self, parts: Sequence[PyTree]) -> PyTree:
        return dict(zip(self.names, parts, strict=True)) if self.names else parts[0]

    def unwrap_factors(self, tree: PyTree) -> list[PyTree]:
        return [tree[name] for name in self.names] if self.names else [tree]

    def flatten_initial(self, format: HessianFormat) -> jax.Array:
        return self._broadcast(format, self.initial)

    def flatten_bounds(self, format: HessianFormat) -> Box | None:
        sides = zip(*self.bounds or (), strict=True)
        return Box(*(self._broadcast(format, side) for side in sides)) if self.bounds else None

    def flatten(self, format: HessianFormat, tree: PyTree) -> jax.Array:
        """From pytrees whose leaves have a leading axis for the level."""
        parts = zip(self.specs, self.unwrap_factors(tree), strict=True)
        return format.join_vector([jax.vmap(spec.flatten, out_axes=-1)(x) for spec, x in parts])

    def unflatten(self, format: HessianFormat, vector: jax.Array) -> PyTree:
        parts = zip(self.specs, format.split_vector(vector), strict=True)
        return self.wrap_factors([jax.vmap(spec.unflatten, in_axes=-1)(x) for spec, x in parts])

    def _broadcast(self, format: HessianFormat, trees: Sequence[PyTree]) -> jax.Array:
        parts = zip(self.specs, trees, strict=True)
        return format.join_vector([spec.flatten(tree)[:, None] for spec, tree in parts])
