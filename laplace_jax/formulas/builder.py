"""Build the model, data and initial parameters of a fit from a formula and a table."""

import math
from typing import NamedTuple

import numpy as np

from laplace_jax.formulas import responses
from laplace_jax.formulas.collinearity import solve_least_squares
from laplace_jax.formulas.design import DesignSpec
from laplace_jax.formulas.expressions import States
from laplace_jax.formulas.frame import ModelFrame
from laplace_jax.formulas.grouping import GroupingFactor
from laplace_jax.formulas.initialization import InitialParams, apply_link, compute_initial_params
from laplace_jax.formulas.parser import Variable
from laplace_jax.formulas.responses import TRIALS, WEIGHT, Columns, ResponseModel
from laplace_jax.formulas.spec import FormulaSpec, LinearPredictor, RandomTerm
from laplace_jax.formulas.syntax import parse_formula
from laplace_jax.formulas.terms import Term
from laplace_jax.optimization.spec import MAX_PARAMETERS


class FormulaModel(NamedTuple):
    formula: str
    zero_formula: str | None
    reml: bool
    spec: FormulaSpec
    columns: Columns
    levels: Columns
    """For each factor, the level of each row."""
    initial_params: InitialParams
    kept_rows: np.ndarray
    incomplete_count: int
    zero_weight_count: int
    dropped_columns: list[str]


def build_formula_model(
    formula: str,
    table: object,
    family: str,
    link: str | None,
    reml: bool,
    zero_inflation: str | bool | None,
    weights: object,
) -> FormulaModel:
    family, link = responses.resolve_family(family, link)
    zero_formula = "~ 1" if zero_inflation is True else zero_inflation or None
    outcome, side = parse_formula(formula)
    if outcome is None:
        raise ValueError(f"The formula {formula!r} needs a response before the ~.")
    if not side.bars:
        raise ValueError(f"The formula {formula!r} has no random term, such as (1 | g).")
    zero_outcome, zero_side = parse_formula(zero_formula or "~ 0")
    if zero_outcome or zero_side.bars:
        raise ValueError(
            'zero_inflation takes a formula such as "~ x", with no response and no random term, '
            f"not {zero_formula!r}."
        )
    # As in glmmTMB, "~ 0" disables zero inflation.
    is_inflated = bool(zero_side.terms or zero_side.offsets)
    variables = [outcome, *side.variables, *(zero_side.variables if is_inflated else ())]
    labels = [variable for bar in side.bars for variable in bar.factor]
    states: States = {}
    frame = ModelFrame(table, variables, labels, states, weights)
    response, data = responses.read_response(family, link, outcome, frame)
    if is_inflated and not (family in ("poisson", "nbinom2") or TRIALS in data):
        raise ValueError("zero_inflation is for counts: poisson, nbinom2, or binomial with trials.")
    if (is_ordinal := family == "ordinal") and reml:
        raise ValueError("reml=True is not available for the ordinal family.")

    # An ordinal model's thresholds replace its intercept, even if the formula removes it.
    terms = tuple(dict.fromkeys([(), *side.terms])) if is_ordinal else side.terms
    design = DesignSpec.from_terms(terms, frame, outcome)
    zero_design = DesignSpec.from_terms(zero_side.terms, frame)
    bars = [(bar.factor, DesignSpec.from_terms(bar.terms, frame)) for bar in side.bars]
    _check_parameter_count(response, design, zero_design, [design for _, design in bars])

    columns = design.build_columns(frame)
    target = apply_link(response, data) - sum(map(frame.get_numbers, side.offsets))
    kept, beta, residuals = _fit_design(design, columns, target)
    dropped = design.list_names_except(kept)
    fixed, zero = LinearPredictor(design.select_columns(kept[is_ordinal:]), side.offsets), None
    if is_ordinal:
        beta, residuals = beta[1:], residuals + beta[0]
    is_exact = len(kept) == len(target) or np.abs(residuals).max() <= 1e-14 * np.abs(target).max()
    if is_exact and family in ("gaussian", "gamma", "beta"):
        raise ValueError(f"The fixed effects fit {outcome.text} exactly: no variation is left.")
    if is_inflated:
        columns |= zero_design.build_columns(frame)
        kept = _fit_design(zero_design, columns, target)[0]
        dropped += [f"zi~{name}" for name in zero_design.list_names_except(kept)]
        zero = LinearPredictor(zero_design.select_columns(kept), zero_side.offsets)

    random, factors, levels = _build_random_terms(bars, frame, columns, dropped)
    for name, grouping in factors.items():
        if family == "gaussian" and grouping.level_count == len(target) and WEIGHT not in data:
            raise ValueError(f"{name} has a level for each row, so its effects are the residuals.")
    spec = FormulaSpec(response, fixed, zero, random, factors, states)
    params = compute_initial_params(spec, columns | data, levels, beta, residuals, reml)
    for predictor in spec.predictors:
        data |= predictor.pack_columns(columns, frame)
    zero_weight_count = frame.row_count - frame.incomplete_count - len(target)
    selection = frame.kept_rows, frame.incomplete_count, zero_weight_count, dropped
    # Copy, since the columns may be views of a table that the caller modifies later.
    data = {key: np.array(values, float) for key, values in data.items()}
    return FormulaModel(formula, zero_formula, reml, spec, data, levels, params, *selection)


