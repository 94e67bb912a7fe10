"""The result of `glmm`."""

import warnings
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import block_diag

from laplace_jax.api.fit import FitWarning, run_fit
from laplace_jax.api.result import Fit
from laplace_jax.engine.marginal import Marginal, attach_labels
from laplace_jax.formulas.builder import FormulaModel
from laplace_jax.formulas.covariance import RandomEffectCovariance
from laplace_jax.formulas.prediction import predict_rows
from laplace_jax.formulas.report import build_summary, tabulate_variances
from laplace_jax.formulas.responses import FAMILIES, Y
from laplace_jax.formulas.separation import describe_separated_levels
from laplace_jax.formulas.simulation import Bootstrap, generate_responses
from laplace_jax.inference.delta import Derived
from laplace_jax.inference.summary import Summary
from laplace_jax.inference.table import Table
from laplace_jax.methods.method import Method
from laplace_jax.optimization.context import run_methods_in_fit_context
from laplace_jax.optimization.parameters import Parameters
from laplace_jax.optimization.spec import FitSpec
from laplace_jax.solvers.newton import Newton
from laplace_jax.tracing.cached import compile_function


@run_methods_in_fit_context
class GlmmFit(Fit):
    """A `Fit` that knows its formula.

    Attributes:
        params: `beta`; `random`, with the `sd`, `corr` and a `root` of each term's covariance;
            and where they apply `thresholds`, `zi` and the family's dispersion.
        used_rows: The positions in the table of the rows that were fitted.
        dropped_columns: The names of the collinear columns that were left out.
    """

    def __init__(
        self, model: FormulaModel, method: Method | str, solver: Newton, progress: bool | None
    ) -> None:
        self._formula_model, self._solver, spec = model, solver, model.spec
        self.formula, self.reml = model.formula, model.reml
        self.family, self.link = spec.response.family, spec.response.link
        self.used_rows, self.dropped_columns = model.kept_rows, model.dropped_columns
        data = spec.group_rows(model.columns, model.levels)
        is_log_concave = spec.zero is None and self.link in FAMILIES[self.family].log_concave_links
        parameters = Parameters(model.initial_params)
        fit_spec = FitSpec(
            spec.build_model(), parameters, data, solver, None, None, None, is_log_concave
        )
        super().__init__(fit_spec, run_fit(fit_spec, method, progress))
        self._project_to_boundary()
        beta = next((part for name, _, part in parameters.blocks if name == "beta"), slice(0))
        if self.problem and self._estimates.is_unidentified[beta].any() and not model.reml:
            directions = self._solution.optimum.null_directions[beta]
            self.problem += describe_separated_levels(spec.fixed, model.columns, directions)

    def _project_to_boundary(self) -> None:
        """The optimiser approaches a zero SD or a perfect correlation only asymptotically."""
        parameters, entries = self._parameters, np.array(self._entries)
        on_boundary, roots = np.isin(self.names, self.boundary), []
        side, coordinates = self._estimates.boundary_side, self._estimates.coordinates
        limit = np.where(side != 0, np.copysign(np.inf, side), coordinates)
        for _, marker, part in parameters.blocks:
            if isinstance(marker, RandomEffectCovariance):
                values, root = compile_function(marker.compute_entries, limit[part])(limit[part])
                roots.append(root)
                if side[part].any():
                    entries[part], mask = marker.round_to_boundary(values)
                    on_boundary[part] = mask if mask.any() else on_boundary[part]
        self._entries, self.params = entries, parameters.build_tree(entries)
        self.boundary = [self.names[i] for i in np.flatnonzero(on_boundary)]
        for term, root in zip(self.params["random"].values(), roots, strict=True):
            term["root"] = root

    @property
    def marginal(self) -> Marginal:
        """Its modes are standardised: a term's effects are its `root` times them."""
        return attach_labels(jax.device_get(super().marginal), self.data)

    def fixed_effects(self, level: float = 0.95, robust: bool = False) -> Table:
        """The rows of `table` for the thresholds and coefficients, which come first."""
        blocks = self._parameters.blocks
        count = min(part.start for _, m, part in blocks if isinstance(m, RandomEffectCovariance))
        return Table({name: x[:count] for name, x in self.table(level, robust).items()})

    def variance_components(self) -> Table:
        """The SDs and correlations of the random effects, as lme4's `VarCorr` lays them out."""
        return tabulate_variances(self, self._formula_model)

    def random_effects(self) -> dict[str, Table]:
        """For each grouping factor, the conditional modes and their SDs by label."""
        return {name: self.latents(name) for name in self._formula_model.spec.factors}

    def latents(self, factor: str | None = None) -> Table:
        """One table of `random_effects`. The factor may be left out if there is only one."""
        spec, factor = self._formula_model.spec, self._resolve_factor(factor)
        terms, marginal = [term for term in spec.random if term.factor == factor], self.marginal
        root = block_diag(*(self.params["random"][term.name]["root"] for term in terms))
        modes = root @ spec.unpack_factors(marginal.mode)[factor].T
        covariance = spec.unpack_factors(marginal.covariance)[factor]
        sds = np.sqrt(np.einsum("ij,ljk,ik->il", root, covariance, root))
        names = [effect for term in terms for effect in term.predictor.design.names]
        columns = {factor: spec.factors[factor].levels}
        for name, mode, sd in zip(names, modes, sds, strict=True):
            while name in columns:
                name += "'"
            columns |= {name: mode, f"sd({name})": sd}
        return Table(columns)

    def predict(
        self,
        table: object = None,
        *,
        random: bool | str | Sequence[str] = True,
        scale: Literal["response", "link"] = "response",
        stderr: bool = False,
    ) -> np.ndarray | Derived:
        """Predictions for each row of a table, or for the `used_rows`.

        A group that was not fitted has effects of zero, and their variance is in its standard
        error. A row with a missing value gets NaN.

        Args:
            table: New data. It needs no response, and no column of the factors left out.
            random: Whether to include the random effects, or the factors whose effects to include.
            scale: "response" gives the mean: for a binomial that of one trial, and for an ordinal
                a column of probabilities for each category. "link" gives the linear predictor.
            stderr: Return a pair of `estimate` and `stderr`.
        """
        if scale not in ("response", "link"):
            raise ValueError(f'scale must be "response" or "link", not {scale!r}.')
        if isinstance(random, bool | np.bool_):
            random = list(self._formula_model.spec.factors) if random else []
        factors = list(map(self._resolve_factor, [random] if isinstance(random, str) else random))
        result = predict_rows(self, self._formula_model, table, factors, scale == "link", stderr)
        return result if stderr else result.estimate

    def simulate(self, draws: int = 1, seed: int = 0, *, conditional: bool = False) -> np.ndarray:
        """New responses for the `used_rows`, shaped (draws, rows), in the response's own form.

        Each draw has new random effects, or with `conditional` the fitted ones. A `cbind`
        response gives the successes.
        """
        model = self._formula_model
        y = np.array(list(generate_responses(self, model, draws, seed, conditional)))
        return model.spec.response.decode_draws(y, model.columns)

    def bootstrap(
        self,
        draws: int = 200,
        seed: int = 0,
        statistic: Callable[["GlmmFit"], ArrayLike] | None = None,
    ) -> Bootstrap:
        """Refit by `method` to responses simulated from the fit, with no further compilation.

        Args:
            draws: The number of refits.
            seed: The responses are those of `simulate(draws, seed)`.
            statistic: Gives a number or a vector from a fit. The default is all of its estimates.
        """
        model = self._formula_model
        if not self.converged:
            raise ValueError(f"A bootstrap needs a converged fit. {self.problem}")
        if model.spec.response.has_likelihood_weights(model.columns):
            raise ValueError(
                "These weights multiply the log density, so there is no distribution to draw "
                "from. For a bootstrap, repeat the rows instead."
            )
        get_statistic = statistic or (lambda fit: fit._entries)
        observed, samples = np.ravel(get_statistic(self)), []
        for y in generate_responses(self, model, draws, seed, conditional=False):
            resampled = model._replace(columns=model.columns | {Y: y.astype(float)})
            refit = GlmmFit(resampled, self.method, self._solver, progress=False)
            if refit.converged:
                samples.append(np.ravel(get_statistic(refit)))
        if failed := draws - len(samples):
            message = f"{failed} of {draws} refits did not converge, and are left out."
            warnings.warn(message, FitWarning, stacklevel=3)
        names = [f"statistic[{k}]" for k in range(len(observed))] if statistic else self.names
        return Bootstrap(names, observed, np.reshape(samples, (-1, len(observed))), failed)

    def summary(self, level: float = 0.95, robust: bool = False) -> Summary:
        general = super().summary(level, robust)
        return build_summary(self, self._formula_model, general, level, robust)

    def _resolve_factor(self, name: str | None) -> str:
        factors = list(self._formula_model.spec.factors)
        if name is None and len(factors) == 1:
            return factors[0]
        if name is None or name not in factors:
            raise ValueError(f"Name one of the grouping factors {factors}, not {name!r}.")
        return name
