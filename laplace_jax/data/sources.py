"""Get the columns of NumPy, pandas, polars and Arrow tables as NumPy arrays."""

import contextlib
import datetime
import decimal
import numbers
from collections.abc import Mapping
from itertools import product
from typing import Any, NamedTuple

import jax
import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import get_pandas, get_pyarrow

type RawColumn = nw.Series[Any] | np.ndarray


class UnusableColumnError(ValueError):
    """A column with no numeric form. It is only a problem if the model reads it."""


class DictionaryEncoding(NamedTuple):
    """A column as indices into a dictionary, in which values may repeat or be missing."""

    indices: np.ndarray
    """-1 in a null row."""
    dictionary: RawColumn
    is_categorical: bool
    has_declared_order: bool


def read_raw_columns(table: object) -> dict[str, RawColumn]:
    """Each column as a narwhals series or a NumPy array, all of one positive length."""
    if isinstance(table, np.ndarray) and table.dtype.names:
        table = {name: table[name] for name in table.dtype.names}
    if isinstance(table, Mapping):
        columns = {name: _convert_to_raw_column(name, values) for name, values in table.items()}
    else:
        frame = nw.from_native(table, eager_only=True, pass_through=True)
        if not isinstance(frame, nw.DataFrame):
            raise TypeError(
                "The table must be a dict of columns, or a pandas or polars DataFrame (collect a "
                f"lazy one first), not a {type(table).__name__}. Check the order of the arguments."
            )
        columns = dict(frame.to_dict())
    lengths = {name: len(values) for name, values in columns.items()}
    if not any(lengths.values()):
        raise ValueError(f"The table has no rows. Its columns are {list(columns)}.")
    shortest, longest = (select(lengths, key=lengths.__getitem__) for select in (min, max))
    if lengths[shortest] != lengths[longest]:
        raise ValueError(
            f"Column {shortest!r} has {lengths[shortest]} rows but column {longest!r} has "
            f"{lengths[longest]}. All columns must have the same length."
        )
    if isinstance(table, Mapping):
        require_equal_indexes({f"column {name!r}": values for name, values in table.items()})
    return columns


def require_equal_indexes(objects: Mapping[str, object]) -> None:
    """Rows are matched by position, so the pandas objects among these must share an index."""
    pandas = get_pandas()
    if pandas is None:
        return
    types = pandas.Series, pandas.DataFrame
    indexes = [(name, value.index) for name, value in objects.items() if isinstance(value, types)]
    for (first_description, first_index), (description, index) in product(indexes[:1], indexes[1:]):
        if not index.equals(first_index):
            raise ValueError(
                f"The pandas index of {description} differs from that of {first_description}, in "
                "its labels or their order. Align the rows with .reindex(), or pass .to_numpy() "
                "to match them by position."
            )


def _convert_to_raw_column(name: str, values: object) -> RawColumn:
    pandas, pyarrow = get_pandas(), get_pyarrow()
    if pandas and isinstance(values, pandas.api.extensions.ExtensionArray | pandas.Index):
        values = pandas.Series(values)
    elif pyarrow and isinstance(values, pyarrow.Array):
        values = pyarrow.chunked_array([values])
    series = nw.from_native(values, series_only=True, pass_through=True)
    if isinstance(series, nw.Series):
        return series
    # As objects, a NaN among strings stays a NaN and does not become the text "nan".
    array = np.array(values, object) if isinstance(values, list | tuple) else np.asanyarray(values)
    if array.ndim == 0:
        raise ValueError(f"Column {name!r} is a single value, but it needs one for each row.")
    return array


def encode_dictionary(raw: RawColumn) -> DictionaryEncoding | None:
    """A series of text or categories, encoded by its own library, or None for any other column."""
    if not isinstance(raw, nw.Series):
        return None
    native = raw.to_native()
    is_categorical = isinstance(raw.dtype, nw.Enum | nw.Categorical)
    if not is_categorical and raw.dtype != nw.String:
        return None
    if raw.implementation.is_polars():
        # A polars Categorical lists its values in order of appearance, so it has no order.
        has_order = isinstance(raw.dtype, nw.Enum)
        if not has_order:
            text = raw.cast(nw.String)
            native = text.cast(nw.Enum(text.drop_nulls().unique().to_list())).to_native()
        indices = native.to_physical().cast(int).fill_null(-1).to_numpy()
        dictionary = np.array(native.dtype.categories.to_list(), object)
        return DictionaryEncoding(indices, dictionary, is_categorical, has_order)
    if raw.implementation.is_pyarrow():
        return _encode_arrow(native if is_categorical else native.combine_chunks(), is_categorical)
    if not is_categorical:
        try:
            indices, dictionary = native.factorize()
        except TypeError:
            # An object column counts as text by its first rows, but may hold lists after them.
            return None
        return DictionaryEncoding(indices, np.asarray(dictionary, object), False, False)
    if hasattr(native.dtype, "pyarrow_dtype"):
        return _encode_arrow(native.array.__arrow_array__(), True)
    categories = _convert_to_raw_column("categories", native.cat.categories)
    return DictionaryEncoding(native.cat.codes.to_numpy(), categories, True, True)


