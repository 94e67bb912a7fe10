"""Build the problem of a model whose latents belong to several factors.

Cells, and the levels of each factor, are traced and laid out as clusters are. Latents that all
clusters share, as under REML, are one more factor with a single level.
"""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh

from laplace_jax.aliases import Array, PyTree, UserFunction
from laplace_jax.data.factored import Factored
from laplace_jax.data.units import get_cluster_sizes
from laplace_jax.engine.clusters import (
    check_read_columns,
    find_incomplete_clusters,
    guard_columns,
    trace_clusters,
)
from laplace_jax.engine.problem import Problem
from laplace_jax.integrands.latent_space import LatentSpace
from laplace_jax.integrands.layouts import SingleChunk
from laplace_jax.integrands.scattered import ScatteredIntegrand, Terms
from laplace_jax.integrands.spec import CommonLatents, ModelSpec, RowTerms
from laplace_jax.linalg.indexing import gather, segment_sum
from laplace_jax.linalg.pattern import Pattern
from laplace_jax.linalg.selection import select_format
from laplace_jax.linalg.sparse import SparseFormat
from laplace_jax.solvers.newton import Newton
from laplace_jax.solvers.status import Status
from laplace_jax.tracing.function import find_functions
from laplace_jax.tracing.latents import describe_latents

COMMON_FACTOR = "(common)"
_CLUSTER_FACTOR = "(cluster)"


def build_factor_problem(
    model: ModelSpec,
    params: PyTree,
    data: PyTree,
    solver: Newton,
    mesh: Mesh | None,
    common: CommonLatents | None,
) -> Problem:
    if is_factored := isinstance(data, Factored):
        _check_factors(model, list(data.blocks))
    format = _get_format(data, common)
    latents = _describe_factors(model, params, data, common, format.pattern.names)
    format = format.resize_levels([spec.dimension for spec in latents.specs])
    pattern, names = format.pattern, format.pattern.names
    _ = format.max_dense_size  # Refuses a remainder that is too large, before any tracing.
    weights = _get_level_weights(data, common, names)

    def trace_terms(
        own: ModelSpec, inputs: PyTree, read: Sequence[str], is_dict: bool = False
    ) -> PyTree:
        read = [name for name in names if name in {*read, COMMON_FACTOR}]
        own = own.wrap_functions(lambda function: _select_latents(function, read, is_dict))
        initial = tuple(latents.initial[names.index(name)] for name in read)
        return trace_clusters(own, params, inputs, describe_latents(initial, (params, inputs)))

    def trace_priors(f: int, log_prior: UserFunction, columns: PyTree, own: Array | None) -> Terms:
        index = jnp.arange(len(pattern.blocks[f]))
        own_model = ModelSpec(lambda b, params, level: log_prior(b, params, level[0]), None)
        layout = trace_terms(own_model, (columns, index), [names[f]]).layout
        others = {g: 0 * index for g, name in enumerate(names) if name == COMMON_FACTOR and g != f}
        return Terms(layout, {f: index, **others}, {(f, g): index for g in others}, own)

    terms: list[Terms] = []
    if is_factored:
        assert isinstance(model.log_f, RowTerms)
        assert isinstance(model.log_f.log_prior, Mapping)
        rows = ModelSpec(RowTerms(model.log_f.log_lik, lambda *_: 0.0), None)
        layout, _, read, is_incomplete = trace_terms(rows, data.cells, names, is_dict=True)
        for name in data.blocks:
            log_prior = _check_prior(model.log_f.log_prior[name], name, data)
            f, columns = names.index(name), data.level_columns[name]
            terms.append(trace_priors(f, log_prior, columns, weights[f]))
            read |= check_read_columns(find_functions(terms[-1])[0], columns, data.cells)
        is_incomplete = find_incomplete_clusters(data.cells, read)
    else:
        layout, _, read, is_incomplete = trace_terms(model, data, names)
    if common is not None and (common_prior := common.log_prior) is not None:
        terms.append(
            trace_priors(len(names) - 1, lambda _, params, __: common_prior(params), {}, None)
        )
    for f, own in enumerate(weights):
        if own is not None and not own.all():
            # Levels of weight zero get a standard normal, which keeps the Hessian definite.
            terms.append(
                trace_priors(
                    f, lambda b, *_: -(ravel_pytree(b)[0] ** 2).sum() / 2, {}, 1.0 * (own == 0)
                )
            )
    pairs = {pair: own.pair_of_cell for pair, own in pattern.pairs.items()}
    cell_weights = None if weights[0] is None else gather(weights[0], pattern.levels[0])
    terms.insert(0, Terms(layout, dict(enumerate(pattern.levels)), pairs, cell_weights))

    count, multiplicity = pattern.block_count, None
    if weights[0] is not None:
        multiplicity = format.join_vector(
            [jnp.atleast_2d(1.0 if w is None else w) for w in weights]
        )
    whole = SingleChunk(ScatteredIntegrand(terms, format, mesh), count)
    problem = Problem(
        whole, format, latents, solver, count, frozenset(read), mesh, multiplicity=multiplicity
    )
    return mark_incomplete_cells(problem, pattern, is_incomplete)


