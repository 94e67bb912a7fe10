"""Recognise numbers that a file reader left as text."""

import re
from collections.abc import Iterable

import numpy as np

_NUMBER = re.compile(r"\s*[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?\s*", re.ASCII)
# Also with a decimal comma, thousands separators, a currency or percent sign, an accountant's
# parentheses or a spreadsheet's leading apostrophe.
_FORMATTED_NUMBER = re.compile(
    r"""[-+−–(\s'$€£¥₹]*+
    (?:(?:\d{1,3}(?:,\d\d)*(?:[,.'’_\s]\d{3})+|\d+)(?:[.,]\d*)?|[.,]\d+)
    (?:[eEdD][-+]?\d+)?[-)\s%$€£¥₹]*+""",
    re.VERBOSE,
)


def is_number(text: str) -> bool:
    """Whether `text` is a plain decimal number, with or without an exponent."""
    return _NUMBER.fullmatch(text) is not None


def find_first_non_number(labels: Iterable[object]) -> str | None:
    """The first label that is not a plain decimal number, as text, or None if all are.

    "BLQ", "." and "1,5" are not numbers. One such entry makes a whole CSV column text.
    """
    return next((text for text in map(str, labels) if not is_number(text)), None)


def is_mostly_numbers(labels: list[str], row_counts: np.ndarray) -> bool:
    """Whether over half of the labels, or of the rows, are numbers in any common format."""
    is_numeric = np.array([bool(_FORMATTED_NUMBER.fullmatch(text)) for text in labels], bool)
    return bool(
        2 * is_numeric.sum() > len(labels) or 2 * row_counts[is_numeric].sum() > row_counts.sum()
    )
