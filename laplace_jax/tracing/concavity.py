"""Prove concavity by disciplined convex programming (Grant, Boyd and Ye, 2006).

The rules are sufficient and not necessary. Signs are inferred from the program's constants only,
since its arguments change between calls.
"""

import math
from collections.abc import Iterable, Sequence
from enum import Flag, auto
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np

from laplace_jax.tracing.degree import LINEAR_OPERATIONS, compute_degrees, is_linear
from laplace_jax.tracing.logaddexp import is_logaddexp
from laplace_jax.tracing.program import Program, Step

_INCREASING = LINEAR_OPERATIONS - {"sub", "neg"}
_NONNEGATIVE = {"exp", "sqrt", "square", "abs", "logistic"}


class _Curvature(Flag):
    UNKNOWN = 0
    CONVEX = auto()
    CONCAVE = auto()
    AFFINE = CONVEX | CONCAVE

    def scale(self, sign: int) -> "_Curvature":
        """The curvature after multiplication by a constant with `sign`, which is 0 if unknown."""
        if sign > 0 or self in (_Curvature.UNKNOWN, _Curvature.AFFINE):
            return self
        return ~self if sign else _Curvature.UNKNOWN


def is_concave(program: Program, constants: Sequence[jax.Array], arguments: Iterable[int]) -> bool:
    """Whether the outputs are provably concave in the arguments at these positions."""
    types = (aval for step in program.steps for aval in step.operation.result_types)
    if any(getattr(getattr(aval, "dtype", None), "kind", "") == "c" for aval in types):
        return False
    degrees = compute_degrees(program, arguments)
    signs = {slot: _get_sign(value) for slot, value in program.bind_constants(constants).items()}
    curvatures: dict[int, _Curvature] = {}
    for step in program.steps:
        operand_signs = [signs.get(slot, 0) for slot in step.inputs]
        if degrees.keys().isdisjoint(step.inputs):
            signs |= dict.fromkeys(step.outputs, _infer_sign(program, step, operand_signs))
        elif step.outputs and degrees[step.outputs[0]] > 1:
            operands = [curvatures.get(slot, _Curvature.AFFINE) for slot in step.inputs]
            curvature = _infer_curvature(program, step, operands, operand_signs)
            curvatures |= dict.fromkeys(step.outputs, curvature)
    return all(_Curvature.CONCAVE in curvatures.get(x, _Curvature.AFFINE) for x in program.outputs)


def _get_sign(value: object) -> int:
    """The sign of a real scalar, or 0 for any other value."""
    aval = jax.typeof(value)
    if aval.shape or not jnp.issubdtype(aval.dtype, jnp.number) or aval.dtype.kind == "c":
        return 0
    return int(np.sign(np.nan_to_num(np.asarray(value))))


def _is_square(program: Program, step: Step) -> bool:
    operation = step.operation
    if operation.name == "dot_general":
        (left, right), _ = operation.params["dimension_numbers"]
        is_full_contraction = left == right and operation.result_types[0].shape == ()
        return is_full_contraction and step.inputs[0] == step.inputs[1]
    is_self_product = operation.name == "mul" and step.inputs[0] == step.inputs[1]
    return is_self_product or operation.name == "square" or program.get_integer_exponent(step) == 2


def _infer_sign(program: Program, step: Step, signs: list[int]) -> int:
    name = step.operation.name
    if name in _NONNEGATIVE or _is_square(program, step):
        return 1
    if name in {"mul", "div"}:
        return math.prod(signs)
    if name == "neg":
        return -signs[0]
    keeps_sign = name in _INCREASING or name == "convert_element_type"
    return signs[0] if keeps_sign and len(set(signs)) == 1 else 0


def _infer_curvature(
    program: Program, step: Step, operands: list[_Curvature], signs: list[int]
) -> _Curvature:
    """The curvature of a step whose result is not affine."""
    name, common = step.operation.name, reduce(_Curvature.__and__, operands)
    if is_linear(step) and name not in {"sub", "neg"}:
        return common
    if name == "neg":
        return operands[0].scale(-1)
    if name == "sub":
        return operands[0] & operands[1].scale(-1)
    if name == "exp" or is_logaddexp(step.operation):
        return common & _Curvature.CONVEX
    if _is_square(program, step):
        return _Curvature.CONVEX if common is _Curvature.AFFINE else _Curvature.UNKNOWN
    # Only an operand that does not depend on the arguments has a sign.
    if name in {"mul", "div"} and signs[1]:
        return operands[0].scale(signs[1])
    return operands[1].scale(signs[0]) if name == "mul" and signs[0] else _Curvature.UNKNOWN
