"""Toenail infection in 294 patients: a logistic mixed model on which Laplace is badly biased."""

import csv
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.scipy.stats import norm

import laplace_jax as lj

jax.config.update("jax_enable_x64", True)

with open(Path(__file__).parent / "data/toenail.csv") as file:
    visits = list(csv.DictReader(file))
table = {
    "patient": [int(visit["id"]) for visit in visits],
    "infected": [visit["outcome"] == "moderate or severe" for visit in visits],
    "terbinafine": [visit["treatment"] == "terbinafine" for visit in visits],
    "months": [float(visit["time"]) for visit in visits],
}


def log_lik(b: jax.Array, p: dict, row: dict) -> jax.Array:
    slope = p["months"] + p["terbinafine:months"] * row["terbinafine"]
    eta = p["intercept"] + p["terbinafine"] * row["terbinafine"] + slope * row["months"] + b
    return jax.nn.log_sigmoid(jnp.where(row["infected"], eta, -eta))


def log_prior(b: jax.Array, p: dict, patient: dict) -> jax.Array:
    return norm.logpdf(b, 0, p["sd"])


model = lj.Model.from_rows(log_lik, log_prior, latent=0.0)
start = {
    "intercept": 0,
    "months": 0,
    "terbinafine": 0,
    "terbinafine:months": 0,
    "sd": lj.positive(1),
}
fit = lj.fit(model, start, lj.group(table, by="patient"))
print(fit.summary())
