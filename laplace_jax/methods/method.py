"""The interface of an integration method. A new method is one module with one subclass."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple, Protocol

import jax

from laplace_jax.integrands.integrand import IntegralBatch
from laplace_jax.integrands.spec import ModelSpec
from laplace_jax.solvers.implicit import GaussianApproximation


class Estimate(NamedTuple):
    """One entry per lane. Where `status` is not OK, the value is discarded."""

    log_value: jax.Array
    status: jax.Array
    correction: jax.Array | None = None
    standard_error: jax.Array | None = None
    effective_draws: jax.Array | None = None
    mean: jax.Array | None = None
    """The mean of the batch's observable, if it has one."""


class Rule(Protocol):
    """A pytree that turns the Gaussian approximation at a mode into the log of an integral."""

    def estimate_integral(self, batch: IntegralBatch, gaussian: GaussianApproximation) -> Estimate:
        """Plain differentiable JAX: `gaussian` already carries the derivatives of the mode."""


class Method(Rule, ABC):
    """A rule that users can pass as `method=`. It must be hashable, and a registered pytree."""

    transforms_model: ClassVar[bool] = False
    """Whether it integrates its own version of a model, and so cannot take a bare integrand."""

    @abstractmethod
    def count_points(self, dimension: int) -> int:
        """Its evaluations of the integrand, which order the methods by cost and by accuracy."""

    @property
    def radius(self) -> float | None:
        """How many standard deviations from the mode its points cover, if it has any."""
        return None

    def check_dimension(self, dimension: int) -> None:
        """Raise ValueError if this many latent variables are past the method's limit."""

    def transform_model(self, model: ModelSpec) -> ModelSpec:
        return model

    def to_dynamic_rule(self) -> Rule:
        """The same rule with its size as data, so that all sizes share one compiled program.

        Its only derivative is a single reverse pass.
        """
        return self


def check_method(method: object) -> Method:
    if not isinstance(method, Method):
        raise TypeError(f"method must be, for example, Laplace() or Quadrature(), not {method!r}.")
    return method


def resolve_method(method: Method | str) -> Method | None:
    """None for "auto"."""
    if isinstance(method, str) and method != "auto":
        raise ValueError(f'method must be "auto" or a method such as Laplace(), not {method!r}.')
    return None if isinstance(method, str) else check_method(method)
