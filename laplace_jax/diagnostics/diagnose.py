"""Diagnose one integral."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from laplace_jax.aliases import PyTree, UserFunction
from laplace_jax.diagnostics.measurements import TYPICAL_POINT_COUNT, measure_integrals
from laplace_jax.diagnostics.plots import Figure, plot_slices
from laplace_jax.diagnostics.report import DEFAULT_TOLERANCE, Evidence, check_tolerance
from laplace_jax.engine.build import build_single_problem
from laplace_jax.engine.evaluation import map_integrals
from laplace_jax.engine.integrate import remove_lane_axis
from laplace_jax.engine.problem import Problem
from laplace_jax.integrands.integrand import IntegralBatch
from laplace_jax.methods.laplace import Laplace
from laplace_jax.methods.method import Method
from laplace_jax.solvers.multistart import Modes
from laplace_jax.solvers.newton import Newton
from laplace_jax.tracing.compilation import TunedJit
from laplace_jax.tracing.latents import to_coordinates

_SLICE_DISTANCES = np.linspace(-6, 6, 241)
_MAX_SLICES = 12


@dataclass(frozen=True, repr=False, eq=False)
class Diagnosis(Evidence):
    """What `diagnose` returns: `reliable`, `reasons`, and the fields of `Evidence`."""

    _problem: Problem

    @property
    def reliable(self) -> bool:
        return bool(super().reliable)

    @property
    def reasons(self) -> list[str]:
        """The reasons to distrust the value. Empty if it is reliable."""
        return self._list_reasons(())

    def plot(self) -> Figure:
        """A matplotlib figure of the integrand and its Gaussian along each principal direction.

        Of more than twelve directions, it shows those that differ most from the Gaussian.
        """
        if not self.interior:
            raise ValueError(f"There is no mode to plot around. {self.reasons[0]}")
        work = self._problem.estimate_work(TYPICAL_POINT_COUNT)
        sds, heights = jax.device_get(_compute_slices(work, self._problem))
        return plot_slices(_SLICE_DISTANCES, sds, heights, _MAX_SLICES)

    def __repr__(self) -> str:
        lines = ["Reliable." if self.reliable else "Not reliable."]
        lines += [f"  - {reason}" for reason in self.reasons]
        if self.interior:
            other = "none found"
            if self.other_mode_share > 0:
                other = f"{self.other_mode_distance:.3g} SD away, share {self.other_mode_share:.2%}"
            rows = {
                "log integral": f"{self.log_value:.6f}",
                "estimated error": f"{self.error:+.2e} ± {self.uncertainty:.0e}",
                "checked by": f"{self.check}, {self.evaluations:,} points",
                "other mode": other,
                "nearest bound": f"{self.bound_distance.min():.3g} SD away",
                "mass outside": f"{self.mass_outside:.2g}",
                "eigenvalues": f"{self.eigenvalues[0]:.3g} to {self.eigenvalues[-1]:.3g}",
                "independence": f"{self.independence:.3g}",
                "third, fourth, c": f"{self.third:.3g}, {self.fourth:.3g}, {self.correction:.3g}",
            }
            lines += [f"{name:18}{text}" for name, text in rows.items()]
        return "\n".join(lines)


def diagnose(
    log_f: UserFunction,
    x0: PyTree,
    *args: PyTree,
    method: Method = Laplace(),
    bounds: tuple[PyTree, PyTree] | None = None,
    solver: Newton = Newton(),
    tolerance: float = DEFAULT_TOLERANCE,
) -> Diagnosis:
    """Say whether `integrate`, with the same arguments, is within `tolerance` of the log integral.

    Example:
        >>> import laplace_jax as lj, jax.numpy as jnp
        >>> report = lj.diagnose(lambda x: x - jnp.exp(x), 0.0)  # the integral is 1
        >>> print(report.reliable, f"{report.error:.3f}")
        False -0.081
    """
    tolerance = check_tolerance(tolerance)
    problem = build_single_problem(log_f, x0, args, bounds, method, solver)
    fields = remove_lane_axis(measure_integrals(problem, method))
    return Diagnosis(tolerance, **fields, _problem=problem)


@TunedJit
def _compute_slices(problem: Problem) -> tuple[jax.Array, jax.Array]:
    """Each principal direction's standard deviation, and the integrand along it over its peak."""

    def compute_batch(batch: IntegralBatch, modes: Modes) -> tuple[jax.Array, jax.Array]:
        point = modes.primary.point
        eigenvalues, vectors = jnp.linalg.eigh(
            batch.format.to_dense(point.negative_hessian)[..., 0]
        )
        sds = jax.lax.rsqrt(eigenvalues)

        def compute_height(direction: jax.Array, distance: jax.Array) -> jax.Array:
            x = point.x + batch.format.unpad_vector(distance * direction[:, None])
            value = batch.integrand(to_coordinates(x)) - point.value
            is_inside = True if batch.box is None else jnp.all(x == jnp.clip(x, *batch.box))
            return jnp.where(is_inside & ~jnp.isnan(value), jnp.exp(value), 0)[0]

        distances = jnp.asarray(_SLICE_DISTANCES, sds.dtype)
        compute_slice = jax.vmap(compute_height, (None, 0))
        return sds, jax.lax.map(lambda u: compute_slice(u, distances), vectors.T * sds[:, None])

    return map_integrals(problem, compute_batch)