def mark_incomplete_cells(
    problem: Problem, pattern: Pattern, is_incomplete: jax.Array | None
) -> Problem:
    if is_incomplete is None:
        return problem
    blocks = gather(pattern.blocks[0], pattern.levels[0][: len(is_incomplete)])
    return problem.mark_invalid(
        segment_sum(1 * is_incomplete, blocks, problem.count) > 0, Status.MISSING_DATA
    )


def _get_format(data: PyTree, common: CommonLatents | None) -> SparseFormat:
    if not isinstance(data, Factored):
        levels = {_CLUSTER_FACTOR: np.arange(len(get_cluster_sizes(data)))}
    elif common is None:
        return data.format
    else:
        levels = data.cell_levels()
    return select_format(levels | {COMMON_FACTOR: 0 * next(iter(levels.values()))})


def _get_level_weights(
    data: PyTree, common: CommonLatents | None, names: Sequence[str]
) -> list[np.ndarray | None]:
    """Each level has the weight of its cluster, or of its block."""
    if common is None or common.weights is None:
        return [None] * len(names)
    blocks = data.blocks if isinstance(data, Factored) else {_CLUSTER_FACTOR: slice(None)}
    return [
        common.weights[jax.device_get(blocks[name])] if name in blocks else None for name in names
    ]


def _check_factors(model: ModelSpec, names: list[str]) -> None:
    priors = model.log_f.log_prior if isinstance(model.log_f, RowTerms) else None
    for argument, value in [("log_prior", priors), ("latent", model.latent)]:
        if not isinstance(value, Mapping) or set(value) != set(names):
            found = f"has the keys {list(value)}" if isinstance(value, Mapping) else "is no dict"
            raise ValueError(
                f"The data is grouped by the factors {names}, so the model must come from "
                f"Model.from_rows with a log_prior and a latent for each. Its {argument} {found}."
            )


def _describe_factors(
    model: ModelSpec,
    params: PyTree,
    data: PyTree,
    common: CommonLatents | None,
    names: tuple[str, ...],
) -> LatentSpace:
    whole = describe_latents(model.latent, (params, data))

    def split_factors(tree: PyTree, of_common: PyTree) -> list[PyTree]:
        by_name = dict(tree) if isinstance(data, Factored) else {_CLUSTER_FACTOR: tree}
        return [by_name.get(name, of_common) for name in names]

    initial = split_factors(model.latent, common and common.initial)
    initial = jax.tree.map(lambda leaf: jnp.asarray(leaf, whole.dtype), initial)
    specs, bounds = tuple(describe_latents(part, ()) for part in initial), None
    if (sides := whole.check_bounds(model.bounds)) is not None:
        lower, upper = map(split_factors, map(whole.structure.unflatten, sides), (-np.inf, np.inf))
        bounds = [
            (jax.tree.leaves(a), jax.tree.leaves(b)) for a, b in zip(lower, upper, strict=True)
        ]
    return LatentSpace(specs, names, initial, bounds)


def _select_latents(function: UserFunction, names: Sequence[str], is_dict: bool) -> UserFunction:
    """The function, for latents that come as a tuple over these factors."""

    def call(latents: tuple[PyTree, ...], params: PyTree, *data: PyTree) -> PyTree:
        b = dict(zip(names, latents, strict=True))
        params = (params, b.pop(COMMON_FACTOR)) if COMMON_FACTOR in b else params
        return function(b if is_dict else next(iter(b.values()), None), params, *data)

    return call


def _check_prior(log_prior: UserFunction, name: str, data: Factored) -> UserFunction:
    guarded = guard_columns(log_prior, f"the log_prior of {name!r}", data.cells)

    def call(*arguments: PyTree) -> PyTree:
        if np.shape(value := guarded(*arguments)) != ():
            raise ValueError(
                f"The log_prior of {name!r} must return a scalar, but it returned an array of "
                f"shape {np.shape(value)}. Add up its terms with .sum()."
            )
        return value

    return call