def _check_parameter_count(
    response: ResponseModel, fixed: DesignSpec, zero: DesignSpec, random: list[DesignSpec]
) -> None:
    """Before any matrix is built, so collinear columns count unless they are zero."""
    # An ordinal model's first threshold is counted as the intercept.
    extra_thresholds = response.category_count - 2 if response.family == "ordinal" else 0
    counts = {
        "fixed effects": fixed.nonzero_count + zero.nonzero_count,
        "covariance parameters": sum(math.comb(design.nonzero_count + 1, 2) for design in random),
        "parameters of the family": extra_thresholds + bool(response.dispersion),
    }
    if (total := sum(counts.values())) > MAX_PARAMETERS:
        parts = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
        raise ValueError(
            f"The formula has {total:,} parameters ({parts}), past the limit of {MAX_PARAMETERS:,}."
        )


def _fit_design(
    design: DesignSpec, columns: Columns, target: np.ndarray
) -> tuple[list[int], np.ndarray, np.ndarray]:
    """The indices of the independent columns, their coefficients, and the residuals."""
    nonzero = [j for j, column in enumerate(design.columns) if not column.is_zero]
    arrays = [columns[design.columns[j].key] for j in nonzero]
    kept, coefficients, residuals = solve_least_squares(arrays, target)
    return [nonzero[j] for j in kept], coefficients, residuals


def _build_random_terms(
    bars: list[tuple[Term, DesignSpec]], frame: ModelFrame, columns: Columns, dropped: list[str]
) -> tuple[tuple[RandomTerm, ...], dict[str, GroupingFactor], Columns]:
    """The terms, their factors and the level of each row.

    Their columns are added to `columns`, and the names of redundant ones to `dropped`.
    """
    random: list[RandomTerm] = []
    groupings: dict[frozenset[Variable], GroupingFactor] = {}
    levels = {}
    for variables, design in bars:
        if (key := frozenset(variables)) not in groupings:
            grouping, level = GroupingFactor.from_frame(variables, frame)
            if grouping.level_count < 2:
                raise ValueError(f"{grouping.name} has one level. Grouping needs two or more.")
            groupings[key], levels[grouping.name] = grouping, level
        factor = groupings[key].name
        columns |= design.build_columns(frame)
        if len(design.columns) > 1:
            kept = _fit_design(design, columns, levels[factor])[0]
        else:
            kept = [0] if np.any(columns.get(design.keys[0], 0)) else []
        for j, column in enumerate(design.columns):
            # R's coding of an interaction that lacks its lower terms, as in a:b, is redundant.
            if j not in kept and not (kept and design.is_factor_interaction(column)):
                raise ValueError(
                    f"The random effect of {column.name} for {factor} cannot be estimated: its "
                    "column is zero, or a combination of the term's other columns."
                )
        dropped += [f"{name}|{factor}" for name in design.list_names_except(kept)]
        earlier = [term for term in random if term.factor == factor]
        start = earlier[-1].latent_slice.stop if earlier else 0
        name = f"{factor}.{len(earlier)}" if earlier else factor
        predictor = LinearPredictor(design.select_columns(kept))
        random.append(RandomTerm(name, factor, predictor, slice(start, start + len(kept))))
    return tuple(random), {grouping.name: grouping for grouping in groupings.values()}, levels
