"""The delta method: standard errors of functions of the parameters and the latents.

For a function of both, the variance has two parts: that of the parameters, which also move the
modes, and the conditional variance of the latents (Kass and Steffey, 1989).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from laplace_jax.aliases import PyTree, UserFunction
from laplace_jax.data.codings import Codings
from laplace_jax.engine.indices import make_index_error
from laplace_jax.integrands.checks.codes import check_codes
from laplace_jax.integrands.checks.index_masks import has_invalid_index
from laplace_jax.integrands.checks.text import reject_label_comparisons
from laplace_jax.tracing.cached import compile_function
from laplace_jax.tracing.latents import LatentSpec

# Elements in the largest array of one batch of outputs.
_MAX_BATCH_ELEMENTS = 2**20

type _Checked = tuple[Derived, jax.Array]
"""A result, and whether its function read an index out of range."""


class Derived(NamedTuple):
    """Two pytrees, shaped like what the function returns."""

    estimate: PyTree
    stderr: PyTree


class Sensitivity(NamedTuple):
    coordinates: np.ndarray
    covariance_factor: np.ndarray
    """(parameters, k): independent directions, each one standard error long."""
    modes: PyTree
    mode_tangents: PyTree
    """The derivatives of the modes along each direction, on a last axis."""


def propagate_parameters(
    g: UserFunction, x: np.ndarray, factor: np.ndarray, has_no_stderr: np.ndarray
) -> Derived:
    """An output of `g(x)` that depends on a coordinate that `has_no_stderr` has none either."""

    def evaluate(x: jax.Array, factor: jax.Array) -> _Checked:
        is_invalid = _check_function(lambda _, x: g(x), (), x, {})
        return _propagate_noise(lambda z: g(x + factor @ z), factor.shape[1]), is_invalid

    result = _run_checked(evaluate, x, factor)
    if not has_no_stderr.any():
        return result
    slopes = _run_checked(evaluate, x, np.eye(len(x))[:, has_no_stderr]).stderr
    errors = jax.tree.map(lambda se, slope: np.where(slope > 0, np.nan, se), result.stderr, slopes)
    return result._replace(stderr=errors)


def propagate_by_unit(
    g: UserFunction,
    latents: LatentSpec,
    point: Sensitivity,
    covariances: np.ndarray,
    units: PyTree,
    clusters: np.ndarray,
    codings: Codings,
) -> Derived:
    """For `g(b, x, unit)` on rows or clusters. Each reads one cluster, so the cost is linear.

    The modes are (clusters, q), and `covariances` are theirs given the parameters.
    """
    rank = point.covariance_factor.shape[1]
    noise_size = rank + latents.dimension
    batch_size = min(max(1, _MAX_BATCH_ELEMENTS // noise_size**2), len(clusters))

    def evaluate(point: Sensitivity, covariances: jax.Array, inputs: PyTree) -> _Checked:
        (x, factor, modes, tangents), latent_factors = point, jnp.linalg.cholesky(covariances)

        def evaluate_unit(unit_and_cluster: tuple[PyTree, jax.Array]) -> _Checked:
            unit, i = unit_and_cluster
            arguments = latents.unflatten(modes[i]), x
            is_invalid = _check_function(lambda u, args: g(*args, u), unit, arguments, codings)

            def evaluate_perturbed(z: jax.Array) -> PyTree:
                b = modes[i] + tangents[i] @ z[:rank] + latent_factors[i] @ z[rank:]
                return g(latents.unflatten(b), x + factor @ z[:rank], unit)

            return _propagate_noise(evaluate_perturbed, noise_size), is_invalid

        return jax.lax.map(evaluate_unit, inputs, batch_size=batch_size)

    return _run_checked(evaluate, point, covariances, (units, clusters))


def propagate_jointly(
    g: UserFunction, point: Sensitivity, make_variance_function: Callable[[], UserFunction]
) -> Derived:
    """For `g(b, x)` with all the latents. Each output costs a pass over them.

    The variance function maps a gradient in the latents to the variance at fixed parameters.
    """

    def evaluate(point: Sensitivity) -> _Checked:
        x, factor, modes, tangents = point
        is_invalid = _check_function(lambda _, args: g(*args), (), (modes, x), {})
        estimate, pull_back = jax.vjp(lambda *args: _convert_to_floats(g(*args)), modes, x)
        compute_conditional_variance = make_variance_function()
        flat, unravel = ravel_pytree(estimate)

        def compute_variance(index: jax.Array) -> jax.Array:
            mode_gradient, gradient = pull_back(unravel(jax.nn.one_hot(index, flat.size)))
            terms = jax.tree.map(lambda a, b: jnp.tensordot(a, b, a.ndim), mode_gradient, tangents)
            total = gradient @ factor + sum(jax.tree.leaves(terms))
            return total @ total + compute_conditional_variance(mode_gradient)

        latent_count = sum(leaf.size for leaf in jax.tree.leaves(modes))
        batch_size = min(max(1, _MAX_BATCH_ELEMENTS // latent_count), flat.size)
        variances = jax.lax.map(compute_variance, jnp.arange(flat.size), batch_size=batch_size)
        return Derived(estimate, unravel(variances**0.5)), is_invalid

    return _run_checked(evaluate, point)


def _check_function[Unit, Point](
    g: Callable[[Unit, Point], object], unit: Unit, point: Point, codings: Codings
) -> jax.Array:
    """Raise on a misuse of the codes in `unit`. Returns whether an index is out of range."""

    def call(unit: Unit, point: Point) -> object:
        with reject_label_comparisons(unit if isinstance(unit, dict) else {}, codings):
            return _convert_to_floats(g(unit, point))

    jaxpr, leaves = jax.make_jaxpr(call)(unit, point), jax.tree.leaves(point)
    if codings and isinstance(unit, dict):
        check_codes(jaxpr, [*map(codings.get, sorted(unit)), *[None] * len(leaves)])
    return has_invalid_index(jaxpr, jax.tree.leaves(unit), leaves)


def _run_checked(function: Callable[..., _Checked], *arguments: object) -> Derived:
    result, is_invalid = compile_function(function, *arguments)(*arguments)
    if is_invalid.any():
        raise make_index_error()
    return result


def _propagate_noise(function: Callable[[jax.Array], PyTree], size: int) -> Derived:
    """The value at zero and the standard deviation, for a function of standard normal inputs."""
    compute_jacobian = jax.jacfwd(lambda z: (_convert_to_floats(function(z)),) * 2, has_aux=True)
    slopes, value = compute_jacobian(jnp.zeros(size))
    return Derived(value, jax.tree.map(lambda slope: jnp.linalg.norm(slope, axis=-1), slopes))


def _convert_to_floats(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, float), tree)
