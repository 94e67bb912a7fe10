"""Control XLA's fusion with optimization barriers, in a program that is already differentiated.

By default on a CPU, XLA copies a costly expression into every sum that reads it, and fuses sums
into their neighbours in loops that it cannot vectorise.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

import jax

from laplace_jax.aliases import PyTree, UserFunction
from laplace_jax.tracing.device import is_cpu
from laplace_jax.tracing.keys import compute_value_key
from laplace_jax.tracing.program import Program, Slots, Step, trace_program
from laplace_jax.tracing.replay import replay_program
from laplace_jax.tracing.rules import RULE_PRIMITIVE, Tangents, attach_jvp_rule, compute_jvp
from laplace_jax.tracing.scalars import ELEMENTWISE

_VIEWS = frozenset({"broadcast_in_dim", "reshape", "squeeze", "slice", "split", "unstack"})
_FUSIBLE = ELEMENTWISE | _VIEWS | {"add_any", "stack", "concatenate", "pad", "transpose"}
# The number of recomputed operations that cost as much as storing an array.
_STORE_COST = 12


def evaluate_with_barriers(function: UserFunction, *arguments: PyTree) -> PyTree:
    """`function(*arguments)`. Its derivatives are those of the program without barriers."""
    if not is_cpu():
        return function(*arguments)
    program, constants, result = trace_program(function, *arguments)
    inputs, count = [*jax.tree.leaves(arguments), *constants], len(program.arguments)

    def evaluate(*inputs: jax.Array) -> list[jax.Array]:
        return replay_program(program, inputs[:count], inputs[count:])

    def rule(_: object, inputs: Sequence[jax.Array], tangents: Tangents) -> list[jax.Array]:
        return compute_jvp(evaluate, inputs, tangents)

    def apply_step(step: Step, slots: Slots) -> list[jax.Array]:
        results = zip(step.outputs, step.apply(slots), strict=True)
        return [jax.lax.optimization_barrier(x) if slot in stored else x for slot, x in results]

    simplified, primals = _eliminate_common_subexpressions(program), jax.lax.stop_gradient(inputs)
    stored = _find_materialized_slots(simplified)
    outputs = replay_program(simplified, primals[:count], primals[count:], apply_step)
    return jax.tree.unflatten(jax.tree.structure(result), attach_jvp_rule(outputs, inputs, rule))


def _eliminate_common_subexpressions(program: Program) -> Program:
    """Also removes steps that only affect derivatives. Barriers would hide both from XLA."""
    first_slots: dict[Hashable, tuple[int, ...]] = {}
    literals = program.literals.items()
    aliases = {
        slot: first_slots.setdefault(compute_value_key(x), (slot,))[0] for slot, x in literals
    }
    steps = []
    for operation, inputs, outputs in program.steps:
        inputs = tuple(aliases.get(slot, slot) for slot in inputs)
        if operation.name in {RULE_PRIMITIVE, "stop_gradient", "name"}:
            aliases.update(zip(outputs, inputs, strict=False))
            continue
        is_pure = operation.name in _FUSIBLE or operation.name == "reduce_sum"
        key = (operation.key, inputs) if is_pure else outputs
        if first_slots.setdefault(key, outputs) is outputs:
            steps.append(Step(operation, inputs, outputs))
        else:
            aliases.update(zip(outputs, first_slots[key], strict=True))
    outputs = tuple(aliases.get(slot, slot) for slot in program.outputs)
    return replace(program, steps=tuple(steps)).select_slots(outputs)


def _find_materialized_slots(program: Program) -> set[int]:
    # For each slot, a bit set of the upstream steps that could be fused into its loop.
    producers: dict[int, int] = defaultdict(int)
    for index, (operation, inputs, outputs) in enumerate(program.steps):
        if operation.name in _FUSIBLE and operation.result_types[0].size > 1:
            bits = (operation.name not in _VIEWS) << index
            for slot, aval in zip(inputs, operation.operand_types, strict=True):
                bits |= producers[slot] if aval.size == operation.result_types[0].size else 0
            producers.update(dict.fromkeys(outputs, bits))

    consumers: dict[int, set[int]] = defaultdict(set, {slot: {slot} for slot in program.outputs})
    stored: set[int] = set()
    for operation, inputs, outputs in reversed(program.steps):
        readers = set().union(*(consumers[slot] for slot in outputs))
        step_count = producers[outputs[0]].bit_count() if outputs else 0
        is_stored = operation.name == "reduce_sum" or (len(readers) - 1) * step_count >= _STORE_COST
        if is_stored:
            stored.update(outputs)
        starts_loop = is_stored or operation.name not in _FUSIBLE
        for slot in inputs:
            consumers[slot] |= set(outputs[:1]) if starts_loop else readers
    return stored
