"""The integrand at weighted points around the mode: what quadrature and sampling share."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from laplace_jax.integrands.integrand import Box, IntegralBatch
from laplace_jax.methods.method import Estimate
from laplace_jax.methods.truncation import map_into_box
from laplace_jax.methods.whitening import Whitening, compute_log_gaussian_integral
from laplace_jax.solvers.implicit import GaussianApproximation
from laplace_jax.solvers.status import Status, select_first_failure
from laplace_jax.tracing.latents import to_coordinates
from laplace_jax.tracing.replay import hoist_invariants
from laplace_jax.tracing.rules import attach_derivatives_of


class NodeSums(NamedTuple):
    """The integrand over Laplace's Gaussian, and the same times the observable."""

    ratio: jax.Array
    observed: jax.Array | None


class NodeEvaluator:
    """Turns any rule for the standard normal into one for a batch of integrals."""

    def __init__(self, batch: IntegralBatch, gaussian: GaussianApproximation) -> None:
        self.batch, self.gaussian, format = batch, gaussian, batch.format
        self.dimension, self._whitening = format.dimension, Whitening(batch, gaussian)
        sizes = [f.max_array_size for f in (batch.integrand, batch.observable) if f is not None]
        self.max_array_size = max(*sizes, self.dimension * len(gaussian.value))
        self._evaluate = hoist_invariants(
            lambda x: batch.integrand(to_coordinates(x)), gaussian.mode
        )
        if batch.box is not None:
            box = Box(*map(format.pad_vector, batch.box, (-jnp.inf, jnp.inf)))
            factor = self._whitening.compute_covariance_factor()
            self._truncated_gaussian = format.pad_vector(gaussian.mode), factor, box

    def evaluate_point(self, point: jax.Array, log_weight: jax.Array) -> NodeSums:
        """The terms of one whitened point of the rule, in each lane."""
        batch, format, mode = self.batch, self.batch.format, self.gaussian.mode
        if batch.box is None:
            x = mode + self._whitening.unwhiten_point(point)
        else:
            point = jnp.broadcast_to(point, self._whitening.shape)
            x, point, log_mass = map_into_box(point, *self._truncated_gaussian)
            x, log_weight = format.unpad_vector(x), log_weight + log_mass
        z = self._whitening.unpad_point(point)
        offset = log_weight + format.dot(z, z) / 2 - self.gaussian.value

        # A node outside the domain, or whose term underflows, has no weight. Its derivatives
        # may be NaN, which no mask would stop, so they are taken at the mode instead.
        value = jax.lax.stop_gradient(self._evaluate(jax.lax.stop_gradient(x)))
        if batch.is_empty is not None:
            value = jnp.where(batch.is_empty, -jax.lax.stop_gradient(offset), value)
        has_weight = jnp.exp(value + offset) > 0
        x = format.select(
            has_weight if batch.is_empty is None else has_weight & ~batch.is_empty, x, mode
        )
        value = attach_derivatives_of(value, self._evaluate(x))
        ratio = jnp.exp(jnp.where(has_weight, value + offset, -jnp.inf))
        if batch.amplitude is not None:
            ratio *= batch.amplitude(to_coordinates(x))
        if batch.observable is None:
            return NodeSums(ratio, None)
        return NodeSums(ratio, ratio[None] * batch.observable(to_coordinates(x)))

    def create_zero_sums(self) -> NodeSums:
        g = self.batch.observable
        observed = None if g is None else jnp.zeros_like(g(to_coordinates(self.gaussian.mode)))
        return NodeSums(jnp.zeros_like(self.gaussian.value), observed)

    def build_estimate(self, sums: NodeSums) -> Estimate:
        """From the terms of a rule whose weights sum to one."""
        status = jnp.zeros(len(sums.ratio), jnp.int32)
        if self.batch.amplitude is not None:
            status = select_first_failure(status, (sums.ratio <= 0, Status.NONPOSITIVE_AMPLITUDE))
        log_value = compute_log_gaussian_integral(self.batch, self.gaussian) + jnp.log(sums.ratio)
        mean = None if sums.observed is None else sums.observed / sums.ratio[None]
        return Estimate(log_value, status, mean=mean)
