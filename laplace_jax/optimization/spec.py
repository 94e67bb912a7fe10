"""From the arguments of `fit` to the function that it maximises."""

from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from laplace_jax.aliases import PyTree, UserFunction
from laplace_jax.data.factored import Factored
from laplace_jax.data.grouped import Grouped
from laplace_jax.data.sharding import get_local_mesh, remove_sharding_types, use_mesh
from laplace_jax.data.units import get_cluster_sizes
from laplace_jax.data.weights import check_weights
from laplace_jax.engine.build import build_problem
from laplace_jax.engine.indices import check_indices
from laplace_jax.engine.likelihood import Likelihood
from laplace_jax.engine.problem import Problem
from laplace_jax.engine.processes import all_reduce_sum, check_process_data, spans_processes
from laplace_jax.integrands.box_transform import BoxTransform
from laplace_jax.integrands.model_transform import unconstrain_model
from laplace_jax.integrands.spec import CommonLatents, ModelSpec
from laplace_jax.methods.method import Method
from laplace_jax.optimization.modes import plan_multistart
from laplace_jax.optimization.objective import FEW_PARAMETERS, Objective, Penalty, PenaltyTerms
from laplace_jax.optimization.parameters import Parameters
from laplace_jax.optimization.progress import Progress
from laplace_jax.solvers.newton import Newton
from laplace_jax.tracing.cached import compile_function
from laplace_jax.tracing.device import copy_arrays
from laplace_jax.tracing.function import find_functions, map_functions
from laplace_jax.tracing.program import trace_program

MAX_PARAMETERS = 2000


class FitSpec(NamedTuple):
    model: ModelSpec
    parameters: Parameters
    data: PyTree
    solver: Newton
    weights: ArrayLike | None
    mesh: Mesh | None
    log_prior: UserFunction | None
    is_log_concave: bool = False
    transform: BoxTransform | None = None
    """If given, the latents are integrated on its unbounded scale."""

    def copy_inputs(self) -> "FitSpec":
        """A copy that later mutation of the caller's arrays does not affect."""
        is_grouped = isinstance(self.data, Grouped | Factored)
        data = self.data if is_grouped else copy_arrays(self.data)
        model, weights = copy_arrays(self.model), deepcopy(self.weights)
        return self._replace(model=model, data=data, weights=weights)

    def build_objective(self, method: Method, progress: Progress, reml: bool = True) -> Objective:
        """A function of the parameters that are not integrated out, or without `reml` of all."""
        mesh = get_local_mesh(self.mesh)
        data, weights = remove_sharding_types(self.data, mesh), self.get_cluster_weights()
        parameters, log_prior, common = self.parameters, self.log_prior, None
        if reml and parameters.is_integrated.any():
            initial = parameters.start[parameters.is_integrated]
            parameters = parameters.exclude_integrated()
            common, weights = CommonLatents(initial, None, weights), None
        penalties: tuple[Penalty, ...] = ()
        if log_prior is not None:
            start = parameters.start, common and common.initial
            compute_prior = partial(_compute_log_prior, log_prior, parameters)
            if common and trace_program(compute_prior, start).program.argument_is_read[1]:
                common = common._replace(log_prior=compute_prior)
            else:
                penalties = (_make_penalty(lambda x: compute_prior((x, start[1])), start[0]),)

        def wrap_function(function: UserFunction) -> UserFunction:
            if common is None:
                return lambda b, x, *data: function(b, parameters.constrain(x), *data)
            return lambda b, pair, *data: function(b, parameters.constrain(*pair), *data)

        def build(data: PyTree, method: Method) -> Problem:
            model = method.transform_model(self.model)
            model = model if self.transform is None else unconstrain_model(model, self.transform)
            inputs = model.wrap_functions(wrap_function), parameters.start, data, method
            with use_mesh(mesh):
                problem = build_problem(*inputs, self.solver, None, mesh, common)
            return map_functions(problem, lambda f: replace(f, constants=copy_arrays(f.constants)))

        problem = build(data, method)
        if is_distributed := spans_processes(self.mesh):
            check_process_data(problem, data)
        # A Gaussian that has a mode is log-concave too.
        is_unimodal = (
            self.is_log_concave
            or problem.is_quadratic
            or all(f.is_concave for f in find_functions(problem))
        )
        if is_distributed:
            is_unimodal = not all_reduce_sum(np.array(not is_unimodal))
        multistart = None if is_unimodal else plan_multistart(problem)
        all_weights = np.ones(problem.count) if weights is None else weights
        likelihood = Likelihood(problem, all_weights, is_distributed, multistart)
        if not likelihood.weighted_count or (common and np.all(common.weights == 0)):
            raise ValueError("All weights are zero, so there is nothing to fit.")
        with use_mesh(mesh):
            check_indices(problem, weights)
        has_scores = _should_compute_scores(likelihood, get_cluster_sizes(data), len(parameters))
        scale = max(1.0, float(likelihood.weighted_count / likelihood.total_weight))

        @cache
        def get_unrestricted() -> tuple[Objective, np.ndarray]:
            objective = self._replace(log_prior=None).build_objective(
                method, Progress(False), False
            )
            return objective, self.parameters.is_integrated

        settings = has_scores, penalties, progress, scale, get_unrestricted if common else None
        return Objective(likelihood, build, data, method, parameters, *settings)

    def get_cluster_weights(self) -> np.ndarray | None:
        if self.weights is None:
            return None
        return np.asarray(check_weights(self.weights, len(get_cluster_sizes(self.data)), self.data))


def _should_compute_scores(likelihood: Likelihood, sizes: np.ndarray, parameter_count: int) -> bool:
    """Their outer product costs O(clusters × parameters²), and saves whole evaluations."""
    # A few large blocks' scores say little about the information.
    has_few_blocks = likelihood.problem.count == 1 or sizes.max() >= sizes.sum() / 8
    if has_few_blocks and not likelihood.problem.is_divisible:
        return False
    rows, clusters = likelihood.all_reduce_sum([sizes.sum(), len(sizes)])
    affordable = min(FEW_PARAMETERS * rows / clusters, clusters / 2, MAX_PARAMETERS)
    return bool(parameter_count <= max(FEW_PARAMETERS, affordable))


def _make_penalty(function: UserFunction, start: np.ndarray) -> Penalty:
    evaluate = compile_function(jax.value_and_grad(function), start)

    def compute_terms(x: np.ndarray) -> PenaltyTerms:
        value, gradient = evaluate(x)
        return value, gradient, np.zeros((len(x), 0))

    return compute_terms


def _compute_log_prior(
    log_prior: UserFunction, parameters: Parameters, inputs: PyTree
) -> jax.Array:
    """`inputs` pairs the coordinates with the integrated parameters, or with None."""
    value = jnp.asarray(log_prior(parameters.constrain(*inputs)), float)
    if value.shape != ():
        raise ValueError(f"log_prior must return a scalar, not shape {value.shape}.")
    return value
