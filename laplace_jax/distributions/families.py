"""Log densities for the rows of any model, with all constants, and their samplers.

`eta` is the linear predictor, so that nothing is lost in the tails by inverting the link.
Arguments broadcast. Outside its support a density is minus infinity, and NaN stays NaN.

Example:
    >>> import laplace_jax as lj
    >>> print(f"{lj.families.Bernoulli(0.0, link='probit').log_prob(1):.4f}")
    -0.6931
"""

import math
from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import random
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from laplace_jax.distributions import counts, sampling
from laplace_jax.distributions.links import LINKS, BinaryLink, log_normal_cdf, log_sigmoid
from laplace_jax.distributions.saddlepoint import (
    LOG_ROOT_2PI,
    compute_exp_remainder,
    compute_stirling_error,
    is_in_series_range,
)
from laplace_jax.tracing.logaddexp import logaddexp

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "CensoredGaussian",
    "Family",
    "Gamma",
    "Gaussian",
    "MultivariateNormal",
    "NegativeBinomial",
    "Ordinal",
    "Poisson",
    "StudentT",
    "ZeroInflated",
]


class Family(Protocol):
    def log_prob(self, y: ArrayLike) -> jax.Array: ...

    def sample(self, key: jax.Array) -> jax.Array:
        """One draw for each entry of the broadcast parameters."""


@dataclass(frozen=True)
class Gaussian:
    mean: ArrayLike
    sd: ArrayLike

    def log_prob(self, y: ArrayLike) -> jax.Array:
        y, mean, sd = _to_floats(y, self.mean, self.sd)
        return -(((y - mean) / sd) ** 2) / 2 - (jnp.log(sd) + LOG_ROOT_2PI)

    def sample(self, key: jax.Array) -> jax.Array:
        mean, sd = _to_floats(self.mean, self.sd)
        return mean + sd * random.normal(key, mean.shape, mean.dtype)


@dataclass(frozen=True)
class CensoredGaussian:
    """A response at or below `lower`, or at or above `upper`, is only known to lie beyond it."""

    mean: ArrayLike
    sd: ArrayLike
    lower: ArrayLike = -math.inf
    upper: ArrayLike = math.inf

    def log_prob(self, y: ArrayLike) -> jax.Array:
        y, mean, sd, lower, upper = _to_floats(y, self.mean, self.sd, self.lower, self.upper)
        y = jnp.where(y <= lower, lower, jnp.where(y >= upper, upper, y))
        log_tail = log_normal_cdf(jnp.where(y <= lower, y - mean, mean - y) / sd)
        return jnp.where((y <= lower) | (y >= upper), log_tail, Gaussian(mean, sd).log_prob(y))

    def sample(self, key: jax.Array) -> jax.Array:
        mean, sd, lower, upper = _to_floats(self.mean, self.sd, self.lower, self.upper)
        return jnp.clip(Gaussian(mean, sd).sample(key), lower, upper)


@dataclass(frozen=True)
class StudentT:
    mean: ArrayLike
    scale: ArrayLike
    df: ArrayLike

    def log_prob(self, y: ArrayLike) -> jax.Array:
        y, mean, scale, df = _to_floats(y, self.mean, self.scale, self.df)
        half_df, log_half_df, log_growth = df / 2, jnp.log(df / 2), jnp.log1p(1 / df)
        constant = compute_stirling_error(half_df + 0.5, log_half_df + log_growth)
        constant -= compute_stirling_error(half_df, log_half_df)
        constant += half_df * log_growth - 0.5 - jnp.log(scale) - LOG_ROOT_2PI
        return constant - (df + 1) / 2 * jnp.log1p((y - mean) ** 2 / (df * scale**2))

    def sample(self, key: jax.Array) -> jax.Array:
        mean, scale, df = _to_floats(self.mean, self.scale, self.df)
        return mean + scale * random.t(key, df, mean.shape, mean.dtype)


@dataclass(frozen=True)
class Bernoulli:
    """`link` is "logit", "probit" or "cloglog"."""

    eta: ArrayLike
    link: str = "logit"

    def log_prob(self, y: ArrayLike) -> jax.Array:
        (y, eta), link = _to_floats(y, self.eta), _get_link(self.link)
        if link.is_symmetric:
            value = link.log_success((2 * y - 1) * eta)
        else:
            # A success's unused branch must not overflow.
            value = jnp.where(y == 1, link.log_success(eta), link.log_failure((1 - y) * eta))
        return value + _mask_support(y, (y == 0) | (y == 1))

    def sample(self, key: jax.Array) -> jax.Array:
        probability = jnp.exp(_get_link(self.link).log_success(*_to_floats(self.eta)))
        return random.bernoulli(key, probability).astype(int)


