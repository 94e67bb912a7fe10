"""The objective of a fit: the log-likelihood in unconstrained coordinates, plus penalties."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from laplace_jax.aliases import PyTree
from laplace_jax.data.units import get_labels
from laplace_jax.engine.likelihood import Likelihood, LikelihoodEvaluation
from laplace_jax.engine.marginal import describe_cluster_failures
from laplace_jax.engine.problem import Problem
from laplace_jax.engine.threads import map_in_threads
from laplace_jax.methods.method import Method
from laplace_jax.optimization.parameters import Parameters
from laplace_jax.optimization.progress import Progress
from laplace_jax.solvers.newton import ModeSearchResult

FEW_PARAMETERS = 64
"""Up to this parameter count, per-cluster scores cost about as much as the gradient alone."""

type PenaltyTerms = tuple[float, np.ndarray, np.ndarray]
"""Value, gradient, and a factor R such that R Rᵀ is the known part of the negative Hessian."""
type Penalty = Callable[[np.ndarray], PenaltyTerms]


class Iterate(NamedTuple):
    coordinates: np.ndarray
    """The unconstrained parameters."""
    value: float
    """The log-likelihood plus the penalties, or minus infinity if the evaluation failed."""
    gradient: np.ndarray
    score_outer_product: np.ndarray | None
    penalty_factor: np.ndarray
    """The factors R of all penalties, concatenated by column."""
    evaluation: LikelihoodEvaluation

    @property
    def ok(self) -> bool:
        return bool(np.isfinite(self.value))


@dataclass(frozen=True)
class Objective:
    likelihood: Likelihood
    build_problem: Callable[[PyTree, Method], Problem]
    """Traces the model for other data, or another method."""
    data: PyTree
    method: Method
    parameters: Parameters
    has_scores: bool
    penalties: tuple[Penalty, ...]
    progress: Progress
    scale: float
    """Multiplies the objective. It raises the mean weight to 1, since the tolerances of the search
    and of the integration are in standard errors, which small weights would inflate."""
    get_unrestricted: "Callable[[], tuple[Objective, np.ndarray]] | None"
    """Under REML, the objective in all parameters, and a mask of the integrated ones."""
    callback: Callable[[Iterate], None] = lambda _: None
    """Called on each iterate of a search, which it may abort with an exception."""
    fixed_modes: Sequence[ModeSearchResult] | None = None
    """If given, these replace the mode search in each partition."""
    last_failure: list[LikelihoodEvaluation] = field(default_factory=list)
    """Empty, or the last evaluation that failed."""
    last_information: list[np.ndarray] = field(default_factory=list)
    """Empty, or the last observed information: the preconditioner if there are no scores."""

    @property
    def problem(self) -> Problem:
        return self.likelihood.problem

    @property
    def total_weight(self) -> float:
        return self.scale * self.likelihood.total_weight

    def describe_failure(self) -> str:
        status = self.last_failure[0].gather_outcome(lambda outcome: outcome.estimate.status)
        status = np.where(self.likelihood.weights > 0, status, 0)
        if causes := describe_cluster_failures(status, get_labels(self.data)):
            return " ".join(causes)
        if self.last_failure[0].sums[2]:
            return "The integral of a cluster fails in another process."
        source = "log_prior or a gradient" if self.penalties else "The gradient of the likelihood"
        return f"{source} is NaN or infinite."

    def estimate_rounding_error(self, point: Iterate) -> float:
        """In `point.value`. A correlation near ±1 amplifies it by the condition number."""
        if not point.ok:
            return 0.0
        condition = self.parameters.estimate_condition_number(point.coordinates)
        return 1e-9 + 1e-14 * abs(point.value) + 4e-16 * condition * self.total_weight

    def replace_method(self, method: Method) -> "Objective":
        likelihood = self.likelihood
        if method.transforms_model or self.method.transforms_model:
            settings = likelihood.weights, likelihood.executor.is_distributed, likelihood.multistart
            likelihood = Likelihood(self.build_problem(self.data, method), *settings)
        self.problem.check_method(method)
        return replace(self, likelihood=likelihood, method=method, last_failure=[])

    def evaluate_unrestricted(self, point: Iterate, method: Method) -> tuple["Objective", Iterate]:
        """That objective and its value at the modes of `point`, where clusters are independent."""
        assert self.get_unrestricted is not None
        objective, is_integrated = self.get_unrestricted()
        *parts, common = self.problem.format.split_vector(point.evaluation.modes)
        x = np.empty(len(is_integrated))
        x[is_integrated], x[~is_integrated] = common[:, 0], point.coordinates
        objective = objective.replace_method(method)
        return objective, objective(x, np.asarray(objective.problem.format.join_vector(parts)))

    def evaluate_at(self, point: Iterate, step: np.ndarray | float = 0.0) -> Iterate:
        """Evaluate at `point.coordinates + step`, with a warm start from the modes of `point`."""
        return self(point.coordinates + step, point)

    def evaluate_steps(self, point: Iterate, *steps: np.ndarray) -> Iterator[Iterate]:
        """`evaluate_at` for each step, concurrently if one evaluation would leave cores idle."""
        has_scores = self.has_scores and len(self.parameters) <= FEW_PARAMETERS
        evaluate = partial(replace(self, has_scores=has_scores).evaluate_at, point)
        self.likelihood.prepare(point.coordinates, self.method, has_scores)
        batch_size = self.likelihood.max_concurrent_evaluations
        for first in range(0, len(steps), batch_size):
            yield from map_in_threads(evaluate, steps[first : first + batch_size])

    def __call__(self, x: np.ndarray, warm_start: Iterate | np.ndarray | None = None) -> Iterate:
        """Evaluate at the coordinates `x`. `warm_start` is a nearby iterate, or the modes."""
        starts = None
        if isinstance(warm_start, Iterate):
            starts = self.likelihood.get_warm_starts(warm_start.evaluation)
        elif warm_start is not None:
            starts = self.likelihood.scatter_values(warm_start)
        result = self.likelihood.evaluate(x, self.method, self.has_scores, starts, self.fixed_modes)
        value, gradient, factor = result.total, result.gradient, np.zeros((len(x), 0))
        for penalty in self.penalties:
            term, slope, columns = penalty(x)
            value, gradient, factor = value + term, gradient + slope, np.c_[factor, columns]
        parts = (
            value,
            gradient,
            0 if (product := result.score_outer_product) is None else product,
            factor,
        )
        if not all(np.isfinite(np.asarray(part)).all() for part in parts):
            value, self.last_failure[:] = -np.inf, [result]
        value, scale = float(value), self.scale
        self.progress.report_evaluation(value, self.method)
        product = None if product is None else scale * product
        return Iterate(x, scale * value, scale * gradient, product, scale**0.5 * factor, result)
