"""Evaluate and inspect single jaxpr equations."""

from collections.abc import Iterator, Sequence
from typing import cast

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.extend.core.primitives import custom_jvp_call_p, custom_vjp_call_p
from jax.typing import ArrayLike


def bind_equation(equation: JaxprEqn, operands: Sequence[ArrayLike]) -> list[jax.Array]:
    """Apply the primitive under the configuration that it was traced with, but the current mesh."""
    primitive, mesh = equation.primitive, jax.sharding.get_abstract_mesh()
    with equation.ctx.manager, jax.sharding.use_abstract_mesh(mesh):
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def get_type(atom: Var | Literal) -> jax.core.ShapedArray:
    """Refs and tokens have other abstract values, which may lack a shape or a dtype."""
    return cast(jax.core.ShapedArray, atom.aval)


def has_dtype(atom: Var | Literal, kind: type) -> bool:
    return hasattr(atom.aval, "dtype") and jax.dtypes.issubdtype(atom.aval.dtype, kind)


def has_custom_jvp(equation: JaxprEqn) -> bool:
    """True of `jax.custom_jvp`, and of any `jax.experimental.hijax` primitive with forward mode."""
    is_hijax_jvp = _is_hijax(equation) and not has_custom_vjp(equation)
    return is_hijax_jvp or equation.primitive is custom_jvp_call_p


def has_custom_vjp(equation: JaxprEqn) -> bool:
    if _is_hijax(equation):
        return type(equation.params["_prim"]).__name__.startswith("CustomVJP")
    return equation.primitive is custom_vjp_call_p


def get_primal_jaxpr(equation: JaxprEqn) -> Jaxpr:
    """The body of a function that has a custom derivative rule."""
    if not _is_hijax(equation):
        return equation.params["call_jaxpr"]
    primitive = equation.params["_prim"]
    if "traced" in primitive.params:
        return primitive.params["traced"].jaxpr
    types = primitive.in_tree.unflatten([atom.aval for atom in equation.invars])
    return jax.make_jaxpr(primitive.expand)(*types)


def iterate_equations(equation: JaxprEqn) -> Iterator[JaxprEqn]:
    """The equation, and all that are nested in it."""
    yield equation
    is_hijax = _is_hijax(equation)
    for jaxpr in [get_primal_jaxpr(equation)] if is_hijax else jaxprs_in_params(equation.params):
        for nested in jaxpr.eqns:
            yield from iterate_equations(nested)


def _is_hijax(equation: JaxprEqn) -> bool:
    """The `jax_custom_jvp3` and `jax_custom_vjp3` flags turn custom rules into such primitives."""
    return equation.primitive.name == "call_hi_primitive"
