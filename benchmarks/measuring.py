"""Process isolation, timing, memory measurement and table output for the benchmarks."""

import multiprocessing
import os
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np


def run_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` in a new process, which isolates its compile time and peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def time_first_and_repeat(
    function: Callable[[], Any], repeat_count: int = 3
) -> tuple[Any, float, float]:
    """The result, the seconds for the first call, and the median for the later ones."""
    seconds = []
    for _ in range(1 + repeat_count):
        # Released first, so that the peak memory is that of one call.
        result = None
        start_time = time.perf_counter()
        result = jax.block_until_ready(function())
        seconds.append(time.perf_counter() - start_time)
    return result, seconds[0], float(np.median(seconds[1:] or seconds))


def get_peak_megabytes(usage_scope: int = resource.RUSAGE_SELF) -> float:
    return resource.getrusage(usage_scope).ru_maxrss / 1024


def print_header(*columns: str, text_column_count: int = 1) -> None:
    """Print a Markdown table header. The first `text_column_count` columns are left-aligned."""
    alignments = "|---" * text_column_count + "|--:" * (len(columns) - text_column_count)
    print(f"\n| {' | '.join(columns)} |\n{alignments}|")


def print_row(*cells: Any) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_machine() -> None:
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} cores")
