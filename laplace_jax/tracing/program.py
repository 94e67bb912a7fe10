"""Trace a function once into a flat list of steps, with all that it closes over made explicit.

Programs that compute the same thing are equal, whichever Python function they came from. That
lets an eager call reuse a compilation and still see the current value of a closed-over variable.
"""

import itertools
from collections.abc import Hashable, Iterable, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal, Var
from jax.extend.core.primitives import jit_p

from laplace_jax.aliases import PyTree, UserFunction
from laplace_jax.tracing.equations import get_type, has_dtype
from laplace_jax.tracing.keys import compute_type_key, compute_value_key
from laplace_jax.tracing.operation import Operation

# The body of a jitted function is the same object in every trace, so its keys are made once.
_OPERATIONS: WeakKeyDictionary[Jaxpr, list[Operation]] = WeakKeyDictionary()
# A derivative rule can refer back to that body, which keeps its entry alive.
_MAX_CACHED_BODIES = 1024
_MAX_INTEGER_EXPONENT = 64
_LOOP_WORK = 3000
_WITHOUT_TANGENT = frozenset({"stop_gradient", "eq", "ne", "lt", "le", "gt", "ge", "is_finite"})

type Slots = dict[int, jax.Array]
"""The values of a running program. Literals and constants may be NumPy or Python values."""


class Step(NamedTuple):
    """An operation with the slots that it reads and writes."""

    operation: Operation
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def apply(self, slots: Slots) -> list[jax.Array]:
        return self.operation(*(slots[slot] for slot in self.inputs))


@dataclass(frozen=True, eq=False)
class Program:
    """A function of its arguments' leaves and of `constants`, which the caller keeps."""

    arguments: tuple[int, ...]
    constants: tuple[int, ...]
    literals: Slots
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    argument_types: tuple[Hashable, ...]

    def bind_constants(self, constants: Iterable[jax.Array]) -> Slots:
        """The slots whose values do not depend on the arguments."""
        return self.literals | dict(zip(self.constants, constants, strict=True))

    def bind_inputs(self, arguments: Iterable[PyTree], constants: Iterable[jax.Array]) -> Slots:
        """The slots that are set before the first step. An unread argument may be None."""
        return self.bind_constants(constants) | dict(zip(self.arguments, arguments, strict=True))

    @cached_property
    def argument_is_read(self) -> tuple[bool, ...]:
        """For each argument, whether the result depends on it."""
        used = {slot for step in self.steps for slot in step.inputs} | set(self.outputs)
        return tuple(slot in used for slot in self.arguments)

    @cached_property
    def is_reversible(self) -> bool:
        """False with a while loop, as in an adaptive ODE solver, which has no reverse mode."""
        return not any(step.operation.uses_primitive({"while"}) for step in self.steps)

    def get_max_array_size(self, varying: Iterable[int]) -> int:
        """The size of the largest array computed from the arguments at these positions."""
        steps, _ = self.partition_steps(self.arguments[position] for position in varying)
        return max([1, *(aval.size for step in steps for aval in step.operation.result_types)])

    def estimate_work(self, varying: Iterable[int]) -> float:
        """`get_max_array_size`, times a nominal iteration count if the program has a loop."""
        has_loop = any(step.operation.uses_primitive({"while", "scan"}) for step in self.steps)
        return self.get_max_array_size(varying) * (_LOOP_WORK if has_loop else 1)

    def partition_steps(self, slots: Iterable[int]) -> tuple[list[Step], list[Step]]:
        """The steps that depend on these slots, and the others.

        A step with an effect, such as a read of a `jax.Ref`, counts as dependent, so that all
        effects stay in order.
        """
        varying = set(slots)
        dependent, independent = [], []
        for step in self.steps:
            if varying.isdisjoint(step.inputs) and not step.operation.has_effects:
                independent.append(step)
            else:
                dependent.append(step)
                varying.update(step.outputs)
        return dependent, independent

    def find_differentiable_slots(self) -> set[int]:
        """The slots whose tangents can reach the outputs."""
        return _eliminate_dead_code(self.steps, self.outputs, ignored=_WITHOUT_TANGENT)[1]

    def get_integer_exponent(self, step: Step) -> int | None:
        """The exponent of a step that raises to a small, integer, literal power."""
        if step.operation.name == "integer_pow":
            return step.operation.params["y"]
        if step.operation.name == "pow" and step.inputs[1] in self.literals:
            return _convert_exponent(self.literals[step.inputs[1]])
        return None

    def select_output(self, output: int) -> "Program":
        """The part that computes one of the outputs."""
        return self.select_slots((self.outputs[output],))

    def select_slots(self, outputs: tuple[int, ...]) -> "Program":
        """The part that computes these slots."""
        return replace(self, steps=_eliminate_dead_code(self.steps, outputs)[0], outputs=outputs)

    def uses_primitive(self, names: Set[str], arguments: Iterable[int]) -> bool:
        """Whether one of the named primitives depends on the arguments at these positions."""
        steps, _ = self.partition_steps(self.arguments[position] for position in arguments)
        return any(step.operation.uses_primitive(names) for step in steps)

    def split_at_argument(self, position: int) -> tuple["Program", "Program"]:
        """A head with the steps that depend on no other argument, and a tail with the others.

        The tail takes the head's outputs as arguments, starting at `position`.
        """
        argument = self.arguments[position]
        before, after = self.arguments[:position], self.arguments[position + 1 :]
        _, head_steps = self.partition_steps(before + after)
        head = replace(self, arguments=(argument,), steps=tuple(head_steps), argument_types=())
        head_slots = {argument} | {
            slot for step in head.partition_steps([argument])[0] for slot in step.outputs
        }
        tail_steps = tuple(step for step in self.steps if head_slots.isdisjoint(step.outputs))
        used = {slot for step in tail_steps for slot in step.inputs} | set(self.outputs)
        passed_slots = tuple(sorted(head_slots & used))
        tail = replace(self, arguments=before + passed_slots + after, steps=tail_steps)
        return replace(head, outputs=passed_slots), tail

    def compute_keys(self) -> None:
        """Trace the derivative rules now, before any Python state that they read can change."""
        hash(self)

    @cached_property
    def _key(self) -> Hashable:
        steps = tuple((step.operation.key, step.inputs, step.outputs) for step in self.steps)
        literals = tuple((slot, compute_value_key(value)) for slot, value in self.literals.items())
        return self.argument_types, self.constants, literals, steps, self.outputs

    @cached_property
    def _hash(self) -> int:
        return hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key


