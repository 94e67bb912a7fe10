"""A model with bounds, on the unbounded scale of a `BoxTransform`."""

from collections.abc import Mapping
from dataclasses import replace

from laplace_jax.aliases import UserFunction
from laplace_jax.integrands.box_transform import BoxTransform
from laplace_jax.integrands.spec import FactorPriors, ModelSpec, RowTerms


def unconstrain_model[Spec: ModelSpec](model: Spec, transform: BoxTransform) -> Spec:
    """The same integrals with no bounds. The priors take the Jacobian."""

    def transform_prior(prior: UserFunction, factor: str | None = None) -> UserFunction:
        return _select_factor(transform, factor).transform_log_density(prior, has_jacobian=True)

    model = replace(model, latent=transform.unconstrain(model.latent), bounds=None)
    if not isinstance(model.log_f, RowTerms):
        return replace(model, log_f=transform_prior(model.log_f))
    log_lik, prior = model.log_f
    if isinstance(prior, Mapping):
        prior = FactorPriors({name: transform_prior(f, name) for name, f in prior.items()})
    else:
        prior = transform_prior(prior)
    return replace(
        model, log_f=RowTerms(transform.transform_log_density(log_lik, has_jacobian=False), prior)
    )


def constrain_argument(
    g: UserFunction, transform: BoxTransform | None, factor: str | None = None
) -> UserFunction:
    """`g(latents, ...)` on the unbounded scale. With a `factor`, it takes that one's latents."""
    if transform is None:
        return g
    return lambda b, *args: g(_select_factor(transform, factor).constrain(b), *args)


def _select_factor(transform: BoxTransform, factor: str | None) -> BoxTransform:
    return (
        transform
        if factor is None
        else BoxTransform(*(x[factor] for x in vars(transform).values()))
    )
