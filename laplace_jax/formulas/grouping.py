"""The levels of a grouping factor, in the fitted table and in new data."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from laplace_jax.data.columns import combine_codes
from laplace_jax.data.labels import format_labels
from laplace_jax.formulas.frame import ModelFrame
from laplace_jax.formulas.terms import Term, format_term
from laplace_jax.formulas.values import RFactor, to_factor


@dataclass(frozen=True)
class GroupingFactor:
    """The combinations of `variables` that occur, with the `labels` of each variable."""

    variables: Term
    labels: list[np.ndarray]
    combinations: np.ndarray
    """(variables, levels): the indices into `labels`."""

    @classmethod
    def from_frame(cls, variables: Term, frame: ModelFrame) -> tuple[Self, np.ndarray]:
        """The factor, and the level of each row."""
        values = [frame[variable] for variable in variables]
        if not all(isinstance(value, RFactor) or value.ndim == 1 for value in values):
            raise ValueError(f"{format_term(variables)} must hold one label per row.")
        labels, codes = zip(*(to_factor(value).get_used_levels() for value in values), strict=True)
        level, first_rows = combine_codes(codes)
        return cls(variables, list(labels), np.array([c[first_rows] for c in codes])), level

    @property
    def name(self) -> str:
        return format_term(self.variables)

    @property
    def level_count(self) -> int:
        return self.combinations.shape[1]

    @cached_property
    def levels(self) -> np.ndarray:
        parts = [labels[k] for labels, k in zip(self.labels, self.combinations, strict=True)]
        if len(parts) == 1:
            return parts[0]
        return np.array(list(map(":".join, zip(*map(format_labels, parts), strict=True))))

    def find_levels(self, frame: ModelFrame) -> np.ndarray:
        """The level of each row of new data, or -1 for a group that was not fitted."""
        pairs = zip(self.variables, self.labels, strict=True)
        context = f"the grouping factor {self.name}"
        codes = np.array([to_factor(frame[v]).match_levels(known, context) for v, known in pairs])
        if len(codes) == 1:
            return codes[0].clip(-1)
        # The fitted combinations come first, so the first row of each is its level.
        joint, first_rows = combine_codes(list(np.hstack([self.combinations, codes.clip(-1)]) + 1))
        levels = first_rows[joint[self.level_count :]]
        return np.where(levels < self.level_count, levels, -1)
