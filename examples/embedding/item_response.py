"""A two-parameter item-response model, with each person's ability integrated out."""

import jax
import numpy as np

import laplace_jax as lj

jax.config.update("jax_enable_x64", True)


def answers(ability: jax.Array, p: dict) -> lj.families.Family:
    return lj.families.Bernoulli(p["discrimination"] * (ability - p["difficulty"]))


def log_f(ability: jax.Array, p: dict, correct: jax.Array) -> jax.Array:
    return answers(ability, p).log_prob(correct).sum() + lj.families.Gaussian(0, 1).log_prob(
        ability
    )


truth = {"difficulty": np.linspace(-1.5, 1.5, 8), "discrimination": np.linspace(2, 0.7, 8)}
abilities = np.random.default_rng(0).normal(size=(2000, 1))
correct = answers(abilities, truth).sample(jax.random.key(0))

start = {"difficulty": np.zeros(8), "discrimination": lj.positive(np.ones(8))}
fit = lj.fit(lj.Model(log_f, latent=0.0), start, correct)
print(fit.summary())

assert fit.converged
assert fit.accuracy.ok
for name, values in truth.items():
    assert np.all(np.abs(fit.params[name] - values) < 3.5 * fit.stderr[name]), name
