"""Trace a model on the shapes of clustered data, and check that the two match."""

import operator
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from laplace_jax.aliases import PyTree, UserFunction
from laplace_jax.data.columns import replace_missing_with_nan
from laplace_jax.data.grouped import Grouped
from laplace_jax.data.units import get_axis_length, get_cluster_columns, get_stacked_row_count
from laplace_jax.integrands.checks.codes import check_traced_codes
from laplace_jax.integrands.checks.text import reject_label_comparisons
from laplace_jax.integrands.layouts import (
    GroupedClusters,
    GroupedRows,
    Layout,
    StackedClusters,
    StackedRows,
)
from laplace_jax.integrands.spec import ModelSpec, RowTerms
from laplace_jax.tracing.capture import trace_function
from laplace_jax.tracing.device import get_working_set_size
from laplace_jax.tracing.function import TracedFunction
from laplace_jax.tracing.latents import LatentSpec


class TracedClusters(NamedTuple):
    layout: Layout
    cluster_count: int
    columns: set[str]
    """Those that the model reads."""
    is_incomplete: jax.Array | None = None


def trace_clusters(
    model: ModelSpec, params: PyTree, data: PyTree, spec: LatentSpec
) -> TracedClusters:
    if isinstance(model.log_f, RowTerms) and isinstance(model.log_f.log_prior, Mapping):
        raise ValueError(
            f"The model has priors for the factors {list(model.log_f.log_prior)}, so its data "
            "must come from group(table, by=[...]), with a list of those factors."
        )
    return (_trace_grouped if isinstance(data, Grouped) else _trace_stacked)(
        model, params, data, spec
    )


