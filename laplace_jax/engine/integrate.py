"""The value of one integral, and means under it."""

import jax

from laplace_jax.aliases import PyTree, UserFunction
from laplace_jax.engine.build import build_single_problem
from laplace_jax.engine.evaluation import map_integrals
from laplace_jax.engine.expectation import compute_means
from laplace_jax.engine.problem import Problem
from laplace_jax.engine.result import Result, build_result_fields
from laplace_jax.integrands.box_transform import BoxTransform
from laplace_jax.integrands.dense import MappedFunction
from laplace_jax.integrands.integrand import IntegralBatch
from laplace_jax.integrands.latent_space import LatentSpace
from laplace_jax.integrands.model_transform import constrain_argument
from laplace_jax.integrands.observable import Observable
from laplace_jax.methods.laplace import Laplace
from laplace_jax.methods.method import Method, resolve_method
from laplace_jax.methods.outcome import Outcome, apply_rule
from laplace_jax.solvers.multistart import Modes
from laplace_jax.solvers.newton import Newton
from laplace_jax.tracing.capture import trace_function, trace_observable
from laplace_jax.tracing.compilation import TunedJit


def integrate(
    log_f: UserFunction,
    x0: PyTree,
    *args: PyTree,
    method: Method = Laplace(),
    bounds: tuple[PyTree, PyTree] | None = None,
    amplitude: UserFunction | None = None,
    solver: Newton = Newton(),
) -> Result:
    """Approximate the log of the integral of amplitude(x) · exp(log_f(x)) over x.

    `jit`, `vmap`, `grad`, `jacfwd` and `hessian` go through it exactly, with respect to `args`,
    the bounds and anything that the functions close over.

    Args:
        log_f: `log_f(x, *args)`, a scalar JAX function with one dominant mode.
        x0: Where the search for the mode starts: a number, an array or a pytree.
        *args: Passed on to `log_f` and `amplitude`. Numbers and arrays are traced, as by `jit`.
        method: `Laplace()`, `Laplace(correction=True)`, `Quadrature(nodes)` or `Importance(key)`.
        bounds: `(lower, upper)`, each a number, None or a pytree like `x0`.
        amplitude: `amplitude(x, *args)`, a scalar factor that does not move the mode.
        solver: Settings of the search for the mode.

    Example:
        >>> import laplace_jax as lj
        >>> result = lj.integrate(lambda x, sd: -0.5 * (x / sd) ** 2, 1.0, 2.0)
        >>> print(f"{result.log_value:.4f}")  # log(2 √(2π))
        1.6121
    """
    problem, factor = build_single_problem(log_f, x0, args, bounds, method, solver), None
    if amplitude is not None:
        (spec,) = problem.latents.specs
        traced = trace_function(
            lambda x, args, _: amplitude(x, *args), "amplitude", spec, args, None
        )
        factor = MappedFunction(traced, [])
    work = problem.estimate_work(method.count_points(problem.format.dimension))
    return _integrate(work, problem, factor, method)


@TunedJit
def _integrate(problem: Problem, amplitude: MappedFunction | None, method: Method) -> Result:
    def integrate_batch(batch: IntegralBatch, modes: Modes) -> Outcome:
        return apply_rule(method, batch._replace(amplitude=amplitude), modes.primary)

    return Result(
        **remove_lane_axis(build_result_fields(problem, map_integrals(problem, integrate_batch)))
    )


def expectation(
    g: UserFunction,
    log_f: UserFunction,
    x0: PyTree,
    *args: PyTree,
    method: Method | str = "auto",
    bounds: tuple[PyTree, PyTree] | None = None,
    solver: Newton = Newton(),
) -> PyTree:
    """The mean of `g(x, *args)` under the density proportional to `exp(log_f(x, *args))`.

    g may be signed, and may return any pytree, which the result then matches. The default method
    refines each mean until its error is a small part of g's standard deviation, and gives NaN where
    it cannot. A method that you pass is used unchecked: plain `Laplace()` gives g at the mode.
    Where `integrate` would fail, the result is NaN, and `integrate` gives the cause.

    Example:
        >>> import laplace_jax as lj
        >>> mean = lj.expectation(lambda x: x**2, lambda x: -0.5 * (x - 1) ** 2, 0.0)
        >>> print(f"{mean:.4f}")
        2.0000
    """
    chosen = resolve_method(method)
    if chosen is None and bounds is not None:
        box = BoxTransform.from_bounds(x0, bounds)
        g, log_f = constrain_argument(g, box), box.transform_log_density(log_f, has_jacobian=True)
        x0, bounds = box.unconstrain(x0), None
    problem = build_single_problem(log_f, x0, args, bounds, chosen or Laplace(), solver)
    (spec,) = problem.latents.specs
    traced, outputs = trace_observable(lambda x, args, _: g(x, *args), spec, args, None)
    observable = Observable([MappedFunction(traced, [])], LatentSpace((outputs,)), problem.format)
    return remove_lane_axis(compute_means(problem, observable, chosen))


def remove_lane_axis[Tree](tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf[0], tree)
