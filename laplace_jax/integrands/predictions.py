"""The log integrand of a model given by the mean and variance of its responses."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from laplace_jax.aliases import PyTree, UserFunction
from laplace_jax.data.columns import replace_missing_with_nan
from laplace_jax.data.units import get_cluster_labels
from laplace_jax.distributions.families import Gaussian, MultivariateNormal
from laplace_jax.distributions.omega import build_covariance
from laplace_jax.integrands.rows import extract_rows, map_rows
from laplace_jax.integrands.spec import ModelSpec, ResponseColumn, RowTerms
from laplace_jax.tracing.capture import WithInformation


class Moments(NamedTuple):
    mean: jax.Array
    variance: jax.Array


type MomentFunction = Callable[[jax.Array], Moments]
"""The moments of a row, or of a cluster's rows, as a function of the flat latents."""


@dataclass(frozen=True)
class Predictions:
    predict: UserFunction
    omega: UserFunction
    response: ResponseColumn
    whole_cluster: bool
    is_reordered: bool = False
    """Whether the latents' keys were written in another order than JAX's sorted one."""

    def build_log_f(
        self,
        approximate: Callable[[MomentFunction], MomentFunction] | None = None,
        information: bool = False,
    ) -> RowTerms | UserFunction:
        """`approximate` transforms the moments, and `information` adds the expected information."""

        def log_lik(b: PyTree, params: PyTree, rows: PyTree, *mask: jax.Array) -> PyTree:
            flat, predict, y, is_observed = self.bind_rows(b, params, rows, *mask)
            predict = predict if approximate is None else approximate(predict)
            mean, variance = predict(flat)
            value = jnp.where(is_observed, Gaussian(mean, jnp.sqrt(variance)).log_prob(y), 0).sum()
            if not information:
                return value
            # The Fisher information is Σ f′f′ᵀ/v + v′v′ᵀ/2v², for means f and variances v.
            mean, variance = jnp.ravel(mean), jnp.ravel(variance)
            return WithInformation(value, [mean, variance], [1 / variance, 0.5 / variance**2])

        def log_prior(b: PyTree, params: PyTree, cluster: PyTree) -> PyTree:
            flat, omega = ravel_pytree(b)[0], self.compute_covariance(b, params, cluster)
            value = MultivariateNormal(omega).log_prob(flat)
            return WithInformation(value, [flat], [jnp.linalg.inv(omega)]) if information else value

        def log_joint(b: PyTree, params: PyTree, rows: PyTree, mask: jax.Array) -> PyTree:
            first, second = log_lik(b, params, rows, mask), log_prior(b, params, rows)
            return (
                WithInformation(*map(operator.add, first, second))
                if information
                else first + second
            )

        return log_joint if self.whole_cluster else RowTerms(log_lik, log_prior)

    def bind_rows(
        self, b: PyTree, params: PyTree, rows: PyTree, *mask: jax.Array
    ) -> tuple[jax.Array, MomentFunction, jax.Array, jax.Array | bool]:
        """Flat latents, their moment function, the responses (0 if unobserved) and their mask."""
        flat, unravel = ravel_pytree(b)
        # A vector is passed unchanged: a reshape would hide its entries from the tracer.
        restore = (lambda x: x) if isinstance(b, jax.Array) and b.ndim == 1 else unravel
        y = replace_missing_with_nan(jnp.asarray(rows[self.response.column]), jnp)
        is_observed: jax.Array | bool = mask[0] if mask else True
        if self.response.observed is not None:
            is_observed = is_observed & (rows[self.response.observed] != 0)
        if is_observed is not True:
            is_observed = jnp.expand_dims(is_observed, range(jnp.ndim(is_observed), y.ndim))
            y = jnp.where(is_observed, y, 0)

        def compute_moments(flat: jax.Array) -> Moments:
            result = self.predict(restore(flat), params, rows, *mask)
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise TypeError("predict must return a pair: the mean and the variance.")
            mean, variance = result
            if jnp.shape(mean) != y.shape or jnp.shape(variance) not in {(), y.shape}:
                raise ValueError(
                    f"predict must return a mean and a variance of the response's shape {y.shape}, "
                    f"not {jnp.shape(mean)} and {jnp.shape(variance)}."
                )
            if is_observed is True:
                return Moments(mean, jnp.broadcast_to(variance, y.shape) * 1.0)
            # A dose row's variance may be zero, which would make its derivatives NaN.
            variance = jnp.where(is_observed, variance, jnp.ones(y.shape, flat.dtype))
            return Moments(jnp.where(is_observed, mean, 0.0), variance)

        return flat, compute_moments, y, is_observed

    def compute_covariance(self, b: PyTree, params: PyTree, cluster: PyTree) -> jax.Array:
        """The covariance of the flat latents `b`."""
        return build_covariance(self.omega(params, cluster), b, self.is_reordered)

    def describe_invalid_row(
        self, model: ModelSpec, params: object, data: object, clusters: np.ndarray | None
    ) -> str:
        """Describe the first row of `clusters` that has no density at the initial latents."""
        params = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, params)

        def evaluate_row(b: PyTree, rows: PyTree, *mask: jax.Array) -> dict[str, jax.Array]:
            flat, predict, y, _ = self.bind_rows(b, params, rows, *mask)
            return predict(flat)._asdict() | {"response": y}

        labels, cluster = get_cluster_labels(data), extract_rows(data)[1]
        b = jax.tree.map(lambda x: np.full((len(labels), *np.shape(x)), x, float), model.latent)
        values = map_rows(evaluate_row, model, b, data)
        is_valid = (values["variance"] > 0) & np.isfinite(np.stack([*values.values()])).all(axis=0)
        entries = np.argwhere(~is_valid)
        entries = entries if clusters is None else entries[clusters[cluster[entries[:, 0]]]]
        if not len(entries):
            return ""
        first, row_count = tuple(entries[0]), len(np.unique(entries[:, 0]))
        mean, variance, y = (values[name][first] for name in ("mean", "variance", "response"))
        others = f" {row_count - 1} more rows are invalid." if row_count > 1 else ""
        return (
            f"In row {first[0]} (counting from 0), of cluster {labels[cluster[first[0]]]}, predict "
            f"returns the mean {mean:g} and the residual variance {variance:g} for "
            f"{'a missing response' if np.isnan(y) else f'the response {y:g}'}.{others} All three "
            "must be finite, and the variance positive. A proportional error is zero where the "
            "mean is: add an additive term, or leave such rows out with observed=."
        )