@dataclass(frozen=True)
class Binomial:
    """The number of successes in `trials`. `link` is "logit", "probit" or "cloglog"."""

    eta: ArrayLike
    trials: ArrayLike
    link: str = "logit"

    def log_prob(self, y: ArrayLike) -> jax.Array:
        (successes, eta, trials), link = _to_floats(y, self.eta, self.trials), _get_link(self.link)
        failures = trials - successes
        if all(jnp.issubdtype(jnp.asarray(x).dtype, jnp.signedinteger) for x in (y, self.trials)):
            # Beyond 2²⁴, float32 would round a few failures away.
            exact = jnp.asarray(self.trials, int) - jnp.asarray(y, int)
            failures = _to_floats(exact, eta)[0]
        safe_eta = eta if link.is_symmetric else jnp.where(failures == 0, 0, eta)
        valid, support = _restrict_counts(successes, failures)
        log_failure, log_success = link.log_failure(safe_eta), link.log_success(eta)
        return counts.compute_binomial_log_prob(log_success, log_failure, *valid) + support

    def sample(self, key: jax.Array) -> jax.Array:
        (eta, _), link = _to_floats(self.eta, self.trials), _get_link(self.link)
        trials = jnp.broadcast_to(jnp.asarray(self.trials), eta.shape)
        return sampling.sample_binomial(key, trials, link.log_success(eta), link.log_failure(eta))


@dataclass(frozen=True)
class Poisson:
    """With mean exp(eta)."""

    eta: ArrayLike

    def log_prob(self, y: ArrayLike) -> jax.Array:
        y, eta = _to_floats(y, self.eta)
        valid, support = _restrict_counts(y)
        return counts.compute_poisson_log_prob(eta, *valid) + support

    def sample(self, key: jax.Array) -> jax.Array:
        return sampling.sample_poisson(key, jnp.exp(*_to_floats(self.eta)))


@dataclass(frozen=True)
class NegativeBinomial:
    """With mean μ = exp(eta) and variance μ + μ²/size."""

    eta: ArrayLike
    size: ArrayLike

    def log_prob(self, y: ArrayLike) -> jax.Array:
        y, eta, size = _to_floats(y, self.eta, self.size)
        valid, support = _restrict_counts(y)
        return counts.compute_nbinom_log_prob(eta, size, *valid) + support

    def sample(self, key: jax.Array) -> jax.Array:
        gamma_key, poisson_key = random.split(key)
        return sampling.sample_poisson(poisson_key, Gamma(self.eta, self.size).sample(gamma_key))


@dataclass(frozen=True)
class Gamma:
    """With mean μ = exp(eta) and variance μ²/shape."""

    eta: ArrayLike
    shape: ArrayLike

    def log_prob(self, y: ArrayLike) -> jax.Array:
        y, eta, shape = _to_floats(y, self.eta, self.shape)
        log_y, log_shape = jnp.log(jnp.where(y > 0, y, 1)), jnp.log(shape)
        constant = log_shape / 2 - compute_stirling_error(shape, log_shape) - LOG_ROOT_2PI - log_y
        return _mask_support(y, y > 0, constant) - shape * compute_exp_remainder(log_y - eta)

    def sample(self, key: jax.Array) -> jax.Array:
        eta, shape = _to_floats(self.eta, self.shape)
        draws = jnp.exp(eta + sampling.sample_log_unit_gamma(key, shape))
        # A draw can underflow to 0, where the density is not defined.
        return jnp.maximum(draws, jnp.finfo(eta.dtype).tiny)


@dataclass(frozen=True)
class Beta:
    """With mean μ = 1/(1 + exp(-eta)) and variance μ(1 - μ)/(1 + precision)."""

    eta: ArrayLike
    precision: ArrayLike

    def log_prob(self, y: ArrayLike) -> jax.Array:
        y, eta, precision = _to_floats(y, self.eta, self.precision)
        in_support = (y > 0) & (y < 1)
        safe_y = jnp.where(in_support, y, 0.5)
        logs = jnp.log(safe_y), jnp.log1p(-safe_y)
        log_precision, log_means = jnp.log(precision), (log_sigmoid(eta), log_sigmoid(-eta))
        constant = compute_stirling_error(precision, log_precision) + log_precision / 2
        value = _mask_support(y, in_support, constant - LOG_ROOT_2PI - sum(logs))
        log_ratios = [log_y - log_mean for log_y, log_mean in zip(logs, log_means, strict=True)]
        is_near = is_in_series_range(log_ratios[0]) & is_in_series_range(log_ratios[1])
        for log_mean, log_ratio in zip(log_means, log_ratios, strict=True):
            shape = precision * jnp.exp(log_mean)
            # As in `sum_log_ratios`, but in a form whose derivatives are accurate too.
            remainder = compute_exp_remainder(jnp.where(is_near, log_ratio, 0))
            value += shape * jnp.where(is_near, -remainder, log_ratio) + log_mean / 2
            value -= compute_stirling_error(shape, log_precision + log_mean)
        return value

    def sample(self, key: jax.Array) -> jax.Array:
        eta, precision = _to_floats(self.eta, self.precision)
        first, second = (
            sampling.sample_log_unit_gamma(subkey, precision * jax.nn.sigmoid(log_odds))
            for subkey, log_odds in zip(random.split(key), (eta, -eta), strict=True)
        )
        limits = jnp.finfo(eta.dtype)
        # A draw can round to 0 or 1, where the density is not defined.
        return jnp.clip(jax.nn.sigmoid(eta + (first - second)), limits.tiny, 1 - limits.epsneg)


