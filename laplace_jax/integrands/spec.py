"""The fields of a `Model`, for the code below the public interface."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from laplace_jax.aliases import PyTree, UserFunction


class FactorPriors(dict[str, UserFunction]):
    """A dict that can be a static part of a pytree."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


class Marker:
    """Wraps a starting value to say how `fit` may vary it."""


class RowTerms(NamedTuple):
    """A log integrand that is a prior plus a sum over rows."""

    log_lik: UserFunction
    log_prior: UserFunction | FactorPriors


class ResponseColumn(NamedTuple):
    """A column that may be missing in the rows where the column `observed`, if any, is false."""

    column: str
    observed: str | None


class CommonLatents(NamedTuple):
    """Latents that all clusters share. The model's functions get them as (params, latents)."""

    initial: PyTree
    log_prior: UserFunction | None
    """`log_prior((params, latents))`, or None for a flat prior."""
    weights: np.ndarray | None
    """Of the clusters, or blocks, that these latents join into one integral."""


@dataclass(frozen=True, eq=False)
class ModelSpec:
    log_f: UserFunction | RowTerms = field(metadata={"static": True})
    latent: PyTree
    bounds: tuple[PyTree, PyTree] | None = None
    masked: bool = field(default=False, metadata={"static": True})
    response: ResponseColumn | None = field(default=None, metadata={"static": True}, kw_only=True)

    def __post_init__(self) -> None:
        functions = [*self.log_f] if isinstance(self.log_f, RowTerms) else [self.log_f]
        if len(functions) == 2 and isinstance(functions[1], Mapping):
            functions[1:] = functions[1].values()
        for function in functions:
            if not callable(function):
                raise TypeError(
                    f"A model takes its functions first and then the latent, but got {function!r} "
                    "in place of a function."
                )

    def wrap_functions(self, wrap: Callable[[UserFunction], UserFunction]) -> Self:
        if not isinstance(self.log_f, RowTerms):
            return replace(self, log_f=wrap(self.log_f))
        log_lik, prior = self.log_f
        if isinstance(prior, Mapping):
            priors = FactorPriors({name: wrap(function) for name, function in prior.items()})
            return replace(self, log_f=RowTerms(wrap(log_lik), priors))
        return replace(self, log_f=RowTerms(wrap(log_lik), wrap(prior)))


def check_model(model: object) -> None:
    if not isinstance(model, ModelSpec):
        raise TypeError(f"The first argument must be a Model, not a {type(model).__name__}.")
