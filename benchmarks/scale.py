"""How time and memory grow with the rows, the latents per cluster and the parameters."""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import workloads
from jax.scipy.stats import norm
from measuring import (
    get_peak_megabytes,
    print_header,
    print_machine,
    print_row,
    run_in_subprocess,
    time_first_and_repeat,
)
from models import FACTORS, make_model_and_start

import laplace_jax as lj

jax.config.update("jax_enable_x64", True)


def time_fit(model: lj.Model, start: Any, table: workloads.Table, by: Any) -> list[str]:
    fit, first, repeat = time_first_and_repeat(
        lambda: lj.fit(model, start, lj.group(table, by), lj.Laplace()), repeat_count=1
    )
    assert fit.converged
    data_megabytes = sum(column.nbytes for column in table.values()) / 2**20
    per_row = repeat * 1e9 / len(table["g"])
    columns = fit.evaluations, per_row, data_megabytes, get_peak_megabytes()
    return [
        f"{len(table['g']):,}",
        f"{first:.1f}",
        f"{repeat:.2f}",
        *(f"{x:,.0f}" for x in columns),
    ]


def time_scaled_rows(name: str, scale: int) -> list[str]:
    table = workloads.SIMULATORS[name](seed=3, scale=scale)
    return time_fit(*make_model_and_start(name), table, FACTORS.get(name, "g"))


def time_crossed_levels(person_count: int, item_count: int) -> list[str]:
    rng = np.random.default_rng(3)
    table = {f"x{i}": rng.normal(size=100_000) for i in range(1, 5)}
    g, item = (rng.integers(count, size=100_000) for count in (person_count, item_count))
    eta = (
        table["x1"] / 2 + rng.normal(size=person_count)[g] + 0.7 * rng.normal(size=item_count)[item]
    )
    table |= {"g": g, "item": item, "y": 1 * (rng.logistic(size=len(g)) < eta)}
    return time_fit(*make_model_and_start("crossed"), table, FACTORS["crossed"])


def time_dimensions(latent_count: int, parameter_count: int) -> list[str]:
    """Poisson rows with design matrices for both kinds of effect."""
    rng, size = np.random.default_rng(3), max(10, 2 * latent_count)
    g = np.arange(20_000) // size
    x, z = (rng.normal(size=(len(g), n)) / n**0.5 for n in (parameter_count - 1, latent_count))
    b = 0.5 * rng.normal(size=(g[-1] + 1, latent_count))
    y = rng.poisson(np.exp(x @ rng.normal(0, 0.5, parameter_count - 1) + (z * b[g]).sum(axis=1)))
    model = lj.Model.from_rows(
        lambda b, p, row: lj.families.Poisson(row["x"] @ p["beta"] + row["z"] @ b).log_prob(
            row["y"]
        ),
        lambda b, p, _: norm.logpdf(b, 0, p["sd"]).sum(),
        jnp.zeros(latent_count),
    )
    start = {"beta": np.zeros(parameter_count - 1), "sd": lj.positive(1.0)}
    return time_fit(model, start, {"g": g, "x": x, "z": z, "y": y}, "g")


SWEEPS = {
    "rows": [
        (f"{name}, {scale}x", time_scaled_rows, name, scale)
        for name in ("logit", "slopes", "pk", "nested")
        for scale in (1, 10, 20)
    ],
    "levels": [("3,000 crossed with 1,200", time_crossed_levels, 3000, 1200)],
    "latents": [(f"{q} latents", time_dimensions, q, 5) for q in (1, 4, 5, 16, 17, 50, 200)],
    "parameters": [(f"{p} parameters", time_dimensions, 1, p) for p in (17, 64, 65, 250, 1000)],
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", nargs="+", choices=list(SWEEPS), default=list(SWEEPS))
    sweeps = parser.parse_args().sweeps
    print_machine()
    sizes = "ns per row", "Data MB", "Peak MB"
    print_header("Laplace fit", "Rows", "First, s", "Repeat, s", "Evaluations", *sizes)
    for label, *job in (job for sweep in sweeps for job in SWEEPS[sweep]):
        print_row(label, *run_in_subprocess(*job))
