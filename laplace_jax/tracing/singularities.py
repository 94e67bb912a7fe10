"""Give finite derivatives to values that a constant zero holds fixed.

With dose = 0, `(dose / ed50) ** hill` is 0 for every ed50, but the chain rule multiplies a zero
tangent by an infinite derivative. A zero tangent alone proves nothing, as `sqrt(x**2)` shows at 0.
So a dataflow analysis finds each value's *sources*: the factors whose being zero makes it zero or
infinite whatever else changes. Where a source is zero and is not itself differentiated, non-finite
tangents of the singular operation become zero. Finite tangents are never changed.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from laplace_jax.aliases import PyTree
from laplace_jax.tracing.manual_axes import cast_to_varying, get_varying_axes
from laplace_jax.tracing.program import Program, Slots, Step, trace_program
from laplace_jax.tracing.replay import replay_program
from laplace_jax.tracing.rules import Tangents, attach_jvp_rule, is_symbolic_zero

_ROOTS = frozenset({"sqrt", "cbrt", "rsqrt", "pow"})
_SATURATING = frozenset({"exp", "exp2", "expm1", "logistic", "tanh", "erf", "erfc", "atan"})
_SCALING = frozenset(
    {"neg", "abs", "copy", "convert_element_type", "square", "sqrt", "cbrt", "log1p"}
)
_ZERO_PRESERVING = _SCALING | {"expm1", "sin", "tanh", "atan", "erf"}
_INFINITY_PRESERVING = _SCALING | {"add", "sub"}
_ZERO_CREATING = frozenset({"add", "sub", "log"})
_REARRANGING = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "rev"})
# Linear in each operand, so that a scalar factor of one is a factor of the result.
_CONTRACTING = frozenset({"reduce_sum", "cumsum", "dot_general"})
_FINITE_DERIVATIVE = _REARRANGING | {"add", "sub", "neg", "copy", "convert_element_type"}


@dataclass(frozen=True, eq=False)
class _Source:
    read: Callable[[Slots], jax.Array]
    """An array that broadcasts to the value, and is zero where the value is held fixed."""
    is_scalar: bool


class _Sources(NamedTuple):
    of_zero: tuple[_Source, ...] = ()
    of_infinity: tuple[_Source, ...] = ()


def mask_singular_derivatives(
    program: Program, constants: list[jax.Array], latent_count: int, examples: Sequence[PyTree]
) -> tuple[Program, list[jax.Array]]:
    """Rewrite a program whose first `latent_count` arguments are the latents.

    `examples` has the types of its arguments. Most programs are returned as they are.
    """
    masked_steps = _find_singular_steps(program, constants, latent_count)
    if not masked_steps:
        return program, constants

    def apply_step(step: Step, slots: Slots) -> list[jax.Array]:
        if step not in masked_steps:
            return step.apply(slots)
        return [_apply_masked(step, slots, [source.read(slots) for source in masked_steps[step]])]

    return trace_program(
        lambda *x: replay_program(program, x, constants, apply_step), *examples, lift_numbers=True
    )[:2]


def _find_singular_steps(
    program: Program, constants: list[jax.Array], latent_count: int
) -> dict[Step, tuple[_Source, ...]]:
    """The sources to mask by, for each step that may have a non-finite derivative."""
    if not any(_classify_step(program, step) in _ROOTS | {"div", "log"} for step in program.steps):
        return {}
    known = program.bind_constants(constants)
    sources: dict[int, _Sources] = defaultdict(_Sources)
    latent_slots = set(program.arguments[:latent_count])
    input_slots = {*known, *program.arguments[latent_count:]}
    for operation, inputs, _ in program.steps:
        for slot, aval in zip(inputs, operation.operand_types, strict=True):
            if slot in input_slots and (slot not in known or _may_be_zero(known[slot])):
                sources[slot] = _Sources((_create_source(slot, aval),))
            input_slots.discard(slot)

    absorbed_slots = _find_absorbed_slots(program)
    masked_steps = {}
    for step in program.steps:
        name, operands = _classify_step(program, step), [sources[slot] for slot in step.inputs]
        result = _propagate_sources(name, step, operands)
        if not latent_slots.isdisjoint(step.inputs):
            latent_slots.update(step.outputs)
        elif result is not None and name in _ZERO_CREATING:
            output_source = _create_source(step.outputs[0], step.operation.result_types[0])
            result = result._replace(of_zero=(*result.of_zero, output_source))
        elif result is None:
            for slot, aval in zip(step.outputs, step.operation.result_types, strict=True):
                sources[slot] = _Sources((_create_source(slot, aval),))
        if result is None:
            continue
        (output,) = step.outputs
        result = _Sources(*(tuple(dict.fromkeys(each)) for each in result))
        sources[output] = result if output in absorbed_slots else _Sources(result.of_zero)
        if name in _FINITE_DERIVATIVE or not _is_real_float(step.operation.result_types[0]):
            continue
        singular = sources[output].of_infinity + sum((x.of_infinity for x in operands), ())
        if name in _ROOTS:
            singular += operands[0].of_zero
        if singular:
            masked_steps[step] = tuple(dict.fromkeys(singular))
    return masked_steps


def _classify_step(program: Program, step: Step) -> str:
    """The primitive's name, or for an integer power that of a primitive with the same zeros."""
    exponent = program.get_integer_exponent(step)
    if exponent is not None:
        return "square" if exponent > 0 else "rsqrt" if exponent < 0 else "one"
    operation = step.operation
    is_unary = len(step.inputs) == 1 and _is_real_float(operation.operand_types[0])
    return "relu" if is_unary and operation.is_call_to(jax.nn.relu) else operation.name


