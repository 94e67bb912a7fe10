"""Mark how a parameter may vary. The search runs on an unconstrained scale that users never see."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from laplace_jax.aliases import ArrayModule, PyTree
from laplace_jax.integrands.spec import Marker
from laplace_jax.tracing.cached import compute_value_and_jacobian

MAX_FISHER_Z = 13.0
"""A correlation within 1e-11 of ±1. Any closer, and rounding would dominate a prior."""

type Entry = tuple[tuple[int, ...], Bijector]
"""The index and range of one estimated number."""


@dataclass(frozen=True)
class Bijector:
    """A smooth, increasing map from an open interval to the real line."""

    lower: float = -np.inf
    upper: float = np.inf

    @property
    def is_bounded(self) -> bool:
        return bool(np.isfinite(self.lower) or np.isfinite(self.upper))

    def unconstrain[T: (np.ndarray, jax.Array)](self, value: T, xp: ArrayModule = np) -> T:
        if not np.isfinite(self.lower):
            return -xp.log(self.upper - value) if self.is_bounded else value
        above = xp.log(value - self.lower)
        return above - xp.log(self.upper - value) if np.isfinite(self.upper) else above

    def compute_slope(self, value: np.ndarray) -> np.ndarray | float:
        """The derivative of `unconstrain`."""
        return 1 / (value - self.lower) + 1 / (self.upper - value) if self.is_bounded else 1.0

    def constrain[T: (np.ndarray, jax.Array)](self, x: T, xp: ArrayModule = np) -> T:
        if np.isfinite(self.lower) and np.isfinite(self.upper):
            return self.lower + (self.upper - self.lower) * xp.exp(-xp.logaddexp(0.0, -x))
        if np.isfinite(self.lower):
            return self.lower + xp.exp(x)
        return self.upper - xp.exp(-x) if self.is_bounded else x


@dataclass(frozen=True, eq=False)
class Elementwise(Marker):
    """An array whose entries each vary within one interval."""

    start: np.ndarray
    bijector: Bijector = Bijector()
    integrated: bool = False
    names: tuple[str, ...] | None = None
    """One for each entry. The default is its path in the pytree."""

    def list_entries(self) -> list[Entry]:
        """One for each unconstrained coordinate."""
        return [(index, self.bijector) for index in np.ndindex(self.start.shape)]

    def list_coordinate_bijectors(self) -> list[Bijector]:
        """The range of the quantity that each unconstrained coordinate represents."""
        return [self.bijector] * self.start.size

    def unconstrain(self) -> np.ndarray:
        return np.ravel(self.bijector.unconstrain(self.start))

    def constrain(self, x: jax.Array) -> jax.Array:
        return self.bijector.constrain(x, jnp).reshape(self.start.shape)

    def extract_entries(self, value: jax.Array) -> jax.Array:
        return value.ravel()

    def assemble_entries(self, values: np.ndarray, errors: bool = False) -> np.ndarray:
        """The inverse of `extract_entries`, for values or for their standard `errors`."""
        return values.reshape(self.start.shape)[()]

    def push_forward(self, x: np.ndarray, tangents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The entries at `x`, and their derivatives along each column of `tangents`."""
        values = np.array(self.bijector.constrain(x))
        return values, tangents / np.reshape(self.bijector.compute_slope(values), (-1, 1))


@dataclass(frozen=True, eq=False)
class LogOdds(Elementwise):
    """The coefficients of the logit of a probability whose range includes 0 and 1."""

    is_intercept: bool = False
    """Whether there is one coefficient, which is the logit itself."""

    def list_coordinate_bijectors(self) -> list[Bijector]:
        return [Bijector(0, 1)] if self.is_intercept else super().list_coordinate_bijectors()


