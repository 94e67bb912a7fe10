"""Fit a model by maximum marginal likelihood."""

import warnings
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from laplace_jax.aliases import PyTree, UserFunction
from laplace_jax.api.result import Fit
from laplace_jax.engine.failure_causes import explain_nonfinite_start
from laplace_jax.engine.marginal import check_arguments
from laplace_jax.integrands.box_transform import BoxTransform
from laplace_jax.integrands.spec import ModelSpec
from laplace_jax.methods.laplace import Laplace
from laplace_jax.methods.method import Method, resolve_method
from laplace_jax.optimization.accuracy import MAX_SHIFT
from laplace_jax.optimization.context import enter_fit_context
from laplace_jax.optimization.maximise import Optimum
from laplace_jax.optimization.objective import Objective
from laplace_jax.optimization.parameters import Parameters
from laplace_jax.optimization.progress import Progress
from laplace_jax.optimization.refinement import Solution, maximise_at_best_modes, refine_integration
from laplace_jax.optimization.sampling_noise import has_few_effective_draws
from laplace_jax.optimization.spec import MAX_PARAMETERS, FitSpec
from laplace_jax.optimization.stochastic import Optimizer, run_optimizer
from laplace_jax.solvers.newton import Newton
from laplace_jax.tracing.device import use_device_of

MAX_LBFGS_PARAMETERS = 200
"""Up to this parameter count, the default search continues from an optax optimiser's result."""


class FitWarning(UserWarning):
    """A fit did not converge, or could not reach its accuracy."""


def fit(
    model: ModelSpec,
    params: PyTree,
    data: PyTree,
    method: Method | str = "auto",
    solver: Newton = Newton(),
    weights: ArrayLike | None = None,
    mesh: Mesh | None = None,
    *,
    log_prior: UserFunction | None = None,
    optimizer: Optimizer | None = None,
    steps: int = 1000,
    batch_size: int | None = None,
    key: jax.Array | None = None,
    progress: bool | None = None,
) -> Fit:
    """Maximise the marginal likelihood, and measure the uncertainty of the estimates.

    Args:
        model: A `Model`.
        params: A pytree of starting values. Mark leaves with `positive`, `interval`,
            `covariance`, `fixed` or `integrated`; the others are unconstrained.
        data: As for `marginal`.
        method: "auto" starts with Laplace and refines it until no estimate would move by 0.05
            standard errors. A method such as `Laplace()` is used exactly as given.
        solver: Settings of the search for the modes.
        weights: One non-negative weight per cluster.
        mesh: As for `marginal`.
        log_prior: `log_prior(params)`, added to the log-likelihood. A penalty is its negative.
        optimizer: An optax transformation, for models with very many parameters.
        steps: The number of its updates.
        batch_size: The clusters in each of its minibatches. The default is all of them.
        key: A random key for the minibatches.
        progress: Whether to show progress. The default does so for long fits in a terminal or
            notebook.

    Warns:
        FitWarning: Once, with the cause, if the fit fails or misses its accuracy.
    """
    if jnp.result_type(float) != jnp.float64:
        raise RuntimeError(
            'fit needs float64. Run jax.config.update("jax_enable_x64", True) before you make '
            "any arrays or group any data."
        )
    check_arguments(model, params)
    parameters = Parameters(params)
    if optimizer is None and batch_size is not None:
        raise ValueError(f"batch_size={batch_size} needs an optimizer, such as optax.adam(0.01).")
    if parameters.is_integrated.any() and batch_size is not None:
        raise ValueError(
            f"batch_size={batch_size} needs independent clusters, but integrated parameters "
            "connect them all."
        )
    spec = FitSpec(model, parameters, data, solver, weights, mesh, log_prior).copy_inputs()
    if isinstance(method, str) and model.bounds is not None:
        transform = BoxTransform.from_bounds(spec.model.latent, spec.model.bounds)
        spec = spec._replace(transform=transform)
    train = None
    if optimizer is not None:
        key = jax.random.key(0) if key is None else key
        train = partial(run_optimizer, optimizer, steps, batch_size, key)
    with enter_fit_context(), use_device_of(data):
        result = Fit(spec, run_fit(spec, method, progress, train))
        if get_unrestricted := result._solution.objective.get_unrestricted:
            # Traced now, before anything that the model closes over can change.
            get_unrestricted()
    warn_about_fit(result)
    return result


def run_fit(
    spec: FitSpec,
    method: Method | str,
    progress: bool | None,
    train: Callable[[Objective], np.ndarray] | None = None,
) -> Solution:
    """If given, `train` computes the start of the search."""
    first_method = resolve_method(method) or Laplace()
    if train is None and len(spec.parameters) > MAX_PARAMETERS:
        raise ValueError(
            f"{len(spec.parameters)} parameters exceed the limit of {MAX_PARAMETERS} for the "
            "default search. Pass an optax transformation as optimizer=."
        )
    with Progress(progress) as display:
        objective = spec.build_objective(first_method, display)
        start = objective.parameters.start if train is None else train(objective)
        if train is not None and len(spec.parameters) > MAX_LBFGS_PARAMETERS:
            problem = (
                f"With over {MAX_LBFGS_PARAMETERS} parameters, the optimizer's result is "
                "returned as it is: convergence and accuracy are unchecked, and there are no "
                "standard errors."
            )
            optimum = Optimum.from_failure(objective(start), problem)
            solution = Solution.make_unchecked(objective, optimum)
        elif isinstance(method, str):
            solution = refine_integration(objective, start)
        else:
            optimum = maximise_at_best_modes(objective, objective(start))[0]
            solution = Solution.make_unchecked(objective, optimum)
    if (optimum := solution.optimum).point.ok:
        return solution
    has_weight = None if (weights := spec.get_cluster_weights()) is None else weights > 0
    start_values = spec.parameters.constrain(spec.parameters.start)
    cause = explain_nonfinite_start(spec.model, start_values, spec.data, has_weight)
    problem = f"{optimum.problem} {cause}".rstrip()
    return solution._replace(optimum=optimum._replace(problem=problem))


def warn_about_fit(result: Fit) -> None:
    """Warn, from the line that called the caller, if a fit failed or missed its accuracy."""
    objective, optimum, _, accuracy = result._solution
    # Large crossed blocks have no finer method. The summary says so, and a warning would not help.
    is_checkable = objective.problem.is_divisible or (accuracy and accuracy.checked_with)
    if not result.converged:
        message = f"The fit did not converge. {result.problem}"
    elif accuracy and not accuracy.ok and is_checkable:
        message = (
            f"The integration error was not reduced below {MAX_SHIFT} standard errors. {accuracy}"
        )
    elif has_few_effective_draws(objective, optimum):
        message = (
            f"A few draws dominate {result.method}, so the estimates carry Monte Carlo error: see "
            "fit.marginal.effective_draws. Use more draws, or fewer latents in each integral."
        )
    else:
        return
    warnings.warn(message, FitWarning, stacklevel=3)
