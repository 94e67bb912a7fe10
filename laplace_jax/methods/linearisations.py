"""FO and FOCE (Wang, 2007), the linearisations of pharmacometrics, with all constants kept."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

from laplace_jax.integrands.integrand import IntegralBatch
from laplace_jax.integrands.predictions import MomentFunction, Moments, Predictions
from laplace_jax.integrands.spec import ModelSpec
from laplace_jax.methods.laplace import Laplace
from laplace_jax.methods.method import Estimate, Method
from laplace_jax.solvers.implicit import GaussianApproximation


class _Linearisation(Method):
    transforms_model = True

    def count_points(self, dimension: int) -> int:
        return 0

    def _get_predictions(self, model: ModelSpec) -> Predictions:
        if (predictions := getattr(model, "predictions", None)) is None:
            raise TypeError(f"{self} needs means and variances: use Model.from_predictions.")
        return predictions


@jax.tree_util.register_static
@dataclass(frozen=True)
class FO(_Linearisation):
    """First order: the exact marginal with the mean linearised, and the variance held, at b = 0."""

    def transform_model(self, model: ModelSpec) -> ModelSpec:
        return replace(model, log_f=self._get_predictions(model).build_log_f(_linearise_at_zero))

    def estimate_integral(self, batch: IntegralBatch, gaussian: GaussianApproximation) -> Estimate:
        return Laplace().estimate_integral(batch, gaussian)


@jax.tree_util.register_static
@dataclass(frozen=True)
class FOCE(_Linearisation):
    """First-order conditional estimation: Laplace's formula with H = Ω⁻¹ + Σ f′f′ᵀ/v.

    Args:
        interaction: The variance v follows the latents, and H gains Σ v′v′ᵀ/2v². Otherwise v is
            held at b = 0, in the search for the mode too.
    """

    interaction: bool = True

    def transform_model(self, model: ModelSpec) -> ModelSpec:
        approximate = None if self.interaction else _fix_variance_at_zero
        return replace(
            model, log_f=self._get_predictions(model).build_log_f(approximate, information=True)
        )

    def estimate_integral(self, batch: IntegralBatch, gaussian: GaussianApproximation) -> Estimate:
        information = batch.integrand.compute_information(gaussian.mode)
        return Laplace().estimate_integral(batch, gaussian._replace(negative_hessian=information))


def _linearise_at_zero(curve: MomentFunction) -> MomentFunction:
    def evaluate(b: jax.Array) -> Moments:
        # The Jacobian is free of b, so it is found once and not in every Newton step.
        jacobian, centre = jax.jacfwd(lambda x: (curve(x),) * 2, has_aux=True)(jnp.zeros_like(b))
        return centre._replace(mean=centre.mean + jacobian.mean @ b)

    return evaluate


def _fix_variance_at_zero(curve: MomentFunction) -> MomentFunction:
    return lambda b: curve(b)._replace(variance=curve(jnp.zeros_like(b)).variance)