def _find_absorbed_slots(program: Program) -> set[int]:
    """The values from whose infinity a later step can compute a finite number."""
    absorbed_slots: set[int] = set()
    for step in reversed(program.steps):
        name = _classify_step(program, step)
        if name in _SATURATING | {"rsqrt", "pow"}:
            absorbed_slots.add(step.inputs[0])
        if name == "div":
            absorbed_slots.add(step.inputs[1])
        passes_infinity = name in _INFINITY_PRESERVING | _REARRANGING | {"mul", "div", "log"}
        if passes_infinity and step.outputs[0] in absorbed_slots:
            absorbed_slots.update(step.inputs)
    return absorbed_slots


def _propagate_sources(name: str, step: Step, operands: list[_Sources]) -> _Sources | None:
    """The sources of a step's result, or None if they do not follow from those of its operands."""
    zeros = sum((operand.of_zero for operand in operands), ())
    infinities = sum((operand.of_infinity for operand in operands), ())
    if name == "mul":
        return _Sources(zeros, infinities)
    if name == "div" and _is_real_float(step.operation.result_types[0]):
        dividend, divisor = operands
        zeros = dividend.of_zero + divisor.of_infinity
        return _Sources(zeros, dividend.of_infinity + divisor.of_zero)
    if name == "rsqrt":
        return _Sources(operands[0].of_infinity, operands[0].of_zero)
    if name == "pow":
        return _Sources(*[operands[0].of_zero + operands[0].of_infinity] * 2)
    if name in {"exp", "exp2"}:
        return _Sources(infinities, infinities)
    if name == "log":
        return _Sources((), zeros + infinities)
    if name in {"add", "sub"}:
        first, second = (operand.of_zero for operand in operands)
        common = tuple(source for source in first if source in second)
        return _Sources(common, infinities) if common or infinities else None
    if name in _ZERO_PRESERVING | _SATURATING:
        kept_zeros = zeros if name in _ZERO_PRESERVING else ()
        return _Sources(kept_zeros, infinities if name in _INFINITY_PRESERVING else ())
    if name in _REARRANGING and (zeros or infinities):
        return _Sources(*(tuple(_rearrange_source(step, x) for x in each) for each in operands[0]))
    if name in _CONTRACTING and (scalars := tuple(x for x in zeros if x.is_scalar)):
        return _Sources(scalars)
    if name in {"select_n", "max", "min"} and zeros:
        cases = list(enumerate(operands))[name == "select_n" :]
        selected = (_select_source(step, i, x) for i, case in cases for x in case.of_zero)
        return _Sources(tuple(selected))
    if name == "relu":
        is_scalar = step.operation.result_types[0].ndim == 0
        return _Sources((*zeros, _Source(lambda slots: slots[step.inputs[0]] >= 0, is_scalar)))
    return None


def _create_source(slot: int, aval: object) -> _Source:
    return _Source(lambda slots: slots[slot], getattr(aval, "shape", None) == ())


