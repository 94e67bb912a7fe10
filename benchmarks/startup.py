"""Time a whole process that imports its packages, fits the cbpp model and prints the summary."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import contenders
import numpy as np
from measuring import print_header, print_row

CSV = Path(__file__).parents[1] / "examples/data/cbpp.csv"
FORMULA = "cbind(incidence, size - incidence) ~ factor(period) + (1 | herd)"
PYTHON = """
import sys, pandas, laplace_jax as lj
print(lj.glmm(sys.argv[1], pandas.read_csv(sys.argv[2]), "binomial", method={}))
"""
R = "a <- commandArgs(TRUE); summary(lme4::glmer(as.formula(a[1]), read.csv(a[2]), binomial))"


def time_process(command: list[str], environment: dict[str, str]) -> float:
    start_time = time.perf_counter()
    arguments = [*command, FORMULA, CSV]
    subprocess.run(arguments, env=os.environ | environment, check=True, capture_output=True)
    return time.perf_counter() - start_time


if __name__ == "__main__":
    jobs = {"lme4": (["Rscript", "-e", R], {})} if contenders.has_r_package("lme4") else {}
    with tempfile.TemporaryDirectory() as directory:
        cache = {
            "JAX_COMPILATION_CACHE_DIR": directory,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        for name, method in [("Laplace", "lj.Laplace()"), ("The default", "'auto'")]:
            command = [sys.executable, "-c", PYTHON.format(method)]
            jobs |= {f"{name}, no cache": (command, {}), f"{name}, cached": (command, cache)}
        # Interleaved, so that load affects all jobs equally. The first round fills the cache.
        rounds = [[time_process(*job) for job in jobs.values()] for _ in range(7)]
    times = dict(zip(jobs, np.median(rounds[1:], axis=0), strict=True))
    print_header("Process", "Seconds", "Against lme4")
    for name, seconds in times.items():
        print_row(name, f"{seconds:.2f}", f"{seconds / times.get('lme4', np.nan):.1f}x")
