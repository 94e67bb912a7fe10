"""NUTS on the parameters with the latents integrated out, against NUTS on the full joint."""

from collections.abc import Callable

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import laplace_jax as lj

jax.config.update("jax_enable_x64", True)

rng = np.random.default_rng(0)
counts = rng.poisson(np.exp(0.5 + 0.7 * rng.normal(size=(30, 1))), size=(30, 4))


def log_f(u: jax.Array, theta: jax.Array, y: jax.Array) -> jax.Array:
    """theta holds the mean and the log SD."""
    return lj.families.Poisson(theta[0] + jnp.exp(theta[1]) * u).log_prob(y).sum() + norm.logpdf(u)


def integrated(theta: jax.Array) -> jax.Array:
    result = lj.marginal(lj.Model(log_f, latent=0.0), theta, counts, method=lj.Quadrature(9))
    return result.total + norm.logpdf(theta).sum()


def joint(everything: jax.Array) -> jax.Array:
    theta, latents = everything[:2], everything[2:]
    return jax.vmap(log_f, (0, None, 0))(latents, theta, counts).sum() + norm.logpdf(theta).sum()


def sample(log_density: Callable, size: int, draws: int) -> np.ndarray:
    warm_up, run = jax.random.split(jax.random.key(size))
    adaptation = blackjax.window_adaptation(blackjax.nuts, log_density)
    (state, tuned), _ = adaptation.run(warm_up, jnp.zeros(size), num_steps=500)
    kernel = blackjax.nuts(log_density, **tuned)

    def step(state: blackjax.mcmc.hmc.HMCState, key: jax.Array) -> tuple:
        state, _ = kernel.step(key, state)
        return state, state.position[:2]

    return np.asarray(jax.lax.scan(step, state, jax.random.split(run, draws))[1])


ours, full = sample(integrated, 2, 5000), sample(joint, 32, 20_000)
for name, draws in [("integrated", ours), ("full joint", full)]:
    print(f"{name}: means {draws.mean(axis=0).round(3)}, SDs {draws.std(axis=0).round(3)}")
np.testing.assert_allclose((ours.mean(axis=0) - full.mean(axis=0)) / full.std(axis=0), 0, atol=0.1)
np.testing.assert_allclose(ours.std(axis=0), full.std(axis=0), rtol=0.08)
