"""Evaluate the R expressions in a formula. Only what `functions` lists can run."""

from collections.abc import Container, Iterable, Mapping
from functools import partial

import numpy as np

from laplace_jax.formulas.functions import BINARY_OPERATORS, FUNCTIONS, UNARY_OPERATORS
from laplace_jax.formulas.parser import Expression, Variable
from laplace_jax.formulas.transforms import STATEFUL_FUNCTIONS, State
from laplace_jax.formulas.values import Logical, RFactor, Value, find_missing

type States = dict[str, State]
"""The state of each call such as `scale(x)`, by its text. The first evaluation fills it."""

_CONSTANTS: dict[str, Value] = {
    **dict.fromkeys(["TRUE", "T"], Logical(np.ones(()))),
    **dict.fromkeys(["FALSE", "F"], Logical(np.zeros(()))),
    "NA": Logical(np.array(np.nan)),
    "pi": np.array(np.pi),
}


def list_required_columns(
    variables: Iterable[Variable], available: Container[str], states: States
) -> list[str]:
    """The names that must be columns. The fitted table decides for a name such as T or pi."""
    names = list[str]()
    for variable, node in ((v, node) for v in variables for node in v.walk_nodes()):
        if node.kind == "call" and node.value not in FUNCTIONS | STATEFUL_FUNCTIONS:
            raise ValueError(
                f"The function {node.value}() in {variable.text} is not supported. Compute a "
                f"column first, or use one of {', '.join(sorted(FUNCTIONS | STATEFUL_FUNCTIONS))}."
            )
        if node.kind == "name":
            names.append(node.value)
    is_shadowed = states.setdefault("constants", {n: np.array(n in available) for n in _CONSTANTS})
    return [name for name in dict.fromkeys(names) if is_shadowed.get(name, True)]


def find_incomplete_rows(expression: Expression, columns: Mapping[str, Value]) -> np.ndarray:
    """The rows with a missing input. A NaN in any other row comes from a domain error."""
    incomplete = np.zeros((), bool)
    for name in {node.value for node in expression.walk_nodes() if node.kind == "name"}:
        incomplete = incomplete | find_missing(columns.get(name, _CONSTANTS.get(name, incomplete)))
    return incomplete


def list_column_names(variable: Variable, count: int) -> list[str]:
    """What R appends to the name of a matrix for each of its columns."""
    while variable.function in ("I", "scale") and variable.operands:
        variable = variable.operands[0]
    if count == 1:
        return [""]
    if variable.function == "cbind" and len(variable.operands) == count:
        pairs = zip(variable.labels, variable.operands, strict=True)
        names = [label or (node.value if node.kind == "name" else "") for label, node in pairs]
        if any(names):
            return names
    return [str(k + 1) for k in range(count)]


def evaluate_variable(variable: Variable, columns: Mapping[str, Value], states: States) -> Value:
    def evaluate_node(node: Expression) -> Value:
        if node.kind == "number":
            is_integer = node.value.isdigit() and int(node.value) < 2**63
            return np.array(int(node.value) if is_integer else float(node.value))
        if node.kind == "text":
            return RFactor(np.array(0), np.array([node.value]))
        if node.kind == "name":
            return columns[node.value] if node.value in columns else _CONSTANTS[node.value]
        operands = map(evaluate_node, node.operands)
        if node.kind == "call":
            return call_function(node, list(operands))
        result = next(operands)
        if node.kind == "unary":
            return UNARY_OPERATORS[node.value](result)
        for operator, operand in zip(node.labels, operands, strict=True):
            if operator not in BINARY_OPERATORS:
                raise ValueError(f"{operator} takes single values. For columns, use {operator[0]}")
            result = BINARY_OPERATORS[operator](result, operand)
        return result

    def call_function(node: Expression, arguments: list[Value]) -> Value:
        if node.value in ("c", "cbind"):
            return FUNCTIONS[node.value](*arguments)
        if node.value in ("mean", "sd") and arguments and node.text not in states:
            # The statistic skips missing rows, and must not hide a domain error among them.
            invalid = find_missing(arguments[0]).T & ~find_incomplete_rows(node, columns)
            if invalid.any():
                row = np.argwhere(np.atleast_1d(invalid))[0, -1]
                raise ValueError(f"{node.operands[0].text} is NaN in row {row} (counting from 0)")
        function = FUNCTIONS.get(node.value) or partial(
            STATEFUL_FUNCTIONS[node.value], states.setdefault(node.text, {})
        )
        pairs = list(zip(node.labels, arguments, strict=True))
        named = {name: argument for name, argument in pairs if name}
        return function(*(argument for name, argument in pairs if not name), **named)

    try:
        with np.errstate(all="ignore"):
            return evaluate_node(variable)
    except (TypeError, ValueError) as error:
        raise ValueError(f"Cannot evaluate {variable.text}: {error}.") from error
