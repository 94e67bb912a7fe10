"""Log probabilities of counts: each value in its saddlepoint form, with a closed-form derivative.

The derivatives do not suffer the cancellation that the values do, so they keep their short forms.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.scipy.special import digamma

from laplace_jax.distributions.links import log_sigmoid
from laplace_jax.distributions.saddlepoint import (
    compute_exp_remainder,
    compute_factorial_remainder,
    compute_remainder_series,
    compute_stirling_error,
    is_in_series_range,
    sum_log_ratios,
)
from laplace_jax.tracing.logaddexp import compute_shares
from laplace_jax.tracing.rules import Tangents, attach_jvp_rule, compute_jvp

type _Partials = Sequence[Callable[[], jax.Array]]
"""The partial derivative in each input, traced only if that input has a tangent."""


@dataclass(frozen=True)
class _ChainRule:
    """A JVP rule from `list_partials(value, *inputs)`."""

    list_partials: Callable[..., _Partials]

    def __call__(self, value: jax.Array, xs: Sequence[jax.Array], tangents: Tangents) -> jax.Array:
        partials = self.list_partials(value, *xs)
        return reduce(jnp.add, [partials[i]() * tangent for i, tangent in tangents.items()])

    def attach(self, evaluate: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        return lambda *inputs: attach_jvp_rule(evaluate(*stop_gradient(inputs)), inputs, self)


@jax.jit
def _evaluate_poisson(eta: jax.Array, y: jax.Array) -> jax.Array:
    log_y, saturated = jnp.log(y), -compute_factorial_remainder(y)
    constant, log_ratio = saturated + jnp.where(y == 0, 0, y - y * log_y), eta - log_y
    series = saturated - y * compute_remainder_series(log_ratio)
    return jnp.where(is_in_series_range(log_ratio), series, y * eta - jnp.exp(eta) + constant)


def _differentiate_poisson(_: jax.Array, eta: jax.Array, y: jax.Array) -> _Partials:
    return lambda: y - jnp.exp(eta), lambda: eta - digamma(y + 1)


@jax.jit
def _evaluate_binomial(
    log_success: jax.Array, log_failure: jax.Array, successes: jax.Array, failures: jax.Array
) -> jax.Array:
    saturated = compute_factorial_remainder(successes + failures)
    saturated -= compute_factorial_remainder(successes) + compute_factorial_remainder(failures)

    def compute_log_ratio(log_p: jax.Array, count: jax.Array, other: jax.Array) -> jax.Array:
        # With no count the term is zero, and any ratio outside the series' range is valid.
        return jnp.where(count == 0, 1, log_p + jnp.log1p(other / count))

    log_ratios = (
        compute_log_ratio(log_success, successes, failures),
        compute_log_ratio(log_failure, failures, successes),
    )
    return saturated + sum_log_ratios((successes, failures), log_ratios)


def _differentiate_binomial(_: jax.Array, *inputs: jax.Array) -> _Partials:
    log_success, log_failure, successes, failures = inputs
    return (
        lambda: successes,
        lambda: failures,
        lambda: log_success + digamma(successes + failures + 1) - digamma(successes + 1),
        lambda: log_failure + digamma(successes + failures + 1) - digamma(failures + 1),
    )


@jax.jit
def _evaluate_nbinom(eta: jax.Array, size: jax.Array, y: jax.Array) -> jax.Array:
    size_ratio = _compute_size_log_ratio(eta, size, y)
    count_ratio = jnp.where(
        y < size,
        eta - jnp.log(y) + size_ratio,
        log_sigmoid(eta - jnp.log(size)) + jnp.log1p(size / y),
    )
    saturated = _compute_size_constant(size, y) - compute_factorial_remainder(y)
    return saturated + sum_log_ratios((y, size), (jnp.where(y == 0, 1, count_ratio), size_ratio))


def _compute_size_log_ratio(eta: jax.Array, size: jax.Array, y: jax.Array) -> jax.Array:
    """log((size + y) / (size + mean))."""
    return jnp.log1p(y / size) + log_sigmoid(jnp.log(size) - eta)


def _compute_size_constant(size: jax.Array, y: jax.Array) -> jax.Array:
    """The part of the saturated log probability that depends on `size`."""
    log_size, log_growth = jnp.log(size), jnp.log1p(y / size)
    total_error = compute_stirling_error(size + y, log_size + log_growth)
    return total_error - compute_stirling_error(size, log_size) - log_growth / 2


def _differentiate_nbinom(_: jax.Array, *inputs: jax.Array) -> _Partials:
    """The derivative in `size` keeps its relative accuracy as `size` grows without bound."""
    eta, size, y = inputs

    def compute_size_partial() -> jax.Array:
        derivative = compute_jvp(_compute_size_constant, [size, y], {0: jnp.ones_like(size)})
        return derivative - compute_exp_remainder(_compute_size_log_ratio(eta, size, y))

    return (
        lambda: y * compute_shares(eta, jnp.log(size))[1] - _compute_damped_mean(eta, size),
        compute_size_partial,
        lambda: digamma(y + size) - digamma(y + 1) + log_sigmoid(eta - jnp.log(size)),
    )


def _evaluate_damped_mean(eta: jax.Array, size: jax.Array) -> jax.Array:
    """mean · size / (mean + size), whose derivative in `size` would cancel by the product rule."""
    return size * compute_shares(eta, jnp.log(size))[0]


def _differentiate_damped_mean(value: jax.Array, eta: jax.Array, size: jax.Array) -> _Partials:
    mean_fraction, size_fraction = compute_shares(eta, jnp.log(size))
    return lambda: value * size_fraction, lambda: mean_fraction * mean_fraction


_compute_damped_mean = _ChainRule(_differentiate_damped_mean).attach(_evaluate_damped_mean)
compute_poisson_log_prob = _ChainRule(_differentiate_poisson).attach(_evaluate_poisson)
compute_binomial_log_prob = _ChainRule(_differentiate_binomial).attach(_evaluate_binomial)
compute_nbinom_log_prob = _ChainRule(_differentiate_nbinom).attach(_evaluate_nbinom)
