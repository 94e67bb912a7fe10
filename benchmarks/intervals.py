"""The coverage of 95% Wald intervals on small binary clusters, by default and by Laplace."""

import argparse
import time
import warnings

import jax
import numpy as np
from jax.scipy.stats import norm
from measuring import print_row
from scipy.special import expit

import laplace_jax as lj

jax.config.update("jax_enable_x64", True)

TRUTH = {"intercept": -0.5, "sd": 2.0, "slope": 1.0}
MODEL = lj.Model.from_rows(
    lambda b, p, row: jax.nn.log_sigmoid(
        row["sign"] * (p["intercept"] + p["slope"] * row["x"] + b)
    ),
    lambda b, p, _: norm.logpdf(b, 0, p["sd"]),
    latent=0.0,
)


def simulate(seed: int, cluster_count: int, cluster_size: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(cluster_count, cluster_size))
    effects = TRUTH["sd"] * rng.normal(size=(cluster_count, 1))
    y = rng.binomial(1, expit(TRUTH["intercept"] + TRUTH["slope"] * x + effects))
    return {"x": x, "sign": 2.0 * y - 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-sets", type=int, default=500)
    parser.add_argument("--clusters", type=int, default=500)
    parser.add_argument("--size", type=int, default=3)
    options = parser.parse_args()
    # A fit that warns still counts: an interval that is NaN does not cover.
    warnings.simplefilter("ignore", lj.FitWarning)
    compilations: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compilations.append(event)
    )

    columns = ["Method", *TRUTH, "Mean sd", "Not converged", "Fits that compiled", "ms per fit"]
    print(f"| {' | '.join(columns)} |")
    print("|---|" + "--:|" * 7)
    start, truth = {"intercept": 0, "sd": lj.positive(1), "slope": 0}, list(TRUTH.values())
    for name, method in [("default", "auto"), ("Laplace", lj.Laplace())]:
        covered, sds, seconds, failed_count, compiling_count = [], [], [], 0, 0
        for seed in range(options.data_sets):
            data, start_time = simulate(seed, options.clusters, options.size), time.perf_counter()
            compilations.clear()
            fit = lj.fit(MODEL, start, data, method)
            table = fit.table()
            seconds.append(time.perf_counter() - start_time)
            covered.append((table["lower"] < truth) & (truth < table["upper"]))
            sds.append(fit.params["sd"])
            failed_count += not fit.converged
            compiling_count += any(
                event.endswith("backend_compile_duration") for event in compilations
            )
        rates = [f"{rate:.1%}" for rate in np.mean(covered, axis=0)]
        mean_sd, milliseconds = f"{np.mean(sds):.2f}", f"{np.median(seconds) * 1e3:.0f}"
        print_row(name, *rates, mean_sd, failed_count, compiling_count, milliseconds)


if __name__ == "__main__":
    main()
