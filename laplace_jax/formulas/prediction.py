"""Predictions of a fitted formula, with their standard errors."""

import jax
import jax.numpy as jnp
import numpy as np

from laplace_jax.aliases import Array, PyTree
from laplace_jax.api.result import Fit
from laplace_jax.formulas.builder import FormulaModel
from laplace_jax.formulas.responses import Arrays
from laplace_jax.inference.delta import Derived
from laplace_jax.tracing.cached import compile_function


def predict_rows(
    fit: Fit, model: FormulaModel, table: object, factors: list[str], link: bool, stderr: bool
) -> Derived:
    spec, submodel = model.spec, model.spec.select_factors(factors)
    columns, levels, row_count = model.columns, model.levels, len(model.kept_rows)
    kept = np.arange(row_count)
    if table is not None:
        frame, columns, levels = submodel.read_table(table)
        row_count, kept = frame.row_count, frame.kept_rows
    has_categories = spec.response.family == "ordinal" and not link
    shape = (row_count, spec.response.category_count) if has_categories else (row_count,)
    result = Derived(np.full(shape, np.nan), np.full(shape, np.nan) if stderr else None)
    if not kept.size:
        return result
    zeros = np.zeros_like(kept)
    indices = {name: np.maximum(levels.get(name, zeros), 0) for name in spec.factors}
    # "(row)" gives vmap a column when the model has only an intercept.
    rows = columns | {f"(fitted {name})": levels[name] >= 0 for name in factors} | {"(row)": zeros}

    def predict_row(latents: Arrays, params: PyTree, row: Arrays) -> jax.Array:
        eta, zero_eta = submodel.compute_etas(latents, params, row)
        return eta if link else spec.response.compute_mean(eta, zero_eta, params)

    def mask_new_groups(b: Array | Arrays, row: Arrays) -> Arrays:
        return {name: spec.unpack_factors(b)[name] * row[f"(fitted {name})"] for name in factors}

    def compute_moments(b: Array | Arrays, params: PyTree, row: Arrays) -> tuple[Array, Array]:
        """The variance is from new groups, whose latents are independent standard normals."""
        latents = mask_new_groups(b, row)
        value = predict_row(latents, params, row)
        jacobians = jax.jacfwd(predict_row)(latents, params, row) if factors else {}
        terms = (~row[f"(fitted {name})"] * (jacobians[name] ** 2).sum(axis=-1) for name in factors)
        return value, sum(terms, jnp.zeros_like(value))

    modes = spec.unpack_factors(fit.marginal.mode)
    inputs = spec.pack_factors({f: modes[f][k] for f, k in indices.items()}), fit.params, rows
    compiled = compile_function(jax.vmap(compute_moments, (0, None, 0)), *inputs)
    result.estimate[kept], variance = compiled(*inputs)
    if stderr:
        fitted = fit._apply_delta_to_rows(
            lambda b, params, row: predict_row(mask_new_groups(b, row), params, row),
            rows,
            spec.pack_factors(indices),
        )
        result.stderr[kept] = np.sqrt(fitted.stderr**2 + variance)
    return result
