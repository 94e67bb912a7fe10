"""Find the entries of the data that make a model NaN at its start."""

import jax
import numpy as np

from laplace_jax.data.factored import Factored
from laplace_jax.data.grouped import Grouped
from laplace_jax.engine.clusters import trace_clusters
from laplace_jax.integrands.spec import ModelSpec
from laplace_jax.tracing.latents import describe_latents


def explain_nonfinite_start(
    model: ModelSpec, params: object, data: object, clusters: np.ndarray | None = None
) -> str:
    """The cause of a NaN likelihood or gradient at `params` in words, or "" if none is found.

    `clusters` is a mask of the clusters to examine. The default is all of them.
    """
    if isinstance(data, Factored):
        return ""
    missing = "" if isinstance(data, Grouped) else _describe_missing(model, params, data, clusters)
    predictions = getattr(model, "predictions", None)
    if missing or predictions is None:
        return missing
    return predictions.describe_invalid_row(model, params, data, clusters)


def _describe_missing(
    model: ModelSpec, params: object, data: object, clusters: np.ndarray | None
) -> str:
    """For stacked arrays, which unlike grouped data may hold NaN that the model masks."""
    gaps = {}
    for path, leaf in jax.tree.leaves_with_path(data):
        if not jax.dtypes.issubdtype(leaf.dtype, np.floating):
            continue
        is_missing = np.isnan(np.asarray(leaf))
        if clusters is not None:
            is_missing[~clusters] = False
        if is_missing.any():
            gaps[jax.tree_util.keystr(path)] = is_missing
    if model.response is not None and model.response.observed is not None:
        gaps.pop(f"[{model.response.column!r}]", None)
    if not gaps:
        return ""
    read = trace_clusters(
        model, params, data, describe_latents(model.latent, (params, data))
    ).columns
    locations = [
        f"{is_missing.sum()} in data{name}, first at index {np.argwhere(is_missing)[0].tolist()}"
        for name, is_missing in gaps.items()
        if name in read
    ]
    if not locations:
        return ""
    return (
        f"The model reads missing values (NaN): {'; '.join(locations)}. A term that jnp.where "
        "discards still has NaN derivatives, so replace the NaN before it is used, as in "
        "jnp.where(jnp.isnan(y), 0, y), and mask the term as well."
    )
