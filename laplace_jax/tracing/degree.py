"""Bound the polynomial degree of a program by forward dataflow analysis."""

import math
from collections.abc import Iterable

from laplace_jax.tracing.program import Program, Step

LINEAR_OPERATIONS = frozenset(
    {"add", "add_any", "sub", "neg", "copy", "reduce_sum", "cumsum", "transpose", "rev", "pad"}
    | {"squeeze", "reshape", "broadcast_in_dim", "slice", "split", "stack", "unstack"}
    | {"concatenate"}
)
# Linear in the operands at these positions, if the others are constant.
_PARTLY_LINEAR = {
    "div": slice(0, 1),
    "gather": slice(0, 1),
    "dynamic_slice": slice(0, 1),
    "select_n": slice(1, None),
    "triangular_solve": slice(1, 2),
}


def compute_degree(program: Program, arguments: Iterable[int]) -> float:
    """An upper bound on the degree in the arguments at these positions, which may be infinite."""
    degrees = compute_degrees(program, arguments)
    return max(degrees.get(slot, 0) for slot in program.outputs)


def compute_degrees(program: Program, arguments: Iterable[int]) -> dict[int, float]:
    """The same bound for each slot that depends on those arguments."""
    degrees: dict[int, float] = {program.arguments[position]: 1 for position in arguments}
    for step in program.partition_steps(degrees)[0]:
        operands = [degrees.get(slot, 0) for slot in step.inputs]
        degrees |= dict.fromkeys(step.outputs, _compute_step_degree(program, step, operands))
    return degrees


def is_linear(step: Step) -> bool:
    name, params = step.operation.name, step.operation.params
    is_float_cast = name == "convert_element_type" and params["new_dtype"].kind == "f"
    return is_float_cast or name in LINEAR_OPERATIONS


def _compute_step_degree(program: Program, step: Step, operands: list[float]) -> float:
    name = step.operation.name
    if is_linear(step):
        return max(operands)
    if name in {"mul", "dot_general"}:
        return sum(operands)
    if name in _PARTLY_LINEAR and sum(operands[_PARTLY_LINEAR[name]]) == sum(operands):
        return max(operands)
    exponent = 2 if name == "square" else program.get_integer_exponent(step)
    return exponent * operands[0] if exponent == 1 or exponent == 2 else math.inf
