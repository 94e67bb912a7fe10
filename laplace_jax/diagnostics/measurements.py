"""The numeric fields of a diagnosis, for every integral of a problem."""

from functools import partial

import jax
import jax.numpy as jnp

from laplace_jax.aliases import PyTree
from laplace_jax.diagnostics.reference import compute_reference
from laplace_jax.engine.evaluation import map_integrals
from laplace_jax.engine.problem import Problem
from laplace_jax.integrands.integrand import Box, IntegralBatch
from laplace_jax.linalg import lanes
from laplace_jax.linalg.format import HessianFormat
from laplace_jax.methods.correction import MAX_CORRECTION_DIMENSION, contract_derivatives
from laplace_jax.methods.laplace import compute_bound_distances
from laplace_jax.methods.method import Method
from laplace_jax.methods.outcome import apply_rule, mask_with_nan
from laplace_jax.methods.whitening import Whitening
from laplace_jax.solvers.multistart import Modes
from laplace_jax.solvers.newton import ModeSearchResult
from laplace_jax.solvers.starts import Multistart
from laplace_jax.solvers.status import Status
from laplace_jax.tracing.compilation import TunedJit, is_transformed

TYPICAL_POINT_COUNT = 1000


def measure_integrals(problem: Problem, method: Method) -> dict[str, PyTree]:
    """On the host, with a leading axis for the integral."""
    if is_transformed(problem):
        raise TypeError("diagnose writes a report, so call it outside jit, vmap and grad.")
    problem.check_padded_size("diagnose", 2)
    return jax.device_get(
        _measure_integrals(problem.estimate_work(TYPICAL_POINT_COUNT), problem, method)
    )


@TunedJit
def _measure_integrals(problem: Problem, method: Method) -> dict[str, PyTree]:
    dimension = problem.format.dimension
    multistart = Multistart(
        0, min(32 + 32 * dimension, 192), 32 * (dimension > 3), is_exhaustive=True
    )
    fields, vectors = map_integrals(problem, partial(_measure_batch, method), multistart=multistart)
    modes = {name: problem.unflatten_modes(*vector) for name, vector in vectors.items()}
    return {name: jnp.moveaxis(value, -1, 0) for name, value in fields.items()} | modes


def _measure_batch(
    method: Method, batch: IntegralBatch, modes: Modes
) -> tuple[dict[str, jax.Array], PyTree]:
    (found, other), format = modes, batch.format
    assert other is not None
    gaussian, estimate = found.approximation, apply_rule(method, batch, found).estimate
    reference, share = compute_reference(batch, found, other)
    unbounded = Box(*jnp.array([-jnp.inf, jnp.inf], gaussian.mode.dtype).reshape(2, 1, 1))
    distances, mass_outside = compute_bound_distances(batch, gaussian, batch.box or unbounded)
    third = fourth = correction = gaussian.value * jnp.nan
    if format.dimension <= MAX_CORRECTION_DIMENSION:
        sums = contract_derivatives(batch.integrand, Whitening(batch, gaussian))
        third = jnp.maximum(sums.third_squared, 0) ** 0.5
        fourth = sums.fourth
        correction = sums.correction
    fields = {
        "log_value": mask_with_nan(estimate.status == Status.OK, estimate.log_value),
        "reference": reference.log_value,
        "uncertainty": reference.uncertainty,
        "bound_distance": jnp.stack([format.pad_vector(side, jnp.inf) for side in distances]),
        "mass_outside": mass_outside,
        **_measure_hessian(format, found),
        "third": third,
        "fourth": fourth,
        "correction": correction,
        "other_mode_distance": mask_with_nan(other.exists, other.distance),
        "other_mode_share": share,
        "stray_height": other.failed_height,
    }
    fields = {name: mask_with_nan(found.ok, value) for name, value in fields.items()} | {
        "status": estimate.status,
        "interior": found.ok,
        "settled": reference.has_converged,
        "evaluations": reference.point_count,
    }
    return fields, {
        "mode": (gaussian.mode, found.ok),
        "other_mode": (other.approximation.mode, other.exists),
    }


def _measure_hessian(format: HessianFormat, found: ModeSearchResult) -> dict[str, jax.Array]:
    hessian = format.to_dense(found.point.negative_hessian)
    hessian = jnp.where(found.ok, hessian, jnp.eye(len(hessian), dtype=hessian.dtype)[..., None])
    # The padding's eigenvalues exceed all others, and so come last.
    diagonal = lanes.get_diagonal(hessian)
    is_padding = format.pad_vector(jnp.zeros_like(found.point.x), 1) > 0
    diagonal = jnp.where(is_padding, 2 * diagonal.sum(axis=0, keepdims=True), diagonal)
    # With a unit diagonal the matrix does not depend on the units of the latents.
    hessian, scale = lanes.set_diagonal(hessian, diagonal), jax.lax.rsqrt(diagonal)
    both = hessian, hessian * scale[None] * scale[:, None]
    plain, scaled = (jnp.linalg.eigvalsh(jnp.moveaxis(matrix, -1, 0)).T for matrix in both)
    return {
        "eigenvalues": jnp.where(jnp.sort(is_padding, axis=0), jnp.nan, plain),
        "independence": scaled[0],
    }
