"""The profile likelihood of one parameter.

The likelihood is maximised with a quadratic penalty on the parameter's distance from a target. At
that maximum the other parameters are optimal for its value, so the point lies exactly on the
profile. This serves any function of the coordinates, such as an entry of a covariance.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from laplace_jax.diagnostics.plots import import_pyplot
from laplace_jax.inference.plots import Figure
from laplace_jax.optimization.boundary import reset_covariance
from laplace_jax.optimization.markers import Bijector
from laplace_jax.optimization.maximise import Optimum
from laplace_jax.optimization.objective import Objective, PenaltyTerms
from laplace_jax.optimization.search import run_preconditioned_lbfgs
from laplace_jax.tracing.cached import compile_function

_PENALTY_WEIGHT = 10.0
_MAX_POINTS, _MAX_FLAT_STEPS = 100, 3
_Z_SPACING = 0.4
_LARGE_LOGIT = 5.0

type _EntryMap = Callable[[np.ndarray], tuple[float, np.ndarray]]
"""The profiled parameter on its unconstrained scale, with its gradient in the coordinates."""


@dataclass(frozen=True)
class Profile:
    """Points on a profile, in ascending order of the parameter.

    Attributes:
        values: The parameter, on its natural scale.
        z: The signed square root of twice the drop in the log-likelihood.
        interval: Where z reaches the level's normal quantile. An end is the limit of the
            parameter's range if z levels off before that, and NaN if the model fails first.
    """

    name: str
    level: float
    values: np.ndarray
    z: np.ndarray
    interval: tuple[float, float]

    def plot(self) -> Figure:
        """A matplotlib figure. The curve is straight where a Wald interval would be exact."""
        figure, axes = import_pyplot().subplots(figsize=(5, 3.6), layout="constrained")
        axes.plot(self.values, self.z, ".-")
        for sign, end in zip((-1, 1), self.interval, strict=True):
            limit = sign * compute_critical_value(self.level)
            axes.axhline(limit, color="0.6", linestyle="--", linewidth=1)
            if np.isfinite(end):
                axes.axvline(end, color="0.6", linewidth=1)
        axes.set_xlabel(self.name, parse_math=False)
        axes.set_ylabel("signed root of the deviance")
        return figure


def compute_critical_value(level: float) -> float:
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level!r}.")
    return float(scipy.special.ndtri((1 + level) / 2))


def compute_profile(objective: Objective, optimum: Optimum, name: str, level: float) -> Profile:
    parameters, point = objective.parameters, optimum.point
    index, limit = parameters.get_index(name), compute_critical_value(level)
    if objective.scale != 1:
        factor = optimum.covariance_factor * objective.scale**0.5
        objective = replace(objective, scale=1.0)
        optimum = optimum._replace(point=objective.evaluate_at(point), covariance_factor=factor)
    # The index is passed as an array, so that all parameters share one compilation.
    bijector, one_hot = parameters.entry_bijectors[index], np.arange(len(parameters)) == index

    def select_entry(x: jax.Array) -> jax.Array:
        return bijector.unconstrain(parameters.compute_entries(x)[jnp.argmax(one_hot)], jnp)

    entry = compile_function(jax.value_and_grad(select_entry), point.coordinates)
    centre = float(entry(point.coordinates)[0]), 0.0
    is_logit = parameters.is_log_odds[index] and parameters.is_constrained[index]
    # On a log scale, a longer step could cross the whole increase in z at once.
    max_step = 1.0 if bijector.is_bounded or is_logit else np.inf
    curve, ends = [centre], []
    for sign in (-1, 1):
        branch = list(_trace_branch(objective, optimum, entry, bijector, sign, limit, max_step))
        ends.append(_find_crossing([centre, *branch], limit, bijector, sign))
        curve += [(x, sign * z) for x, z in branch if np.isfinite(z)]
    x, z = np.array(sorted(curve)).T
    return Profile(name, level, bijector.constrain(x), z, (ends[0], ends[1]))


def _compute_penalty(f: _EntryMap, target: float, weight: float, x: np.ndarray) -> PenaltyTerms:
    value, slope = f(x)
    residual = value - target
    return -weight * residual**2 / 2, -weight * residual * slope, weight**0.5 * slope[:, None]


def _trace_branch(
    objective: Objective,
    optimum: Optimum,
    entry: _EntryMap,
    bijector: Bijector,
    sign: int,
    limit: float,
    max_step: float,
) -> Iterator[tuple[float, float]]:
    """Points (x, |z|) outwards from the optimum. A last z of NaN means that the model failed."""
    parameters, point, z, flat_steps = objective.parameters, optimum.point, 0.0, 0
    x, slope = entry(point.coordinates)
    is_on_boundary, is_log_scale = slope[optimum.is_fixed].any(), np.isfinite(max_step)
    if is_on_boundary and is_log_scale and sign * (slope @ optimum.boundary_side) > 0:
        return
    step = min(max_step, _Z_SPACING * float(np.linalg.norm(optimum.covariance_factor.T @ slope)))
    if is_on_boundary:
        step = max_step if is_log_scale else max(step, abs(x) / 8)
    for _ in range(_MAX_POINTS):
        weight = _PENALTY_WEIGHT / np.square(step)
        penalty = partial(_compute_penalty, entry, x + sign * step, weight)
        penalised = replace(objective, penalties=(*objective.penalties, penalty))
        trial = run_preconditioned_lbfgs(penalised, penalised.evaluate_at(point))
        # The profile may need a covariance to leave a boundary, which requires a restart.
        for _marker, block in parameters.correlated_blocks:
            fisher_z = trial.coordinates[block][parameters.is_correlation[block]]
            if optimum.is_fixed[block].any() or np.abs(fisher_z).max() > 3:
                start = penalised.evaluate_at(reset_covariance(objective, trial, block))
                other = run_preconditioned_lbfgs(penalised, start)
                trial = other if other.value > trial.value else trial
        new_x = float(entry(trial.coordinates)[0])
        drop = optimum.point.value - trial.value + penalty(trial.coordinates)[0]
        new_z = float(np.sqrt(2 * max(drop, 0)))
        # The step across the limit is kept short, as the profile can bend sharply.
        max_increase = _Z_SPACING * (0.5 if new_z > limit else 2.5)
        if new_z - z > max_increase or sign * (new_x - x) < step / 4:
            step /= 3
            continue
        yield new_x, new_z
        # Away from a boundary z is constant at first, unless it has reached the opposite one.
        has_crossed = np.isfinite(bijector.upper - bijector.lower) and sign * new_x > _LARGE_LOGIT
        may_increase = new_z < 0.1 and (is_on_boundary or not is_log_scale) and not has_crossed
        flat_steps = flat_steps + 1 if new_z - z < 1e-3 and not may_increase else 0
        if new_z > limit or flat_steps == _MAX_FLAT_STEPS:
            return
        growth = np.clip(_Z_SPACING / max(new_z - z, 1e-9), 0.5, 4 if may_increase else 2)
        point, x, z, step = trial, new_x, new_z, min(max_step, step * growth)
    yield x, np.nan


def _find_crossing(
    branch: list[tuple[float, float]], limit: float, bijector: Bijector, sign: int
) -> float:
    x, z = np.array(branch).T
    if not (z > limit).any():
        return np.nan if np.isnan(z[-1]) else (bijector.upper if sign > 0 else bijector.lower)
    window = slice(max(0, int(np.argmax(z > limit)) - 3), len(z) - int(np.isnan(z[-1])))
    spline = scipy.interpolate.PchipInterpolator(sign * x[window], z[window])
    return float(bijector.constrain(sign * spline.solve(limit, extrapolate=False)[0]))
