"""Properties that grouped data, factored data and stacked arrays all have."""

from collections.abc import Mapping

import jax
import numpy as np

from laplace_jax.aliases import PyTree
from laplace_jax.data.codings import Codings
from laplace_jax.data.factored import Factored
from laplace_jax.data.grouped import Grouped
from laplace_jax.tracing.latents import is_numeric


def get_labels(data: PyTree) -> np.ndarray | None:
    """None for stacked arrays, and for data that has passed through `jit`."""
    if isinstance(data, Grouped) and data.metadata is not None:
        return data.levels
    return data.labels.blocks if isinstance(data, Factored) and data.labels is not None else None


def get_cluster_labels(data: PyTree) -> np.ndarray:
    """The labels, or the indices where there are none."""
    labels = get_labels(data)
    return np.arange(len(get_cluster_sizes(data))) if labels is None else labels


def get_cluster_sizes(data: PyTree) -> np.ndarray:
    """The rows in each cluster. For stacked arrays, their longest second axis bounds that."""
    if isinstance(data, Grouped | Factored):
        return np.asarray(data.sizes)
    leaves = jax.tree.leaves(data)
    return np.full(len(leaves[0]), max((x.shape[1] for x in leaves if x.ndim > 1), default=1))


def get_codings(data: object) -> Codings:
    """The `Coding` of each column of codes. Stacked arrays have none."""
    table = data.cells if isinstance(data, Factored) else data
    return table._codings if isinstance(table, Grouped) else {}


def get_cluster_columns(data: object) -> dict[str, jax.Array]:
    if isinstance(data, Grouped):
        return data.arrays.cluster_columns
    columns = data.items() if isinstance(data, Mapping) else ()
    return {name: column for name, column in columns if getattr(column, "ndim", None) == 1}


def get_stacked_row_count(data: PyTree) -> int:
    return get_axis_length(jax.tree.map(lambda x: x if x.ndim > 1 else None, data), 1, "row")


def get_axis_length(data: PyTree, axis: int, unit: str) -> int:
    """Of stacked arrays, which must all agree in it."""
    advice = "For a table with one row per observation, pass group(table, by=...) instead."
    lengths = {}
    for path, leaf in jax.tree.leaves_with_path(data):
        name = f"data{jax.tree_util.keystr(path)}"
        if not is_numeric(leaf) or np.ndim(leaf) <= axis:
            raise ValueError(
                f"{name} must be a numeric array with axis {axis} for the {unit}. {advice}"
            )
        lengths[name] = leaf.shape[axis]
    if len(set(lengths.values())) != 1 or 0 in lengths.values():
        raise ValueError(
            f"The data needs arrays whose axis {axis} is the {unit}, all of one positive length, "
            f"but the lengths found are {lengths}. {advice}"
        )
    return next(iter(lengths.values()))
