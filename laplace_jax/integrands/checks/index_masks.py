"""Evaluate a jaxpr with a mask for each value: which entries come from an index out of range.

JAX clamps such an index, or drops a write to it. The mask propagates with the value, so a function
may read past the end and discard the value with `where`. The compiler removes every value that no
mask depends on, so a check usually costs a few integer comparisons.
"""

import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn
from jax.lax import GatherScatterMode

from laplace_jax.integrands.checks import jaxprs
from laplace_jax.tracing.equations import get_type, has_dtype
from laplace_jax.tracing.operation import Operation

_INDEXING = jaxprs.READS | jaxprs.WRITES
_REDUCTIONS = frozenset(
    {"reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_and", "reduce_or"}
    | {"argmax", "argmin"}
)
_NOT_ELEMENTWISE = frozenset(
    {"cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "sort", "cholesky"}
    | {"triangular_solve", "while", "scan", "cond"}
)
"""Primitives that may keep their operands' shape without being elementwise."""


class _Value(NamedTuple):
    array: jax.Array
    mask: jax.Array | None = None
    """True for the invalid entries. None if there can be none."""
    is_data: bool = False
    """Whether it is computed from the data, other than through a boolean."""


type _Pair = tuple[jax.Array, jax.Array]


def has_invalid_index(
    jaxpr: Jaxpr, data: Sequence[jax.Array], others: Sequence[jax.Array]
) -> jax.Array:
    """Whether an index out of range affects a result, for the inputs `data` and then `others`."""
    inputs = [_Value(array, is_data=True) for array in data] + list(map(_Value, others))
    return _any_invalid(_evaluate(jaxpr, inputs, is_in_while=False))


def _evaluate(jaxpr: Jaxpr, inputs: Sequence[_Value], is_in_while: bool) -> list[_Value]:
    apply_equation = partial(_apply_equation, is_in_while=is_in_while)
    return jaxprs.interpret_jaxpr(jaxpr, inputs, _Value, apply_equation)


def _apply_equation(equation: JaxprEqn, operands: list[_Value], is_in_while: bool) -> list[_Value]:
    name, operation = equation.primitive.name, Operation(equation)
    is_masked = any(operand.mask is not None for operand in operands)
    needs_masks = is_masked or operation.uses_primitive(_INDEXING)
    if needs_masks and (body := jaxprs.get_called_jaxpr(equation)) is not None:
        return _evaluate(body, operands, is_in_while)
    is_data = any(operand.is_data for operand in operands)
    masks: Sequence[jax.Array | None]
    if name == "while":
        # Solvers index their own buffers past the end on purpose, and are costly to run twice.
        pairs = zip(operands, equation.invars, strict=True)
        reads_integers = any(x.is_data and has_dtype(var, np.integer) for x, var in pairs)
        needs_masks = reads_integers and operation.uses_primitive(_INDEXING)
    if needs_masks and name in {"cond", "scan", "while"}:
        apply = {"cond": _apply_cond, "scan": _apply_scan, "while": _apply_while}[name]
        arrays, masks = zip(*apply(equation, operands, is_in_while), strict=True)
    else:
        arrays = tuple(operation(*(operand.array for operand in operands)))
        masks = [None] * len(arrays)
        if name in jaxprs.READS:
            masks = [_mask_read(equation, operands, is_in_while)]
        elif name in jaxprs.WRITES:
            masks = [_mask_write(equation, operands)]
        elif is_masked:
            masks = _propagate_masks(equation, operands)
    results = []
    for array, mask, var in zip(arrays, masks, equation.outvars, strict=True):
        mask = None if mask is None else jnp.broadcast_to(mask, get_type(var).shape)
        results.append(_Value(array, mask, is_data and not has_dtype(var, np.bool_)))
    return results


def _mask_read(equation: JaxprEqn, operands: list[_Value], is_in_while: bool) -> jax.Array | None:
    (source, *indices), params = operands, equation.params
    is_checked = not is_in_while or any(index.is_data for index in indices)
    limits = np.subtract(np.shape(source.array), params["slice_sizes"])
    masks = []
    if equation.primitive.name == "dynamic_slice":
        starts = [index.array for index in indices]
        masks += [index.mask for index in indices]
        masks += list(map(_is_out_of_bounds, starts, limits)) if is_checked else []
        if source.mask is not None:
            masks.append(jax.lax.dynamic_slice(source.mask, starts, params["slice_sizes"]))
        return _combine_masks(masks)
    (index,), dimensions = indices, params["dimension_numbers"]
    out_of_bounds = None
    if is_checked and not _handles_out_of_bounds(equation):
        out_of_bounds = _is_out_of_bounds(index.array, limits[list(dimensions.start_index_map)])
    if (index_mask := _combine_masks([out_of_bounds, index.mask])) is not None:
        masks.append(jnp.expand_dims(index_mask.any(axis=-1), dimensions.offset_dims))
    if source.mask is not None:
        gather = partial(jax.lax.gather, mode=params["mode"], fill_value=False)
        masks.append(gather(source.mask, index.array, dimensions, params["slice_sizes"]))
    return _combine_masks(masks)


def _handles_out_of_bounds(gather: JaxprEqn) -> bool:
    """Whether the caller asked to clip, or chose a `fill_value` that is not JAX's default."""
    mode, fill_value = gather.params["mode"], gather.params["fill_value"]
    if mode != GatherScatterMode.FILL_OR_DROP:
        # `vmap` turns a scalar index into a clipping gather too, but one that collapses no axis.
        collapses = gather.params["dimension_numbers"].collapsed_slice_dims
        return bool(mode == GatherScatterMode.CLIP and collapses)
    dtype = get_type(gather.outvars[0]).dtype
    if jnp.issubdtype(dtype, jnp.integer):
        return bool(fill_value != (np.iinfo(dtype).min or np.iinfo(dtype).max))
    return bool(not fill_value if dtype == np.bool_ else fill_value == fill_value)


def _mask_write(equation: JaxprEqn, operands: list[_Value]) -> jax.Array | None:
    """Only indices from the data count: JAX's own functions drop writes on purpose."""
    name, (target, *others) = equation.primitive.name, operands
    masks = [target.mask, *(other.mask.any() for other in others if other.mask is not None)]
    if name == "dynamic_update_slice":
        update, *indices = others
        limits = np.subtract(np.shape(target.array), np.shape(update.array))
        pairs = zip(indices, limits, strict=True)
        masks += [_is_out_of_bounds(index.array, limit) for index, limit in pairs if index.is_data]
    elif others[0].is_data and equation.params["mode"] != GatherScatterMode.CLIP:
        (index, update), dimensions = others, equation.params["dimension_numbers"]
        limits = np.take(np.shape(target.array), dimensions.scatter_dims_to_operand_dims) - 1
        # Negative indices are how `segment_sum` is told to skip an entry.
        out_of_bounds = (index.array > jnp.broadcast_to(limits, np.shape(index.array))).any(axis=-1)
        if name in {"scatter-add", "scatter-sub"}:
            out_of_bounds &= jnp.any(update.array != 0, axis=dimensions.update_window_dims)
        masks.append(out_of_bounds.any())
    return _combine_masks(masks)


def _is_out_of_bounds(index: jax.Array, limit: np.ndarray) -> jax.Array:
    limit = np.broadcast_to(limit, np.shape(index)).astype(jnp.result_type(index))
    return jnp.less(index, 0) | jnp.greater(index, limit)


def _propagate_masks(equation: JaxprEqn, operands: list[_Value]) -> list[jax.Array | None]:
    """The results' masks. Without a rule, one invalid entry makes all results invalid."""
    name, params = equation.primitive.name, equation.params
    masks = [_get_mask(operand) for operand in operands]
    if name in jaxprs.REARRANGING:
        return list(Operation(equation)(*masks))
    if name == "select_n":
        return [_combine_masks([masks[0], jax.lax.select_n(operands[0].array, *masks[1:])])]
    if name in {"and", "or"} and has_dtype(equation.outvars[0], np.bool_):
        # A valid operand can decide the result alone, as in `(k < size) & flags[k]`.
        left, right = (jnp.equal(operand.array, name == "and") for operand in operands)
        return [masks[0] & (masks[1] | right) | masks[1] & left]
    if name in _REDUCTIONS:
        return [masks[0].any(axis=params["axes"])]
    if name == "dot_general":
        count = partial(jax.lax.dot_general, dimension_numbers=params["dimension_numbers"])
        left, right = (mask.astype(np.float32) for mask in masks)
        return [count(left, jnp.ones_like(right)) + count(jnp.ones_like(left), right) > 0]
    shapes = [get_type(var).shape for var in equation.outvars]
    if name not in _NOT_ELEMENTWISE and len(shapes) == 1 and _broadcasts_to(masks, shapes[0]):
        return [_combine_masks(masks)]
    return [_any_invalid(operands)] * len(shapes)


def _broadcasts_to(masks: Sequence[jax.Array], shape: tuple[int, ...]) -> bool:
    shapes = (mask.shape for mask in masks if mask.ndim)
    return all(len(x) == len(shape) and np.all(np.equal(x, 1) | np.equal(x, shape)) for x in shapes)


def _apply_cond(equation: JaxprEqn, operands: list[_Value], is_in_while: bool) -> list[_Pair]:
    index, *arguments = operands

    def run_branch(branch: Jaxpr) -> list[_Pair]:
        return _to_pairs(_evaluate(branch, arguments, is_in_while))

    branches = [partial(run_branch, branch) for branch in equation.params["branches"]]
    results = jax.lax.switch(index.array, branches)
    return [(array, mask | _get_mask(index)) for array, mask in results]


def _apply_scan(equation: JaxprEqn, operands: list[_Value], is_in_while: bool) -> list[_Pair]:
    constants, carry, scanned = jaxprs.split_scan_operands(equation, operands)
    params = equation.params

    def run_step(state: list[_Pair], slices: list[_Pair]) -> tuple[list[_Pair], list[_Pair]]:
        inputs = constants + _from_pairs(state + slices, carry + scanned)
        results = _to_pairs(_evaluate(params["jaxpr"], inputs, is_in_while))
        return results[: len(carry)], results[len(carry) :]

    state, stacked = jax.lax.scan(
        run_step, _to_pairs(carry), _to_pairs(scanned), params["length"], params["reverse"]
    )
    return state + stacked


def _apply_while(equation: JaxprEqn, operands: list[_Value], _is_in_while: bool) -> list[_Pair]:
    condition_constants, constants, carry = jaxprs.split_while_operands(equation, operands)

    def run(part: str, constants: list[_Value], state: list[_Pair]) -> list[_Pair]:
        inputs = constants + _from_pairs(state, carry)
        return _to_pairs(_evaluate(equation.params[part], inputs, is_in_while=True))

    run_condition = partial(run, "cond_jaxpr", condition_constants)

    def add_condition_mask(state: list[_Pair]) -> list[_Pair]:
        ((_, is_invalid),) = run_condition(state)
        return [(array, mask | is_invalid) for array, mask in state]

    return jax.lax.while_loop(
        lambda state: run_condition(state)[0][0],
        lambda state: add_condition_mask(run("body_jaxpr", constants, state)),
        add_condition_mask(_to_pairs(carry)),
    )


def _to_pairs(values: Sequence[_Value]) -> list[_Pair]:
    return [(value.array, _get_mask(value)) for value in values]


def _from_pairs(pairs: Sequence[_Pair], originals: Sequence[_Value]) -> list[_Value]:
    return [_Value(*pair, value.is_data) for pair, value in zip(pairs, originals, strict=True)]


def _get_mask(value: _Value) -> jax.Array:
    return jnp.zeros(np.shape(value.array), bool) if value.mask is None else value.mask


def _combine_masks(masks: Sequence[jax.Array | None]) -> jax.Array | None:
    present = [mask for mask in masks if mask is not None]
    return reduce(operator.or_, present) if present else None


def _any_invalid(values: Sequence[_Value]) -> jax.Array:
    flags = (value.mask.any() for value in values if value.mask is not None)
    return reduce(operator.or_, flags, jnp.zeros((), bool))
