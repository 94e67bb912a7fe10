"""Time the log marginal likelihood with its gradient, beside BlackJAX and TMB.

Each contender runs alone in a fresh process, which isolates its compile time and peak memory.
"""

import argparse
import importlib.util
import os
import resource
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import contenders
import jax
import numpy as np
import workloads
from measuring import get_peak_megabytes, print_header, print_machine, run_in_subprocess
from models import DENSITIES

import laplace_jax as lj

jax.config.update("jax_enable_x64", True)

# BlackJAX does not converge at its default tolerance. That setting is timed as its fastest,
# and the same code is checked when run to convergence.
UNCONVERGED = "BlackJAX, cold, defaults"


class Timing(NamedTuple):
    value: float
    gradient: np.ndarray
    seconds: float
    setup: float
    megabytes: float
    rows: int


def measure_contender(
    name: str, contender: Any, options: argparse.Namespace, reference: Timing | None
) -> Timing:
    density, table = DENSITIES[name], workloads.SIMULATORS[name](options.seed, options.scale)
    # Successive points differ about as much as late steps of an optimiser do.
    base_point = contenders.flatten_params(density.params)
    perturbations = 0.01 * np.random.default_rng(0).normal(size=(options.repeats, len(base_point)))
    run = contender(density, table, np.vstack([base_point, base_point + perturbations]))
    value, gradient, setup = next(run)
    if reference is not None:
        np.testing.assert_allclose(value, reference.value, rtol=1e-6)
        scale = np.sqrt(len(table["g"]))
        np.testing.assert_allclose(gradient, reference.gradient, atol=0.01 * scale)
    seconds = float(np.median(list(run)))
    usage_scope = (
        resource.RUSAGE_CHILDREN if contender.func is contenders.run_tmb else resource.RUSAGE_SELF
    )
    return Timing(value, gradient, seconds, setup, get_peak_megabytes(usage_scope), len(table["g"]))


def find_available_peers(build_directory: Path) -> dict[str, tuple[Any, str]]:
    """Each installed peer, with the label of the laplace_jax entry that is its baseline."""
    peers: dict[str, tuple[Any, str]] = {}
    if importlib.util.find_spec("blackjax"):
        converged = partial(contenders.run_blackjax, ftol=1e-10, maxiter=100, maxls=20)
        peers["BlackJAX, cold, converged"] = converged, "Laplace, cold"
        peers[UNCONVERGED] = partial(contenders.run_blackjax), "Laplace, cold"
    else:
        print("BlackJAX is absent.")
    if contenders.has_r_package("TMB"):
        seconds = contenders.compile_tmb(build_directory)
        print(f"TMB's C++ took {seconds:.0f} s to compile, not counted below.")
        for threads in sorted({1, os.cpu_count() or 1}):
            run = partial(contenders.run_tmb, build_directory=build_directory, threads=threads)
            peers[f"TMB, warm, {threads} thread{'s' * (threads > 1)}"] = run, "Laplace, warm"
    else:
        print("TMB is absent: it needs Rscript with the packages TMB and jsonlite.")
    return peers


def print_timing(name: str, label: str, timing: Timing, baseline: Timing | None = None) -> None:
    ratio = "" if baseline is None else f"{timing.seconds / baseline.seconds:.1f}x"
    per_row = timing.seconds * 1e9 / timing.rows
    print(
        f"| {name} | {label} | {timing.seconds * 1e3:.1f} | {per_row:.0f} "
        f"| {ratio} | {timing.setup:.1f} | {timing.megabytes:.0f} | {timing.value:.3f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(DENSITIES), default=list(DENSITIES))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of clusters")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()

    print_machine()
    with tempfile.TemporaryDirectory() as build_directory:
        peers = {} if options.no_peers else find_available_peers(Path(build_directory))
        columns = "ms", "ns per row", "Our lead", "Set-up, s", "Peak MB", "Value"
        print_header("Workload", "Contender", *columns, text_column_count=2)
        for name in options.workloads:
            nodes = 11 if np.size(DENSITIES[name].latent) == 1 else 5
            entries = {
                "Laplace, cold": (lj.Laplace(), False),
                "Laplace, warm": (lj.Laplace(), True),
                "corrected, warm": (lj.Laplace(correction=True), True),
                f"{nodes} nodes, warm": (lj.Quadrature(nodes), True),
            }
            timings = {}
            for label, (method, warm) in entries.items():
                run = partial(contenders.run_laplace_jax, method=method, warm=warm)
                timings[label] = run_in_subprocess(measure_contender, name, run, options, None)
                print_timing(name, label, timings[label])
            for label, (run, baseline_label) in peers.items():
                reference = None if label == UNCONVERGED else timings[baseline_label]
                timing = run_in_subprocess(measure_contender, name, run, options, reference)
                print_timing(name, label, timing, timings[baseline_label])


if __name__ == "__main__":
    main()
