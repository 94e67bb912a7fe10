"""Compile small functions, with a cache that is keyed on the content of their programs."""

import jax
import numpy as np

from laplace_jax.aliases import PyTree, UserFunction
from laplace_jax.tracing.compilation import TunedJit
from laplace_jax.tracing.program import trace_program
from laplace_jax.tracing.replay import replay_tuned
from laplace_jax.tracing.rules import use_tracing_defaults

_replay = TunedJit(replay_tuned, static_argnums=0)


def compile_function(function: UserFunction, *examples: PyTree) -> UserFunction:
    """Like `jax.jit` for arguments shaped as the examples, with results as NumPy arrays."""
    with use_tracing_defaults():
        program, constants, result = trace_program(function, *examples, lift_numbers=True)
        program.compute_keys()
    work = program.estimate_work(range(len(program.arguments)))

    def call(*arguments: PyTree) -> PyTree:
        outputs = jax.device_get(_replay(work, program, jax.tree.leaves(arguments), constants))
        return jax.tree.unflatten(jax.tree.structure(result), outputs)

    return call


def compute_value_and_jacobian(function: UserFunction, point: np.ndarray) -> tuple[PyTree, PyTree]:
    """The value at a vector, and the Jacobian with that vector's axis last."""
    return compile_function(lambda x: (function(x), jax.jacfwd(function)(x)), point)(point)
