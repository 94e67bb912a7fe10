"""Stateful transforms: each fills its state from the fitted table, and reuses it for new data."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from laplace_jax.data.labels import format_labels, remap_codes
from laplace_jax.formulas.values import Logical, RFactor, Value, to_factor, to_floats

MAX_DEGREE = 100

type State = dict[str, np.ndarray]
type _Statistic = Callable[[np.ndarray], float]


def _set_reference_level(state: State, x: Value, ref: Value) -> Value:
    value = to_factor(x)
    if not state:
        state["ref"] = np.array(_find_reference_label(x, ref), object)
    # New data is matched to the fitted levels by label, and need not contain the reference.
    order = np.argsort(np.array(format_labels(value.levels), object) != state["ref"], kind="stable")
    codes = remap_codes(value.codes, np.argsort(order))
    return replace(value, codes=codes, levels=value.levels[order], is_ordered=True)


def _find_reference_label(x: Value, ref: Value) -> str:
    levels = to_factor(x).levels
    names, codes = format_labels(levels), to_factor(ref).codes
    if codes.size != 1 or codes.item() < 0:
        raise ValueError("ref must be one label or position")
    if not isinstance(ref, np.ndarray):
        index = to_factor(ref).match_levels(levels).item()
    elif isinstance(x, RFactor):
        index = int(ref.item()) - 1 if ref.item() in range(1, len(names) + 1) else -1
    else:
        raise TypeError("a number as ref is a position in a factor. For a label, put it in quotes")
    if index < 0:
        raise ValueError(
            f"ref must be one of the labels {names[:20]} in quotes, or a position from 1 to "
            f"{len(names)}"
        )
    return names[index]


def _drop_missing(x: np.ndarray) -> np.ndarray:
    if np.isinf(x).any():
        row = np.argwhere(np.isinf(np.atleast_1d(x)))[0, 0]
        raise ValueError(f"its argument is infinite in row {row} (counting from 0)")
    if np.isnan(x).all():
        raise ValueError("its argument is missing in every row")
    return x[~np.isnan(x)]


def _compute_mean(x: np.ndarray) -> float:
    return _drop_missing(x).mean()


def _compute_root_mean_square(x: np.ndarray) -> float:
    present = _drop_missing(x)
    return np.sqrt((present**2).sum() / max(len(present) - 1, 1))


def _cache_statistic(function: _Statistic, state: State, /, x: Value, **options: Value) -> Value:
    """Missing values are always left out, so `na.rm` has no effect."""
    if unknown := set(options) - {"na.rm"}:
        raise TypeError(f"the argument {min(unknown)} is not supported")
    if not state:
        state["value"] = np.asarray(function(to_floats(x)))
    return state["value"]


def _scale_columns(
    state: State, x: Value, center: Value | None = None, scale: Value | None = None
) -> Value:
    values = to_floats(x)
    matrix = values.reshape(len(values), -1)

    def resolve_option(option: Value | None, statistic: _Statistic, identity: float) -> np.ndarray:
        if option is None or isinstance(option, Logical):
            is_enabled = option is None or bool(option.values)
            return np.array([statistic(column) if is_enabled else identity for column in matrix.T])
        if to_floats(option).size != matrix.shape[1]:
            raise ValueError("center and scale must be TRUE, FALSE or one number for each column")
        return np.ravel(to_floats(option))

    if "center" not in state:
        state["center"] = resolve_option(center, _compute_mean, 0.0)
    matrix = matrix - state["center"]
    if "scale" not in state:
        state["scale"] = resolve_option(scale, _compute_root_mean_square, 1.0)
    return (matrix / state["scale"]).reshape(values.shape)


def _build_polynomials(
    state: State, x: Value, degree: Value | None = None, *, raw: Value | None = None
) -> Value:
    """Orthonormal on the fitted values, by the three-term recurrence (Forsythe, 1957)."""
    values, order = to_floats(x), np.ones(()) if degree is None else to_floats(degree)
    if values.ndim != 1 or order.ndim or order not in range(1, MAX_DEGREE + 1):
        raise ValueError(f"it takes one column and an integer degree from 1 to {MAX_DEGREE}")
    if raw is not None and to_floats(raw):
        return values[:, None] ** np.arange(1, int(order) + 1)
    if is_fitting := not state:
        present = _drop_missing(values)
        if len(np.unique(present)) <= order:
            raise ValueError(f"degree={order:g} must be less than the number of distinct values")
        state |= {"mean": present.mean(), "constant": np.array(len(present) ** -0.5)}
        state |= {"shifts": np.zeros(int(order)), "norms": np.zeros(int(order) + 1)}
    centred, shifts, norms = values - state["mean"], state["shifts"], state["norms"]
    columns = [0.0 * centred, 0.0 * centred + state["constant"]]
    for k in range(int(order)):
        if is_fitting:
            shifts[k] = np.nansum(centred * columns[-1] ** 2)
        residual = (centred - shifts[k]) * columns[-1] - norms[k] * columns[-2]
        if is_fitting:
            norms[k + 1] = np.sqrt(np.nansum(residual**2))
        columns.append(residual / norms[k + 1])
    return np.column_stack(columns[2:])


STATEFUL_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "scale": _scale_columns,
    "poly": _build_polynomials,
    "relevel": _set_reference_level,
    "mean": partial(_cache_statistic, _compute_mean),
    "sd": partial(_cache_statistic, lambda x: _compute_root_mean_square(x - _compute_mean(x))),
}