class TraceResult(NamedTuple):
    program: Program
    constants: list[jax.Array]
    result: PyTree
    """The shapes and dtypes of what the function returned, as a pytree."""


def trace_program(
    function: UserFunction, *arguments: PyTree, lift_numbers: bool = False
) -> TraceResult:
    """Call `function` once on abstract arguments.

    With `lift_numbers`, Python floats in its body become constants as well, so that a loop over
    a closed-over number gives equal programs.
    """
    # The lambda is new each time, which keeps JAX from returning a cached trace.
    closed, result = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*arguments)
    flattener = _Flattener()
    inputs = tuple(next(flattener.slot_counter) for _ in closed.jaxpr.invars)
    outputs = flattener.inline(closed, inputs, lift_numbers)
    steps, used = _eliminate_dead_code(flattener.steps, outputs)
    constants = {slot: value for slot, value in flattener.constants.items() if slot in used}
    types = tuple(compute_type_key(var.aval) for var in closed.jaxpr.invars)
    program = Program(inputs, tuple(constants), flattener.literals, steps, outputs, types)
    return TraceResult(program, list(constants.values()), result)


class _Flattener:
    """Collects the steps of a jaxpr, with calls to jitted functions inlined."""

    def __init__(self) -> None:
        self.slot_counter = itertools.count()
        self.steps: list[Step] = []
        self.constants: Slots = {}
        self.literals: Slots = {}

    def inline(self, jaxpr: Jaxpr, inputs: Sequence[int], lift_numbers: bool) -> tuple[int, ...]:
        slots = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            slots[var] = self._store(self.constants, value)

        def read(atom: Var | Literal, lift: bool) -> int:
            if not isinstance(atom, Literal):
                return slots[atom]
            if lift and has_dtype(atom, jnp.floating):
                return self._store(self.constants, np.array(atom.val, get_type(atom).dtype))
            return self._store(self.literals, atom.val)

        for equation, operation in zip(jaxpr.eqns, _get_operations(jaxpr), strict=True):
            # The 2.0 of `x ** 2.0` stays a literal, so that it can become an integer power.
            power = equation.invars[1] if operation.name == "pow" else None
            is_integer = isinstance(power, Literal) and _convert_exponent(power.val) is not None
            operands = tuple(
                read(atom, lift_numbers and not (is_integer and position == 1))
                for position, atom in enumerate(equation.invars)
            )
            if equation.primitive is jit_p:
                results = self.inline(equation.params["jaxpr"], operands, lift_numbers=False)
            else:
                results = tuple(next(self.slot_counter) for _ in equation.outvars)
                self.steps.append(Step(operation, operands, results))
            slots.update(zip(equation.outvars, results, strict=True))
        return tuple(read(atom, lift_numbers) for atom in jaxpr.outvars)

    def _store(self, table: Slots, value: PyTree) -> int:
        table[slot := next(self.slot_counter)] = value
        return slot


def _get_operations(jaxpr: Jaxpr) -> list[Operation]:
    if (operations := _OPERATIONS.get(jaxpr)) is None:
        if len(_OPERATIONS) >= _MAX_CACHED_BODIES:
            _OPERATIONS.clear()
        operations = _OPERATIONS[jaxpr] = [Operation(equation) for equation in jaxpr.eqns]
    return operations


def _convert_exponent(value: jax.Array) -> int | None:
    if np.ndim(value) or not abs(value) <= _MAX_INTEGER_EXPONENT:
        return None
    exponent = int(np.real(value))
    return exponent if exponent == value else None


def _eliminate_dead_code(
    steps: Sequence[Step], outputs: Sequence[int], ignored: Set[str] = frozenset()
) -> tuple[tuple[Step, ...], set[int]]:
    """The live steps and slots, if the primitives named in `ignored` read nothing."""
    used, kept = set(outputs), []
    for step in reversed(steps):
        is_live = step.operation.name not in ignored and not used.isdisjoint(step.outputs)
        if is_live or step.operation.has_effects:
            kept.append(step)
            used.update(step.inputs)
    return tuple(reversed(kept)), used
