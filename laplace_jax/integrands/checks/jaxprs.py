"""The structure of jaxpr equations, for the analyses that interpret them."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from laplace_jax.tracing.equations import get_type
from laplace_jax.tracing.function import TracedFunction
from laplace_jax.tracing.latents import Coordinates
from laplace_jax.tracing.replay import replay_program

READS = frozenset({"gather", "dynamic_slice"})
WRITES = frozenset(
    {"scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"}
    | {"dynamic_update_slice"}
)
REARRANGING = frozenset(
    {"broadcast_in_dim", "reshape", "squeeze", "slice", "transpose", "rev", "concatenate", "pad"}
    | {"split", "stack", "unstack", "tile", "copy"}
)
"""Primitives whose results consist of their operands' entries, for any dtype."""
_CALLS = frozenset(
    {"jit", "call", "closed_call", "eval_jaxpr", "remat2", "custom_jvp_call", "custom_vjp_call"}
)


def interpret_jaxpr[T](
    jaxpr: Jaxpr,
    inputs: Sequence[T],
    lift_constant: Callable[[jax.Array], T],
    apply_equation: Callable[[JaxprEqn, list[T]], list[T]],
) -> list[T]:
    """Evaluate `jaxpr` on values of another domain. Equations without outputs are skipped."""
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    values.update(zip(jaxpr.constvars, map(lift_constant, jaxpr.consts), strict=True))

    def get_value(atom: Var | Literal) -> T:
        return lift_constant(atom.val) if isinstance(atom, Literal) else values[atom]

    for equation in (x for x in jaxpr.eqns if x.outvars):
        results = apply_equation(equation, list(map(get_value, equation.invars)))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(get_value, jaxpr.outvars))


def get_called_jaxpr(equation: JaxprEqn) -> Jaxpr | None:
    """The body of an equation that only calls it with its own operands."""
    if equation.primitive.name not in _CALLS:
        return None
    return next(iter(jaxprs_in_params(equation.params)))


def split_scan_operands[T](equation: JaxprEqn, operands: list[T]) -> tuple[list[T], ...]:
    """The constants, the carry and the scanned arrays, which have one more axis than inside."""
    body = equation.params["jaxpr"]

    def count_unstacked(outer: Sequence[Var | Literal], inner: Sequence[Var | Literal]) -> int:
        return sum(get_type(a).ndim == get_type(b).ndim for a, b in zip(outer, inner, strict=True))

    carry_end = count_unstacked(equation.invars, body.invars)
    carry_start = carry_end - count_unstacked(equation.outvars, body.outvars)
    return operands[:carry_start], operands[carry_start:carry_end], operands[carry_end:]


def split_while_operands[T](equation: JaxprEqn, operands: list[T]) -> tuple[list[T], ...]:
    """The condition's constants, the body's constants and the carry."""
    body_start = equation.params["cond_nconsts"]
    carry_start = body_start + equation.params["body_nconsts"]
    return operands[:body_start], operands[body_start:carry_start], operands[carry_start:]


def call_unmodified(
    function: TracedFunction, x: Coordinates, shared: Sequence[jax.Array], data: Sequence[jax.Array]
) -> jax.Array:
    """Evaluate `function` as the user wrote it. `data` holds the leaves that it reads."""
    remaining = iter(data)
    data_leaves = [next(remaining) if is_read else None for is_read in function.read_mask]
    arguments = [*function.latents.split_leaves(jnp.asarray(x)), *shared, *data_leaves]
    return replay_program(function.program.select_output(0), arguments, function.constants)[0]
