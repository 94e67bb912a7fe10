"""A replacement for `jnp.logaddexp`, which also underlies `jax.nn.softplus` and `log_sigmoid`.

JAX's derivative rule takes two more exponentials at every order, and cancels in the tails.
Here all orders share the value's one exponential, and keep their relative accuracy.
"""

import itertools
import math
from collections.abc import Sequence
from functools import reduce

import jax
import jax.numpy as jnp

from laplace_jax.tracing.equations import has_custom_jvp
from laplace_jax.tracing.operation import Operation
from laplace_jax.tracing.rules import Tangents, attach_jvp_rule

type _Pair = tuple[jax.Array, jax.Array]


def is_logaddexp(operation: Operation) -> bool:
    """Whether it is `jnp.logaddexp` on real operands of one shape, or on a scalar and an array."""
    if not has_custom_jvp(operation.equation) or len(operation.operand_types) != 2:
        return False
    first, second = operation.operand_types
    if first.dtype != second.dtype or not jnp.issubdtype(first.dtype, jnp.floating):
        return False
    return len({first.shape, second.shape} - {()}) <= 1 and operation.is_call_to(jnp.logaddexp)


def logaddexp(a: jax.Array, b: jax.Array) -> jax.Array:
    operands = jax.lax.stop_gradient((a, b))
    value = jnp.maximum(*operands) + _compute_log1p(_compute_ratio(*operands))
    return attach_jvp_rule(value, [a, b], _compute_logaddexp_jvp)


def _compute_logaddexp_jvp(_: object, inputs: Sequence[jax.Array], tangents: Tangents) -> jax.Array:
    shares = compute_shares(*inputs)
    return reduce(jnp.add, [shares[i] * tangent for i, tangent in tangents.items()])


def compute_shares(a: jax.Array, b: jax.Array) -> _Pair:
    """softmax([a, b]): exp(a) and exp(b), each divided by their sum."""
    ratio = _compute_ratio(*jax.lax.stop_gradient((a, b)))
    larger = 1 / (1 + ratio)
    smaller = ratio * larger
    shares = jnp.where(a >= b, larger, smaller), jnp.where(a >= b, smaller, larger)
    return attach_jvp_rule(shares, [a, b], _compute_shares_jvp)


def _compute_shares_jvp(shares: _Pair, _: object, tangents: Tangents) -> _Pair:
    difference = reduce(jnp.add, [-tangent if i else tangent for i, tangent in tangents.items()])
    result = shares[0] * shares[1] * difference
    return result, -result


def _compute_ratio(a: jax.Array, b: jax.Array) -> jax.Array:
    """The smaller of exp(a) and exp(b) over the larger."""
    # The difference of equal infinities would be NaN.
    return jnp.exp(-jnp.abs(jnp.where(a == b, 0, a - b)))


def _compute_log1p(x: jax.Array) -> jax.Array:
    """log(1 + x) = 2 atanh(x / (2 + x)) for x in [0, 1], as a series that a CPU can vectorise."""
    ratio = x / (2 + x)
    # Each term is at most a ninth of the one before.
    term_count = math.ceil(-math.log(jnp.finfo(x.dtype).eps, 9))
    coefficients: list[float | jax.Array] = [2 / (2 * k + 1) for k in range(term_count)]
    # Estrin's scheme, whose dependency chains are shorter than those of Horner's rule.
    power = ratio
    while len(coefficients) > 1:
        power, pairs = power * power, itertools.batched(coefficients, 2)
        coefficients = [low + high[0] * power if high else low for low, *high in pairs]
    return ratio * coefficients[0]
