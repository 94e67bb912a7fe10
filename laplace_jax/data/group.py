"""Group the rows of a long-format table by cluster, or by several factors."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, overload

import jax
import numpy as np

from laplace_jax.data.columns import (
    Column,
    UnusableColumnError,
    combine_codes,
    read_column,
    read_labels,
    sort_cluster_labels,
)
from laplace_jax.data.factored import Factored, Labels
from laplace_jax.data.grouped import Grouped, HostMetadata, build_grouped
from laplace_jax.data.sources import RawColumn, read_raw_columns
from laplace_jax.data.tiling import plan_tilings
from laplace_jax.linalg.selection import select_format

type _FactorName = str | tuple[str, ...]


@overload
def group(table: object, by: str, cluster_columns: Sequence[str] | str = ()) -> Grouped: ...
@overload
def group(
    table: object, by: list[_FactorName], cluster_columns: Sequence[str] | str = ()
) -> Factored: ...
def group(
    table: object, by: str | list[_FactorName], cluster_columns: Sequence[str] | str = ()
) -> Grouped | Factored:
    """Arrange a table with one row per observation for `marginal`.

    Rows may come in any order, and keep their order within a cluster. Integer columns stay
    integers. Text and categorical columns become codes from 0, listed in `data.categories`.

    Args:
        table: A dict of columns, a NumPy record array, or a pandas or polars DataFrame. A column
            may have trailing dimensions, as a design matrix does.
        by: The column of cluster labels, or a list of nested or crossed factors. In the list,
            `("school", "class")` is the factor "school:class", with a level for each pair.
        cluster_columns: Columns that are constant within each cluster, for the prior to read.
            With several factors, each goes to the priors of those within which it is constant.

    Example:
        >>> import laplace_jax as lj
        >>> data = lj.group({"herd": ["b", "a", "b"], "y": [1, 0, 4]}, by="herd")
        >>> print(data.levels, data.sizes)
        ['a' 'b'] [1 2]
    """
    raw, sources = read_raw_columns(table), _get_label_columns(by)
    constant = [cluster_columns] if isinstance(cluster_columns, str) else list(cluster_columns)
    labelled = [name for names in sources.values() for name in names]
    for name in labelled + constant:
        if name not in raw:
            raise ValueError(f"The table has no column {name!r}. Its columns are {list(raw)}.")
    label_columns = {name: _read_label_column(raw[name], name) for name in dict.fromkeys(labelled)}
    labels = {name: sort_cluster_labels(column, name) for name, column in label_columns.items()}
    columns, unusable = _read_columns(raw, label_columns, constant)
    factors = {
        key: _combine_labels([labels[name] for name in names]) for key, names in sources.items()
    }
    shared = _split_level_columns({name: columns[name] for name in constant}, factors)
    if not isinstance(by, list):
        return _build_grouped(columns, unusable, factors[by], shared[by])

    cell, first_rows = combine_codes(sorted((f.codes for f in factors.values()), key=np.max)[::-1])
    cells = _build_grouped(columns, unusable, _FactorCodes(first_rows, cell), {})
    format = select_format({key: factor.codes[first_rows] for key, factor in factors.items()})
    levels, last = {key: factor.levels for key, factor in factors.items()}, format.pattern.names[-1]
    first_levels = levels[last][
        np.unique(np.asarray(format.pattern.blocks[-1]), return_index=True)[1]
    ]
    names = np.strings.add(f"{last} ", first_levels.astype(str))
    return Factored(cells, format, jax.device_put(shared), Labels(levels, names))


class _FactorCodes(NamedTuple):
    levels: np.ndarray
    codes: np.ndarray


def _get_label_columns(by: str | list[_FactorName]) -> dict[str, tuple[str, ...]]:
    """For each factor, the columns that label it."""
    if isinstance(by, tuple):
        raise TypeError(f"by must name one column, or be a list of factors, not {by!r}.")
    if not isinstance(by, list):
        return {by: (by,)}
    parts = [item if isinstance(item, tuple) else (item,) for item in by]
    if not by or not all(names and all(isinstance(n, str) for n in names) for names in parts):
        raise TypeError(f"Each factor in by must be a column's name or a tuple of them: {by!r}.")
    sources = {":".join(names): names for names in parts}
    if len(sources) < len(parts):
        raise ValueError(f"by names a factor twice: {by!r}.")
    return sources


def _combine_labels(labels: list[tuple[np.ndarray, np.ndarray]]) -> _FactorCodes:
    if len(labels) == 1:
        return _FactorCodes(*labels[0])
    codes, first_rows = combine_codes([codes for _, codes in labels])
    joined, *others = (levels.astype(str)[own[first_rows]] for levels, own in labels)
    for text in others:
        joined = np.strings.add(np.strings.add(joined, ":"), text)
    return _FactorCodes(joined, codes)


def _read_label_column(raw: RawColumn, name: str) -> Column:
    try:
        return read_labels(raw)
    except UnusableColumnError as error:
        raise ValueError(f"Column {name!r} cannot label clusters: {error}.") from None


def _read_columns(
    raw: Mapping[str, RawColumn], labels: Mapping[str, Column], required: Iterable[str]
) -> tuple[dict[str, Column], dict[str, str]]:
    """The columns that have a numeric form, and why the others have none."""
    columns, unusable = {}, {}
    named_by_text = all(isinstance(name, str) for name in labels)
    for name, values in raw.items():
        try:
            if named_by_text and not isinstance(name, str):
                raise UnusableColumnError("its name is not text")
            if name in labels and np.asarray(labels[name].levels).dtype.kind not in "biuf":
                columns[name] = labels[name]
            else:
                columns[name] = read_column(values)
        except UnusableColumnError as error:
            if name in required:
                raise ValueError(f"Cluster column {name!r} cannot be used: {error}.") from None
            unusable[name] = str(error)
    return columns, unusable


def _split_level_columns(
    columns: Mapping[str, Column], factors: Mapping[str, _FactorCodes]
) -> dict[str, dict[str, np.ndarray]]:
    """For each factor, the columns that are constant within its levels, with one entry for each."""
    shared: dict[str, dict[str, np.ndarray]] = {key: {} for key in factors}
    for name, (values, missing, *_) in columns.items():
        conflicts = []
        for key, (levels, codes) in factors.items():
            first_rows = np.unique(codes, return_index=True)[1]
            first = first_rows[codes]
            differs = (values != values[first]).any(axis=tuple(range(1, values.ndim)))
            # Missing values are reported when the model reads them.
            differs &= ~missing & ~missing[first]
            if differs.any():
                row = differs.argmax()
                conflicts.append(
                    f"{key if len(factors) > 1 else 'cluster'} {levels[codes[row]]}: rows "
                    f"{first[row]} and {row} (counting from 0) differ"
                )
            else:
                shared[key][name] = values[first_rows]
        if len(conflicts) == len(factors):
            where = "; nor in ".join(conflicts)
            raise ValueError(f"Cluster column {name!r} is not constant in {where}.")
    return shared


def _build_grouped(
    columns: Mapping[str, Column],
    unusable: dict[str, str],
    factor: _FactorCodes,
    cluster_columns: dict[str, np.ndarray],
) -> Grouped:
    sizes = np.bincount(factor.codes)
    metadata = HostMetadata(
        factor.levels,
        {name: column.levels for name, column in columns.items() if column.levels is not None},
        unusable,
        {
            name: _find_first_rows(column.missing, factor.codes, len(sizes))
            for name, column in columns.items()
            if column.missing.any()
        },
        np.argsort(factor.codes, kind="stable"),
    )
    rows = {name: column.values for name, column in columns.items()}
    return build_grouped(rows, cluster_columns, sizes, plan_tilings(sizes), metadata)


def _find_first_rows(flagged: np.ndarray, cluster: np.ndarray, count: int) -> np.ndarray:
    rows = np.flatnonzero(flagged)
    affected, first = np.unique(cluster[rows], return_index=True)
    result = np.full(count, -1)
    result[affected] = rows[first]
    return result
