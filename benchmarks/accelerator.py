"""Check the default device against the CPU, and time it, in float64 and float32. Needs no peers."""

import argparse
from typing import Any

import jax
import numpy as np
import workloads
from measuring import print_header, print_machine, print_row, time_first_and_repeat
from models import DENSITIES, FACTORS, make_model_and_start

import laplace_jax as lj

TOLERANCES = {"float64": 1e-9, "float32": 1e-3}
PARAMS = {name: density.params for name, density in DENSITIES.items()} | {
    name: {"beta": DENSITIES["logit"].params["beta"]} | dict.fromkeys(by, 0.7)
    for name, by in FACTORS.items()
}


def get_methods(name: str) -> list[Any]:
    if name in FACTORS:
        return [lj.Laplace()]
    key = jax.random.key(0)
    return [lj.Laplace(), lj.Laplace(correction=True), lj.Quadrature(5), lj.Importance(key, 32)]


def time_value_and_gradient(name: str, scale: float, method: Any) -> tuple[np.ndarray, float]:
    """The value and gradient, and the seconds per call, warm-started from parameters 1% away."""
    model, table = make_model_and_start(name)[0], workloads.SIMULATORS[name](0, scale)
    data, params = lj.group(table, FACTORS.get(name, "g")), jax.device_put(PARAMS[name])
    start = lj.marginal(model, jax.tree.map(lambda x: 1.01 * x, params), data).mode
    total = jax.jit(
        jax.value_and_grad(lambda p, d, s: lj.marginal(model, p, d, method, start=s).total)
    )
    result, _, seconds = time_first_and_repeat(lambda: total(params, data, start), repeat_count=9)
    return np.hstack(jax.tree.leaves(result)), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=20, help="20 is a million logit clusters")
    parser.add_argument("--workloads", nargs="+", choices=list(PARAMS), default=list(PARAMS))
    parser.add_argument("--allow-cpu", action="store_true", help="to try the script out")
    options = parser.parse_args()
    if jax.default_backend() == "cpu" and not options.allow_cpu:
        raise SystemExit("JAX sees no accelerator. Set JAX='jax[cuda13]' for ./run.")

    print_machine()
    print_header("Workload", "Precision", "Method", "Gap to the CPU", "ms", text_column_count=3)
    for precision, tolerance in TOLERANCES.items():
        jax.config.update("jax_enable_x64", precision == "float64")
        for name, method in ((n, m) for n in options.workloads for m in get_methods(n)):
            device_result = time_value_and_gradient(name, 0.02, method)[0]
            with jax.default_device(jax.devices("cpu")[0]):
                cpu_result = time_value_and_gradient(name, 0.02, method)[0]
            # The gradient is a sum that nearly cancels, so it is measured against the value too.
            relative_error = np.abs(device_result - cpu_result).max() / abs(cpu_result[0])
            assert relative_error < tolerance, (name, precision, method, device_result, cpu_result)
            seconds = time_value_and_gradient(name, options.scale, method)[1]
            print_row(name, precision, method, f"{relative_error:.0e}", f"{1e3 * seconds:.2f}")


if __name__ == "__main__":
    main()
