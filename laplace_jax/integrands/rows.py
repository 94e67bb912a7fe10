"""The rows and the levels of a data set, as a model's functions see them."""

from collections.abc import Callable, Mapping

import jax
import numpy as np

from laplace_jax.aliases import PyTree, UserFunction
from laplace_jax.data.columns import replace_missing_with_nan
from laplace_jax.data.factored import Factored
from laplace_jax.data.grouped import Grouped
from laplace_jax.data.units import get_cluster_columns, get_cluster_sizes, get_stacked_row_count
from laplace_jax.integrands.spec import ModelSpec, RowTerms
from laplace_jax.tracing.cached import compile_function
from laplace_jax.tracing.function import TracedFunction


def split_by_factor(g: PyTree, data: object) -> dict[str | None, UserFunction]:
    """A function of a cluster, keyed by None, or a dict of functions of a level of each factor."""
    if not isinstance(data, Factored):
        if not callable(g):
            raise TypeError(f"g must be a function, not {g!r}.")
        return {None: g}
    if not (isinstance(g, Mapping) and g and all(k in data.blocks and callable(g[k]) for k in g)):
        raise TypeError(
            f"With several factors, g must be a dict from some of {list(data.blocks)} to a "
            f"function g(b, params, level) of one level's latents, not {g!r}."
        )
    return dict(g)


def get_level_columns(model: ModelSpec, data: PyTree, factor: str | None) -> PyTree:
    """The part of the data that has one entry for each cluster, or each level of a factor."""
    if factor is not None:
        return data.level_columns[factor]
    is_whole = not isinstance(data, Grouped) and not isinstance(model.log_f, RowTerms)
    return data if is_whole else get_cluster_columns(data)


def restore_missing(columns: PyTree, data: object) -> PyTree:
    """Columns of `data` on the host, with NaN for missing values."""
    table, columns = data.cells if isinstance(data, Factored) else data, jax.device_get(columns)
    if not isinstance(table, Grouped):
        return columns
    names = table.arrays.incomplete.keys() & columns.keys()
    return columns | {name: replace_missing_with_nan(columns[name], np) for name in names}


def extract_rows(data: PyTree) -> tuple[PyTree, PyTree]:
    """The rows in the table's order, and each one's cluster or dict of levels."""
    if isinstance(data, Factored):
        rows, cell = extract_rows(data.cells)
        return rows, {name: levels[cell] for name, levels in data.cell_levels().items()}
    if isinstance(data, Grouped):
        columns, cluster = data.table()
        return restore_missing(columns, data), cluster
    size = get_stacked_row_count(data)
    rows = jax.tree.map(
        lambda x: np.repeat(x, size) if x.ndim == 1 else np.reshape(x, (-1, *x.shape[2:])), data
    )
    return rows, np.repeat(np.arange(len(get_cluster_sizes(data))), size)


def map_rows(
    function: Callable[..., dict[str, jax.Array]],
    model: ModelSpec,
    latents: object,
    data: object,
) -> dict[str, np.ndarray]:
    """`function(b, row)` for each row, in the table's order, with `latents` given by cluster.

    For a masked model it is `function(b, rows, mask)`, whose results have an axis for the row.
    """
    rows, cluster = extract_rows(data)

    def evaluate(clusters: np.ndarray, *arguments: object) -> dict[str, np.ndarray]:
        b = jax.tree.map(lambda leaf: np.asarray(leaf)[clusters], latents)
        return compile_function(jax.vmap(function), b, *arguments)(b, *arguments)

    if not model.masked:
        return evaluate(cluster, rows)
    sizes, order = get_cluster_sizes(data), np.argsort(cluster, kind="stable")
    constant = get_cluster_columns(data)
    classes, parts, indices = np.ceil(np.log2(sizes) / 2), [], []
    for clusters in (np.flatnonzero(classes == k) for k in np.unique(classes)):
        row, size = np.arange(sizes[clusters].max()), sizes[clusters, None]
        index = order[(np.cumsum(sizes) - sizes)[clusters, None] + np.minimum(row, size - 1)]
        padded = {k: v[index[:, 0] if k in constant else index] for k, v in rows.items()}
        parts.append({k: v[row < size] for k, v in evaluate(clusters, padded, row < size).items()})
        indices.append(index[row < size])
    inverse = np.argsort(np.concatenate(indices))
    return jax.tree.map(lambda *values: np.concatenate(values)[inverse], *parts)


def count_observations(
    model: ModelSpec, data: PyTree, log_f: TracedFunction | None = None
) -> np.ndarray:
    """The rows in each cluster that add a term to the likelihood, or NaN if that is unknown.

    `log_f` is the model as traced on `data`, which tells stacked responses from covariates.
    """
    sizes = get_cluster_sizes(data)
    if not (
        isinstance(data, Grouped | Factored) or isinstance(model.log_f, RowTerms) or model.masked
    ):
        return np.full(len(sizes), _count_stacked_rows(data, log_f))
    if model.response is None or model.response.observed is None:
        return sizes
    rows, cluster = extract_rows(data)
    return np.bincount(cluster[rows[model.response.observed] != 0], minlength=len(sizes))


def _count_stacked_rows(data: object, log_f: TracedFunction | None) -> float:
    """For a whole-cluster function, where a second axis may count rows or covariates."""
    leaves = jax.tree.leaves(data) if log_f is None else log_f.select_inputs(data)
    lengths = {leaf.shape[1] if leaf.ndim > 1 else 1 for leaf in leaves} or {1}
    floats = (leaf for leaf in leaves if jax.dtypes.issubdtype(leaf.dtype, np.floating))
    if any(leaf.ndim > 1 and np.isnan(leaf).any() for leaf in floats):
        # The function masks these entries in a way of its own.
        return np.nan
    if len(lengths) > 1 and log_f is not None:
        # Rows meet the latents one by one, whereas covariates are first reduced to a predictor.
        program, latent_shapes = log_f.program, log_f.latents.shapes
        dependent, _ = program.partition_steps(program.arguments[: len(latent_shapes)])
        axis_lengths = {
            n for step in dependent for t in step.operation.result_types for n in t.shape
        }
        # An axis as long as the latents may hold their coefficients.
        lengths = (lengths & axis_lengths) - {1} - {n for shape in latent_shapes for n in shape}
    return lengths.pop() if len(lengths) == 1 else np.nan
