"""Trace a user's function, and check what it returns."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from laplace_jax.aliases import PyTree, UserFunction
from laplace_jax.tracing.function import TracedFunction
from laplace_jax.tracing.latents import LatentSpec, is_numeric
from laplace_jax.tracing.manual_axes import cast_to_varying, get_varying_axes
from laplace_jax.tracing.program import trace_program
from laplace_jax.tracing.replay import copy_closed_over_refs
from laplace_jax.tracing.rules import use_tracing_defaults
from laplace_jax.tracing.singularities import mask_singular_derivatives

# A program is replayed both inside and outside our `shard_map`, so it must belong to no mesh.
_NO_MESH = jax.sharding.AbstractMesh((), ())

_SIGNATURES = {
    "log_f": "log_f(x, *args) or, in a Model, log_f(b, params, cluster)",
    "amplitude": "amplitude(x, *args)",
    "log_lik": "log_lik(b, params, row)",
    "log_prior": "log_prior(b, params, cluster)",
}


class WithInformation(NamedTuple):
    """A term of a log integrand whose Fisher information in the latents is Σ Jᵀ P J.

    The traced function returns that information, flattened, as its second output.
    """

    value: jax.Array
    statistics: list[jax.Array]
    """Vectors, whose Jacobians in the latents are the J."""
    precisions: list[jax.Array]
    """The P: matrices, or their diagonals."""


def trace_function(
    function: UserFunction, name: str, latents: LatentSpec, shared: PyTree, data: PyTree
) -> TracedFunction:
    """Trace `function(latents, shared, data)`, where `data` gives shapes and dtypes only.

    Booleans and leaves that JAX cannot take, such as text, reach the function unchanged.
    """

    def call(x: PyTree, *others: PyTree) -> PyTree:
        result = function(x, *others)
        if not isinstance(result, WithInformation):
            return [result]
        flat, unravel = ravel_pytree(x)
        jacobians = jax.jacfwd(lambda x: function(unravel(x), *others).statistics)(flat)
        return [result.value, sum(map(_compute_information, jacobians, result.precisions))]

    try:
        traced, (value, *_) = _trace(call, latents, shared, data)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        error.add_note(
            f"{name} is traced by JAX, so its arguments have no values yet. In place of if, and, "
            "or, math and numpy, use jnp.where, &, | and the functions of jax.numpy."
        )
        raise
    except (TypeError, KeyError, IndexError) as error:
        error.add_note(f"{name} is called as {_SIGNATURES[name]}, in that order.")
        raise
    _check_scalar(value, name)
    if traced.uses_custom_vjp:
        _check_hessian(traced, name, data)
    return traced


def trace_observable(
    function: UserFunction, latents: LatentSpec, shared: PyTree, data: PyTree
) -> tuple[TracedFunction, LatentSpec]:
    """Trace a function that returns a pytree as one that returns a vector, and get its shapes."""
    specs = []

    def call(*arguments: PyTree) -> jax.Array:
        values = function(*arguments)
        leaves, structure = jax.tree.flatten(values)
        if not leaves or not all(is_numeric(x) and not jnp.iscomplexobj(x) for x in leaves):
            raise TypeError(f"g must return real numbers or arrays, but it returned {values!r}.")
        specs.append(LatentSpec(structure, tuple(map(jnp.shape, leaves)), latents.dtype))
        return specs[0].flatten(values)

    return _trace(call, latents, shared, data)[0], specs[0]


def _compute_information(jacobian: jax.Array, precision: jax.Array) -> jax.Array:
    weighted = precision @ jacobian if precision.ndim == 2 else precision[:, None] * jacobian
    return (jacobian[:, :, None] * weighted[:, None]).sum(axis=0).ravel()


def _trace(
    function: UserFunction, latents: LatentSpec, shared: PyTree, data: PyTree
) -> tuple[TracedFunction, PyTree]:
    leaves, structure = jax.tree.flatten(shared)
    numbers = {i: x for i, x in enumerate(leaves) if is_numeric(x) and not isinstance(x, bool)}

    def call(x: PyTree, tracers: dict[int, jax.Array], data: PyTree) -> PyTree:
        return function(
            x, jax.tree.unflatten(structure, (dict(enumerate(leaves)) | tracers).values()), data
        )

    types = {
        index: jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
        for index, aval in jax.tree.map(jax.typeof, numbers).items()
    }
    examples, axes = (latents.make_abstract(), types, data), latents.varying_axes
    if axes:
        examples = cast_to_varying(jax.tree.map(jnp.zeros_like, examples), axes)
    mesh = jax.sharding.get_abstract_mesh()
    mesh = mesh if mesh.manual_axes else _NO_MESH
    with use_tracing_defaults(), jax.sharding.use_abstract_mesh(mesh):
        program, constants, result = trace_program(call, *examples, lift_numbers=True)
        if closure_axes := get_varying_axes(constants) - axes:
            return _trace(
                function, replace(latents, varying_axes=axes | closure_axes), shared, data
            )
        inputs, latent_count = jax.tree.leaves(examples), len(latents.shapes)
        program, constants = copy_closed_over_refs(program, constants, inputs)
        program, constants = mask_singular_derivatives(program, constants, latent_count, inputs)
        program.compute_keys()
    return TracedFunction(list(numbers.values()), constants, program, latents), result


def _check_hessian(function: TracedFunction, name: str, data: PyTree) -> None:
    """Raise here, and not deep inside the solver, if a `custom_vjp` has no second derivative."""
    x = jax.ShapeDtypeStruct((function.latents.dimension,), function.latents.dtype)
    try:
        with use_tracing_defaults():
            jax.eval_shape(jax.jacfwd(jax.jacfwd(function)), x, function.select_inputs(data))
    except (TypeError, ValueError, NotImplementedError) as error:
        raise TypeError(
            f"{name} passes the latents through a jax.custom_vjp function whose rules cannot be "
            "differentiated, and the Hessian needs that. With diffrax, pass "
            "adjoint=diffrax.ForwardMode() to diffeqsolve. Otherwise define the derivative with "
            "jax.custom_jvp."
        ) from error


def _check_scalar(result: object, name: str) -> None:
    if not isinstance(result, jax.ShapeDtypeStruct):
        raise TypeError(f"{name} must return one number, but it returned {result!r}.")
    if result.shape != ():
        raise ValueError(
            f"{name} must return a scalar, but it returned an array of shape {result.shape}. "
            "Add up its terms with .sum()."
        )
    if jnp.issubdtype(result.dtype, jnp.complexfloating):
        raise TypeError(f"{name} must return a real number, but it returned {result.dtype}.")
