"""The marginal likelihood of a model."""

from dataclasses import dataclass, replace
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from laplace_jax.aliases import Array, PyTree
from laplace_jax.data.factored import Factored
from laplace_jax.data.grouped import Grouped
from laplace_jax.data.placement import use_device_and_precision_of
from laplace_jax.data.sharding import (
    get_local_mesh,
    remove_sharding_types,
    restore_sharding_types,
    use_mesh,
)
from laplace_jax.data.units import get_labels
from laplace_jax.data.weights import check_weights
from laplace_jax.engine.build import build_problem
from laplace_jax.engine.evaluation import map_partitions, sum_estimates
from laplace_jax.engine.failure_causes import explain_nonfinite_start
from laplace_jax.engine.indices import check_indices
from laplace_jax.engine.problem import Problem
from laplace_jax.engine.processes import (
    check_process_data,
    fold_in_process_index,
    mark_replicated,
    spans_processes,
    sum_over_processes,
)
from laplace_jax.engine.result import Result, build_result_fields, describe_failures
from laplace_jax.integrands.box_transform import BoxTransform
from laplace_jax.integrands.spec import ModelSpec, check_model
from laplace_jax.methods.laplace import Laplace
from laplace_jax.methods.method import Method, check_method
from laplace_jax.methods.outcome import Outcome, apply_rule, mask_with_nan
from laplace_jax.solvers.newton import Newton
from laplace_jax.solvers.status import Status
from laplace_jax.tracing.compilation import TunedJit, is_staged, is_transformed
from laplace_jax.tracing.function import find_functions


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class Marginal(Result):
    """The fields of a `Result`, with one entry per cluster in the order of `data.levels`.

    With several factors there is one entry per independent block, and `mode` and `covariance`
    are dicts with one entry per level of each factor.

    Attributes:
        total: The log marginal likelihood: the weighted sum of `log_value`. If a cluster with
            weight fails, it and its derivatives are NaN.
        total_standard_error: Of `total` under `Importance`, otherwise None.
    """

    total: jax.Array
    total_standard_error: jax.Array | None

    # Set on eager results only: as part of the pytree, new labels would mean a new compilation.
    _labels: ClassVar[np.ndarray | None] = None
    _cause: ClassVar[str] = ""

    def _format_headline(self) -> str:
        return f"total={self.total}, clusters={self.status.size}, failed={np.sum(~self.ok)}"

    def _describe_failures(self) -> list[str]:
        return describe_cluster_failures(self.status, self._labels) + [self._cause] * bool(
            self._cause
        )


def marginal(
    model: ModelSpec,
    params: PyTree,
    data: PyTree,
    method: Method = Laplace(),
    solver: Newton = Newton(),
    start: PyTree = None,
    weights: object = None,
    mesh: Mesh | None = None,
) -> Marginal:
    """Integrate the latent variables out of every cluster.

    `jit`, `vmap`, `grad`, `jacfwd` and `hessian` go through it exactly.

    Args:
        model: A `Model`.
        params: Any pytree, passed on to the model's functions.
        data: What `group` returns, or a pytree of arrays whose leading axis is the cluster.
        method: `Laplace()`, `Laplace(correction=True)`, `Quadrature(nodes)` or `Importance(key)`.
        solver: Settings of the search for the modes.
        start: A warm start for each cluster, such as the `mode` of an earlier result.
        weights: One non-negative weight per cluster. Weight 0 removes a cluster from `total`
            and its derivatives, even if that cluster fails. A pandas Series is aligned by label.
        mesh: Devices to shard the clusters over. If they belong to several processes, each
            process passes its own clusters, and `total` covers them all.

    Example:
        >>> import laplace_jax as lj
        >>> from jax.scipy.stats import norm
        >>> model = lj.Model.from_rows(
        ...     lambda b, sd, row: norm.logpdf(row["y"], b),
        ...     lambda b, sd, cluster: norm.logpdf(b, 0, sd),
        ...     latent=0.0,
        ... )
        >>> data = lj.group({"g": ["a", "b"], "y": [0.0, 2.0]}, by="g")
        >>> print(f"{lj.marginal(model, 1.0, data).total:.4f}")  # -log(4π) - 1
        -3.5310
    """
    check_arguments(model, params)
    local, is_distributed = get_local_mesh(mesh), spans_processes(mesh)
    with use_device_and_precision_of((data, params)), use_mesh(local):
        model = remove_sharding_types(check_method(method).transform_model(model), local)
        inputs = params, data, start, weights
        params, data, start, weights = (remove_sharding_types(x, local) for x in inputs)
        shared = mark_replicated(params) if is_distributed else params
        problem = build_problem(model, shared, data, method, solver, start, local)
        checked_weights = check_weights(weights, problem.count, data)
        if is_distributed:
            _check_process_transformations(problem)
            check_process_data(problem, data)
            method = fold_in_process_index(method)
        work = problem.estimate_work(method.count_points(problem.format.dimension))
        result = _marginal(work, check_indices(problem, checked_weights), method, checked_weights)
        # Reading the status waits for the device, which only pays if a cause can be found.
        cause, has_causes = "", model.response or not isinstance(data, Grouped | Factored)
        if has_causes and not is_transformed((model, params, data, result.status)):
            has_failed = np.asarray(result.status) == Status.NONFINITE_START
            cause = (
                explain_nonfinite_start(model, params, data, has_failed) if has_failed.any() else ""
            )
    result = restore_sharding_types(result, local)
    if is_distributed:
        error = result.total_standard_error
        error = None if error is None else jnp.sqrt(sum_over_processes(error**2))
        result = replace(result, total=sum_over_processes(result.total), total_standard_error=error)
    object.__setattr__(result, "_cause", cause)
    return attach_labels(result, data)


