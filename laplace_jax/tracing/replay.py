"""Evaluate traced programs: unchanged, rewritten for speed, or with loop invariants hoisted."""

from collections.abc import Callable, Iterable, Sequence, Set
from functools import partial

import jax
import numpy as np

from laplace_jax.aliases import PyTree, UserFunction
from laplace_jax.tracing import scalars
from laplace_jax.tracing.logaddexp import is_logaddexp, logaddexp
from laplace_jax.tracing.manual_axes import cast_to_varying, get_varying_axes
from laplace_jax.tracing.operation import Operation
from laplace_jax.tracing.program import Program, Slots, Step, trace_program
from laplace_jax.tracing.rules import Tangents, attach_jvp_rule, bind_unperturbed, compute_jvp

CUSTOM_VJP = {"custom_vjp_call"}

type _StepRule = Callable[[Step, Slots], Sequence[PyTree]]


def replay_program(
    program: Program,
    arguments: Iterable[PyTree],
    constants: Iterable[jax.Array],
    apply_step: _StepRule = Step.apply,
) -> list[jax.Array]:
    slots = _run_steps(program.steps, program.bind_inputs(arguments, constants), apply_step)
    return [slots[slot] for slot in program.outputs]


def replay_tuned(
    program: Program, arguments: Iterable[PyTree], constants: Iterable[jax.Array]
) -> list[jax.Array]:
    """Evaluate a user's program in a form that is faster to differentiate.

    An argument may be `scalars.Unpacked`, and stays unpacked through operations that have a rule.
    """
    outputs = replay_program(program, arguments, constants, partial(_apply_tuned, program))
    return list(map(scalars.pack_scalars, outputs))


def _apply_tuned(program: Program, step: Step, slots: Slots) -> Sequence[scalars.Operand]:
    operation, operands = step.operation, [slots[slot] for slot in step.inputs]
    if (exponent := program.get_integer_exponent(step)) is not None:
        # Past its degree, the derivatives of a float power are 0 * inf at zero.
        return [scalars.map_elementwise(partial(jax.lax.integer_pow, y=exponent), operands[:1])]
    if is_logaddexp(operation):
        return [scalars.map_elementwise(logaddexp, operands)]
    axes = list(operation.params.get("broadcast_dimensions", ()))
    if operation.name == "broadcast_in_dim" and axes != sorted(axes):
        # JAX's transpose rule for `broadcast_in_dim` ignores the order of its dimensions.
        transposed = jax.lax.transpose(scalars.pack_scalars(operands[0]), np.argsort(axes).tolist())
        return [jax.lax.broadcast_in_dim(transposed, operation.params["shape"], sorted(axes))]
    if operation.uses_primitive(CUSTOM_VJP):
        return _apply_with_forward_mode(operation, list(map(scalars.pack_scalars, operands)))
    return scalars.apply_operation(operation, operands)


def _apply_with_forward_mode(operation: Operation, operands: list[jax.Array]) -> list[jax.Array]:
    """Give a `jax.custom_vjp` function the transpose of its pullback as a forward rule."""

    def compute_pushforward(inputs: Sequence[jax.Array], tangents: Tangents) -> list[jax.Array]:
        primals = {i: inputs[i] for i in tangents}
        results, pullback = jax.vjp(bind_unperturbed(operation, inputs), primals)
        cotangents = compute_jvp(lambda *values: list(values), results, {})
        return jax.linear_transpose(pullback, cotangents)((tangents,))[0]

    def rule(_: object, inputs: Sequence[jax.Array], tangents: Tangents) -> list[jax.Array]:
        try:
            program, constants, _ = trace_program(compute_pushforward, inputs, tangents)
        except Exception:
            # The pullback has no transpose, so JAX's own rule applies, which serves reverse mode.
            return compute_jvp(operation, inputs, tangents)
        return replay_tuned(program, jax.tree.leaves((inputs, tangents)), constants)

    return attach_jvp_rule(operation(*jax.lax.stop_gradient(operands)), operands, rule)


def copy_closed_over_refs(
    program: Program, constants: list[jax.Array], examples: Sequence[PyTree]
) -> tuple[Program, list[jax.Array]]:
    """Give each call its own copy of any `jax.Ref` among the constants, which become arrays."""
    is_ref = [isinstance(jax.typeof(constant), jax.ref.AbstractRef) for constant in constants]
    if not any(is_ref):
        return program, constants
    values = [x[...] if flag else x for x, flag in zip(constants, is_ref, strict=True)]

    def evaluate(*arguments: jax.Array) -> list[jax.Array]:
        copies: list[PyTree] = [jax.new_ref(x) if is_ref[i] else x for i, x in enumerate(values)]
        return replay_program(program, arguments, copies)

    return trace_program(evaluate, *examples, lift_numbers=True)[:2]


def hoist_invariants(
    function: UserFunction, example: PyTree, repeated: Set[str] = frozenset()
) -> UserFunction:
    """Loop-invariant code motion: evaluate now the steps that do not depend on the argument.

    XLA leaves such terms inside a loop, and a log-gamma can cost more than the rest of a row.
    Primitives named in `repeated` stay in the loop.
    """
    program, constants, result = trace_program(function, example)
    dependent, independent = program.partition_steps(program.arguments)
    invariant_slots = _run_steps(independent, program.bind_constants(constants))
    # Repeating a broadcast is free, whereas its result would have to be read from memory.
    repeated = repeated | {"broadcast_in_dim"}
    steps = [step for step in independent if step.operation.name in repeated] + dependent
    varying_axes = [get_varying_axes(leaf) for leaf in jax.tree.leaves(example)]

    def evaluate_dependent_steps(argument: PyTree) -> PyTree:
        # Inside `shard_map`, the steps take only the types that they were traced with.
        leaves = map(cast_to_varying, jax.tree.leaves(argument), varying_axes)
        arguments = dict(zip(program.arguments, leaves, strict=True))
        slots = _run_steps(steps, invariant_slots | arguments)
        return jax.tree.unflatten(jax.tree.structure(result), [slots[i] for i in program.outputs])

    return evaluate_dependent_steps


def _run_steps(steps: Iterable[Step], slots: Slots, apply_step: _StepRule = Step.apply) -> Slots:
    for step in steps:
        slots.update(zip(step.outputs, apply_step(step, slots), strict=True))
    return slots
