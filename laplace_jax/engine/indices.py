"""Detect an index that is out of range, which JAX would otherwise clamp silently."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from laplace_jax.aliases import Array, PyTree
from laplace_jax.engine.problem import Problem
from laplace_jax.integrands.checks import jaxprs
from laplace_jax.integrands.checks.index_masks import has_invalid_index
from laplace_jax.integrands.integrand import IntegralBatch
from laplace_jax.integrands.observable import Observable
from laplace_jax.solvers.status import Status
from laplace_jax.tracing.compilation import TunedJit
from laplace_jax.tracing.function import TracedFunction, find_functions, map_functions
from laplace_jax.tracing.latents import Coordinates, to_coordinates


def check_indices(
    problem: Problem, weights: Array | None = None, observable: Observable | None = None
) -> Problem:
    """Raise IndexError if, at the latents' start, a function depends on an index out of range.

    Under `jit`, and where `weights` is zero, such integrals are marked in the result instead.
    """
    # Most models index nothing, and are spared the compilation.
    if not any(map(_uses_indices, find_functions((problem, observable)))):
        return problem
    inputs = jax.lax.stop_gradient((replace(problem, warm_start=None), observable))
    is_invalid = _find_invalid_integrals(problem.estimate_work(1), *inputs)
    if not isinstance(is_invalid, jax.core.Tracer) and not isinstance(weights, jax.core.Tracer):
        if not (mask := np.asarray(is_invalid)).any():
            return problem
        if weights is None or np.asarray(weights)[mask].any():
            raise make_index_error()
    return problem.mark_invalid(is_invalid, Status.INDEX_OUT_OF_RANGE)


def make_index_error() -> IndexError:
    return IndexError(Status.INDEX_OUT_OF_RANGE.message)


def _uses_indices(function: TracedFunction) -> bool:
    program = function.program
    data_indices = range(len(program.arguments) - len(function.read_mask), len(program.arguments))
    has_reads = any(step.operation.uses_primitive(set(jaxprs.READS)) for step in program.steps)
    return has_reads or program.uses_primitive(set(jaxprs.WRITES), data_indices)


@TunedJit
def _find_invalid_integrals(problem: Problem, observable: Observable | None) -> jax.Array:
    problem, observable = map_functions((problem, observable), lambda f: _IndexCheck(**vars(f)))

    def check_batch(batch: IntegralBatch) -> jax.Array:
        shape = batch.format.get_vector_shape(len(batch.ids))
        x = to_coordinates(jnp.broadcast_to(problem.latents.flatten_initial(batch.format), shape))
        counts = batch.integrand(x)
        return (
            counts if observable is None else counts + observable.select(batch)(x).sum(axis=0)
        ) > 0

    partitions = problem.make_partitions()
    results = [partition.map_batches(check_batch) for partition in partitions]
    return problem.restore_order([partition.chunks for partition in partitions], results)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _IndexCheck(TracedFunction):
    """1 where the function depends on an index out of range, otherwise 0."""

    def __call__(self, x: Coordinates, data: PyTree = None, offsets: object = None) -> jax.Array:
        if not _uses_indices(self):
            return jnp.zeros((), self.latents.dtype)

        def call(data: list[jax.Array], others: list[jax.Array]) -> jax.Array:
            return jaxprs.call_unmodified(self, others[0], others[1:], data)

        arguments = jax.tree.leaves(data), [jnp.asarray(x), *self.shared]
        is_invalid = has_invalid_index(jax.make_jaxpr(call)(*arguments), *arguments)
        return is_invalid.astype(self.latents.dtype)
