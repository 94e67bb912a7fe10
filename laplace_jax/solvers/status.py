"""The status codes of an integral, with the cause and remedy of each failure."""

import enum

import jax
import jax.numpy as jnp


class Status(enum.IntEnum):
    """The outcome of one integral. `Status(int(code)).message` gives its cause and remedy."""

    OK = 0
    NONFINITE_START = 1
    MAX_STEPS = 2
    NO_MAXIMUM = 3
    FLAT = 4
    STALLED = 5
    MODE_ON_BOUND = 6
    MASS_OUTSIDE_BOUNDS = 7
    CORRECTION_TOO_LARGE = 8
    NONPOSITIVE_AMPLITUDE = 9
    NONFINITE_VALUE = 10
    MISSING_DATA = 11
    INDEX_OUT_OF_RANGE = 12

    @property
    def message(self) -> str:
        """The cause and the remedy."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.OK: "The integral succeeded.",
    Status.NONFINITE_START: (
        "The log integrand, or one of its first two derivatives, is NaN or infinite at the "
        "starting point. Start inside the function's domain, and check for a variance of zero and "
        "for missing values (NaN) in the data."
    ),
    Status.MAX_STEPS: (
        "Newton's method ran out of steps before it reached a mode. Start nearer to the mode, "
        "or allow more steps with solver=Newton(max_steps=...)."
    ),
    Status.NO_MAXIMUM: (
        "The log integrand keeps rising, so it has no maximum and the integral may be infinite. "
        "Check its sign, and that every latent variable has a proper prior."
    ),
    Status.FLAT: (
        "The curvature vanishes where the log integrand levels off, so no Gaussian fits it. "
        "Give every latent variable a proper prior, or remove those that are not identified."
    ),
    Status.STALLED: (
        "No step improves the log integrand although its gradient is not zero: it has a kink, a "
        "jump or the edge of its domain here, or rounding hides the mode. Smooth the function, "
        "transform the latent variables so that they are unconstrained, or use float64."
    ),
    Status.MODE_ON_BOUND: (
        "The maximum lies on or beyond a bound, and every method needs a mode inside the box. "
        "Check the bounds, or transform the variable (log or logit) and add the log Jacobian."
    ),
    Status.MASS_OUTSIDE_BOUNDS: (
        "Over 1% of Laplace's Gaussian lies outside the bounds. "
        "Use method=Quadrature(), which integrates over the box."
    ),
    Status.CORRECTION_TOO_LARGE: (
        "The correction exceeds half the number of latent variables, so the expansion has broken "
        "down and would not improve on Laplace. Use method=Quadrature()."
    ),
    Status.NONPOSITIVE_AMPLITUDE: (
        "The amplitude makes the integral zero or negative, so it has no logarithm. "
        "Add a constant to the amplitude, and subtract its integral afterwards."
    ),
    Status.NONFINITE_VALUE: (
        "A mode was found, but the method met a NaN or infinite value near it. Check the amplitude "
        "and, for the correction, that the log integrand has four finite derivatives."
    ),
    Status.MISSING_DATA: (
        "The model reads a column with a missing value in this cluster. "
        "Drop or fill that row; a call outside jit names it."
    ),
    Status.INDEX_OUT_OF_RANGE: (
        "An index is beyond the end of an array. Indices count from 0, so subtract 1 from labels "
        "that count from 1, or give the column as text. To clamp an index, use jnp.clip."
    ),
}


class IntegrationError(RuntimeError):
    """Raised by `raise_for_status` for a failed integral."""


def select_first_failure(status: jax.Array, *checks: tuple[jax.Array, int]) -> jax.Array:
    """Where `status` is OK, the code of the first (condition, code) whose condition holds."""
    for condition, code in checks:
        status = jnp.where((status == int(Status.OK)) & condition, int(code), status)
    return status