@dataclass(frozen=True, eq=False)
class Covariance(Marker):
    """A covariance matrix, by its log SDs and the Fisher transforms of its partial correlations.

    No coordinate has units, and each way to be singular is the divergence of one coordinate.
    """

    start: np.ndarray
    diagonal: bool
    names: tuple[str, ...] | None = None

    @property
    def _indices(self) -> tuple[np.ndarray, ...]:
        return (np.diag_indices if self.diagonal else np.tril_indices)(len(self.start))

    def list_entries(self) -> list[Entry]:
        pairs = np.transpose(self._indices).tolist()
        return [((i, j), Bijector(0) if i == j else Bijector()) for i, j in pairs]

    def list_coordinate_bijectors(self) -> list[Bijector]:
        return [Bijector(0) if i == j else Bijector(-1, 1) for (i, j), _ in self.list_entries()]

    def unconstrain(self) -> np.ndarray:
        sds = np.sqrt(np.diag(self.start))
        factor = np.linalg.cholesky(self.start / np.outer(sds, sds))
        remaining = np.sqrt(np.cumsum(factor[:, ::-1] ** 2, axis=1)[:, ::-1])
        partial = np.tril(factor, -1) / np.where(remaining > 0, remaining, 1)
        return (np.arctanh(partial) + np.diag(np.log(sds)))[self._indices]

    def constrain(self, x: jax.Array) -> jax.Array:
        if self.diagonal:
            return jnp.diag(jnp.exp(2 * x))
        sds, factor = self.compute_factors(x)
        return jnp.where(np.eye(len(sds)) == 1, 1, factor @ factor.T) * jnp.outer(sds, sds)

    def compute_factors(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The SDs, and the Cholesky factor of the correlations."""
        if len(self.start) == 1:
            return jnp.exp(x), jnp.ones((1, 1))
        triangle = jnp.zeros(self.start.shape).at[self._indices].set(x)
        sds = jnp.exp(jnp.diag(triangle))
        z = jnp.clip(jnp.tril(triangle, -1), -MAX_FISHER_Z, MAX_FISHER_Z)
        log_cosh, partial = jnp.log(jnp.cosh(z)), jnp.tanh(z) + np.eye(len(sds))
        return sds, partial * jnp.exp(log_cosh - jnp.cumsum(log_cosh, axis=1))

    def extract_entries(self, value: jax.Array) -> jax.Array:
        return value[self._indices]

    def assemble_entries(self, values: np.ndarray, errors: bool = False) -> np.ndarray:
        matrix = np.zeros(self.start.shape)
        matrix[self._indices] = matrix[self._indices[::-1]] = values
        return matrix

    def push_forward(self, x: np.ndarray, tangents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, jacobian = compute_value_and_jacobian(
            lambda x: self.extract_entries(self.constrain(x)), x
        )
        return values, jacobian @ tangents


@dataclass(frozen=True, eq=False)
class Fixed(Marker):
    value: PyTree


def positive(start: ArrayLike) -> Elementwise:
    """Mark a number or array as positive, such as a standard deviation."""
    return interval(start, 0, np.inf)


def interval(start: ArrayLike, lower: float, upper: float) -> Elementwise:
    """Mark a number or array as lying strictly between two numbers, which may be infinite."""
    start = np.asarray(start, float)
    if not np.all((float(lower) < start) & (start < float(upper))):
        raise ValueError(f"start must lie strictly between {lower} and {upper}, not {start}.")
    return Elementwise(start, Bijector(float(lower), float(upper)))


def covariance(start: ArrayLike, diagonal: bool = False) -> Covariance:
    """Mark a matrix as a covariance. With `diagonal`, only its variances are estimated."""
    start = np.asarray(start, float)
    if start.ndim != 2 or start.shape[0] != start.shape[1]:
        raise ValueError(f"A covariance must start as a square matrix, not shape {start.shape}.")
    if not np.allclose(start, start.T, atol=0) or not np.all(np.linalg.eigvalsh(start) > 0):
        raise ValueError(f"A covariance must start symmetric and positive definite, not\n{start}")
    if diagonal and np.any(start != np.diag(np.diag(start))):
        raise ValueError(f"A diagonal covariance must start diagonal, not\n{start}")
    return Covariance(start, diagonal)


def integrated(start: ArrayLike) -> Elementwise:
    """Mark a number or array to be integrated out under a flat prior, as REML does."""
    if isinstance(start, Marker):
        raise TypeError("integrated takes plain values, not parameters that are already marked.")
    return Elementwise(np.asarray(start, float), integrated=True)


def fixed(value: PyTree) -> Fixed:
    """Mark a value, or a whole pytree, as known. The model gets it unchanged."""
    if any(isinstance(leaf, Marker) for leaf in jax.tree.leaves(value)):
        raise TypeError("fixed takes plain values, not parameters that are already marked.")
    return Fixed(value)
