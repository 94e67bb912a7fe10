"""Predictions, residuals and shrinkage of a model given by its predictions."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from laplace_jax.aliases import PyTree
from laplace_jax.api.result import Fit
from laplace_jax.data.units import get_cluster_labels
from laplace_jax.diagnostics.plots import Figure, import_pyplot
from laplace_jax.distributions.omega import get_zero_variance
from laplace_jax.inference.table import Table
from laplace_jax.integrands.predictions import Predictions
from laplace_jax.integrands.rows import extract_rows, map_rows


@dataclass(frozen=True)
class GoodnessOfFit:
    """What `goodness_of_fit` returns.

    Attributes:
        table: For each observed row, in the table's order: its `row` number and `cluster`, the
            response `y`, the predictions `pred` at b = 0 and `ipred` at the mode, and the
            individual and conditional weighted residuals `iwres` and `cwres`.
        shrinkage: For each latent, one minus the SD of its modes over its SD in the model.
            NaN if that SD is zero.
        residual_shrinkage: One minus the SD of `iwres`.
    """

    table: Table
    shrinkage: np.ndarray
    residual_shrinkage: float
    _columns: dict[str, np.ndarray]

    def __repr__(self) -> str:
        latents = ", ".join(f"{fraction:.1%}" for fraction in self.shrinkage)
        residuals = f"{self.residual_shrinkage:.1%}"
        return f"Shrinkage: latents {latents}; residuals {residuals}\n{self.table}"

    def plot(self, time: str | None = None) -> Figure:
        """The usual four panels, by matplotlib. `time` names the column to plot `cwres` against."""
        figure, panels = import_pyplot().subplots(2, 2, figsize=(7.5, 6.5), layout="constrained")
        table = self.table
        order = ("row", table["row"]) if time is None else (time, self._columns[time][table["row"]])
        population = "population prediction", table["pred"]
        individual = "individual prediction", table["ipred"]
        for axes, (name, x) in zip(panels[0], [population, individual], strict=True):
            axes.axline((x.mean(), x.mean()), slope=1, color="0.6", linewidth=1)
            axes.plot(x, table["y"], ".", alpha=0.6)
            axes.set(xlabel=name, ylabel="observed")
        for axes, (name, x) in zip(panels[1], [population, order], strict=True):
            for height, style in [(0, "-"), (-2, "--"), (2, "--")]:
                axes.axhline(height, color="0.6", linewidth=1, linestyle=style)
            axes.plot(x, table["cwres"], ".", alpha=0.6)
            axes.set_xlabel(name, parse_math=False)
            axes.set_ylabel("conditional weighted residual")
        return figure


def goodness_of_fit(fit: Fit) -> GoodnessOfFit:
    """Diagnostics for a fit of a `Model.from_predictions`, at the modes of the fit's method."""
    predictions = getattr(fit.model, "predictions", None)
    if predictions is None:
        raise TypeError("goodness_of_fit needs a fit of a Model.from_predictions.")
    rows, cluster = extract_rows(fit.data)
    values = _evaluate_rows(predictions, fit)
    observed = np.flatnonzero(values["is_observed"])
    names = "y", "pred", "ipred", "variance", "gradient", "modes", "cholesky"
    y, pred, ipred, variance, gradient, modes, cholesky = (values[name][observed] for name in names)
    sd, cluster = np.sqrt(variance), cluster[observed]
    iwres = (y - ipred) / sd
    # Linearised at the mode, y has mean ipred - f′b and covariance f′Ωf′ᵀ + v.
    residuals = iwres + np.einsum("ri,ri->r", gradient, modes) / sd
    loadings = np.einsum("ri,rij->rj", gradient, cholesky) / sd[:, None]
    cwres = _whiten_residuals(residuals, loadings, cluster)

    first_rows = np.unique(cluster, return_index=True)[1]
    latent_sd = np.linalg.norm(cholesky[first_rows], axis=2)
    is_degenerate = latent_sd**2 < 2 * get_zero_variance(cholesky.dtype)
    standardised = np.where(is_degenerate, np.nan, modes[first_rows] / latent_sd)
    columns = {"row": observed, "cluster": get_cluster_labels(fit.data)[cluster], "y": y}
    return GoodnessOfFit(
        Table(columns | {"pred": pred, "ipred": ipred, "iwres": iwres, "cwres": cwres}),
        1 - standardised.std(axis=0, ddof=1),
        float(1 - iwres.std(ddof=1)),
        rows,
    )


def _whiten_residuals(r: np.ndarray, u: np.ndarray, cluster: np.ndarray) -> np.ndarray:
    """(I + U Uᵀ)^(-1/2) r for each cluster, by the eigendecomposition of the small matrix Uᵀ U."""

    def sum_by_cluster(terms: np.ndarray) -> np.ndarray:
        sums = np.zeros((cluster.max() + 1, *terms.shape[1:]))
        np.add.at(sums, cluster, terms)
        return sums

    eigenvalues, vectors = np.linalg.eigh(sum_by_cluster(u[:, :, None] * u[:, None]))
    scale = np.sqrt(1 + np.maximum(eigenvalues, 0))
    projection = np.einsum("cij,ci->cj", vectors, sum_by_cluster(u * r[:, None]))
    correction = np.einsum("cij,cj->ci", vectors, projection / (scale * (1 + scale)))
    return r - np.einsum("ri,ri->r", u, correction[cluster])


def _evaluate_rows(predictions: Predictions, fit: Fit) -> dict[str, np.ndarray]:
    params = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, fit.params)

    def evaluate_row(b: PyTree, rows: PyTree, *mask: jax.Array) -> dict[str, jax.Array]:
        flat, predict, y, is_observed = predictions.bind_rows(b, params, rows, *mask)
        if y.ndim > len(mask):
            raise ValueError("goodness_of_fit needs one number as each row's response.")
        jacobians, moments = jax.jacfwd(lambda x: (predict(x),) * 2, has_aux=True)(flat)
        cholesky = jnp.linalg.cholesky(predictions.compute_covariance(b, params, rows))
        return {
            "is_observed": jnp.broadcast_to(is_observed, y.shape),
            "modes": jnp.broadcast_to(flat, y.shape + flat.shape),
            "cholesky": jnp.broadcast_to(cholesky, y.shape + cholesky.shape),
            "y": y,
            "pred": predict(jnp.zeros_like(flat)).mean,
            "ipred": moments.mean,
            "variance": moments.variance,
            "gradient": jacobians.mean,
        }

    return map_rows(evaluate_row, fit.model, fit.marginal.mode, fit.data)
