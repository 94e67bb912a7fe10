"""Differentiate a program that uses `jax.custom_vjp` as `jax.hessian` would.

The first derivative is by reverse mode, which yields an ordinary program for all later ones. So a
backward rule need not be transposable: it may hold a loop, or clip its cotangent.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp

from laplace_jax.tracing.program import Program, trace_program
from laplace_jax.tracing.replay import replay_program, replay_tuned
from laplace_jax.tracing.rules import Tangents, attach_jvp_rule, call_in_forward_mode

type _Arrays = Sequence[jax.Array]


def replay_by_reverse_mode(program: Program, inputs: _Arrays) -> jax.Array:
    """The program's one output. `inputs` holds its arguments, followed by its constants."""
    value = _evaluate(program, *jax.lax.stop_gradient(inputs))
    return attach_jvp_rule(value, inputs, _ReverseModeRule(program))


def _evaluate(program: Program, *inputs: jax.Array) -> jax.Array:
    count = len(program.arguments)
    return replay_program(program, inputs[:count], inputs[count:])[0]


@dataclass(frozen=True)
class _ReverseModeRule:
    program: Program

    def __call__(self, value: jax.Array, inputs: _Arrays, tangents: Tangents) -> jax.Array:
        compute_jacobians = jax.jacrev(partial(_evaluate, self.program), tuple(tangents))
        program, constants, _ = trace_program(compute_jacobians, *inputs)

        def replay_jacobians(*values: jax.Array) -> list[jax.Array]:
            return replay_tuned(program, values[: len(inputs)], values[len(inputs) :])

        if program.is_reversible:
            jacobians = replay_jacobians(*inputs, *constants)
        else:
            jacobians = call_in_forward_mode(replay_jacobians, [*inputs, *constants])
        pairs = zip(jacobians, tangents.values(), strict=True)
        terms = [jnp.tensordot(jacobian, dx, dx.ndim).real for jacobian, dx in pairs]
        return sum(terms[1:], terms[0]).astype(value.dtype)