def _rearrange_source(step: Step, source: _Source) -> _Source:
    def read(slots: Slots) -> jax.Array:
        shape = step.operation.operand_types[0].shape
        return step.operation(jnp.broadcast_to(source.read(slots), shape))[0]

    return source if source.is_scalar else _Source(read, step.operation.result_types[0].ndim == 0)


def _select_source(step: Step, index: int, source: _Source) -> _Source:
    """The source of the operand at `index`, where the step selects that operand."""

    def read(slots: Slots) -> jax.Array:
        operands, value = [slots[slot] for slot in step.inputs], source.read(slots)
        if step.operation.name == "select_n":
            is_selected = jnp.equal(operands[0], index - 1)
        else:
            compare = jnp.greater if step.operation.name == "max" else jnp.less
            is_selected = compare(operands[index], operands[1 - index])
        return jnp.where(is_selected, value, jnp.ones_like(value))

    return _Source(read, step.operation.result_types[0].ndim == 0)


def _may_be_zero(value: jax.Array) -> bool:
    if isinstance(value, jax.core.Tracer):
        return True
    return not jnp.issubdtype(jnp.result_type(value), jax.dtypes.extended) and not np.all(value)


def _is_real_float(aval: object) -> bool:
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.floating)


def _apply_masked(step: Step, slots: Slots, sources: list[jax.Array]) -> jax.Array:
    """Forward mode needs the mask on the result, and reverse mode on the operands."""
    operands = [slots[slot] for slot in step.inputs]
    shape = np.broadcast_shapes(*map(np.shape, operands))
    sources = [jnp.broadcast_to(source, shape) for source in sources]

    def attach_mask(value: jax.Array) -> jax.Array:
        value = jnp.broadcast_to(value, shape)
        return attach_jvp_rule(value, [value, *sources], _mask_tangent)

    masked = [attach_mask(x) if _is_real_float(jax.typeof(x)) else x for x in operands]
    return attach_mask(step.operation(*masked)[0])


def _mask_tangent(value: jax.Array, inputs: Sequence[jax.Array], tangents: Tangents) -> jax.Array:
    if 0 not in tangents:
        return jnp.zeros_like(value)
    sources = [x for i, x in enumerate(inputs[1:], start=1) if i not in tangents]
    return _zero_nonfinite(tangents[0], sources)


def _zero_nonfinite(tangent: jax.Array, sources: Sequence[jax.Array]) -> jax.Array:
    is_identity = not sources or isinstance(tangent, ad.Zero)
    return tangent if is_identity else _zero_nonfinite_p.bind(tangent, *sources)


def _apply_mask(tangent: jax.Array, *sources: jax.Array) -> jax.Array:
    is_fixed = reduce(jnp.logical_or, [source == jnp.zeros_like(source) for source in sources])
    return jnp.where(is_fixed & ~jnp.isfinite(tangent), 0, tangent)


def _differentiate(primals: list[jax.Array], tangents: list[jax.Array]) -> tuple[jax.Array, ...]:
    sources = [x for x, dx in zip(primals[1:], tangents[1:], strict=True) if is_symbolic_zero(dx)]
    return _zero_nonfinite_p.bind(*primals), _zero_nonfinite(tangents[0], sources)


def _transpose(cotangent: jax.Array, _: object, *sources: jax.Array) -> list[jax.Array | None]:
    return [_zero_nonfinite(cotangent, sources), *[None] * len(sources)]


def _batch(
    axis: Any, operands: Sequence[jax.Array], axes: Sequence[int | None]
) -> tuple[jax.Array, int | None]:
    if all(index is None for index in axes):
        return _zero_nonfinite_p.bind(*operands), None
    move_to_front = partial(batching.bdim_at_front, size=axis.size)
    operands = cast_to_varying(list(map(move_to_front, operands, axes)), get_varying_axes(operands))
    return _zero_nonfinite_p.bind(*operands), 0


# A primitive, because JAX could not transpose a test of the tangent's finiteness.
_zero_nonfinite_p = Primitive("laplace_jax_zero_nonfinite")
_zero_nonfinite_p.def_impl(_apply_mask)
_zero_nonfinite_p.def_abstract_eval(lambda tangent, *_: tangent)
mlir.register_lowering(_zero_nonfinite_p, mlir.lower_fun(_apply_mask, multiple_results=False))
ad.primitive_jvps[_zero_nonfinite_p] = _differentiate
ad.primitive_transposes[_zero_nonfinite_p] = _transpose
batching.fancy_primitive_batchers[_zero_nonfinite_p] = _batch
