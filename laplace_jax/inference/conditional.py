"""The latents given the parameters: their modes and covariances, and the modes' derivatives."""

from collections.abc import Callable
from functools import cached_property
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np

from laplace_jax.aliases import PyTree, UserFunction
from laplace_jax.data.columns import combine_codes
from laplace_jax.data.units import get_codings
from laplace_jax.engine.marginal import Marginal, attach_labels, build_marginal, constrain_marginal
from laplace_jax.inference.delta import Derived, Sensitivity, propagate_by_unit, propagate_jointly
from laplace_jax.inference.table import Table
from laplace_jax.integrands.box_transform import BoxTransform
from laplace_jax.integrands.model_transform import constrain_argument
from laplace_jax.optimization.information import DIFFERENCE_STEP
from laplace_jax.optimization.objective import Iterate, Objective
from laplace_jax.optimization.parameters import format_name
from laplace_jax.tracing.compilation import TunedJit
from laplace_jax.tracing.latents import describe_latents


class Conditional:
    """At one point. With several factors, modes and covariances are dicts keyed by factor."""

    def __init__(
        self, objective: Objective, point: Iterate, transform: BoxTransform | None = None
    ) -> None:
        self._objective, self._point, self._problem = objective, point, objective.problem
        self._transform = transform

    @cached_property
    def marginal(self) -> Marginal:
        result = self._untransformed
        if self._transform is not None:
            result = constrain_marginal(result, self._transform)
        return attach_labels(result, self._objective.data)

    @cached_property
    def _untransformed(self) -> Marginal:
        """On the scale on which the latents were integrated."""
        return self._build_marginal(self._point)

    @cached_property
    def _negative_hessian(self) -> np.ndarray:
        return self._point.evaluation.gather_outcome(
            lambda outcome: outcome.gaussian.negative_hessian
        )

    def _build_marginal(self, point: Iterate) -> Marginal:
        outcome = point.evaluation.gather_outcome(lambda outcome: outcome)
        return TunedJit(build_marginal)(
            outcome.gaussian.mode.size, self._problem, outcome, point.evaluation.sums
        )

    def build_table(self, factor: str | None, labels: np.ndarray) -> Table:
        """The modes and SDs of the clusters, or of one factor's levels."""
        mode, covariance = jax.device_get((self.marginal.mode, self.marginal.covariance))
        if factor is not None:
            mode, covariance = mode[factor], covariance[factor]
        leaves = jax.tree.leaves_with_path(mode)
        names = [format_name(path, "b", i) for path, x in leaves for i in np.ndindex(x.shape[1:])]
        columns = {"cluster" if factor is None else "level": labels}
        for k, (name, values) in enumerate(zip(names, _flatten_rows(mode).T, strict=True)):
            columns |= {name: values, f"sd({name})": np.sqrt(covariance[:, k, k])}
        return Table(columns)

    def apply_delta_to_rows(
        self, g: UserFunction, factor: np.ndarray, rows: PyTree, levels: PyTree
    ) -> Derived:
        """For `g(b, coordinates, row)`, where `levels` has each row's cluster or levels."""
        space, point = self._problem.latents, jax.device_get(self._compute_sensitivity(factor))
        levels = space.unwrap_factors(levels)
        cells, first_rows = combine_codes([0 * levels[0], *levels])
        levels = [own[first_rows] for own in levels]
        covariances = self._problem.format.compute_joint_covariances(self._negative_hessian, levels)
        modes, tangents = (
            [
                jax.tree.map(itemgetter(own), part)
                for own, part in zip(levels, space.unwrap_factors(tree), strict=True)
            ]
            for tree in (point.modes, point.mode_tangents)
        )
        g = constrain_argument(g, self._transform)
        point = point._replace(modes=modes, mode_tangents=tangents)
        return self._propagate(
            lambda b, *args: g(space.wrap_factors(b), *args), point, covariances, rows, cells
        )

    def apply_delta_to_levels(
        self, g: UserFunction, factor: np.ndarray, columns: PyTree, name: str | None
    ) -> Derived:
        """For `g(b, coordinates, level)` on each cluster, or each level of the factor `name`."""
        point = self._compute_sensitivity(factor)
        trees = point.modes, point.mode_tangents, self._untransformed.covariance
        modes, tangents, covariances = jax.device_get(
            [x if name is None else x[name] for x in trees]
        )
        g = constrain_argument(g, self._transform, name)
        point = point._replace(modes=modes, mode_tangents=tangents)
        return self._propagate(g, point, covariances, columns, np.arange(len(covariances)))

    def _propagate(
        self,
        g: UserFunction,
        point: Sensitivity,
        covariances: np.ndarray,
        units: PyTree,
        index: np.ndarray,
    ) -> Derived:
        spec = describe_latents(jax.tree.map(itemgetter(0), point.modes), ())
        codings = get_codings(self._objective.data)
        modes, tangents = map(_flatten_rows, (point.modes, point.mode_tangents))
        point = point._replace(
            modes=modes, mode_tangents=tangents.reshape(*modes.shape, point[1].shape[1])
        )
        return propagate_by_unit(g, spec, point, covariances, units, index, codings)

    def apply_delta_jointly(self, g: UserFunction, factor: np.ndarray) -> Derived:
        """For `g(b, coordinates)`, with all the latents."""
        problem, negative_hessian = self._problem, jnp.asarray(self._negative_hessian)

        def make_variance_function() -> Callable[[PyTree], jax.Array]:
            factorization = problem.format.factorize(negative_hessian)

            def compute_variance(gradient: PyTree) -> jax.Array:
                vector = problem.latents.flatten(problem.format, gradient)
                return (vector * factorization.solve_system(vector)).sum()

            return compute_variance

        point = self._compute_sensitivity(factor)
        return propagate_jointly(
            constrain_argument(g, self._transform), point, make_variance_function
        )

    def _compute_sensitivity(self, factor: np.ndarray) -> Sensitivity:
        """Differentiate the modes along each column of `factor`, by central differences."""

        def compute_differences(mode: jax.Array, *pairs: np.ndarray) -> np.ndarray:
            ends = np.moveaxis(np.reshape(pairs, (-1, *mode.shape)), 0, -1)
            return (ends[..., ::2] - ends[..., 1::2]) / (2 * DIFFERENCE_STEP)

        steps = [sign * DIFFERENCE_STEP * column for column in factor.T for sign in (1, -1)]
        trials = (self._objective.evaluate_at(self._point, step) for step in steps)
        trial_modes = [jax.device_get(self._build_marginal(trial).mode) for trial in trials]
        tangents = jax.tree.map(compute_differences, self._untransformed.mode, *trial_modes)
        return Sensitivity(self._point.coordinates, factor, self._untransformed.mode, tangents)


def _flatten_rows(tree: PyTree) -> np.ndarray:
    leaves = jax.tree.leaves(tree)
    return np.hstack([leaf.reshape(len(leaf), leaf.size // len(leaf)) for leaf in leaves])
