"""The operators and functions that a formula may use, with R's treatment of missing values."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

import numpy as np
from scipy.special import expit, logit

from laplace_jax.data.labels import drop_unused_levels, format_labels
from laplace_jax.data.numerals import is_number
from laplace_jax.formulas.values import Logical, RFactor, Value, find_missing, to_factor, to_floats

MAX_RANGE_LENGTH = 100_000

type Function = Callable[..., Value]


def _broadcast_numbers(*values: Value) -> tuple[np.ndarray, ...]:
    """As in R, a vector is broadcast across the columns of a matrix."""
    arrays = list(map(to_floats, values))
    if any(array.ndim > 1 for array in arrays):
        arrays = [array[:, None] if array.ndim == 1 else array for array in arrays]
    return np.broadcast_arrays(*arrays)


def _wrap_ufunc(function: np.ufunc) -> Function:
    def call(*arguments: Value) -> Value:
        # NumPy would take one more argument as the output array.
        if len(arguments) != function.nin:
            raise TypeError(f"the number of arguments must be {function.nin}, not {len(arguments)}")
        return np.asarray(function(*_broadcast_numbers(*arguments)))

    return call


def _compare_values(function: np.ufunc, left: Value, right: Value) -> Logical:
    first, second = _broadcast_numbers(left, right)
    missing = np.isnan(first) | np.isnan(second)
    if max(first.ndim, second.ndim) < 2:
        first, second = _convert_for_comparison(left, right)
    return Logical(np.where(missing, np.nan, function(first, second)))


def _convert_for_comparison(*values: Value) -> list[np.ndarray]:
    """In the dtype of a column: as float64, long integers merge and a float32 30.8 is not 30.8."""
    if _are_integers(*values):
        return [np.asarray(value) for value in values]
    is_float32 = any(isinstance(x, np.ndarray) and x.dtype == np.float32 for x in values)
    return [to_floats(value).astype(np.float32 if is_float32 else float) for value in values]


def _are_integers(*values: Value) -> bool:
    return all(isinstance(value, np.ndarray) and value.dtype.kind == "i" for value in values)


def _apply_logical(absorbing: bool, left: Value, right: Value) -> Logical:
    """& is decided by a false operand and | by a true one, even if the other is missing."""
    operands = np.array(_broadcast_numbers(left, right))
    missing = np.isnan(operands)
    is_decided = (((operands != 0) == absorbing) & ~missing).any(axis=0)
    undecided = np.where(missing.any(axis=0), np.nan, not absorbing)
    return Logical(np.where(is_decided, absorbing, undecided))


def _convert_to_factors(left: Value, right: Value) -> tuple[RFactor, RFactor]:
    factors = [value for value in (left, right) if isinstance(value, RFactor)]
    if len(factors) == 1 and factors[0].is_text and (reason := factors[0].describe_misuse()):
        raise TypeError(reason)
    return to_factor(left), to_factor(right)


def _test_equal(left: Value, right: Value) -> Logical:
    if not (isinstance(left, RFactor) or isinstance(right, RFactor)):
        return _compare_values(np.equal, left, right)
    first, second = _convert_to_factors(left, right)
    result = first.match_levels(second.levels) == second.codes
    return Logical(np.where(find_missing(first) | find_missing(second), np.nan, result))


def _test_membership(value: Value, members: Value) -> Logical:
    """Never missing: as in R, a missing value is a member only if `members` has one."""
    if isinstance(value, RFactor) or isinstance(members, RFactor):
        first, second = _convert_to_factors(value, members)
        result = first.match_levels(drop_unused_levels(second.levels, second.codes)[0]) >= 0
    else:
        elements, candidates = _convert_for_comparison(value, members)
        result = np.isin(elements, candidates)
    return Logical(np.asarray(result | (find_missing(value) & find_missing(members).any()), float))


def _build_range(first: Value, last: Value) -> Value:
    start, stop = to_floats(first), to_floats(last)
    if start.ndim or stop.ndim or not abs(stop - start) < MAX_RANGE_LENGTH:
        raise ValueError(
            f"inside a function, : takes two numbers less than {MAX_RANGE_LENGTH:,} apart. For a "
            "product, use *"
        )
    return start + np.sign(stop - start) * np.arange(int(abs(stop - start) + 1e-10) + 1)


def _concatenate_values(*values: Value) -> Value:
    if any(isinstance(value, RFactor) for value in values):
        entries = list[str | None]()
        for factor in map(to_factor, values):
            texts = format_labels(factor.levels)
            entries += [texts[code] if code >= 0 else None for code in np.ravel(factor.codes)]
        levels = sorted({entry for entry in entries if entry is not None})
        codes = {level: code for code, level in enumerate([None, *levels], -1)}
        return RFactor(np.array([codes[entry] for entry in entries]), np.array(levels))
    arrays = values if _are_integers(*values) else map(to_floats, values)
    result = np.concatenate([np.ravel(np.asarray(array)) for array in arrays])
    return Logical(result) if all(isinstance(value, Logical) for value in values) else result


def _bind_columns(*values: Value) -> Value:
    arrays = list(map(to_floats, values))
    row_count = max(len(np.atleast_1d(array)) for array in arrays)
    return np.column_stack([array if array.ndim else np.full(row_count, array) for array in arrays])


def _build_factor(x: Value, levels: Value | None = None) -> Value:
    value = to_factor(x)
    if levels is None:
        labels, codes = drop_unused_levels(value.levels, value.codes)
        return replace(value, codes=codes, levels=labels)
    given = to_factor(levels)
    order = np.ravel(given.codes)
    if (order < 0).any() or len(np.unique(order)) < len(order):
        raise ValueError("levels must be distinct and not missing")
    return RFactor(value.match_levels(given.levels[order]), given.levels[order], True, True)


def _convert_to_numbers(x: Value) -> Value:
    """Text is parsed. A factor is rejected, since R would give its codes."""
    if isinstance(x, RFactor) and not x.is_explicit:
        texts = format_labels(x.levels)
        if all(map(is_number, texts)):
            return np.array([*map(float, texts), np.nan])[x.codes]
    return to_floats(x)


def _convert_offset(x: Value) -> Value:
    if (values := to_floats(x)).ndim > 1:
        raise ValueError("an offset must be one number per row, not a matrix")
    return values


def _select_elementwise(test: Value, yes: Value, no: Value) -> Value:
    condition, first, second = _broadcast_numbers(test, yes, no)
    result = np.where(np.isnan(condition), np.nan, np.where(condition != 0, first, second))
    return Logical(result) if isinstance(yes, Logical) and isinstance(no, Logical) else result


def _reduce_elementwise(function: np.ufunc, /, *values: Value) -> Value:
    return np.asarray(reduce(function, _broadcast_numbers(*values)))


def _compute_logarithm(x: Value, base: Value | None = None) -> Value:
    if base is None:
        return np.asarray(np.log(to_floats(x)))
    argument, radix = _broadcast_numbers(x, base)
    return np.asarray(np.log(argument) / np.log(radix))


_NOT = partial(_compare_values, np.equal, np.zeros(()))
UNARY_OPERATORS: dict[str, Function] = {"+": to_floats, "-": _wrap_ufunc(np.negative), "!": _NOT}
BINARY_OPERATORS: dict[str, Function] = {
    "+": _wrap_ufunc(np.add),
    "-": _wrap_ufunc(np.subtract),
    "*": _wrap_ufunc(np.multiply),
    "/": _wrap_ufunc(np.divide),
    "^": _wrap_ufunc(np.power),
    "<": partial(_compare_values, np.less),
    "<=": partial(_compare_values, np.less_equal),
    ">": partial(_compare_values, np.greater),
    ">=": partial(_compare_values, np.greater_equal),
    "==": _test_equal,
    "!=": lambda left, right: _NOT(_test_equal(left, right)),
    "&": partial(_apply_logical, False),
    "|": partial(_apply_logical, True),
    "%in%": _test_membership,
    ":": _build_range,
}
_ELEMENTWISE = "log2", "log10", "log1p", "exp", "expm1", "sqrt", "abs", "sin", "cos", "floor"
FUNCTIONS: dict[str, Function] = {
    "I": lambda x: x,
    "offset": _convert_offset,
    "cbind": _bind_columns,
    "c": _concatenate_values,
    "factor": _build_factor,
    "as.factor": lambda x: to_factor(x),
    "as.numeric": _convert_to_numbers,
    "is.na": lambda x: Logical(np.asarray(find_missing(x), float)),
    "ifelse": _select_elementwise,
    "pmin": partial(_reduce_elementwise, np.minimum),
    "pmax": partial(_reduce_elementwise, np.maximum),
    "qlogis": _wrap_ufunc(logit),
    "plogis": _wrap_ufunc(expit),
    "log": _compute_logarithm,
    **{name: _wrap_ufunc(getattr(np, name)) for name in _ELEMENTWISE},
}
