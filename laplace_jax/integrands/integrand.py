"""A batch of independent integrals, as the solvers and the methods see it."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol, Self

import jax

from laplace_jax.linalg.format import HessianFormat
from laplace_jax.tracing.latents import Coordinates


class TaylorExpansion(NamedTuple):
    """A log integrand to second order at `x`."""

    x: jax.Array
    value: jax.Array
    gradient: jax.Array
    negative_hessian: jax.Array


class Box(NamedTuple):
    """Bounds that broadcast against a vector, and are infinite where there is none."""

    lower: jax.Array
    upper: jax.Array


class LaneFunction(Protocol):
    def __call__(self, x: Coordinates) -> jax.Array:
        """Values with the lane last. Each depends on that lane's latents alone."""

    @property
    def max_array_size(self) -> int:
        """Roughly the size of the largest array that a call makes."""


class Integrand(LaneFunction, ABC):
    """The log integrand of each lane, and the way in which its Hessian's entries are found.

    A lane is one block of `format`. An integrand is a pytree of all that it depends on.
    """

    @property
    @abstractmethod
    def format(self) -> HessianFormat: ...

    @abstractmethod
    def compute_value_and_gradient(self, x: jax.Array) -> tuple[jax.Array, jax.Array]: ...

    @abstractmethod
    def compute_taylor_expansion(self, x: jax.Array) -> TaylorExpansion: ...

    @abstractmethod
    def compute_information(self, x: jax.Array) -> jax.Array:
        """The negative Hessian, with the Fisher information for terms that have one."""

    @abstractmethod
    def exclude_lanes[Tree](self, is_excluded: jax.Array, points: Tree) -> tuple[Self, Tree]:
        """An integrand and points with which these lanes cannot put NaN into a shared gradient."""

    @abstractmethod
    def perturb_parameters(self, perturbation: jax.Array) -> Self:
        """Add a zero `perturbation` (parameters, lanes), whose gradient is each lane's score."""


class IntegralBatch(NamedTuple):
    """The integrals of amplitude · exp(integrand) over a box."""

    integrand: Integrand
    ids: jax.Array
    """The index in the whole problem of each lane's integral."""
    box: Box | None = None
    is_empty: jax.Array | None = None
    """Lanes that only pad a chunk. Their mode is a copy, and need not match their integrand."""
    amplitude: LaneFunction | None = None
    observable: LaneFunction | None = None
    """A function with values (k, lanes), whose mean is requested."""
    multiplicity: jax.Array | None = None
    """For each latent, how many identical copies of it the integrand's weighted terms stand for."""

    @property
    def format(self) -> HessianFormat:
        return self.integrand.format
