"""Time whole fits, from a table to standard errors, beside other packages.

Each contender runs alone in a fresh process. The first fit includes tracing and compiling.
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import contenders
import jax
import numpy as np
import workloads
from measuring import (
    print_header,
    print_machine,
    print_row,
    run_in_subprocess,
    time_first_and_repeat,
)
from models import DENSITIES, FACTORS, make_model_and_start

import laplace_jax as lj

jax.config.update("jax_enable_x64", True)


class Case(NamedTuple):
    workload: str
    random: str | None
    """The random terms of its formula, if it has one."""
    family: str = "binomial"
    method: Any = lj.Laplace()
    nodes: int = 1
    """The number of quadrature nodes that the peers use."""

    @property
    def formula(self) -> str:
        return f"y ~ x1 + x2 + x3 + x4 + {self.random}"


CASES = {
    "logit": Case("logit", "(1 | g)"),
    "skewed": Case("skewed", "(1 | g)"),
    "logit-11-nodes": Case("logit", "(1 | g)", method=lj.Quadrature(11), nodes=11),
    "logit-default": Case("logit", "(1 | g)", method="auto", nodes=11),
    "slopes": Case("slopes", "(1 + x1 + x2 | g)", "poisson"),
    "pk": Case("pk", None),
    "crossed": Case("crossed", "(1 | g) + (1 | item)"),
    "nested": Case("nested", "(1 | g) + (1 | school)"),
}

Fitter = Callable[[], float]
"""Fits, computes standard errors, and returns the log-likelihood."""


def _check_fit(fit: lj.Fit) -> float:
    assert fit.converged
    assert np.isfinite(fit.table()["stderr"]).all()
    return fit.log_likelihood


def make_lj_fit_fitter(case: Case, table: workloads.Table) -> Fitter:
    (model, start), by = make_model_and_start(case.workload), FACTORS.get(case.workload, "g")
    return lambda: _check_fit(lj.fit(model, start, lj.group(table, by), case.method))


def make_lj_glmm_fitter(case: Case, table: workloads.Table) -> Fitter:
    return lambda: _check_fit(lj.glmm(case.formula, table, case.family, method=case.method))


def make_glmm_fitter(case: Case, table: workloads.Table) -> Fitter:
    import glmm

    return lambda: glmm.fit(table, case.formula, case.family, nagq=case.nodes).loglik


def make_gpboost_fitter(case: Case, table: workloads.Table) -> Fitter:
    import gpboost

    groups = np.column_stack([table[name] for name in FACTORS.get(case.workload, ["g"])])
    x = np.column_stack([np.ones(len(groups)), *(table[f"x{i}"] for i in range(1, 5))])

    def fit() -> float:
        model = gpboost.GPModel(group_data=groups, likelihood="bernoulli_logit")
        model.fit(table["y"], x)
        model.get_coef(std_err=True)
        return -model.get_current_neg_log_likelihood()

    return fit


def time_python_fitter(
    contender: Any, case: Case, options: argparse.Namespace
) -> tuple[float, ...]:
    table = workloads.SIMULATORS[case.workload](options.seed, options.scale)
    repeat_count = 5 if contender in (make_lj_fit_fitter, make_lj_glmm_fitter) else 1
    return time_first_and_repeat(contender(case, table), repeat_count)


def time_peers(case: Case, options: argparse.Namespace) -> dict[str, tuple[float, ...]]:
    """The log-likelihood, and the seconds for a first and a repeat fit, of those installed."""
    table, timings = workloads.SIMULATORS[case.workload](options.seed, options.scale), {}
    if case.random and find_spec("glmm"):
        timings["glmm"] = run_in_subprocess(time_python_fitter, make_glmm_fitter, case, options)
    if case.random and (case.family, case.nodes) == ("binomial", 1) and find_spec("gpboost"):
        timings["GPBoost"] = run_in_subprocess(
            time_python_fitter, make_gpboost_fitter, case, options
        )
    if not case.random and contenders.has_r_package("TMB"):
        start = make_model_and_start(case.workload)[1]
        job = contenders.make_tmb_job(DENSITIES[case.workload], table, start, os.cpu_count() or 1)
        with tempfile.TemporaryDirectory() as build_directory:
            contenders.compile_tmb(Path(build_directory))
            ((seconds, value),) = contenders.run_r("tmb.R", job, Path(build_directory))
        timings["TMB"] = value, seconds, seconds
    for package in options.r_packages if case.random and case.nodes == 1 else ():
        job = {"package": package, "table": table, "formula": case.formula, "family": case.family}
        ((seconds, value),) = contenders.run_r("formula.R", job)
        timings[package] = value, seconds, seconds
    return timings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of clusters")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--r-packages", nargs="+", choices=["lme4", "glmmTMB"], default=[])
    options = parser.parse_args()

    print_machine()
    columns = "First, s", "Repeat, s", "First lead", "Repeat lead", "Log-likelihood"
    print_header("Case", "Contender", *columns, text_column_count=2)
    for name in options.cases:
        case = CASES[name]
        own_fitters = {"`lj.fit`": make_lj_fit_fitter}
        if case.random:
            own_fitters["`lj.glmm`"] = make_lj_glmm_fitter
        timings = {
            label: run_in_subprocess(time_python_fitter, make_fitter, case, options)
            for label, make_fitter in own_fitters.items()
        }
        peers = {} if options.no_peers else time_peers(case, options)
        peer_seconds = min((min(seconds) for _, *seconds in peers.values()), default=None)
        for label, (value, *seconds) in (timings | peers).items():
            speedups = [
                f"{peer_seconds / s:.1f}x" if peer_seconds and label in own_fitters else ""
                for s in seconds
            ]
            print_row(name, label, *(f"{s:.2f}" for s in seconds), *speedups, f"{value:.3f}")


if __name__ == "__main__":
    main()
