"""Plots of a fit. They need matplotlib, the `plot` extra."""

import numpy as np

from laplace_jax.diagnostics.plots import Figure, import_pyplot

_MAX_LABELS = 40


def plot_caterpillar(
    levels: np.ndarray, names: list[str], modes: np.ndarray, half_widths: np.ndarray
) -> Figure:
    """One panel for each latent, with the clusters in the order of the first."""
    order, ranks = np.argsort(modes[:, 0]), np.arange(len(levels))
    has_labels = len(levels) <= _MAX_LABELS
    size = 1.5 + 3.2 * len(names), (max(3, 1 + 0.19 * len(levels)) if has_labels else 5)
    figure, panels = import_pyplot().subplots(
        1, len(names), sharey=True, squeeze=False, figsize=size, layout="constrained"
    )
    for k, (axes, name) in enumerate(zip(panels[0], names, strict=True)):
        mode, half = modes[order, k], half_widths[order, k]
        axes.hlines(ranks, mode - half, mode + half, color="0.7", linewidth=1)
        axes.plot(mode, ranks, ".")
        axes.set_xlabel(name, parse_math=False)
    if has_labels:
        panels[0, 0].set_yticks(ranks, list(map(str, levels[order])), parse_math=False)
    panels[0, 0].set_ylabel("cluster" if has_labels else "rank of the cluster")
    return figure
