"""A neural mean function with a random intercept, trained by your own optax loop on minibatches."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import laplace_jax as lj

rng = np.random.default_rng(0)
cluster = np.repeat(np.arange(1000), rng.integers(2, 15, 1000))
x = rng.uniform(-2, 2, len(cluster))
y = rng.poisson(np.exp(1 + np.sin(2 * x) + 0.6 * rng.normal(size=1000)[cluster]))
data = lj.group({"cluster": cluster, "x": x, "y": y}, by="cluster")


def network(p: dict, x: jax.Array) -> jax.Array:
    return jnp.tanh(x * p["in"] + p["bias"]) @ p["out"] + p["level"]


model = lj.Model.from_rows(
    lambda b, p, row: lj.families.Poisson(network(p, row["x"]) + b).log_prob(row["y"]),
    lambda b, p, _: lj.families.Gaussian(0, jnp.exp(p["log_sd"])).log_prob(b),
    latent=0.0,
)
params = {"in": rng.normal(size=16), "bias": rng.normal(size=16), "out": np.zeros(16)}
params |= {"level": np.zeros(()), "log_sd": np.zeros(())}
optimizer = optax.adam(optax.cosine_decay_schedule(0.05, 1000))
state = optimizer.init(params)


@jax.jit
def step(params: dict, state: optax.OptState, batch: lj.Grouped, weights: jax.Array) -> tuple:
    gradient = jax.grad(lambda p: -lj.marginal(model, p, batch, weights=weights).total)(params)
    updates, state = optimizer.update(gradient, state)
    return optax.apply_updates(params, updates), state


for key in jax.random.split(jax.random.key(0), 100):
    for batch, _, weights in data.batches(100, key):
        params, state = step(params, state, batch, weights)

grid = np.linspace(-1.8, 1.8, 50)
error = np.abs(jax.vmap(network, (None, 0))(params, grid) - 1 - np.sin(2 * grid)).max()
print(f"largest error in the log mean {error:.3f}, SD {np.exp(params['log_sd']):.3f} (truly 0.6)")
assert error < 0.15
assert abs(np.exp(params["log_sd"]) - 0.6) < 0.06
