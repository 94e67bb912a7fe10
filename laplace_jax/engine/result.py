"""What `integrate` returns."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np

from laplace_jax.aliases import Array, PyTree
from laplace_jax.engine.problem import Problem
from laplace_jax.methods.outcome import Outcome, mask_with_nan
from laplace_jax.solvers.status import IntegrationError, Status

_NAMES_SHOWN = 5


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class Result:
    """An integral, as an immutable pytree.

    Attributes:
        log_value: The log of the integral. On failure it and its derivatives are NaN.
        mode: The maximum of the log integrand, shaped like the start; NaN if none was found.
        covariance: The inverse negative Hessian there, q by q, in the order of `jax.tree.leaves`.
        correction: The O(1/N) term in `log_value`, or None if it was not asked for.
        standard_error: Of `log_value` under `Importance`, otherwise None.
        effective_draws: The effective sample size under `Importance`, otherwise None. If it is a
            small part of the draws, a few weights dominate and the standard error is too low.
        status: A `Status` code.
        steps: The number of Newton steps.
    """

    log_value: jax.Array
    mode: PyTree
    covariance: PyTree
    correction: jax.Array | None
    standard_error: jax.Array | None
    effective_draws: jax.Array | None
    status: jax.Array
    steps: jax.Array

    @property
    def ok(self) -> jax.Array:
        """Whether the status is `OK`."""
        return self.status == int(Status.OK)

    def raise_for_status(self) -> None:
        """Raise `IntegrationError`, with cause and remedy, if anything failed."""
        if isinstance(self.status, jax.core.Tracer):
            raise TypeError(
                "raise_for_status needs concrete values. Return the result from the jitted or "
                "vmapped function and call it there, or use `ok` inside."
            )
        if failures := self._describe_failures():
            raise IntegrationError("\n".join(failures))

    def __repr__(self) -> str:
        name = type(self).__name__
        # JAX also builds pytrees of shapes and of placeholders.
        if not all(map(_is_concrete, jax.tree.leaves(self))) or not _is_concrete(self.status):
            return f"{name}(log_value={self.log_value!r}, status={self.status!r})"
        with np.printoptions(threshold=8, edgeitems=3):
            return "\n".join([f"{name}({self._format_headline()})", *self._describe_failures()])

    def _format_headline(self) -> str:
        mode = jax.tree.map(lambda leaf: np.asarray(leaf)[()], self.mode)
        with np.printoptions(legacy="1.25"):
            error = "" if self.standard_error is None else f" ± {self.standard_error}"
            return (
                f"log_value={self.log_value}{error}, mode={mode}, ok={self.ok}, steps={self.steps}"
            )

    def _describe_failures(self) -> list[str]:
        return describe_failures(self.status, ("entry", "entries"), lambda index: str(list(index)))


def build_result_fields(problem: Problem, outcome: Outcome) -> dict[str, PyTree]:
    """The fields of a `Result` for every integral, with NaN for whatever failed."""
    estimate, gaussian, has_mode, steps = outcome
    optional = {
        name: getattr(estimate, name)
        for name in ("correction", "standard_error", "effective_draws")
    }
    return jax.tree.map(lambda value: mask_with_nan(has_mode, value), optional) | {
        "log_value": mask_with_nan(estimate.status == Status.OK, estimate.log_value),
        "mode": problem.unflatten_modes(gaussian.mode, has_mode),
        "covariance": problem.compute_covariances(gaussian.negative_hessian, has_mode),
        "status": estimate.status,
        "steps": steps,
    }


def describe_failures(
    status: Array, nouns: tuple[str, str], format_index: Callable[[tuple[int, ...]], str]
) -> list[str]:
    """One line for each kind of failure."""
    status, lines = np.asarray(status), []
    for code in map(Status, np.unique(status[status != Status.OK])):
        where = ""
        if status.ndim:
            indices = np.argwhere(status == code)
            names = [format_index(tuple(index.tolist())) for index in indices[:_NAMES_SHOWN]]
            more = f" and {len(indices) - len(names)} more" if len(indices) > len(names) else ""
            where = f" in {nouns[len(indices) > 1]} {', '.join(names)}{more}"
        lines.append(f"{code.name}{where}: {code.message}")
    return lines


def _is_concrete(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and not isinstance(leaf, jax.core.Tracer)
