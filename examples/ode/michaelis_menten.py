"""Saturable elimination with repeated doses, and values below the quantification limit."""

import time

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import laplace_jax as lj

jax.config.update("jax_enable_x64", True)

LIMIT = 0.5
TIMES = np.array([0, 1, 4, 8, 11.5, 12, 13, 20, 24, 25, 30, 36, 44, 52])
DOSES = 100.0 * np.isin(TIMES, [0, 12, 24])


def concentrations(b: jax.Array, p: dict, rows: dict) -> jax.Array:
    capacity, volume = p["vmax"] * jnp.exp(b[0]), p["volume"] * jnp.exp(b[1])

    def next_row(level: jax.Array, row: tuple) -> tuple:
        elapsed, dose = row
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, c, _: -capacity / volume * c / (p["km"] + c)),
            diffrax.Tsit5(),
            t0=0.0,
            t1=elapsed,
            dt0=0.5,
            y0=level,
            stepsize_controller=diffrax.PIDController(rtol=1e-9, atol=1e-9),
            adjoint=diffrax.ForwardMode(),
            throw=False,
        )
        return (solution.ys[0] + dose / volume,) * 2

    return jax.lax.scan(next_row, 0.0, (jnp.diff(rows["time"], prepend=0), rows["dose"]))[1]


def responses(b: jax.Array, p: dict, rows: dict) -> lj.families.Family:
    return lj.families.CensoredGaussian(concentrations(b, p, rows), p["sigma"], lower=LIMIT)


def log_f(b: jax.Array, p: dict, rows: dict) -> jax.Array:
    observed = responses(b, p, rows).log_prob(rows["y"]).sum(where=rows["dose"] == 0)
    return observed + lj.families.Gaussian(0, p["sd"]).log_prob(b).sum()


truth = {"km": 4.0, "sd": np.array([0.3, 0.2]), "sigma": 0.3, "vmax": 12.0, "volume": 10.0}
design = {"time": np.tile(TIMES, (60, 1)), "dose": np.tile(DOSES, (60, 1))}
effects = truth["sd"] * np.random.default_rng(0).normal(size=(60, 2))
simulate = jax.jit(jax.vmap(lambda b, rows, key: responses(b, truth, rows).sample(key)))
data = design | {"y": simulate(effects, design, jax.random.split(jax.random.key(0), 60))}
print(f"{np.mean(data['y'] <= LIMIT):.0%} of the values are below the limit.")

start = jax.tree.map(lj.positive, {"km": 1, "sd": np.ones(2), "sigma": 1, "vmax": 5, "volume": 5})
for call in ("first", "repeat"):
    began = time.perf_counter()
    fit = lj.fit(lj.Model(log_f, np.zeros(2)), start, data, method=lj.Laplace())
    print(f"{call} fit: {time.perf_counter() - began:.1f} s")
print(fit.summary())

assert fit.converged
for name, value in truth.items():
    assert np.all(np.abs(fit.params[name] - value) < 3 * fit.stderr[name]), name
    assert np.all(fit.stderr[name] < 0.2 * value), name
