"""Responses drawn from a fitted formula, and the result of refitting to them."""

from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral

import jax
import numpy as np
from scipy.special import ndtr

from laplace_jax.aliases import Array, PyTree
from laplace_jax.api.result import Fit
from laplace_jax.formulas.builder import FormulaModel
from laplace_jax.formulas.responses import Arrays
from laplace_jax.inference.profile import compute_critical_value
from laplace_jax.inference.table import Table
from laplace_jax.tracing.cached import compile_function


def generate_responses(
    fit: Fit, model: FormulaModel, draws: int, seed: int, conditional: bool
) -> Iterator[np.ndarray]:
    """One vector of responses at a time, coded as the model reads them."""
    if not isinstance(draws, Integral) or draws < 1:
        raise ValueError(f"draws must be a positive integer, not {draws!r}.")
    spec, rng = model.spec, np.random.default_rng(seed)
    modes = spec.unpack_factors(fit.marginal.mode)

    def sample_rows(seed: Array, b: Arrays, params: PyTree, data: Arrays, levels: Arrays) -> Array:
        latents = {name: b[name][level] for name, level in levels.items()}
        etas = jax.vmap(spec.compute_etas, (0, None, 0))(latents, params, data)
        return spec.response.build_distribution(*etas, params, data).sample(jax.random.key(seed))

    constants = fit.params, model.columns, model.levels
    compiled = compile_function(sample_rows, np.int64(0), modes, *constants)
    for _ in range(draws):
        latents = {name: rng.standard_normal(mode.shape) for name, mode in modes.items()}
        yield compiled(rng.integers(2**63), modes if conditional else latents, *constants)


@dataclass(frozen=True, repr=False)
class Bootstrap:
    """A parametric bootstrap.

    Attributes:
        estimate: The statistic of the fit itself.
        draws: Its value for each refit that converged, shaped (refits, names).
        failed: The number of the other refits.
    """

    names: list[str]
    estimate: np.ndarray
    draws: np.ndarray
    failed: int

    def table(self, level: float = 0.95) -> Table:
        """Standard errors and percentile intervals, without the draws of a correlation that a
        zero SD leaves undefined."""
        tails = ndtr(compute_critical_value(level) * np.array([-1, 1]))
        defined = (values[~np.isnan(values)] for values in self.draws.T)
        rows = np.full((len(self.names), 3), np.nan)
        for row, values in zip(rows, defined, strict=True):
            if len(values) > 1:
                row[:] = values.std(ddof=1), *np.quantile(values, tails)
        columns = dict(zip(("stderr", "lower", "upper"), rows.T, strict=True))
        return Table({"parameter": np.array(self.names), "estimate": self.estimate} | columns)

    def __repr__(self) -> str:
        return f"Bootstrap of {len(self.draws)} refits ({self.failed} failed)\n{self.table()}"
