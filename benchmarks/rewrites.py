"""Time fits with each hand-tuned rewrite turned off in turn, to show which of them still pay."""

import argparse
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import workloads
from fits import CASES, make_lj_fit_fitter
from measuring import (
    print_header,
    print_machine,
    print_row,
    run_in_subprocess,
    time_first_and_repeat,
)

from laplace_jax.tracing import compilation, scalars

get_compiler_options = compilation.get_compiler_options


def call_function(function: Callable[..., object], *arguments: object) -> object:
    return function(*arguments)


def apply_packed(operation: Callable[..., object], operands: list[object]) -> object:
    return operation(*map(scalars.pack_scalars, operands))


def omit_option(name: str, *arguments: object) -> dict[str, str | int]:
    return {key: x for key, x in get_compiler_options(*arguments).items() if name not in key}


REPLACEMENTS = {
    "nothing": {},
    "barriers": {
        "engine.evaluation.evaluate_with_barriers": call_function,
        "methods.summation.evaluate_with_barriers": call_function,
    },
    "scalar rules": {"tracing.scalars.apply_operation": apply_packed},
    "row sum by a product": {"integrands.row_sum.is_cpu": lambda: False},
    "logaddexp": {"tracing.replay.is_logaddexp": lambda _: False},
    "hoisting": {
        f"{module}.hoist_invariants": lambda function, *_: function
        for module in ["solvers.mode", "methods.nodes"]
    },
} | {
    name: {"tracing.compilation.get_compiler_options": partial(omit_option, name)}
    for name in ["ynn_fusion_type", "codegen_split_count", "scheduler_type"]
}


def time_fit(rewrite: str, case_name: str, seed: int) -> tuple[float, float]:
    for target, replacement in REPLACEMENTS[rewrite].items():
        patch(f"laplace_jax.{target}", replacement).start()
    case = CASES[case_name]
    fitter = make_lj_fit_fitter(case, workloads.SIMULATORS[case.workload](seed, 1))
    return time_first_and_repeat(fitter, 5)[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cases", nargs="+", choices=list(CASES), default=["logit-default", "slopes", "pk"]
    )
    parser.add_argument(
        "--rewrites", nargs="+", choices=list(REPLACEMENTS), default=list(REPLACEMENTS)
    )
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    print_machine()
    print_header("Without", *(f"{name}: first, repeat, s" for name in options.cases))
    for rewrite in options.rewrites:
        timings = [
            run_in_subprocess(time_fit, rewrite, name, options.seed) for name in options.cases
        ]
        print_row(rewrite, *(f"{first:.1f}, {repeat:.2f}" for first, repeat in timings))


if __name__ == "__main__":
    main()