def _encode_arrow(array: Any, is_categorical: bool) -> DictionaryEncoding:
    """Each chunk of a dictionary column has a dictionary of its own. They are concatenated."""
    chunks = array.chunks if is_categorical else [array.dictionary_encode()]
    indices, offset = [], 0
    for chunk in chunks:
        chunk_indices = chunk.indices.cast("int64").fill_null(-1).to_numpy()
        indices.append(np.where(chunk_indices < 0, -1, chunk_indices + offset))
        offset += len(chunk.dictionary)
    dictionary = get_pyarrow().chunked_array([chunk.dictionary for chunk in chunks])
    entries = _convert_to_raw_column("dictionary", dictionary)
    has_order = is_categorical and array.type.ordered
    return DictionaryEncoding(np.concatenate(indices), entries, is_categorical, has_order)


def read_present_values(raw: RawColumn) -> tuple[np.ndarray, np.ndarray]:
    """The values of the rows that have one, in the most specific dtype, and a mask of the rest.

    Text that is not in a NumPy string array is returned as objects.
    """
    if isinstance(raw, nw.Series):
        values, missing = _convert_series(raw)
    else:
        mask = np.zeros(len(raw), bool) if raw.dtype.names else np.ma.getmaskarray(raw)
        missing = _any_in_row(mask)
        values = np.asarray(raw)[~missing] if missing.any() else np.asarray(raw)

    def drop_rows(is_missing: np.ndarray) -> np.ndarray:
        missing[~missing] = is_missing
        return values[~is_missing] if is_missing.any() else values

    if values.dtype.kind in "OT":
        values = values.astype(object, copy=False)
        if set(map(type, values.flat)) != {str}:
            is_missing = np.fromiter(map(_is_missing, values.flat), bool, values.size)
            values = _narrow_dtype(drop_rows(_any_in_row(is_missing.reshape(values.shape))))
    # Polars does not count NaN as null.
    if values.dtype.kind in "fMm":
        values = drop_rows(_any_in_row(np.isnan(values)))
    if values.dtype == np.longdouble:
        with np.errstate(over="ignore"):
            values = values.astype(np.float64)
    return values, missing


def _convert_series(series: nw.Series[Any]) -> tuple[np.ndarray, np.ndarray]:
    try:
        null = series.is_null()
        missing = np.array(null.to_numpy(), bool)
        present = series.filter(~null) if missing.any() else series
        # NumPy has no dtype for 128-bit integers, and polars panics when asked for them.
        if isinstance(series.dtype, nw.Int128 | nw.UInt128):
            return np.array(present.to_list(), object), missing
        return np.asarray(present.to_numpy()), missing
    except (ValueError, NotImplementedError, OverflowError) as error:
        raise UnusableColumnError(f"it cannot be converted to NumPy ({error})") from error


def _any_in_row(flags: np.ndarray) -> np.ndarray:
    return np.array(flags.any(axis=tuple(range(1, flags.ndim))))


def _is_missing(value: object) -> bool:
    if value is None or type(value).__name__ == "NAType":
        return True
    # NaN and NaT are unequal to themselves.
    can_be_nan = isinstance(value, numbers.Number | np.generic | datetime.date)
    return can_be_nan and bool(value != value)


def _narrow_dtype(objects: np.ndarray) -> np.ndarray:
    """An object array as numbers or NumPy times, if that is all it holds."""
    types = set(map(type, objects.flat))

    def has_only_types(*bases: type) -> bool:
        return all(issubclass(kind, bases) for kind in types)

    if has_only_types(numbers.Real, np.bool_) or has_only_types(np.datetime64):
        narrowed = np.array(objects.tolist())
        # NumPy rounds a mix of int64 and uint64 values to floats, which would merge labels.
        is_rounded = bool(types) and has_only_types(numbers.Integral) and narrowed.dtype.kind == "f"
        return objects if is_rounded else narrowed
    if has_only_types(numbers.Real, decimal.Decimal):
        narrowed = objects.astype(float)
        is_rounded = (np.abs(narrowed) >= 2**53).any() and all(x % 1 == 0 for x in objects.flat)
        return np.vectorize(int, [object])(objects) if is_rounded else narrowed
    if has_only_types(list, np.ndarray, jax.Array):
        # Rows of different shapes are not a matrix.
        with contextlib.suppress(ValueError):
            return np.array(objects.tolist())
    return objects
