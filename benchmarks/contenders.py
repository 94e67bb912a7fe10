"""The log marginal likelihood and its gradient, by laplace_jax and by its peers.

A contender is a generator. It yields the value and gradient at the first parameter vector,
with the set-up time in seconds, and then the seconds for each further vector.
"""

import itertools
import json
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from models import Density
from workloads import Table

import laplace_jax as lj

Contender = Iterator[Any]
PARAMETER_ORDER = ("beta", "log_sd", "extra")


def flatten_params(params: dict[str, Any]) -> np.ndarray:
    return np.concatenate([params[name] for name in PARAMETER_ORDER])


def _unflatten_params(vector: np.ndarray, like: dict[str, Any]) -> dict[str, Any]:
    ends = np.cumsum([len(like[name]) for name in PARAMETER_ORDER])
    return dict(zip(PARAMETER_ORDER, np.split(vector, ends[:-1]), strict=True))


def _run_jax(
    compute_total: Callable[..., Any], data: Any, start: Any, density: Density, points: np.ndarray
) -> Contender:
    """`compute_total(params, data, start)` returns (total, modes). `start=None` is a cold start."""
    start_time = time.perf_counter()
    function = jax.jit(jax.value_and_grad(compute_total, has_aux=True))
    compiled = function.lower(density.params, data, start).compile()
    setup = time.perf_counter() - start_time
    # Fast contenders cycle through `points` until the deadline, which stabilises the median.
    deadline = time.perf_counter() + 4
    for i, point in enumerate(itertools.cycle(points)):
        if i >= len(points) and time.perf_counter() > deadline:
            return
        params = _unflatten_params(point, density.params)
        start_time = time.perf_counter()
        (value, modes), gradient = jax.block_until_ready(compiled(params, data, start))
        seconds = time.perf_counter() - start_time
        if not np.isfinite(value):
            raise RuntimeError(f"The value is {value} at {point}.")
        start = None if start is None else modes
        yield seconds if i else (float(value), flatten_params(gradient), setup)


def run_laplace_jax(
    density: Density, table: Table, points: np.ndarray, method: Any, warm: bool
) -> Contender:
    model = lj.Model.from_rows(density.log_lik, density.log_prior, density.latent)
    data = lj.group(table, by="g")

    def compute_total(params: Any, data: lj.Grouped, start: Any) -> Any:
        result = lj.marginal(model, params, data, method=method, start=start)
        return result.total, result.mode

    start = np.zeros((len(data), *np.shape(density.latent))) if warm else None
    return _run_jax(compute_total, data, start, density, points)


def run_blackjax(density: Density, table: Table, points: np.ndarray, **options: Any) -> Contender:
    """Under vmap, with ragged clusters padded and masked within a factor of two in size."""
    from blackjax.mcmc.laplace_marginal import laplace_marginal_factory

    sizes = np.bincount(table["g"])
    offsets, classes = np.cumsum(sizes) - sizes, np.ceil(np.log2(sizes))
    buckets = []
    for is_in_class in (classes == size_class for size_class in np.unique(classes)):
        row, size = np.arange(sizes[is_in_class].max()), sizes[is_in_class, None]
        index = offsets[is_in_class, None] + np.minimum(row, size - 1)
        buckets.append(({name: column[index] for name, column in table.items()}, row < size))

    def integrate_cluster(params: Any, rows: Any, mask: jax.Array) -> jax.Array:
        def log_joint(b: jax.Array, params: Any) -> jax.Array:
            terms = jax.vmap(density.log_lik, (None, None, 0))(b, params, rows)
            return jnp.where(mask, terms, 0).sum() + density.log_prior(b, params, {})

        laplace = laplace_marginal_factory(log_joint, jnp.asarray(density.latent), **options)
        return laplace(params)[0]

    def compute_total(params: Any, buckets: Any, _: None) -> Any:
        integrate_bucket = jax.vmap(integrate_cluster, (None, 0, 0))
        return sum(integrate_bucket(params, *bucket).sum() for bucket in buckets), None

    return _run_jax(compute_total, jax.device_put(buckets), None, density, points)


def compile_tmb(directory: Path) -> float:
    """Build the C++ model in `directory`, and return the seconds that it took."""
    (directory / "models.cpp").write_bytes((Path(__file__).parent / "r/models.cpp").read_bytes())
    script = 'TMB::compile("models.cpp", flags = "-O2", framework = "TMBad", openmp = TRUE)'
    start_time = time.perf_counter()
    subprocess.run(["Rscript", "-e", script], cwd=directory, check=True, capture_output=True)
    return time.perf_counter() - start_time


def has_r_package(package: str) -> bool:
    command = ["Rscript", "-e", f"library({package}); library(jsonlite)"]
    return (
        bool(shutil.which("Rscript"))
        and not subprocess.run(command, capture_output=True).returncode
    )


def run_r(script: str, job: dict[str, Any], directory: Path | None = None) -> Iterator[np.ndarray]:
    """The lines of numbers that a script in r/ prints for this job."""
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(job, file, default=np.ndarray.tolist)
        file.flush()
        command = ["Rscript", str(Path(__file__).parent / "r" / script), file.name]
        with subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, text=True) as process:
            yield from (np.array(line.split(), float) for line in process.stdout or ())


def make_tmb_job(density: Density, table: Table, params: Any, threads: int) -> dict[str, Any]:
    design = [table[name] for name in (["t"] if "t" in table else ["x1", "x2", "x3", "x4"])]
    return {
        "family": density.tmb_family,
        "y": table["y"],
        "g": table["g"],
        "columns": np.array(design if "t" in table else [np.ones(len(design[0])), *design]),
        "parameters": {name: params[name] for name in PARAMETER_ORDER},
        "threads": threads,
    }


def run_tmb(
    density: Density, table: Table, points: np.ndarray, build_directory: Path, threads: int
) -> Contender:
    """`fn` then `gr`, each inner search starting from the last modes."""
    job = make_tmb_job(density, table, density.params, threads) | {"points": points}
    lines = run_r("tmb.R", job, build_directory)
    setup, value, *gradient = next(lines)
    yield value, np.array(gradient), setup
    yield from (line[0] for line in lines)
