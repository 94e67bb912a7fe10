"""Samplers that stay accurate at large counts and shapes.

JAX's rejection samplers compare log densities of order n log(n), and for the Poisson always in
float32. Where rounding would distort that test, an asymptotic quantile function is used, whose
error in the distribution function is then below 1e-5.
"""

import jax
import jax.numpy as jnp
from jax import random
from jax.typing import ArrayLike

type _State = tuple[jax.Array, jax.Array, jax.Array]

_MAX_REJECTION_MEAN = 100
# The largest count or shape for a rejection test, times the machine epsilon.
_MAX_REJECTION_ERROR = 1e-3


def sample_poisson(key: jax.Array, mean: jax.Array) -> jax.Array:
    is_large = mean > _MAX_REJECTION_MEAN
    draws = random.poisson(key, jnp.where(is_large, 0, mean))
    return jnp.where(is_large, _sample_cornish_fisher(key, mean, mean, 1, 1), draws)


def sample_binomial(
    key: jax.Array, trials: jax.Array, log_success: jax.Array, log_failure: jax.Array
) -> jax.Array:
    """Counts the rarer outcome, since a probability near 1 has lost its complement's digits."""
    count = trials.astype(log_success.dtype)
    rare, common = (jnp.exp(f(log_success, log_failure)) for f in (jnp.minimum, jnp.maximum))
    mean, variance = count * rare, count * rare * common
    has_many_trials = count * jnp.finfo(count.dtype).eps > _MAX_REJECTION_ERROR / 10
    is_large = variance > _MAX_REJECTION_MEAN
    draws = jnp.where(
        is_large,
        _sample_cornish_fisher(key, mean, variance, common - rare, 1 - 6 * rare * common),
        _sample_by_waiting_times(key, jnp.where(has_many_trials & ~is_large, count, 0), rare),
    )
    exact = random.binomial(key, jnp.where(has_many_trials, 0, count), rare).astype(int)
    draws = jnp.where(has_many_trials, draws, exact)
    return jnp.where(log_success < log_failure, draws, trials.astype(int) - draws)


def sample_log_unit_gamma(key: jax.Array, shape: jax.Array) -> jax.Array:
    """The logarithm of a gamma variable with mean 1."""
    is_large = shape * jnp.finfo(shape.dtype).eps > _MAX_REJECTION_ERROR
    exact = random.loggamma(key, jnp.where(is_large, 1, shape), dtype=shape.dtype) - jnp.log(shape)
    # Wilson and Hilferty (1931): the cube root is nearly normal.
    variance = 1 / (9 * jnp.where(is_large, shape, 1e3))
    noise = random.normal(key, shape.shape, shape.dtype)
    return jnp.where(is_large, 3 * jnp.log1p(noise * jnp.sqrt(variance) - variance), exact)


def _sample_cornish_fisher(
    key: jax.Array, mean: jax.Array, variance: jax.Array, k3: ArrayLike, k4: ArrayLike
) -> jax.Array:
    """Cornish and Fisher (1938). `k3` and `k4` are those cumulants divided by the variance."""
    z, sd = random.normal(key, mean.shape, mean.dtype), jnp.sqrt(variance)
    # Rounding to an integer adds 1/12 to the variance, which -z/24 takes out.
    second_order = (k4 * (z**3 - 3 * z) - z) / 24 - k3**2 * (2 * z**3 - 5 * z) / 36
    offset = sd * z + k3 * (z**2 - 1) / 6 + second_order / sd
    # Added as integers, so that every count can occur beyond the float's last exact integer.
    floor, limit = jnp.floor(mean), jnp.iinfo(jnp.result_type(int)).max
    base, delta = floor.astype(int), jnp.round(mean - floor + offset).astype(int)
    return jnp.where(floor >= float(limit), limit, base + jnp.minimum(delta, limit - base))


def _sample_by_waiting_times(key: jax.Array, trials: jax.Array, p: jax.Array) -> jax.Array:
    """A binomial draw, as the number of geometric waiting times that fit in `trials`."""
    rate = -jnp.log1p(-p)

    def add_waiting_time(state: _State) -> _State:
        iteration, elapsed, successes = state
        noise = random.exponential(random.fold_in(key, iteration), trials.shape, trials.dtype)
        elapsed += jnp.floor(noise / rate) + 1
        return iteration + 1, elapsed, successes + (elapsed <= trials).astype(int)

    start = jnp.zeros((), int), jnp.zeros_like(trials), jnp.zeros(trials.shape, int)
    return jax.lax.while_loop(lambda state: jnp.any(state[1] < trials), add_waiting_time, start)[2]
