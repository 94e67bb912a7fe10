"""Posterior means of a problem's latents."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from laplace_jax.aliases import PyTree
from laplace_jax.data.factored import Factored
from laplace_jax.data.grouped import Grouped
from laplace_jax.data.placement import use_device_and_precision_of
from laplace_jax.engine.build import build_problem
from laplace_jax.engine.clusters import (
    check_read_columns,
    find_incomplete_clusters,
    get_element_types,
    guard_columns,
)
from laplace_jax.engine.evaluation import map_integrals
from laplace_jax.engine.factors import mark_incomplete_cells
from laplace_jax.engine.indices import check_indices
from laplace_jax.engine.problem import Problem
from laplace_jax.integrands.box_transform import BoxTransform
from laplace_jax.integrands.dense import MappedFunction
from laplace_jax.integrands.integrand import IntegralBatch
from laplace_jax.integrands.latent_space import LatentSpace
from laplace_jax.integrands.model_transform import constrain_argument, unconstrain_model
from laplace_jax.integrands.observable import Observable
from laplace_jax.integrands.rows import get_level_columns, split_by_factor
from laplace_jax.integrands.spec import ModelSpec
from laplace_jax.methods.adaptive_mean import compute_adaptive_mean
from laplace_jax.methods.laplace import Laplace
from laplace_jax.methods.method import Method, resolve_method
from laplace_jax.methods.outcome import apply_rule, mask_with_nan
from laplace_jax.solvers.multistart import Modes
from laplace_jax.solvers.newton import Newton
from laplace_jax.solvers.starts import Multistart
from laplace_jax.solvers.status import Status
from laplace_jax.tracing.capture import trace_observable
from laplace_jax.tracing.compilation import TunedJit

_TYPICAL_POINT_COUNT, _START_COUNT = 200, 16


def compute_model_means(
    model: ModelSpec,
    g: PyTree,
    params: PyTree,
    data: PyTree,
    method: Method | str,
    solver: Newton,
    start: PyTree,
) -> PyTree:
    """See `Model.expectation`."""
    chosen, functions = resolve_method(method), split_by_factor(g, data)
    with use_device_and_precision_of((data, params)):
        if chosen is None and model.bounds is not None:
            box = BoxTransform.from_bounds(model.latent, model.bounds)
            functions = {name: constrain_argument(f, box, name) for name, f in functions.items()}
            model = unconstrain_model(model, box)
            start = None if start is None else box.unconstrain(start)
        first = chosen or Laplace()
        problem = build_problem(first.transform_model(model), params, data, first, solver, start)
        table = data.cells if isinstance(data, Factored) else data
        mapped, specs, read = [], [], set[str]()
        for name, spec in zip(problem.latents.names or [None], problem.latents.specs, strict=True):
            function = functions.get(name, lambda *_: jnp.zeros(0))
            columns = get_level_columns(model, data, name)
            if isinstance(table, Grouped):
                function = guard_columns(function, "g", table)
            traced, outputs = trace_observable(
                function, spec, params, get_element_types(columns, 1)
            )
            if isinstance(table, Grouped):
                read |= check_read_columns(traced, columns, table)
            mapped.append(MappedFunction(traced, traced.select_inputs(columns)))
            specs.append(outputs)
        if read and (is_incomplete := find_incomplete_clusters(table, read)) is not None:
            if isinstance(data, Factored):
                problem = mark_incomplete_cells(problem, data.format.pattern, is_incomplete)
            else:
                problem = problem.mark_invalid(is_incomplete, Status.MISSING_DATA)
        observable = Observable(
            mapped, LatentSpace(tuple(specs), problem.latents.names), problem.format
        )
        means = compute_means(check_indices(problem, None, observable), observable, chosen)
    return {name: means[name] for name in g} if isinstance(g, Mapping) else means


def compute_means(problem: Problem, observable: Observable, method: Method | None) -> PyTree:
    """By `method`, or else with the error controlled. Failures are NaN."""
    point_count = method.count_points(problem.format.dimension) if method else _TYPICAL_POINT_COUNT
    return _compute_means(problem.estimate_work(point_count), problem, observable, method)


@TunedJit
def _compute_means(problem: Problem, observable: Observable, method: Method | None) -> PyTree:
    def compute_batch(batch: IntegralBatch, modes: Modes) -> jax.Array:
        batch = batch._replace(observable=observable.select(batch))
        outcome = (
            apply_rule(method, batch, modes.primary)
            if method
            else compute_adaptive_mean(batch, modes)
        )
        assert outcome.estimate.mean is not None
        return mask_with_nan(outcome.estimate.status == Status.OK, outcome.estimate.mean)

    multistart = None if method or problem.is_quadratic else Multistart(distant_count=_START_COUNT)
    return observable.unflatten_means(map_integrals(problem, compute_batch, multistart=multistart))
