"""The summary of a fitted formula, in the layout of lme4's."""

from typing import TYPE_CHECKING

import numpy as np

from laplace_jax.data.labels import format_labels
from laplace_jax.formulas.builder import FormulaModel
from laplace_jax.inference.summary import Summary
from laplace_jax.inference.table import Table

if TYPE_CHECKING:
    from laplace_jax.formulas.result import GlmmFit


def tabulate_variances(fit: "GlmmFit", model: FormulaModel) -> Table:
    """Column "corr k" holds an effect's correlation with the kth of its own term."""
    rows: list[tuple[str, str, float, np.ndarray]] = []
    for term in model.spec.random:
        value = fit.params["random"][term.name]
        for k, effect in enumerate(term.predictor.design.names):
            rows.append((term.name, effect, value["sd"][k], value["corr"][k, :k]))
    if fit.family == "gaussian":
        rows.append(("Residual", "", fit.params["sigma"], np.zeros(0)))
    groups, effects, sds, correlations = zip(*rows, strict=True)
    columns = {"group": groups, "effect": effects, "variance": np.square(sds), "sd": sds}
    for k in range(max(map(len, correlations))):
        columns[f"corr {k + 1}"] = [row[k] if k < len(row) else np.nan for row in correlations]
    return Table(columns)


def build_summary(
    fit: "GlmmFit", model: FormulaModel, general: Summary, level: float, robust: bool
) -> Summary:
    """`general` is the summary of any `Fit`, whose notes on convergence and accuracy are kept."""
    spec, response = model.spec, model.spec.response
    family = f"Family: {response.family}, with the {response.link} link"
    if response.family == "binomial" and response.labels is not None:
        family += f"; a success is {format_labels(response.labels)[1]!r}"
    if response.dispersion and response.family != "gaussian":
        family += f"; {response.dispersion} = {fit.params[response.dispersion]:.5g}"
    groups = ", ".join(f"{name} {f.level_count:,}" for name, f in spec.factors.items())
    criterion = "REML" if model.reml else "maximum likelihood"
    heading = [
        f"Mixed model fit by {criterion}, with {fit.method}",
        f"Formula: {model.formula}",
        *([f"Zero inflation: {model.zero_formula}"] if spec.zero else []),
        family,
        f"{len(model.kept_rows):,} rows; groups: {groups}",
    ]
    counts = model.incomplete_count, model.zero_weight_count
    for cause, count in zip(("missing values", "a weight of zero"), counts, strict=True):
        if count:
            heading.append(f"{count:,} row{'s' * (count > 1)} dropped for {cause}")
    if model.dropped_columns:
        heading.append(f"Columns dropped as collinear: {', '.join(model.dropped_columns)}")
    tables = {"Random effects": fit.variance_components()}
    if len((fixed := fit.fixed_effects(level, robust))["parameter"]):
        tables[f"Fixed effects, with {'robust ' * robust}{100 * level:g}% Wald intervals"] = fixed
    return Summary([*heading, general.heading[-1]], tables, general.notes)