def check_arguments(model: object, params: object) -> None:
    check_model(model)
    if isinstance(params, Grouped | Factored):
        raise TypeError("params comes before data: the order is model, params, data.")


def describe_cluster_failures(status: Array, labels: np.ndarray | None) -> list[str]:
    if labels is None:
        nouns = "the cluster at position", "the clusters at positions"
        return describe_failures(status, nouns, lambda index: ":".join(map(str, index)))
    return describe_failures(status, ("cluster", "clusters"), lambda index: str(labels[index[-1]]))


def attach_labels(result: Marginal, data: object) -> Marginal:
    object.__setattr__(result, "_labels", get_labels(data))
    return result


def build_marginal(problem: Problem, outcome: Outcome, sums: jax.Array) -> Marginal:
    """From the outcome of every integral, and what `sum_estimates` gives."""
    is_complete = sums[2] == 0
    error = mask_with_nan(is_complete, jnp.sqrt(jax.lax.stop_gradient(sums[1])))
    return Marginal(
        **build_result_fields(problem, outcome),
        total=mask_with_nan(is_complete, sums[0]),
        total_standard_error=None if outcome.estimate.standard_error is None else error,
    )


def constrain_marginal(result: Marginal, transform: BoxTransform) -> Marginal:
    """The modes mapped into the box, and their covariances by the delta method."""
    ones = jax.tree.map(jnp.ones_like, result.mode)
    mode, slopes = jax.jvp(transform.constrain, (result.mode,), (ones,))

    def scale_covariance(covariance: jax.Array, own_slopes: object) -> jax.Array:
        flat = jnp.hstack([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(own_slopes)])
        return covariance * flat[:, :, None] * flat[:, None]

    covariance = jax.tree.map(scale_covariance, result.covariance, slopes)
    return replace(result, mode=mode, covariance=covariance)


def _check_process_transformations(problem: Problem) -> None:
    if is_staged():
        raise TypeError(
            "Processes hold different data, so a sum over them cannot be inside jit. Call "
            "marginal, or jax.grad of it, without jit: each process still compiles its own part."
        )
    if is_transformed([problem.latents.bounds, [f.constants for f in find_functions(problem)]]):
        raise TypeError("Over several processes, all that is differentiated must be in params.")


@TunedJit
def _marginal(problem: Problem, method: Method, weights: jax.Array | None) -> Marginal:
    parts = map_partitions(
        problem, lambda batch, modes: apply_rule(method, batch, modes.primary), None, weights
    )
    (chunks, outcomes) = zip(*parts, strict=True)
    weights = jnp.ones(problem.count) if weights is None else weights
    # Summed before the lanes are reordered, the total takes one reduction over a mesh.
    sums = [
        sum_estimates(x.estimate, own.gather_weights(weights))
        for own, x in zip(chunks, outcomes, strict=True)
    ]
    return build_marginal(problem, problem.restore_order(chunks, outcomes), sum(sums[1:], sums[0]))
