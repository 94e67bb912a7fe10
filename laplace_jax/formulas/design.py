"""Design matrices with the columns, names and order of R's `model.matrix`."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple, Self

import numpy as np

from laplace_jax.data.labels import format_labels
from laplace_jax.formulas.expressions import list_column_names
from laplace_jax.formulas.frame import ModelFrame
from laplace_jax.formulas.parser import Variable
from laplace_jax.formulas.terms import Term, format_term
from laplace_jax.formulas.values import RFactor, to_factor
from laplace_jax.optimization.spec import MAX_PARAMETERS

INTERCEPT = "(Intercept)"
MAX_COLUMNS = 100_000
"""Including columns of zeros, which have a name but are never built."""
_MAX_ENTRIES = 2**28


class DesignColumn(NamedTuple):
    name: str
    key: str
    """An identifier without labels, so that new labels cause no compilation. Its brackets
    distinguish it from a grouping factor of the same column."""
    parts: tuple[tuple[Variable, int], ...] = ()
    """It is the product of these variables, each at the index of a level or a matrix column."""
    is_zero: bool = False
    """Whether no fitted row has its combination of levels."""


class DesignSpec(NamedTuple):
    """How to build the columns of a design matrix, for the fitted table or for new data."""

    levels: dict[Variable, np.ndarray | None]
    """For each variable, its labels, or None if it is numeric."""
    columns: tuple[DesignColumn, ...]

    @classmethod
    def from_terms(
        cls, terms: Sequence[Term], frame: ModelFrame, response: Variable | None = None
    ) -> Self:
        """Builds no column. As in R, a term that equals `response` is dropped."""
        levels: dict[Variable, np.ndarray | None] = {}
        codes, suffixes = {}, {}
        for variable in dict.fromkeys(v for term in terms if term != (response,) for v in term):
            value, labels = frame[variable], None
            if isinstance(value, RFactor) or value.dtype == bool:
                labels, codes[variable] = _encode_predictor(variable, frame)
                suffixes[variable] = format_labels(labels)
            else:
                suffixes[variable] = list_column_names(variable, math.prod(value.shape[1:]))
            levels[variable] = labels
        # Every term is checked against the limits before any column name is built.
        codings = list(_code_terms(terms, response, codes, suffixes, len(frame.kept_rows)))
        return cls(levels, tuple(c for coding in codings for c in _list_columns(*coding, suffixes)))

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def keys(self) -> list[str]:
        return [column.key for column in self.columns]

    @property
    def nonzero_count(self) -> int:
        return sum(not column.is_zero for column in self.columns)

    def select_columns(self, indices: Iterable[int]) -> Self:
        return self._replace(columns=tuple(self.columns[j] for j in indices))

    def list_names_except(self, indices: Iterable[int]) -> list[str]:
        excluded = set(indices)
        return [name for j, name in enumerate(self.names) if j not in excluded]

    def is_factor_interaction(self, column: DesignColumn) -> bool:
        return len(column.parts) > 1 and any(self.levels[v] is not None for v, _ in column.parts)

    def build_columns(self, frame: ModelFrame) -> dict[str, np.ndarray]:
        """The nonzero columns, by key."""
        row_count, values, columns = len(frame.kept_rows), {}, {}
        for variable, labels in self.levels.items():
            if labels is None:
                values[variable] = frame.get_numbers(variable).reshape(row_count, -1)
            else:
                factor = to_factor(frame[variable])
                codes = values[variable] = factor.match_levels(labels, variable.text)
                message = (
                    f"{variable.text} must be one of the fitted levels {format_labels(labels)}"
                )
                frame.require_rows(codes >= 0, message, factor)
        for name, key, parts, _ in (column for column in self.columns if not column.is_zero):
            column = columns[key] = np.ones(row_count)
            with np.errstate(all="ignore"):
                for variable, index in parts:
                    value = values[variable]
                    column *= value[:, index] if self.levels[variable] is None else value == index
            if len(parts) > 1:
                frame.require_rows(np.isfinite(column), f"{name} must be finite", column)
        return columns


def _encode_predictor(variable: Variable, frame: ModelFrame) -> tuple[np.ndarray, np.ndarray]:
    """The labels of a predictor, and its codes. A logical has two levels even if it is constant."""
    if not isinstance(value := frame[variable], RFactor):
        if value.ndim > 1:
            raise ValueError(f"{variable.text} must hold one TRUE or FALSE per row.")
        return (logical := to_factor(value)).levels, logical.codes
    frame.require_categories(variable)
    labels, codes = value.get_used_levels()
    if len(labels) < 2:
        actual = f"has the one level {format_labels(labels)[0]!r} in the rows that are used"
        raise ValueError(f"{variable.text} {actual}. A predictor needs two or more.")
    return labels, codes


def _code_terms(
    terms: Sequence[Term],
    response: Variable | None,
    codes: dict[Variable, np.ndarray],
    suffixes: dict[Variable, list[str]],
    row_count: int,
) -> Iterator[tuple[Term, list[range], np.ndarray]]:
    """R's choice between contrasts and indicators for each factor in each term.

    A factor loses its first level if an earlier term contains the rest of its term. With no
    intercept, the first factor keeps all its levels. Yields the arguments of `_list_columns`.
    """
    masks = {variable: 1 << k for k, variable in enumerate({v for term in terms for v in term})}
    earlier, needs_intercept = {0}, () not in terms
    column_count = nonzero_count = 0
    for term in terms:
        mask, ranges = sum(map(masks.__getitem__, term)), []
        if term == (response,):
            earlier.add(mask)
            continue
        for variable in term:
            has_contrasts = False
            if variable in codes:
                margin = mask ^ masks[variable]
                is_spanned = margin in earlier or any(margin & m == margin for m in earlier)
                has_contrasts, needs_intercept = is_spanned and not needs_intercept, False
            ranges.append(range(has_contrasts, len(suffixes[variable])))
        earlier.add(mask)

        width = math.prod(map(len, ranges))
        column_count += width
        if column_count > MAX_COLUMNS:
            raise _build_size_error(term, width, f"{MAX_COLUMNS:,} columns")
        is_present = _find_present_cells(term, ranges, codes, row_count)
        width = int(is_present.sum())
        nonzero_count += width
        if nonzero_count > MAX_PARAMETERS:
            raise _build_size_error(term, width, f"{MAX_PARAMETERS:,} parameters")
        if width * row_count > _MAX_ENTRIES:
            raise _build_size_error(term, width, f"{_MAX_ENTRIES:,} matrix entries for one term")
        yield term, ranges, is_present


def _build_size_error(term: Term, width: int, limit: str) -> ValueError:
    return ValueError(
        f"{format_term(term)} adds {width:,} column{'s' * (width != 1)}, which takes the formula "
        f"past the limit of {limit}. If a variable should be numeric, convert it; if it labels "
        "groups, make it a random term."
    )


def _find_present_cells(
    term: Term, ranges: list[range], codes: dict[Variable, np.ndarray], row_count: int
) -> np.ndarray:
    """For each column of the term, in order, whether some row has its combination of levels."""
    strides = np.cumprod([1, *map(len, ranges)])
    if not any(variable in codes for variable in term):
        return np.ones(strides[-1], bool)
    cells, is_coded = np.zeros(row_count, np.int64), np.ones(row_count, bool)
    column_cells, columns = np.zeros(strides[-1], np.int64), np.arange(strides[-1])
    for variable, indices, stride in zip(term, ranges, strides, strict=False):
        if variable in codes:
            cells += (codes[variable] - indices.start) * stride
            is_coded &= codes[variable] >= indices.start
            column_cells += columns // stride % len(indices) * stride
    return np.bincount(cells[is_coded], minlength=strides[-1])[column_cells] > 0


def _list_columns(
    term: Term, ranges: list[range], is_present: np.ndarray, suffixes: dict[Variable, list[str]]
) -> Iterator[DesignColumn]:
    """One per combination of indices in `ranges`. As in R, the first index changes fastest."""
    for indices, is_nonzero in zip(product(*ranges[::-1]), is_present.tolist(), strict=True):
        parts = tuple(zip(term, indices[::-1], strict=True))
        name = ":".join(v.text + suffixes[v][index] for v, index in parts)
        key = ":".join(v.text + f"[{index}]" * (len(suffixes[v]) > 1) for v, index in parts)
        yield DesignColumn(
            name or INTERCEPT, f"[{key}]" if term else INTERCEPT, parts, not is_nonzero
        )