def get_element_types(tree: PyTree, ndim: int) -> PyTree:
    """The shapes and dtypes that remain without the leading `ndim` axes."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[ndim:], jnp.result_type(x)), tree)


def guard_columns(function: UserFunction, name: str, data: Grouped) -> UserFunction:
    """Wrap `function(b, params, columns, ...)`, to explain a missing column and check labels."""

    def call(
        b: PyTree, params: PyTree, columns: Mapping[str, jax.Array], *mask: jax.Array
    ) -> PyTree:
        try:
            with reject_label_comparisons(columns, data._codings):
                return function(b, params, columns, *mask)
        except KeyError as error:
            key = error.args[0] if error.args else None
            if data.metadata is not None and key in data.metadata.unusable:
                error.add_note(
                    f"Column {key!r} cannot reach the model: {data.metadata.unusable[key]}."
                )
            elif key not in columns and key in data.arrays.buckets[0].rows:
                error.add_note(
                    f"For {name} to read {key!r}, list it in group(..., cluster_columns=...). It "
                    f"has {list(columns)}, the cluster_columns that are constant within its levels."
                )
            elif key not in columns:
                error.add_note(
                    f"{key!r} is not in params, or not among the columns {list(columns)}."
                )
            raise

    return call


def check_read_columns(function: TracedFunction, names: Collection[str], data: Grouped) -> set[str]:
    """The columns that a function reads, among `names`, which come first in its data."""
    check_traced_codes(function, names, data._codings)
    read = {
        name for name, is_read in zip(sorted(names), function.read_mask, strict=False) if is_read
    }
    if (narrowed := read & data.arrays.narrowed_columns) and jax.enable_x64.value:
        raise ValueError(
            f"The data was grouped while x64 was off, so the columns {sorted(narrowed)} have only "
            '32 bits. Call group again, after jax.config.update("jax_enable_x64", True).'
        )
    return read


def find_incomplete_clusters(data: Grouped, columns: set[str]) -> jax.Array | None:
    """Refuse a missing value in these columns. Under jit its row is unknown: mark its cluster."""
    names = sorted(columns & set(data.arrays.incomplete))
    if data.metadata is None:
        return (
            reduce(operator.or_, map(data.arrays.incomplete.__getitem__, names)) if names else None
        )
    for name in names:
        rows = data.metadata.missing_rows[name]
        _refuse_missing_rows(name, rows[rows >= 0])
    return None


def _refuse_missing_rows(column: str, rows: np.ndarray) -> None:
    if rows.size:
        raise ValueError(
            f"The model reads column {column!r}, which has a missing value in row {rows.min()} "
            "(counting from 0). Drop or fill the incomplete rows."
        )


def _trace_grouped(
    model: ModelSpec, params: PyTree, data: Grouped, spec: LatentSpec
) -> TracedClusters:
    arrays, read = data.arrays, set[str]()
    row = get_element_types(arrays.buckets[0].rows, 3)
    cluster = get_element_types(arrays.cluster_columns, 1)

    def trace(function: UserFunction, name: str, *inputs: PyTree) -> TracedFunction:
        guarded = guard_columns(function, name, data)
        traced = trace_function(
            lambda b, params, inputs: guarded(b, params, *inputs[: 1 + model.masked]),
            name,
            spec,
            params,
            inputs,
        )
        read.update(check_read_columns(traced, inputs[0], data))
        return traced

    layout: Layout
    if isinstance(model.log_f, RowTerms):
        assert callable(model.log_f.log_prior)
        log_lik = trace(model.log_f.log_lik, "log_lik", row)
        log_prior = trace(model.log_f.log_prior, "log_prior", cluster)
        buckets = [replace(x, rows=log_lik.select_inputs(x.rows)) for x in arrays.buckets]
        layout = GroupedRows(
            log_lik, log_prior, buckets, log_prior.select_inputs(arrays.cluster_columns)
        )
    else:
        lengths, functions = _choose_lengths(data, model.masked), []
        for length, _ in lengths:
            rows = {
                name: jax.ShapeDtypeStruct((length, *x.shape), x.dtype) for name, x in row.items()
            }
            functions.append(
                trace(model.log_f, "log_f", rows | cluster, jax.ShapeDtypeStruct((length,), bool))
            )
        layout = GroupedClusters(
            functions,
            arrays.buckets,
            arrays.cluster_columns,
            arrays.sizes,
            arrays.addresses,
            lengths,
        )
    if model.response is not None and model.response.observed is not None:
        column, observed = model.response.column, model.response.observed
        read.discard(column)
        # Under jit the response is NaN there, which fails the cluster.
        if data.metadata is not None and column in arrays.incomplete:
            table, _ = data.table()
            is_missing = np.isnan(replace_missing_with_nan(table[column], np))
            _refuse_missing_rows(column, np.flatnonzero(is_missing & (table[observed] != 0)))
    return TracedClusters(layout, len(data), read, find_incomplete_clusters(data, read))


def _choose_lengths(data: Grouped, is_masked: bool) -> tuple[tuple[int, int], ...]:
    """The column lengths that a whole-cluster function sees, with their cluster counts."""
    if not is_masked:
        if not data.arrays.exact_sizes:
            raise ValueError(
                "Minibatches of unequal clusters are padded, which this model cannot ignore. "
                "Use Model.from_rows, or Model(..., masked=True)."
            )
        return data.arrays.size_counts
    merged: list[tuple[int, int]] = []
    row_count, slack = 0, 4 * get_working_set_size()
    for size, count in reversed(data.arrays.size_counts):
        row_count += size * count
        # Padding may double the rows, and a little more is cheaper than another compilation.
        if merged and merged[-1][0] * (merged[-1][1] + count) <= 2 * row_count + slack:
            merged[-1] = merged[-1][0], merged[-1][1] + count
        else:
            merged.append((size, count))
            row_count = size * count
    return tuple(reversed(merged))


def _trace_stacked(
    model: ModelSpec, params: PyTree, data: PyTree, spec: LatentSpec
) -> TracedClusters:
    count, read = get_axis_length(data, 0, "cluster"), set[str]()

    def trace(function: UserFunction, name: str, inputs: PyTree, ndim: int) -> TracedFunction:
        traced = trace_function(function, name, spec, params, get_element_types(inputs, ndim))
        paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(inputs)]
        read.update(traced.select_inputs(paths))
        return traced

    if not isinstance(terms := model.log_f, RowTerms):
        masks = [np.ones(get_stacked_row_count(data), bool)] if model.masked else []
        log_f = trace(
            lambda *arguments: terms(*arguments, *map(jnp.asarray, masks)), "log_f", data, 1
        )
        return TracedClusters(StackedClusters(log_f, log_f.select_inputs(data), count), count, read)
    assert callable(terms.log_prior)
    columns, row_count, rows = get_cluster_columns(data), get_stacked_row_count(data), data
    if columns:
        rows = dict(data) | {
            k: jnp.repeat(v[:, None], row_count, axis=1) for k, v in columns.items()
        }
    log_lik = trace(terms.log_lik, "log_lik", rows, 2)
    log_prior = trace(terms.log_prior, "log_prior", columns, 1)
    inputs = log_lik.select_inputs(rows), log_prior.select_inputs(columns)
    return TracedClusters(StackedRows(log_lik, log_prior, *inputs, (count, row_count)), count, read)
