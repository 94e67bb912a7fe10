"""The Laplace approximation (Tierney and Kadane, 1986)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtr

from laplace_jax.integrands.integrand import Box, IntegralBatch
from laplace_jax.methods.correction import (
    MAX_CORRECTION_DIMENSION,
    compute_mean_shift,
    contract_derivatives,
)
from laplace_jax.methods.method import Estimate, Method
from laplace_jax.methods.whitening import Whitening, compute_log_gaussian_integral
from laplace_jax.solvers.implicit import GaussianApproximation
from laplace_jax.solvers.status import Status, select_first_failure
from laplace_jax.tracing.latents import to_coordinates

_MAX_MASS_OUTSIDE = 0.01


@jax.tree_util.register_static
@dataclass(frozen=True)
class Laplace(Method):
    """Integrate the Gaussian that matches the integrand at its mode x̂.

    log I ≈ h(x̂) + (q/2) log 2π - ½ log det H, with H = -∇²h(x̂).

    Args:
        correction: Add the next term c of the expansion, which takes the error from O(1/N) to
            O(1/N²). The integral fails if |c| > q/2.
    """

    correction: bool = False

    def check_dimension(self, dimension: int) -> None:
        if self.correction and dimension > MAX_CORRECTION_DIMENSION:
            raise ValueError(
                f"The correction takes time of order q⁴, and its limit is q = "
                f"{MAX_CORRECTION_DIMENSION} latent variables; this integral has {dimension}. Use "
                "Laplace() without the correction, or split the integral into independent clusters."
            )

    def count_points(self, dimension: int) -> int:
        return 1 + self.correction

    def estimate_integral(self, batch: IntegralBatch, gaussian: GaussianApproximation) -> Estimate:
        log_value, c, mean = compute_log_gaussian_integral(batch, gaussian), None, None
        checks = []
        if batch.box is not None:
            mass = compute_bound_distances(batch, gaussian, batch.box)[1]
            checks.append((mass > _MAX_MASS_OUTSIDE, Status.MASS_OUTSIDE_BOUNDS))
        if batch.amplitude is not None:
            amplitude = batch.amplitude(to_coordinates(gaussian.mode))
            log_value += jnp.log(amplitude)
            checks.append((amplitude <= 0, Status.NONPOSITIVE_AMPLITUDE))
        if batch.observable is not None:
            mean = batch.observable(to_coordinates(gaussian.mode))
        if self.correction:
            whitening = Whitening(batch, gaussian)
            sums = contract_derivatives(batch.integrand, whitening)
            c = sums.correction
            if batch.amplitude is not None:
                c += compute_mean_shift(batch.amplitude, whitening, sums.skew) / amplitude
            if batch.observable is not None and mean is not None:
                mean += compute_mean_shift(batch.observable, whitening, sums.skew)
            log_value += c
            limit = batch.format.count_latents(gaussian.mode) / 2
            checks.append((jnp.abs(c) > limit, Status.CORRECTION_TOO_LARGE))
        status = select_first_failure(jnp.zeros(len(log_value), jnp.int32), *checks)
        return Estimate(log_value, status, correction=c, mean=mean)


def compute_bound_distances(
    batch: IntegralBatch, gaussian: GaussianApproximation, box: Box
) -> tuple[list[jax.Array], jax.Array]:
    """The standard deviations from the mode to the lower and the upper bounds, and the sum of the
    Gaussian's mass beyond each bound, which is no less than its mass outside the box."""
    (mode, _, hessian), box = jax.lax.stop_gradient((gaussian, box))
    format, counts = batch.format, 1 if batch.multiplicity is None else batch.multiplicity
    sd = jnp.sqrt(
        counts * format.get_diagonal(format.factorize(hessian).compute_selected_inverse())
    )
    distances = [(mode - box.lower) / sd, (box.upper - mode) / sd]
    return distances, format.sum_blocks(ndtr(-distances[0]) + ndtr(-distances[1]))
