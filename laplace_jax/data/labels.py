"""The rule for labels: equal values match, and near-duplicates are an error.

Values are equal whatever their dtype or time unit, so 3, 3.0 and "3" are one label. Two texts are
near-duplicates if they differ only in white space or Unicode normalisation. Outside a categorical
column, so are two paddings of an integer, and words that differ in case or a final period.
"""

import datetime
import decimal
import re
import unicodedata
from collections import defaultdict

import numpy as np

from laplace_jax.data.numerals import is_number

_PADDED_INTEGER = re.compile(r"(?:\+|(-))?0*([1-9]\d*|0)(?:\.0*)?", re.ASCII)
_ZERO_WIDTH = dict.fromkeys(map(ord, "\u200b\u2060\ufeff"))
_BOOLEANS = {"true": "1", "false": "0"}
_ROUNDING_ULPS = 4
# Case is often significant in shorter labels, such as the genotypes AA, Aa and aa.
_WORD = re.compile(r"[^\W\d_]{3}")
NEAR_DUPLICATE_CAUSES = "spaces, case, zero padding, a final period or Unicode form"


def format_labels(labels: object) -> list[str]:
    """Each label in an array or list, as text that does not depend on its dtype or time unit."""
    array = np.asarray(labels)
    if array.dtype.kind == "U":
        return array.tolist()
    if array.dtype.kind in "iu":
        return list(map(str, array.tolist()))
    return list(map(_format_label, array))


def _format_label(label: object) -> str:
    match label:
        case bool() | np.bool_():
            return "TRUE" if label else "FALSE"
        case bytes():
            return label.decode(errors="backslashreplace")
        case float() | np.floating() | decimal.Decimal():
            # The shortest decimal form of a float32 is the number that was written.
            number = float(str(label))
            return str(int(number)) if number.is_integer() else f"{number:.15g}"
        case datetime.datetime() if label.tzinfo is not None:
            return _format_label(label.astimezone(datetime.UTC).replace(tzinfo=None))
        case datetime.date():
            return _format_label(np.datetime64(label.isoformat()))
        case np.datetime64():
            return str(np.datetime_as_string(label, "auto"))
        case datetime.timedelta():
            microseconds = label // datetime.timedelta(microseconds=1)
            return _format_duration(microseconds, getattr(label, "nanoseconds", 0))
        case np.timedelta64():
            has_nanoseconds = np.datetime_data(label.dtype)[0] == "ns"
            nanoseconds = int(label.astype(np.int64)) % 1000 if has_nanoseconds else 0
            return _format_duration(int(label.astype("m8[us]").astype(np.int64)), nanoseconds)
    return str(label)


def _format_duration(microseconds: int, nanoseconds: int) -> str:
    text = str(datetime.timedelta(microseconds=microseconds)).removesuffix(", 0:00:00")
    return f"{text} + {nanoseconds} ns" if nanoseconds else text


def _normalise_whitespace(text: str) -> str:
    if not text.isascii():
        text = unicodedata.normalize("NFC", text.translate(_ZERO_WIDTH))
    return " ".join(text.split())


def _normalise_text(text: str) -> str:
    """The key that near-duplicates share. "1.1" and "1.10" stay distinct, as section numbers."""
    text = _normalise_whitespace(text if text.isascii() else unicodedata.normalize("NFKC", text))
    if integer := _PADDED_INTEGER.fullmatch(text):
        return (integer[1] or "") + integer[2]
    # Case is significant in a mixed-case identifier such as "aXb7".
    is_plain_case = text[1:].islower() or text.isupper() or text.istitle()
    return text.casefold().removesuffix(".") if is_plain_case and _WORD.search(text) else text


def _normalise_value(text: str) -> str:
    """The `format_labels` of the number or date in `text`, or else the normalised text."""
    key = _normalise_text(text)
    if is_number(key):
        return key if _PADDED_INTEGER.fullmatch(key) else _format_label(float(key))
    try:
        return _format_label(datetime.datetime.fromisoformat(text.strip()))
    except ValueError:
        return _BOOLEANS.get(key, key)


def find_blank_labels(labels: np.ndarray) -> np.ndarray:
    """A mask of the labels that are empty or only white space, as an empty cell is read."""
    if labels.dtype.kind not in "US":
        return np.zeros(len(labels), bool)
    return np.strings.isspace(labels) | (np.strings.str_len(labels) == 0)


