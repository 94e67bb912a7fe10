"""Build a `Problem` from a user's arguments. Only here do the forms of model and data differ."""

from dataclasses import replace

import jax
import numpy as np
from jax.sharding import Mesh

from laplace_jax.aliases import PyTree, UserFunction
from laplace_jax.data.factored import Factored
from laplace_jax.engine.clusters import trace_clusters
from laplace_jax.engine.factors import build_factor_problem
from laplace_jax.engine.problem import Problem
from laplace_jax.integrands.dense import MappedFunction
from laplace_jax.integrands.latent_space import LatentSpace
from laplace_jax.integrands.layouts import SingleChunk
from laplace_jax.integrands.spec import CommonLatents, Marker, ModelSpec
from laplace_jax.linalg.dense import DenseFormat
from laplace_jax.methods.method import Method, check_method
from laplace_jax.solvers.newton import Newton
from laplace_jax.solvers.status import Status
from laplace_jax.tracing.capture import trace_function
from laplace_jax.tracing.latents import LatentSpec, describe_latents


def build_single_problem(
    log_f: UserFunction, x0: PyTree, args: PyTree, bounds: object, method: Method, solver: Newton
) -> Problem:
    """One integral of `log_f(x, *args)`."""
    if not callable(log_f):
        raise TypeError(f"log_f must be a function, and comes before x0, but it is {log_f!r}.")
    if check_method(method).transforms_model:
        raise TypeError(f"{method} is for marginal and fit, on a Model.from_predictions.")
    _check_solver(solver)
    spec = describe_latents(x0, args)
    method.check_dimension(spec.dimension)
    function = trace_function(lambda x, args, _: log_f(x, *args), "log_f", spec, args, None)
    layout = SingleChunk(MappedFunction(function, []), 1)
    return Problem(layout, *_describe_dense(function.latents, x0, bounds), solver, 1)


def build_problem(
    model: ModelSpec,
    params: PyTree,
    data: PyTree,
    method: Method,
    solver: Newton,
    start: PyTree = None,
    mesh: Mesh | None = None,
    common: CommonLatents | None = None,
) -> Problem:
    """`model` is what `method.transform_model` returned, and `mesh` is local to the process."""
    if any(isinstance(leaf, Marker) for leaf in jax.tree.leaves(params)):
        raise TypeError("Markers such as positive() are for fit. Pass plain values as params.")
    _check_solver(solver)
    if isinstance(data, Factored) or common is not None:
        problem = build_factor_problem(model, params, data, solver, mesh, common)
    else:
        spec = describe_latents(model.latent, (params, data))
        method.check_dimension(spec.dimension)
        layout, count, columns, is_incomplete = trace_clusters(model, params, data, spec)
        format, latents = _describe_dense(spec, model.latent, model.bounds)
        problem = Problem(layout, format, latents, solver, count, frozenset(columns), mesh)
        if is_incomplete is not None:
            problem = problem.mark_invalid(is_incomplete, Status.MISSING_DATA)
    problem.check_method(method)
    if start is not None:
        _check_start(start, problem.get_mode_shapes())
    return replace(problem, warm_start=start)


def _describe_dense(
    spec: LatentSpec, initial: PyTree, bounds: object
) -> tuple[DenseFormat, LatentSpace]:
    checked = spec.check_bounds(bounds)
    return DenseFormat((spec.dimension,)), LatentSpace(
        (spec,), None, [initial], checked and [checked]
    )


def _check_solver(solver: object) -> None:
    if not isinstance(solver, Newton):
        raise TypeError(f"solver must be a Newton(), not {solver!r}.")


def _check_start(start: PyTree, expected: PyTree) -> None:
    shapes = [
        (jax.tree.structure(x), list(map(np.shape, jax.tree.leaves(x)))) for x in (start, expected)
    ]
    if shapes[0] != shapes[1]:
        raise ValueError(
            "start must be like the `mode` of a result: the model's latent with a leading axis "
            f"for the clusters. Expected shapes {jax.tree.map(np.shape, expected)}, but got "
            f"{jax.tree.map(np.shape, start)}."
        )