@dataclass(frozen=True)
class Ordinal:
    """Categories from 0, with P(y ≤ k) = 1/(1 + exp(eta - thresholds[k])), which must increase."""

    eta: ArrayLike
    thresholds: ArrayLike

    def log_prob(self, y: ArrayLike) -> jax.Array:
        (y, eta), (thresholds,) = _to_floats(y, self.eta), _to_floats(self.thresholds)
        last = len(thresholds)
        below = sum(jnp.where(y == k + 1, value, 0) for k, value in enumerate(thresholds))
        above = sum(jnp.where(y == k, value, 0) for k, value in enumerate(thresholds))
        # σ(b) - σ(a) = σ(b) σ(-a) (1 - exp(a - b)), whose last factor is free of eta.
        interior = (y > 0) & (y < last)
        gap = jnp.log(-jnp.expm1(jnp.where(interior, below - above, -1)))
        value = _mask_support(y, _is_count(y) & (y <= last), jnp.where(interior, gap, 0))
        value += jnp.where(y < last, log_sigmoid(above - eta), 0)
        return value + jnp.where(y > 0, log_sigmoid(eta - below), 0)

    def sample(self, key: jax.Array) -> jax.Array:
        (eta,), (thresholds,) = _to_floats(self.eta), _to_floats(self.thresholds)
        return jnp.searchsorted(thresholds, eta + random.logistic(key, eta.shape, eta.dtype))


@dataclass(frozen=True)
class ZeroInflated:
    """A family of counts, replaced by zero with probability 1/(1 + exp(-zero_eta))."""

    counts: Family
    zero_eta: ArrayLike

    def log_prob(self, y: ArrayLike) -> jax.Array:
        y, count, zero = _to_floats(y, self.counts.log_prob(y), self.zero_eta)
        at_zero = logaddexp(log_sigmoid(zero), log_sigmoid(-zero) + jnp.where(y == 0, count, 0))
        return jnp.where(y == 0, at_zero, count + log_sigmoid(-zero))

    def sample(self, key: jax.Array) -> jax.Array:
        count_key, zero_key = random.split(key)
        draws = self.counts.sample(count_key)
        if jnp.broadcast_shapes(draws.shape, jnp.shape(self.zero_eta)) != draws.shape:
            raise ValueError(
                "To sample, give the counts' parameters the full shape of the result: they have "
                f"shape {draws.shape}, and zero_eta has {jnp.shape(self.zero_eta)}."
            )
        return jnp.where(Bernoulli(_to_floats(draws, self.zero_eta)[1]).sample(zero_key), 0, draws)


@dataclass(frozen=True)
class MultivariateNormal:
    """The usual prior for one cluster's vector of latents."""

    covariance: ArrayLike
    mean: ArrayLike = 0.0

    def log_prob(self, y: ArrayLike) -> jax.Array:
        factor = jnp.linalg.cholesky(*_to_floats(self.covariance))
        if jnp.shape(y) != factor.shape[:1]:
            raise ValueError(
                f"A covariance of shape {factor.shape} needs a vector, not shape {jnp.shape(y)}."
            )
        residual = jnp.subtract(y, self.mean).astype(factor.dtype)
        whitened = solve_triangular(factor, residual, lower=True)
        return -(whitened @ whitened) / 2 - (jnp.log(jnp.diag(factor)) + LOG_ROOT_2PI).sum()

    def sample(self, key: jax.Array) -> jax.Array:
        (covariance,) = _to_floats(self.covariance)
        noise = random.normal(key, covariance.shape[:1], covariance.dtype)
        return self.mean + jnp.linalg.cholesky(covariance) @ noise


def _to_floats(*values: ArrayLike) -> tuple[jax.Array, ...]:
    arrays = [jnp.asarray(value) for value in values]
    dtype = jnp.result_type(float, *(a for a in arrays if jnp.issubdtype(a.dtype, jnp.floating)))
    return jnp.broadcast_arrays(*(array.astype(dtype) for array in arrays))


def _get_link(name: str) -> BinaryLink:
    if name not in LINKS:
        raise ValueError(f"link must be one of {list(LINKS)}, not {name!r}.")
    return LINKS[name]


def _restrict_counts(y: jax.Array, *failures: jax.Array) -> tuple[list[jax.Array], jax.Array]:
    """The counts, replaced by zeros outside the support, and the term that marks those entries."""
    in_support = _is_count(y)
    for count in failures:
        in_support &= count >= 0
    valid = [jnp.where(in_support, count, 0) for count in (y, *failures)]
    return valid, _mask_support(y, in_support, jnp.zeros_like(y))


def _is_count(y: jax.Array) -> jax.Array:
    return (y >= 0) & (y == jnp.floor(y))


def _mask_support(y: jax.Array, in_support: jax.Array, constant: ArrayLike = 0) -> jax.Array:
    """`constant` in the support, else -inf. Independent of eta, so outside the Newton loop."""
    return jnp.where(in_support, constant, jnp.where(jnp.isnan(y), y, -jnp.inf))
