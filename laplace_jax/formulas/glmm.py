"""Fit a generalised linear mixed model from an lme4 formula."""

from typing import TYPE_CHECKING

from laplace_jax.api.fit import warn_about_fit
from laplace_jax.methods.method import Method
from laplace_jax.optimization.context import enter_fit_context
from laplace_jax.solvers.newton import Newton

if TYPE_CHECKING:
    from laplace_jax.formulas.result import GlmmFit


def glmm(
    formula: str,
    table: object,
    family: str = "gaussian",
    link: str | None = None,
    method: Method | str = "auto",
    reml: bool = False,
    *,
    zero_inflation: str | bool | None = None,
    weights: object = None,
    solver: Newton = Newton(),
    progress: bool | None = None,
) -> "GlmmFit":
    """Fit a mixed model, in float64 whatever JAX's setting.

    Args:
        formula: As in lme4, such as "y ~ x + (x | g)".
        table: A dict of columns, or a pandas, polars or Arrow table. Incomplete rows are dropped.
        family: "gaussian", "binomial", "poisson", "nbinom2", "gamma", "beta" or "ordinal".
        link: The default is R's, except that gamma has the log link.
        method: As for `fit`. lme4's default is `Laplace()`.
        reml: Integrate out the fixed effects. Unlike in `lmer`, this is not the default.
        zero_inflation: A formula such as "~ x" for the logit of an extra zero. True means "~ 1".
        weights: A column's name, or one number per row: precisions for gaussian, trials for a
            binomial proportion, and otherwise multipliers of the row's log density.
        solver: As for `fit`.
        progress: As for `fit`.
    """
    # These import parts of SciPy that take longer to load than many fits take to run.
    from laplace_jax.formulas.builder import build_formula_model
    from laplace_jax.formulas.result import GlmmFit

    with enter_fit_context():
        model = build_formula_model(formula, table, family, link, reml, zero_inflation, weights)
        result = GlmmFit(model, method, solver, progress)
    warn_about_fit(result)
    return result
