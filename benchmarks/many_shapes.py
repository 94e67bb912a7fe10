"""Fit data of ever new shapes in one process, and show that its memory stays bounded."""

import argparse
from pathlib import Path

import jax
import numpy as np
from measuring import get_peak_megabytes, print_header, print_machine, print_row

import laplace_jax as lj


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fits", type=int, default=1000)
    fit_count = parser.parse_args().fits
    jax.config.update("jax_enable_x64", True)
    model = lj.Model(lambda b, mean, y: -((y.mean() - mean - b) ** 2) - b**2, 0.0)
    print_machine()
    print_header("Fits", "Memory mappings", "Peak MB", text_column_count=0)
    for count in range(1, fit_count + 1):
        y = np.random.default_rng(count).normal(size=(3, count))
        assert abs(lj.fit(model, 0.0, y).params - y.mean()) < 1e-6
        if count % (fit_count // 10) == 0:
            mapping_count = len(Path("/proc/self/maps").read_bytes().splitlines())
            print_row(count, mapping_count, round(get_peak_megabytes()))


if __name__ == "__main__":
    main()
