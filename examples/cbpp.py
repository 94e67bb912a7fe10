"""Cattle pleuropneumonia in 15 herds: a binomial mixed model, evaluated by three methods."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import binom, norm

import laplace_jax as lj

jax.config.update("jax_enable_x64", True)

table = np.genfromtxt(Path(__file__).parent / "data/cbpp.csv", delimiter=",", names=True, dtype=int)
data = lj.group({name: table[name] for name in table.dtype.names}, by="herd")


def log_lik(b: jax.Array, params: dict, row: dict) -> jax.Array:
    x = jnp.array([1, row["period"] == 2, row["period"] == 3, row["period"] == 4])
    return binom.logpmf(row["incidence"], row["size"], jax.nn.sigmoid(x @ params["beta"] + b))


def log_prior(b: jax.Array, params: dict, herd: dict) -> jax.Array:
    return norm.logpdf(b, 0, params["sd"])


model = lj.Model.from_rows(log_lik, log_prior, latent=0.0)

# glmmTMB's estimates. They maximise the Laplace value, so its gradient is zero here.
params = {"beta": jnp.array([-1.39853214, -0.99233273, -1.12867208, -1.58031389]), "sd": 0.64226145}


@jax.jit
@jax.value_and_grad
def log_likelihood(params: dict, method: lj.Laplace | lj.Quadrature) -> jax.Array:
    return lj.marginal(model, params, data, method=method).total


methods = {
    "Laplace": lj.Laplace(),
    "corrected Laplace": lj.Laplace(correction=True),
    "quadrature": lj.Quadrature(nodes=25),
}
print(f"{'method':18}{'log-likelihood':>15}   gradient in beta[0..3] and sd")
for name, method in methods.items():
    value, gradient = log_likelihood(params, method)
    slopes = "".join(f"{slope:z10.5f}" for slope in [*gradient["beta"], gradient["sd"]])
    print(f"{name:18}{value:15.6f} {slopes}")
