"""Integer arithmetic for static shapes and for the indices of padded arrays."""

from collections.abc import Callable

import numpy as np


def ceil_divide[Count: (int, np.ndarray)](a: Count, b: Count | int) -> Count:
    return -(-a // b)


def next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def round_up_size(count: int) -> int:
    """At most an eighth more, so that similar counts give equal shapes."""
    step = max(1, next_power_of_two(int(count)) // 16)
    return ceil_divide(count, step) * step


def enumerate_runs(lengths: np.ndarray) -> np.ndarray:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def rank_within_groups(groups: np.ndarray) -> np.ndarray:
    """[1, 0, 1] gives [0, 0, 1]."""
    ranks = np.empty(len(groups), int)
    ranks[np.argsort(groups, kind="stable")] = enumerate_runs(np.bincount(groups))
    return ranks


def make_member_lookup(groups: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """A function from some groups to their sorted members, in time that follows their number."""
    order, counts = np.argsort(groups, kind="stable"), np.bincount(groups)
    starts = np.cumsum(counts) - counts
    return lambda i: np.sort(order[np.repeat(starts[i], counts[i]) + enumerate_runs(counts[i])])
