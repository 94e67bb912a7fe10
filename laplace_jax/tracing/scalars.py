"""Scalar replacement of aggregates: evaluate a program on small arrays as separate scalars.

Batched, a latent vector of three becomes an axis of three that prevents vectorisation, and its
derivatives multiply by the zeros of unit vectors. As scalars it has neither cost. An operation
with no rule here gets ordinary arrays, so these rules affect speed alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from laplace_jax.tracing.operation import Operation

MAX_SCALARS = 4
"""The longest vector worth unpacking: compile time grows with the cube of the length."""

MAX_CONCATENATED = 16
"""The same for a row's covariates and their coefficients, which are only multiplied and added."""

ELEMENTWISE = frozenset(
    {"add", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "square", "integer_pow"}
    | {"pow", "sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log1p", "logistic", "tanh"}
    | {"sin", "cos", "erf", "erfc", "lgamma", "convert_element_type", "copy", "select_n"}
    | {"eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "is_finite"}
)


@dataclass(frozen=True)
class Unpacked:
    """An array of at least one dimension, as a NumPy object array of JAX scalars."""

    entries: np.ndarray


type Operand = jax.Array | Unpacked


def make_unpacked(values: Sequence[jax.Array], shape: tuple[int, ...]) -> Operand:
    """The array of this shape with these entries, in row-major order."""
    return Unpacked(np.fromiter(values, object).reshape(shape)) if shape else values[0]


def pack_scalars(value: Operand) -> jax.Array:
    if not isinstance(value, Unpacked):
        return value
    return jnp.stack(list(value.entries.flat)).reshape(value.entries.shape)


def apply_operation(operation: Operation, operands: Sequence[Operand]) -> Sequence[Operand]:
    """The operation's results, unpacked where a rule keeps them so."""
    sizes = [aval.size for aval in operation.result_types]
    is_concatenation = operation.name in {"concatenate", "stack"}
    has_unpacked = any(isinstance(operand, Unpacked) for operand in operands)
    if (is_concatenation or has_unpacked) and all(sizes):
        if operation.name in ELEMENTWISE:
            return [map_elementwise(lambda *values: operation(*values)[0], operands)]
        is_small = max(sizes, default=0) <= (MAX_CONCATENATED if is_concatenation else MAX_SCALARS)
        if is_small and (results := _apply_rule(operation, operands)):
            pairs = zip(results, operation.result_types, strict=True)
            return [make_unpacked(list(entries.flat), aval.shape) for entries, aval in pairs]
    return operation(*map(pack_scalars, operands))


def map_elementwise(function: Callable[..., jax.Array], operands: Sequence[Operand]) -> Operand:
    """Map a function of scalars over its operands, which broadcast."""
    shape = np.broadcast_shapes(*map(_get_shape, operands))
    if np.prod(shape) > MAX_SCALARS or not any(isinstance(x, Unpacked) for x in operands):
        return function(*map(pack_scalars, operands))
    columns = [np.broadcast_to(_get_entries(operand), shape).flat for operand in operands]
    return make_unpacked([function(*values) for values in zip(*columns, strict=True)], shape)


def _get_shape(value: Operand) -> tuple[int, ...]:
    return value.entries.shape if isinstance(value, Unpacked) else np.shape(value)


def _get_entries(value: Operand) -> np.ndarray:
    if isinstance(value, Unpacked):
        return value.entries
    shape = np.shape(value)
    values = [jnp.asarray(value)[index] if shape else value for index in np.ndindex(shape)]
    return np.fromiter(values, object).reshape(shape)


def _apply_rule(operation: Operation, operands: Sequence[Operand]) -> list[np.ndarray] | None:
    """Each result's entries in row-major order, or None if no rule applies."""
    name, params = operation.name, operation.params
    match name, operands:
        case "concatenate", _:
            return [np.concatenate(list(map(_get_entries, operands)), params["dimension"])]
        case "stack", _:
            return [np.stack(list(map(_get_entries, operands)), params["axis"])]
        case "dot_general", [left, right]:
            return _contract(operation, left, right)
        case "triangular_solve", [matrix, vector]:
            return _solve_triangular(operation, matrix, vector)
        case "squeeze", [Unpacked(entries)]:
            return [entries]
        case "reshape", [Unpacked(entries)] if params["dimensions"] is None:
            return [entries]
        case "broadcast_in_dim", [Unpacked(entries)] if np.prod(params["shape"]) == entries.size:
            axes = list(params["broadcast_dimensions"])
            return [entries] if axes == sorted(axes) else None
        case "slice", [Unpacked(entries)]:
            limits = params["start_indices"], params["limit_indices"]
            return [entries[tuple(map(slice, *limits, params["strides"] or [1] * entries.ndim))]]
        case "split", [Unpacked(entries)]:
            return np.split(entries, np.cumsum(params["sizes"])[:-1], params["axis"])
        case "unstack", [Unpacked(entries)]:
            return np.split(entries, entries.shape[params["axis"]], params["axis"])
        case "reduce_sum", [Unpacked(entries)] if len(params["axes"]) == entries.ndim:
            return [entries.ravel().sum(keepdims=True)]
    return None


def _contract(operation: Operation, left: Operand, right: Operand) -> list[np.ndarray] | None:
    contracted_axes, (batch_axes, _) = operation.params["dimension_numbers"]
    dtypes = {aval.dtype for aval in operation.operand_types}
    is_plain = not batch_axes and dtypes == {operation.params["preferred_element_type"]}
    if not is_plain or len(contracted_axes[0]) != 1:
        return None
    return [np.tensordot(_get_entries(left), _get_entries(right), contracted_axes)]


def _solve_triangular(
    operation: Operation, matrix: Operand, vector: Operand
) -> list[np.ndarray] | None:
    """Forward or back substitution."""
    params, size, lower = operation.params, _get_shape(matrix)[-1], operation.params["lower"]
    if len(_get_shape(matrix)) != 2 or np.prod(_get_shape(vector)) != size or params["conjugate_a"]:
        return None
    a, b = _get_entries(matrix), _get_entries(vector).ravel()
    if params["transpose_a"] == params["left_side"]:
        a, lower = a.T, not lower
    solution: dict[int, jax.Array] = {}
    for i in range(size) if lower else reversed(range(size)):
        residual = sum((-a[i, j] * value for j, value in solution.items()), start=b[i])
        solution[i] = residual if params["unit_diagonal"] else residual * (1 / a[i, i])
    return [np.fromiter((solution[i] for i in range(size)), object)]
