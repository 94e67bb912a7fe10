"""The covariance of one random term, as standard deviations and correlations."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from laplace_jax.aliases import PyTree
from laplace_jax.optimization.markers import Bijector, Covariance


@dataclass(frozen=True, eq=False)
class RandomEffectCovariance(Covariance):
    """The model sees `sd`, `corr` and a `root` of the covariance, which stays finite at zero.

    Attributes:
        basis: Maps the effects that `start` describes to those of the formula, or None if they
            are the same. It centres covariates that lie far from zero.
    """

    basis: np.ndarray | None = None

    def list_entries(self) -> list[tuple[tuple[int, ...], Bijector]]:
        pairs = (pair for pair, _ in super().list_entries())
        return [((i, j), Bijector(0) if i == j else Bijector(-1, 1)) for i, j in pairs]

    def constrain(self, coordinates: jax.Array) -> PyTree:
        sd, directions = self.compute_factors(coordinates)
        root = sd[:, None] * directions
        if self.basis is not None:
            root = self.basis @ root
            sd = jnp.linalg.norm(root, axis=1)
            directions = root / sd[:, None]
        corr = jnp.where(np.eye(len(sd), dtype=bool), 1, directions @ directions.T)
        return {"sd": sd, "corr": corr, "root": root}

    def extract_entries(self, value: PyTree) -> jax.Array:
        rows, columns = self._indices
        return jnp.where(rows == columns, value["sd"][rows], value["corr"][rows, columns])

    def assemble_entries(self, values: np.ndarray, errors: bool = False) -> PyTree:
        matrix = super().assemble_entries(values)
        corr = np.where(np.eye(len(matrix), dtype=bool), float(not errors), matrix)
        return {"sd": np.diag(matrix).copy(), "corr": corr}

    def compute_entries(self, coordinates: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The SDs and correlations, and `root`."""
        value = self.constrain(coordinates)
        return self.extract_entries(value), value["root"]

    def round_to_boundary(self, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The exact entries of a singular covariance, and a mask of those on their boundary."""
        rows, columns = self._indices
        is_zero = entries[rows == columns] == 0
        is_unit = (rows != columns) & (np.abs(entries) > 1 - 1e-7)
        is_undefined = (rows != columns) & (is_zero[rows] | is_zero[columns])
        exact = np.where(is_undefined, np.nan, np.where(is_unit, np.sign(entries), entries))
        return exact, ~is_undefined & (is_unit | (is_zero[rows] & is_zero[columns]))
