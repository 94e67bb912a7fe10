"""Read a column of a table as numbers, or as codes for its labels."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import jax
import numpy as np

from laplace_jax.aliases import ArrayModule
from laplace_jax.data import labels, sources
from laplace_jax.data.labels import drop_unused_levels, factorise, remap_codes
from laplace_jax.data.numerals import find_first_non_number
from laplace_jax.data.sources import RawColumn, UnusableColumnError


class Column(NamedTuple):
    """One entry per row. Where it is `missing`, `values` holds NaN or the minimum integer."""

    values: np.ndarray
    missing: np.ndarray
    levels: np.ndarray | None = None
    """The labels that `values` are codes for."""
    is_categorical: bool = False
    """Whether the table's dtype declares that the column holds categories."""
    has_declared_order: bool = False
    is_boolean: bool = False
    """Booleans have no missing value, so with one they are stored as 0.0, 1.0 and NaN."""


class UnsupportedDtypeError(UnusableColumnError):
    """A column, such as one of dates, that `read_labels` may still accept."""


def read_column(raw: RawColumn, check_labels: bool = True) -> Column:
    """Numbers as they are; text and categories as codes from 0.

    Args:
        raw: An entry of `read_raw_columns`.
        check_labels: Reject near-duplicate labels, and numbers mixed with text.
    """
    if encoding := sources.encode_dictionary(raw):
        return _decode_dictionary(encoding, check_labels)
    values, missing = sources.read_present_values(raw)
    if values.dtype.kind in "iu":
        values = _convert_to_default_int(values)
    if values.dtype.kind in "bif":
        return Column(_fill_missing(values, missing), missing, is_boolean=values.dtype == bool)
    is_text = values.dtype.kind in "US" or (
        values.dtype == object and any(isinstance(value, str) for value in values.flat)
    )
    if not is_text or values.ndim != 1:
        raise UnsupportedDtypeError("it holds dates or other values that are not numbers or text")
    return _build_column(*_find_distinct(values, missing), check_labels)


def read_labels(raw: RawColumn, check_labels: bool = True) -> Column:
    """Any column, including one of numbers or dates, as codes from 0."""
    if encoding := sources.encode_dictionary(raw):
        return _decode_dictionary(encoding, check_labels)
    values, missing = sources.read_present_values(raw)
    if values.ndim != 1:
        raise UnusableColumnError(f"it must hold one label per row, not {values.shape[1:]}")
    return _build_column(*_find_distinct(values, missing), check_labels)


