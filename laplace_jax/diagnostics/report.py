"""The verdict on an approximation, and its reasons as text."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from laplace_jax.aliases import PyTree
from laplace_jax.methods.refinement import has_grid_sequence
from laplace_jax.solvers.status import Status

DEFAULT_TOLERANCE = 0.02

type _Index = int | tuple[()]


@dataclass(frozen=True, repr=False, eq=False)
class Evidence:
    """Measurements of one integral, or arrays of them with one entry per cluster.

    Attributes:
        tolerance: The largest error in the log integral that counts as reliable.
        status: The `Status` code of the method under test.
        log_value: Its value.
        reference: A better value: by quadrature in up to four dimensions and by importance
            sampling in more, around the mode and the other mode.
        uncertainty: Of the reference: its last change under refinement, or two standard errors.
        settled: Whether the reference stopped changing. If not, the error may be much larger.
        evaluations: The number of points in the finest rule used.
        interior: Whether a proper mode was found inside the bounds. If not, the others are NaN.
        mode: That mode.
        bound_distance: (2, q): its distance from each lower and upper bound, in SDs.
        mass_outside: The Gaussian's mass beyond the bounds.
        eigenvalues: Of the negative Hessian, in ascending order. A smaller block has NaN last.
        independence: The least eigenvalue of that matrix scaled to a unit diagonal: 1 for
            independent latents and 0 for a singular one, in any units.
        third: √Σ h_ijk², the size of the third derivatives in standard deviations.
        fourth: Σ h_iijj, likewise.
        correction: The O(1/N) term c.
        other_mode: The other mode with the most mass that a multistart found, or NaN.
        other_mode_distance: Its distance in standard deviations.
        other_mode_share: Its share of the mass, or 0.
        stray_height: The highest log integrand, less the mode's, at which another search ended
            without finding a mode.
    """

    tolerance: float
    status: np.ndarray
    log_value: np.ndarray
    reference: np.ndarray
    uncertainty: np.ndarray
    settled: np.ndarray
    evaluations: np.ndarray
    interior: np.ndarray
    mode: PyTree
    bound_distance: np.ndarray
    mass_outside: np.ndarray
    eigenvalues: np.ndarray
    independence: np.ndarray
    third: np.ndarray
    fourth: np.ndarray
    correction: np.ndarray
    other_mode: PyTree
    other_mode_distance: np.ndarray
    other_mode_share: np.ndarray
    stray_height: np.ndarray

    @property
    def error(self) -> np.ndarray:
        """The estimated error in the log integral: `log_value - reference`."""
        return self.log_value - self.reference

    @property
    def reliable(self) -> PyTree:
        """Whether every check agrees that the value is within `tolerance`."""
        return ~np.any([has_failed for has_failed, _ in self._run_checks()], axis=0)

    @property
    def check(self) -> str:
        """The kind of rule behind `reference`."""
        return (
            "quadrature" if has_grid_sequence(self.eigenvalues.shape[-1]) else "importance sampling"
        )

    def _list_reasons(self, index: _Index) -> list[str]:
        return [describe(index) for has_failed, describe in self._run_checks() if has_failed[index]]

    def _run_checks(self) -> Iterator[tuple[np.ndarray, Callable[[_Index], str]]]:
        """Where each check fails, and its message for one integral."""
        yield self.status != Status.OK, lambda i: Status(self.status[i]).message
        yield (
            self.other_mode_share > self.tolerance / 2,
            lambda i: (
                f"Another mode, {self.other_mode_distance[i]:.3g} standard deviations away, holds "
                f"{self.other_mode_share[i]:.0%} of the mass. Integrate each mode separately, or "
                "reparametrise so that there is one."
            ),
        )
        yield (
            self.stray_height > np.log(self.tolerance),
            lambda _: (
                "From another start, the search ended high on the integrand without finding a "
                "mode: on a bound, a plateau or an endless rise. The mass there is not counted."
            ),
        )
        yield (
            self.independence < max(1e-9, 1e3 * np.finfo(self.independence.dtype).eps),
            lambda i: (
                f"The Hessian is nearly singular (least scaled eigenvalue "
                f"{self.independence[i]:.1e}): a combination of latents is barely identified."
            ),
        )
        yield (
            np.abs(self.error) + self.uncertainty > self.tolerance,
            lambda i: (
                f"The error in the log integral is about {self.error[i]:+.3g} (± "
                f"{self.uncertainty[i]:.1g}, by {self.check}), which may exceed the tolerance of "
                f"{self.tolerance:g}. A finer method, Quadrature or Importance, reduces the error "
                "around one mode."
            ),
        )
        yield (
            self.interior & ~self.settled,
            lambda i: (
                f"The check by {self.check} had not settled at {self.evaluations[i]:,} points, so "
                "the error may be larger than estimated. The integrand may have heavy tails or a "
                "sharp edge."
            ),
        )


def check_tolerance(tolerance: float) -> float:
    if not tolerance > 0:
        raise ValueError(f"tolerance must be a positive error in the log, not {tolerance!r}.")
    return float(tolerance)
