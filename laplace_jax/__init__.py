"""Integrate out latent variables in JAX."""

from laplace_jax.api.compare import compare
from laplace_jax.api.fit import FitWarning, fit
from laplace_jax.api.model import Model
from laplace_jax.api.result import Fit
from laplace_jax.data.factored import Factored
from laplace_jax.data.group import group
from laplace_jax.data.grouped import Grouped
from laplace_jax.diagnostics.clusters import ClusterDiagnosis
from laplace_jax.diagnostics.diagnose import Diagnosis, diagnose
from laplace_jax.distributions import families
from laplace_jax.engine.integrate import expectation, integrate
from laplace_jax.engine.marginal import Marginal, marginal
from laplace_jax.engine.result import Result
from laplace_jax.formulas.glmm import glmm
from laplace_jax.methods.importance import Importance
from laplace_jax.methods.laplace import Laplace
from laplace_jax.methods.linearisations import FO, FOCE
from laplace_jax.methods.quadrature import Quadrature
from laplace_jax.optimization.markers import covariance, fixed, integrated, interval, positive
from laplace_jax.pk.goodness import goodness_of_fit
from laplace_jax.solvers.newton import Newton
from laplace_jax.solvers.status import IntegrationError, Status

__all__ = [
    "FO",
    "FOCE",
    "ClusterDiagnosis",
    "Diagnosis",
    "Factored",
    "Fit",
    "FitWarning",
    "Grouped",
    "Importance",
    "IntegrationError",
    "Laplace",
    "Marginal",
    "Model",
    "Newton",
    "Quadrature",
    "Result",
    "Status",
    "compare",
    "covariance",
    "diagnose",
    "expectation",
    "families",
    "fit",
    "fixed",
    "glmm",
    "goodness_of_fit",
    "group",
    "integrate",
    "integrated",
    "interval",
    "marginal",
    "positive",
]
