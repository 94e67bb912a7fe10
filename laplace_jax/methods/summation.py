"""Sum many terms in bounded memory, under `grad` too."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero, custom_vjp_primal_tree_values

from laplace_jax.aliases import Array, PyTree
from laplace_jax.tracing.device import get_working_set_size
from laplace_jax.tracing.program import Program, trace_program
from laplace_jax.tracing.replay import replay_program
from laplace_jax.tracing.schedule import evaluate_with_barriers
from laplace_jax.tracing.shapes import ceil_divide

SAVED_SUM = "laplace_jax.saved_sum"
"""A `checkpoint_name` for per-lane sums that reverse mode should store, not recompute."""

type _Arrays = list[jax.Array]
type _Residuals = tuple[_Arrays, dict[int, jax.Array], jax.Array]


def sum_in_batches[Tree](
    compute_term: Callable[[jax.Array], Tree],
    zero: Tree,
    count: int | Array,
    max_array_size: int,
    typical_count: int = 1,
) -> Tree:
    """The sum of the terms below `count`, in batches whose size suits the device.

    With a `count` that is an array, one program serves every count, but the only derivative is a
    single reverse pass. A batch then holds at most `typical_count` terms, as it is evaluated whole.
    """
    size = max(1, get_working_set_size() // max_array_size)
    size = (
        ceil_divide(count, ceil_divide(count, size))
        if isinstance(count, int)
        else min(size, typical_count)
    )

    def sum_batch(batch_index: jax.Array) -> Tree:
        index = (size * batch_index + jnp.arange(size)).astype(jnp.int32)
        if size == 1:
            return compute_term(index[0])
        terms = jax.vmap(compute_term)(jnp.minimum(index, count - 1))
        return jax.tree.map(
            lambda x: x.sum(axis=0, where=jnp.expand_dims(index < count, range(1, x.ndim))), terms
        )

    batch_count = -(-count // size)
    if isinstance(count, int):
        total = _accumulate(jax.checkpoint(sum_batch, prevent_cse=False), zero, batch_count)
    else:
        program, constants, _ = trace_program(sum_batch, batch_count)
        leaves, structure = jax.tree.flatten(jax.lax.stop_gradient(zero))
        total = jax.tree.unflatten(
            structure, _sum_dynamic(program, constants, leaves, jnp.asarray(batch_count))
        )
    return jax.tree.map(lambda leaf: checkpoint_name(leaf, SAVED_SUM), total)


def _accumulate[Tree](
    function: Callable[[jax.Array], Tree], zero: Tree, count: int | Array
) -> Tree:
    return jax.lax.fori_loop(0, count, lambda i, x: jax.tree.map(jnp.add, x, function(i)), zero)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum_dynamic(program: Program, constants: _Arrays, zero: _Arrays, count: jax.Array) -> _Arrays:
    """JAX cannot reverse a loop of unknown length, but the pullback of a sum is another sum."""
    return _accumulate(lambda i: replay_program(program, [i], constants), zero, count)


def _sum_forward(
    program: Program, constants: list[CustomVJPPrimal], *others: PyTree
) -> tuple[_Arrays, _Residuals]:
    # An explicit zero cotangent would become NaN at an infinite slope.
    slots = program.find_differentiable_slots()
    perturbed = {
        i: constant.value
        for i, constant in enumerate(constants)
        if constant.perturbed and program.constants[i] in slots
    }
    values, zero, count = custom_vjp_primal_tree_values((constants, *others))
    return _sum_dynamic(program, values, zero, count), (values, perturbed, count)


def _sum_backward(program: Program, residuals: _Residuals, cotangents: _Arrays) -> PyTree:
    constants, perturbed, count = residuals
    nonzero = {k: x for k, x in enumerate(cotangents) if not isinstance(x, SymbolicZero)}

    def pull_back(batch_index: jax.Array) -> dict[int, jax.Array]:
        def compute_outputs(perturbed: dict[int, jax.Array]) -> dict[int, jax.Array]:
            inputs = (dict(enumerate(constants)) | perturbed).values()
            outputs = replay_program(program, [batch_index], inputs)
            return {k: outputs[k] for k in nonzero}

        return jax.vjp(compute_outputs, perturbed)[1](nonzero)[0]

    zero = jax.tree.map(jnp.zeros_like, perturbed)
    sums = _accumulate(partial(evaluate_with_barriers, pull_back), zero, count)
    return [sums.get(i) for i in range(len(constants))], None, None


_sum_dynamic.defvjp(_sum_forward, _sum_backward, symbolic_zeros=True)
