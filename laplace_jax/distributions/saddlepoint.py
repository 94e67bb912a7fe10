"""The terms of log densities that stay accurate at large counts and shapes.

log Γ(n) and n log(p) are of order n log(n), and their sum is of order log(n). The saddlepoint form
(Loader, "Fast and accurate computation of binomial probabilities", 2000) cancels the large terms
analytically, which leaves the error of Stirling's formula and a deviance.
"""

import math
from functools import partial, reduce

import jax
import jax.numpy as jnp

from laplace_jax.distributions.links import define_by_derivatives

LOG_ROOT_2PI = math.log(2 * math.pi) / 2

_MIN_STIRLING_ARGUMENT = 10
_STIRLING_COEFFICIENTS = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188)
_REMAINDER_COEFFICIENTS = tuple(1 / math.factorial(k) for k in range(2, 9))


def compute_stirling_error(a: jax.Array, log_a: jax.Array) -> jax.Array:
    """log Γ(a + 1) - (a + ½) log(a) + a - ½ log(2π). Given `log_a`, `a` may underflow to zero."""
    singular_part = jnp.where(a < _MIN_STIRLING_ARGUMENT, (a + 0.5) * log_a, 0)
    return _compute_regular_part(a) - singular_part


@define_by_derivatives
@partial(jax.jit, static_argnums=0)
def _compute_regular_part(order: int, a: jax.Array) -> jax.Array:
    """Stirling's series. A small `a` is first shifted by Γ(a + 1) = a Γ(a).

    XLA's `polygamma` takes many times as long as these few divisions.
    """
    shift = _MIN_STIRLING_ARGUMENT
    z = jnp.where(a < shift, a + shift, a)
    inverse, sign = 1 / z, (-1) ** order
    coefficients = tuple(
        sign * math.perm(2 * k + order, order) * coefficient
        for k, coefficient in enumerate(_STIRLING_COEFFICIENTS)
    )
    series = inverse ** (order + 1) * _evaluate_polynomial(coefficients, inverse * inverse)
    factors = [a + k for k in range(1, shift + 1)]
    if order == 0:
        correction = (z + 0.5) * jnp.log(z) - shift - jnp.log(reduce(jnp.multiply, factors))
    else:
        powers = inverse**order / 2 - reduce(jnp.add, [(1 / x) ** order for x in factors])
        correction = -sign * math.factorial(order - 1) * powers
        if order == 1:
            correction += jnp.log(z) + 1
        else:
            correction += sign * math.factorial(order - 2) * inverse ** (order - 1)
    return series + jnp.where(a < shift, correction, 0)


def compute_factorial_remainder(count: jax.Array) -> jax.Array:
    """log(count!) - count log(count) + count, which is zero at zero."""
    log_count = jnp.log(count)
    remainder = compute_stirling_error(count, log_count) + log_count / 2 + LOG_ROOT_2PI
    return jnp.where(count == 0, 0, remainder)


def is_in_series_range(x: jax.Array) -> jax.Array:
    """Whether `compute_remainder_series` has the full precision of the dtype at `x`."""
    count = len(_REMAINDER_COEFFICIENTS)
    tolerance = float(jnp.finfo(x.dtype).eps) * math.factorial(count + 2) / 2
    return jnp.abs(x) < tolerance ** (1 / count)


def compute_remainder_series(x: jax.Array) -> jax.Array:
    """exp(x) - 1 - x near zero."""
    return x * x * _evaluate_polynomial(_REMAINDER_COEFFICIENTS, x)


@define_by_derivatives
def compute_exp_remainder(order: int, x: jax.Array) -> jax.Array:
    """exp(x) - 1 - x, with relative accuracy in every derivative."""
    if order > 1:
        return jnp.exp(x)
    series, direct = compute_remainder_series(x), jnp.exp(x) - 1
    if order == 0:
        return jnp.where(is_in_series_range(x), series, direct - x)
    return jnp.where(is_in_series_range(x), series + x, direct)


def sum_log_ratios(
    weights: tuple[jax.Array, jax.Array], log_ratios: tuple[jax.Array, jax.Array]
) -> jax.Array:
    """Σ w log(r) over two outcomes for which Σ w r = Σ w: minus half of a binomial deviance.

    The two terms cancel near r = 1, where the sum equals -Σ w (r - 1 - log(r)), which does not.
    Only the value is accurate: the series has few terms for higher derivatives.
    """
    (first_weight, second_weight), (first, second) = weights, log_ratios
    series = first_weight * compute_remainder_series(first)
    series += second_weight * compute_remainder_series(second)
    is_near = is_in_series_range(first) & is_in_series_range(second)
    return jnp.where(is_near, -series, first_weight * first + second_weight * second)


def _evaluate_polynomial(coefficients: tuple[float, ...], x: jax.Array) -> jax.Array:
    total = coefficients[-1] * x
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]
