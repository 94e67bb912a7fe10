"""Validate the weights of the clusters, and put them in the clusters' order."""

from typing import TYPE_CHECKING, cast

import jax
import numpy as np
from narwhals.dependencies import is_pandas_like_series

from laplace_jax.data.factored import Factored
from laplace_jax.data.grouped import Grouped
from laplace_jax.data.units import get_labels

if TYPE_CHECKING:
    import pandas as pd


def check_weights(weights: object, count: int, data: object = None) -> np.ndarray | None:
    """One non-negative weight for each of `count` clusters. A Series is aligned with `data`."""
    if weights is None:
        return None
    values = weights if isinstance(weights, jax.core.Tracer) else np.asarray(weights, float)
    if values.shape != (count,):
        raise ValueError(
            f"weights needs one entry for each of the {count} clusters, not shape {values.shape}."
        )
    if isinstance(values, jax.core.Tracer):
        return values  # type: ignore[return-value]
    invalid = np.flatnonzero(~(np.isfinite(values) & (values >= 0)))
    if invalid.size:
        raise ValueError(
            f"Weights must be finite and non-negative, but weight {invalid[0]} is "
            f"{values[invalid[0]]}."
        )
    if not is_pandas_like_series(weights):
        return values
    return values[_align_series(cast("pd.Series", weights).index, data)]


def _align_series(index: "pd.Index", data: object) -> np.ndarray:
    """For each cluster, its entry in a Series with this `index`."""
    labels, identity = get_labels(data), np.arange(len(index))
    if labels is not None and index.is_unique and index.nlevels == 1:
        entries = index.get_indexer(labels)
        if (entries >= 0).all():
            return entries
    is_stacked = data is not None and not isinstance(data, Grouped | Factored)
    # A default index holds no labels, and stacked arrays have none to compare with.
    if index.tolist() == identity.tolist() or (is_stacked and index.is_monotonic_increasing):
        return identity
    cause = "the data has no labels here" if labels is None else "they are not data.levels"
    raise ValueError(
        f"weights is a Series with the index labels {index[:5].tolist()}, which cannot be aligned: "
        f"{cause}. Pass an array in the order of the clusters, such as "
        "weights.loc[data.levels].to_numpy()."
    )
