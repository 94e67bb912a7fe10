"""Pictures of diagnoses. They need matplotlib, the `plot` extra."""

from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import matplotlib.figure

type Figure = matplotlib.figure.Figure

_COLUMNS = 4


def import_pyplot() -> ModuleType:
    try:
        import matplotlib.pyplot
    except ImportError as error:
        raise ImportError("Plots need the `plot` extra. Run: pip install matplotlib") from error
    return matplotlib.pyplot


def plot_slices(
    distances: np.ndarray, sds: np.ndarray, heights: np.ndarray, max_count: int
) -> Figure:
    gaussian = np.exp(-(distances**2) / 2)
    shown = np.sort(np.argsort(-np.abs(heights - gaussian).sum(axis=1))[:max_count])
    columns, rows = min(len(shown), _COLUMNS), -(-len(shown) // _COLUMNS)
    figure = import_pyplot().figure(
        figsize=(1.6 + 3 * columns, 0.8 + 2.4 * rows), layout="constrained"
    )
    for index, k in enumerate(shown):
        axes = figure.add_subplot(rows, columns, index + 1)
        axes.fill_between(distances, gaussian, color="0.85", label="Laplace's Gaussian")
        axes.plot(distances, heights[k], label="integrand")
        axes.set_title(f"direction {k + 1}, SD {sds[k]:.3g}", fontsize="medium")
        axes.set_ylim(bottom=0)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False
    )
    figure.supxlabel("standard deviations from the mode", fontsize="medium")
    figure.supylabel("height relative to the mode", fontsize="medium")
    return figure


def plot_errors(
    sizes: np.ndarray,
    errors: np.ndarray,
    reliable: np.ndarray,
    tolerance: float,
    names: Mapping[int, str],
) -> Figure:
    """Absolute error against cluster size, with some clusters named."""
    figure, axes = import_pyplot().subplots(figsize=(6.4, 4.2), layout="constrained")
    failed = np.isnan(errors)
    errors = np.maximum(np.abs(errors), np.finfo(errors.dtype).eps)
    for chosen, label, colour in [(reliable, "reliable", "C0"), (~reliable, "not reliable", "C3")]:
        axes.loglog(sizes[chosen], errors[chosen], ".", color=colour, alpha=0.6, label=label)
    axes.axhline(tolerance, color="0.4", linestyle="--", linewidth=1, label="tolerance")
    for rank, (k, name) in enumerate(item for item in names.items() if not failed[item[0]]):
        axes.annotate(
            name,
            (sizes[k], errors[k]),
            (24, -11 * rank),
            textcoords="offset points",
            fontsize="small",
            arrowprops={"arrowstyle": "-", "color": "0.6"},
            parse_math=False,
        )
    axes.set(xlabel="rows in the cluster", ylabel="absolute error in the log integral")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("{x:g}" if sizes.max() < 20 * sizes.min() else "")
    if failed.any():
        axes.set_title(f"{failed.sum()} failed clusters are not shown", fontsize="medium")
    axes.legend(frameon=False)
    return figure
