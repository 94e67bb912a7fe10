"""Identify the factor levels that cause separation. A reference level has no coefficient."""

import numpy as np

from laplace_jax.data.labels import format_labels
from laplace_jax.formulas.responses import Columns
from laplace_jax.formulas.spec import LinearPredictor


def describe_separated_levels(fixed: LinearPredictor, data: Columns, directions: np.ndarray) -> str:
    """`directions` are changes in the coefficients along which the likelihood has no maximum."""
    design, predictor = fixed.design, fixed._replace(offsets=())
    is_affected = np.zeros(len(next(iter(data.values()))), bool)
    for direction in directions.T:
        change = np.abs(predictor.evaluate_row(direction, data))
        is_affected |= change > 0.01 * change.max()
    levels = []
    for variable, labels in design.levels.items():
        main = [j for j, c in enumerate(design.columns) if [v for v, _ in c.parts] == [variable]]
        if labels is None or len(main) < len(labels) - 1 or is_affected.all():
            continue
        # A row's code is the sum of its indicators times their levels' indices.
        indices = np.zeros(len(design.columns))
        indices[main] = [design.columns[j].parts[0][1] for j in main]
        codes = np.rint(predictor.evaluate_row(indices, data)).astype(int)
        is_separated = np.bincount(codes[~is_affected], minlength=len(labels)) == 0
        levels += [f"{variable.text} = {label!r}" for label in format_labels(labels[is_separated])]
    condition = " or ".join(levels)
    return f" The response is at its limit in all rows with {condition}." if levels else ""