def _may_have_near_duplicates(texts: list[str]) -> bool:
    """A filter with no false negatives, ten times faster than normalising each text."""
    joined = "\0".join(["", *texts, ""])
    if not joined.isascii():
        joined = unicodedata.normalize("NFKC", joined.translate(_ZERO_WIDTH))
    joined = "".join(joined.casefold().split())
    keys = re.sub(r"\0[-+0]+", "\0", re.sub(r"\.0*\0", "\0", joined)).split("\0")[1:-1]
    return not len(set(keys)) == len(keys) == len(texts)


def find_near_duplicates(labels: np.ndarray, is_categorical: bool) -> tuple[int, int] | None:
    """The indices of two distinct labels that are near-duplicates, or None.

    A categorical column may have both "042" and "42", since its labels were declared.
    """
    if labels.dtype.kind not in "USO":
        return None
    texts = format_labels(labels)
    if not _may_have_near_duplicates(texts):
        return None
    first_indices: dict[str, int] = {}
    keys = map(_normalise_whitespace if is_categorical else _normalise_text, texts)
    for index, key in enumerate(keys):
        if first_indices.setdefault(key, index) != index:
            return first_indices[key], index
    return None


def match_labels(labels: np.ndarray, levels: np.ndarray, are_declared: bool = False) -> np.ndarray:
    """The index in `levels` of each label, or -1 for a label that is not there.

    `are_declared` says that `labels` are the categories of a categorical column.

    Raises:
        ValueError: A label is a near-duplicate of a level, or equals several.
    """
    texts, level_texts = format_labels(labels), format_labels(levels)
    by_text = {text: index for index, text in enumerate(level_texts)}
    indices = np.array([by_text.get(text, -1) for text in texts], int)
    if labels.dtype.kind == levels.dtype.kind == "f":
        # A float32 that was converted to float64 has another shortest decimal form.
        by_value = {value: index for index, value in enumerate(levels.tolist())}
        return np.array(list(map(by_value.get, labels.tolist(), indices.tolist())), int)
    if (indices >= 0).all():
        return indices

    # Levels that include both "042" and "42" show that spelling is significant.
    is_exact = are_declared or find_near_duplicates(levels, is_categorical=False) is not None
    normalise = _normalise_whitespace if is_exact else _normalise_text
    candidates = defaultdict(list)
    for index, text in enumerate(level_texts):
        candidates[_normalise_value(text)].append(index)
    for position in np.flatnonzero(indices < 0):
        text, matches = texts[position], []
        for index in candidates.get(_normalise_value(text), []):
            if not (isinstance(labels[position], str) and isinstance(levels[index], str)):
                matches.append(index)
            elif normalise(text) == normalise(level_texts[index]):
                raise ValueError(
                    f"the labels {text!a} and {level_texts[index]!a} differ only in "
                    f"{NEAR_DUPLICATE_CAUSES}. Spell them alike"
                )
        if len(matches) > 1:
            first, second = (level_texts[index] for index in matches[:2])
            raise ValueError(f"the label {text} equals both {first!r} and {second!r}")
        if matches:
            indices[position] = matches[0]
    return indices


def factorise(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted distinct entries of `values`, and the index of each value among them.

    Floats that differ only by rounding error, as 0.1 + 0.2 and 0.3 do, are one label.
    """
    if values.dtype.kind == "i" and values.size:
        low = int(values.min())
        if int(values.max()) - low <= 4 * values.size:
            # Counting takes linear time, unlike a sort.
            offsets = values.astype(np.int64, copy=False) - low
            is_used = np.bincount(offsets) > 0
            levels = (np.flatnonzero(is_used) + low).astype(values.dtype)
            return levels, (np.cumsum(is_used) - 1)[offsets]
    levels, codes = np.unique(values, return_inverse=True)
    if values.dtype == np.float64:
        with np.errstate(all="ignore"):
            tolerance = np.minimum(_ROUNDING_ULPS * np.spacing(np.abs(levels[1:])), 1e-9)
            is_repeat = np.diff(levels) <= tolerance
        if is_repeat.any():
            is_first = np.r_[True, ~is_repeat]
            return levels[is_first], (np.cumsum(is_first) - 1)[codes]
    return levels, codes


def drop_unused_levels(levels: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The levels that occur, in their order, and the codes for them. Negative codes are kept."""
    is_used = np.zeros(len(levels) + 2, bool)
    is_used[codes] = True
    is_used = is_used[:-2]
    if is_used.all():
        return levels, codes
    return levels[is_used], remap_codes(codes, np.cumsum(is_used) - 1)


def remap_codes(codes: np.ndarray, new_codes: np.ndarray) -> np.ndarray:
    """`new_codes[codes]`, except that the codes -1 and -2 are kept."""
    return np.concatenate([new_codes, [-2, -1]]).astype(np.int64)[codes]
