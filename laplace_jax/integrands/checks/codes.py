"""Check that a jaxpr uses category codes only in indexing and comparisons.

This is a forward dataflow analysis. A misuse counts only if it reaches a result.
"""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Primitive

from laplace_jax.data.codings import Coding, Codings
from laplace_jax.integrands.checks import jaxprs
from laplace_jax.tracing.equations import has_dtype
from laplace_jax.tracing.function import TracedFunction

_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_COMPARISONS |= {f"{name}_to": _COMPARISONS[name] for name in ("eq", "lt", "le")}
_PRESERVING = jaxprs.REARRANGING | {
    *("convert_element_type", "stop_gradient", "name", "device_put", "sharding_constraint"),
    *("max", "min", "clamp", "reduce_max", "reduce_min", "cummax", "cummin", "floor", "ceil"),
}
"""Primitives for which codes give codes."""
_NOT_NUMERIC = frozenset({"argmax", "argmin", "is_finite", "random_fold_in", "random_seed"})
_LAX_PRIMITIVES = frozenset(
    value
    for module in (jax.lax, jax.lax.linalg)
    for value in vars(module).values()
    if isinstance(value, Primitive)
)
_MAX_CONSTANT_SIZE = 1000


@dataclass(frozen=True)
class _Codes:
    codings: frozenset[Coding]


@dataclass(frozen=True)
class _Constant:
    values: frozenset[float]
    """Empty for the indices 0, 1, 2, ... of an `iota`, with which `one_hot` compares codes."""


@dataclass(frozen=True)
class _Misuse:
    message: str


@dataclass(frozen=True)
class _FalseForCodes:
    """`codes < 0`, which JAX evaluates to wrap a negative index, or `isnan(codes)`."""

    misuse: _Misuse | None
    """The misuse to report if it is used other than as the predicate of a `select_n`."""


type _State = _Codes | _Constant | _Misuse | _FalseForCodes | None


def check_codes(jaxpr: Jaxpr, codings: Sequence[Coding | None]) -> None:
    """Raise TypeError if a result uses codes as numbers. `codings` has an entry for each input."""
    inputs = [None if coding is None else _Codes(frozenset({coding})) for coding in codings]
    if misuse := _apply_arithmetic(_propagate(jaxpr, inputs)):
        raise TypeError(misuse.message)


def check_traced_codes(function: TracedFunction, columns: Iterable[str], codings: Codings) -> None:
    """`check_codes` for a function whose first data leaves have the types of `columns`."""
    read_names = [
        name for name, read in zip(sorted(columns), function.read_mask, strict=False) if read
    ]
    if codings.keys().isdisjoint(read_names):
        return
    program, latents = function.program, function.latents
    data_types = program.argument_types[-len(function.read_mask) :]
    data = function.select_inputs([jax.ShapeDtypeStruct(*data_type) for data_type in data_types])  # type: ignore[misc]
    x = jax.ShapeDtypeStruct((latents.dimension,), latents.dtype)
    jaxpr = jax.make_jaxpr(
        lambda data, x, shared: jaxprs.call_unmodified(function, x, shared, data)
    )(data, x, function.shared)
    other_count = len(jaxpr.invars) - len(read_names)
    check_codes(jaxpr, [*map(codings.get, read_names), *[None] * other_count])


def _propagate(jaxpr: Jaxpr, inputs: Sequence[_State]) -> list[_State]:
    return jaxprs.interpret_jaxpr(jaxpr, inputs, _describe_constant, _apply_equation)


def _describe_constant(value: jax.typing.ArrayLike) -> _Constant | None:
    if isinstance(value, jax.core.Tracer) or not 0 < np.size(value) <= _MAX_CONSTANT_SIZE:
        return None
    if not jax.dtypes.issubdtype(jax.typeof(value).dtype, np.number) or np.iscomplexobj(value):
        return None
    return _Constant(frozenset(np.asarray(value, float).ravel().tolist()))


def _apply_equation(equation: JaxprEqn, operands: list[_State]) -> list[_State]:
    name, result_count = equation.primitive.name, len(equation.outvars)
    if name == "iota":
        return [_Constant(frozenset())]
    if all(state is None or isinstance(state, _Constant) for state in operands):
        is_constant = name in jaxprs.REARRANGING or name == "convert_element_type"
        return [_join(operands) if is_constant else None] * result_count
    if (body := jaxprs.get_called_jaxpr(equation)) is not None:
        return _propagate(body, operands)
    if name in {"cond", "scan", "while"}:
        return _apply_control_flow(equation, operands)
    if name in {"sort", "optimization_barrier"}:
        return [_join([state, _find_misuse(operands)]) if state else None for state in operands]
    if name in _COMPARISONS:
        return [_apply_comparison(equation, *operands)]
    if name == "convert_element_type" and has_dtype(equation.outvars[0], np.bool_):
        return [_compare("ne", operands[0], _Constant(frozenset({0.0})), False)]
    if name == "select_n":
        predicate, *cases = operands
        is_index_wrap = isinstance(predicate, _FalseForCodes) and isinstance(cases[0], _Codes)
        if is_index_wrap or predicate == _FalseForCodes(None):
            return [cases[0]]
        return [_find_misuse([predicate]) or _join(cases)]
    if name in jaxprs.READS:
        return [_find_misuse(operands) or _merge_codes(operands[:1])]
    if name in jaxprs.WRITES:
        values = [operands[0], operands[1 if name == "dynamic_update_slice" else 2]]
        is_arithmetic = name in {"scatter-add", "scatter-sub", "scatter-mul"}
        merge = _apply_arithmetic if is_arithmetic else _merge_codes
        return [_find_misuse(operands) or merge(values)]
    if name in _PRESERVING:
        return [_merge_codes(operands)] * result_count
    if name in _NOT_NUMERIC:
        return [_find_misuse(operands)] * result_count
    has_same_types = [x.aval for x in equation.invars] == [x.aval for x in equation.outvars]
    if equation.primitive not in _LAX_PRIMITIVES and has_same_types:
        # Libraries mark values with identity primitives of their own, as equinox does in loops.
        return operands
    return [_apply_arithmetic(operands)] * result_count


