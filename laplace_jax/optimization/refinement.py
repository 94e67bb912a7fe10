"""Maximise at each cluster's best mode, by one method or by a sequence of finer ones."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from laplace_jax.methods.method import Method
from laplace_jax.optimization.accuracy import (
    MAX_LOG_LIKELIHOOD_ERROR,
    MAX_STDERR_ERROR,
    SMALL_BUDGET,
    Accuracy,
    compare_rules,
    estimate_cost,
    get_exact_accuracy,
    list_finer_methods,
)
from laplace_jax.optimization.maximise import Optimum, maximise_objective
from laplace_jax.optimization.modes import OtherModes, find_other_modes
from laplace_jax.optimization.objective import Iterate, Objective
from laplace_jax.optimization.sampling_noise import has_few_effective_draws, use_louis_information

_MAX_MODE_ROUNDS, _RULE_MODE_ROUNDS = 20, 3
_CHECKPOINT_INTERVAL = 30
# In standard errors. An optimum that a finer rule moves this far may be worse than the start.
_LARGE_SHIFT = 3.0
# In log-likelihood. A rule that is this wrong at its optimum has maximised its own error. Every
# finer rule has spurious local maxima in such a region, so the next search must not start there.
_LARGE_RULE_ERROR = 10.0


class Solution(NamedTuple):
    objective: Objective
    optimum: Optimum
    log_likelihood: float
    accuracy: Accuracy | None
    """None if it has not been checked yet."""

    @classmethod
    def make_unchecked(cls, objective: Objective, optimum: Optimum) -> "Solution":
        if has_few_effective_draws(objective, optimum):
            optimum = use_louis_information(objective, optimum)
        return cls(objective, optimum, optimum.point.evaluation.total, None)


def maximise_at_best_modes(
    objective: Objective,
    start: Iterate,
    use_all_starts: bool = False,
    should_abort: Callable[[Iterate], bool] = lambda _: False,
) -> tuple[Optimum, OtherModes]:
    """Warm starts track one mode of each cluster, which may stop being its highest."""
    method = objective.method
    for index in range(_MAX_MODE_ROUNDS):
        optimum = maximise_objective(objective, start, should_abort)
        others = find_other_modes(objective, optimum.point, use_all_starts)
        if others.better is None or should_abort(optimum.point):
            return optimum, others
        # A rule covers the modes within the range of its nodes. The others cause a warning.
        if index >= _RULE_MODE_ROUNDS and method.radius is not None:
            is_covered = others.get_missed_mass(method) <= MAX_LOG_LIKELIHOOD_ERROR
            if is_covered or use_all_starts or has_few_effective_draws(objective, optimum):
                return optimum, others
        start = objective(optimum.point.coordinates, others.better)
        if not start.ok:
            break
    problem = optimum.problem or (
        "Some clusters have several modes, and which is the highest keeps changing with the "
        "estimates. Try other starting values, or reparametrise so that each has one mode."
    )
    return Optimum.from_failure(optimum.point, problem), others


def refine_integration(objective: Objective, start: np.ndarray) -> Solution:
    """Fit by Laplace, and then by finer rules for as long as they change the result."""
    exact = get_exact_accuracy(objective)
    methods = [] if exact else list_finer_methods(objective)
    if methods:
        objective.likelihood.prepare(start, methods[0], objective.has_scores)
    watchdog = _Watchdog(objective, methods)
    optimum, others = maximise_at_best_modes(objective, objective(start), bool(methods), watchdog)
    accuracy, finest = exact or Accuracy(), optimum.point
    for index, method in enumerate(methods):
        if accuracy.ok and estimate_cost(objective, method) > SMALL_BUDGET:
            break
        finer_objective = objective.replace_method(method)
        finer = finer_objective.evaluate_at(finest)
        change = abs(finer.value - finest.value) if finest.ok else np.inf
        if optimum.problem is not None:
            # A coarse rule can itself cause the failure, unless a finer one agrees with it.
            is_confirmed = change <= MAX_LOG_LIKELIHOOD_ERROR and not watchdog.has_fired
            if is_confirmed or not (finer.ok or finest.ok):
                break
            accuracy, starts = Accuracy(), watchdog.checkpoints
        elif finer.ok:
            accuracy = compare_rules(finer_objective, optimum, finer, change, method == methods[-1])
            finest, starts = finer, [finer]
        else:
            break
        if watchdog.has_fired or not accuracy.ok:
            is_spurious = objective.method in methods and change > _LARGE_RULE_ERROR
            if is_spurious or optimum.problem or accuracy.shift > _LARGE_SHIFT:
                initial = finer_objective(start)
                starts = [initial] if is_spurious and initial.ok else [initial, *starts]
            objective, best = finer_objective, max(starts, key=lambda point: point.value)
            watchdog = _Watchdog(objective, methods[index + 1 :])
            optimum, others = maximise_at_best_modes(objective, best, True, watchdog)
            finest = optimum.point
        accuracy = replace(accuracy, missed_mass=objective.scale * others.get_missed_mass(method))
        if accuracy.ok and change <= MAX_LOG_LIKELIHOOD_ERROR:
            break
    if optimum.problem is not None:
        accuracy, finest = Accuracy(), optimum.point
    elif objective.method in methods and (
        accuracy.stderr_error >= MAX_STDERR_ERROR or has_few_effective_draws(objective, optimum)
    ):
        optimum = use_louis_information(objective, optimum)
    return Solution(objective, optimum, finest.evaluation.total, accuracy)


class _Watchdog:
    """Aborts a long search whose gains the next finer rule contradicts, or corrects by far more."""

    def __init__(self, objective: Objective, finer_methods: list[Method]) -> None:
        self._objective, self._methods = objective, finer_methods
        self._interval = _CHECKPOINT_INTERVAL + len(objective.parameters)
        self._next_check = objective.progress.evaluation_count + self._interval
        self._last_value, self.has_fired = np.nan, False
        self.checkpoints: list[Iterate] = []
        """Iterates, evaluated by the finer rule."""

    def __call__(self, point: Iterate) -> bool:
        progress = self._objective.progress
        if not self._methods or self.has_fired or progress.evaluation_count < self._next_check:
            return self.has_fired
        finer = self._objective.replace_method(self._methods[0]).evaluate_at(point)
        if self.checkpoints and finer.ok:
            gain = point.value - self._last_value
            finer_gain = finer.value - self.checkpoints[-1].value
            is_contradicted = gain > 0 and finer_gain < gain / 2 - MAX_LOG_LIKELIHOOD_ERROR
            is_within_error = abs(point.value - finer.value) > 0.1 + 10 * abs(gain)
            self.has_fired = is_contradicted or is_within_error
        self.checkpoints = [*sorted(self.checkpoints, key=lambda point: point.value)[-1:], finer]
        self._last_value, self._next_check = point.value, progress.evaluation_count + self._interval
        return self.has_fired
