"""A summary of each text or categorical column's labels, which passes through `jit`."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from laplace_jax.data.numerals import find_first_non_number

_MAX_LABELS = 1000
# A number with any separators, censoring sign or unit, such as "1,5", "<5" or "20 mg".
_QUANTITY = re.compile(r"[^\w.,+-]*([-+]?[.,]?\d[\d.,]*(?:[eE][-+]?\d+)?)\D*", re.ASCII)


@dataclass(frozen=True)
class Coding:
    """What the checks need to know about a column that reaches the model as codes.

    It is a static part of the data's pytree, so it omits labels that no check depends on.
    """

    column: str
    label_source: str
    """The first column with the same labels. Codes are comparable only if they share it."""
    label_values: tuple[float | None, ...] | None
    """The number in each label, or None if most labels have none. Empty if it is unknown."""
    first_non_number: str | None = field(compare=False)
    is_text: bool


type Codings = Mapping[str, Coding]


def describe_codings(
    categories: Mapping[str, np.ndarray], columns: Mapping[str, np.ndarray]
) -> dict[str, Coding]:
    """A `Coding` for each column in `categories`, unless its labels are the numbers 0, 1, 2, ..."""
    codings = {}
    for name, labels in categories.items():
        is_numeric = labels.dtype.kind in "biuf"
        if is_numeric and np.array_equal(labels, np.arange(len(labels))):
            continue
        source = min(other for other in categories if are_same_labels(categories[other], labels))
        leading_codes = columns[name][:_MAX_LABELS]
        example = find_first_non_number(labels[leading_codes[leading_codes >= 0]])
        example = find_first_non_number(labels) if example is None else example
        codings[name] = Coding(name, source, _parse_labels(labels), example, not is_numeric)
    return codings


def hide_cluster_labels(codings: Codings, label_columns: Collection[str]) -> tuple[Coding, ...]:
    """The codings in a form that is equal for data under other cluster labels."""
    return tuple(
        replace(x, label_values=x.label_values and ()) if name in label_columns else x
        for name, x in sorted(codings.items())
    )


def are_same_labels(first: np.ndarray, second: np.ndarray) -> bool:
    return first is second or (len(first) == len(second) and first.tolist() == second.tolist())


def _parse_labels(labels: np.ndarray) -> tuple[float | None, ...] | None:
    values = tuple(_parse_quantity(str(label)) for label in labels[:_MAX_LABELS])
    return values if 2 * values.count(None) <= len(values) else None


def _parse_quantity(label: str) -> float | None:
    if (match := _QUANTITY.fullmatch(label)) is None:
        return None
    digits = match[1]
    has_decimal_comma = digits.count(",") == 1 and "." not in digits
    try:
        value = float(digits.replace(",", "." if has_decimal_comma else ""))
    except ValueError:
        return None
    return value if math.isfinite(value) else None
