"""What `fit` returns."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Literal

import cloudpickle
import jax
import numpy as np
import scipy

from laplace_jax.aliases import PyTree, UserFunction
from laplace_jax.data.factored import Factored
from laplace_jax.data.units import get_cluster_labels
from laplace_jax.diagnostics.plots import Figure
from laplace_jax.engine.marginal import Marginal
from laplace_jax.engine.processes import spans_processes
from laplace_jax.inference.conditional import Conditional
from laplace_jax.inference.delta import Derived, propagate_parameters
from laplace_jax.inference.plots import plot_caterpillar
from laplace_jax.inference.profile import Profile, compute_critical_value, compute_profile
from laplace_jax.inference.restricted import extract_estimates
from laplace_jax.inference.summary import Summary, build_covariance_tables
from laplace_jax.inference.table import Table
from laplace_jax.integrands.rows import (
    count_observations,
    extract_rows,
    get_level_columns,
    restore_missing,
    split_by_factor,
)
from laplace_jax.methods.method import Method
from laplace_jax.optimization.accuracy import Accuracy, check_accuracy
from laplace_jax.optimization.context import enter_fit_context, run_methods_in_fit_context
from laplace_jax.optimization.maximise import Optimum
from laplace_jax.optimization.objective import Iterate, Objective
from laplace_jax.optimization.progress import Progress
from laplace_jax.optimization.refinement import Solution
from laplace_jax.optimization.spec import FitSpec
from laplace_jax.tracing.function import find_functions


@run_methods_in_fit_context
class Fit:
    """Estimates and inference, all on the natural scale.

    Attributes:
        params: The estimates, shaped like the start.
        names: The name of each estimated number, in the order of `covariance` and the tables.
        log_likelihood: By the finest rule used, without any `log_prior`.
        converged: Whether the search ended at a proper maximum.
        problem: If not, the cause.
        boundary: The names of the estimates on the edge of their range. For a covariance, a
            diagonal entry stands for a zero variance, and another for a perfect correlation.
        method: The method whose likelihood was maximised.
        evaluations: How many times the fit evaluated the likelihood.
    """

    def __init__(self, spec: FitSpec, solution: Solution) -> None:
        objective, optimum, self.log_likelihood, self._accuracy = self._solution = solution
        self._spec, self._device = spec, jax.default_device.value
        # Under REML the search sees only some of the parameters, and inference sees them all.
        self._parameters = parameters = spec.parameters
        self._estimates = extract_estimates(objective, optimum, parameters.is_integrated)
        x = self._estimates.coordinates
        self._entries = parameters.push_forward(x, np.zeros((len(x), 0)))[0]
        self._sizes = count_observations(
            spec.model, objective.data, find_functions(objective.problem)[0]
        )
        weights = spec.get_cluster_weights()
        self._weights = np.ones(len(self._sizes)) if weights is None else weights
        counts = len(self._sizes), self._sizes.sum(), self._sizes @ self._weights
        self._counts = objective.likelihood.all_reduce_sum(counts)
        self.model, self.data = spec.model, objective.data
        self.params = parameters.build_tree(self._entries.copy())
        self.names = list(parameters.names)
        self.converged, self.problem = optimum.problem is None, optimum.problem
        self.boundary = [self.names[i] for i in np.flatnonzero(self._estimates.boundary_side)]
        self.method: Method = objective.method
        self._finest_method = (self._accuracy and self._accuracy.checked_with) or self.method
        self.evaluations = objective.progress.evaluation_count

    def __getstate__(self) -> bytes:
        """Omits compiled programs and devices. cloudpickle serialises the model's lambdas."""
        if spans_processes(self._spec.mesh):
            raise TypeError("A fit over several processes cannot be pickled: each has some data.")
        state: dict[str, PyTree] = vars(self) | {
            "_spec": self._spec._replace(mesh=None),
            "_device": None,
        }
        for name in ("_conditional", "_unrestricted"):
            state.pop(name, None)
        if solution := state.pop("_solution", None):
            point, *fields = solution.optimum
            state["_saved_optimum"] = point.coordinates, point.value, point.evaluation.modes, fields
        with enter_fit_context():
            return cloudpickle.dumps(state)

    def __setstate__(self, state: bytes) -> None:
        with enter_fit_context():
            vars(self).update(cloudpickle.loads(state))

    @cached_property
    def _solution(self) -> Solution:
        """A copy traces the model again when it first needs the likelihood."""
        coordinates, value, modes, fields = vars(self)["_saved_optimum"]
        objective = self._spec.build_objective(self.method, Progress(False))
        optimum = Optimum(objective(coordinates, modes), *fields)
        if not np.isclose(optimum.point.value, value, rtol=1e-9, atol=1e-3):
            raise RuntimeError(
                f"The model of this copy gives {optimum.point.value:.4f}, but the fit had "
                f"{value:.4f}. A value that its functions close over changed before the copy."
            )
        return Solution(objective, optimum, self.log_likelihood, self._accuracy)

    @property
    def marginal(self) -> Marginal:
        """The `Marginal` at the estimates. Under REML it holds the integrated ones fixed too."""
        return self._conditional.marginal

    @property
    def accuracy(self) -> Accuracy:
        """The error left by `method`. For a method that you chose, it is computed on first use."""
        if self._accuracy is None:
            self._accuracy = check_accuracy(*self._solution[:2])
        return self._accuracy

    @property
    def covariance(self) -> np.ndarray:
        """Of the estimates, from the observed information. NaN on a boundary."""
        factor = self._compute_entry_factor(robust=False)
        return factor @ factor.T

    @property
    def robust_covariance(self) -> np.ndarray:
        """The cluster-robust sandwich, which holds for many clusters even if the model is wrong."""
        factor = self._compute_entry_factor(robust=True)
        return factor @ factor.T

    @property
    def stderr(self) -> PyTree:
        """Standard errors, shaped like `params`: 0 where fixed, and NaN on a boundary."""
        return self._parameters.build_tree(self._compute_stderr(robust=False), errors=True)

    @property
    def robust_stderr(self) -> PyTree:
        """The same from `robust_covariance`."""
        return self._parameters.build_tree(self._compute_stderr(robust=True), errors=True)

    @property
    def rows(self) -> float:
        """The number of observations, counting weights."""
        return float(self._counts[2])

    @property
    def aic(self) -> float:
        """Counting every estimated parameter, those integrated out by REML too."""
        return 2 * len(self.names) - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        """With the number of rows as the sample size, as in lme4."""
        return float(np.log(self.rows)) * len(self.names) - 2 * self.log_likelihood

    def table(self, level: float = 0.95, robust: bool = False) -> Table:
        """Estimates with standard errors, tests of zero, and Wald intervals.

        The intervals of constrained parameters are formed on the log or logit scale.
        """
        errors, bijectors = self._compute_stderr(robust), self._parameters.entry_bijectors
        z = np.where([b.is_bounded for b in bijectors], np.nan, self._entries / errors)
        margins = compute_critical_value(level) * errors[:, None] * [-1, 1]
        intervals = [
            b.constrain(b.unconstrain(value) + b.compute_slope(value) * margin)
            for b, value, margin in zip(bijectors, self._entries, margins, strict=True)
        ]
        (lower, upper), p = np.transpose(intervals), 2 * scipy.special.ndtr(-np.abs(z))
        columns = {"parameter": np.array(self.names), "estimate": self._entries, "stderr": errors}
        return Table(columns | {"z": z, "p": p, "lower": lower, "upper": upper})

    def profile(self, name: str, level: float = 0.95) -> Profile:
        """The profile likelihood of one of `names`, with its interval and a plot."""
        if not self.converged:
            raise ValueError(f"A profile needs a converged fit. {self.problem}")
        if self._parameters.is_integrated[self._parameters.get_index(name)]:
            raise ValueError(f"{name} is integrated out, so it has no profile. Fit without REML.")
        return compute_profile(*self._solution[:2], name, level)

    def profile_intervals(self, names: Sequence[str] | None = None, level: float = 0.95) -> Table:
        """Likelihood-ratio intervals, which unlike Wald's stay sound for variances."""
        if names is None:
            names = self._parameters.exclude_integrated().names
        names = [names] if isinstance(names, str) else names
        lower, upper = np.transpose([self.profile(name, level).interval for name in names])
        estimates = self._entries[[self._parameters.get_index(name) for name in names]]
        return Table({"parameter": names, "estimate": estimates, "lower": lower, "upper": upper})

    def delta(
        self,
        g: UserFunction | Mapping[str, UserFunction],
        latents: Literal["row", "cluster", "all"] | None = None,
        robust: bool = False,
    ) -> Derived:
        """The estimate and standard error of any JAX function, by the delta method.

        Args:
            g: Returns a number, an array or a pytree.
            latents: What g reads. None: `g(params)`. "row": `g(b, params, row)` for each row, in
                the table's order. "cluster": `g(b, params, cluster)` for each cluster. "all":
                `g(b, params)` once, where b has a leading axis for the cluster. With several
                factors, "cluster" takes a dict with a g for each factor, as `log_prior` does.
            robust: Use the sandwich for the parameters.
        """
        if latents not in (None, "row", "cluster", "all"):
            raise ValueError(f'latents must be None, "row", "cluster" or "all", not {latents!r}.')
        constrain, factor = self._parameters.constrain, self._compute_factor(robust)
        if latents == "cluster":
            results = {}
            for name, own in split_by_factor(g, self.data).items():
                columns = restore_missing(get_level_columns(self.model, self.data, name), self.data)
                result = self._conditional.apply_delta_to_levels(
                    self._constrain_parameters(own), factor, columns, name
                )
                results[name] = self._mask_unconverged(result)
            return results.get(None) or Derived(
                *({k: x[i] for k, x in results.items()} for i in (0, 1))
            )
        if not callable(g):
            raise TypeError(f"With latents={latents!r}, g must be a function, not {g!r}.")
        if latents == "row":
            return self._apply_delta_to_rows(g, *extract_rows(self.data), robust)
        if latents == "all":
            result = self._conditional.apply_delta_jointly(self._constrain_parameters(g), factor)
            return self._mask_unconverged(result)
        x, mask = self._estimates.coordinates, self._has_no_stderr
        result = propagate_parameters(lambda x: g(constrain(x)), x, factor, mask)
        return result if factor.size else self._mask_unconverged(result)

    def latents(self, factor: str | None = None) -> Table:
        """Each cluster's conditional modes and their SDs, with the parameters at the estimates.

        With several factors, name one.
        """
        levels = self.data.levels if isinstance(self.data, Factored) else None
        if factor not in (levels or [None]):
            raise ValueError(f"factor must be one of {list(levels or [None])}, not {factor!r}.")
        labels = levels[factor] if levels and factor else get_cluster_labels(self.data)
        return self._conditional.build_table(factor, labels)

    def plot_latents(self, factor: str | None = None, level: float = 0.95) -> Figure:
        """A caterpillar plot of the conditional modes with their intervals, by matplotlib."""
        table = self.latents(factor)
        labels, *columns = table.values()
        modes, sds = np.transpose(columns[::2]), np.transpose(columns[1::2])
        half_widths = compute_critical_value(level) * sds
        return plot_caterpillar(labels, list(table)[1::2], modes, half_widths)

    def summary(self, level: float = 0.95, robust: bool = False) -> Summary:
        """The whole report, which prints as text and displays as HTML."""
        criterion = "penalised" if self._spec.log_prior else "maximum"
        criterion = f"restricted {criterion}" if self._parameters.is_integrated.any() else criterion
        units = f"{self._counts[0]:,.0f} clusters"
        if isinstance(self.data, Factored):
            units = ", ".join(f"{len(v):,} levels of {k}" for k, v in self.data.levels.items())
        heading = [
            f"Fit by {criterion} marginal likelihood, with {self.method}",
            f"{self._counts[1]:,.0f} rows in {units}",
            f"log-likelihood {self.log_likelihood:.3f}   AIC {self.aic:.1f}   BIC {self.bic:.1f}",
        ]
        title = f"Parameters, with {'robust ' * robust}{100 * level:g}% Wald intervals"
        tables = {title: self.table(level, robust)}
        tables |= build_covariance_tables(self._parameters, self._entries)
        notes = ["Converged." if self.converged else f"NOT CONVERGED. {self.problem}"]
        if self.boundary:
            notes.append(f"On the boundary: {', '.join(self.boundary)}. Use profile intervals.")
        if self.converged:
            notes += [str(self._accuracy or "To check the method's accuracy, read fit.accuracy.")]
        return Summary(heading, tables, notes)

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def _compute_factor(self, robust: bool) -> np.ndarray:
        """A factor of the covariance of the unconstrained coordinates."""
        factor = self._estimates.covariance_factor
        if not robust or not factor.size:
            return factor
        objective, point = self._unrestricted
        if objective.likelihood.weighted_count < 2:
            raise ValueError(
                "Robust errors need many independent clusters, and this fit has one block: "
                "crossed factors connect all rows."
            )
        if point.score_outer_product is None:
            point = replace(objective, has_scores=True).evaluate_at(point)
        assert point.score_outer_product is not None
        # Scaling the weights down changes neither the estimates nor their sampling variance.
        factor = factor / objective.scale**0.5
        values, vectors = np.linalg.eigh(factor.T @ point.score_outer_product @ factor)
        return factor @ vectors * np.sqrt(np.maximum(values, 0))

    @property
    def _has_no_stderr(self) -> np.ndarray:
        return self._estimates.is_fixed | self._estimates.is_unidentified

    def _compute_entry_factor(self, robust: bool) -> np.ndarray:
        # The last column finds the entries that depend on a coordinate without a standard error.
        # Its weights are irregular, so that no two cancel.
        probe = self._has_no_stderr * (2 + np.cos(np.arange(len(self.names))))
        tangents = np.c_[self._compute_factor(robust), probe]
        factor = self._parameters.push_forward(self._estimates.coordinates, tangents)[1]
        factor[(factor[:, -1] != 0) | self._has_no_stderr] = np.nan
        return factor

    def _compute_stderr(self, robust: bool) -> np.ndarray:
        return np.linalg.norm(self._compute_entry_factor(robust), axis=1)

    def _apply_delta_to_rows(
        self, g: UserFunction, rows: PyTree, levels: PyTree, robust: bool = False
    ) -> Derived:
        """For `g(b, params, row)` on any rows. `levels` gives their clusters, or their levels."""
        g, factor = self._constrain_parameters(g), self._compute_factor(robust)
        return self._mask_unconverged(
            self._conditional.apply_delta_to_rows(g, factor, rows, levels)
        )

    def _constrain_parameters(self, g: UserFunction) -> UserFunction:
        return lambda b, x, *unit: g(b, self._parameters.constrain(x), *unit)

    def _mask_unconverged(self, result: Derived) -> Derived:
        if self.converged:
            return result
        return result._replace(stderr=jax.tree.map(lambda error: error * np.nan, result.stderr))

    @cached_property
    def _unrestricted(self) -> tuple[Objective, Iterate]:
        """The objective in all parameters, integrated or not, and its value at the estimates."""
        objective, point = self._solution.objective, self._solution.optimum.point
        if objective.get_unrestricted is None:
            return objective, point
        return objective.evaluate_unrestricted(point, self.method)

    @cached_property
    def _conditional(self) -> Conditional:
        return Conditional(*self._unrestricted, self._spec.transform)
