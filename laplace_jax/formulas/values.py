"""The values of a formula: numbers, logicals and factors, any of which may be missing in a row."""

from dataclasses import dataclass, replace

import numpy as np

from laplace_jax.data import columns
from laplace_jax.data.labels import drop_unused_levels, format_labels, match_labels, remap_codes
from laplace_jax.data.numerals import find_first_non_number, is_mostly_numbers
from laplace_jax.data.sources import RawColumn

MISSING, UNMATCHED = -1, -2


@dataclass(frozen=True, eq=False)
class Logical:
    """R's three-valued logic: `values` holds 0.0, 1.0, or NaN for NA."""

    values: np.ndarray


@dataclass(frozen=True, eq=False)
class RFactor:
    """Text, categories or dates, as indices into `levels`.

    Attributes:
        codes: `MISSING` in a row with no label, and `UNMATCHED` if its label is not a level.
        is_explicit: Whether a categorical dtype or `factor()` declares that these are categories.
        is_ordered: Whether the order of `levels` has a meaning, which that of sorted text lacks.
        column: The name of the column that it was read from, for error messages.
        is_categorical: Whether that column has a categorical dtype.
    """

    codes: np.ndarray
    levels: np.ndarray
    is_explicit: bool = False
    is_ordered: bool = False
    column: str | None = None
    is_categorical: bool = False

    @property
    def is_text(self) -> bool:
        return any(isinstance(level, str | bytes) for level in self.levels)

    def match_levels(self, levels: np.ndarray, context: str = "") -> np.ndarray:
        """Each row's index in `levels`, or `MISSING` or `UNMATCHED`. Errors name the `context`."""
        labels, codes = drop_unused_levels(self.levels, self.codes)
        try:
            indices = match_labels(labels, levels, self.is_categorical)
        except ValueError as error:
            raise ValueError(f"In {context}, {error}." if context else str(error)) from None
        return remap_codes(codes, np.where(indices < 0, UNMATCHED, indices))

    def get_used_levels(self) -> tuple[np.ndarray, np.ndarray]:
        """The labels that occur, in their order, and each row's index among them."""
        labels, codes = drop_unused_levels(self.levels, self.codes)
        # A missing value turns a column of integers into floats.
        is_float = labels.dtype.kind == "f"
        if is_float and np.all((labels == labels.round()) & (abs(labels) < np.float64(2**53))):
            labels = labels.astype(np.int64)
        return labels, codes

    def describe_labels(self) -> str:
        """Why a factor is not numeric, with the first entry that is not a number and its row."""
        subject = "it got" if self.column is None else f"column {self.column!r} holds"
        if self.is_explicit:
            return f"{subject} categories"
        present = np.flatnonzero(self.codes >= 0)
        if self.column is None or not present.size:
            return f"{subject} text"
        rows = np.sort(present[np.unique(np.ravel(self.codes)[present], return_index=True)[1]])
        texts = format_labels(self.levels[self.codes[rows]])
        if (entry := find_first_non_number(texts)) is None:
            kind = "numbers as text" if self.is_text else "integers that do not fit in int64"
            return f"{subject} {kind}, such as {texts[0]!r}"
        kind = "text" if self.is_text else "dates or other objects"
        location = f"row {rows[texts.index(entry)]} (counting from 0)"
        return f"{subject} {kind}, and {entry!r} in {location} is not a number"

    def describe_misuse(self) -> str:
        """Why these labels are probably not meant as categories, or "" if they are."""
        if self.is_explicit:
            return ""
        if not self.is_text:
            return f"{self.describe_labels()}. Convert the column, or wrap it in factor()"
        row_counts = np.bincount(self.codes[self.codes >= 0], minlength=len(self.levels))
        if self.column is None or not is_mostly_numbers(format_labels(self.levels), row_counts):
            return ""
        return (
            f"{self.describe_labels()}. Most of its entries are numbers: convert the column or, if "
            "they are labels, wrap it in factor()"
        )


type Value = np.ndarray | Logical | RFactor
"""An array holds numbers. A missing float is NaN, and a missing integer is the least integer."""


def read_value(name: str, raw: RawColumn, check_labels: bool = True) -> Value:
    try:
        try:
            column = columns.read_column(raw, check_labels)
        except columns.UnsupportedDtypeError:
            # Dates and the like can still label groups.
            column = columns.read_labels(raw, check_labels)
    except columns.UnusableColumnError as error:
        raise ValueError(f"Column {name!r} cannot be used: {error}.") from None
    if row_shape := column.values.shape[1:]:
        raise ValueError(f"Column {name!r} must hold one value per row, not {row_shape}.")
    if column.missing.all():
        return np.full(len(column.missing), np.nan)
    if column.levels is None:
        return Logical(column.values.astype(float)) if column.is_boolean else column.values
    codes, is_explicit = np.maximum(column.values, MISSING, dtype=np.int64), column.is_categorical
    return RFactor(codes, column.levels, is_explicit, column.has_declared_order, name, is_explicit)


def find_missing(value: Value) -> np.ndarray:
    return value.codes == MISSING if isinstance(value, RFactor) else np.isnan(to_floats(value))


def to_floats(value: Value) -> np.ndarray:
    if isinstance(value, RFactor):
        raise TypeError(f"it needs numbers, but {value.describe_labels()}")
    if isinstance(value, Logical):
        return value.values
    is_integer = value.dtype.kind == "i"
    return np.asarray(columns.replace_missing_with_nan(value, np) if is_integer else value, float)


def to_factor(value: Value) -> RFactor:
    if isinstance(value, RFactor):
        return replace(value, is_explicit=True, is_ordered=value.is_ordered or not value.is_text)
    if isinstance(value, Logical) or value.dtype == bool:
        codes = np.nan_to_num(to_floats(value), nan=MISSING).astype(np.int64)
        return RFactor(codes, np.array(["FALSE", "TRUE"]), True, True)
    if value.ndim > 1:
        raise TypeError("it needs one label per row, but got a matrix")
    column = columns.read_labels(np.ma.array(np.ravel(value), mask=np.ravel(find_missing(value))))
    assert column.levels is not None
    codes = np.maximum(column.values, MISSING, dtype=np.int64).reshape(value.shape)
    return RFactor(codes, column.levels, True, True)
