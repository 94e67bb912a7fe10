"""Diagnose every cluster, or block, of a model."""

from dataclasses import dataclass

import numpy as np

from laplace_jax.aliases import PyTree
from laplace_jax.data.placement import use_device_and_precision_of
from laplace_jax.data.units import get_cluster_labels, get_cluster_sizes
from laplace_jax.diagnostics.measurements import measure_integrals
from laplace_jax.diagnostics.plots import Figure, plot_errors
from laplace_jax.diagnostics.report import Evidence, check_tolerance
from laplace_jax.engine.build import build_problem
from laplace_jax.engine.indices import check_indices
from laplace_jax.engine.marginal import marginal
from laplace_jax.integrands.spec import ModelSpec
from laplace_jax.methods.laplace import Laplace
from laplace_jax.methods.method import Method, check_method
from laplace_jax.solvers.newton import Newton

_SHOWN_COUNT = 5


@dataclass(frozen=True, repr=False, eq=False)
class ClusterDiagnosis(Evidence):
    """`reliable` and the fields of `Evidence`, with one entry per cluster or block.

    Attributes:
        levels: The clusters' labels, or their indices in stacked data.
        sizes: Their numbers of rows.
    """

    levels: np.ndarray
    sizes: np.ndarray

    @property
    def total_error(self) -> float:
        """The estimated error in the log marginal likelihood. Small errors add up."""
        return float(self.error.sum())

    @property
    def reasons(self) -> list[str]:
        """The reasons to distrust the worst five clusters. Empty if all are reliable."""
        worst = self.worst().items()
        return [f"Cluster {label}: {reason}" for label, reasons in worst for reason in reasons]

    def worst(self, count: int = _SHOWN_COUNT) -> dict[object, list[str]]:
        """Labels with their reasons: failed clusters, then unreliable ones, by size of error."""
        chosen = self._rank_clusters()[:count]
        return dict(zip(self.levels[chosen].tolist(), map(self._list_reasons, chosen), strict=True))

    def plot(self) -> Figure:
        """A matplotlib figure of each cluster's error against its size."""
        names = {k: str(self.levels[k]) for k in self._rank_clusters()[:3] if not self.reliable[k]}
        return plot_errors(self.sizes, self.error, self.reliable, self.tolerance, names)

    def _rank_clusters(self) -> np.ndarray:
        return np.lexsort([-np.nan_to_num(np.abs(self.error), nan=np.inf), self.reliable])

    def __repr__(self) -> str:
        reliable = self.reliable
        lines = [
            f"{reliable.sum()} of {len(reliable)} clusters are reliable to {self.tolerance:g}. "
            f"Estimated error in the total: {self.total_error:+.3g}.",
            f"{'worst clusters':>20} {'rows':>7} {'error':>10} {'c':>10}",
        ]
        lines += [
            f"{self.levels[k]!s:>20} {self.sizes[k]:7} {self.error[k]:+10.3g} "
            f"{self.correction[k]:+10.3g}"
            for k in self._rank_clusters()[:_SHOWN_COUNT]
        ]
        return "\n".join(lines + self.reasons)


def diagnose_clusters(
    model: ModelSpec,
    params: PyTree,
    data: PyTree,
    method: Method,
    solver: Newton,
    start: PyTree,
    tolerance: float,
) -> ClusterDiagnosis:
    tolerance = check_tolerance(tolerance)
    # A linearisation is measured against the model itself, not against its own version of it.
    base_method = Laplace() if check_method(method).transforms_model else method
    with use_device_and_precision_of((data, params)):
        problem = check_indices(build_problem(model, params, data, base_method, solver, start))
        fields = measure_integrals(problem, base_method)
    if base_method is not method:
        result = marginal(model, params, data, method, solver, start)
        fields |= {"log_value": np.asarray(result.log_value), "status": np.asarray(result.status)}
    return ClusterDiagnosis(
        tolerance, **fields, levels=get_cluster_labels(data), sizes=get_cluster_sizes(data)
    )
