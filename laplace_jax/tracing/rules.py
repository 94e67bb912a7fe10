"""Attach a derivative rule to values that are already computed.

`jax.custom_jvp` would trace the value's computation again at each order, and its rule is a new
closure on each trace. A primitive passes the known value to its rule, skips zero tangents, and is
compared by the rule's identity.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.flatten_util import ravel_pytree
from jax.interpreters import ad, batching, mlir

from laplace_jax.aliases import PyTree, UserFunction
from laplace_jax.tracing.manual_axes import cast_to_varying, get_varying_axes

RULE_PRIMITIVE = "laplace_jax_jvp_rule"

type Tangents = dict[int, jax.Array]
"""The tangents that are not symbolic zeros, by the position of their input."""
type _Arrays = Sequence[jax.Array]
type _Rule = Callable[[_Arrays, _Arrays, Tangents], list[jax.Array]]


@contextmanager
def use_tracing_defaults() -> Iterator[None]:
    """Trace with standard dtype promotion, and with float32 products that a GPU does not round.

    JAX traces a derivative rule when it is first needed, so differentiation needs this context too.
    """
    with jax.default_matmul_precision("highest"), jax.numpy_dtype_promotion("standard"):
        yield


def attach_jvp_rule[Tree](
    value: Tree, inputs: Sequence[PyTree], rule: Callable[[Tree, _Arrays, Tangents], PyTree]
) -> Tree:
    """`value` as a function of `inputs`, whose tangent is `rule(value, inputs, tangents)`.

    The rule must close over no array. It receives the differentiable `value`, so a rule that is
    exact as a formula is exact at every order.
    """
    leaves, structure = jax.tree.flatten(jax.lax.stop_gradient(value))
    leaves = cast_to_varying(leaves, get_varying_axes(inputs))
    flat_rule = _FlattenedRule(rule, structure)
    outputs = _jvp_rule_p.bind(*leaves, *inputs, count=len(leaves), rule=flat_rule)
    return jax.tree.unflatten(structure, outputs)


def attach_derivatives_of(value: jax.Array, recomputed: jax.Array) -> jax.Array:
    """`value`, differentiated as the equal `recomputed`, whose value the compiler then drops."""
    return attach_jvp_rule(value, [recomputed], _pass_tangent)


def _pass_tangent(_: jax.Array, __: Sequence[jax.Array], tangents: Tangents) -> jax.Array:
    return tangents[0]


def bind_unperturbed(function: UserFunction, inputs: Sequence[PyTree]) -> UserFunction:
    """`function` of a dict that replaces some of `inputs`, by position."""
    return lambda perturbed: function(*(perturbed.get(i, x) for i, x in enumerate(inputs)))


def compute_jvp(function: UserFunction, inputs: Sequence[PyTree], tangents: Tangents) -> PyTree:
    """The tangent of `function(*inputs)`. Inputs without a tangent are not differentiated."""
    primals = {i: inputs[i] for i in tangents}
    return jax.jvp(bind_unperturbed(function, inputs), (primals,), (tangents,))[1]


def call_in_forward_mode(function: UserFunction, inputs: Sequence[PyTree]) -> PyTree:
    """`function(*inputs)`, for a function that has no reverse mode, with both modes.

    Its Jacobian is found by forward mode, and a product with that can be transposed.
    """

    def rule(_: object, inputs: _Arrays, tangents: Tangents) -> PyTree:
        flat_tangent, unravel = ravel_pytree(tangents)

        def compute_jacobian(*inputs: jax.Array) -> PyTree:
            basis = jnp.eye(len(flat_tangent), dtype=flat_tangent.dtype)
            return jax.vmap(lambda u: compute_jvp(function, inputs, unravel(u)), out_axes=-1)(basis)

        jacobians = call_in_forward_mode(compute_jacobian, inputs)
        return jax.tree.map(lambda x: (x @ flat_tangent).astype(x.dtype), jacobians)

    return attach_jvp_rule(function(*jax.lax.stop_gradient(inputs)), inputs, rule)


def _differentiate(
    primals: _Arrays, tangents: _Arrays, count: int, rule: _Rule
) -> tuple[_Arrays, _Arrays]:
    outputs = _jvp_rule_p.bind(*primals, count=count, rule=rule)
    nonzero = {i: x for i, x in enumerate(tangents[count:]) if not is_symbolic_zero(x)}
    if not nonzero:
        return outputs, list(tangents[:count])
    with use_tracing_defaults():
        return outputs, rule(outputs, primals[count:], nonzero)


def is_symbolic_zero(tangent: jax.Array | ad.Zero) -> bool:
    return isinstance(tangent, ad.Zero) or tangent.dtype == jax.dtypes.float0


def _batch_primitive(
    axis: Any, operands: _Arrays, axes: Sequence[int | None], *, count: int, rule: _Rule
) -> tuple[_Arrays, list[int | None]]:
    if all(index is None for index in axes):
        return _jvp_rule_p.bind(*operands, count=count, rule=rule), [None] * count
    values = [batching.bdim_at_front(operands[i], axes[i], axis.size) for i in range(count)]
    batched = _BatchedRule(rule, tuple(axes[count:]))
    return _jvp_rule_p.bind(*values, *operands[count:], count=count, rule=batched), [0] * count


# Rules are wrapped in values, not closures, so that programs that contain them can be equal.
@dataclass(frozen=True)
class _FlattenedRule:
    rule: UserFunction
    structure: jax.tree_util.PyTreeDef

    def __call__(self, outputs: _Arrays, inputs: _Arrays, tangents: Tangents) -> list[jax.Array]:
        return jax.tree.leaves(self.rule(self.structure.unflatten(outputs), inputs, tangents))


@dataclass(frozen=True)
class _BatchedRule:
    rule: _Rule
    axes: tuple[int | None, ...]

    def __call__(self, outputs: _Arrays, inputs: _Arrays, tangents: Tangents) -> list[jax.Array]:
        axes = 0, list(self.axes), {i: self.axes[i] for i in tangents}
        return jax.vmap(self.rule, axes)(outputs, list(inputs), tangents)


def _select_values[Value](*operands: Value, count: int, rule: _Rule) -> list[Value]:
    return list(operands[:count])


_jvp_rule_p = Primitive(RULE_PRIMITIVE)
_jvp_rule_p.multiple_results = True
_jvp_rule_p.def_impl(_select_values)
_jvp_rule_p.def_abstract_eval(_select_values)
mlir.register_lowering(_jvp_rule_p, lambda _, *operands, count, rule: operands[:count])
ad.primitive_jvps[_jvp_rule_p] = _differentiate
batching.fancy_primitive_batchers[_jvp_rule_p] = _batch_primitive
