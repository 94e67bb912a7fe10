"""Log probabilities under each link, with every derivative accurate in both tails.

Differentiating the usual formulas cancels catastrophically: the sixth derivative of log Φ at -40
is 3e-8, made from terms of 4e9. So each order has a formula of its own, and each is the
derivative rule of the one before.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax.scipy.special import erfc

from laplace_jax.tracing.logaddexp import logaddexp
from laplace_jax.tracing.rules import Tangents, attach_jvp_rule

_NORMAL_TAIL = 4.0
_NORMAL_TERMS = 48
_GUMBEL_TERMS = 16


@dataclass(frozen=True)
class _Derivative:
    """The derivative of some order, from a function that can give any order."""

    formula: Callable[[int, jax.Array], jax.Array]
    order: int = 0

    def evaluate(self, x: jax.Array) -> jax.Array:
        return attach_jvp_rule(self.formula(self.order, jax.lax.stop_gradient(x)), [x], self)

    def __call__(self, _: jax.Array, inputs: Sequence[jax.Array], tangents: Tangents) -> jax.Array:
        return _Derivative(self.formula, self.order + 1).evaluate(inputs[0]) * tangents[0]


def define_by_derivatives(
    formula: Callable[[int, jax.Array], jax.Array],
) -> Callable[[jax.Array], jax.Array]:
    """The function whose derivative of each order is `formula(order, x)`."""
    return _Derivative(formula).evaluate


def _differentiate_log(ratios: Sequence[jax.Array]) -> jax.Array:
    """The nth derivative of log p from p′/p to p⁽ⁿ⁾/p, as a cumulant follows from moments."""
    cumulants: list[jax.Array] = []
    for n, ratio in enumerate(ratios):
        terms = (math.comb(n, k) * cumulants[k] * ratios[n - k - 1] for k in range(n))
        cumulants.append(ratio - sum(terms))
    return cumulants[-1]


def _differentiate_log_normal_cdf(order: int, z: jax.Array) -> jax.Array:
    clipped = jnp.clip(z, -_NORMAL_TAIL, 40)
    tail_mass = erfc(jnp.abs(clipped) / math.sqrt(2)) / 2
    if order == 0:
        central = jnp.where(clipped > 0, jnp.log1p(-tail_mass), jnp.log(tail_mass))
    else:
        hazard = jnp.exp(-(clipped**2) / 2) / math.sqrt(2 * math.pi)
        hazard /= jnp.where(clipped > 0, 1 - tail_mass, tail_mass)
        hermite = [jnp.ones_like(clipped), -clipped]
        for k in range(1, order - 1):
            hermite.append(-clipped * hermite[k] - k * hermite[k - 1])
        central = _differentiate_log([hazard * polynomial for polynomial in hermite[:order]])

    # In the tail, Φ(z) = φ(z) ∫ exp(zu - u²/2) du over u > 0. The moments of u, scaled by
    # |z|ᵏ/k!, follow a recurrence that is stable downwards.
    abs_z = -jnp.minimum(z, -_NORMAL_TAIL)
    scaled = [jnp.zeros_like(abs_z), jnp.ones_like(abs_z)]
    inverse_square = abs_z**-2
    for k in range(_NORMAL_TERMS, 0, -1):
        scaled.append(scaled[-1] + (k + 1) * inverse_square * scaled[-2])
    moments = [
        math.factorial(k) * scaled[-1 - k] / scaled[-1] / abs_z**k
        for k in range(1, max(order, 1) + 1)
    ]
    if order == 0:
        tail = -(abs_z**2 + math.log(2 * math.pi)) / 2 - jnp.log(abs_z + moments[0])
    else:
        tail = _differentiate_log(moments) + (abs_z if order == 1 else -float(order == 2))
    return jnp.where(z < -_NORMAL_TAIL, tail, central)


def _differentiate_log_gumbel_cdf(order: int, eta: jax.Array) -> jax.Array:
    """The derivative of this `order` of log(1 - exp(-λ)), with λ = exp(η)."""
    rate = jnp.exp(jnp.minimum(eta, 7))
    # Below λ = 1 it is η plus a power series in λ, and d/dη multiplies λᵏ by k.
    powers = np.arange(2, 2 * _GUMBEL_TERMS + 1, 2)
    numbers = scipy.special.bernoulli(powers[-1])[powers]
    series: jax.Array | float = 0
    small = jnp.minimum(rate, 1)
    for power, number in zip(powers[::-1].tolist(), numbers[::-1].tolist(), strict=True):
        series = (series + number * float(power) ** (order - 1) / math.factorial(power)) * small**2
    series += (eta if order == 0 else float(order == 1)) - small / 2

    large = jnp.maximum(rate, 1)
    if order == 0:
        return jnp.where(eta < 0, series, jnp.log1p(-jnp.exp(-large)))
    odds = 1 / jnp.expm1(large)
    ratios = []
    for n in range(1, order + 1):
        stirling = scipy.special.stirling2(n, range(1, n + 1), exact=True)
        ratios.append(-odds * sum(int(s) * (-large) ** k for k, s in enumerate(stirling, 1)))
    return jnp.where(eta < 0, series, _differentiate_log(ratios))


def log_sigmoid(x: jax.Array) -> jax.Array:
    return -logaddexp(-x, jnp.zeros_like(x))


log_normal_cdf = define_by_derivatives(_differentiate_log_normal_cdf)
log_gumbel_cdf = define_by_derivatives(_differentiate_log_gumbel_cdf)


class BinaryLink(NamedTuple):
    """The log probabilities of success and of failure, as functions of the linear predictor."""

    log_success: Callable[[jax.Array], jax.Array]
    log_failure: Callable[[jax.Array], jax.Array]
    is_symmetric: bool


LINKS = {
    "logit": BinaryLink(log_sigmoid, lambda eta: log_sigmoid(-eta), True),
    "probit": BinaryLink(log_normal_cdf, lambda eta: log_normal_cdf(-eta), True),
    "cloglog": BinaryLink(log_gumbel_cdf, lambda eta: -jnp.exp(eta), False),
}
