"""Theophylline by an ODE: the same fit as the closed form, with goodness-of-fit diagnostics."""

import time
from pathlib import Path

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import laplace_jax as lj

jax.config.update("jax_enable_x64", True)

table = pd.read_csv(Path(__file__).parents[1] / "data/theoph.csv")
data = lj.group(table, by="Subject", cluster_columns=["Dose"])


def rates(b: jax.Array, p: dict) -> jax.Array:
    """Elimination, absorption and clearance. The last two vary between subjects."""
    return jnp.exp(p["log_rates"] + jnp.append(0.0, b))


def closed_form(b: jax.Array, p: dict, row: dict) -> tuple:
    ke, ka, clearance = rates(b, p)
    curve = jnp.exp(-ke * row["Time"]) - jnp.exp(-ka * row["Time"])
    return row["Dose"] * ke * ka / (clearance * (ka - ke)) * curve, p["sigma"] ** 2


def by_ode(b: jax.Array, p: dict, rows: dict, mask: jax.Array) -> tuple:
    ke, ka, clearance = rates(b, p)
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, y, _: jnp.array([-ka * y[0], ka * y[0] - ke * y[1]])),
        diffrax.Tsit5(),
        t0=0.0,
        t1=rows["Time"][-1],
        dt0=0.01,
        y0=jnp.array([rows["Dose"], 0.0]),
        saveat=diffrax.SaveAt(ts=rows["Time"]),
        stepsize_controller=diffrax.PIDController(rtol=1e-9, atol=1e-9),
        adjoint=diffrax.ForwardMode(),
        throw=False,  # A failed solve is then a step for the search to shorten.
    )
    return solution.ys[:, 1] * ke / clearance, p["sigma"] ** 2


def omega(p: dict, subject: dict) -> jax.Array:
    return p["sd"] ** 2


start = {
    "log_rates": np.array([-2.0, 0.0, -3.0]),
    "sd": lj.positive([1, 1]),
    "sigma": lj.positive(1),
}
fits = []
for predict in (closed_form, by_ode):
    model = lj.Model.from_predictions(
        predict, omega, np.zeros(2), "conc", whole_cluster=predict is by_ode
    )
    for call in ("first", "repeat"):
        began = time.perf_counter()
        fit = lj.fit(model, start, data, method=lj.Laplace())
        print(f"{predict.__name__}, {call} fit: {time.perf_counter() - began:.2f} s")
    fits.append(fit)
print(fit.summary())
print("Shrinkage:", lj.goodness_of_fit(fit).shrinkage)

# TMB's Laplace fit of the closed form.
for fit in fits:
    np.testing.assert_allclose(fit.log_likelihood, -177.870206, rtol=0, atol=1e-5)
    np.testing.assert_allclose(fit.params["log_rates"], [-2.458882, 0.479061, -3.226680], atol=5e-5)
    np.testing.assert_allclose(fit.stderr["log_rates"], [0.051160, 0.197584, 0.059439], rtol=1e-3)
