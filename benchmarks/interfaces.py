"""Time the first and a repeat call of each public function, on small and large inputs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import workloads
from measuring import print_header, print_machine, time_first_and_repeat
from models import DENSITIES, make_model_and_start

import laplace_jax as lj

jax.config.update("jax_enable_x64", True)

Calls = dict[str, Callable[[], Any]]


def make_integral_calls(q: int) -> Calls:
    def log_f(x: jax.Array) -> jax.Array:
        return (50 * x - jnp.exp(x)).sum() - x.mean() ** 2

    start = np.zeros(q)
    return {
        "`integrate`": partial(lj.integrate, log_f, start),
        "`integrate`, jitted": partial(jax.jit(partial(lj.integrate, log_f)), start),
        "`expectation`": partial(lj.expectation, jnp.exp, log_f, start),
        "`diagnose`": partial(lj.diagnose, log_f, start),
    }


def make_cluster_calls(scale: float) -> Calls:
    table = workloads.simulate_logit(seed=2, scale=scale)
    model, start = make_model_and_start("logit")
    params, data, fits = DENSITIES["logit"].params, lj.group(table, "g"), []

    def fit_glmm() -> None:
        fits[:] = [lj.glmm("y ~ x1 + x2 + (1 | g)", table, "binomial", method=lj.Laplace())]

    return {
        "`group`": partial(lj.group, table, "g"),
        "`marginal`": partial(lj.marginal, model, params, data),
        "`marginal`, jitted": partial(jax.jit(partial(lj.marginal, model)), params, data),
        "`model.expectation`": partial(model.expectation, lambda b, *_: b, params, data),
        "`model.diagnose`": partial(model.diagnose, params, data),
        "`fit`, by default": partial(lj.fit, model, start, data),
        "`glmm`, by Laplace": fit_glmm,
        "`fit.random_effects`": lambda: fits[0].random_effects(),
        "`fit.profile`": lambda: fits[0].profile("x1"),
        "`fit.predict`": lambda: fits[0].predict(table),
        "`fit.predict`, with errors": lambda: fits[0].predict(table, stderr=True),
        "`fit.simulate`": lambda: fits[0].simulate(),
        "`fit.bootstrap(2)`": lambda: fits[0].bootstrap(2),
    }


def print_timings(sizes: dict[str, Calls]) -> None:
    print_header(
        "Call", *(f"{size}: {when}" for size in sizes for when in ("first, s", "repeat, ms"))
    )
    for name in next(iter(sizes.values())):
        times = [time_first_and_repeat(calls[name])[1:] for calls in sizes.values()]
        cells = " | ".join(f"{first:.2f} | {1e3 * repeat:,.2f}" for first, repeat in times)
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    print_machine()
    print_timings({"q = 1": make_integral_calls(1), "q = 30": make_integral_calls(30)})
    print_timings({"500 rows": make_cluster_calls(0.001), "500,000 rows": make_cluster_calls(1)})