def sort_cluster_labels(column: Column, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The sorted labels that occur in the result of `read_labels`, and each row's index."""
    assert column.levels is not None
    missing = column.missing.copy()
    if (is_blank := labels.find_blank_labels(column.levels)).any():
        missing[~missing] = is_blank[column.values[~missing]]
    if missing.any():
        raise ValueError(
            f"Column {name!r} has no label in row {missing.argmax()} (counting from 0). "
            "Every row must belong to a cluster: drop or fill it."
        )
    levels, codes = drop_unused_levels(column.levels, column.values.astype(np.int64, copy=False))
    return _sort_levels(levels, codes) if column.has_declared_order else (levels, codes)


def replace_missing_with_nan[Values: (jax.Array, np.ndarray)](
    values: Values, numpy: ArrayModule
) -> Values:
    """A numeric column as floats. In an integer column, the minimum integer means missing."""
    if values.dtype.kind != "i":
        return values * 1.0
    return numpy.where(values == np.iinfo(values.dtype).min, np.nan, values)


def combine_codes(columns: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Codes for the combinations that occur, in sorted order, and the first row of each."""
    codes = columns[0]
    for column in columns[1:]:
        codes = factorise(codes * (column.max() + 1) + column)[1]
    first_rows = np.full(codes.max() + 1, len(codes))
    np.minimum.at(first_rows, codes, np.arange(len(codes)))
    return codes, first_rows


def _decode_dictionary(encoding: sources.DictionaryEncoding, check_labels: bool) -> Column:
    indices, dictionary, is_categorical, has_declared_order = encoding
    entries, missing = sources.read_present_values(dictionary)
    if not (has_declared_order or missing.any()) and set(map(type, entries)) == {str}:
        # The entries are already distinct, so hashing them before the sort would gain nothing.
        levels, entry_codes = factorise(entries.astype(str))
    else:
        levels, entry_codes = _find_distinct(entries, missing, has_declared_order)
    codes = remap_codes(indices, entry_codes)
    if not has_declared_order:
        levels, codes = drop_unused_levels(levels, codes)
    return _build_column(levels, codes, check_labels, is_categorical, has_declared_order)


def _find_distinct(
    values: np.ndarray, missing: np.ndarray, keep_order: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values, and a code for each row, which is -1 where it is `missing`.

    Text and objects, and with `keep_order` all values, are in order of first appearance.
    """
    if values.dtype.kind in "US" and (is_new := values[1:] != values[:-1]).sum() < len(values) // 2:
        # Rows are usually sorted by cluster, so only the first label of each run is hashed.
        levels, codes = _find_distinct(values[np.r_[True, is_new]], np.zeros(0, bool))
        codes = codes[np.r_[0, np.cumsum(is_new)]]
    elif values.dtype.kind in "OUS":
        # Hashing is several times faster than sorting the rows.
        codes_by_entry: dict[object, int] = defaultdict(count().__next__)
        try:
            codes = np.fromiter(map(codes_by_entry.__getitem__, values.tolist()), np.int64)
        except TypeError as error:
            raise UnusableColumnError(f"its values cannot be labels ({error})") from None
        levels = np.fromiter(codes_by_entry, object, len(codes_by_entry))
        if values.dtype != object or all(issubclass(kind, str) for kind in set(map(type, levels))):
            if values.dtype == object and any(level.endswith("\0") for level in levels):
                # NumPy strings drop the NULs that pad a fixed-width field, which may merge labels.
                return _find_distinct(values.astype(str), missing)
            levels = levels.astype(bytes if values.dtype.kind == "S" else str)
    else:
        levels, codes = factorise(values)
        if keep_order:
            order = np.argsort(np.unique(codes, return_index=True)[1])
            levels, codes = levels[order], np.argsort(order)[codes]
    return levels, _fill_missing(codes, missing, -1)


def _build_column(
    levels: np.ndarray,
    codes: np.ndarray,
    check_labels: bool,
    is_categorical: bool = False,
    has_declared_order: bool = False,
) -> Column:
    if levels.dtype.kind in "OUS" and check_labels:
        if not has_declared_order:
            levels, codes = _sort_levels(levels, codes)
        used_levels, used_codes = drop_unused_levels(levels, codes)
        if pair := labels.find_near_duplicates(used_levels, is_categorical):
            raise UnusableColumnError(
                f"it has the labels {_describe_pair(used_levels, used_codes, pair)}, which differ "
                f"only in type, {labels.NEAR_DUPLICATE_CAUSES}. Spell them alike. A categorical "
                "column may keep labels that differ in case, zero padding or a period"
            )
    missing = codes < 0
    present_codes = codes[~missing] if missing.any() else codes
    values = _fill_missing(_convert_to_default_int(present_codes), missing)
    return Column(values, missing, levels, is_categorical, has_declared_order)


def _sort_levels(levels: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    try:
        order = np.argsort(levels, kind="stable")
    except TypeError as error:
        is_text = np.array([isinstance(level, str) for level in levels])
        cause = str(error)
        if is_text.any():
            text = find_first_non_number(levels[is_text]) or levels[is_text][0]
            pair = levels.tolist().index(text), int(is_text.argmin())
            cause = f"it has the text {_describe_pair(levels, codes, pair)}"
        message = f"its values cannot be sorted: {cause}. Give them all one type"
        raise UnusableColumnError(message) from None
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order))
    return levels[order], remap_codes(codes, ranks)


def _describe_pair(levels: np.ndarray, codes: np.ndarray, pair: tuple[int, int]) -> str:
    entries = []
    for code in pair:
        (text,) = labels.format_labels(levels[[code]])
        displayed = ascii(text) if isinstance(levels[code], str | bytes) else text
        entries.append(f"{displayed} in row {(codes == code).argmax()}")
    return f"{entries[0]} and {entries[1]} (counting from 0)"


def _fill_missing(values: np.ndarray, missing: np.ndarray, code: int | None = None) -> np.ndarray:
    """Insert `code`, or by default NaN or the minimum integer, in the rows that are `missing`."""
    if not missing.any():
        return values
    dtype = np.dtype(float) if values.dtype == bool else values.dtype
    fill_value = code or (np.iinfo(values.dtype).min if dtype.kind == "i" else np.nan)
    filled = np.full((len(missing), *values.shape[1:]), fill_value, dtype)
    filled[~missing] = values
    return filled


def _convert_to_default_int(values: np.ndarray) -> np.ndarray:
    """Unsigned or narrow integers would wrap around in a model, or be promoted to float32."""
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(int))
    if values.size and not limits.min <= int(values.min()) <= int(values.max()) <= limits.max:
        raise UnsupportedDtypeError(f"its values do not fit in {limits.dtype}")
    return values.astype(limits.dtype, copy=False)
