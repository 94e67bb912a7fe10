"""The variables of a formula, evaluated on the complete rows of a table."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from laplace_jax.data.labels import find_blank_labels, format_labels
from laplace_jax.data.sources import RawColumn, read_raw_columns, require_equal_indexes
from laplace_jax.formulas import expressions
from laplace_jax.formulas.parser import Variable
from laplace_jax.formulas.values import Logical, RFactor, Value, find_missing, read_value, to_floats


class ModelFrame:
    """R's model frame: variables are evaluated on all rows, and a row is dropped if one is missing.

    Args:
        label_variables: Those that label groups, in which blank text is missing too.
        states: The state of functions such as `scale`, which the fitted table fills.
        is_new_data: Whether the table is for prediction, so that no row need be complete.

    Attributes:
        row_count: The number of rows in the table.
        kept_rows: The indices of the rows that are not dropped.
        incomplete_count: The number of rows with a missing value.
        weights: Those of `kept_rows`, if any were given. A weight of zero drops its row.
    """

    def __init__(
        self,
        table: object,
        variables: Iterable[Variable],
        label_variables: list[Variable],
        states: expressions.States,
        weights: object = None,
        *,
        is_new_data: bool = False,
    ) -> None:
        raw = read_raw_columns(table)
        variables = list(dict.fromkeys([*variables, *label_variables]))
        self.row_count = len(next(iter(raw.values())))
        names = expressions.list_required_columns(variables, raw, states)
        # New labels are checked against the fitted ones instead.
        columns = {key: read_value(key, _get_column(raw, key), not is_new_data) for key in names}
        for name, column in columns.items():
            if not is_new_data and find_missing(column).all():
                raise ValueError(f"Column {name!r} is empty: it has a missing value in every row.")

        self._all_rows: dict[Variable, Value] = {}
        missing, counts = np.zeros(self.row_count, bool), {}
        for variable in variables:
            value = expressions.evaluate_variable(variable, columns, states)
            self._all_rows[variable] = value
            if (rows := find_missing(value)).shape[:1] != (self.row_count,):
                raise ValueError(f"{variable.text} must have one value for each row.")
            if (rows := rows.reshape(self.row_count, -1).any(axis=1)).any():
                rows &= expressions.find_incomplete_rows(variable, columns)
            if isinstance(value, RFactor) and variable in label_variables:
                rows |= np.isin(value.codes, np.flatnonzero(find_blank_labels(value.levels)))
            missing, counts[variable.text] = missing | rows, int(rows.sum())
        row_weights = None if weights is None else _read_weights(table, raw, weights)
        is_kept = ~missing
        if row_weights is not None:
            missing |= np.isnan(row_weights)
            is_kept &= row_weights > 0
            counts["weights (or zero)"] = int((~(row_weights > 0)).sum())
        self.incomplete_count, self.kept_rows = int(missing.sum()), np.flatnonzero(is_kept)
        if not (self.kept_rows.size or is_new_data):
            causes = ", ".join(f"{count:,} in {name}" for name, count in counts.items() if count)
            raise ValueError(f"None of the {self.row_count:,} rows is complete. Missing: {causes}.")
        self.weights = None if row_weights is None else row_weights[self.kept_rows]
        self._values = {variable: self._select_kept_rows(variable) for variable in variables}

    def _select_kept_rows(self, variable: Variable) -> np.ndarray | RFactor:
        value, name = self._all_rows[variable], variable.text
        rows = slice(None) if len(self.kept_rows) == self.row_count else self.kept_rows
        if isinstance(value, RFactor):
            value = replace(value, codes=value.codes[rows])
            self.require_rows(value.codes >= 0, f"{name} must be among its levels")
            return value
        if isinstance(value, Logical):
            self.require_rows(~np.isnan(value.values[rows]), f"{name} must be TRUE or FALSE")
            return value.values[rows] != 0
        self.require_rows(np.isfinite(value := value[rows]), f"{name} must be finite", value)
        return value

    def __getitem__(self, variable: Variable) -> np.ndarray | RFactor:
        """On the kept rows, where a logical is an array of booleans."""
        return self._values[variable]

    def get_numbers(self, variable: Variable) -> np.ndarray:
        if isinstance(value := self._all_rows[variable], RFactor):
            reason = value.describe_labels()
            raise ValueError(f"{variable.text} must hold numbers here, but {reason}.")
        return to_floats(self[variable])

    def require_categories(self, variable: Variable) -> None:
        """Dates, and text that is mostly numbers, are categories only inside `factor()`."""
        value = self._all_rows[variable]
        if isinstance(value, RFactor) and (reason := value.describe_misuse()):
            raise ValueError(f"Cannot use {variable.text} as categories: {reason}.")

    def require_rows(
        self, is_valid: np.ndarray, message: str, values: np.ndarray | RFactor | None = None
    ) -> None:
        if is_valid.all():
            return
        row = np.argwhere(~is_valid)[0, 0]
        if isinstance(values, RFactor):
            actual = format_labels(values.levels[values.codes[[row]]])[0]
        else:
            actual = "not" if values is None else values[row]
        location = f"row {self.kept_rows[row]} (counting from 0)"
        raise ValueError(f"{message}, but is {actual} in {location}.")


def _get_column(raw: dict[str, RawColumn], name: str) -> RawColumn:
    if name not in raw:
        matches = difflib.get_close_matches(name, list(map(str, raw)), 1)
        hint = f"Did you mean {matches[0]!r}?" if matches else f"Its columns are {list(raw)}."
        raise ValueError(f"The table has no column {name!r}. {hint}")
    return raw[name]


def _read_weights(table: object, raw: dict[str, RawColumn], weights: object) -> np.ndarray:
    row_count = len(next(iter(raw.values())))
    message = f"weights must name a column of numbers, or hold {row_count} numbers"
    name = weights if isinstance(weights, str) else "weights"
    column = _get_column(
        raw if isinstance(weights, str) else read_raw_columns({name: weights}), name
    )
    if len(column) != row_count:
        raise ValueError(f"{message}, not {len(column)}.")
    parts = table if isinstance(table, Mapping) else {}
    columns = {f"column {key!r}": part for key, part in parts.items()}
    require_equal_indexes({"the table": table, **columns, "weights": weights})
    value = read_value(name, column)
    if isinstance(value, RFactor):
        raise ValueError(f"{message}, but {value.describe_labels()}.")
    values = to_floats(value)
    if (rows := np.flatnonzero((values < 0) | np.isinf(values))).size:
        actual = f"row {rows[0]} (counting from 0) has {values[rows[0]]}"
        raise ValueError(f"weights must be finite and not negative, but {actual}.")
    return values