def _apply_control_flow(equation: JaxprEqn, operands: list[_State]) -> list[_State]:
    name, params = equation.primitive.name, equation.params
    if name == "cond":
        branches = [_propagate(branch, operands[1:]) for branch in params["branches"]]
        misuse = _find_misuse(operands[:1])
        return [misuse or _join(results) for results in zip(*branches, strict=True)]
    if name == "scan":
        constants, carry, scanned = jaxprs.split_scan_operands(equation, operands)
        return _find_fixed_point(params["jaxpr"], constants, carry, scanned)
    condition_constants, constants, carry = jaxprs.split_while_operands(equation, operands)
    carry = _find_fixed_point(params["body_jaxpr"], constants, carry, [])
    misuse = _find_misuse(_propagate(params["cond_jaxpr"], condition_constants + carry))
    return [misuse or state for state in carry]


def _find_fixed_point(
    body: Jaxpr, constants: list[_State], carry: list[_State], scanned: list[_State]
) -> list[_State]:
    """The states of a loop's carry over all iterations, then those of its other results."""
    while True:
        results = _propagate(body, constants + carry + scanned)
        joined = [_join(pair) for pair in zip(carry, results, strict=False)]
        if joined == carry:
            return carry + results[len(carry) :]
        carry = joined


def _join(states: Sequence[_State]) -> _State:
    """The least upper bound: the state of a value that may be any of these."""
    constants = [state.values for state in states if isinstance(state, _Constant)]
    if len(constants) == len(states):
        return _Constant(frozenset().union(*constants))
    return states[0] if len(states) == 1 else _merge_codes(states)


def _merge_codes(states: Sequence[_State]) -> _Codes | _Misuse | None:
    codings = frozenset().union(*(state.codings for state in states if isinstance(state, _Codes)))
    return _find_misuse(states) or (_Codes(codings) if codings else None)


def _find_misuse(states: Iterable[_State]) -> _Misuse | None:
    misuses = (state.misuse if isinstance(state, _FalseForCodes) else state for state in states)
    return next((state for state in misuses if isinstance(state, _Misuse)), None)


def _apply_arithmetic(operands: Sequence[_State]) -> _Misuse | None:
    state = _merge_codes(operands)
    if not isinstance(state, _Codes):
        return state
    coding = min(state.codings, key=lambda coding: str(coding.column))
    return _Misuse(
        f"The model uses column {coding.column!r} as a number, but {_describe_column(coding)} "
        "Codes can only index an array or be compared. Convert the column to numbers, or index an "
        "array of values with it."
    )


def _apply_comparison(equation: JaxprEqn, left: _State, right: _State) -> _State:
    name = equation.primitive.name
    if isinstance(left, _Codes) and name == "ne" and equation.invars[0] is equation.invars[1]:
        return _FalseForCodes(None)
    misuse = _compare(name, left, right, has_dtype(equation.invars[0], jnp.floating))
    if isinstance(left, _Codes) and name == "lt" and right == _Constant(frozenset({0.0})):
        return _FalseForCodes(misuse)
    return misuse


def _compare(name: str, left: _State, right: _State, is_float: bool) -> _Misuse | None:
    if misuse := _find_misuse([left, right]):
        return misuse
    if isinstance(left, _Codes) and isinstance(right, _Codes):
        codings = {coding.label_source: coding.column for coding in left.codings | right.codings}
        if len(codings) == 1:
            return None
        return _Misuse(
            f"The model compares the columns {sorted(codings.values())}, whose labels differ, so "
            "equal codes are not equal labels. Give them the same categories."
        )
    is_reflected = isinstance(right, _Codes)
    codes, other = (right, left) if is_reflected else (left, right)
    for coding in codes.codings if isinstance(codes, _Codes) else ():
        if isinstance(other, _Constant):
            for value in sorted(other.values):
                if not _is_unambiguous(coding, name, value, is_reflected):
                    return _describe_comparison(coding, f"{value:g}")
        elif is_float or coding.label_values is not None:
            return _describe_comparison(coding, "a variable number")
    return None


def _is_unambiguous(coding: Coding, name: str, value: float, is_reflected: bool) -> bool:
    """Whether `value` can only mean a code, or the codes and the labels compare alike with it."""
    if coding.label_values is None:
        return True
    labels = np.array(coding.label_values, float)
    codes, compare = np.arange(len(labels)), _COMPARISONS[name]
    both = np.stack([codes, labels])
    by_code, by_label = compare(value, both) if is_reflected else compare(both, value)
    is_code_only = compare in (operator.eq, operator.ne) and value in codes and value not in labels
    return bool(len(labels)) and (is_code_only or np.array_equal(by_code, by_label))


def _describe_comparison(coding: Coding, operand: str) -> _Misuse:
    return _Misuse(
        f"The model compares column {coding.column!r} with {operand}, but "
        f"{_describe_column(coding)} Convert the column to numbers, either its values or its "
        "codes, or add a boolean column to the table."
    )


def _describe_column(coding: Coding) -> str:
    cause = "it is categorical"
    if coding.is_text and coding.first_non_number is None:
        cause = "it holds numbers as text"
    elif coding.is_text:
        cause = f"it is text (its first entry that is not a number is {coding.first_non_number!r})"
    categories = f"data.categories[{coding.column!r}]"
    return f"{cause}, so it reaches the model as codes from 0 for {categories}."
