"""A model with latent variables for each cluster, or for each level of several factors."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import jax

from laplace_jax.aliases import PyTree, UserFunction
from laplace_jax.diagnostics.clusters import ClusterDiagnosis, diagnose_clusters
from laplace_jax.diagnostics.report import DEFAULT_TOLERANCE
from laplace_jax.distributions.omega import has_unsorted_keys
from laplace_jax.engine.expectation import compute_model_means
from laplace_jax.integrands.predictions import Predictions
from laplace_jax.integrands.spec import FactorPriors, ModelSpec, ResponseColumn, RowTerms
from laplace_jax.methods.laplace import Laplace
from laplace_jax.methods.method import Method
from laplace_jax.solvers.newton import Newton


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Model(ModelSpec):
    """Independent clusters, each with latent variables of its own. See also `from_rows`.

    Args:
        log_f: `log_f(b, params, cluster)`, the log joint density of one cluster's data and its
            latents `b`. On grouped data it is compiled once for each distinct cluster size.
        latent: One cluster's starting value: a number, an array or a pytree.
        bounds: `(lower, upper)` for the latents, as for `integrate`.
        masked: Call `log_f(b, params, cluster, mask)` on clusters padded to a few sizes. The
            padding comes last, repeats the last real row, and is false in `mask`.
    """

    predictions: Predictions | None = field(default=None, metadata={"static": True}, kw_only=True)

    @classmethod
    def from_rows(
        cls,
        log_lik: UserFunction,
        log_prior: UserFunction | Mapping[str, UserFunction],
        latent: PyTree,
        bounds: tuple[PyTree, PyTree] | None = None,
    ) -> "Model":
        """A model whose rows are independent given the latents. This is the fastest form.

        For nested or crossed factors, `log_prior` and `latent` are dicts keyed by factor, and
        `log_lik` gets the dict of its row's levels' latents.

        Args:
            log_lik: `log_lik(b, params, row)`, where `row` is a dict with one row of each column.
            log_prior: `log_prior(b, params, cluster)`, where `cluster` is a dict of the
                `cluster_columns`.
            latent: One cluster's starting value.
            bounds: `(lower, upper)` for the latents.
        """
        priors = FactorPriors(log_prior) if isinstance(log_prior, Mapping) else log_prior
        return cls(RowTerms(log_lik, priors), latent, bounds)

    @classmethod
    def from_predictions(
        cls,
        predict: UserFunction,
        omega: UserFunction,
        latent: PyTree,
        response: str = "y",
        observed: str | None = None,
        whole_cluster: bool = False,
    ) -> "Model":
        """A nonlinear model with Gaussian errors and latents, which `FO` and `FOCE` can also take.

        Args:
            predict: `predict(b, params, row)`, the mean and the variance of one row's response.
            omega: `omega(params, cluster)`, the covariance of the latents, whose mean is zero.
                A number or a vector is taken as independent variances, and a pytree like `latent`
                as those of its leaves. A variance of zero removes that latent.
            latent: One cluster's starting value.
            response: The column of responses.
            observed: A boolean column. Rows where it is false, such as doses, reach `predict`
                but add no term, and may lack a response.
            whole_cluster: Call `predict(b, params, rows, mask)` for all of a cluster's rows at
                once, in order and with padding last, for models that carry state between rows.
        """
        predictions = Predictions(
            predict,
            omega,
            ResponseColumn(response, observed),
            whole_cluster,
            has_unsorted_keys(latent),
        )
        return cls(
            predictions.build_log_f(),
            latent,
            masked=whole_cluster,
            response=predictions.response,
            predictions=predictions,
        )

    def expectation(
        self,
        g: UserFunction | Mapping[str, UserFunction],
        params: PyTree,
        data: PyTree,
        method: Method | str = "auto",
        solver: Newton = Newton(),
        start: PyTree = None,
    ) -> PyTree:
        """Each cluster's posterior mean of `g(b, params, cluster)`; see `lj.expectation`.

        `cluster` is the dict of cluster columns or, for a whole-cluster function on stacked
        arrays, the cluster's data. The result is g's pytree with a leading axis for the cluster.
        With several factors, g and the result are dicts keyed by factor, as `log_prior` is.
        """
        return compute_model_means(self, g, params, data, method, solver, start)

    def diagnose(
        self,
        params: PyTree,
        data: PyTree,
        method: Method = Laplace(),
        solver: Newton = Newton(),
        start: PyTree = None,
        tolerance: float = DEFAULT_TOLERANCE,
    ) -> ClusterDiagnosis:
        """Say whether `marginal` is within `tolerance` of each cluster's log integral."""
        return diagnose_clusters(self, params, data, method, solver, start, tolerance)
